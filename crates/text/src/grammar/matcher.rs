//! One grammar, and how far an answer has come in it.

use std::sync::Arc;

use llguidance::toktrie::{SimpleVob, TokEnv};

use super::describe_error;
use crate::{Error, Result};

/// llguidance's matcher keeps every state that its lexer has ever met, and fails for good once they are too many. This
/// wrapper then starts afresh, and replays the answer.
#[derive(Clone)]
pub(super) struct Matcher {
    inner: llguidance::Matcher,
    /// The matcher before its first token.
    initial: Arc<llguidance::Matcher>,
    /// The tokens that have been consumed.
    tokens: Vec<u32>,
}

impl Matcher {
    pub fn new(inner: llguidance::Matcher) -> Self {
        Self { initial: Arc::new(inner.deep_clone()), inner, tokens: Vec::new() }
    }

    /// The vocabulary, as llguidance sees it.
    pub fn token_environment(&self) -> Result<TokEnv> {
        self.inner.tok_env().map_err(grammar_failed)
    }

    /// The token mask: a bit for each token, set if it may come next.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        self.with_retry(|inner| inner.compute_mask_or_eos().map_err(grammar_failed))
    }

    /// Consumes tokens for as long as they fit the grammar, and returns whether all did.
    pub fn consume(&mut self, tokens: &[u32]) -> Result<bool> {
        let count = self.with_retry(|inner| inner.try_consume_tokens(tokens).map_err(grammar_failed))?;
        self.tokens.extend(&tokens[..count]);
        Ok(count == tokens.len())
    }

    /// Whether the text may end here.
    pub fn is_accepting(&mut self) -> Result<bool> {
        self.with_retry(|inner| inner.is_accepting().map_err(grammar_failed))
    }

    /// Whether the text must end here.
    pub fn is_stopped(&self) -> bool {
        self.inner.is_stopped()
    }

    fn with_retry<T>(&mut self, operation: impl Fn(&mut llguidance::Matcher) -> Result<T>) -> Result<T> {
        if let Ok(result) = operation(&mut self.inner) {
            return Ok(result);
        }
        self.inner = self.initial.deep_clone();
        self.inner.try_consume_tokens(&self.tokens).map_err(grammar_failed)?;
        operation(&mut self.inner)
    }
}

fn grammar_failed(error: impl ToString) -> Error {
    Error::new(format!("the answer's grammar failed: {}; simplify the constraint or the tools", describe_error(error)))
}
