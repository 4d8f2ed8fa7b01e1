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
    /// The model's activations are not finite, or a factorisation failed for that reason.
    #[error("the model computed NaN or infinity: check it with `lowbeam verify`, or download it again")]
    NotFinite,
    #[error("the quantised model computes NaN or infinity where its source does not: give it more bits")]
    Ruined,
    /// The GPU failed, or cannot run a part of the model.
    #[error("the GPU could not run its part of the conversion ({}); convert on the CPU", .0.cause())]
    Gpu(lowbeam_error::Error),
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

    /// Rewords a failure of the quantised model, at a point that its source has passed.
    pub(crate) fn in_new_model(self) -> Self {
        if let Self::NotFinite = self { Self::Ruined } else { self }
    }
}

/// Most failures below this crate are faults of the model. Those of the new file are marked where they happen.
impl From<lowbeam_error::Error> for Error {
    fn from(error: lowbeam_error::Error) -> Self {
        Self::Model(error)
    }
}
