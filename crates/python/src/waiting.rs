//! Waits without the GIL. A thread waits by parking, and wakes now and then to look for Ctrl-C. An asyncio task waits
//! under a key, which its waker puts into a queue that `python/lowbeam/_wakeups.py` reads.
//!
//! So a model's thread never takes the GIL, and Python cannot slow it.

use pyo3::prelude::*;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

/// How soon a waiting thread notices a signal.
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(50);
/// Chat templates and grammars recurse deeply.
const STACK_BYTES: usize = 16 << 20;

/// The keys that have been woken and not yet taken.
static WOKEN_KEYS: Mutex<Vec<u64>> = Mutex::new(Vec::new());
static KEY_WOKEN: Condvar = Condvar::new();

/// Whom a waker wakes.
enum Waiter {
    Thread(Thread),
    Key(u64),
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        match &*self {
            Self::Thread(thread) => thread.unpark(),
            Self::Key(key) => {
                WOKEN_KEYS.lock().unwrap_or_else(PoisonError::into_inner).push(*key);
                KEY_WOKEN.notify_one();
            }
        }
    }
}

pub fn waker_for_key(key: u64) -> Waker {
    Arc::new(Waiter::Key(key)).into()
}

/// Waits until some keys have been woken, and takes them.
#[pyfunction]
pub fn woken_keys(py: Python) -> Vec<u64> {
    py.detach(|| {
        let keys = WOKEN_KEYS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut keys = KEY_WOKEN.wait_while(keys, |keys| keys.is_empty()).unwrap_or_else(PoisonError::into_inner);
        std::mem::take(&mut *keys)
    })
}

/// Polls until there is a value. It fails only if a signal's handler raises, as that of Ctrl-C does.
pub fn block_on<T>(py: Python, mut poll: impl FnMut(&mut Context) -> Poll<T>) -> PyResult<T> {
    let waker = Arc::new(Waiter::Thread(thread::current())).into();
    loop {
        if let Poll::Ready(value) = poll(&mut Context::from_waker(&waker)) {
            return Ok(value);
        }
        py.detach(|| thread::park_timeout(SIGNAL_CHECK_PERIOD));
        py.check_signals()?;
    }
}

/// Runs work that cannot be polled on a thread of its own, and waits for it. If a signal ends the wait, the work goes
/// on to its end, and its result is dropped.
pub fn run_on_thread<T: Send + 'static>(py: Python, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let caller = thread::current();
    thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
        let _ = sender.send(panic::catch_unwind(AssertUnwindSafe(work)));
        caller.unpark();
    })?;
    match block_on(py, |_| receiver.try_recv().map_or(Poll::Pending, Poll::Ready))? {
        Ok(value) => Ok(value),
        Err(payload) => panic::resume_unwind(payload),
    }
}
