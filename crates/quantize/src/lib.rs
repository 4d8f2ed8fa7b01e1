//! Turns a checkpoint into a quantised CMF file. Internal to lowbeam.
//!
//! [`Conversion::new`] gives each matrix a target (`targets`), and says what the user should know before the work.
//! [`Conversion::run`] then encodes one matrix at a time (`matrix`) and hands it to the file (`output`). With data, a
//! `survey` of the original comes first, which `size` may choose the targets by, and `calibrate` sets the order.

/// Returns an [`Error`] of this kind, with a formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind(format!($($message)+)));
        }
    };
}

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
    Model(String),
    /// The new file cannot be written.
    #[error("{0}")]
    Output(String),
    #[error("the conversion was cancelled, and no file was written")]
    Cancelled,
}

pub type Result<T> = std::result::Result<T, Error>;

macro_rules! faults {
    ($($error:ty => $kind:ident,)+) => {
        $(impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::$kind(error.0)
            }
        })+
    };
}

faults! {
    lowbeam_codec::Error => Model,
    lowbeam_plan::Error => Model,
    lowbeam_text::Error => Model,
    lowbeam_format::Error => Output,
}
