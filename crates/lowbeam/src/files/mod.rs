//! A model's files: finding or downloading them, describing and verifying them, and not overwriting them.

mod download;
mod info;
mod model_files;
mod output;
mod verify;

pub use download::{Download, Progress, downloads, pull};
pub(crate) use download::{ProgressFn, resolve};
pub use info::{CodecShare, Info};
pub use model_files::ModelFiles;
pub(crate) use model_files::PlannedModel;
pub use output::check_apart_from_source;
pub(crate) use output::{check_apart, check_name};
pub use verify::Verification;
