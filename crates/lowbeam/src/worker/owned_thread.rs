//! A thread that takes messages, and ends with its handle.

use crate::error::{Error, ErrorKind, Result};
use std::{
    sync::mpsc,
    thread::{self, JoinHandle},
};

/// As much as a main thread has, since lowering a plan and compiling its shaders recurse deeply.
const STACK_BYTES: usize = 8 << 20;

/// It is `None` only while it is being dropped.
pub(super) struct OwnedThread<Message>(Option<(mpsc::Sender<Message>, JoinHandle<()>)>);

impl<Message: Send + 'static> OwnedThread<Message> {
    /// `run` must return once its channel has no sender.
    pub fn spawn(run: impl FnOnce(mpsc::Receiver<Message>) + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let handle = thread::Builder::new()
            .name("lowbeam".into())
            .stack_size(STACK_BYTES)
            .spawn(move || run(receiver))
            .map_err(|error| Error::new(ErrorKind::Device, format!("cannot start a thread: {error}")))?;
        Ok(Self(Some((sender, handle))))
    }

    pub fn send(&self, message: Message) {
        if let Some((sender, _)) = &self.0 {
            // If the thread has panicked, the message is dropped with its channel or mailbox, which its owner notices.
            let _ = sender.send(message);
        }
    }
}

impl<Message> Drop for OwnedThread<Message> {
    /// Waits for the thread, so that the device's memory is free once the model is gone.
    fn drop(&mut self) {
        if let Some((sender, handle)) = self.0.take() {
            drop(sender);
            let _ = handle.join();
        }
    }
}
