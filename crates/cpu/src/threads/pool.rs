//! A fork-join pool for jobs of a few microseconds. Workers spin briefly between jobs, and then park.
//!
//! A *job* is a number of *tasks*. Each thread starts on its own share of consecutive tasks, so that it streams
//! consecutive weights, and then helps with the others' shares. A job waits only for the workers that joined it, so a
//! descheduled worker stalls nobody.

use super::Scratch;
use crate::memory::SharedSlice;
use lowbeam_plan::{Error, Result};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// An idle worker spins for this long before it parks, which is enough to span the sampling between two steps.
const SPIN_TIME: Duration = Duration::from_millis(1);

/// A spinning thread yields this often, for machines with more threads than free cores.
const SPINS_PER_YIELD: u32 = 1024;

/// The low bits of [`JobBoard::state`] count the workers in the job.
const WORKERS_MASK: u64 = OPEN - 1;
/// This bit of the state is set while more workers may join.
const OPEN: u64 = 1 << 16;
/// The remaining bits are the job's number, in these units.
const NEXT_JOB: u64 = 1 << 17;

/// What each thread of a job calls once, with its own number. The caller's thread has number 0.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Gives a value cache lines of its own, so that threads do not share them falsely.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// Where the calling thread posts a job, and the workers find it.
#[derive(Default)]
struct JobBoard {
    state: AtomicU64,
    /// Points to a [`Job`] while the job is open or any worker is in it.
    job: AtomicPtr<()>,
    parked_workers: AtomicUsize,
    /// Whether a worker has panicked in the present job.
    panicked: AtomicBool,
    closing: AtomicBool,
}

/// A number of threads, of which the caller's is one. The others end when the pool is dropped.
pub struct Pool {
    board: Arc<Padded<JobBoard>>,
    workers: Vec<JoinHandle<()>>,
    /// The next task of each thread's share.
    cursors: Vec<Padded<AtomicUsize>>,
    scratch: Vec<Padded<Scratch>>,
}

/// The items that one task takes, when `count` items are dealt out `per_task` at a time.
#[inline(always)]
pub fn task_range(task: usize, per_task: usize, count: usize) -> Range<usize> {
    task * per_task..count.min((task + 1) * per_task)
}

impl Pool {
    pub(super) fn new(threads: usize) -> Result<Self> {
        let mut pool = Self {
            board: Arc::default(),
            workers: Vec::new(),
            cursors: (0..threads).map(|_| Padded::default()).collect(),
            scratch: (0..threads).map(|_| Padded::default()).collect(),
        };
        for thread in 1..threads {
            let board = pool.board.clone();
            let worker = thread::Builder::new()
                .name("lowbeam-cpu".into())
                .spawn(move || board.0.serve(thread))
                .map_err(|cause| Error::new(format!("cannot start {threads} threads ({cause}): use fewer")))?;
            pool.workers.push(worker);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.cursors.len()
    }

    /// Calls `task(scratch, i)` once for each `i` below `count`, and returns when all calls have ended. A panic in any
    /// of them reaches the caller, and leaves the pool fit for the next job.
    pub fn run(&mut self, count: usize, task: impl Fn(&mut Scratch, usize) + Sync) {
        let shares = self.threads().min(count);
        if shares <= 1 {
            for index in 0..count {
                task(&mut self.scratch[0].0, index);
            }
            return;
        }
        let cursors = &self.cursors[..shares];
        for (share, cursor) in cursors.iter().enumerate() {
            cursor.0.store(share * count / shares, Relaxed);
        }
        let all_scratch = SharedSlice::new(&mut self.scratch);
        let job = |thread: usize| {
            // SAFETY: each thread takes only the item with its own number.
            let scratch = unsafe { &mut all_scratch.slice_mut(thread, 1)[0].0 };
            for share in (thread..shares).chain(0..thread.min(shares)) {
                let cursor = &cursors[share].0;
                let end = (share + 1) * count / shares;
                while cursor.load(Relaxed) < end {
                    let index = cursor.fetch_add(1, Relaxed);
                    if index < end {
                        task(scratch, index);
                    }
                }
            }
        };
        self.board.0.lead(&job, &self.workers);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.0.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch the panics of their jobs, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

impl JobBoard {
    /// Posts a job, takes part in it as thread 0, and waits for the workers that joined.
    fn lead(&self, job: Job, workers: &[JoinHandle<()>]) {
        self.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.state.fetch_add(NEXT_JOB + OPEN, SeqCst);
        if self.parked_workers.load(SeqCst) > 0 {
            for worker in workers {
                worker.thread().unpark();
            }
        }

        // Workers borrow the job, so even a panic must wait for them.
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        self.state.fetch_and(!OPEN, AcqRel);
        let mut spinner = Spinner::default();
        while self.state.load(Acquire) & WORKERS_MASK != 0 {
            spinner.spin();
        }

        let worker_panicked = self.panicked.load(Relaxed);
        if worker_panicked {
            // The next job may be another model's, which must not fail for this one.
            self.panicked.store(false, Relaxed);
        }
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
        assert!(!worker_panicked, "a kernel panicked");
    }

    /// The life of a worker: it joins each job that it finds still open, until the pool closes.
    fn serve(&self, thread: usize) {
        let mut last_job = 0;
        let mut spinner = Spinner::default();
        let mut idle_since = None;
        while !self.closing.load(Acquire) {
            let state = self.state.load(Relaxed);
            if state / NEXT_JOB == last_job {
                // Reading the clock is slow, so it is done only after a yield.
                spinner.spin();
                if spinner.has_just_yielded() && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                    self.park_unless_newer_than(last_job);
                }
                continue;
            }
            if state & OPEN != 0 {
                let has_joined = self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok();
                if !has_joined {
                    continue;
                }
                // SAFETY: this worker joined while the job was open, and `lead` keeps the job alive until it leaves.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
            }
            last_job = state / NEXT_JOB;
            spinner = Spinner::default();
            idle_since = None;
        }
    }

    /// The worker is counted before it looks again, so either it sees a new job or `lead` sees that it must be woken.
    fn park_unless_newer_than(&self, last_job: u64) {
        self.parked_workers.fetch_add(1, SeqCst);
        if self.state.load(SeqCst) / NEXT_JOB == last_job {
            thread::park();
        }
        self.parked_workers.fetch_sub(1, SeqCst);
    }
}

/// A busy wait that now and then yields its core.
#[derive(Default)]
struct Spinner {
    spins: u32,
}

impl Spinner {
    fn spin(&mut self) {
        self.spins = self.spins.wrapping_add(1);
        if self.has_just_yielded() {
            thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
    }

    fn has_just_yielded(&self) -> bool {
        self.spins.is_multiple_of(SPINS_PER_YIELD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_each_task_once_also_after_parking() {
        let mut pool = Pool::new(5).unwrap();
        for round in 0..400 {
            let calls: Vec<AtomicUsize> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(calls.len(), |_, task| {
                calls[task].fetch_add(1, Relaxed);
            });
            assert!(calls.iter().all(|count| count.load(Relaxed) == 1));
            if round % 100 == 0 {
                thread::sleep(5 * SPIN_TIME);
            }
        }
    }

    #[test]
    #[should_panic]
    fn a_panic_in_any_thread_reaches_the_caller() {
        Pool::new(3).unwrap().run(30, |_, task| assert_ne!(task, 29));
    }
}
