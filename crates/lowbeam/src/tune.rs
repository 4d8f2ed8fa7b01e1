//! What `lowbeam tune` does: a model, a GPU and the shapes of their steps, handed to the autotuner.

use crate::{
    Codec, Device, Error, ErrorKind, ModelFiles, Result,
    builder::{MAX_CHUNK, MAX_CONTEXT, MAX_SEQUENCES},
    device::{Opened, Settings},
    error::{OrKind, check_count},
};
use lowbeam_gpu::tune::{Report, Shape, Tunable, tune};
use lowbeam_plan::Index;

/// A day.
const MAX_SECONDS: usize = 86_400;
const MAX_SHAPES: usize = 32;
/// The tokens in the cache of each sequence of a batch.
const BATCH_DEPTH: usize = 128;
const PROMPT_TOKENS: usize = 512;

/// What to tune, and for how long.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// A GPU.
    pub device: Device,
    /// What a model is quantised to, or random weights are made in.
    pub codec: Option<Codec>,
    /// Of the search alone.
    pub seconds: usize,
    /// At which one sequence decodes.
    pub depths: Vec<usize>,
    /// The numbers of sequences that decode together.
    pub batches: Vec<usize>,
    /// The sizes of prefill; by default, 512 and the device's own chunk.
    pub prompts: Option<Vec<usize>>,
    /// Tests the search: it starts from bad schedules, and stores nothing.
    pub from_worst: bool,
}

/// A GPU, ready to be tuned. Its methods tell `progress` the share that is done, and what is under way.
pub struct Tuner {
    tuning: Tuning,
    gpu: Box<dyn Tunable>,
}

impl Tuning {
    /// Checks the options and opens the device, which is best refused before a download.
    pub fn open(mut self) -> Result<Tuner> {
        check_count("the seconds", self.seconds, MAX_SECONDS)?;
        for list in [&mut self.depths, &mut self.batches].into_iter().chain(&mut self.prompts) {
            list.retain(|&count| count > 0);
        }
        self.depths.iter().try_for_each(|&depth| check_count("a depth", depth, MAX_CONTEXT))?;
        self.batches.iter().try_for_each(|&batch| check_count("a batch", batch, MAX_SEQUENCES))?;
        self.prompts.iter().flatten().try_for_each(|&tokens| check_count("a chunk of prefill", tokens, MAX_CHUNK))?;
        let shapes = self.depths.len() + self.batches.len() + self.prompts.as_ref().map_or(2, Vec::len);
        check_count("the number of steps to tune", shapes, MAX_SHAPES)?;

        let Opened { backend, gpu, note, .. } = Opened::new(self.device, Settings::default())?;
        let Some(gpu) = gpu else {
            let cause = note.unwrap_or_else(|| format!("{} has no schedules to tune", backend.describe()));
            return Err(Error::new(ErrorKind::Device, format!("{cause}; tune needs a GPU: use --device cuda or wgpu")));
        };
        Ok(Tuner { tuning: self, gpu })
    }
}

impl Tuner {
    /// Tunes a model's steps.
    pub fn model(&self, files: ModelFiles, progress: &mut dyn FnMut(f64, &str)) -> Result<Report> {
        self.tuning.codec.map_or(Ok(()), Codec::check_encodable)?;
        let mut model = files.build()?;
        self.tuning.codec.map(|codec| codec.apply(&mut model.plan)).transpose()?;
        self.run(&model, progress)
    }

    /// Tunes the steps of any model of a known shape, on random weights.
    pub fn random(&self, shape: &str, progress: &mut dyn FnMut(f64, &str)) -> Result<Report> {
        let codec = self.tuning.codec.unwrap_or(Codec::Q4TP);
        self.run(&lowbeam_models::random(shape, codec.0).or_kind(ErrorKind::InvalidOption)?, progress)
    }

    fn run(&self, model: &lowbeam_models::Model, progress: &mut dyn FnMut(f64, &str)) -> Result<Report> {
        let Tuning { seconds, depths, batches, prompts, from_worst, .. } = &self.tuning;
        let context = model.plan.table_rows(Index::Position).map_or(model.context, |rows| rows.min(model.context));
        let decode = |depth: usize, batch| Shape { tokens: 1, depth: depth.min(context.saturating_sub(1)), batch };
        let prompts = prompts.clone().unwrap_or_else(|| vec![PROMPT_TOKENS, self.gpu.preferred_rows()]);
        let wanted = (depths.iter().map(|&depth| decode(depth, 1)))
            .chain(batches.iter().map(|&batch| decode(BATCH_DEPTH, batch)))
            .chain(prompts.iter().map(|&tokens| Shape { tokens: tokens.min(context), depth: 0, batch: 1 }));
        let mut shapes = Vec::new();
        for shape in wanted {
            if !shapes.contains(&shape) {
                shapes.push(shape);
            }
        }
        tune(self.gpu.as_ref(), &model.plan, &shapes, *seconds as f64, *from_worst, progress).or_kind(ErrorKind::Device)
    }
}
