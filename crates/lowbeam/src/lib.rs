//! Runs language models from CMF, GGUF and Hugging Face files, with no ML framework underneath.
//!
//! ```no_run
#![doc = include_str!("../examples/ask.rs")]
//! ```
//!
//! Start at [`Model`]. [`ModelBuilder`] chooses how it loads, and [`GenerateOptions`] how it answers.
//! [`ModelFiles`] describes, checks and tokenizes without loading the weights.
#![warn(missing_docs)]

mod answer;
mod bench;
mod builder;
mod chat;
mod codec;
mod constraint;
mod conversation;
mod convert;
mod device;
mod download;
mod draft;
mod error;
mod files;
mod generation;
pub mod kernels;
mod logits;
mod mailbox;
mod message;
mod model;
mod options;
mod output;
mod placement;
mod profile;
mod repetition;
mod skill;
mod skill_files;
mod tokenizer;
mod tune;
mod worker;

pub use bench::{Benchmark, Measurement};
pub use builder::ModelBuilder;
pub use chat::Chat;
pub use codec::Codec;
pub use constraint::Constraint;
pub use conversation::{Conversation, Tool, ToolChoice};
pub use convert::{Conversion, Converted, ConvertedTensor, Converter};
pub use device::{Device, devices};
pub use download::{Download, Progress, downloads, pull};
pub use draft::Draft;
pub use error::{ContextOverflow, Error, ErrorKind, Result};
pub use files::{CodecShare, Info, ModelFiles, Verification};
pub use generation::{Finish, Generation, Part, Token};
pub use logits::Logits;
pub use lowbeam_cpu::Isa as CpuIsa;
pub use message::Message;
pub use model::Model;
pub use options::{Cancel, GenerateOptions};
pub use profile::OpTime;
pub use skill_files::{SkillBuilder, SkillInfo, add_skill, remove_skill};
pub use tokenizer::{Prompt, Tokenizer};
pub use worker::Activity;

/// What `lowbeam check` and `tune` need to drive a back end directly. It is no part of the interface, and changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::{Opened, Settings};
    pub use crate::placement::{Devices, Placement};
    pub use crate::tune::{Tuner, Tuning};
    pub use lowbeam_gpu::tune::{Kernel, Report, Shape, Speeds};
}
