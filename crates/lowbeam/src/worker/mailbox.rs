//! A queue from the worker to one reader, who may block or poll. Each end sees when the other has gone.

use super::{lock, permit::Permit};
use crate::error::{Error, Result};
use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

struct Mailbox<T> {
    items: VecDeque<T>,
    /// Wakes the reader, if it found the mailbox empty.
    waker: Option<Waker>,
    /// The request's place in the queue. The mailbox is open for as long as it holds this, and either end may close it.
    permit: Option<Permit>,
}

/// The worker's end. Dropping it closes the mailbox.
pub(crate) struct Sender<T>(Arc<Mutex<Mailbox<T>>>);

/// The reader's end. Dropping it closes the mailbox.
pub(crate) struct Receiver<T>(Arc<Mutex<Mailbox<T>>>);

pub(super) fn open<T>(permit: Permit) -> (Sender<T>, Receiver<T>) {
    let mailbox = Arc::new(Mutex::new(Mailbox { items: VecDeque::new(), waker: None, permit: Some(permit) }));
    (Sender(mailbox.clone()), Receiver(mailbox))
}

impl<T> Sender<T> {
    pub fn send(&self, items: impl IntoIterator<Item = T>) {
        self.change_and_wake(|mailbox| mailbox.items.extend(items));
    }

    /// Sends the last items. Whoever reads them finds the request's place in the queue free already.
    pub fn close(&self, items: impl IntoIterator<Item = T>) {
        self.change_and_wake(|mailbox| {
            mailbox.items.extend(items);
            mailbox.permit = None;
        });
    }

    /// The number of unread items, or `None` if the reader has gone.
    pub fn backlog(&self) -> Option<usize> {
        let mailbox = lock(&self.0);
        mailbox.permit.is_some().then_some(mailbox.items.len())
    }

    fn change_and_wake(&self, change: impl FnOnce(&mut Mailbox<T>)) {
        let mut mailbox = lock(&self.0);
        change(&mut mailbox);
        let waker = mailbox.waker.take();
        // A waker may poll at once, which takes the lock.
        drop(mailbox);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.close([]);
    }
}

impl<T> Receiver<T> {
    /// Takes the next item. A reader recognises the last item and polls no further, so a mailbox that is closed and
    /// empty means that the worker has died.
    pub fn poll(&self, context: &mut Context) -> Poll<Result<T>> {
        let mut mailbox = lock(&self.0);
        match mailbox.items.pop_front() {
            Some(item) => Poll::Ready(Ok(item)),
            None if mailbox.permit.is_none() => Poll::Ready(Err(Error::worker_gone())),
            None => {
                mailbox.waker = Some(context.waker().clone());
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
