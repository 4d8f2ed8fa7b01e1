//! Guesses that a text goes on as it did after the longest earlier match of its end.
//!
//! Every token tells whether the guess before it was right, verified or not. So the chance that a match of some length
//! goes on is learnt at no cost. Where a long match breaks off, one token just ahead of it is enough to take it up again:
//! a text that is rewritten goes on after each change.

use std::collections::HashMap;

/// The least lengths of the classes of matches, and the chance that each starts with.
const CLASSES: [(usize, f32); 6] = [(2, 0.2), (3, 0.35), (4, 0.5), (6, 0.65), (9, 0.8), (16, 0.9)];
const LONGEST: usize = 16;
/// The latest occurrences of the last two tokens that are compared further.
const CANDIDATES: usize = 32;
/// A match of this length is a copy. It is taken up again within so many tokens of its break, in it and in the answer.
const COPY: usize = 6;
const REACH: usize = 12;
const LEARNING_RATE: f32 = 0.1;

pub(crate) struct Lookup {
    /// For each pair of tokens, the position after its latest occurrence.
    latest: HashMap<[u32; 2], usize>,
    /// For each such position, the one before with the same pair, or 0.
    earlier: Vec<usize>,
    /// The position after the best match, and its length.
    found: Option<(usize, usize)>,
    /// Where the last copy broke off: in what it copied, and in the answer.
    broken: Option<(usize, usize)>,
    chances: [f32; CLASSES.len()],
}

fn class(length: usize) -> usize {
    CLASSES.partition_point(|&(least, _)| least <= length) - 1
}

impl Lookup {
    pub fn new() -> Self {
        Self {
            latest: HashMap::new(),
            earlier: vec![0; 2],
            found: None,
            broken: None,
            chances: CLASSES.map(|(_, chance)| chance),
        }
    }

    /// Catches up with a sequence, whose first `prompt` tokens teach nothing about its answer.
    pub fn read(&mut self, tokens: &[u32], prompt: usize) {
        for end in self.earlier.len()..=tokens.len() {
            self.earlier.push(self.latest.insert([tokens[end - 2], tokens[end - 1]], end).unwrap_or(0));
            if end < prompt {
                continue;
            }
            let went_on = self.found.filter(|&(next, length)| {
                let (right, chance) = (tokens[next] == tokens[end - 1], &mut self.chances[class(length)]);
                *chance += LEARNING_RATE * (f32::from(right) - *chance);
                right
            });
            if let Some((next, COPY..)) = self.found.filter(|_| went_on.is_none()) {
                self.broken = Some((next, end));
            }
            let reach = self
                .broken
                .filter(|&(_, at)| end < at + REACH)
                .map_or(0..0, |(next, _)| next..end.min(next + REACH + 1));
            let resumed = reach
                .into_iter()
                .find(|&at| at + 1 < end && tokens[at] == tokens[end - 1])
                .map(|at| (at + 1, COPY - 1));
            let older = |&at: &usize| Some(self.earlier[at]).filter(|&at| at > 0);
            let candidates = std::iter::successors(older(&end), older).take(CANDIDATES);
            let matched = |next: usize| {
                let pairs = tokens[..next].iter().rev().zip(tokens[..end].iter().rev());
                (next, pairs.take(LONGEST).take_while(|(a, b)| a == b).count())
            };
            let went_on = went_on.map(|(next, length)| (next + 1, LONGEST.min(length + 1)));
            let all = went_on.into_iter().chain(resumed).chain(candidates.map(matched));
            self.found = all.min_by_key(|&(_, length)| LONGEST - length);
        }
    }

    /// For each further token, the chance that it is right if those before it are.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        self.found.into_iter().flat_map(move |(_, length)| (length..).map(move |length| self.chances[class(length)]))
    }

    /// A match that runs into the end repeats.
    pub fn guess(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        self.found.into_iter().flat_map(|(next, _)| tokens[next..].iter().cycle().take(count).copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_wrong_guesses_lower_its_chance() {
        let (mut lookup, mut tokens) = (Lookup::new(), vec![1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3]);
        lookup.read(&tokens, 12);
        assert_eq!((lookup.guess(&tokens, 3), lookup.chances().next()), (vec![4, 5, 9], Some(0.35)));
        tokens.extend([8, 6, 6, 6]);
        lookup.read(&tokens, 12);
        assert_eq!(lookup.guess(&tokens, 3), [6, 6, 6]);
        assert!(lookup.chances[class(3)] < 0.35);
    }

    #[test]
    fn a_copy_is_taken_up_again_after_a_change() {
        let (mut lookup, tokens) = (Lookup::new(), Vec::from_iter((0..30).chain(0..10).chain([77, 78, 13])));
        lookup.read(&tokens, 30);
        assert_eq!(lookup.guess(&tokens, 2), [14, 15]);
    }
}
