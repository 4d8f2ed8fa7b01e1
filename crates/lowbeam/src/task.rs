//! What a model is for.

use crate::error::{Error, ErrorKind, Result};
use lowbeam_models::Encoder;
use serde::Serialize;

/// What a model is for, as its files say. Each model does one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Task {
    /// It chats, or continues a text.
    #[default]
    Generate,
    /// It turns a text into a vector, with [`Model::embed`](crate::Model::embed).
    Embed,
    /// It scores documents for a query, with [`Model::rerank`](crate::Model::rerank).
    Rerank,
}

impl Task {
    pub(crate) fn of(encoder: Option<&Encoder>) -> Self {
        match encoder {
            None => Self::Generate,
            Some(Encoder { pair_format: None, .. }) => Self::Embed,
            Some(_) => Self::Rerank,
        }
    }

    /// `generate`, `embed` or `rerank`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Rerank => "rerank",
        }
    }

    /// Fails with an error that says what the model is for, unless this is the task that is wanted.
    pub fn require(self, wanted: Self) -> Result<()> {
        if self == wanted { Ok(()) } else { Err(self.refusal(wanted)) }
    }

    pub(crate) fn refusal(self, wanted: Self) -> Error {
        let message =
            format!("this is {}, which cannot {}; use {}", self.kind_of_model(), wanted.verb(), wanted.kind_of_model());
        Error::new(ErrorKind::Model, message)
    }

    fn kind_of_model(self) -> &'static str {
        match self {
            Self::Generate => "a generative model",
            Self::Embed => "an embedding model",
            Self::Rerank => "a reranker",
        }
    }

    fn verb(self) -> &'static str {
        match self {
            Self::Generate => "generate text",
            Self::Embed => "embed texts",
            Self::Rerank => "rerank documents",
        }
    }
}
