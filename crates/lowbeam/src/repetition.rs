//! Notices an answer that has fallen into a loop.

/// The longest cycle that is looked for, in tokens.
const MAX_PERIOD: usize = 512;
/// An answer loops once so many tokens have repeated one cycle, and at least so many times.
const LEAST_TOKENS: usize = 400;
const LEAST_CYCLES: usize = 4;

#[derive(Default)]
pub(crate) struct LoopDetector {
    tokens: Vec<u32>,
    /// By period, from 1: how many of the last tokens are each the same as the one a period before.
    runs: Vec<usize>,
}

impl LoopDetector {
    /// Takes the next token, and says whether the answer loops.
    pub fn push(&mut self, token: u32) -> bool {
        self.runs.resize(self.tokens.len().min(MAX_PERIOD), 0);
        let mut is_looping = false;
        for ((period, run), earlier) in (1..).zip(&mut self.runs).zip(self.tokens.iter().rev()) {
            *run = if *earlier == token { *run + 1 } else { 0 };
            is_looping |= *run + period >= LEAST_TOKENS.max(LEAST_CYCLES * period);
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
        assert_eq!(tokens_until_cut(|at| if at <= 50 { 100 + at } else { at % 9 }), Some(450));
        assert_eq!(tokens_until_cut(|at| at % 300), Some(1200));
        assert_eq!(tokens_until_cut(|at| if at % 20 == 0 { 100 + at } else { at % 20 }), None);
    }
}
