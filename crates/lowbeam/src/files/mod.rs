//! A model's files: finding, downloading, describing, verifying and removing them, and not overwriting them.

mod download;
mod headers;
mod info;
mod mmproj;
mod model_files;
mod modelfile;
mod output;
mod remove;
mod source;
mod verify;

pub(crate) use download::ProgressFn;
pub use download::{Download, Progress, downloads, ollama_models, pull};
pub use headers::ModelHeaders;
pub use info::{CodecShare, Info};
pub use model_files::ModelFiles;
pub(crate) use model_files::PlannedModel;
pub(crate) use modelfile::Modelfile;
pub use output::check_apart_from_source;
pub(crate) use output::{Contents, check_apart, check_name};
pub use remove::{remove_download, remove_repository};
pub use source::local_source;
pub(crate) use source::resolve;
pub use verify::Verification;
