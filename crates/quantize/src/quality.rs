//! Compares the new model's predictions with the original's, on a text that calibration did not see.
//!
//! As in `lowbeam eval`, the second half of each window is scored. Both models run one block at a time.

use crate::{
    Error, Hardware, Result,
    calibration::{BlockRunner, Dataset, NO_OVERRIDES},
};
use lowbeam_engine::{Layout, Softmax};
use lowbeam_plan::Plan;
use lowbeam_text::Tokenizer;
use rayon::prelude::*;

/// Prose, dialogue and code, for a conversion that has no text to spare.
const SAMPLE_TEXT: &str = include_str!("sample.txt");
/// The rows of logits that are computed at a time.
const LOGIT_ROWS: usize = 32;

/// How near the new model is to its source.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    /// The mean KL(original ‖ new) in nats.
    pub kl: f64,
    /// The share of positions at which both have the same top token.
    pub top1_agreement: f64,
    /// The number of positions that were scored.
    pub tokens: usize,
    /// Whether they are from the calibration text, and not from the built-in sample.
    pub is_from_calibration_text: bool,
}

/// The tokens to compare on.
pub struct TestText {
    /// This is a whole number of windows.
    tokens: Vec<u32>,
    window: usize,
    is_from_calibration_text: bool,
}

impl TestText {
    /// Takes the windows that a dataset left over, if there are any.
    pub fn left_over(dataset: &Dataset) -> Option<Self> {
        let tokens = dataset.spare_tokens.clone();
        (!tokens.is_empty()).then_some(Self { tokens, window: dataset.window, is_from_calibration_text: true })
    }

    /// Takes one window of the sample. Gives `None` if the model cannot read it.
    pub fn sample(tokenizer: &Tokenizer, plan: &Plan, max_window: usize) -> Option<Self> {
        // A checkout on Windows may have given the file other line ends.
        let ids = tokenizer.encode_plain(&SAMPLE_TEXT.replace('\r', "")).ok()?;
        let tokens: Vec<u32> = tokenizer.bos().into_iter().chain(ids).take(max_window).collect();
        let vocabulary = Layout::of(plan).vocabulary;
        let is_readable = !tokens.is_empty() && tokens.iter().all(|&id| (id as usize) < vocabulary);
        is_readable.then_some(Self { window: tokens.len(), tokens, is_from_calibration_text: false })
    }

    /// `progress` gets the blocks that have run and all that are to run.
    pub fn compare(
        &self,
        original: &Plan,
        new: &Plan,
        hardware: Hardware,
        progress: &mut dyn FnMut(u64, u64) -> Result<()>,
    ) -> Result<Quality> {
        let total = 2 * original.residual_boundaries().len() as u64;
        let mut done = 0;
        let mut after_block = || {
            done += 1;
            progress(done, total)
        };
        let mut expected = Vec::new();
        self.predict(original, hardware, &mut after_block, &mut |rows| expected.extend(rows))?;

        let mut scores: Vec<(f64, bool)> = Vec::new();
        let mut score = |rows: Vec<Softmax>| {
            let pairs = expected[scores.len()..].par_iter().zip(rows);
            scores.par_extend(pairs.map(|(p, q)| (p.kl_divergence(&q), p.top_token == q.top_token)));
        };
        self.predict(new, hardware, &mut after_block, &mut score).map_err(Error::in_new_model)?;
        let tokens = scores.len();
        Ok(Quality {
            // Rounding can take the divergence of nearly equal models just below 0.
            kl: (scores.iter().map(|(kl, _)| kl).sum::<f64>() / tokens as f64).max(0.0),
            top1_agreement: scores.iter().filter(|(_, is_same)| *is_same).count() as f64 / tokens as f64,
            tokens,
            is_from_calibration_text: self.is_from_calibration_text,
        })
    }

    /// Runs a model, and passes on its predictions at the scored positions, some rows at a time.
    fn predict(
        &self,
        plan: &Plan,
        hardware: Hardware,
        after_block: &mut dyn FnMut() -> Result<()>,
        on_rows: &mut dyn FnMut(Vec<Softmax>),
    ) -> Result<()> {
        let runner = BlockRunner::new(plan, hardware, self.tokens.clone(), self.window);
        let mut hidden = runner.embed(&self.tokens, NO_OVERRIDES)?;
        for block in runner.layer_blocks() {
            hidden = runner.start(block, &hidden).advance()?;
            after_block()?;
        }
        let width = runner.width(runner.head_block().input);
        let second_halves = hidden.chunks(self.window * width).flat_map(|rows| &rows[self.window / 2 * width..]);
        let scored: Vec<f32> = second_halves.copied().collect();
        // The LM head treats each row by itself, so its windows may have any length.
        let head_runner = BlockRunner::new(plan, hardware, self.tokens.clone(), LOGIT_ROWS);
        head_runner.predict(&scored, NO_OVERRIDES, on_rows)?;
        after_block()
    }
}
