//! The thread that owns a model's engine, and the ways in which other threads talk to it.

mod activity;
pub(crate) mod mailbox;
mod permit;
mod thread;

pub use activity::Activity;
pub(crate) use thread::Worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex even if it is poisoned. Nothing under this module's locks is left half done by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
