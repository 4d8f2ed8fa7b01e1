//! The options for loading a model.

use super::{
    draft::Draft,
    progress::{LoadProgress, LoadProgressFn},
};
use crate::{
    codec::Codec,
    device::{Device, MemoryBudget, MemoryCap, Placement, PrefillDevice},
    error::{Error, Result},
    files::{Progress, ProgressFn},
    limits::{MAX_CHUNK, MAX_CONTEXT, MAX_SEQUENCES, check_count},
    vision::TowerNeeds,
};
use lowbeam_cpu::Isa as CpuIsa;
use lowbeam_models::limits::MAX_IMAGE_TOKENS;
use lowbeam_wgpu::Profile as WgpuProfile;
use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

const MAX_THREADS: usize = 1024;
const MAX_QUEUE: usize = 1 << 20;
const MAX_CACHE_TOKENS: usize = 1 << 30;

/// Chooses how a [`Model`](crate::Model) loads.
///
/// ```no_run
/// # use lowbeam::{Codec, Model};
/// let model = Model::builder().codec(Codec::Q4TP).context(4096).load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// # Ok::<(), lowbeam::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct ModelBuilder {
    pub(super) placement: Placement,
    pub(super) threads: Option<usize>,
    pub(super) cpu_isa: Option<CpuIsa>,
    pub(super) wgpu_profile: Option<WgpuProfile>,
    pub(super) context: Option<usize>,
    pub(super) codec: Option<Codec>,
    pub(super) deterministic: bool,
    pub(super) precompile: bool,
    pub(super) sequences: Option<usize>,
    pub(super) queue: Option<usize>,
    pub(super) cache_tokens: Option<usize>,
    pub(super) cache_bits: Option<u32>,
    pub(super) chunk: Option<usize>,
    pub(super) draft: Draft,
    pub(super) skill_memory: Option<usize>,
    pub(super) chat_template: Option<String>,
    pub(super) mmproj: Option<PathBuf>,
    pub(super) refuses_images: bool,
    pub(super) image_tokens: Option<usize>,
    /// This is no option. Loading fills it in once it has found the vision tower.
    pub(super) tower_needs: TowerNeeds,
    pub(super) progress: Option<ProgressFn>,
    pub(super) load_progress: Option<LoadProgressFn>,
}

impl ModelBuilder {
    /// Where the model runs; by default, the fastest device.
    pub fn device(self, device: Device) -> Self {
        self.devices([device])
    }

    /// Splits the model by layers among at most 64 devices, in this order. GPUs are filled evenly, and the CPU gets
    /// only what they cannot hold. [`Model::device`](crate::Model::device) tells the result.
    pub fn devices(mut self, devices: impl IntoIterator<Item = Device>) -> Self {
        self.placement.devices = devices.into_iter().collect();
        self
    }

    /// The layers of each of the [`devices`](Self::devices). The last, which also gets the LM head, may be left out.
    pub fn layers(mut self, counts: impl IntoIterator<Item = usize>) -> Self {
        self.placement.layers = Some(counts.into_iter().collect());
        self
    }

    /// Leaves all routed experts of a MoE model in the host's memory, and caches none on the GPU. By default only those
    /// leave that fit no GPU, which keeps a cache of them.
    pub fn experts_on_cpu(mut self, wanted: bool) -> Self {
        self.placement.experts_on_cpu = wanted;
        self
    }

    /// Caps what weights, activations and the KV cache take of a device or, with [`Device::Auto`], of each GPU; or
    /// if none is used, of the CPU.
    pub fn max_memory(mut self, device: Device, bytes: usize) -> Self {
        self.placement.memory_caps.push(MemoryCap { device, bytes });
        self
    }

    /// Shares the devices with the other models of a budget. The [caps](Self::max_memory) then hold for all of them
    /// together, and the KV cache has a fixed size: by default one context, or 16,384 tokens if that is more and the
    /// sequences can use them. A model is never made smaller or slower for the others' sake. Loading fails instead,
    /// before any weight is read, and [`Model::is_in_the_way_of`](crate::Model::is_in_the_way_of) tells which to drop.
    pub fn budget(mut self, budget: &MemoryBudget) -> Self {
        self.placement.budget = Some(budget.clone());
        self
    }

    /// A second device for the matmuls of prefill, or `None`. [`Device::Auto`] takes a GPU for the CPU's layers where
    /// that measures faster, which is the default if the [`device`](Self::device) is left to `Auto`.
    pub fn prefill_device(mut self, device: impl Into<Option<Device>>) -> Self {
        self.placement.prefill = PrefillDevice::from(device.into());
        self
    }

    /// Is told when a prefill device fails and its work is done again, or when a vision tower has to go to another
    /// device. By default that goes to stderr.
    pub fn on_warning(mut self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        self.placement.warn = Some(Arc::new(warn));
        self
    }

    /// The threads of the CPU device, at most 1,024; by default, one for each performance core. Loading and the
    /// reference device use rayon's pool instead.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The kernels of the CPU device; by default, the fastest that the processor runs.
    pub fn cpu_isa(self, isa: CpuIsa) -> Self {
        Self { cpu_isa: Some(isa), ..self }
    }

    /// Holds each wgpu device to the features and limits of another kind of GPU, and gives it the kernels which that
    /// one would get. [`Device::Auto`] then leaves CUDA out. Loading fails if there is no wgpu device.
    pub fn wgpu_profile(self, profile: WgpuProfile) -> Self {
        Self { wgpu_profile: Some(profile), ..self }
    }

    /// The context length: the most tokens in a prompt and its answer. By default it is what the model was trained for,
    /// or with LongRoPE its original context.
    /// The KV cache takes memory only as it fills.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// The quantisation type to encode the weights in while loading: [`Codec::Q4TP`] or [`Codec::Q8_2F`]. Routers,
    /// gates and position tables stay as they are, and a matrix that the codec cannot hold gets `q8_2f`, which the
    /// model's [notes](crate::Model::notes) report.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// Makes each logit's bits independent of the batch, the prefill batch size, the number of threads and any reuse of
    /// the KV cache.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Has a GPU compile its kernels for every size of step in the background, as a server should, so that no
    /// generation waits for the compiler. By default each is compiled when it is first needed, which suits a short run.
    pub fn precompile(self, precompile: bool) -> Self {
        Self { precompile, ..self }
    }

    /// The parallel slots: how many generations run in one batch. It is 32 by default, and at most 1,024. More
    /// generations wait in the queue.
    pub fn sequences(self, sequences: usize) -> Self {
        Self { sequences: Some(sequences), ..self }
    }

    /// How many generations may wait for a slot: 1,024 by default, at most 1,048,576. To start one more is an error of
    /// kind [`Busy`](crate::ErrorKind::Busy).
    pub fn queue(self, generations: usize) -> Self {
        Self { queue: Some(generations), ..self }
    }

    /// The tokens that the KV cache holds, over all generations and cached prefixes. By default, a whole context for
    /// each of the [`sequences`](Self::sequences), or as many as the free memory takes. A smaller cache than the
    /// context shortens that, which the model's [notes](crate::Model::notes) report.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// The bits for each number in the KV cache: 16 by default, or 8, which holds nearly twice the tokens in the same
    /// memory and changes the logits a little.
    pub fn cache_bits(self, bits: u32) -> Self {
        Self { cache_bits: Some(bits), ..self }
    }

    /// The prefill batch size: the prompt tokens in one step, at most 16,384. By default it is what is fastest on the
    /// device. Fewer take less memory and make cancelling quicker.
    pub fn chunk(self, tokens: usize) -> Self {
        Self { chunk: Some(tokens), ..self }
    }

    /// Where speculative decoding gets its draft tokens; by default, [`Draft::Auto`].
    pub fn draft(self, draft: Draft) -> Self {
        Self { draft, ..self }
    }

    /// The bytes of the device's memory for [skills](crate::Model::skill), such as LoRA adapters; by default, an
    /// eighth of what the KV cache could take. Those that do not fit together are paged in as they are asked for.
    pub fn skill_memory(self, bytes: usize) -> Self {
        Self { skill_memory: Some(bytes), ..self }
    }

    /// The source of a Jinja chat template, in place of the model's own. Loading fails if it is broken.
    pub fn chat_template(self, source: impl Into<String>) -> Self {
        Self { chat_template: Some(source.into()), ..self }
    }

    /// The mmproj file with the model's vision tower. Loading fails if it does not fit the model. By default the tower
    /// is the one in the model's own files, or else an mmproj file beside its GGUF.
    pub fn mmproj(self, path: impl Into<PathBuf>) -> Self {
        Self { mmproj: Some(path.into()), ..self }
    }

    /// Whether a model that has a vision tower takes images, as it does by default.
    pub fn images(self, wanted: bool) -> Self {
        Self { refuses_images: !wanted, ..self }
    }

    /// The most tokens of one image, up to 16,384, or 7,281 for Gemma 4. More show finer detail, and fewer are faster.
    /// By default it is 4,096 for Qwen, 280 for Gemma 4, and all tiles for SmolVLM. Gemma 3 always has 256.
    pub fn image_tokens(self, most: usize) -> Self {
        Self { image_tokens: Some(most), ..self }
    }

    /// Is told how any download is going.
    pub fn on_progress(self, progress: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { progress: Some(Box::new(progress)), ..self }
    }

    /// Is told how the loading of the weights is going, on any device. The count starts again from 0 if
    /// [`Device::Auto`] has to pass over a GPU.
    pub fn on_load_progress(self, progress: impl FnMut(LoadProgress) + Send + 'static) -> Self {
        Self { load_progress: Some(Arc::new(Mutex::new(progress))), ..self }
    }

    /// Refuses numbers that are out of their range.
    pub(super) fn check_ranges(&self) -> Result<()> {
        let check = |name, count: Option<usize>, max| count.map_or(Ok(()), |count| check_count(name, count, max));
        check("the number of threads", self.threads, MAX_THREADS)?;
        check("the context", self.context, MAX_CONTEXT)?;
        check("the number of sequences", self.sequences, MAX_SEQUENCES)?;
        check("the KV cache's tokens", self.cache_tokens, MAX_CACHE_TOKENS)?;
        check("an image's tokens", self.image_tokens, MAX_IMAGE_TOKENS)?;
        if self.refuses_images && self.mmproj.is_some() {
            return Err(Error::invalid_option("an mmproj file is given, but images are switched off; leave one out"));
        }
        // The queue alone may be empty.
        check("the queue", self.queue.filter(|&queue| queue > 0), MAX_QUEUE)?;
        check("the chunk (the prefill batch size)", self.chunk, MAX_CHUNK)?;
        match self.cache_bits {
            None | Some(8 | 16) => Ok(()),
            Some(bits) => Err(Error::invalid_option(format!("the KV cache's bits must be 8 or 16, not {bits}"))),
        }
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
