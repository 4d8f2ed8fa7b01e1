//! The thread that owns a model's engine and steps it for as long as there is work.

use super::{
    activity::Activity,
    lock,
    mailbox::{self, Receiver, Sender},
    owned_thread::OwnedThread,
    permit::Permits,
};
use crate::error::{Error, Result};
use lowbeam_engine::{Client, Engine, Request};
use std::sync::{Arc, Mutex, mpsc};

/// Work that another thread hands to the engine. It runs between two steps.
type Job = Box<dyn FnOnce(&mut Engine) + Send>;

/// The handle of a model's thread.
pub(crate) struct Worker {
    thread: OwnedThread<Job>,
    /// The thread updates it before each step.
    activity: Arc<Mutex<Activity>>,
    permits: Permits,
}

impl Worker {
    /// Starts the thread. `queue` is the number of requests that may wait for a sequence slot.
    pub fn new(engine: Engine, queue: usize) -> Result<Self> {
        let permits = Permits::new(engine.sequence_slots(), queue);
        let activity = Arc::new(Mutex::new(Activity::of(&engine)));
        let published = activity.clone();
        let thread = OwnedThread::spawn(move |jobs| run_engine(engine, &jobs, &published))?;
        Ok(Self { thread, activity, permits })
    }

    pub fn activity(&self) -> Activity {
        *lock(&self.activity)
    }

    /// Opens the mailbox for a new request, which takes a place in the queue. It fails if the queue is full.
    pub fn open_mailbox<T>(&self) -> Result<(Sender<T>, Receiver<T>)> {
        Ok(mailbox::open(self.permits.acquire()?))
    }

    /// Adds a request to the engine, whose results go to `client`.
    pub fn add(&self, request: Request, client: impl Client + 'static) {
        self.thread.send(Box::new(move |engine| engine.add(request, Box::new(client))));
    }

    /// Makes an idle engine try another step, in which it asks its clients again whether they want more.
    pub fn wake(&self) {
        self.thread.send(Box::new(|_| {}));
    }

    /// Runs a job between two steps, and waits for its result.
    pub fn with_engine<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, outcome) = mpsc::channel();
        self.thread.send(Box::new(move |engine| {
            // The caller is waiting below, so this cannot fail.
            let _ = sender.send(job(engine));
        }));
        outcome.recv().unwrap_or_else(|_| Err(Error::worker_gone()))
    }
}

/// The thread's loop: it sleeps until a job comes, and then steps the engine until there is nothing to do.
fn run_engine(mut engine: Engine, jobs: &mpsc::Receiver<Job>, activity: &Mutex<Activity>) {
    while let Ok(first_job) = jobs.recv() {
        first_job(&mut engine);
        loop {
            for job in jobs.try_iter() {
                job(&mut engine);
            }
            *lock(activity) = Activity::of(&engine);
            if !engine.step() {
                break;
            }
        }
        *lock(activity) = Activity::of(&engine);
    }
}
