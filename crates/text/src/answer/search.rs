//! Finding a regular expression in text that comes a character at a time.

use llguidance::derivre::{Regex, StateID};

/// It finds the match that ends first, as a lazy lexeme of the grammar does. Of those, it takes the longest.
pub(super) struct Search {
    regex: Box<Regex>,
    /// The text that may be the start of a match.
    held: String,
    /// Where in `held` a match may start, and how far it has come; the earliest first.
    attempts: Vec<(usize, StateID)>,
    /// Whether a match may start after the first character.
    is_anchored: bool,
}

pub(super) struct Found {
    /// The text that is now known to be part of no match.
    pub before: String,
    pub matched: Option<String>,
}

impl Search {
    /// `pattern` is one of our own, with any names in it escaped. It must not match the empty text.
    pub fn new(pattern: &str) -> Self {
        let regex = Regex::new(pattern).expect("lowbeam's own patterns are valid");
        Self { regex: Box::new(regex), held: String::new(), attempts: Vec::new(), is_anchored: false }
    }

    /// A search for a match at the very start. Once it has given any text back, it has failed.
    pub fn anchored(pattern: &str) -> Self {
        Self { is_anchored: true, ..Self::new(pattern) }
    }

    pub fn push(&mut self, c: char) -> Found {
        let Self { regex, held, attempts, is_anchored } = self;
        if !*is_anchored || held.is_empty() {
            attempts.push((held.len(), regex.initial_state()));
        }
        let start = held.len();
        held.push(c);
        attempts.retain_mut(|(_, state)| {
            *state = regex.transition_bytes(*state, &held.as_bytes()[start..]);
            !state.is_dead()
        });
        if let Some(&(start, _)) = attempts.iter().find(|(_, state)| regex.is_accepting(*state)) {
            let matched = held.split_off(start);
            return Found { before: self.finish(), matched: Some(matched) };
        }
        let released = attempts.first().map_or(held.len(), |&(start, _)| start);
        attempts.iter_mut().for_each(|(start, _)| *start -= released);
        Found { before: held.drain(..released).collect(), matched: None }
    }

    pub fn held(&self) -> &str {
        &self.held
    }

    /// Gives back what was held, and starts afresh.
    pub fn finish(&mut self) -> String {
        self.attempts.clear();
        std::mem::take(&mut self.held)
    }
}
