//! A request in no protocol's terms, and the one way to start it.

use crate::{
    error::{Error, Result},
    limits,
    log::RequestLog,
    metrics::Latencies,
    protocol::{Defaults, tools::ToolName},
    run::Run,
    skills::Skills,
    store::{MemoryStore, Store},
};
use lowbeam::{Cancel, Conversation, ErrorKind, GenerateOptions, Generation, Model};
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

/// How long one job may start generations before other requests get the thread.
const TURN: Duration = Duration::from_millis(20);
/// The most that an error lists.
const LISTED_NAMES: usize = 40;

#[derive(Clone)]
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
    /// Whether the answer is held to be JSON, which a stop string can only cut short.
    pub is_json: bool,
    /// About the size of the schemas and grammars that must be compiled for each answer.
    pub grammar_bytes: usize,
    /// The tools as the client knows them, by the names that the model does.
    pub tool_names: HashMap<String, ToolName>,
    /// For a reply that may be stored: what a cluster picks its conversation's replica by. The reply's id begins with it.
    pub route: Option<String>,
}

impl Job {
    /// Applies a setting if it was given.
    pub fn set<T>(&mut self, value: Option<T>, method: impl FnOnce(GenerateOptions, T) -> GenerateOptions) {
        if let Some(value) = value {
            self.options = method(std::mem::take(&mut self.options), value);
        }
    }
}

/// The model behind the routes.
pub struct Served {
    pub model: Model,
    /// At least one.
    pub names: Vec<String>,
    /// Whether a request may call it by any other name too, for as long as there can be no skill that it might mean.
    pub any_name: bool,
    pub skills: Skills,
    pub defaults: Defaults,
    pub store: Arc<dyn Store>,
    pub latencies: Latencies,
    pub since: u64,
    /// Ends the generations that outlast a drain.
    pub closing: Cancel,
}

impl Served {
    pub fn new(model: Model, name: &str) -> Self {
        Self {
            model,
            names: vec![name.to_owned()],
            any_name: true,
            skills: Skills::default(),
            defaults: Defaults::default(),
            store: Arc::new(MemoryStore::default()),
            latencies: Latencies::default(),
            since: now(),
            closing: Cancel::new(),
        }
    }

    /// The name to answer under and the model to answer with, if `model` is served here.
    pub fn find(&self, model: Option<&str>) -> Result<(String, Model)> {
        let (asked, skills) = (model.unwrap_or_default(), self.skills.all());
        let any_name = self.any_name && skills.is_empty() && self.skills.folder.is_none();
        if let Some(model) = skills.get(asked).or(self.names.iter().any(|name| name == asked).then_some(&self.model)) {
            return Ok((asked.into(), model.clone()));
        }
        if any_name || asked.is_empty() {
            return Ok((self.names[0].clone(), self.model.clone()));
        }
        let known: Vec<&str> = self.names.iter().chain(skills.keys()).take(LISTED_NAMES).map(String::as_str).collect();
        let message = format!("this server has {}, and no model {asked:?}", known.join(", "));
        Err(Error::new(404, message).param("model").code("model_not_found"))
    }
}

/// A job whose generations are being started. Dropping it stops those that have been.
pub struct Starting {
    model: Model,
    name: String,
    latencies: Latencies,
    job: Job,
    generations: Vec<Generation<'static>>,
    cancel: Cancel,
}

impl Starting {
    pub fn new(served: &Served, mut job: Job) -> Result<Self> {
        static JOBS: AtomicU64 = AtomicU64::new(0);
        let cancel = served.closing.child();
        let options = job.options.cancel(&cancel).group(JOBS.fetch_add(1, Ordering::Relaxed));
        job.options = job.stops.iter().fold(options, GenerateOptions::stop);
        let (name, model) = served.find(job.model.as_deref())?;
        Ok(Self { model, name, latencies: served.latencies.clone(), job, generations: Vec::new(), cancel })
    }

    /// Interrupts an [`advance`](Self::advance) that is under way on another thread.
    pub fn cancel_flag(&self) -> Cancel {
        self.cancel.clone()
    }

    pub fn has_large_grammar(&self) -> bool {
        self.job.grammar_bytes > limits::LARGE_GRAMMAR_BYTES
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

    pub fn is_streamed(&self) -> bool {
        self.job.stream
    }

    pub fn is_done(&self) -> bool {
        self.generations.len() == self.job.inputs.len() * self.job.n
    }

    /// The names under which the keywords that no mask enforces count as ignored.
    pub fn unenforced(&self) -> impl Iterator<Item = String> {
        let keywords = self.generations.first().map_or(&[][..], Generation::unenforced_keywords);
        keywords.iter().map(|keyword| format!("schema.{keyword}"))
    }

    pub fn into_run(self, log: RequestLog) -> Run {
        Run::new(self.model, self.name, self.job, self.generations, self.latencies, log)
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
