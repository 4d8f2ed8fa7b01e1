//! Finding a regular expression in text that comes a character at a time.

use std::mem;

use llguidance::derivre::{Regex, StateID};

/// Holds back text while it may be part of a match. It finds the match that ends first, as a lazy lexeme of the grammar
/// does, and of those the longest.
pub(super) struct Search {
    regex: Box<Regex>,
    /// The text from the start of the earliest attempt on.
    pending: String,
    /// The matches that are still possible, the earliest first.
    attempts: Vec<Attempt>,
    /// Whether a match must start at the first character.
    is_anchored: bool,
}

struct Attempt {
    /// The byte offset in [`Search::pending`] at which it began.
    start: usize,
    /// The automaton's state after the text since then.
    state: StateID,
}

/// What one more character has decided.
pub(super) struct Found {
    /// The text that is now known to be part of no match.
    pub released: String,
    /// The match that the character completed. It follows `released`.
    pub matched: Option<String>,
}

impl Search {
    /// `pattern` is one of lowbeam's own, with any names in it escaped. It must not match the empty text.
    pub fn new(pattern: &str) -> Self {
        let regex = Regex::new(pattern).expect("lowbeam's own patterns are valid");
        Self { regex: Box::new(regex), pending: String::new(), attempts: Vec::new(), is_anchored: false }
    }

    /// A search for a match at the very start. Once it has released any text, it has failed.
    pub fn anchored(pattern: &str) -> Self {
        Self { is_anchored: true, ..Self::new(pattern) }
    }

    /// A search for a marker, with the white space before it, which is dropped too.
    pub fn for_marker(marker: &str) -> Self {
        Self::new(&format!(r"\s{{0,64}}{}", regex_syntax::escape(marker)))
    }

    pub fn push(&mut self, c: char) -> Found {
        let Self { regex, pending, attempts, is_anchored } = self;
        let char_start = pending.len();
        if !*is_anchored || pending.is_empty() {
            attempts.push(Attempt { start: char_start, state: regex.initial_state() });
        }
        pending.push(c);
        attempts.retain_mut(|attempt| {
            attempt.state = regex.transition_bytes(attempt.state, &pending.as_bytes()[char_start..]);
            !attempt.state.is_dead()
        });
        if let Some(complete) = attempts.iter().find(|attempt| regex.is_accepting(attempt.state)) {
            let matched = pending.split_off(complete.start);
            return Found { released: self.finish(), matched: Some(matched) };
        }
        let released_len = attempts.first().map_or(pending.len(), |attempt| attempt.start);
        for attempt in attempts {
            attempt.start -= released_len;
        }
        Found { released: pending.drain(..released_len).collect(), matched: None }
    }

    /// The text that is held back.
    pub fn pending(&self) -> &str {
        &self.pending
    }

    /// Returns the text that was held back, and starts afresh.
    pub fn finish(&mut self) -> String {
        self.attempts.clear();
        mem::take(&mut self.pending)
    }
}
