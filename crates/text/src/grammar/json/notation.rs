//! The notations in which a schema's values can be written: JSON, and the literals of some syntaxes of calls.

use serde_json::Value as Json;

use super::Spelling;
use crate::syntax::Literals;

/// The first three are JSON, with strings in the [`Spelling`] of the same name.
#[derive(Clone, Copy)]
pub(in crate::grammar) enum Notation {
    Json,
    CanonicalJson,
    LooseJson,
    Literals(&'static Literals),
}

impl Notation {
    /// The ways to write a string that is a value.
    pub(super) fn value_spellings(self) -> Vec<Spelling> {
        match self {
            Self::Json => vec![Spelling::Json],
            Self::CanonicalJson => vec![Spelling::CanonicalJson],
            Self::LooseJson => vec![Spelling::LooseJson],
            Self::Literals(literals) => literals.quotes.iter().copied().map(Spelling::Quoted).collect(),
        }
    }

    /// The ways to write a key.
    pub(super) fn key_spellings(self) -> Vec<Spelling> {
        let mut spellings = self.value_spellings();
        if matches!(self, Self::Literals(_)) {
            spellings.push(Spelling::BareKey);
        }
        spellings
    }

    /// Matches the words for null or for a boolean.
    pub(super) fn word_pattern(self, value: &Json) -> String {
        match (self, value) {
            (Self::Literals(_), Json::Null) => "null|None".into(),
            (Self::Literals(_), Json::Bool(true)) => "true|True".into(),
            (Self::Literals(_), Json::Bool(false)) => "false|False".into(),
            _ => value.to_string(),
        }
    }
}

/// The punctuation of an object.
#[derive(Clone, Copy)]
pub(super) struct ObjectMarks {
    pub open: char,
    /// What stands between a key and its value.
    pub colon: char,
    pub close: char,
}

impl ObjectMarks {
    pub const BRACES: Self = Self { open: '{', colon: ':', close: '}' };
    pub const KEYWORD_ARGUMENTS: Self = Self { open: '(', colon: '=', close: ')' };
}
