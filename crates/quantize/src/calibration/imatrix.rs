//! An importance matrix without data: how large each matrix's inputs are, from one short run on random tokens.

use super::{
    block_run::{BlockRun, Routing},
    runner::{Block, BlockRunner, NO_OVERRIDES},
};
use crate::{Hardware, Result, output::Output};
use lowbeam_engine::Layout;
use lowbeam_plan::Plan;
use std::collections::HashMap;

const MAX_TOKENS: usize = 256;
/// The random ids span so many doublings, up to the size of the vocabulary.
const TOKEN_ID_OCTAVES: f32 = 7.0;
/// Each column counts for at least this share of the median, since so few tokens miss much.
const MIN_IMPORTANCE: f32 = 0.3;

/// The importance of each column of each matrix: the mean square of that input, relative to the median.
#[derive(Default)]
pub struct Imatrix<'a> {
    by_name: HashMap<&'a str, Vec<f32>>,
}

impl<'a> Imatrix<'a> {
    /// `max_window` is the most tokens that the model takes as one sequence.
    pub fn estimate(plan: &'a Plan, hardware: Hardware<'a>, max_window: usize, output: &mut Output) -> Result<Self> {
        let tokens = random_tokens(plan, max_window.min(MAX_TOKENS));
        let runner = BlockRunner::new(plan, hardware, tokens.clone(), tokens.len());
        let mut hidden = runner.embed(&tokens, NO_OVERRIDES)?;
        let mut imatrix = Self::default();
        let layer_blocks = runner.layer_blocks();
        let block_count = layer_blocks.len() as u64 + 1;
        for (done, block) in (1..).zip(layer_blocks) {
            let mut run = runner.start(block, &hidden);
            imatrix.add_block(&runner, block, &mut run)?;
            hidden = run.advance()?;
            output.report_progress("probing", done, block_count)?;
        }
        let head = runner.head_block();
        imatrix.add_block(&runner, head, &mut runner.start(head, &hidden))?;
        output.report_progress("probing", block_count, block_count)?;
        Ok(imatrix)
    }

    /// Gives `None` for a matrix that no token reached, such as a rare expert.
    pub fn get(&self, name: &str) -> Option<&[f32]> {
        self.by_name.get(name).map(Vec::as_slice)
    }

    fn add_block(&mut self, runner: &BlockRunner<'a>, block: Block, run: &mut BlockRun) -> Result<()> {
        let mut routing = Routing::default();
        for input in runner.linear_inputs(block) {
            let activations = run.capture(&input, &mut routing, NO_OVERRIDES)?;
            if let Some(importance) = column_importance(&activations, runner.width(input.value)) {
                for reader in &input.readers {
                    self.by_name.insert(reader.name, importance.clone());
                }
            }
        }
        Ok(())
    }
}

/// Vocabularies put their common tokens first, so each doubling of the id gets as many draws.
fn random_tokens(plan: &Plan, count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(0);
    let vocabulary = Layout::of(plan).vocabulary as f32;
    (0..count).map(|_| (vocabulary * (-TOKEN_ID_OCTAVES * rng.f32()).exp2()).min(vocabulary - 1.0) as u32).collect()
}

/// Gives `None` if most columns are always zero, or if there are no rows.
fn column_importance(activations: &[f32], width: usize) -> Option<Vec<f32>> {
    let mut squares = vec![0.0; width];
    for row in activations.chunks(width) {
        for (sum, x) in squares.iter_mut().zip(row) {
            *sum += x * x;
        }
    }
    let median = *squares.clone().select_nth_unstable_by(width / 2, f32::total_cmp).1;
    median.is_normal().then(|| squares.iter().map(|square| square / median + MIN_IMPORTANCE).collect())
}
