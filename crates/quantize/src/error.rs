//! The ways in which a conversion fails, told apart by what the user must change.

/// One line that names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The options contradict each other, or do not suit the model.
    #[error("{0}")]
    Option(String),
    /// The source is damaged, or cannot be converted.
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
    pub(crate) fn model(message: impl Into<String>) -> Self {
        Self::Model(lowbeam_error::Error::new(message))
    }

    /// The model's activations are not finite, or a factorisation failed for that reason.
    pub(crate) fn not_finite() -> Self {
        Self::model("the model computed NaN or infinity: check it with `lowbeam verify`, or download it again")
    }
}

/// Most failures below this crate are faults of the model. Those of the new file are marked where they happen.
impl From<lowbeam_error::Error> for Error {
    fn from(error: lowbeam_error::Error) -> Self {
        Self::Model(error)
    }
}
