//! The ways in which a request can fail.

/// Why a request failed. Only [`Error::Backend`] affects other requests too.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the prompt has no tokens; give some text")]
    EmptyPrompt,
    #[error("the prompt has {tokens} tokens, but the context holds {context}; shorten it or raise the context")]
    PromptTooLong { tokens: usize, context: usize },
    #[error("token id {token} is outside the model's vocabulary of {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },
    /// The request's images do not fit its prompt or the model.
    #[error("{0}")]
    Image(String),
    #[error(
        "an image has {tokens} tokens, which this model must see in one step, but a chunk holds {rows}; \
         raise the chunk or send a smaller image"
    )]
    ImageTooLarge { tokens: usize, rows: usize },
    /// A sampling setting is out of its range.
    #[error("{name} must be {range}, not {value}")]
    Sampling { name: &'static str, range: &'static str, value: f32 },
    #[error(
        "the model computed NaN or infinity at position {position}: its weights are likely damaged; \
         check them with `lowbeam verify`, or download them again"
    )]
    NotFinite { position: usize },
    /// The sequence does not fit even when it runs alone. `needed` and `available` are in bytes, and `cause` is the
    /// device's reason for refusing more.
    #[error(
        "out of memory: {tokens} tokens need {} MB of KV cache, but it has {} MB and cannot grow ({cause}); \
         free some memory on the device, or send a shorter prompt",
        needed.div_ceil(1_000_000),
        available / 1_000_000
    )]
    OutOfMemory { tokens: usize, needed: usize, available: usize, cause: String },
    /// The client's logits processor failed, with this message.
    #[error("{0}")]
    LogitsProcessor(String),
    /// The device refused the request's skill.
    #[error("{0}")]
    Skill(lowbeam_plan::Error),
    /// The device failed, which ends every running request.
    #[error("{0}")]
    Backend(lowbeam_plan::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
