//! A request in no protocol's terms, and the one way to start it.

use crate::{
    error::{Error, Result},
    run::Run,
};
use lowbeam::{Cancel, Conversation, ErrorKind, GenerateOptions, Generation, Model};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// How long one job may start generations before other requests get the thread.
const TURN: Duration = Duration::from_millis(20);

pub enum Input {
    Text(String),
    Ids(Vec<u32>),
    Conversation(Conversation),
}

#[derive(Default)]
pub struct Job {
    pub model: Option<String>,
    pub inputs: Vec<Input>,
    /// The parameter that the inputs came in.
    pub param: &'static str,
    /// The answers to each input.
    pub n: usize,
    /// All settings but the seed and the stop strings.
    pub options: GenerateOptions,
    pub seed: Option<u64>,
    pub stops: Vec<String>,
    /// An answer ends if it has reasoned for more tokens than this.
    pub reasoning_budget: Option<usize>,
    pub stream: bool,
}

/// The model behind the routes.
pub struct Served {
    pub model: Model,
    /// At least one.
    pub names: Vec<String>,
    /// Whether a request may call it by any other name too.
    pub any_name: bool,
    pub since: u64,
    /// Ends the generations that outlast a drain.
    pub closing: Cancel,
}

impl Served {
    pub fn new(model: Model, name: &str) -> Self {
        Self { model, names: vec![name.to_owned()], any_name: true, since: now(), closing: Cancel::new() }
    }

    /// The name to answer under, if `model` is served here.
    pub fn name(&self, model: Option<&str>) -> Result<&str> {
        let asked = model.unwrap_or_default();
        match self.names.iter().find(|name| *name == asked) {
            Some(name) => Ok(name),
            None if self.any_name || asked.is_empty() => Ok(&self.names[0]),
            None => {
                let message = format!("this server has {}, and no model {asked:?}", self.names.join(", "));
                Err(Error::new(404, message).param("model").code("model_not_found"))
            }
        }
    }
}

/// A job whose generations are being started. Dropping it stops those that have been.
pub struct Starting {
    model: Model,
    name: String,
    job: Job,
    generations: Vec<Generation<'static>>,
}

impl Starting {
    pub fn new(served: &Served, mut job: Job) -> Result<Self> {
        job.options = job.stops.iter().fold(job.options.cancel(&served.closing), GenerateOptions::stop);
        let name = served.name(job.model.as_deref())?.to_owned();
        Ok(Self { model: served.model.clone(), name, job, generations: Vec::new() })
    }

    /// Starts at least one more. Each tokenizes and compiles its grammar, so a costly job comes back for more turns.
    pub fn advance(mut self) -> Result<Self> {
        let began = Instant::now();
        loop {
            self.generations.push(self.start(self.generations.len())?);
            if self.is_done() || began.elapsed() > TURN {
                return Ok(self);
            }
        }
    }

    pub fn is_done(&self) -> bool {
        self.generations.len() == self.job.inputs.len() * self.job.n
    }

    pub fn into_run(self) -> Run {
        Run::new(self.model, self.name, self.job, self.generations)
    }

    fn start(&self, index: usize) -> Result<Generation<'static>> {
        let Self { model, job, .. } = self;
        let seed = job.seed.map(|seed| seed.wrapping_add((index % job.n) as u64));
        let options = seed.into_iter().fold(job.options.clone(), GenerateOptions::seed);
        let started = match &job.inputs[index / job.n] {
            Input::Text(text) => model.complete(text, &options),
            Input::Ids(ids) => model.complete_ids(ids, &options),
            Input::Conversation(conversation) => model.reply(conversation, &options),
        };
        started.map_err(|error| match error.kind() {
            ErrorKind::ContextExceeded => Error::refused(error).param(job.param),
            _ => Error::refused(error),
        })
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
