//! Tiny models in each format, against what transformers computed from them.

use super::Check;
use anyhow::{Context, Result, ensure};
use lowbeam_engine::{Engine, Limits, Request};
use lowbeam_format::Checkpoint;
use lowbeam_plan::Backend;
use std::{fs::File, io};

/// The RMS error allowed in the last logits, as a share of their deviation, for float and for quantised weights.
const FLOAT: f32 = 0.05;
const QUANTISED: f32 = 0.15;
/// Tokens are compared only where their recorded lead is more than this.
const MARGIN: f32 = 0.5;

struct Fixture {
    name: &'static str,
    /// Each file's name and content.
    files: &'static [(&'static str, &'static [u8])],
    record: &'static [u8],
    tolerance: f32,
}

macro_rules! embed {
    ($name:literal, $ending:literal) => {
        include_bytes!(concat!("../../fixtures/", $name, $ending))
    };
}

macro_rules! fixture {
    ($name:literal, $tolerance:ident, $record:literal, $($file:literal = $ending:literal),+) => {
        Fixture { name: $name, files: &[$(($file, embed!($name, $ending))),+], record: embed!($name, $record), tolerance: $tolerance }
    };
    ($name:literal) => {
        fixture!($name, FLOAT, "/expected.json", "config.json" = "/config.json", "model.safetensors" = "/model.safetensors")
    };
}

static FIXTURES: [Fixture; 6] = [
    fixture!("hf/gemma3"),
    fixture!("hf/qwen3_5"),
    fixture!("hf/qwen3_moe"),
    fixture!("gguf/llama-Q4_0", QUANTISED, ".json", "model.gguf" = ".gguf"),
    fixture!("cmf/qwen3-q4tp", QUANTISED, ".json", "model.cmf.gz" = ".cmf.gz"),
    fixture!("cmf/qwen3-blr", QUANTISED, ".json", "model.cmf.gz" = ".cmf.gz"),
];

#[derive(serde::Deserialize)]
struct Record {
    input_ids: Vec<u32>,
    top1: Vec<usize>,
    top1_margin: Vec<f32>,
    last_logits: Vec<f32>,
    greedy_ids: Vec<u32>,
    greedy_margin: Vec<f32>,
}

pub fn checks() -> impl Iterator<Item = Check> {
    FIXTURES.iter().map(|fixture| Check::new(format!("fixture {}", fixture.name), |backend| fixture.check(backend)))
}

impl Fixture {
    fn check(&self, backend: &dyn Backend) -> Result<Option<f32>> {
        let folder = self.unpack().context("cannot write to the temporary folder; set TMPDIR")?;
        let plan = lowbeam_models::build(&Checkpoint::open(folder.path())?)?.plan;
        let record: Record = serde_json::from_slice(self.record)?;
        let (prompt, max_tokens) = (&record.input_ids, record.greedy_ids.len());
        let limits = Limits::new(prompt.len() + max_tokens, 2, backend.preferred_rows());
        let mut engine = Engine::new(backend, &plan, limits)?;
        // Apart, so that the tokens are picked as they are in an answer.
        let request = Request { prompt: prompt.clone(), transient: true, ..Request::default() };
        let rows = engine.record([Request { logits_from: Some(0), ..request.clone() }])?.remove(0).logits;
        let greedy = engine.record([Request { max_tokens, ..request }])?.remove(0).tokens;
        let best = |row: &[f32]| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0);
        let top: Vec<_> = rows.iter().map(|row| best(row)).collect();

        let (expected, tolerance) = (&record.last_logits, self.tolerance);
        let mean = expected.iter().sum::<f32>() / expected.len() as f32;
        let squares: f32 = rows.last().into_iter().flatten().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (squares / expected.iter().map(|x| (x - mean).powi(2)).sum::<f32>()).sqrt();
        ensure!(error <= tolerance, "an error of {error:.1e} in the last logits exceeds {tolerance:.1e}");
        for (at, (found, wanted)) in top.iter().zip(&record.top1).enumerate() {
            let same = found == wanted || record.top1_margin[at] <= MARGIN;
            ensure!(same, "the best token at position {at} is {found}, not {wanted}");
        }
        let clear = record.greedy_margin.iter().take_while(|&&lead| lead > MARGIN).count();
        let wanted = &record.greedy_ids[..clear];
        ensure!(greedy.starts_with(wanted), "the greedy tokens are {greedy:?}, but must begin with {wanted:?}");
        Ok(Some(error))
    }

    fn unpack(&self) -> io::Result<tempfile::TempDir> {
        let folder = tempfile::tempdir()?;
        for &(name, mut content) in self.files {
            let create = |name| File::create(folder.path().join(name));
            match name.strip_suffix(".gz") {
                Some(name) => io::copy(&mut flate2::read::GzDecoder::new(content), &mut create(name)?)?,
                None => io::copy(&mut content, &mut create(name)?)?,
            };
        }
        Ok(folder)
    }
}
