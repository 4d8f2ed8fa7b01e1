//! State that all models of a process share, and that a child made by `fork` does not inherit.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A value behind a lock, for use in a `static`. It starts as `T::default()` in each process.
///
/// A plain `static Mutex<T>` would not do. A forked child has only the thread that forked, so a lock that another
/// thread held at that moment would stay locked for ever.
pub struct PerProcess<T> {
    /// This is null, or points to an instance that is never freed.
    current: AtomicPtr<Instance<T>>,
    /// Makes it `Sync` only where the mutex is.
    contents: PhantomData<Mutex<T>>,
}

struct Instance<T> {
    process_id: u32,
    value: Mutex<T>,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), contents: PhantomData }
    }

    /// Locks this process's value. A panic under the lock does not poison it.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let process_id = std::process::id();
        loop {
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or it came from `Box::into_raw` below and is never freed.
            if let Some(instance) = unsafe { current.as_ref() }
                && instance.process_id == process_id
            {
                return lock_ignoring_poison(&instance.value);
            }
            let fresh = Box::into_raw(Box::new(Instance { process_id, value: Mutex::default() }));
            if self.current.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread installed its instance first, so nothing else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

/// Locks a mutex whose value stays valid even if its holder panics.
pub fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_threads_see_one_value() {
        static COUNT: PerProcess<usize> = PerProcess::new();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| *COUNT.lock() += 1);
            }
        });
        assert_eq!(*COUNT.lock(), 8);
    }
}
