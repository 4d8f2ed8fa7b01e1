//! The thread that owns a model's engine or its encoder, and the ways in which other threads talk to it.

mod activity;
mod batcher;
mod encoder_runner;
pub(crate) mod mailbox;
mod owned_thread;
mod permit;
mod thread;

pub use activity::Activity;
pub(crate) use batcher::{Batcher, Encoded};
pub(crate) use encoder_runner::{EncoderRunner, StepLimits};
pub(crate) use thread::Worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex even if it is poisoned. Nothing under this module's locks is left half done by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
