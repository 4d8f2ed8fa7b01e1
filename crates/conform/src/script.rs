//! Ways to cut the same three sequences into steps.

use lowbeam_plan::{Capacity, Executor, Index, PAGE_TOKENS, Plan, Result, Step};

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
        Capacity { rows, outputs: rows, context, pages, window_pages: pages, slots: 6 }
    }

    fn sequence_pages(&self) -> usize {
        self.lengths[0].div_ceil(PAGE_TOKENS)
    }

    /// Every row's logits, sequence after sequence. Between steps the recurrent states move to other slots.
    pub fn run(&self, plan: &Plan, executor: &mut dyn Executor) -> Result<Vec<f32>> {
        let (width, vocabulary) = (plan.output_width(), plan.table_rows(Index::Token).unwrap_or(1) as u32);
        let mut random = fastrand::Rng::with_seed(1);
        let tokens = self.lengths.map(|length| (0..length).map(|_| random.u32(..vocabulary)).collect::<Vec<_>>());
        let mut random = fastrand::Rng::with_seed(self.steps[0][0] as u64);
        let tables = [self.capacity().pages; 2].map(|count| {
            let mut pages: Vec<u32> = (0..count as u32).collect();
            random.shuffle(&mut pages);
            pages
        });

        let (mut done, mut logits, mut slots) = ([0; 3], [const { Vec::new() }; 3], [0, 2, 4]);
        let mut step = Step::default();
        for sizes in self.steps.iter().cycle() {
            if done == self.lengths {
                break;
            }
            step.clear();
            let counts: [usize; 3] = std::array::from_fn(|i| sizes[i].min(self.lengths[i] - done[i]));
            for i in (0..3).filter(|&i| counts[i] > 0) {
                if done[i] > 0 && plan.is_recurrent() {
                    step.state_copies.push((slots[i], slots[i] ^ 1));
                    slots[i] ^= 1;
                }
                let used = (done[i] + counts[i]).div_ceil(PAGE_TOKENS);
                let tables = [0, 1].map(|kind| &tables[kind][i * self.sequence_pages()..][..used]);
                step.push(&tokens[i][done[i]..][..counts[i]], done[i], tables, slots[i], counts[i]);
            }
            let ticket = executor.submit(&step)?;
            let mut rows = executor.wait(ticket)?.iter().copied();
            for i in 0..3 {
                logits[i].extend(rows.by_ref().take(counts[i] * width));
                done[i] += counts[i];
            }
        }
        lowbeam_plan::ensure!((0..3).all(|i| logits[i].len() == self.lengths[i] * width), "a step gave too few logits");
        Ok(logits.concat())
    }
}
