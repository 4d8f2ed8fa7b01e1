//! Runs language models from CMF, GGUF and Hugging Face files, with no ML framework underneath.
//!
//! ```no_run
#![doc = include_str!("../examples/ask.rs")]
//! ```
//!
//! Start at [`Model`]. [`ModelBuilder`] chooses how it loads, and [`GenerateOptions`] how it answers.
//! [`ModelFiles`] describes, checks and tokenizes without loading the weights.
#![warn(missing_docs)]

// Each module uses only those that are listed before it here:
//
// 1. `error`, `limits`, `cancel`, `codec`, `image` and `task` are small types that all the others share.
// 2. `text` turns conversations into prompts, `device` opens back ends, and `worker` steps an engine on a thread.
// 3. `files` finds, downloads and describes a model's files, and `vision` encodes images.
// 4. `model` is the loaded model. The modules after it add their own methods to `Model`.
// 5. `loading`, `generation`, `encoding`, `skill` and `tools` are what users do with it.
mod cancel;
mod codec;
mod data_url;
mod device;
mod encoding;
mod error;
mod files;
mod generation;
mod image;
pub mod kernels;
mod limits;
mod loading;
mod model;
mod skill;
mod task;
mod text;
mod tools;
mod vision;
mod worker;

pub use cancel::Cancel;
pub use codec::Codec;
pub use device::{Device, DeviceEstimate, MemoryBudget, MemoryEstimate, devices};
pub use encoding::{EmbedOptions, Encoding, RerankOptions};
pub use error::{ContextOverflow, Error, ErrorKind, Result};
pub use files::{CodecShare, Download, Info, ModelFiles, Progress, Verification, downloads, ollama_models, pull};
pub use generation::{Chat, Finish, GenerateOptions, Generation, Logits, Part, Token};
pub use image::Image;
pub use loading::{Draft, LoadProgress, ModelBuilder};
pub use lowbeam_cpu::Isa as CpuIsa;
pub use lowbeam_wgpu::Profile as WgpuProfile;
pub use model::Model;
pub use skill::{SkillBuilder, SkillInfo, add_skill, remove_skill};
pub use task::Task;
pub use text::{Constraint, Conversation, Infill, InfillPrompt, Message, Prompt, Tokenizer, Tool, ToolChoice};
pub use tools::{
    Benchmark, Conversion, Converted, ConvertedTensor, Converter, ExpertShares, Measurement, OpTime, Quality,
};
pub use worker::Activity;

/// What the `lowbeam` command needs beyond the interface, such as to drive a back end directly. It changes without
/// notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::{DeviceSet, DeviceSettings, GpuInfo, Placement, PrefillDevice};
    pub use crate::error::message_of;
    pub use crate::files::{ModelHeaders, check_apart_from_source, local_source, remove_download, remove_repository};
    pub use crate::tools::{Distillation, TuneOptions, Tuner};
    pub use lowbeam_codec::{Alphabet, PlaneValues, TrainablePlane};
    pub use lowbeam_engine::Softmax;
    pub use lowbeam_gpu::tune::{Kernel, Report, Shape, Speeds};
}
