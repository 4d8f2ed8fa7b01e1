//! Submits a job's generations to the model.

use super::{
    job::{Input, Job},
    run::Run,
};
use crate::{
    error::{Error, Result},
    limits,
    served::{NamedModel, ServedModel},
    telemetry::{Latencies, RequestLog},
};
use lowbeam::{Cancel, ErrorKind, Generation};
use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

/// How long one job may start generations before other requests get the thread.
const TIME_SLICE: Duration = Duration::from_millis(20);

/// The scheduler shares its room fairly among groups, and each job's generations are one group.
static NEXT_GROUP: AtomicU64 = AtomicU64::new(0);

/// A job whose generations are being started. Dropping it stops those that have been.
pub struct StartingJob {
    target: NamedModel,
    latencies: Latencies,
    job: Job,
    /// Those started so far, in the order of the answers.
    generations: Vec<Generation<'static>>,
    cancel: Cancel,
}

impl StartingJob {
    /// No generation starts before [`advance`](Self::advance).
    pub fn new(served: &ServedModel, target: NamedModel, mut job: Job) -> Self {
        let cancel = served.shutdown.child();
        job.options = job.options.cancel(&cancel).group(NEXT_GROUP.fetch_add(1, Ordering::Relaxed));
        for stop in &job.stop_strings {
            job.options = job.options.stop(stop);
        }
        Self { target, latencies: served.latencies.clone(), job, generations: Vec::new(), cancel }
    }

    /// A flag that interrupts an [`advance`](Self::advance) that is under way on another thread.
    pub fn cancel_flag(&self) -> Cancel {
        self.cancel.clone()
    }

    pub fn has_large_grammar(&self) -> bool {
        self.job.grammar_bytes > limits::LARGE_GRAMMAR_BYTES
    }

    pub fn has_images(&self) -> bool {
        self.job.has_images
    }

    pub fn is_streamed(&self) -> bool {
        self.job.stream
    }

    pub fn all_started(&self) -> bool {
        self.generations.len() == self.job.answer_count()
    }

    /// Starts generations for one time slice, and at least one. Each tokenizes its prompt and compiles its grammar, so
    /// a costly job needs several calls.
    pub fn advance(mut self) -> Result<Self> {
        let began = Instant::now();
        while !self.all_started() {
            let generation = self.start_generation(self.generations.len())?;
            self.generations.push(generation);
            if began.elapsed() > TIME_SLICE {
                break;
            }
        }
        Ok(self)
    }

    /// The keywords of its schemas that the token masks do not enforce, under the names that report them as ignored.
    pub fn unenforced_keywords(&self) -> Vec<String> {
        let Some(first) = self.generations.first() else { return Vec::new() };
        first.unenforced_keywords().iter().map(|keyword| format!("schema.{keyword}")).collect()
    }

    pub fn into_run(self, log: RequestLog) -> Run {
        Run::new(self.target, self.job, self.generations, self.latencies, log)
    }

    fn start_generation(&self, answer_index: usize) -> Result<Generation<'static>> {
        let job = &self.job;
        let input = &job.inputs[answer_index / job.answers_per_input];
        let mut options = job.options.clone();
        if let Some(seed) = job.seed {
            options = options.seed(seed.wrapping_add((answer_index % job.answers_per_input) as u64));
        }
        let model = &self.target.model;
        let started = match input {
            Input::Text(text) => model.complete(text, &options),
            Input::Ids(ids) => model.complete_ids(ids, &options),
            Input::Conversation(conversation) => model.reply(conversation, &options),
            Input::Infill(prompt) => model.infill(prompt, &options),
        };
        started.map_err(|error| match error.kind() {
            ErrorKind::ContextExceeded => Error::refused(error).param(job.input_param),
            _ => Error::refused(error),
        })
    }
}
