//! The error type that the internal crates share. Internal to lowbeam.
//!
//! An [`Error`] is one line: a cause, and then any [`Remedy`]s. The public API gives it a kind, and words the remedies
//! with the names of its options.

mod remedy;

pub use remedy::Remedy;

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure's cause, and what the user can do about it.
#[derive(Clone, Debug)]
pub struct Error {
    cause: String,
    remedies: Vec<Remedy>,
}

impl Error {
    /// A remedy that names no setting may simply end the `cause`.
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedies: Vec::new() }
    }

    /// Adds remedies, each of which would do alone, with the most likely first.
    pub fn with_remedies(mut self, remedies: &[Remedy]) -> Self {
        self.remedies.extend_from_slice(remedies);
        self
    }

    /// Rewrites the cause, to say where the failure happened, and keeps the remedies.
    pub fn map_cause(self, rewrite: impl FnOnce(String) -> String) -> Self {
        Self { cause: rewrite(self.cause), remedies: self.remedies }
    }

    /// The message without the remedies.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    pub fn remedies(&self) -> &[Remedy] {
        &self.remedies
    }

    /// The whole message, with each remedy in the caller's words.
    pub fn message(&self, word_remedy: impl Fn(Remedy) -> String) -> String {
        let remedies: Vec<String> = self.remedies.iter().copied().map(word_remedy).collect();
        match remedies.split_last() {
            None => self.cause.clone(),
            Some((only, [])) => format!("{}: {only}", self.cause),
            Some((last, others)) => format!("{}: {}, or {last}", self.cause, others.join(", ")),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message(|remedy| remedy.to_string()))
    }
}

impl std::error::Error for Error {}

/// Returns an error from the enclosing function unless a condition holds. It has three forms:
///
/// - `ensure!(condition, "a cause with {arguments}")`
/// - `ensure!(condition, [Remedy::UseCpu], "a cause with {arguments}")`
/// - `ensure!(condition, error)`, for an error of any type
#[macro_export]
macro_rules! ensure {
    ($condition:expr, [$($remedy:expr),+ $(,)?], $($cause:tt)+) => {
        $crate::ensure!($condition, $crate::Error::new(format!($($cause)+)).with_remedies(&[$($remedy),+]))
    };
    ($condition:expr, $cause:literal $($arguments:tt)*) => {
        $crate::ensure!($condition, $crate::Error::new(format!($cause $($arguments)*)))
    };
    ($condition:expr, $error:expr $(,)?) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($error.into());
        }
    }};
}

/// Makes text from an untrusted file fit for a one-line message: cut short, with control characters escaped.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 200;
    let mut shown = String::new();
    for (count, character) in text.chars().enumerate() {
        match character {
            _ if count == MAX_CHARS => return shown + "…",
            '\\' | '"' | '\'' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caller_words_the_remedies_and_a_new_cause_keeps_them() {
        fn fail() -> Result<()> {
            ensure!(false, [Remedy::SmallerContext, Remedy::Advice("wait"), Remedy::UseCpu], "{} MB are missing", 3);
            Ok(())
        }
        let error = fail().unwrap_err().map_cause(|cause| format!("cuda:0: {cause}"));
        assert_eq!(error.to_string(), "cuda:0: 3 MB are missing: lower the context length, wait, or run on the CPU");
        assert_eq!(error.message(|_| "x".into()), "cuda:0: 3 MB are missing: x, x, or x");
    }
}
