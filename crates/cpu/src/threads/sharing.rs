//! One [`Pool`] for all executors of a process that want the same number of threads.
//!
//! With a pool each, a model and its draft model would have twice as many spinning threads as there are cores. So they
//! share one, and take turns in the order in which they ask. An executor holds its turn within one call, and meanwhile
//! waits for nothing but the pool's own workers. So executors that wait for each other between steps, as a main device
//! and its prefill device do, cannot deadlock.

use super::{Pool, task_range};
use crate::memory::SharedSlice;
use crate::process::{PerProcess, lock_ignoring_poison};
use lowbeam_plan::Result;
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

/// The pools by their number of threads. The references are weak, so a pool ends with its last user.
static POOLS: PerProcess<HashMap<usize, Weak<QueuedPool>>> = PerProcess::new();

/// One executor's right to use a pool.
pub struct SharedPool {
    queued: Arc<QueuedPool>,
    threads: usize,
    /// The process in which the pool's workers exist.
    process_id: u32,
}

/// A pool with the queue of those who want it. The mutex alone would not be fair: an executor that submits steps back
/// to back would get it again before a waiting one woke up.
struct QueuedPool {
    pool: Mutex<Pool>,
    queue: Mutex<Queue>,
    turn_ended: Condvar,
}

/// A ticket lock's counters.
#[derive(Default)]
struct Queue {
    next_ticket: u64,
    now_serving: u64,
}

/// The sole use of a pool. It passes on when this is dropped, by a panic too.
pub struct Turn<'a> {
    pool: MutexGuard<'a, Pool>,
    queued: &'a QueuedPool,
}

impl SharedPool {
    /// Joins the process's pool of this size, and starts it if there is none.
    pub fn join(threads: usize) -> Result<Self> {
        // A pool of one is only the caller's own thread, so there is nothing to share and nobody to wait for.
        let queued = if threads == 1 { QueuedPool::start(threads)? } else { QueuedPool::find_or_start(threads)? };
        Ok(Self { queued, threads, process_id: std::process::id() })
    }

    /// Waits until all who asked earlier have had their turn. It fails only in a forked child that cannot start workers
    /// of its own.
    pub fn take_turn(&mut self) -> Result<Turn<'_>> {
        if self.is_inherited() {
            *self = Self::join(self.threads)?;
        }
        let queued = &*self.queued;
        let mut queue = lock_ignoring_poison(&queued.queue);
        let ticket = queue.next_ticket;
        queue.next_ticket += 1;
        while queue.now_serving != ticket {
            queue = queued.turn_ended.wait(queue).unwrap_or_else(PoisonError::into_inner);
        }
        drop(queue);
        Ok(Turn { pool: lock_ignoring_poison(&queued.pool), queued })
    }

    /// Copies a slice to another of the same length. Only a long one is worth a turn at the pool.
    pub fn copy(&mut self, from: &[f32], to: &mut [f32]) -> Result<()> {
        const TASK_NUMBERS: usize = 1 << 15;
        if from.len() <= TASK_NUMBERS {
            to.copy_from_slice(from);
            return Ok(());
        }
        let to = SharedSlice::new(to);
        self.take_turn()?.run(from.len().div_ceil(TASK_NUMBERS), |_, task| {
            let range = task_range(task, TASK_NUMBERS, from.len());
            // SAFETY: the tasks' ranges do not overlap.
            let part = unsafe { to.slice_mut(range.start, range.len()) };
            part.copy_from_slice(&from[range]);
        });
        Ok(())
    }

    /// Whether this is a copy that `fork` made, whose workers stayed behind in the parent.
    fn is_inherited(&self) -> bool {
        self.process_id != std::process::id()
    }
}

impl Drop for SharedPool {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Dropping the pool would wait for workers that do not exist here, so it is leaked.
            std::mem::forget(Arc::clone(&self.queued));
        }
    }
}

impl QueuedPool {
    fn start(threads: usize) -> Result<Arc<Self>> {
        let pool = Mutex::new(Pool::new(threads)?);
        Ok(Arc::new(Self { pool, queue: Mutex::default(), turn_ended: Condvar::new() }))
    }

    fn find_or_start(threads: usize) -> Result<Arc<Self>> {
        let mut pools = POOLS.lock();
        if let Some(running) = pools.get(&threads).and_then(Weak::upgrade) {
            return Ok(running);
        }
        let started = Self::start(threads)?;
        pools.insert(threads, Arc::downgrade(&started));
        Ok(started)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = lock_ignoring_poison(&self.queued.queue);
        queue.now_serving += 1;
        let anyone_waits = queue.now_serving != queue.next_ticket;
        drop(queue);
        if anyone_waits {
            self.queued.turn_ended.notify_all();
        }
    }
}

impl Deref for Turn<'_> {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.pool
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Pool {
        &mut self.pool
    }
}

/// Tests run side by side in one process, so each uses a number of threads that no other does.
#[cfg(test)]
mod tests {
    use super::*;
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;

    #[test]
    fn users_of_one_thread_do_not_wait_for_each_other() {
        let mut first = SharedPool::join(1).unwrap();
        let mut second = SharedPool::join(1).unwrap();
        let _first_turn = first.take_turn().unwrap();
        let _second_turn = second.take_turn().unwrap();
    }

    #[test]
    fn a_panic_in_one_turn_does_not_break_the_next() {
        let mut failing = SharedPool::join(2).unwrap();
        let mut healthy = SharedPool::join(2).unwrap();
        assert!(Arc::ptr_eq(&failing.queued, &healthy.queued));
        for panicking_tasks in [&[0][..], &[1], &[0, 1]] {
            // The barrier makes sure that the caller's thread has one task, and the worker the other.
            let barrier = Barrier::new(2);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                failing.take_turn().unwrap().run(2, |_, task| {
                    barrier.wait();
                    assert!(!panicking_tasks.contains(&task));
                })
            }));
            assert!(outcome.is_err());

            let calls = AtomicUsize::new(0);
            healthy.take_turn().unwrap().run(10, |_, _| {
                calls.fetch_add(1, Ordering::Relaxed);
            });
            assert_eq!(calls.into_inner(), 10);
        }
    }

    #[test]
    fn a_waiting_user_goes_before_one_that_asks_again() {
        let mut busy = SharedPool::join(3).unwrap();
        let mut waiting = SharedPool::join(3).unwrap();
        let order = Mutex::new(Vec::new());
        thread::scope(|scope| {
            let first_turn = busy.take_turn().unwrap();
            scope.spawn(|| {
                let _turn = waiting.take_turn().unwrap();
                order.lock().unwrap().push("waiting");
            });
            while first_turn.queued.queue.lock().unwrap().next_ticket < 2 {
                thread::yield_now();
            }
            drop(first_turn);
            let _second_turn = busy.take_turn().unwrap();
            order.lock().unwrap().push("busy");
        });
        assert_eq!(order.into_inner().unwrap(), ["waiting", "busy"]);
    }
}
