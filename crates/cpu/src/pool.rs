//! A fork-join pool for jobs of a few microseconds: workers spin briefly, then park.
//!
//! Each thread starts on its own run of consecutive tasks, so that it streams consecutive weights, and then helps with
//! the others' runs. A job waits only for the workers that joined it, so a descheduled worker stalls nobody.

use crate::memory::Shared;
use lowbeam_plan::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Long enough to span the sampling between two steps.
const SPIN: Duration = Duration::from_millis(1);

/// The fields of [`Board::state`]: the number of workers in the job, whether more may join, and the job's number.
const JOINED: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = 1 << 17;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Board {
    state: AtomicU64,
    /// Points to a [`Job`] while the job is open or any worker is in it.
    job: AtomicPtr<()>,
    parked: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

/// `T` is the scratch memory that each thread has to itself.
pub struct Pool<T> {
    board: Arc<Padded<Board>>,
    workers: Vec<JoinHandle<()>>,
    /// The next task of each thread's run.
    cursors: Vec<Padded<AtomicUsize>>,
    scratch: Vec<Padded<T>>,
}

impl<T: Default + Send + Sync> Pool<T> {
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self {
            board: Arc::default(),
            workers: Vec::new(),
            cursors: (0..threads).map(|_| Padded::default()).collect(),
            scratch: (0..threads).map(|_| Padded::default()).collect(),
        };
        for thread in 1..threads {
            let board = pool.board.clone();
            let worker = std::thread::Builder::new().name("lowbeam-cpu".into()).spawn(move || board.0.serve(thread));
            pool.workers.push(
                worker.map_err(|cause| Error::new(format!("cannot start {threads} threads ({cause}): use fewer")))?,
            );
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.cursors.len()
    }

    pub fn copy(&mut self, from: &[f32], to: &mut [f32]) {
        const TASK: usize = 1 << 15;
        let to = Shared::new(to);
        self.run(from.len().div_ceil(TASK), |_, task| {
            let from = &from[task * TASK..from.len().min((task + 1) * TASK)];
            // SAFETY: each task has its own run.
            unsafe { to.part(task * TASK, from.len()) }.copy_from_slice(from);
        });
    }

    /// Calls `task(scratch, i)` once for each `i` below `count`, and returns when all have ended.
    pub fn run(&mut self, count: usize, task: impl Fn(&mut T, usize) + Sync) {
        let threads = self.threads().min(count);
        if threads <= 1 {
            return (0..count).for_each(|i| task(&mut self.scratch[0].0, i));
        }
        let cursors = &self.cursors[..threads];
        cursors.iter().enumerate().for_each(|(run, cursor)| cursor.0.store(run * count / threads, Relaxed));
        let scratch = Shared::new(&mut self.scratch);
        let work = |thread: usize| {
            // SAFETY: each thread takes the one item with its own number.
            let scratch = unsafe { &mut scratch.part(thread, 1)[0].0 };
            for run in (thread..threads).chain(0..thread.min(threads)) {
                let (cursor, end) = (&cursors[run].0, (run + 1) * count / threads);
                while cursor.load(Relaxed) < end {
                    let i = cursor.fetch_add(1, Relaxed);
                    if i < end {
                        task(scratch, i);
                    }
                }
            }
        };
        self.board.0.lead(&work, &self.workers);
    }
}

impl Board {
    fn lead(&self, job: Job, workers: &[JoinHandle<()>]) {
        self.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.state.fetch_add(NEXT_JOB + OPEN, SeqCst);
        if self.parked.load(SeqCst) > 0 {
            workers.iter().for_each(|worker| worker.thread().unpark());
        }
        // Workers borrow the job, so even a panic must wait for them.
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        self.state.fetch_and(!OPEN, AcqRel);
        let mut spins = 0;
        while self.state.load(Acquire) & JOINED != 0 {
            relax(&mut spins);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!self.panicked.load(Relaxed), "a kernel panicked");
    }

    fn serve(&self, thread: usize) {
        let (mut last_job, mut spins, mut idle_since) = (0, 0, None);
        while !self.closing.load(Acquire) {
            let state = self.state.load(Relaxed);
            if state / NEXT_JOB == last_job {
                if relax(&mut spins) && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                    self.parked.fetch_add(1, SeqCst);
                    if self.state.load(SeqCst) / NEXT_JOB == last_job {
                        std::thread::park();
                    }
                    self.parked.fetch_sub(1, SeqCst);
                }
                continue;
            }
            if state & OPEN != 0 {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_err() {
                    continue;
                }
                // SAFETY: this worker joined while the job was open, and `lead` keeps the job alive until it leaves.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                self.state.fetch_sub(1, Release);
            }
            (last_job, spins, idle_since) = (state / NEXT_JOB, 0, None);
        }
    }
}

/// Spins once. Now and then it yields instead, for machines with more threads than free cores, and says so.
fn relax(spins: &mut u32) -> bool {
    *spins = spins.wrapping_add(1);
    let yields = spins.is_multiple_of(1024);
    if yields {
        std::thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}

impl<T> Drop for Pool<T> {
    fn drop(&mut self) {
        self.board.0.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_each_task_once_also_after_parking() {
        let mut pool = Pool::<()>::new(5).unwrap();
        for round in 0..400 {
            let calls: Vec<AtomicUsize> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(calls.len(), |_, i| _ = calls[i].fetch_add(1, Relaxed));
            assert!(calls.iter().all(|count| count.load(Relaxed) == 1));
            if round % 100 == 0 {
                std::thread::sleep(5 * SPIN);
            }
        }
    }

    #[test]
    #[should_panic]
    fn a_panic_in_any_thread_reaches_the_caller() {
        Pool::<()>::new(3).unwrap().run(30, |_, i| assert_ne!(i, 29));
    }
}
