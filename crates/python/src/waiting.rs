//! Waiting without the GIL: for a thread, with an ear for Ctrl-C; or for asyncio, through a queue of keys.
//!
//! A model's thread never takes the GIL, so Python cannot slow it.

use pyo3::prelude::*;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

/// How soon a signal is noticed.
const PATIENCE: Duration = Duration::from_millis(50);

static WOKEN: (Mutex<Vec<u64>>, Condvar) = (Mutex::new(Vec::new()), Condvar::new());

enum Waiter {
    Thread(Thread),
    Key(u64),
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        match &*self {
            Self::Thread(thread) => thread.unpark(),
            Self::Key(key) => {
                WOKEN.0.lock().unwrap_or_else(PoisonError::into_inner).push(*key);
                WOKEN.1.notify_one();
            }
        }
    }
}

pub fn waker_of(key: u64) -> Waker {
    Arc::new(Waiter::Key(key)).into()
}

/// Waits until some keys have been woken, and takes them.
#[pyfunction]
pub fn woken(py: Python) -> Vec<u64> {
    py.detach(|| {
        let keys = WOKEN.0.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::take(&mut *WOKEN.1.wait_while(keys, |keys| keys.is_empty()).unwrap_or_else(PoisonError::into_inner))
    })
}

pub fn block_on<T>(py: Python, mut poll: impl FnMut(&mut Context) -> Poll<T>) -> PyResult<T> {
    let waker = Arc::new(Waiter::Thread(thread::current())).into();
    loop {
        if let Poll::Ready(value) = poll(&mut Context::from_waker(&waker)) {
            return Ok(value);
        }
        py.detach(|| thread::park_timeout(PATIENCE));
        py.check_signals()?;
    }
}

/// Runs work that cannot be polled on a thread of its own. After a signal it is left to end there, unheard.
pub fn apart<T: Send + 'static>(py: Python, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    // Templates and grammars recurse.
    const STACK_BYTES: usize = 16 << 20;
    let ((sender, receiver), caller) = (std::sync::mpsc::channel(), thread::current());
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let _ = sender.send(std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)));
        caller.unpark();
    })?;
    let outcome = block_on(py, |_| receiver.try_recv().map_or(Poll::Pending, Poll::Ready))?;
    Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}
