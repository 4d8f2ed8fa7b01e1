//! What `lowbeam tune` does: it hands a model, a GPU and the shapes of their steps to the autotuner.

use crate::{
    codec::Codec,
    device::{Device, OpenDevice, open_to_tune},
    error::{Error, ErrorKind, OrKind, Result},
    files::{ModelFiles, PlannedModel},
    limits::{MAX_CHUNK, MAX_CONTEXT, MAX_SEQUENCES, check_count},
    task::Task,
};
use lowbeam_gpu::tune::{Report, Shape, Tunable, tune};
use lowbeam_plan::Index;
use std::sync::Arc;

const MAX_SECONDS: usize = 24 * 60 * 60;
const MAX_SHAPES: usize = 32;
/// The tokens that each sequence of a batch has in the KV cache.
const BATCH_DEPTH: usize = 128;
/// By default, prefill is tuned at this batch size and at the device's own.
const DEFAULT_PREFILL_TOKENS: usize = 512;
const DEFAULT_PREFILL_SHAPES: usize = 2;

/// What to tune, and for how long. A 0 in any of the lists is skipped.
#[derive(Clone, Debug)]
pub struct TuneOptions {
    /// The GPU to tune for.
    pub device: Device,
    /// The codec that a model is quantised to, or that random weights are made in.
    pub codec: Option<Codec>,
    /// How long the search takes, without the loading and the last measurement.
    pub seconds: usize,
    /// The lengths of the KV cache at which one sequence decodes.
    pub depths: Vec<usize>,
    /// The numbers of sequences that decode together.
    pub batches: Vec<usize>,
    /// The prefill batch sizes; by default, 512 and the device's own.
    pub prefill_sizes: Option<Vec<usize>>,
    /// Tests the search: it starts from bad schedules, and stores nothing.
    pub from_worst: bool,
}

impl TuneOptions {
    fn drop_zeros(&mut self) {
        self.depths.retain(|&depth| depth > 0);
        self.batches.retain(|&batch| batch > 0);
        if let Some(sizes) = &mut self.prefill_sizes {
            sizes.retain(|&tokens| tokens > 0);
        }
    }

    fn check(&self) -> Result<()> {
        check_count("the seconds", self.seconds, MAX_SECONDS)?;
        for &depth in &self.depths {
            check_count("a depth", depth, MAX_CONTEXT)?;
        }
        for &batch in &self.batches {
            check_count("a batch", batch, MAX_SEQUENCES)?;
        }
        for &tokens in self.prefill_sizes.as_deref().unwrap_or_default() {
            check_count("a prefill batch size", tokens, MAX_CHUNK)?;
        }
        let prefill_shapes = self.prefill_sizes.as_ref().map_or(DEFAULT_PREFILL_SHAPES, Vec::len);
        check_count("the number of steps to tune", self.depths.len() + self.batches.len() + prefill_shapes, MAX_SHAPES)
    }
}

/// A GPU, ready to be tuned. Its methods tell `progress` the share that is done, and what is under way.
pub struct Tuner {
    options: TuneOptions,
    gpu: Arc<dyn Tunable>,
}

impl Tuner {
    /// Checks the options and opens the device. Call it before any download, so that a mistake shows at once.
    pub fn open(mut options: TuneOptions) -> Result<Self> {
        options.drop_zeros();
        options.check()?;
        let OpenDevice { backend, tunable, .. } = open_to_tune(options.device)?;
        let Some(gpu) = tunable else {
            let cause = format!("{} has no schedules to tune", backend.describe());
            return Err(Error::new(ErrorKind::Device, format!("{cause}; tune needs a GPU: use --device cuda or wgpu")));
        };
        Ok(Self { options, gpu })
    }

    /// Tunes a model's steps.
    pub fn tune_model(&self, files: ModelFiles, progress: &mut dyn FnMut(f64, &str)) -> Result<Report> {
        if let Some(codec) = self.options.codec {
            codec.check_usable_at_load()?;
        }
        let mut model = files.build(None)?;
        Task::of(model.encoder.as_ref()).require(Task::Generate)?;
        if let Some(codec) = self.options.codec {
            codec.quantise(&mut model.plan)?;
        }
        self.run(&model, progress)
    }

    /// Tunes the steps of any model of a known shape, on random weights.
    pub fn tune_random(&self, shape: &str, progress: &mut dyn FnMut(f64, &str)) -> Result<Report> {
        let codec = self.options.codec.unwrap_or(Codec::Q4TP);
        let model = lowbeam_models::random(shape, codec.0).or_kind(ErrorKind::InvalidOption)?;
        self.run(&model, progress)
    }

    fn run(&self, model: &PlannedModel, progress: &mut dyn FnMut(f64, &str)) -> Result<Report> {
        let positions = model.plan.table_rows(Index::Position).unwrap_or(model.context);
        let shapes = self.shapes(model.context.min(positions));
        let TuneOptions { seconds, from_worst, .. } = self.options;
        tune(self.gpu.as_ref(), &model.plan, &shapes, seconds as f64, from_worst, progress).or_kind(ErrorKind::Device)
    }

    /// The distinct shapes of step that the options ask for, each cut down to fit the context.
    fn shapes(&self, context: usize) -> Vec<Shape> {
        let mut shapes = Vec::new();
        let mut add = |shape| {
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        };
        let max_depth = context.saturating_sub(1);
        for &depth in &self.options.depths {
            add(Shape { tokens: 1, depth: depth.min(max_depth), batch: 1 });
        }
        for &batch in &self.options.batches {
            add(Shape { tokens: 1, depth: BATCH_DEPTH.min(max_depth), batch });
        }
        let default_sizes: [usize; DEFAULT_PREFILL_SHAPES] = [DEFAULT_PREFILL_TOKENS, self.gpu.preferred_rows()];
        for &tokens in self.options.prefill_sizes.as_deref().unwrap_or(&default_sizes) {
            add(Shape { tokens: tokens.min(context), depth: 0, batch: 1 });
        }
        shapes
    }
}
