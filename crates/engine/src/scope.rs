//! Who may start from whose cached prefixes.

use std::sync::Arc;

/// Keeps prompts private. How much of a prompt was cached tells how much of another's it has guessed, so prefixes are
/// shared only within a scope.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// Requests with different salts share nothing.
    pub salt: Option<Arc<str>>,
    /// Requests with different end users share only their public tokens.
    pub end_user: Option<Arc<str>>,
    /// The first tokens of the prompt that are the application's own: its system prompt and its tools.
    pub public_tokens: usize,
}

/// All that tells one cached state from another of the same tokens.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    /// The id of the skill that made it, or 0.
    pub skill: u64,
    pub scope: Scope,
}

impl Origin {
    /// The most tokens that the two may have in common.
    pub fn shareable(&self, other: &Self) -> usize {
        if self.skill != other.skill || self.scope.salt != other.scope.salt {
            0
        } else if self.scope.end_user != other.scope.end_user {
            self.scope.public_tokens.min(other.scope.public_tokens)
        } else {
            usize::MAX
        }
    }
}
