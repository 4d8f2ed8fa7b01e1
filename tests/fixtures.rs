//! Checks the fixture models against what transformers recorded for them. Several crates' tests include this file.

use lowbeam_format::Checkpoint;
use lowbeam_plan::{Backend, Capacity, PAGE_TOKENS, Plan, Step};
use serde_json::Value;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// A top token is compared only where its recorded logit leads the next by more than this.
const MARGIN: f64 = 0.5;

pub struct Fixture {
    /// The model's folder or file. A CMF fixture is compressed and may have shards, so its path has no extension.
    pub path: PathBuf,
    /// The prompt, logits and greedy answer that were recorded for the model.
    record: Value,
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Returns the fixtures whose paths contain one of the words. Quantised safetensors need many kernels of their own, so
/// they come only when a word is their whole path, as `quantized/models/awq` is.
pub fn among(words: &[&str]) -> Vec<Fixture> {
    let mut chosen = all();
    for word in words.iter().filter(|word| word.starts_with("quantized/")) {
        chosen.push(Fixture::read(root().join(word), &root().join(word).join("expected.json")));
    }
    chosen.retain(|fixture| words.iter().any(|word| fixture.path.to_string_lossy().contains(word)));
    assert!(chosen.len() >= words.len());
    chosen
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

fn all() -> Vec<Fixture> {
    let root = root();
    let mut fixtures = Vec::new();
    for folder in files_in(&root.join("hf")) {
        fixtures.push(Fixture::read(folder.clone(), &folder.join("expected.json")));
    }
    for (format, extension) in [("gguf", "gguf"), ("cmf", "")] {
        for file in files_in(&root.join(format)) {
            if file.extension() == Some("json".as_ref()) {
                fixtures.push(Fixture::read(file.with_extension(extension), &file));
            }
        }
    }
    // A record that names a base is that of a skill, which does not run alone.
    fixtures.retain(|fixture| fixture.record.get("base").is_none());
    assert!(fixtures.len() >= 50, "only {} fixtures", fixtures.len());
    fixtures
}

impl Fixture {
    fn read(path: PathBuf, record: &Path) -> Self {
        Self { path, record: serde_json::from_slice(&fs::read(record).unwrap()).unwrap() }
    }

    /// Returns the recorded list under `key`, which is empty if the record has none.
    fn numbers(&self, key: &str) -> Vec<f64> {
        self.record[key].as_array().into_iter().flatten().map(|number| number.as_f64().unwrap()).collect()
    }

    fn token_ids(&self, key: &str) -> Vec<u32> {
        self.numbers(key).into_iter().map(|id| id as u32).collect()
    }

    /// Decompresses a CMF file or all its shards into `folder`, and returns the first. Other formats give `None`.
    fn unpack(&self, folder: &Path) -> Option<PathBuf> {
        let stem = self.path.file_name()?.to_str()?;
        let mut unpacked = Vec::new();
        for packed in files_in(self.path.parent()?) {
            let file_name = packed.file_name()?.to_string_lossy();
            let Some(name) = file_name.strip_suffix(".gz") else { continue };
            let Some(ending) = name.strip_prefix(stem) else { continue };
            if ending == ".cmf" || ending.starts_with("-000") {
                let path = folder.join(name);
                let mut decoder = flate2::read::GzDecoder::new(File::open(&packed).unwrap());
                std::io::copy(&mut decoder, &mut File::create(&path).unwrap()).unwrap();
                unpacked.push(path);
            }
        }
        unpacked.into_iter().min()
    }

    /// Loads the model and passes its plan to `test`.
    pub fn open(&self, test: impl FnOnce(&Plan)) {
        let folder = tempfile::tempdir().unwrap();
        let path = self.unpack(folder.path()).unwrap_or(self.path.clone());
        let checkpoint = Checkpoint::open(&path).unwrap();
        test(&lowbeam_models::build(&checkpoint).unwrap().plan);
    }

    /// Prefills the prompt in one step, decodes the first two tokens of the recorded answer, and compares the logits
    /// with the record. `tolerance` bounds the relative error at the prompt's last token. Returns every token's logits.
    pub fn check(&self, plan: &Plan, backend: &dyn Backend, tolerance: f64) -> Vec<Vec<f32>> {
        let name = format!("{} on {}", self.path.display(), backend.describe());
        let prompt = self.token_ids("input_ids");
        let logits = prefill_and_decode(plan, backend, &prompt, &self.token_ids("greedy_ids"));

        let last_of_prompt = prompt.len() - 1;
        let error = relative_error(&logits[last_of_prompt], &self.numbers("last_logits"));
        assert!(error <= tolerance, "{name}: an error of {error}");
        self.check_top_tokens(&name, &logits, "top1", "top1_margin");
        self.check_top_tokens(&name, &logits[last_of_prompt..], "greedy_ids", "greedy_margin");
        logits
    }

    /// Asserts that each recorded token has the top logit of its row, wherever its recorded margin is clear.
    fn check_top_tokens(&self, name: &str, logits: &[Vec<f32>], ids_key: &str, margins_key: &str) {
        for ((row, id), margin) in logits.iter().zip(self.token_ids(ids_key)).zip(self.numbers(margins_key)) {
            assert!(margin <= MARGIN || row.iter().all(|&logit| logit <= row[id as usize]), "{name}: {ids_key}");
        }
    }
}

/// Returns a row of logits for each token of the prompt, and for the first two of the answer.
fn prefill_and_decode(plan: &Plan, backend: &dyn Backend, prompt: &[u32], answer: &[u32]) -> Vec<Vec<f32>> {
    let rows = prompt.len();
    let context = prompt.len() + answer.len();
    let pages = context.div_ceil(PAGE_TOKENS);
    let capacity = Capacity { rows, outputs: rows, context, pages, window_pages: pages, slots: 1 };
    let mut executor = backend.compile(plan, capacity).unwrap();
    let block_table = Vec::from_iter(0..pages as u32);

    let mut logits = Vec::new();
    let mut position = 0;
    let decode_steps = answer.chunks(1).take(2);
    for tokens in std::iter::once(prompt).chain(decode_steps) {
        let used_pages = (position + tokens.len()).div_ceil(PAGE_TOKENS);
        let mut step = Step::default();
        step.push(tokens, position, [&block_table[..used_pages]; 2], 0, tokens.len());
        let ticket = executor.submit(&step).unwrap();
        logits.extend(executor.wait(ticket).unwrap().chunks(plan.output_width()).map(<[f32]>::to_vec));
        position += tokens.len();
    }
    logits
}

/// Returns the root-mean-square error of `actual`, as a share of the standard deviation of `expected`.
fn relative_error(actual: &[f32], expected: &[f64]) -> f64 {
    let mean = expected.iter().sum::<f64>() / actual.len() as f64;
    let squared_deviation: f64 = expected.iter().map(|logit| (logit - mean).powi(2)).sum();
    let squared_error: f64 = actual.iter().zip(expected).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
    (squared_error / squared_deviation).sqrt()
}
