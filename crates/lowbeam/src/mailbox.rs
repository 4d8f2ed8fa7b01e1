//! A queue from the worker to one reader, who may block or poll. Each end sees when the other has gone.

use crate::{Error, Result, worker::Permit};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

/// Nothing under these locks is left half done by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Shared<T> {
    items: VecDeque<T>,
    waker: Option<Waker>,
    /// Until either end closes.
    permit: Option<Permit>,
}

pub(crate) struct Sender<T>(Arc<Mutex<Shared<T>>>);
pub(crate) struct Receiver<T>(Arc<Mutex<Shared<T>>>);

pub(crate) fn mailbox<T>(permit: Permit) -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new(Mutex::new(Shared { items: VecDeque::new(), waker: None, permit: Some(permit) }));
    (Sender(shared.clone()), Receiver(shared))
}

impl<T> Sender<T> {
    pub fn send(&self, items: impl IntoIterator<Item = T>) {
        self.deliver(items, false);
    }

    /// Sends the last items. Whoever reads them finds the request's place in the queue free.
    pub fn close(&self, items: impl IntoIterator<Item = T>) {
        self.deliver(items, true);
    }

    /// The items that wait, unless the reader has gone.
    pub fn backlog(&self) -> Option<usize> {
        let shared = lock(&self.0);
        shared.permit.is_some().then_some(shared.items.len())
    }

    fn deliver(&self, items: impl IntoIterator<Item = T>, last: bool) {
        let mut shared = lock(&self.0);
        shared.items.extend(items);
        shared.permit.take_if(|_| last);
        let waker = shared.waker.take();
        drop(shared);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.close([]);
    }
}

impl<T> Receiver<T> {
    /// The reader knows the last item when it sees it, so to find none after the close is an error.
    pub fn poll(&self, context: &mut Context) -> Poll<Result<T>> {
        let mut shared = lock(&self.0);
        match shared.items.pop_front() {
            Some(item) => Poll::Ready(Ok(item)),
            None if shared.permit.is_none() => Poll::Ready(Err(Error::worker_gone())),
            None => {
                shared.waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        lock(&self.0).permit = None;
    }
}

/// Parks this thread until the poll is ready.
pub(crate) fn block_on<T>(mut poll: impl FnMut(&mut Context) -> Poll<T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(thread::current())).into();
    loop {
        match poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}
