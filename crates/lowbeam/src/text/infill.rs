//! Fill-in-the-middle (FIM): asking a code model for the text between a prefix and a suffix.

use super::tokenizer::Tokenizer;
use crate::error::{ErrorKind, OrKind, Result};

/// A gap in a text. All its texts stay text, even where they spell a control token.
#[derive(Clone, Debug)]
#[must_use]
pub struct Infill(lowbeam_text::Infill);

/// A gap as the model reads it. See [`Model::infill`](crate::Model::infill).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InfillPrompt {
    /// Its tokens.
    pub ids: Vec<u32>,
    /// How many of the first files [had no room](Infill::max_prompt_tokens).
    pub omitted_files: usize,
}

impl Infill {
    /// The gap between these texts.
    pub fn new(prefix: impl Into<String>, suffix: impl Into<String>) -> Self {
        Self(lowbeam_text::Infill { prefix: prefix.into(), suffix: suffix.into(), ..Default::default() })
    }

    /// Adds another file, or a piece of one, for the model to read first.
    pub fn file(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.0.files.push((name.into(), text.into()));
        self
    }

    /// Leaves out the first files while the prompt would be longer than this. The prefix and the suffix are never cut.
    pub fn max_prompt_tokens(mut self, tokens: usize) -> Self {
        self.0.max_tokens = Some(tokens);
        self
    }
}

impl Tokenizer {
    /// Whether the model has fill-in-the-middle tokens.
    pub fn can_infill(&self) -> bool {
        self.inner.can_infill()
    }

    /// Puts the texts between the model's fill-in-the-middle tokens. It fails for a model that has none.
    pub fn render_infill(&self, infill: &Infill) -> Result<InfillPrompt> {
        let kind = if self.can_infill() { ErrorKind::InvalidInput } else { ErrorKind::Model };
        let (ids, omitted_files) = self.inner.encode_infill(&infill.0).or_kind(kind)?;
        Ok(InfillPrompt { ids, omitted_files })
    }
}
