//! Tiny models in each file format, against what transformers computed from them.

use super::Check;
use crate::conformance::WrongResult;
use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use lowbeam_engine::{Engine, Limits, Request};
use lowbeam_format::Checkpoint;
use lowbeam_plan::Backend;
use std::{fs, io};

/// The RMS error allowed in the last logits, as a share of their standard deviation.
const FLOAT_TOLERANCE: f32 = 0.05;
const QUANTISED_TOLERANCE: f32 = 0.15;

/// Tokens are compared only where the best logit leads the next by more than this.
const MIN_MARGIN: f32 = 0.5;

/// A model that is built into the binary.
struct Fixture {
    /// Its path below the crate's `fixtures` folder, with no ending.
    name: &'static str,
    files: &'static [EmbeddedFile],
    /// The JSON of its [`Record`].
    record: &'static [u8],
    tolerance: f32,
}

struct EmbeddedFile {
    /// If this ends in `.gz`, the content is compressed.
    name: &'static str,
    content: &'static [u8],
}

macro_rules! embed {
    ($name:literal, $ending:literal) => {
        include_bytes!(concat!("../../fixtures/", $name, $ending))
    };
}

/// A folder in the layout of Hugging Face, with float weights.
macro_rules! safetensors_fixture {
    ($name:literal) => {
        Fixture {
            name: $name,
            files: &[
                EmbeddedFile { name: "config.json", content: embed!($name, "/config.json") },
                EmbeddedFile { name: "model.safetensors", content: embed!($name, "/model.safetensors") },
            ],
            record: embed!($name, "/expected.json"),
            tolerance: FLOAT_TOLERANCE,
        }
    };
}

/// A single file with quantised weights.
macro_rules! quantised_fixture {
    ($name:literal, $ending:literal) => {
        Fixture {
            name: $name,
            files: &[EmbeddedFile { name: concat!("model", $ending), content: embed!($name, $ending) }],
            record: embed!($name, ".json"),
            tolerance: QUANTISED_TOLERANCE,
        }
    };
}

static FIXTURES: [Fixture; 6] = [
    safetensors_fixture!("hf/gemma3"),
    safetensors_fixture!("hf/qwen3_5"),
    safetensors_fixture!("hf/qwen3_moe"),
    quantised_fixture!("gguf/llama-Q4_0", ".gguf"),
    quantised_fixture!("cmf/qwen3-q4tp", ".cmf.gz"),
    quantised_fixture!("cmf/qwen3-blr", ".cmf.gz"),
];

pub fn checks() -> Vec<Check> {
    let check = |fixture: &'static Fixture| {
        Check::measuring(format!("fixture {}", fixture.name), move |backend| fixture.check(backend))
    };
    FIXTURES.iter().map(check).collect()
}

impl Fixture {
    /// Returns the relative error of the prompt's last logits.
    fn check(&self, backend: &dyn Backend) -> Result<f32> {
        let folder = self.unpack().context("cannot write to the temporary folder; set TMPDIR")?;
        let plan = lowbeam_models::build(&Checkpoint::open(folder.path())?)?.plan;
        let record: Record = serde_json::from_slice(self.record)?;
        let max_tokens = record.greedy_ids.len();
        let limits = Limits::new(record.input_ids.len() + max_tokens, 2, backend.preferred_rows());
        let mut engine = Engine::new(backend, &plan, limits)?;

        // The logits and the answer are two requests, so that the answer is sampled as a user's would be.
        let request = Request { prompt: record.input_ids.clone(), transient: true, ..Request::default() };
        let prompt_logits = engine.record([Request { logits_from: Some(0), ..request.clone() }])?.remove(0).logits;
        let answer = engine.record([Request { max_tokens, ..request }])?.remove(0).tokens;

        let tolerance = self.tolerance;
        let error = record.error_of_last_logits(prompt_logits.last().context("the prompt gave no logits")?);
        ensure!(
            error <= tolerance,
            WrongResult(format!("an error of {error:.1e} in the last logits exceeds {tolerance:.1e}"))
        );
        record.check_best_tokens(&prompt_logits)?;
        record.check_answer(&answer)?;
        Ok(error)
    }

    /// Writes the model's files to a temporary folder.
    fn unpack(&self) -> io::Result<tempfile::TempDir> {
        let folder = tempfile::tempdir()?;
        for file in self.files {
            if let Some(name) = file.name.strip_suffix(".gz") {
                io::copy(&mut GzDecoder::new(file.content), &mut fs::File::create(folder.path().join(name))?)?;
            } else {
                fs::write(folder.path().join(file.name), file.content)?;
            }
        }
        Ok(folder)
    }
}

/// What transformers computed from a fixture. A margin is the lead of the best logit over the next.
#[derive(serde::Deserialize)]
struct Record {
    /// The prompt.
    input_ids: Vec<u32>,
    /// The best token after each position of the prompt.
    top1: Vec<usize>,
    top1_margin: Vec<f32>,
    last_logits: Vec<f32>,
    /// The greedy answer to the prompt.
    greedy_ids: Vec<u32>,
    greedy_margin: Vec<f32>,
}

impl Record {
    /// The RMS error, as a share of the standard deviation of the recorded logits.
    fn error_of_last_logits(&self, found: &[f32]) -> f32 {
        let expected = &self.last_logits;
        let mean = expected.iter().sum::<f32>() / expected.len() as f32;
        let squared_error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        let squared_deviation: f32 = expected.iter().map(|logit| (logit - mean).powi(2)).sum();
        (squared_error / squared_deviation).sqrt()
    }

    fn check_best_tokens(&self, prompt_logits: &[Vec<f32>]) -> Result<()> {
        for (position, (logits, &wanted)) in prompt_logits.iter().zip(&self.top1).enumerate() {
            let found = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
            let is_near_tie = self.top1_margin[position] <= MIN_MARGIN;
            ensure!(
                found == wanted || is_near_tie,
                WrongResult(format!("the best token at position {position} is {found}, not {wanted}"))
            );
        }
        Ok(())
    }

    /// Compares a greedy answer as far as the first near tie, after which it may rightly go another way.
    fn check_answer(&self, answer: &[u32]) -> Result<()> {
        let clear_count = self.greedy_margin.iter().take_while(|&&margin| margin > MIN_MARGIN).count();
        let wanted = &self.greedy_ids[..clear_count];
        ensure!(
            answer.starts_with(wanted),
            WrongResult(format!("the greedy tokens are {answer:?}, but must begin with {wanted:?}"))
        );
        Ok(())
    }
}
