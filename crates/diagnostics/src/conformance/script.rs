//! Ways to cut the same three sequences into steps.

use lowbeam_plan::{Capacity, Executor, Index, PAGE_TOKENS, Plan, Result, Step, ensure};

/// Spans of so many tokens end in wrong guesses, whose states are then thrown away.
const GUESSING: std::ops::RangeInclusive<usize> = 2..=5;
const GUESSES: [u32; 2] = [11, 4];
/// For each sequence's recurrent states.
const SLOTS: u32 = 8;

pub struct Script {
    pub name: &'static str,
    /// The first is the longest.
    lengths: [usize; 3],
    /// The tokens that each sequence gets in a step. The list repeats until all are done.
    steps: &'static [[usize; 3]],
}

/// Whole, ragged and decoding.
pub type Scripts = [Script; 3];

const fn scripts(lengths: [usize; 3], ragged: &'static [[usize; 3]], decoding: &'static [[usize; 3]]) -> Scripts {
    [
        Script { name: "all at once", lengths, steps: &[[usize::MAX; 3]] },
        Script { name: "ragged", lengths, steps: ragged },
        Script { name: "decoding", lengths, steps: decoding },
    ]
}

pub const SHORT: Scripts = scripts(
    [203, 70, 9],
    &[[37, 1, 0], [1, 1, 1], [2, 0, 0], [0, 3, 2], [64, 17, 1], [5, 9, 0]],
    &[[190, 60, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]],
);

/// Long enough that attention splits its keys among blocks.
pub const LONG: Scripts = scripts(
    [1100, 300, 9],
    &[[400, 130, 0], [1, 1, 1], [2, 0, 0], [21, 3, 2], [100, 17, 1]],
    &[[1090, 290, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]],
);

impl Script {
    pub fn capacity(&self) -> Capacity {
        let (rows, pages) = (self.lengths.iter().sum(), 3 * self.sequence_pages() + 1);
        let context = self.sequence_pages() * PAGE_TOKENS;
        Capacity { rows, outputs: rows, context, pages, window_pages: pages, slots: 3 * SLOTS as usize }
    }

    fn sequence_pages(&self) -> usize {
        self.lengths[0].div_ceil(PAGE_TOKENS)
    }

    /// Every row's logits, sequence after sequence, and then those of any draft head. Between steps the recurrent states
    /// move to other slots.
    pub fn run(&self, plan: &Plan, executor: &mut dyn Executor, skills: [u32; 3]) -> Result<Vec<f32>> {
        let (width, vocabulary) = (plan.output_width(), plan.table_rows(Index::Token).unwrap_or(1) as u32);
        let mut random = fastrand::Rng::with_seed(1);
        let tokens = self.lengths.map(|length| (0..length).map(|_| random.u32(..vocabulary)).collect::<Vec<_>>());
        let mut random = fastrand::Rng::with_seed(self.steps[0][0] as u64);
        let tables = [self.capacity().pages; 2].map(|count| {
            let mut pages: Vec<u32> = (0..count as u32).collect();
            random.shuffle(&mut pages);
            pages
        });
        let tables = |i: usize, end: usize| {
            [0, 1].map(|kind| &tables[kind][i * self.sequence_pages()..][..end.div_ceil(PAGE_TOKENS)])
        };
        let after = |slot: u32, count: usize| slot / SLOTS * SLOTS + (slot + count as u32) % SLOTS;

        let (mut done, mut logits, mut slots) = ([0; 3], [const { Vec::new() }; 6], [0, SLOTS, 2 * SLOTS]);
        // Each span has its place in `logits`, and the number of its outputs that go there.
        let mut submit = |step: &Step, kept: &[(usize, usize)]| -> Result<()> {
            let ticket = executor.submit(step)?;
            let rows = executor.wait(ticket)?;
            ensure!(rows.len() == step.outputs.len() * width, "a step gave too few logits");
            for (span, &(place, count)) in step.spans.iter().zip(kept) {
                logits[place].extend_from_slice(&rows[span.rows.start * width..][..count * width]);
            }
            Ok(())
        };
        for sizes in self.steps.iter().cycle() {
            if done == self.lengths {
                break;
            }
            let counts = (0..3).map(|i| (i, sizes[i].min(self.lengths[i] - done[i])));
            let counts: Vec<_> = counts.filter(|&(_, count)| count > 0).collect();
            let (mut step, drafting) = (Step::default(), || Step { drafting: true, ..Step::default() });
            let (mut head, mut chain, mut ended) = (drafting(), drafting(), Vec::new());
            for &(i, count) in &counts {
                if done[i] > 0 && plan.is_recurrent() {
                    step.state_copies.push((slots[i], after(slots[i], 1)));
                    slots[i] = after(slots[i], 1);
                }
                let (own, end, first) = (&tokens[i][done[i]..][..count], done[i] + count, step.tokens.len());
                let all = [own, if GUESSING.contains(&count) { &GUESSES } else { &[] }].concat();
                step.push(&all, done[i], tables(i, done[i] + all.len()), slots[i], all.len()).skill = skills[i];
                if all.len() > count && plan.is_recurrent() {
                    step.save_states(&(1..all.len()).map(|row| after(slots[i], row)).collect::<Vec<_>>());
                    slots[i] = after(slots[i], count);
                }
                head.push(own, done[i], tables(i, end), slots[i], count).mtp_hidden_row = first;
                if end == self.lengths[i] {
                    chain.push(&GUESSES[..1], end, tables(i, end + 1), slots[i], 1).mtp_hidden_row =
                        head.tokens.len() - 1;
                    ended.push((3 + i, 1));
                }
                done[i] = end;
            }
            submit(&step, &counts)?;
            if plan.mtp_head().is_some() {
                submit(&head, &counts.iter().map(|&(i, count)| (3 + i, count)).collect::<Vec<_>>())?;
                submit(&chain, &ended)?;
            }
        }
        Ok(logits.concat())
    }
}
