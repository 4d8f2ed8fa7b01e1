//! The public error type, and the translation of the internal crates' errors into it.

use lowbeam_engine::Error as EngineError;
use lowbeam_error::{Error as InternalError, Remedy};
use lowbeam_quantize::Error as QuantizeError;
use std::{any::Any, fmt};

/// The result of everything here that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. It displays as one line that names the cause and, where there is one, the remedy.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    overflow: Option<ContextOverflow>,
    /// For a load that a shared budget has refused: the models that hold the memory.
    pub(crate) holders: Vec<HolderId>,
}

/// Tells a model from the others in its [`MemoryBudget`](crate::MemoryBudget).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HolderId(pub u64);

/// The numbers behind an error of kind [`ErrorKind::ContextExceeded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextOverflow {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The most tokens that the context holds.
    pub context: usize,
}

/// What a program can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The source is neither an existing path nor a hub name.
    NotFound,
    /// The hub could not be reached or refused, or its cache could not be used.
    Download,
    /// The model is damaged, unsupported or too large for the memory, or lacks a part that the call needs.
    Model,
    /// The device is missing, or failed in a step.
    Device,
    /// A conversion's file cannot be written.
    Output,
    /// A conversion was cancelled.
    Cancelled,
    /// An option is out of its range.
    InvalidOption,
    /// The prompt or the messages cannot be used.
    InvalidInput,
    /// The prompt is longer than the context.
    ContextExceeded,
    /// The [queue](crate::ModelBuilder::queue) of generations is full, or their images take too much memory.
    Busy,
    /// The device has too little free memory for this generation, even with no other beside it; or other models hold
    /// the part of a [`MemoryBudget`](crate::MemoryBudget) that a model needs.
    OutOfMemory,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        // Messages quote untrusted files, whose control characters must not reach a terminal.
        Self { kind, message: message.to_string().replace(char::is_control, " "), overflow: None, holders: Vec::new() }
    }

    pub(crate) fn invalid_option(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidOption, message)
    }

    pub(crate) fn context_exceeded(message: impl fmt::Display, prompt_tokens: usize, context: usize) -> Self {
        let overflow = Some(ContextOverflow { prompt_tokens, context });
        Self { overflow, ..Self::new(ErrorKind::ContextExceeded, message) }
    }

    /// The error for a model that would have more room if some of these others were gone.
    pub(crate) fn crowded_out(holders: Vec<HolderId>) -> Self {
        let message = "other models hold the memory that this one needs; unload one of them";
        Self { holders, ..Self::new(ErrorKind::OutOfMemory, message) }
    }

    /// Whether a load failed because other models of its [`MemoryBudget`](crate::MemoryBudget) hold the memory.
    pub fn is_crowded_out(&self) -> bool {
        !self.holders.is_empty()
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// By how much the prompt is too long, if that is the failure.
    pub fn context_overflow(&self) -> Option<ContextOverflow> {
        self.overflow
    }

    /// The error for a call that finds the model's thread gone, which only a panic can cause.
    pub(crate) fn worker_gone() -> Self {
        Self::new(ErrorKind::Device, "the model's thread has stopped on a fault of lowbeam's; load the model again")
    }

    /// Translates an error of the engine. A `From` would put that internal type in the public interface.
    pub(crate) fn from_engine(error: EngineError) -> Self {
        use EngineError::*;
        let kind = match error {
            EmptyPrompt | UnknownToken { .. } | Image(_) | ImageTooLarge { .. } | LogitsProcessor(_) => {
                ErrorKind::InvalidInput
            }
            PromptTooLong { .. } => ErrorKind::ContextExceeded,
            Sampling { .. } => ErrorKind::InvalidOption,
            NotFinite { .. } | Skill(_) => ErrorKind::Model,
            OutOfMemory { .. } => ErrorKind::OutOfMemory,
            Backend(_) => ErrorKind::Device,
        };
        let overflow = match error {
            PromptTooLong { tokens, context } => Some(ContextOverflow { prompt_tokens: tokens, context }),
            _ => None,
        };
        let message = match &error {
            Backend(cause) | Skill(cause) => with_option_names(cause),
            _ => error.to_string(),
        };
        Self { overflow, ..Self::new(kind, message) }
    }

    /// Translates an error of a conversion, or of the making of a skill.
    pub(crate) fn from_quantize(error: QuantizeError) -> Self {
        match &error {
            QuantizeError::Option(_) => Self::invalid_option(error),
            QuantizeError::Model(cause) => Self::new(ErrorKind::Model, with_option_names(cause)),
            QuantizeError::NotFinite | QuantizeError::Ruined => Self::new(ErrorKind::Model, error),
            QuantizeError::Gpu(_) => Self::new(ErrorKind::Device, error),
            QuantizeError::Output(cause) => Self::new(ErrorKind::Output, with_option_names(cause)),
            QuantizeError::Cancelled => Self::new(ErrorKind::Cancelled, error),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Gives an internal crate's error its kind.
pub(crate) trait OrKind<T> {
    fn or_kind(self, kind: ErrorKind) -> Result<T>;
}

impl<T, E: fmt::Display + 'static> OrKind<T> for std::result::Result<T, E> {
    fn or_kind(self, kind: ErrorKind) -> Result<T> {
        self.map_err(|error| match (&error as &dyn Any).downcast_ref::<InternalError>() {
            Some(internal) => Error::new(kind, with_option_names(internal)),
            None => Error::new(kind, error),
        })
    }
}

/// The message of any error. If it is an internal crate's, its remedies name the options.
pub fn message_of(error: &(dyn std::error::Error + 'static)) -> String {
    match error.downcast_ref::<InternalError>() {
        Some(internal) => with_option_names(internal),
        None => error.to_string(),
    }
}

/// An internal error's message, with remedies that name the options. Use this in place of its `Display`, which names
/// none. The options are the same in Rust, in Python and on the command line, and are spelled here as flags.
pub(crate) fn with_option_names(error: &InternalError) -> String {
    error.message(|remedy| {
        let words = match remedy {
            Remedy::Advice(words) => words,
            Remedy::UseCpu => "use --device cpu",
            Remedy::UseGpu => "use --device cuda or wgpu",
            Remedy::AddCpu => "add cpu to --device",
            Remedy::UseAsPrefillDevice => "name it with --prefill-device",
            Remedy::ChangeLayerSplit => "change --layers",
            Remedy::SmallerModel => "choose a smaller model or --codec",
            Remedy::SmallerPrefillBatch => "lower --chunk",
            Remedy::SmallerContext => "lower --context",
            Remedy::FewerSequences => "lower the number of sequences",
            Remedy::RaiseMemoryCap => "raise --max-memory",
            Remedy::AllowNondeterminism => "leave out --deterministic",
            Remedy::LoadAsSkill => "run its base with --skill",
        };
        words.to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_out_of_an_internal_error_names_the_option() {
        let internal = || InternalError::new("no room").with_remedies(&[Remedy::SmallerContext]);
        let messages = [
            Err::<(), _>(internal()).or_kind(ErrorKind::Model).unwrap_err().to_string(),
            Error::from_engine(EngineError::Backend(internal())).to_string(),
            Error::from_quantize(QuantizeError::Model(internal())).to_string(),
            message_of(&internal()),
        ];
        assert_eq!(messages, ["no room: lower --context"; 4]);
    }
}
