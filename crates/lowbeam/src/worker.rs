//! The thread that owns a model's engine and steps it for as long as there is work.

use crate::{Error, ErrorKind, Result, error::OrKind, mailbox::lock};
use lowbeam_engine::{Client, Engine, Request};
use lowbeam_plan::PAGE_TOKENS;
use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread::{self, JoinHandle},
};

type Job = Box<dyn FnOnce(&mut Engine) + Send>;

/// What a model is doing, and has done since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Activity {
    /// The generations that have a place in the batch.
    pub running: usize,
    /// Those that wait for one.
    pub waiting: usize,
    /// The pages of the cache.
    pub pages: usize,
    /// The pages that running generations hold. The others are free, or keep prefixes until they are needed.
    pub used_pages: usize,
    /// The positions in a page.
    pub page_tokens: usize,
    /// The tokens in the prompts of all generations that have started.
    pub prompt_tokens: u64,
    /// Those of them that were found in the cache.
    pub cached_tokens: u64,
    /// The tokens in all answers.
    pub generated_tokens: u64,
    /// How often a generation has had to give up its place and wait again.
    pub preemptions: u64,
    /// The steps that the device has run.
    pub steps: u64,
    /// The tokens that were [guessed](crate::Draft).
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
    /// The skills on the device.
    pub resident_skills: usize,
    /// How often a skill has been put there.
    pub skill_loads: u64,
}

impl Activity {
    fn of(engine: &Engine) -> Self {
        let (usage, capacity) = (engine.usage(), engine.capacity());
        let (pages, used_pages) = match capacity.pages {
            0 => (capacity.window_pages, usage.pinned_window_pages),
            pages => (pages, usage.pinned_pages),
        };
        Self {
            running: usage.running,
            waiting: usage.waiting,
            pages,
            used_pages,
            page_tokens: PAGE_TOKENS,
            prompt_tokens: usage.totals.prompt_tokens,
            cached_tokens: usage.totals.cached_tokens,
            generated_tokens: usage.totals.generated_tokens,
            preemptions: usage.totals.preemptions,
            steps: usage.totals.steps,
            drafted_tokens: usage.totals.drafted_tokens,
            accepted_tokens: usage.totals.accepted_tokens,
            resident_skills: usage.skills,
            skill_loads: usage.skill_loads,
        }
    }
}

pub(crate) struct Worker {
    /// Until it is dropped.
    thread: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
    activity: Arc<Mutex<Activity>>,
    permits: Arc<AtomicUsize>,
    places: usize,
    queue: usize,
}

/// The right to be among the requests that run or wait.
pub(crate) struct Permit(Arc<AtomicUsize>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Worker {
    pub fn new(mut engine: Engine, queue: usize) -> Result<Self> {
        let (activity, places) = (Arc::new(Mutex::new(Activity::of(&engine))), engine.places());
        let ((sender, jobs), shown) = (mpsc::channel::<Job>(), activity.clone());
        let work = move || {
            while let Ok(job) = jobs.recv() {
                job(&mut engine);
                loop {
                    jobs.try_iter().for_each(|job| job(&mut engine));
                    *lock(&shown) = Activity::of(&engine);
                    if !engine.step() {
                        break;
                    }
                }
                *lock(&shown) = Activity::of(&engine);
            }
        };
        // Lowering a plan and compiling its shaders recurse as deeply here as they would on a main thread.
        let thread = thread::Builder::new().name("lowbeam".into()).stack_size(8 << 20).spawn(work);
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}")).or_kind(ErrorKind::Device)?;
        Ok(Self { thread: Some((sender, thread)), activity, permits: Arc::default(), places, queue })
    }

    pub fn activity(&self) -> Activity {
        *lock(&self.activity)
    }

    /// Refuses if the queue is full.
    pub fn permit(&self) -> Result<Permit> {
        let Self { places, queue, .. } = *self;
        let more = |count: usize| (count < places + queue).then_some(count + 1);
        match self.permits.fetch_update(Ordering::Relaxed, Ordering::Relaxed, more) {
            Ok(_) => Ok(Permit(self.permits.clone())),
            Err(_) => Err(Error::new(
                ErrorKind::Busy,
                format!("all {places} sequences and the queue of {queue} are in use; try again later, or raise either"),
            )),
        }
    }

    pub fn add(&self, request: Request, client: impl Client + 'static) {
        self.send(Box::new(move |engine| engine.add(request, Box::new(client))));
    }

    /// Makes an idle engine ask its clients again.
    pub fn wake(&self) {
        self.send(Box::new(|_| {}));
    }

    /// Runs a job between two steps, and waits for it.
    pub fn with<T: Send + 'static>(&self, job: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, outcome) = mpsc::channel();
        self.send(Box::new(move |engine| drop(sender.send(job(engine)))));
        outcome.recv().unwrap_or_else(|_| Err(Error::worker_gone()))
    }

    /// If the thread has panicked, the job is dropped, which its owner notices.
    fn send(&self, job: Job) {
        self.thread.iter().zip([job]).for_each(|((sender, _), job)| drop(sender.send(job)));
    }
}

impl Drop for Worker {
    /// Waits, so that the device's memory is free once the model is gone.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
