//! From a model's files to a running engine.
//!
//! The devices are opened first, so that a mistake shows before any download. Then the plan is built, placed on the
//! devices and compiled, and the engine goes to a thread of its own.

use super::{
    builder::ModelBuilder,
    draft::{Draft, check_same_vocabulary},
    progress::LoadTracker,
    sizing,
};
use crate::{
    codec::Codec,
    device::{DeviceSet, DeviceSettings, MemoryEstimate, MemoryNeeds, Placed, Reservation, SharedBackend},
    error::{Error, ErrorKind, OrKind, Result},
    files::{ModelFiles, Modelfile, PlannedModel},
    limits::MAX_CONTEXT,
    model::{BaseModel, Model, Runtime, SharedModel, TokenCosts},
    task::Task,
    text::Tokenizer,
    vision::{TowerNeeds, Vision},
    worker::Worker,
};
use lowbeam_engine::{DraftModel, Drafter, Engine, Layout, Limits};
use lowbeam_format::TextAssets;
use lowbeam_models::vision::Tower;
use lowbeam_place::Footprint;
use lowbeam_plan::{Index, Plan, Remedy};
use std::{
    mem, panic,
    path::Path,
    sync::{Arc, OnceLock},
    thread,
};

pub(super) const DEFAULT_QUEUE: usize = 1024;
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
    memory: MemoryEstimate,
    reservation: Option<Reservation>,
}

/// What one device has for the weights of a model that is to run whole there.
pub(crate) struct WeightRoom {
    pub device: String,
    pub backend: SharedBackend,
    pub bytes: usize,
    /// The tokens of KV cache that come beside them.
    pub context: usize,
    /// What the user should be told of the choice of the device.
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
}

impl ModelBuilder {
    /// Loads a `.cmf`, `.gguf` or `.safetensors` file, a Hugging Face folder, a model in Ollama's store
    /// (`ollama:NAME:TAG`), or a hub name (`owner/name`, `owner/name:Q4_K_M`) or address, which is downloaded unless it
    /// is in the cache. An Ollama model's adapter is its [skill](Model::skill).
    pub fn load(mut self, source: impl AsRef<Path>) -> Result<Model> {
        let devices = self.open_devices_for_files()?;
        tracing::debug!("opened the devices");
        let mut files = self.open_files(source.as_ref())?;
        files.mmproj = self.mmproj.clone().or(files.mmproj);
        tracing::debug!("opened the files");
        let mut notes = Vec::new();
        let (planned, tower) = self.build_plans(&files, &devices, &mut notes)?;
        tracing::debug!("built the plan");
        let adapter = files.modelfile.open_adapter()?;
        let base = BaseModel { planned, checkpoint: Some(files.checkpoint), codec: self.codec };
        let model = self.start(devices, base, tower, &files.modelfile, notes)?;
        match adapter {
            Some(adapter) => model.with_own_adapter(&adapter),
            None => Ok(model),
        }
    }

    /// Tells where a model would run and about what it would take there, without reading its weights. The KV cache is
    /// counted as in a [`budget`](Self::budget). It fails for a model that could not be loaded with these options.
    pub fn estimate(mut self, files: &ModelFiles) -> Result<MemoryEstimate> {
        let mut devices = self.open_devices_for_files()?;
        let (mut planned, _) = self.build_plans(files, &devices, &mut Vec::new())?;
        if let Some(encoder) = &planned.encoder {
            return self.estimate_encoder(devices, &planned, encoder, &files.modelfile);
        }
        let context = self.choose_context(&planned, &files.modelfile, &mut Vec::new())?;
        let draft_source = self.open_draft_source(context)?;
        planned.fit_to_context(context).or_kind(ErrorKind::Model)?;
        let plan = planned.plan.with_int8_kv_cache(self.cache_bits == Some(8));
        devices.load_with(|devices| {
            let (placed, limits) = self.place(devices, &plan, context, draft_source.as_ref())?;
            sizing::estimate(&Layout::of(&plan), limits, &placed.demands, placed.backend.describe())
        })
    }

    /// The room that the first device has for this model's weights, in whatever codec.
    pub(crate) fn weight_room(mut self, files: &ModelFiles) -> Result<WeightRoom> {
        let devices = self.open_devices()?;
        let (planned, _) = self.build_plans(files, &devices, &mut Vec::new())?;
        let longest = self.choose_context(&planned, &files.modelfile, &mut Vec::new())?;
        let context = self.assured_context(longest);
        let layout = Layout::of(&planned.plan);
        let bytes =
            devices.room_for_weights(&planned.plan, |rows| layout.capacity(self.limits(longest, rows)), context)?;
        let member = devices.first_member();
        Ok(WeightRoom {
            device: member.name.clone(),
            backend: member.backend.clone(),
            bytes,
            context,
            notes: devices.notes(),
        })
    }

    /// Makes a model of one of the [`shapes`](Self::shapes) with random weights and no tokenizer, for benchmarks.
    /// The [`codec`](Self::codec) may be any, and is `q4tp` by default.
    pub fn random(self, shape: &str) -> Result<Model> {
        let devices = self.open_devices()?;
        let codec = self.codec.unwrap_or(Codec::Q4TP);
        let planned = lowbeam_models::random(shape, codec.0).or_kind(ErrorKind::InvalidOption)?;
        let no_tower = Err(Error::new(ErrorKind::Model, "its weights are random"));
        self.start(
            devices,
            BaseModel { planned, checkpoint: None, codec: None },
            no_tower,
            &Modelfile::default(),
            Vec::new(),
        )
    }

    /// The shapes that [`random`](Self::random) knows.
    pub fn shapes() -> &'static [&'static str] {
        lowbeam_models::SHAPES
    }

    /// Fails if an option is out of its range or a device is missing, as loading any model would.
    pub fn check(&self) -> Result<()> {
        self.open_devices_for_files().map(drop)
    }

    /// Like [`open_devices`](Self::open_devices), for weights that come from files and so take only some codecs.
    fn open_devices_for_files(&self) -> Result<DeviceSet> {
        if let Some(codec) = self.codec {
            codec.check_usable_at_load()?;
        }
        self.open_devices()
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

    /// Builds the plan, with any MTP head that is to draft, and in the codec that was asked for. Beside it is the
    /// vision tower, or why there is none.
    fn build_plans(
        &mut self,
        files: &ModelFiles,
        devices: &DeviceSet,
        notes: &mut Vec<String>,
    ) -> Result<(PlannedModel, Result<Tower>)> {
        let tower = self.build_tower(files, notes);
        let mut planned = self.draft.build_target(files, tower.as_ref().ok().map(|tower| tower.input), notes)?;
        if let Some(codec) = self.codec {
            notes.extend(codec.quantise(&mut planned.plan)?);
        }
        match &tower {
            Ok(tower) => {
                self.tower_needs = TowerNeeds::of(tower, &planned.plan, devices.first_member().backend.as_ref())
            }
            Err(error) if self.mmproj.is_some() || self.is_image_limit_at_fault(files) => return Err(error.clone()),
            Err(_) => {}
        }
        Ok((planned, tower))
    }

    /// Whether a tower that has failed would load without the user's limit on an image's tokens.
    fn is_image_limit_at_fault(&self, files: &ModelFiles) -> bool {
        self.image_tokens.is_some() && !self.refuses_images && files.find_tower(None).is_ok()
    }

    fn build_tower(&self, files: &ModelFiles, notes: &mut Vec<String>) -> Result<Tower> {
        if self.refuses_images {
            return Err(Error::invalid_option("they are switched off; load it without --no-mmproj"));
        }
        let mut found = files.find_tower(self.image_tokens)?;
        if let Some(codec) = self.codec {
            found.tower.encode_beside(codec.0).or_kind(ErrorKind::Model)?;
        }
        notes.extend(found.note);
        Ok(found.tower)
    }

    /// Puts a planned model on the devices and starts its engine. `notes` holds what the user is to be told so far.
    fn start(
        mut self,
        mut devices: DeviceSet,
        mut base: BaseModel,
        tower: Result<Tower>,
        modelfile: &Modelfile,
        mut notes: Vec<String>,
    ) -> Result<Model> {
        base.planned.plan = base.planned.plan.with_precompiled_kernels(self.precompile);
        if let Some(encoder) = base.planned.encoder.clone() {
            return self.start_encoder(devices, base, &encoder, modelfile, notes);
        }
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

        let processor = tower.as_ref().map(|tower| tower.processor.clone()).map_err(Error::clone);
        // The tokenizer is built on another thread while the weights load, and its source is dropped as soon as it is.
        let (loaded, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(move || {
                Tokenizer::with_modelfile(&text_assets, modelfile, processor)
                    .inspect(|_| tracing::debug!("built the tokenizer"))
            });
            let loaded =
                devices.load_with(|devices| self.load_on(devices, plan, wanted_context, draft_source.as_ref()));
            (loaded, tokenizer.join())
        });
        // The reservation is bound first, so that on an error it outlives the engine's memory.
        let Loaded { reservation, engine, limits, memory } = loaded?;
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
            runtime: Runtime::Generator(Worker::new(engine, self.queue.unwrap_or(DEFAULT_QUEUE))?),
            device: memory.placement.clone(),
            cuda: devices.cuda(),
            tokenizer,
            sampling,
            answer_defaults,
            layout,
            costs: TokenCosts::of(plan),
            memory_bandwidth: OnceLock::new(),
            notes: [devices.notes(), notes].concat(),
            vision: tower.ok().map(|tower| Vision::new(tower, devices)),
            base,
            memory,
            reservation,
        };
        tracing::debug!("the model is ready");
        Ok(Model { shared: Arc::new(shared), applied: None })
    }

    /// Takes the tokenizer's source out of the checkpoint, with the user's chat template in place of the model's.
    pub(super) fn take_text_assets(&self, base: &mut BaseModel) -> TextAssets {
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
        let mut planned = files.build(None)?;
        Task::of(planned.encoder.as_ref()).require(Task::Generate)?;
        planned.fit_to_context(context).or_kind(ErrorKind::Model)?;
        let mut plan = planned.plan.with_precompiled_kernels(self.precompile);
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

    /// Shares a model out among the devices. The limits are those to ask the engine for there.
    fn place(
        &self,
        devices: &mut DeviceSet,
        plan: &Plan,
        context: usize,
        draft_source: Option<&DraftSource>,
    ) -> Result<(Placed, Limits)> {
        let layout = Layout::of(plan);
        let capacity = |rows| layout.capacity(self.limits(context, rows));
        // A draft model runs whole on the first device.
        let first = devices.first_member().clone();
        let draft_footprint = draft_source.map(|source| {
            Footprint::of(&source.plan, first.backend.as_ref(), capacity(first.backend.default_rows(&source.plan)))
        });
        let needs = MemoryNeeds {
            kv_cache_tokens: self.cache_tokens.unwrap_or(self.assured_context(context)),
            draft_model_bytes: draft_footprint.map_or(0, |footprint| footprint.weight_bytes),
        };
        let mut placed = devices.place(plan, capacity, needs)?;
        if let Some(footprint) = &draft_footprint {
            placed.demands.add(&first, footprint);
        }
        let limits = Limits {
            interleaved_rows: placed.backend.interleaved_rows(),
            ..self.limits(context, placed.backend.default_rows(plan))
        };
        Ok((placed, limits))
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
        let draft_backend = devices.first_member().backend.clone();
        let (Placed { backend, demands }, asked) = self.place(devices, plan, context, draft_source)?;
        let (limits, reservation) = self.reserve(&layout, asked, &demands)?;
        tracing::debug!("placed the model on the devices");

        // The draft model loads first, since the model's KV cache takes what is left.
        let mut drafting = self.draft.drafting(backend.as_ref(), plan, draft_source.map(|source| &source.plan))?;
        if let Some(source) = draft_source {
            let positions = source.plan.table_rows(Index::Position).unwrap_or(limits.context);
            let draft_limits = Limits {
                context: limits.context.min(positions),
                saves: 0,
                checkpoints: limits.sequences + SPARE_DRAFT_CHECKPOINTS,
                rows: self.chunk.unwrap_or(draft_backend.default_rows(&source.plan)),
                ..limits
            };
            let draft_model =
                DraftModel::new(draft_backend.as_ref(), &source.plan, draft_limits).or_kind(ErrorKind::Model)?;
            drafting.drafter = Some(Drafter::Model(Box::new(draft_model)));
        } else if plan.mtp_head().is_some() {
            drafting.drafter = Some(Drafter::Head);
        }
        let compile = |plan: &Plan| backend.compile(plan, layout.capacity(limits));
        let compiled = LoadTracker::follow(plan, self.load_progress.as_ref(), compile);
        let lacks_memory = compiled.as_ref().is_err_and(|error| error.remedies().contains(&Remedy::SmallerModel));
        let executor = match compiled.or_kind(ErrorKind::Model) {
            // A reservation is only an estimate, so the device itself may yet find that there is no room.
            Err(error) if lacks_memory => {
                drop(reservation);
                return Err(devices.blame_other_models(&demands.pools(), error));
            }
            compiled => compiled?,
        };
        let engine = Engine::with_drafting(executor, layout, limits, drafting);
        let memory = demands.estimate(engine.capacity(), backend.describe());
        Ok(Loaded { engine, limits, memory, reservation })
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
