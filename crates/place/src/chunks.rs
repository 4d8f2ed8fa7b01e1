//! Cuts a step into the chunks that pass between two engines.

use lowbeam_plan::{Span, Step};
use std::ops::Range;

/// The rows of the smallest and of the largest bucket. The others are the powers of two between them.
pub const LEAST_ROWS: usize = 64;
pub const MOST_ROWS: usize = 512;

/// The rows of each chunk, and whether the second engine gets it. That takes runs of prompt tokens of the base model,
/// if they come to `least` rows in all. Other chunks have about `home_rows`.
pub fn cut(step: &Step, least: usize, home_rows: usize) -> Vec<(Range<usize>, bool)> {
    let is_prompt = |span: &Span| span.skill == 0 && span.saved_states.is_empty() && span.rows.len() > 1;
    let runs = step.spans.chunk_by(|a, b| is_prompt(a) == is_prompt(b)).map(|run| {
        let rows = run[0].rows.start..run[run.len() - 1].rows.end;
        (is_prompt(&run[0]) && rows.len() >= LEAST_ROWS, rows)
    });
    let worthwhile = runs.clone().filter(|run| run.0).map(|run| run.1.len()).sum::<usize>() >= least;
    let mut joined: Vec<(bool, Range<usize>)> = Vec::new();
    for (lent, rows) in runs.map(|(lent, rows)| (lent && worthwhile, rows)) {
        match joined.last_mut() {
            Some((false, last)) if !lent => last.end = rows.end,
            _ => joined.push((lent, rows)),
        }
    }
    let mut chunks = Vec::new();
    for (lent, mut rows) in joined {
        // At least two, so that both engines have one to work on.
        let size = if lent { bucket(rows.len().div_ceil(2).min(MOST_ROWS)) } else { home_rows };
        while !rows.is_empty() {
            let end = rows.end.min(rows.start + size);
            // A span that saves its states is not cut.
            let end = Some(step.span_of(end - 1))
                .filter(|span| !span.saved_states.is_empty())
                .map_or(end, |span| span.rows.end);
            chunks.push((std::mem::replace(&mut rows.start, end)..end, lent));
        }
    }
    chunks
}

pub fn bucket(rows: usize) -> usize {
    rows.next_power_of_two().max(LEAST_ROWS)
}

/// A step of so many rows, for stages that read no token and keep no state.
pub fn blank(rows: usize) -> Step {
    let mut step = Step::default();
    step.push(&vec![0; rows], 0, [&[]; 2], 0, 0);
    step
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each span is its rows and its skill.
    fn step(spans: &[(usize, u32)]) -> Step {
        let mut step = Step::default();
        spans.iter().for_each(|&(rows, skill)| step.push(&vec![0; rows], 0, [&[]; 2], 0, 0).skill = skill);
        step
    }

    #[test]
    fn prompts_go_in_buckets_and_the_rest_stays_at_home() {
        assert_eq!(cut(&step(&[(1100, 0)]), 64, 256), [(0..512, true), (512..1024, true), (1024..1100, true)]);
        let mixed = step(&[(1, 0), (9, 0), (70, 3), (100, 0), (50, 0)]);
        assert_eq!(cut(&mixed, 64, 256), [(0..80, false), (80..208, true), (208..230, true)]);
        assert_eq!(cut(&mixed, 151, 200), [(0..200, false), (200..230, false)]);
    }

    #[test]
    fn a_span_that_saves_states_stays_whole() {
        let mut step = step(&[(6, 1), (4, 0)]);
        step.save_states(&[1, 2, 3]);
        step.push(&[0], 0, [&[]; 2], 0, 0);
        assert_eq!(cut(&step, 64, 8), [(0..10, false), (10..11, false)]);
    }
}
