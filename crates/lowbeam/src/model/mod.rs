//! A loaded model, and what can be asked of it without running it.
//!
//! Its other methods are with their jobs, in the modules `loading`, `generation`, `encoding` and `skill`.

mod costs;

pub(crate) use costs::TokenCosts;

use crate::{
    codec::Codec,
    device::{MemoryEstimate, Reservation},
    error::{Error, Result},
    files::PlannedModel,
    generation::AnswerDefaults,
    task::Task,
    text::Tokenizer,
    vision::Vision,
    worker::{Activity, Batcher, Worker},
};
use lowbeam_cuda::Cuda;
use lowbeam_engine::{Layout, Request};
use lowbeam_format::{Checkpoint, SamplingDefaults};
use lowbeam_plan::Skill;
use std::{
    fmt,
    sync::{Arc, OnceLock},
};

/// A model loaded on a device. Clones are cheap and share the weights; all their generations run in one batch.
#[derive(Clone)]
pub struct Model {
    pub(crate) shared: Arc<SharedModel>,
    /// The skill under which this handle's requests run.
    pub(crate) applied: Option<Arc<AppliedSkill>>,
}

/// What all clones of a [`Model`] share, whatever their skills.
pub(crate) struct SharedModel {
    pub runtime: Runtime,
    pub base: BaseModel,
    /// The devices and their kernels, in words.
    pub device: String,
    /// The NVIDIA GPUs, which count the kernels that they compile.
    pub cuda: Vec<Cuda>,
    /// A missing or broken tokenizer fails only what needs text.
    pub tokenizer: Result<Tokenizer>,
    pub vision: Option<Vision>,
    /// The sampling settings that the model's files recommend.
    pub sampling: SamplingDefaults,
    pub answer_defaults: AnswerDefaults,
    pub layout: Layout,
    /// The context length that the KV cache has room for.
    pub context: usize,
    pub costs: TokenCosts,
    /// The device's memory bandwidth in bytes a second, if it can tell. The first benchmark of decode measures it.
    pub memory_bandwidth: OnceLock<Option<f64>>,
    pub notes: Vec<String>,
    pub memory: MemoryEstimate,
    /// Its share of a budget. This is the last field, so that it is given back only after the memory itself.
    pub reservation: Option<Reservation>,
}

/// The thread that runs a model.
pub(crate) enum Runtime {
    Generator(Worker),
    Encoder(Batcher),
}

/// The model that skills are fitted to. Its weights stay in their files.
pub(crate) struct BaseModel {
    pub planned: PlannedModel,
    /// A model with random weights has none.
    pub checkpoint: Option<Checkpoint>,
    /// The codec that it was quantised to while it loaded, which a skill's tensors then get too.
    pub codec: Option<Codec>,
}

/// A skill that the engine has loaded.
pub(crate) struct AppliedSkill {
    pub skill: Arc<Skill>,
    /// The base model's notes, followed by those about the skill.
    pub notes: Vec<String>,
}

impl Model {
    /// What the model is for.
    pub fn task(&self) -> Task {
        Task::of(self.shared.base.planned.encoder.as_ref())
    }

    /// The tokenizer, or why there is none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.shared.tokenizer.as_ref().map_err(Error::clone)
    }

    /// Whether messages may have [images](crate::Message::with_image).
    pub fn takes_images(&self) -> bool {
        self.check_takes_images().is_ok()
    }

    /// Fails for a model that takes no images, with the cause and the remedy.
    pub fn check_takes_images(&self) -> Result<()> {
        self.tokenizer()?.images().map(drop)
    }

    /// The context length: the most tokens in a prompt and its answer, or in one input of an encoder.
    pub fn context(&self) -> usize {
        self.shared.context
    }

    /// The size of the vocabulary. Token ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.shared.layout.vocabulary
    }

    /// The generations under way and the use of the KV cache, as of the last step. It never waits for the device.
    pub fn activity(&self) -> Activity {
        match &self.shared.runtime {
            Runtime::Generator(worker) => worker.activity(),
            Runtime::Encoder(batcher) => batcher.activity(),
        }
    }

    /// The device and its kernels, in words.
    pub fn device(&self) -> &str {
        &self.shared.device
    }

    /// About what the model takes of each device once its KV cache is full.
    pub fn memory(&self) -> &MemoryEstimate {
        &self.shared.memory
    }

    /// Whether this model holds memory for want of which another failed to load, in the same
    /// [`MemoryBudget`](crate::MemoryBudget).
    pub fn is_in_the_way_of(&self, failed_load: &Error) -> bool {
        self.shared.reservation.as_ref().is_some_and(|reservation| failed_load.holders.contains(&reservation.id))
    }

    /// The kernels compiled so far for want of a copy in the disk cache; `None` on a device that compiles none.
    /// Each is compiled at the first step that needs it.
    pub fn compiled_kernels(&self) -> Option<usize> {
        let gpus = &self.shared.cuda;
        (!gpus.is_empty()).then(|| gpus.iter().map(Cuda::compiled).sum())
    }

    /// What the user should be told about the loading: a GPU passed over, parts skipped, and matrices that took another
    /// codec.
    pub fn notes(&self) -> &[String] {
        match &self.applied {
            Some(applied) => &applied.notes,
            None => &self.shared.notes,
        }
    }

    /// The skill that this handle's requests name.
    pub(crate) fn request_skill(&self) -> Option<Arc<Skill>> {
        self.applied.as_ref().map(|applied| applied.skill.clone())
    }

    /// The thread of a model that generates. Any other model gives an error that says what it is for.
    pub(crate) fn worker(&self) -> Result<&Worker> {
        match &self.shared.runtime {
            Runtime::Generator(worker) => Ok(worker),
            Runtime::Encoder(_) => Err(self.task().refusal(Task::Generate)),
        }
    }

    pub(crate) fn batcher(&self) -> Result<&Batcher> {
        match &self.shared.runtime {
            Runtime::Generator(_) => Err(self.task().refusal(Task::Embed)),
            Runtime::Encoder(batcher) => Ok(batcher),
        }
    }

    /// Makes an idle engine ask its clients again whether they want more.
    pub(crate) fn wake(&self) {
        if let Runtime::Generator(worker) = &self.shared.runtime {
            worker.wake();
        }
    }

    /// Refuses a request whose prompt is empty, is too long or has unknown tokens.
    pub(crate) fn check(&self, request: &Request) -> Result<()> {
        self.task().require(Task::Generate)?;
        request.check(self.context(), self.vocabulary()).map_err(Error::from_engine)
    }
}

impl Drop for Model {
    /// Wakes an idle engine when the last handle of a skill goes, so that it unloads the skill.
    fn drop(&mut self) {
        let was_last_handle = self.applied.take().and_then(Arc::into_inner).is_some();
        if was_last_handle {
            self.wake();
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Model")
            .field("device", &self.shared.device)
            .field("context", &self.shared.context)
            .finish_non_exhaustive()
    }
}
