//! What parsing a request has turned up besides its job: the fields that were ignored, and the problems that refuse it.

use crate::error::{Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The room for the ignored names in their header. Proxies take as little as 4 KiB for all of a response's headers.
const MAX_HEADER_BYTES: usize = 2048;
const MAX_NAME_CHARS: usize = 96;
const MAX_LISTED_PROBLEMS: usize = 20;
/// The bytes that are percent-encoded. A name is the client's text, and must stay text in a header and in the log.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.').remove(b'[').remove(b']').remove(b'$');

/// The findings of one request. Clones share their contents.
#[derive(Clone, Default)]
pub struct Findings(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    /// Without repeats. If they have run out of room, the last is `...`.
    ignored: Vec<String>,
    /// The length of those names as the value of a header.
    header_bytes: usize,
    problems: Vec<Error>,
    /// How many more problems there were than [`MAX_LISTED_PROBLEMS`].
    unlisted_problems: usize,
}

impl Findings {
    /// Names the field at this path as ignored.
    pub fn ignore(&self, path: &str) {
        let mut contents = self.contents();
        if contents.header_bytes > MAX_HEADER_BYTES {
            return;
        }
        let path: String = path.chars().take(MAX_NAME_CHARS).collect();
        let name = utf8_percent_encode(&without_indices(&path), ESCAPED).to_string();
        if !contents.ignored.contains(&name) {
            contents.header_bytes += name.len() + ", ".len();
            let is_full = contents.header_bytes > MAX_HEADER_BYTES;
            contents.ignored.push(if is_full { "...".into() } else { name });
        }
    }

    pub fn ignored(&self) -> Vec<String> {
        self.contents().ignored.clone()
    }

    /// Records a problem, for which [`check`](Self::check) will refuse the request.
    pub fn refuse(&self, problem: Error) {
        let mut contents = self.contents();
        if contents.problems.len() < MAX_LISTED_PROBLEMS {
            contents.problems.push(problem);
        } else {
            contents.unlisted_problems += 1;
        }
    }

    /// Returns one error for all the problems, if there are any.
    pub fn check(&self) -> Result<()> {
        let contents = self.contents();
        match Error::combine(&contents.problems, contents.unlisted_problems) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives the items of a list one name: `messages[3].extra` becomes `messages[].extra`.
fn without_indices(path: &str) -> String {
    let mut parts = path.split('[');
    let mut name = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        name.push('[');
        name += part.trim_start_matches(|character: char| character.is_ascii_digit());
    }
    name
}
