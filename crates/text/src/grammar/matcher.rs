//! One grammar, and how far an answer has come in it.

use super::reason;
use crate::{Error, Result};
use llguidance::toktrie::{SimpleVob, TokEnv};
use std::sync::Arc;

/// llguidance's matcher keeps every state that its lexer has ever met, and fails for good once they are too many. This one
/// then starts afresh, and reads the answer again.
#[derive(Clone)]
pub(super) struct Matcher {
    inner: llguidance::Matcher,
    unused: Arc<llguidance::Matcher>,
    tokens: Vec<u32>,
}

impl Matcher {
    pub fn new(inner: llguidance::Matcher) -> Self {
        Self { unused: Arc::new(inner.deep_clone()), inner, tokens: Vec::new() }
    }

    pub fn environment(&self) -> Result<TokEnv> {
        self.inner.tok_env().map_err(failed)
    }

    /// The tokens that may come next.
    pub fn mask(&mut self) -> Result<SimpleVob> {
        self.attempt(|inner| inner.compute_mask_or_eos().map_err(failed))
    }

    /// Takes these tokens, and says whether they all fit.
    pub fn takes(&mut self, tokens: &[u32]) -> Result<bool> {
        let taken = self.attempt(|inner| inner.try_consume_tokens(tokens).map_err(failed))?;
        self.tokens.extend(&tokens[..taken]);
        Ok(taken == tokens.len())
    }

    /// Whether the answer may end here.
    pub fn is_accepting(&mut self) -> Result<bool> {
        self.attempt(|inner| inner.is_accepting().map_err(failed))
    }

    /// Whether it must.
    pub fn is_stopped(&self) -> bool {
        self.inner.is_stopped()
    }

    fn attempt<T>(&mut self, step: impl Fn(&mut llguidance::Matcher) -> Result<T>) -> Result<T> {
        step(&mut self.inner).or_else(|_| {
            self.inner = self.unused.deep_clone();
            self.inner.try_consume_tokens(&self.tokens).map_err(failed)?;
            step(&mut self.inner)
        })
    }
}

fn failed(error: impl ToString) -> Error {
    Error::new(format!("the answer's grammar failed: {}; simplify the constraint or the tools", reason(error)))
}
