//! Loading a model.

use crate::{
    Codec, CpuIsa, Device, Draft, Error, ErrorKind, Model, ModelFiles, Progress, Result, Tokenizer,
    bench::Costs,
    device::Settings,
    draft::check_tokens,
    error::{OrKind, check_count},
    model::Loaded,
    placement::{Devices, Placement, USUAL_CACHE_TOKENS},
    skill::Base,
    worker::Worker,
};
use lowbeam_engine::{DraftModel, Drafter, Engine, Layout, Limits};
use lowbeam_plan::{Index, MAX_DRAFT, Plan};
use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

/// Beyond this, f32 cannot tell one position from the next.
pub(crate) const MAX_CONTEXT: usize = 1 << 24;
pub(crate) const MAX_SEQUENCES: usize = 1024;
const MAX_THREADS: usize = 1024;
pub(crate) const MAX_CHUNK: usize = 16_384;
const MAX_QUEUE: usize = 1 << 20;
const MAX_CACHE_TOKENS: usize = 1 << 30;
const DEFAULT_SEQUENCES: usize = 32;
const DEFAULT_QUEUE: usize = 1024;

pub(crate) type ProgressFn = Box<dyn FnMut(Progress) + Send>;

/// Chooses how a [`Model`] loads.
///
/// ```no_run
/// # use lowbeam::{Codec, Model};
/// let model = Model::builder().codec(Codec::Q4TP).context(4096).load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// # Ok::<(), lowbeam::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct ModelBuilder {
    placement: Placement,
    threads: Option<usize>,
    cpu_isa: Option<CpuIsa>,
    context: Option<usize>,
    codec: Option<Codec>,
    deterministic: bool,
    sequences: Option<usize>,
    queue: Option<usize>,
    cache_tokens: Option<usize>,
    cache_bits: Option<u32>,
    chunk: Option<usize>,
    draft: Draft,
    skill_memory: Option<usize>,
    chat_template: Option<String>,
    progress: Option<ProgressFn>,
}

impl ModelBuilder {
    /// Where the model runs; by default, the fastest device.
    pub fn device(self, device: Device) -> Self {
        self.devices([device])
    }

    /// Splits the model by layers among at most 64 devices, in this order. GPUs are filled evenly, and the CPU gets only what
    /// they cannot hold. [`Model::device`] tells the result.
    pub fn devices(mut self, devices: impl IntoIterator<Item = Device>) -> Self {
        self.placement.devices = devices.into_iter().collect();
        self
    }

    /// The layers of each of the [`devices`](Self::devices). The last, which also gets the head, may be left out.
    pub fn layers(mut self, counts: impl IntoIterator<Item = usize>) -> Self {
        self.placement.layers = Some(counts.into_iter().collect());
        self
    }

    /// Leaves all routed experts on the CPU; by default, only those that fit no GPU.
    pub fn experts_on_cpu(mut self, wanted: bool) -> Self {
        self.placement.experts_on_cpu = wanted;
        self
    }

    /// Caps what weights, activations and the cache take of a device or, with [`Device::Auto`], of each GPU; or
    /// if none is used, of the CPU.
    pub fn max_memory(mut self, device: Device, bytes: usize) -> Self {
        self.placement.caps.push((device, bytes));
        self
    }

    /// A second device for the matrix products of prompts, or `None`. [`Device::Auto`] takes a GPU for the CPU's layers where
    /// it measures a gain; that is the default if the [`device`](Self::device) is left to `Auto`.
    pub fn prefill_device(mut self, device: impl Into<Option<Device>>) -> Self {
        self.placement.prefill = Some(device.into());
        self
    }

    /// Is told when a prefill device fails and its work is done again. By default that goes to stderr.
    pub fn on_warning(mut self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.placement.warn = Some(Arc::new(warn));
        self
    }

    /// The threads of the CPU device, at most 1,024; by default, as many as the process may use. Loading and the
    /// reference device use rayon's pool instead.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The kernels of the CPU device; by default, the fastest that the processor runs.
    pub fn cpu_isa(self, isa: CpuIsa) -> Self {
        Self { cpu_isa: Some(isa), ..self }
    }

    /// The most tokens in a prompt and its answer; by default, what the model was trained for. The cache takes
    /// memory only as it fills.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Quantises while loading, to [`Codec::Q4TP`] or [`Codec::Q8_2F`]. Routers, gates and position tables stay as they
    /// are, and a matrix that the codec cannot hold gets `q8_2f`, which [`Model::notes`] reports.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// Makes each logit's bits independent of the batch, the chunk, the number of threads and any reuse of the cache.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// How many generations run in one batch: 32 by default, at most 1,024. More wait in the queue.
    pub fn sequences(self, sequences: usize) -> Self {
        Self { sequences: Some(sequences), ..self }
    }

    /// How many generations may wait for a place in the batch: 1,024 by default, at most 1,048,576. To start one more is
    /// an error of kind [`Busy`](ErrorKind::Busy).
    pub fn queue(self, generations: usize) -> Self {
        Self { queue: Some(generations), ..self }
    }

    /// The tokens that the cache holds, over all generations and cached prefixes. By default, a whole context for each
    /// of the [`sequences`](Self::sequences), or as many as the free memory takes. A smaller cache than the context
    /// shortens that, which [`Model::notes`] reports.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// The bits for each number of the cached keys and values: 16 by default, or 8, which holds nearly twice the tokens
    /// in the same memory and changes the logits a little.
    pub fn cache_bits(self, bits: u32) -> Self {
        Self { cache_bits: Some(bits), ..self }
    }

    /// The prompt tokens read in one step, at most 16,384; by default, what is fastest on the device. Fewer take less
    /// memory and make cancelling quicker.
    pub fn chunk(self, tokens: usize) -> Self {
        Self { chunk: Some(tokens), ..self }
    }

    /// Who guesses the next tokens; by default, [`Draft::Auto`].
    pub fn draft(self, draft: Draft) -> Self {
        Self { draft, ..self }
    }

    /// The bytes of the device's memory for [skills](Model::skill); by default, an eighth of what the cache could take.
    /// Those that do not fit together are paged in as they are asked for.
    pub fn skill_memory(self, bytes: usize) -> Self {
        Self { skill_memory: Some(bytes), ..self }
    }

    /// The source of a Jinja chat template, in place of the model's own. Loading fails if it is broken.
    pub fn chat_template(self, source: impl Into<String>) -> Self {
        Self { chat_template: Some(source.into()), ..self }
    }

    /// Is told how any download is going.
    pub fn on_progress(self, progress: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Loads a `.cmf`, `.gguf` or `.safetensors` file, a Hugging Face folder, or a hub name (`owner/name`,
    /// `owner/name:Q4_K_M`), which is downloaded unless it is in the cache.
    pub fn load(mut self, source: impl AsRef<Path>) -> Result<Model> {
        self.codec.map_or(Ok(()), Codec::check_encodable)?;
        let backend = self.backend()?;
        let (files, mut notes) = (self.open(source.as_ref())?, Vec::new());
        let model = self.quantised(self.draft.build(&files, &mut notes)?, &mut notes)?;
        let base = Base { model, checkpoint: Some(files.checkpoint), codec: self.codec };
        self.finish(backend, base, notes)
    }

    /// Makes a model of one of the [`shapes`](Self::shapes) with random weights and no tokenizer, for benchmarks.
    /// The [`codec`](Self::codec) may be any, and is `q4tp` by default.
    pub fn random(self, shape: &str) -> Result<Model> {
        let backend = self.backend()?;
        let codec = self.codec.unwrap_or(Codec::Q4TP);
        let model = lowbeam_models::random(shape, codec.0).or_kind(ErrorKind::InvalidOption)?;
        self.finish(backend, Base { model, checkpoint: None, codec: None }, Vec::new())
    }

    /// The shapes that [`random`](Self::random) knows.
    pub fn shapes() -> &'static [&'static str] {
        lowbeam_models::SHAPES
    }

    fn open(&mut self, source: &Path) -> Result<ModelFiles> {
        ModelFiles::open_with_progress(source, |news| self.progress.iter_mut().for_each(|progress| progress(news)))
    }

    fn quantised(&self, mut model: lowbeam_models::Model, notes: &mut Vec<String>) -> Result<lowbeam_models::Model> {
        notes.extend(self.codec.map(|codec| codec.apply(&mut model.plan)).transpose()?.unwrap_or_default());
        Ok(model)
    }

    /// Checks the options and opens the devices.
    fn backend(&self) -> Result<Devices> {
        let counts = [
            ("the number of threads", self.threads, MAX_THREADS),
            ("the context", self.context, MAX_CONTEXT),
            ("the number of sequences", self.sequences, MAX_SEQUENCES),
            ("the cache's tokens", self.cache_tokens, MAX_CACHE_TOKENS),
            ("the queue", self.queue.filter(|&queue| queue > 0), MAX_QUEUE),
            ("the chunk", self.chunk, MAX_CHUNK),
        ];
        counts.into_iter().try_for_each(|(name, count, max)| check_count(name, count.unwrap_or(1), max))?;
        if let Some(bits) = self.cache_bits.filter(|bits| ![8, 16].contains(bits)) {
            return Err(Error::new(ErrorKind::InvalidOption, format!("the cache's bits must be 8 or 16, not {bits}")));
        }
        self.placement.open(Settings {
            threads: self.threads,
            cpu_isa: self.cpu_isa,
            deterministic: self.deterministic,
            ..Settings::default()
        })
    }

    fn finish(mut self, mut devices: Devices, mut base: Base, mut notes: Vec<String>) -> Result<Model> {
        let mut text = base.checkpoint.as_mut().map(|own| std::mem::take(&mut own.text)).unwrap_or_default();
        if self.chat_template.is_some() {
            text.chat_template.clone_from(&self.chat_template);
            text.named_templates.clear();
        }
        let small = if let Draft::Model(source) = self.draft.clone() { Some(self.open(&source)?) } else { None };
        let small_plan = small.as_ref().map(|files| self.quantised(files.build()?, &mut Vec::new())).transpose()?;
        let small_plan = small_plan.map(|small| small.plan);
        base.model.plan = base.model.plan.with_int8_kv_cache(self.cache_bits == Some(8));
        let (model, plan, trained) = (&base.model, &base.model.plan, base.model.context);
        let positions = plan.table_rows(Index::Position).unwrap_or(MAX_CONTEXT);
        let context = self.context.unwrap_or(trained.min(positions));
        if context > positions {
            let message = format!("the model has {positions} positions, too few for a context of {context}");
            return Err(Error::new(ErrorKind::InvalidOption, message));
        }
        if context > trained {
            notes.push(format!("the model was trained for {trained} tokens, and answers worse beyond them"));
        }
        notes.extend(model.skipped.iter().map(|part| format!("skipped {part}")));
        let sequences = self.sequences.unwrap_or(DEFAULT_SEQUENCES);
        let saves = MAX_DRAFT * sequences.min(2);
        let (cache_tokens, skill_bytes, layout) = (self.cache_tokens, self.skill_memory, Layout::of(plan));
        let least_context = self.context.unwrap_or(context.min(USUAL_CACHE_TOKENS));
        let limits = |rows| Limits {
            least_context,
            cache_tokens,
            saves,
            skill_bytes,
            ..Limits::new(context, sequences, self.chunk.unwrap_or(rows))
        };
        let first = devices.first();
        let reserved =
            small_plan.iter().flat_map(Plan::held_weights).map(|(_, matrix)| first.weight_bytes(matrix)).sum();
        let needs = [cache_tokens.unwrap_or(least_context), reserved];
        let backend = devices.place(plan, |rows| layout.capacity(limits(rows)), needs)?;
        notes.splice(0..0, devices.notes);
        let small_rows = limits(first.preferred_rows()).rows;
        let limits = Limits { interleaved_rows: backend.interleaved_rows(), ..limits(backend.preferred_rows()) };
        let mut drafting = self.draft.costs(backend.as_ref(), plan, small_plan.as_ref())?;
        let start = || {
            drafting.drafter = plan.mtp_head().map(|_| Drafter::Head);
            if let Some(plan) = &small_plan {
                let limits = Limits {
                    context: context.min(plan.table_rows(Index::Position).unwrap_or(context)),
                    saves: 0,
                    checkpoints: sequences + 2,
                    rows: small_rows,
                    ..limits
                };
                drafting.drafter = Some(Drafter::Model(Box::new(DraftModel::new(first.as_ref(), plan, limits)?)));
            }
            backend
                .compile(plan, layout.capacity(limits))
                .map(|executor| Engine::with_drafting(executor, layout, limits, drafting))
        };
        let sampling = text.sampling.clone();

        // The tokenizer is built on one thread, beside the weights; its source is dropped as soon as it is.
        let (engine, tokenizer) = std::thread::scope(|scope| {
            let tokenizer = scope.spawn(move || Tokenizer::new(&text));
            (start(), tokenizer.join())
        });
        let engine = engine.or_kind(ErrorKind::Model)?;
        let tokenizer = tokenizer.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if self.chat_template.is_some() {
            tokenizer.as_ref().map_err(Error::clone)?.template()?;
        }
        small.iter().try_for_each(|small| check_tokens(&tokenizer, small, layout.vocabulary))?;
        let (asked, context) = (context, engine.capacity().context);
        if context < asked {
            notes.push(format!("the cache holds {context} tokens, so that is the context, not {asked}"));
        }
        if engine.places() < sequences {
            notes.push(format!("the cache has room for {} sequences at once, not {sequences}", engine.places()));
        }
        Ok(Model(
            Arc::new(Loaded {
                worker: Worker::new(engine, self.queue.unwrap_or(DEFAULT_QUEUE))?,
                tokenizer,
                layout,
                costs: Costs::of(plan),
                bandwidth: OnceLock::new(),
                device: backend.describe(),
                cuda: devices.cuda,
                sampling,
                context,
                notes,
                base,
            }),
            None,
        ))
    }
}

impl fmt::Debug for ModelBuilder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ModelBuilder")
            .field("devices", &self.placement.devices)
            .field("codec", &self.codec)
            .finish_non_exhaustive()
    }
}
