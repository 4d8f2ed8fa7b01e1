//! Turns a checkpoint into a quantised CMF file. Internal to lowbeam.
//!
//! [`Conversion::new`] gives each matrix a target (`targets`), and says what the user should know before the work.
//! [`Conversion::run`] then encodes one matrix at a time (`matrix`) and hands it to the file (`output`). With data, a
//! `survey` of the original comes first, which `size` may choose the targets by, and `calibrate` sets the order.

mod algebra;
mod allot;
mod blocks;
mod calibrate;
mod conversion;
mod feedback;
mod guess;
mod low_rank;
mod matrix;
mod moments;
mod options;
mod output;
mod regression;
mod sample;
mod size;
mod skill;
mod survey;
mod targets;

pub use conversion::Conversion;
pub use options::{Calibration, Options};
pub use output::{Report, Watch, Written};
pub use skill::{Change, changes};

/// One line that names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Option(String),
    #[error("{0}")]
    Model(lowbeam_error::Error),
    /// The new file cannot be written.
    #[error("{0}")]
    Output(lowbeam_error::Error),
    #[error("the conversion was cancelled, and no file was written")]
    Cancelled,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn model(message: impl Into<String>) -> Self {
        Self::Model(lowbeam_error::Error::new(message))
    }
}

/// Most failures below this crate are faults of the model. Those of the new file are marked where they happen.
impl From<lowbeam_error::Error> for Error {
    fn from(error: lowbeam_error::Error) -> Self {
        Self::Model(error)
    }
}
