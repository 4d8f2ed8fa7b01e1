//! The number of threads, and their sharing among the executors of a process.

use crate::tiny_attention::{attention, compile, plan, run_sequence};
use crate::{cpu, fastest_isa};
use lowbeam_cpu::{Cpu, Options};
use std::sync::mpsc::sync_channel;
use std::thread;

#[test]
fn a_thread_count_out_of_range_is_refused() {
    for threads in [0, 1 << 20] {
        let error = Cpu::new(Options { threads: Some(threads), ..Options::default() }).unwrap_err();
        assert!(error.to_string().contains("choose 1 to 1024"), "{error}");
    }
}

/// One executor waits for the other between steps, as a prefill device does for the main one, while both want the pool.
#[test]
fn executors_that_share_threads_give_their_own_results() {
    const ROUNDS: usize = 20;
    let main_plan = plan(attention(32, 32)).unwrap();
    let second_plan = plan(attention(20, 48)).unwrap();
    let alone = cpu(fastest_isa(), 1);
    let main_expected = run_sequence(compile(&alone, &main_plan).as_mut(), &main_plan);
    let second_expected = run_sequence(compile(&alone, &second_plan).as_mut(), &second_plan);

    let mut main = compile(&cpu(fastest_isa(), 4), &main_plan);
    let mut second = compile(&cpu(fastest_isa(), 4), &second_plan);
    let (hand_over, handed_over) = sync_channel(0);
    thread::scope(|scope| {
        scope.spawn(move || {
            for () in handed_over {
                assert!(run_sequence(second.as_mut(), &second_plan) == second_expected);
            }
        });
        for _ in 0..ROUNDS {
            hand_over.send(()).unwrap();
            assert!(run_sequence(main.as_mut(), &main_plan) == main_expected);
        }
        drop(hand_over);
    });
}

/// These tests count the threads of the whole process, so each runs in a process of its own.
#[cfg(target_os = "linux")]
mod whole_process {
    use super::*;
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::process::Command;
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::{Duration, Instant};

    unsafe extern "C" {
        fn fork() -> i32;
        fn waitpid(process: i32, status: *mut i32, options: i32) -> i32;
        safe fn alarm(seconds: u32) -> u32;
        safe fn _exit(status: i32) -> !;
    }

    const TIME_LIMIT_SECONDS: u32 = 60;

    /// Starts the test program again for this one test, which then runs `body`.
    fn in_own_process(test_name: &str, body: impl FnOnce()) {
        const MARKER: &str = "LOWBEAM_TEST_RUNS_ALONE";
        if std::env::var_os(MARKER).is_some() {
            return body();
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", &format!("threads::whole_process::{test_name}"), "--nocapture"]).env(MARKER, "1");
        let output = command.output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(stdout.contains("ok. 1 passed"), "{stdout}{}", String::from_utf8_lossy(&output.stderr));
    }

    fn thread_count() -> usize {
        std::fs::read_dir("/proc/self/task").unwrap().count()
    }

    /// A thread stays listed for a moment after it has been joined, so this waits for the count.
    #[track_caller]
    fn assert_thread_count(expected: usize) {
        let deadline = Instant::now() + Duration::from_secs(10);
        while thread_count() != expected && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(thread_count(), expected);
    }

    #[test]
    fn one_pool_serves_each_thread_count_and_ends_with_its_last_user() {
        in_own_process("one_pool_serves_each_thread_count_and_ends_with_its_last_user", || {
            let plan = plan(attention(16, 16)).unwrap();
            let compile_for = |threads| compile(&cpu(fastest_isa(), threads), &plan);
            let at_start = thread_count();

            // The caller's own thread is one of a pool's.
            let model = compile_for(4);
            let mut draft_model = compile_for(4);
            assert_thread_count(at_start + 3);
            let other_size = compile_for(2);
            assert_thread_count(at_start + 3 + 1);

            drop(other_size);
            drop(model);
            assert_thread_count(at_start + 3);
            run_sequence(draft_model.as_mut(), &plan);
            drop(draft_model);
            assert_thread_count(at_start);

            let _later_model = compile_for(4);
            assert_thread_count(at_start + 3);
        });
    }

    #[test]
    fn a_forked_child_starts_a_pool_of_its_own() {
        in_own_process("a_forked_child_starts_a_pool_of_its_own", || {
            let plan = plan(attention(64, 64)).unwrap();
            let backend = cpu(fastest_isa(), 3);
            let mut inherited = compile(&backend, &plan);
            let unused = compile(&backend, &plan);
            let mut busy = compile(&backend, &plan);
            let expected = run_sequence(inherited.as_mut(), &plan);

            let started = Barrier::new(2);
            let stop = AtomicBool::new(false);
            let status = thread::scope(|scope| {
                // This keeps the parent's pool busy, so that the fork is likely to come in the middle of a turn.
                scope.spawn(|| {
                    run_sequence(busy.as_mut(), &plan);
                    started.wait();
                    while !stop.load(Ordering::Relaxed) {
                        run_sequence(busy.as_mut(), &plan);
                    }
                });
                started.wait();
                thread::sleep(Duration::from_millis(5));
                let status = run_in_fork(|| {
                    let mut fresh = compile(&backend, &plan);
                    assert_thread_count(3);
                    assert!(run_sequence(fresh.as_mut(), &plan) == expected);
                    assert!(run_sequence(inherited.as_mut(), &plan) == expected);
                    assert_thread_count(3);
                    drop(unused);
                    drop(inherited);
                    drop(fresh);
                    assert_thread_count(1);
                });
                stop.store(true, Ordering::Relaxed);
                status
            });
            assert_eq!(status, 0, "the child failed or hung");
        });
    }

    /// Runs `body` in a forked child, which is killed if it hangs. Returns its wait status, which is 0 for success.
    fn run_in_fork(body: impl FnOnce()) -> i32 {
        // SAFETY: the C library keeps its allocator usable in a child, and this child never returns to its caller.
        let child = unsafe { fork() };
        assert!(child >= 0, "cannot fork");
        if child == 0 {
            alarm(TIME_LIMIT_SECONDS);
            let outcome = catch_unwind(AssertUnwindSafe(body));
            _exit(if outcome.is_ok() { 0 } else { 1 });
        }
        let mut status = -1;
        // SAFETY: `status` is valid for the write.
        unsafe { waitpid(child, &raw mut status, 0) };
        status
    }
}
