//! Loads a model that embeds or reranks. It has no engine: no KV cache outlives an input, and nothing is sampled.

use super::{builder::ModelBuilder, load::DEFAULT_QUEUE, progress::LoadTracker, sizing};
use crate::{
    device::{DeviceSet, MemoryEstimate, MemoryNeeds, Placed, Reservation},
    error::{Error, ErrorKind, OrKind, Result},
    files::{Modelfile, PlannedModel},
    model::{BaseModel, Model, Runtime, SharedModel, TokenCosts},
    text::Tokenizer,
    worker::{Batcher, EncoderRunner, StepLimits},
};
use lowbeam_engine::Layout;
use lowbeam_error::ensure;
use lowbeam_models::Encoder;
use lowbeam_plan::Plan;
use std::sync::{Arc, OnceLock};

/// An encoder on its devices. On an error, the memory is freed before its reservation is.
struct LoadedEncoder {
    runner: EncoderRunner,
    memory: MemoryEstimate,
    reservation: Option<Reservation>,
}

impl ModelBuilder {
    pub(super) fn start_encoder(
        self,
        mut devices: DeviceSet,
        mut base: BaseModel,
        encoder: &Encoder,
        modelfile: &Modelfile,
        mut notes: Vec<String>,
    ) -> Result<Model> {
        let context = self.encoder_context(&base.planned, encoder, modelfile)?;
        let text_assets = self.take_text_assets(&mut base);
        let tokenizer = Tokenizer::new(&text_assets)?;
        let planned = &base.planned;
        notes.extend(text_assets.notes.iter().chain(&encoder.notes).cloned());
        notes.extend(planned.skipped.iter().map(|part| format!("skipped {part}")));

        let loaded = devices.load_with(|devices| self.load_encoder_on(devices, planned, encoder, context))?;
        let slots = self.sequences.unwrap_or(sizing::DEFAULT_SEQUENCES);
        let shared = SharedModel {
            context,
            runtime: Runtime::Encoder(Batcher::new(loaded.runner, slots, self.queue.unwrap_or(DEFAULT_QUEUE))?),
            device: loaded.memory.placement.clone(),
            cuda: devices.cuda(),
            tokenizer: Ok(tokenizer),
            vision: None,
            sampling: Default::default(),
            answer_defaults: Default::default(),
            layout: Layout::of(&planned.plan),
            costs: TokenCosts::of(&planned.plan),
            memory_bandwidth: OnceLock::new(),
            notes: [devices.notes(), notes].concat(),
            base,
            memory: loaded.memory,
            reservation: loaded.reservation,
        };
        Ok(Model { shared: Arc::new(shared), applied: None })
    }

    pub(super) fn estimate_encoder(
        &self,
        mut devices: DeviceSet,
        planned: &PlannedModel,
        encoder: &Encoder,
        modelfile: &Modelfile,
    ) -> Result<MemoryEstimate> {
        let context = self.encoder_context(planned, encoder, modelfile)?;
        devices.load_with(|devices| {
            let (placed, limits) = self.place_encoder(devices, planned, encoder, context)?;
            sizing::estimate_with(limits.capacity, &placed.demands, placed.backend.describe())
        })
    }

    /// The most tokens in an input. The user may ask for more than the model's files do, up to its trained positions.
    fn encoder_context(&self, planned: &PlannedModel, encoder: &Encoder, modelfile: &Modelfile) -> Result<usize> {
        let context = self.context.unwrap_or(modelfile.context.unwrap_or(usize::MAX).min(encoder.max_tokens));
        let positions = planned.context;
        let too_long = format!("the model has {positions} positions, too few for a context of {context}");
        ensure!(context <= positions, Error::invalid_option(too_long));
        Ok(context)
    }

    fn place_encoder(
        &self,
        devices: &mut DeviceSet,
        PlannedModel { plan, .. }: &PlannedModel,
        encoder: &Encoder,
        context: usize,
    ) -> Result<(Placed, StepLimits)> {
        let limits = |rows: usize| StepLimits::new(plan, encoder.pooling, context, self.chunk.unwrap_or(rows));
        let needs = MemoryNeeds { kv_cache_tokens: self.assured_context(context), draft_model_bytes: 0 };
        let placed = devices.place(plan, |rows| limits(rows).capacity, needs)?;
        let limits = limits(placed.backend.default_rows(plan));
        Ok((placed, limits))
    }

    fn load_encoder_on(
        &self,
        devices: &mut DeviceSet,
        planned: &PlannedModel,
        encoder: &Encoder,
        context: usize,
    ) -> Result<LoadedEncoder> {
        let (Placed { backend, demands }, limits) = self.place_encoder(devices, planned, encoder, context)?;
        let reservation = self.reserve_capacity(limits.capacity, 0, &demands)?;
        let compile = |plan: &Plan| backend.compile(plan, limits.capacity);
        let executor =
            LoadTracker::follow(&planned.plan, self.load_progress.as_ref(), compile).or_kind(ErrorKind::Model)?;
        let runner = EncoderRunner::new(executor, &planned.plan, encoder, limits)?;
        Ok(LoadedEncoder { runner, memory: demands.estimate(limits.capacity, backend.describe()), reservation })
    }
}
