//! A request in no protocol's terms, and the one way to start it.

use crate::{
    error::{Error, Result},
    run::Run,
};
use lowbeam::{Cancel, Conversation, ErrorKind, GenerateOptions, Model};
use std::time::{SystemTime, UNIX_EPOCH};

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

    /// Starts all of a job's generations, or none. It tokenizes and compiles grammars, so it may take a while.
    pub fn start(&self, job: Job) -> Result<Run> {
        let name = self.name(job.model.as_deref())?;
        let options = job.stops.iter().fold(job.options.clone().cancel(&self.closing), GenerateOptions::stop);
        let mut generations = Vec::new();
        for (input, i) in job.inputs.iter().flat_map(|input| (0..job.n as u64).map(move |i| (input, i))) {
            let options = job.seed.iter().fold(options.clone(), |options, seed| options.seed(seed.wrapping_add(i)));
            let started = match input {
                Input::Text(text) => self.model.complete(text, &options),
                Input::Ids(ids) => self.model.complete_ids(ids, &options),
                Input::Conversation(conversation) => self.model.reply(conversation, &options),
            };
            generations.push(started.map_err(|error| match error.kind() {
                ErrorKind::ContextExceeded => Error::refused(error).param(job.param),
                _ => Error::refused(error),
            })?);
        }
        Ok(Run::new(self.model.clone(), name, job, generations))
    }
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}
