use crate::{Chat, Error, GenerateOptions, Generation, Logits, ModelBuilder, Result, Tokenizer, bench::Costs};
use lowbeam_engine::{Engine, Event, Layout, Request, SequenceId, Status};
use lowbeam_format::SamplingDefaults;
use std::{
    fmt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

/// A model loaded on a device. Clones are cheap and share the weights; threads that use them take turns, step by step.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub engine: Mutex<Engine>,
    pub device: String,
    pub cuda: Option<lowbeam_cuda::Cuda>,
    /// A missing or broken tokenizer fails only what needs text.
    pub tokenizer: Result<Tokenizer>,
    pub sampling: SamplingDefaults,
    pub layout: Layout,
    pub context: usize,
    pub costs: Costs,
    pub bandwidth: OnceLock<Option<f64>>,
    pub notes: Vec<String>,
}

impl Model {
    /// Loads a path or a hub name with the default options; see [`ModelBuilder::load`].
    pub fn load(source: impl AsRef<Path>) -> Result<Self> {
        Self::builder().load(source)
    }

    /// The default options, to be changed.
    pub fn builder() -> ModelBuilder {
        ModelBuilder::default()
    }

    /// Starts a conversation. It fails if the model has no working chat template.
    pub fn chat(&self) -> Result<Chat> {
        self.tokenizer()?.template()?;
        Ok(Chat::new(self.clone()))
    }

    /// Continues a raw prompt, without the chat template. Control tokens in the text are recognised.
    pub fn complete(&self, prompt: &str, options: &GenerateOptions) -> Result<Generation<'static>> {
        self.complete_ids(&self.tokenizer()?.encode(prompt)?, options)
    }

    /// Continues a prompt of token ids. With no tokenizer there is no text, and no end-of-text token either:
    /// read [`Generation::tokens`].
    pub fn complete_ids(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'static>> {
        Generation::start(self, Request { prompt, ..Request::default() }, options)
    }

    /// The logits at each position of `ids` from `first` on. They are computed as they are taken, some rows at a time.
    pub fn logits(&self, ids: &[u32], first: usize) -> Result<Logits> {
        Ok(Logits::new(self.start(&Request { prompt: ids, logits_from: Some(first), ..Request::default() })?))
    }

    /// The tokenizer, or why there is none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(Error::clone)
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// The device and its kernels, in words.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// The kernels compiled so far for want of a copy in the disk cache; `None` on a device that compiles none.
    /// Each is compiled at the first step that needs it.
    pub fn compiled_kernels(&self) -> Option<usize> {
        self.0.cuda.as_ref().map(lowbeam_cuda::Cuda::compiled)
    }

    /// What the user should be told about the loading: a GPU passed over, parts skipped, and matrices that took another
    /// codec.
    pub fn notes(&self) -> &[String] {
        &self.0.notes
    }

    pub(crate) fn engine(&self) -> MutexGuard<'_, Engine> {
        // Sequences are released while a panic unwinds, where a second one would abort.
        self.0.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn start(&self, request: &Request) -> Result<Sequence> {
        let mut engine = self.engine();
        let id = engine.start(request).map_err(Error::engine)?;
        Ok(Sequence { model: self.clone(), id, cached: engine.cached(id) })
    }
}

/// A sequence of the engine, released when it is dropped.
#[derive(Debug)]
pub(crate) struct Sequence {
    pub model: Model,
    pub id: SequenceId,
    /// The prompt tokens that it found in the cache.
    pub cached: usize,
}

impl Sequence {
    /// Runs one step; the status is `Running` if another can follow.
    pub fn step(&self, mut report: impl FnMut(Event)) -> Result<Status> {
        let mut engine = self.model.engine();
        engine.step(&[self.id], |_, event| report(event)).map_err(Error::engine)?;
        Ok(engine.status(self.id).unwrap_or(Status::Done))
    }

    /// Ends it, and keeps the cache for as long as there is room.
    pub fn park(&self) {
        self.model.engine().park(self.id);
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.model.engine().release(self.id);
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("device", &self.0.device)
            .field("context", &self.0.context)
            .finish_non_exhaustive()
    }
}
