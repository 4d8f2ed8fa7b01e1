//! The markers around reasoning, where an answer is reasoning followed by content.
//!
//! They are apart from the syntax of calls, since fine-tunes add reasoning to any family.

use regex_syntax::escape;

/// How much white space may precede reasoning, in characters.
const MAX_SPACES_BEFORE_REASONING: usize = 16;

pub(super) const ALL: [ReasoningMarkers; 3] = [
    ReasoningMarkers::between("<think>", "</think>", 2),
    // These are Mistral's.
    ReasoningMarkers::between("[THINK]", "[/THINK]", 0),
    // This is Gemma 4's thought channel.
    ReasoningMarkers {
        open: "<|channel>thought",
        close: "<channel|>",
        tokens: ["<|channel>", "<channel|>"],
        newlines_after: 0,
    },
];

/// The markers around a model's reasoning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReasoningMarkers {
    pub open: &'static str,
    pub close: &'static str,
    /// The starts of `open` and of `close` for which a vocabulary may have a token.
    pub tokens: [&'static str; 2],
    /// How many line breaks the family puts between `close` and the content.
    pub newlines_after: usize,
}

impl ReasoningMarkers {
    const fn between(open: &'static str, close: &'static str, newlines_after: usize) -> Self {
        Self { open, close, tokens: [open, close], newlines_after }
    }

    /// The markers that a chat template's source mentions, if any.
    pub fn find_in_template(source: &str) -> Option<Self> {
        ALL.into_iter().find(|markers| source.contains(markers.open) || source.contains(markers.close))
    }

    /// Matches the start of an answer that opens its reasoning.
    pub fn opening_regex(self) -> String {
        format!(r"\s{{0,{MAX_SPACES_BEFORE_REASONING}}}{}", escape(self.open))
    }
}
