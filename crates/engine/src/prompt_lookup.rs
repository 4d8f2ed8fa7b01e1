//! Prompt lookup (n-gram) drafting: proposes that a text goes on as it did after the longest earlier match of its end.
//!
//! Every new token shows whether the match before it went on, whether or not a step verified a draft. So the acceptance
//! rate for each length of match is learnt at no cost.
//!
//! A text that is being rewritten goes on after each change. So where a long match, a *copy*, breaks off, one token
//! that is found just ahead of the break is enough to resume it.

use std::{cmp::Reverse, collections::HashMap, num::NonZeroUsize};

/// Matches are put in classes by their length, and each class has an acceptance rate. These are the shortest lengths.
const CLASS_LENGTHS: [usize; 6] = [2, 3, 4, 6, 9, 16];
/// The acceptance rate with which each class starts.
const INITIAL_ACCEPTANCE: [f32; 6] = [0.2, 0.35, 0.5, 0.65, 0.8, 0.9];
const LEARNING_RATE: f32 = 0.1;
/// A match is not followed back further than this.
const MAX_MATCH_LENGTH: usize = 16;
/// How many of the latest occurrences of the last two tokens are compared further.
const MAX_CANDIDATES: usize = 32;
/// A match of at least this length is a copy.
const MIN_COPY_LENGTH: usize = 6;
/// A copy is resumed within this many tokens of its break, both in its source and in the answer.
const RESUME_DISTANCE: usize = 12;

/// An index of one sequence's pairs of tokens, and the best match of its end.
pub(crate) struct PromptLookup {
    /// For each pair of tokens, the position after its latest occurrence.
    latest_occurrence: HashMap<[u32; 2], usize>,
    /// For the position after each pair, the position after the previous occurrence of the same pair.
    previous_occurrence: Vec<Option<NonZeroUsize>>,
    best_match: Option<Match>,
    last_break: Option<CopyBreak>,
    /// For each class, the chance that a match goes on for one more token.
    acceptance: [f32; CLASS_LENGTHS.len()],
}

/// An earlier occurrence of the text's end.
#[derive(Clone, Copy)]
struct Match {
    /// The position after it, which has the token that it predicts.
    next: usize,
    length: usize,
}

/// Where a copy broke off.
#[derive(Clone, Copy)]
struct CopyBreak {
    /// The position of the token that it predicted wrongly.
    source: usize,
    /// The length of the text, with the token that came instead.
    text_len: usize,
}

fn class_of(match_length: usize) -> usize {
    CLASS_LENGTHS.partition_point(|&shortest| shortest <= match_length) - 1
}

impl PromptLookup {
    pub fn new() -> Self {
        Self {
            latest_occurrence: HashMap::new(),
            // No pair ends before position 2.
            previous_occurrence: vec![None; 2],
            best_match: None,
            last_break: None,
            acceptance: INITIAL_ACCEPTANCE,
        }
    }

    /// Takes in the tokens that are new since the last call. Those of the prompt are only indexed, since they teach
    /// nothing about the answer.
    pub fn update(&mut self, tokens: &[u32], prompt_len: usize) {
        for end in self.previous_occurrence.len()..=tokens.len() {
            let previous = self.latest_occurrence.insert([tokens[end - 2], tokens[end - 1]], end);
            self.previous_occurrence.push(previous.and_then(NonZeroUsize::new));
            if end < prompt_len {
                continue;
            }
            let text = &tokens[..end];
            let extended = self.extend_match(text);
            let resumed = self.resume_copy(text);
            let candidates = extended.into_iter().chain(resumed).chain(self.pair_matches(text));
            // Among the longest, this takes the first.
            self.best_match = candidates.min_by_key(|candidate| Reverse(candidate.length));
        }
    }

    /// Learns from whether the best match predicted the last token of `text`, and if so returns it one token longer.
    fn extend_match(&mut self, text: &[u32]) -> Option<Match> {
        let Match { next, length } = self.best_match?;
        let was_right = text[next] == text[text.len() - 1];
        let acceptance = &mut self.acceptance[class_of(length)];
        let observed = if was_right { 1.0 } else { 0.0 };
        *acceptance += LEARNING_RATE * (observed - *acceptance);
        if was_right {
            return Some(Match { next: next + 1, length: MAX_MATCH_LENGTH.min(length + 1) });
        }
        if length >= MIN_COPY_LENGTH {
            self.last_break = Some(CopyBreak { source: next, text_len: text.len() });
        }
        None
    }

    /// Looks for the last token of `text` just ahead of a recent break. One more right token makes that a copy again.
    fn resume_copy(&self, text: &[u32]) -> Option<Match> {
        let CopyBreak { source, text_len } = self.last_break?;
        if text.len() >= text_len + RESUME_DISTANCE {
            return None;
        }
        let last = text.len() - 1;
        let position =
            (source..last.min(source + RESUME_DISTANCE + 1)).find(|&position| text[position] == text[last])?;
        Some(Match { next: position + 1, length: MIN_COPY_LENGTH - 1 })
    }

    /// The matches at the earlier occurrences of the last two tokens of `text`, the latest first.
    fn pair_matches(&self, text: &[u32]) -> impl Iterator<Item = Match> {
        let previous = |&end: &usize| self.previous_occurrence[end].map(NonZeroUsize::get);
        let occurrences = std::iter::successors(previous(&text.len()), previous);
        occurrences.take(MAX_CANDIDATES).map(|next| {
            let backwards = text[..next].iter().rev().zip(text.iter().rev());
            let length = backwards.take(MAX_MATCH_LENGTH).take_while(|(a, b)| a == b).count();
            Match { next, length }
        })
    }

    /// For each draft token in turn, the chance that it is accepted if those before it are. There is no end to them if
    /// there is a match, and there are none otherwise.
    pub fn acceptance_rates(&self) -> impl Iterator<Item = f32> {
        let lengths = self.best_match.into_iter().flat_map(|best| best.length..);
        lengths.map(|length| self.acceptance[class_of(length)])
    }

    /// The `count` tokens that follow the best match, if there is one. Where they run into the text's end, they repeat.
    pub fn propose(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        match self.best_match {
            Some(best) => tokens[best.next..].iter().copied().cycle().take(count).collect(),
            None => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_wrong_drafts_lower_its_acceptance_rate() {
        let mut lookup = PromptLookup::new();
        let mut tokens = vec![1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3];
        let prompt_len = tokens.len();
        lookup.update(&tokens, prompt_len);
        assert_eq!(lookup.propose(&tokens, 3), [4, 5, 9]);
        assert_eq!(lookup.acceptance_rates().next(), Some(0.35));

        tokens.extend([8, 6, 6, 6]);
        lookup.update(&tokens, prompt_len);
        assert_eq!(lookup.propose(&tokens, 3), [6, 6, 6]);
        assert!(lookup.acceptance[class_of(3)] < 0.35);
    }

    #[test]
    fn a_copy_is_resumed_after_a_change() {
        let mut lookup = PromptLookup::new();
        let tokens: Vec<u32> = (0..30).chain(0..10).chain([77, 78, 13]).collect();
        lookup.update(&tokens, 30);
        assert_eq!(lookup.propose(&tokens, 2), [14, 15]);
    }
}
