//! The tokens that calibration runs on: windows of a text, or of what the model itself writes.

use crate::{Error, Result, output::Output};
use lowbeam_codec::Codec;
use lowbeam_engine::{Engine, Layout, Limits, Request, Sampling};
use lowbeam_error::ensure;
use lowbeam_plan::{Backend, Plan};
use lowbeam_text::Tokenizer;

pub const WINDOW: usize = 512;
/// Fewer tokens would mislead more than they tell.
const LEAST_TOKENS: usize = 128;
const SEQUENCES: usize = 32;
/// The tokens sampled between two reports of progress.
const ROUND: usize = 32;

#[derive(Clone)]
pub struct Sample {
    /// Whole windows.
    pub tokens: Vec<u32>,
    pub window: usize,
}

impl Sample {
    /// At most about so many tokens, in windows that are spread evenly over the text.
    pub fn of_text(text: &str, tokenizer: &Tokenizer, plan: &Plan, window: usize, most: usize) -> Result<Self> {
        let (ids, vocabulary) = (tokenizer.encode_plain(text)?, Layout::of(plan).vocabulary);
        let count = ids.len();
        let enough = count >= LEAST_TOKENS;
        ensure!(
            enough,
            crate::Error::Option(format!(
                "the calibration text has {count} tokens; give at least {LEAST_TOKENS}, better {most}"
            ))
        );
        let known = ids.iter().all(|&id| (id as usize) < vocabulary);
        ensure!(known, "the tokenizer gives tokens that the model's {vocabulary} embeddings lack");
        let window = window.min(count);
        let (there, mut tokens) = (count / window, Vec::new());
        let wanted = most.div_ceil(window).min(there);
        for start in (0..wanted).map(|i| i * there / wanted * window) {
            tokens.extend(tokenizer.bos().iter().chain(&ids[start..]).take(window));
        }
        Ok(Self { tokens, window })
    }

    /// Each window begins with BOS, if there is one, and a seeded random token. The model runs in q8_2f.
    pub fn of_model(
        plan: &Plan,
        backend: &dyn Backend,
        bos: Option<u32>,
        [window, most]: [usize; 2],
        output: &mut Output,
    ) -> Result<Self> {
        let mut plan = plan.clone();
        plan.map_weights(|matrix, _| {
            Ok(if matrix.codec().is_float() { matrix.encode(Codec::Q8TwoField)? } else { matrix.clone() })
        })?;
        let failed = |error: lowbeam_engine::Error| Error::model(error.to_string());
        let limits = Limits::new(window, SEQUENCES, backend.preferred_rows());
        let (mut engine, mut rng) = (Engine::new(backend, &plan, limits)?, fastrand::Rng::with_seed(0));
        // Vocabularies put their common tokens first.
        let common = Layout::of(&plan).vocabulary.div_ceil(4) as u32;
        let start = |_| bos.into_iter().chain([rng.u32(..common)]).collect();
        let mut texts: Vec<Vec<u32>> = (0..most.div_ceil(window)).map(start).collect();
        let (mut done, total) = (0, texts.iter().map(|text| (window - text.len()) as u64).sum());
        for texts in texts.chunks_mut(SEQUENCES) {
            while texts[0].len() < window {
                let request = |text: &Vec<u32>| Request {
                    prompt: text.clone(),
                    max_tokens: ROUND.min(window - text.len()),
                    sampling: Sampling { temperature: 1.0, seed: rng.u64(..), ..Sampling::default() },
                    ..Request::default()
                };
                let records = engine.record(texts.iter().map(request)).map_err(failed)?;
                done += records.iter().map(|record| record.tokens.len() as u64).sum::<u64>();
                texts.iter_mut().zip(records).for_each(|(text, record)| text.extend(record.tokens));
                output.tell("writing a text", done, total)?;
            }
        }
        Ok(Self { tokens: texts.concat(), window })
    }
}
