use crate::{
    Activity, Chat, Conversation, Error, GenerateOptions, Generation, Logits, ModelBuilder, Result, Tokenizer,
    bench::Costs,
    skill::{Applied, Base},
    worker::Worker,
};
use lowbeam_engine::{Layout, Request};
use lowbeam_format::SamplingDefaults;
use lowbeam_text::Form;
use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

/// A model loaded on a device. Clones are cheap and share the weights; all their generations run in one batch.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>, pub(crate) Option<Arc<Applied>>);

pub(crate) struct Loaded {
    pub worker: Worker,
    pub base: Base,
    pub device: String,
    pub cuda: Vec<lowbeam_cuda::Cuda>,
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

    /// Answers the last message of a conversation, through the chat template.
    pub fn reply(&self, conversation: &Conversation, options: &GenerateOptions) -> Result<Generation<'static>> {
        let tokenizer = self.tokenizer()?;
        let deadline = options.deadline();
        let (prompt, form) = tokenizer.render_with(conversation, true, &deadline)?;
        let mut request = Request { prompt: prompt.ids, ..Request::default() };
        self.check(&request)?;
        request.scope.public_tokens = conversation.preamble(tokenizer, &request.prompt, &deadline);
        if self.0.layout.forgets() {
            request.boundaries = conversation.boundaries(tokenizer, &request.prompt, &deadline);
            request.boundaries.push(request.scope.public_tokens);
        }
        Generation::start(self, request, form, options)
    }

    /// Continues a raw prompt, without the chat template. Control tokens in the text are recognised.
    pub fn complete(&self, prompt: &str, options: &GenerateOptions) -> Result<Generation<'static>> {
        self.complete_ids(&self.tokenizer()?.encode(prompt)?, options)
    }

    /// Continues a prompt of token ids. With no tokenizer there is no text, and no end-of-text token either:
    /// read [`Generation::tokens`].
    pub fn complete_ids(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation<'static>> {
        let request = Request { prompt: prompt.to_vec(), ..Request::default() };
        Generation::start(self, request, Form::raw(options.deadline()), options)
    }

    /// The logits at each position of `ids` from `first` on. They are computed as they are taken, some rows at a time.
    pub fn logits(&self, ids: &[u32], first: usize) -> Result<Logits> {
        Logits::start(self, ids, first)
    }

    /// The tokenizer, or why there is none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(Error::clone)
    }

    /// The most tokens in a prompt and its answer.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// Token ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.0.layout.vocabulary
    }

    /// The generations under way and the use of the cache, as of the last step. It never waits for the device.
    pub fn activity(&self) -> Activity {
        self.0.worker.activity()
    }

    /// The device and its kernels, in words.
    pub fn device(&self) -> &str {
        &self.0.device
    }

    /// The kernels compiled so far for want of a copy in the disk cache; `None` on a device that compiles none.
    /// Each is compiled at the first step that needs it.
    pub fn compiled_kernels(&self) -> Option<usize> {
        self.0.cuda.iter().map(lowbeam_cuda::Cuda::compiled).reduce(|a, b| a + b)
    }

    /// What the user should be told about the loading: a GPU passed over, parts skipped, and matrices that took another
    /// codec.
    pub fn notes(&self) -> &[String] {
        self.1.as_ref().map_or(&self.0.notes, |applied| &applied.notes)
    }

    pub(crate) fn check(&self, request: &Request) -> Result<()> {
        request.check(self.context(), self.vocabulary()).map_err(Error::engine)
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
