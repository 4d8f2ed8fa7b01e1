//! What reading a request has turned up besides its job: the fields that were ignored, and the problems that refuse it.

use crate::error::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The most bytes of names. Proxies take as little as 4 KiB for all of a response's headers.
const NAMES_BYTES: usize = 2048;
const NAME_CHARS: usize = 96;
const LISTED_PROBLEMS: usize = 20;
/// A name is the client's text, and must stay text in a header and in the log.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.').remove(b'[').remove(b']').remove(b'$');

/// Clones share their contents.
#[derive(Clone, Default)]
pub struct Findings(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    ignored: Vec<String>,
    ignored_bytes: usize,
    problems: Vec<Error>,
    unlisted_problems: usize,
}

impl Findings {
    /// The items of a list share a name: `messages[3].extra` is `messages[].extra`.
    pub fn ignore(&self, path: &str) {
        let mut contents = self.contents();
        if contents.ignored_bytes > NAMES_BYTES {
            return;
        }
        let path: String = path.chars().take(NAME_CHARS).collect();
        let mut parts = path.split('[');
        let first = parts.next().unwrap_or_default().to_owned();
        let name = parts.fold(first, |name, part| name + "[" + part.trim_start_matches(|c: char| c.is_ascii_digit()));
        let name = utf8_percent_encode(&name, ESCAPED).to_string();
        if !contents.ignored.contains(&name) {
            contents.ignored_bytes += name.len() + ", ".len();
            let is_full = contents.ignored_bytes > NAMES_BYTES;
            contents.ignored.push(if is_full { "...".into() } else { name });
        }
    }

    pub fn ignored(&self) -> Vec<String> {
        self.contents().ignored.clone()
    }

    pub fn refuse(&self, problem: Error) {
        let mut contents = self.contents();
        if contents.problems.len() < LISTED_PROBLEMS {
            contents.problems.push(problem);
        } else {
            contents.unlisted_problems += 1;
        }
    }

    /// One error for all the problems, if there are any.
    pub fn check(&self) -> Result<()> {
        let contents = self.contents();
        Error::join(&contents.problems, contents.unlisted_problems).map_or(Ok(()), Err)
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
