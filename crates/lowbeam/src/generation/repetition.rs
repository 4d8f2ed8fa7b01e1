//! Notices an answer that has fallen into a loop.

/// The longest cycle that is looked for, in tokens.
const MAX_PERIOD: usize = 512;
/// An answer loops once one cycle has filled at least so many tokens, and has come at least so many times.
const MIN_TOKENS: usize = 400;
const MIN_CYCLES: usize = 4;

/// Watches an answer's tokens for a cycle of any period up to [`MAX_PERIOD`].
#[derive(Default)]
pub(super) struct LoopDetector {
    tokens: Vec<u32>,
    /// At index `period - 1`: how many of the last tokens each equal the token that came a period before.
    run_lengths: Vec<usize>,
}

impl LoopDetector {
    /// Takes the next token, and says whether the answer loops.
    pub fn push(&mut self, token: u32) -> bool {
        self.run_lengths.resize(self.tokens.len().min(MAX_PERIOD), 0);
        let mut is_looping = false;
        for (period, run_length) in (1..).zip(&mut self.run_lengths) {
            let period_ago = self.tokens[self.tokens.len() - period];
            *run_length = if period_ago == token { *run_length + 1 } else { 0 };
            // The first cycle repeats nothing, so it is not part of the run.
            let cycling_tokens = *run_length + period;
            is_looping |= cycling_tokens >= MIN_TOKENS.max(MIN_CYCLES * period);
        }
        self.tokens.push(token);
        is_looping
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens_until_cut(token: impl Fn(u32) -> u32) -> Option<u32> {
        let mut detector = LoopDetector::default();
        (1..=5000).find(|&count| detector.push(token(count)))
    }

    #[test]
    fn a_cycle_is_cut_after_hundreds_of_tokens_and_a_list_that_counts_is_not() {
        assert_eq!(tokens_until_cut(|_| 7), Some(400));
        assert_eq!(tokens_until_cut(|count| if count <= 50 { 100 + count } else { count % 9 }), Some(450));
        assert_eq!(tokens_until_cut(|count| count % 300), Some(1200));
        assert_eq!(tokens_until_cut(|count| if count % 20 == 0 { 100 + count } else { count % 20 }), None);
    }
}
