//! From a model's files to a running engine.
//!
//! The devices are opened first, so that a mistake shows before any download. Then the plan is built, placed on the
//! devices and compiled, and the engine goes to a thread of its own.

use super::{
    builder::ModelBuilder,
    draft::{Draft, check_same_vocabulary},
};
use crate::{
    codec::Codec,
    device::{DeviceSet, DeviceSettings, MemoryNeeds, SharedBackend},
    error::{Error, ErrorKind, OrKind, Result},
    files::{ModelFiles, Modelfile, PlannedModel},
    limits::MAX_CONTEXT,
    model::{BaseModel, Model, SharedModel, TokenCosts},
    text::Tokenizer,
    worker::Worker,
};
use lowbeam_engine::{DraftModel, Drafter, Engine, Layout, Limits};
use lowbeam_format::TextAssets;
use lowbeam_plan::{Index, MAX_DRAFT, Plan};
use std::{
    mem, panic,
    path::Path,
    sync::{Arc, OnceLock},
    thread,
};

const DEFAULT_SEQUENCES: usize = 32;
const DEFAULT_QUEUE: usize = 1024;
/// The tokens of KV cache that a model is sure to get room for, unless its context length was asked for.
const DEFAULT_ASSURED_CONTEXT: usize = 4096;
/// A recurrent model needs a saved state for each draft token. It gets room for the full drafts of so many sequences.
const FULLY_DRAFTING_SEQUENCES: usize = 2;
/// The state checkpoints of a draft model, beyond one for each sequence.
const SPARE_DRAFT_CHECKPOINTS: usize = 2;

/// A smaller model that proposes draft tokens, before any device has it.
struct DraftSource {
    files: ModelFiles,
    plan: Plan,
}

/// A model on its devices.
struct Loaded {
    engine: Engine,
    /// What the engine was asked to make room for.
    limits: Limits,
    /// The devices and what each holds, in words for the user.
    device: String,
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
}

impl ModelBuilder {
    /// Loads a `.cmf`, `.gguf` or `.safetensors` file, a Hugging Face folder, a model in Ollama's store
    /// (`ollama:NAME:TAG`), or a hub name (`owner/name`, `owner/name:Q4_K_M`) or address, which is downloaded unless it
    /// is in the cache. An Ollama model's adapter is its [skill](Model::skill).
    pub fn load(mut self, source: impl AsRef<Path>) -> Result<Model> {
        if let Some(codec) = self.codec {
            codec.check_usable_at_load()?;
        }
        let devices = self.open_devices()?;
        let files = self.open_files(source.as_ref())?;
        let mut notes = Vec::new();
        let mut planned = self.draft.build_target(&files, &mut notes)?;
        if let Some(codec) = self.codec {
            notes.extend(codec.quantise(&mut planned.plan)?);
        }
        let adapter = files.modelfile.open_adapter()?;
        let base = BaseModel { planned, checkpoint: Some(files.checkpoint), codec: self.codec };
        let model = self.start(devices, base, &files.modelfile, notes)?;
        match adapter {
            Some(adapter) => model.with_own_adapter(&adapter),
            None => Ok(model),
        }
    }

    /// Makes a model of one of the [`shapes`](Self::shapes) with random weights and no tokenizer, for benchmarks.
    /// The [`codec`](Self::codec) may be any, and is `q4tp` by default.
    pub fn random(self, shape: &str) -> Result<Model> {
        let devices = self.open_devices()?;
        let codec = self.codec.unwrap_or(Codec::Q4TP);
        let planned = lowbeam_models::random(shape, codec.0).or_kind(ErrorKind::InvalidOption)?;
        self.start(devices, BaseModel { planned, checkpoint: None, codec: None }, &Modelfile::default(), Vec::new())
    }

    /// The shapes that [`random`](Self::random) knows.
    pub fn shapes() -> &'static [&'static str] {
        lowbeam_models::SHAPES
    }

    /// Checks the options and opens the devices.
    fn open_devices(&self) -> Result<DeviceSet> {
        self.check_ranges()?;
        let settings = DeviceSettings {
            threads: self.threads,
            cpu_isa: self.cpu_isa,
            wgpu_profile: self.wgpu_profile,
            deterministic: self.deterministic,
            ..DeviceSettings::default()
        };
        DeviceSet::open(&self.placement, settings)
    }

    fn open_files(&mut self, source: &Path) -> Result<ModelFiles> {
        match &mut self.progress {
            Some(progress) => ModelFiles::open_with_progress(source, progress),
            None => ModelFiles::open(source),
        }
    }

    /// Puts a planned model on the devices and starts its engine. `notes` holds what the user is to be told so far.
    fn start(
        mut self,
        mut devices: DeviceSet,
        mut base: BaseModel,
        modelfile: &Modelfile,
        mut notes: Vec<String>,
    ) -> Result<Model> {
        let text_assets = self.take_text_assets(&mut base);
        let sampling = text_assets.sampling.clone();
        notes.extend(text_assets.notes.iter().chain(&text_assets.template_note).cloned());
        let wanted_context = self.choose_context(&base.planned, modelfile, &mut notes)?;
        let draft_source = self.open_draft_source(wanted_context)?;
        base.planned.fit_to_context(wanted_context).or_kind(ErrorKind::Model)?;
        base.planned.plan = base.planned.plan.with_int8_kv_cache(self.cache_bits == Some(8));
        let plan = &base.planned.plan;
        let layout = Layout::of(plan);
        notes.extend(base.planned.skipped.iter().map(|part| format!("skipped {part}")));

        // The tokenizer is built on another thread while the weights load, and its source is dropped as soon as it is.
        let (loaded, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(move || Tokenizer::with_modelfile(&text_assets, modelfile));
            let loaded =
                devices.load_with(|devices| self.load_on(devices, plan, wanted_context, draft_source.as_ref()));
            (loaded, tokenizer.join())
        });
        let Loaded { engine, limits, device } = loaded?;
        let tokenizer = tokenizer.unwrap_or_else(|payload| panic::resume_unwind(payload));
        // The model's own template may be broken for as long as nothing uses it, but the user's must work.
        if self.chat_template.is_some() {
            tokenizer.as_ref().map_err(Error::clone)?.template()?;
        }
        if let (Some(source), Ok(tokenizer)) = (&draft_source, &tokenizer) {
            check_same_vocabulary(tokenizer, &source.files, layout.vocabulary)?;
        }

        notes.extend(shortfall_notes(&engine, limits));
        let mut answer_defaults = modelfile.answer.clone();
        answer_defaults
            .stops
            .retain(|stop| tokenizer.as_ref().is_ok_and(|tokenizer| !tokenizer.inner.is_eos_text(stop)));
        let shared = SharedModel {
            context: engine.capacity().context,
            worker: Worker::new(engine, self.queue.unwrap_or(DEFAULT_QUEUE))?,
            device,
            cuda: devices.cuda(),
            tokenizer,
            sampling,
            answer_defaults,
            layout,
            costs: TokenCosts::of(plan),
            memory_bandwidth: OnceLock::new(),
            notes: [devices.notes(), notes].concat(),
            base,
        };
        Ok(Model { shared: Arc::new(shared), applied: None })
    }

    /// Takes the tokenizer's source out of the checkpoint, with the user's chat template in place of the model's.
    fn take_text_assets(&self, base: &mut BaseModel) -> TextAssets {
        let mut assets = match &mut base.checkpoint {
            Some(checkpoint) => mem::take(&mut checkpoint.text),
            None => TextAssets::default(),
        };
        if let Some(template) = &self.chat_template {
            assets.chat_template = Some(template.clone());
            assets.named_templates.clear();
            assets.template_note = None;
        }
        assets
    }

    /// Opens the draft model, if there is to be one. It is quantised as the model is.
    fn open_draft_source(&mut self, context: usize) -> Result<Option<DraftSource>> {
        let Draft::Model(source) = self.draft.clone() else { return Ok(None) };
        let files = self.open_files(&source)?;
        let mut planned = files.build()?;
        planned.fit_to_context(context).or_kind(ErrorKind::Model)?;
        let mut plan = planned.plan;
        if let Some(codec) = self.codec {
            codec.quantise(&mut plan)?;
        }
        Ok(Some(DraftSource { files, plan }))
    }

    /// The context length to ask the engine for. A model with a table of position embeddings cannot go past its end.
    fn choose_context(&self, model: &PlannedModel, modelfile: &Modelfile, notes: &mut Vec<String>) -> Result<usize> {
        let trained = model.context;
        let positions = model.plan.table_rows(Index::Position).unwrap_or(MAX_CONTEXT);
        // As in Ollama, a Modelfile can only shorten the context.
        let default = modelfile.context.or(model.short_context).unwrap_or(trained).min(trained).min(positions);
        let context = self.context.unwrap_or(default);
        if context > positions {
            let message = format!("the model has {positions} positions, too few for a context of {context}");
            return Err(Error::invalid_option(message));
        }
        if context > trained {
            notes.push(format!("the model was trained for {trained} tokens, and answers worse beyond them"));
        }
        match model.short_context {
            Some(short) if context > short => notes.push(format!(
                "a context over {short} tokens takes LongRoPE's long factors, which change short answers too"
            )),
            Some(_) if self.context.is_none() && context < trained => notes.push(format!(
                "the context is {context} tokens, for LongRoPE's short factors; up to {trained} may be asked for"
            )),
            _ => {}
        }
        Ok(context)
    }

    /// The part of the context that comes before all else when memory is short.
    fn assured_context(&self, context: usize) -> usize {
        self.context.unwrap_or(context.min(DEFAULT_ASSURED_CONTEXT))
    }

    /// What the engine is to make room for, on a back end whose best prefill batch size is `preferred_rows`.
    fn limits(&self, context: usize, preferred_rows: usize) -> Limits {
        let sequences = self.sequences.unwrap_or(DEFAULT_SEQUENCES);
        Limits {
            least_context: self.assured_context(context),
            cache_tokens: self.cache_tokens,
            saves: MAX_DRAFT * sequences.min(FULLY_DRAFTING_SEQUENCES),
            skill_bytes: self.skill_memory,
            ..Limits::new(context, sequences, self.chunk.unwrap_or(preferred_rows))
        }
    }

    /// Places a model on the devices, and loads its weights.
    fn load_on(
        &self,
        devices: &mut DeviceSet,
        plan: &Plan,
        context: usize,
        draft_source: Option<&DraftSource>,
    ) -> Result<Loaded> {
        let layout = Layout::of(plan);
        // A draft model runs whole on the first device.
        let draft_backend = devices.first_backend();
        let needs = MemoryNeeds {
            kv_cache_tokens: self.cache_tokens.unwrap_or(self.assured_context(context)),
            draft_model_bytes: draft_source.map_or(0, |source| source.weight_bytes(&draft_backend)),
        };
        let backend = devices.place(plan, |rows| layout.capacity(self.limits(context, rows)), needs)?;
        let limits =
            Limits { interleaved_rows: backend.interleaved_rows(), ..self.limits(context, backend.preferred_rows()) };

        // The draft model loads first, since the model's KV cache takes what is left.
        let mut drafting = self.draft.drafting(backend.as_ref(), plan, draft_source.map(|source| &source.plan))?;
        if let Some(source) = draft_source {
            let positions = source.plan.table_rows(Index::Position).unwrap_or(limits.context);
            let draft_limits = Limits {
                context: limits.context.min(positions),
                saves: 0,
                checkpoints: limits.sequences + SPARE_DRAFT_CHECKPOINTS,
                rows: self.chunk.unwrap_or(draft_backend.preferred_rows()),
                ..limits
            };
            let draft_model =
                DraftModel::new(draft_backend.as_ref(), &source.plan, draft_limits).or_kind(ErrorKind::Model)?;
            drafting.drafter = Some(Drafter::Model(Box::new(draft_model)));
        } else if plan.mtp_head().is_some() {
            drafting.drafter = Some(Drafter::Head);
        }
        let executor = backend.compile(plan, layout.capacity(limits)).or_kind(ErrorKind::Model)?;
        let engine = Engine::with_drafting(executor, layout, limits, drafting);
        Ok(Loaded { engine, limits, device: backend.describe() })
    }
}

impl DraftSource {
    /// The bytes that its weights will take on a device.
    fn weight_bytes(&self, backend: &SharedBackend) -> usize {
        self.plan.held_weights().map(|(_, matrix)| backend.weight_bytes(matrix)).sum()
    }
}

/// Notes for the user on where the memory allowed less than was asked for.
fn shortfall_notes(engine: &Engine, asked: Limits) -> Vec<String> {
    let mut notes = Vec::new();
    let context = engine.capacity().context;
    if context < asked.context {
        notes.push(format!("the KV cache holds {context} tokens, so that is the context, not {}", asked.context));
    }
    let slots = engine.sequence_slots();
    if slots < asked.sequences {
        notes.push(format!("the KV cache has room for {slots} sequences at once, not {}", asked.sequences));
    }
    notes
}
