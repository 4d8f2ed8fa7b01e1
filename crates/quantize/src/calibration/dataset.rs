//! The tokens that calibration runs on: windows of a text, or of what the model itself generates.

use crate::{Error, Hardware, Result, output::Output};
use lowbeam_codec::Codec;
use lowbeam_engine::{Engine, Layout, Limits, Request, Sampling};
use lowbeam_error::ensure;
use lowbeam_plan::Plan;
use lowbeam_text::Tokenizer;
use serde::{Deserialize, Serialize};

/// Fewer tokens would mislead more than they tell.
const MIN_TEXT_TOKENS: usize = 128;
/// The most windows that are kept for comparing the new model with its source.
const SPARE_WINDOWS: usize = 2;
/// The windows that are generated side by side.
const PARALLEL_SEQUENCES: usize = 32;
/// The tokens that each sequence generates between two reports of progress.
const TOKENS_PER_ROUND: usize = 32;

#[derive(Serialize, Deserialize)]
pub struct Dataset {
    /// This is a whole number of windows.
    pub tokens: Vec<u32>,
    /// A few windows of the same text that are not among those, if it has any left.
    pub spare_tokens: Vec<u32>,
    /// The tokens that run as one sequence.
    pub window: usize,
}

impl Dataset {
    /// Takes `max_tokens`, rounded up to whole windows, or as many as the text has. The windows are spread evenly over
    /// the text, and each starts with BOS if the tokenizer has one.
    pub fn from_text(text: &str, tokenizer: &Tokenizer, plan: &Plan, window: usize, max_tokens: usize) -> Result<Self> {
        let ids = tokenizer.encode_plain(text)?;
        let count = ids.len();
        ensure!(
            count >= MIN_TEXT_TOKENS,
            Error::Option(format!(
                "the calibration text has {count} tokens; give at least {MIN_TEXT_TOKENS}, better {max_tokens}"
            ))
        );
        let vocabulary = Layout::of(plan).vocabulary;
        ensure!(
            ids.iter().all(|&id| (id as usize) < vocabulary),
            "the tokenizer gives tokens that the model's {vocabulary} embeddings lack"
        );

        let window = window.min(count);
        let available_windows = count / window;
        let used_windows = max_tokens.div_ceil(window).min(available_windows);
        let all: Vec<usize> = (0..available_windows).collect();
        let used = spread_evenly(&all, used_windows);
        let unused: Vec<usize> = all.into_iter().filter(|index| used.binary_search(index).is_err()).collect();
        let tokens_of = |indices: &[usize]| -> Vec<u32> {
            let with_bos = |index: &usize| tokenizer.bos().into_iter().chain(ids[index * window..].iter().copied());
            indices.iter().flat_map(|index| with_bos(index).take(window)).collect()
        };
        Ok(Self { tokens: tokens_of(&used), spare_tokens: tokens_of(&spread_evenly(&unused, SPARE_WINDOWS)), window })
    }
}

/// So many of the items, or all if there are fewer.
fn spread_evenly(items: &[usize], count: usize) -> Vec<usize> {
    let count = count.min(items.len());
    (0..count).map(|index| items[index * items.len() / count]).collect()
}

/// The settings of a dataset that the model is to generate.
pub struct Generation {
    pub bos: Option<u32>,
    pub window: usize,
    /// This is rounded up to whole windows.
    pub max_tokens: usize,
}

impl Generation {
    /// Samples each window at temperature 1, after BOS and a seeded random token. The whole model must be in memory, so
    /// it runs in q8_2f.
    pub fn run(&self, plan: &Plan, hardware: Hardware, output: &mut Output) -> Result<Dataset> {
        let window = self.window;
        let mut plan = plan.clone();
        plan.map_weights(|matrix, _| {
            if matrix.codec().is_float() { matrix.encode(Codec::Q8TwoField) } else { Ok(matrix.clone()) }
        })?;
        let backend = hardware.for_whole_model(&plan);
        let limits = Limits::new(window, PARALLEL_SEQUENCES, backend.preferred_rows());
        let mut engine = Engine::new(backend, &plan, limits)?;

        let mut rng = fastrand::Rng::with_seed(0);
        // Vocabularies put their common tokens first.
        let common_tokens = Layout::of(&plan).vocabulary.div_ceil(4) as u32;
        let mut sequences: Vec<Vec<u32>> = Vec::new();
        for _ in 0..self.max_tokens.div_ceil(window) {
            let mut prompt = Vec::from_iter(self.bos);
            prompt.push(rng.u32(..common_tokens));
            sequences.push(prompt);
        }

        let total = sequences.iter().map(|prompt| (window - prompt.len()) as u64).sum();
        let mut done = 0;
        for batch in sequences.chunks_mut(PARALLEL_SEQUENCES) {
            // No token stops a request, so the sequences of a batch always have the same length.
            while batch[0].len() < window {
                let requests = batch.iter().map(|sequence| Request {
                    prompt: sequence.clone(),
                    max_tokens: TOKENS_PER_ROUND.min(window - sequence.len()),
                    sampling: Sampling { temperature: 1.0, seed: rng.u64(..), ..Sampling::default() },
                    ..Request::default()
                });
                let records = engine.record(requests).map_err(|error| Error::model(error.to_string()))?;
                for (sequence, record) in batch.iter_mut().zip(records) {
                    done += record.tokens.len() as u64;
                    sequence.extend(record.tokens);
                }
                output.report_progress("writing a text", done, total)?;
            }
        }
        Ok(Dataset { tokens: sequences.concat(), spare_tokens: Vec::new(), window })
    }
}
