//! The bound on how many requests run or wait at one time.

use crate::error::{Error, ErrorKind, Result};
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

/// Hands out one [`Permit`] for each sequence slot and each place in the queue.
pub(super) struct Permits {
    in_use: Arc<AtomicUsize>,
    slots: usize,
    queue: usize,
}

/// The right to be among the requests that run or wait. Dropping it gives it back.
pub(super) struct Permit {
    in_use: Arc<AtomicUsize>,
}

impl Permits {
    pub fn new(slots: usize, queue: usize) -> Self {
        Self { in_use: Arc::default(), slots, queue }
    }

    /// Takes a permit, or fails with [`ErrorKind::Busy`] if all are in use.
    pub fn acquire(&self) -> Result<Permit> {
        let Self { slots, queue, .. } = *self;
        let one_more = |count: usize| (count < slots + queue).then_some(count + 1);
        if self.in_use.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_err() {
            let message =
                format!("all {slots} sequences and the queue of {queue} are in use; try again later, or raise either");
            return Err(Error::new(ErrorKind::Busy, message));
        }
        Ok(Permit { in_use: self.in_use.clone() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.in_use.fetch_sub(1, Ordering::Relaxed);
    }
}
