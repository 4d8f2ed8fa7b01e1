//! Ways to cut the same three sequences into steps.

use lowbeam_plan::{Capacity, Executor, Index, PAGE_TOKENS, Plan, Result, Step};

const LENGTHS: [usize; 3] = [203, 70, 9];
const SEQUENCE_PAGES: usize = 4;

pub struct Script {
    pub name: &'static str,
    /// The tokens that each sequence gets in a step. The list repeats until all are done.
    steps: &'static [[usize; 3]],
}

impl Script {
    pub const WHOLE: Script = Script { name: "all at once", steps: &[LENGTHS] };
    pub const ALL: [Script; 3] = [
        Self::WHOLE,
        Script { name: "ragged", steps: &[[37, 1, 0], [1, 1, 1], [2, 0, 0], [0, 3, 2], [64, 17, 1], [5, 9, 0]] },
        Script { name: "decoding", steps: &[[190, 60, 0], [1, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 1]] },
    ];
    pub const CAPACITY: Capacity =
        Capacity { rows: 282, outputs: 282, context: 256, pages: 13, window_pages: 13, slots: 6 };

    /// Every row's logits, sequence after sequence. Between steps the recurrent states move to other slots.
    pub fn run(&self, plan: &Plan, executor: &mut dyn Executor) -> Result<Vec<f32>> {
        let (width, vocabulary) = (plan.output_width(), plan.table_rows(Index::Token).unwrap_or(1) as u32);
        let mut random = fastrand::Rng::with_seed(1);
        let tokens = LENGTHS.map(|length| (0..length).map(|_| random.u32(..vocabulary)).collect::<Vec<_>>());
        let mut random = fastrand::Rng::with_seed(self.steps[0][0] as u64);
        let tables = [Self::CAPACITY.pages, Self::CAPACITY.window_pages].map(|count| {
            let mut pages: Vec<u32> = (0..count as u32).collect();
            random.shuffle(&mut pages);
            pages
        });

        let (mut done, mut logits, mut slots) = ([0; 3], [const { Vec::new() }; 3], [0, 2, 4]);
        let mut step = Step::default();
        for sizes in self.steps.iter().cycle() {
            if done == LENGTHS {
                break;
            }
            step.clear();
            let counts: [usize; 3] = std::array::from_fn(|i| sizes[i].min(LENGTHS[i] - done[i]));
            for i in (0..3).filter(|&i| counts[i] > 0) {
                if done[i] > 0 && plan.is_recurrent() {
                    step.state_copies.push((slots[i], slots[i] ^ 1));
                    slots[i] ^= 1;
                }
                let used = (done[i] + counts[i]).div_ceil(PAGE_TOKENS);
                let tables = [0, 1].map(|kind| &tables[kind][i * SEQUENCE_PAGES..][..used]);
                step.push(&tokens[i][done[i]..][..counts[i]], done[i], tables, slots[i], counts[i]);
            }
            let ticket = executor.submit(&step)?;
            let mut rows = executor.wait(ticket)?.iter().copied();
            for i in 0..3 {
                logits[i].extend(rows.by_ref().take(counts[i] * width));
                done[i] += counts[i];
            }
        }
        lowbeam_plan::ensure!((0..3).all(|i| logits[i].len() == LENGTHS[i] * width), "a step gave too few logits");
        Ok(logits.concat())
    }
}
