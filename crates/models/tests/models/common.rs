//! Opens, edits and runs the fixtures.

use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;
use lowbeam_models::{Model, build};
use lowbeam_plan::{Backend, Capacity, PAGE_TOKENS, Step, reference::Reference};
use serde_json::Value;
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};
use tempfile::TempDir;

pub const TOLERANCE: f32 = 1e-3;

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

/// The entries of a folder of fixtures whose names end so, as `folder/name`.
pub fn list(folder: &str, ending: &str) -> Vec<String> {
    let names = fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| format!("{folder}/{}", name.display())).collect();
    names.retain(|name| name.ends_with(ending));
    names.sort();
    assert!(!names.is_empty(), "{folder} has no {ending}");
    names
}

pub fn json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(root().join(name)).unwrap()).unwrap()
}

/// Merges objects key by key; any other value replaces the old one.
fn merge(into: &mut Value, patch: Value) {
    match patch {
        Value::Object(patch) if into.is_object() => patch.into_iter().for_each(|(k, v)| merge(&mut into[k], v)),
        _ => *into = patch,
    }
}

/// A checkpoint and its recorded results.
pub struct Fixture {
    pub name: String,
    pub checkpoint: Checkpoint,
    pub expected: Value,
    _unpacked: TempDir,
}

impl Fixture {
    /// Takes `hf/NAME`, `quantized/models/NAME`, `gguf/NAME` or `cmf/NAME`, with no extension.
    pub fn open(name: &str) -> Self {
        let unpacked = TempDir::new().unwrap();
        let (path, results) = match name.split_once('/').unwrap().0 {
            "hf" | "quantized" => (root().join(name), format!("{name}/expected.json")),
            "gguf" => (root().join(format!("{name}.gguf")), format!("{name}.json")),
            _ => (unpack(name, unpacked.path()), format!("{name}.json")),
        };
        let checkpoint = Checkpoint::open(&path).unwrap_or_else(|error| panic!("{name}: {error}"));
        Self { name: name.into(), checkpoint, expected: json(&results), _unpacked: unpacked }
    }

    /// A file or a folder that another program made of the fixture `source`, with that fixture's results.
    pub fn converted(path: &str, source: &str) -> Self {
        let checkpoint = Checkpoint::open(&root().join(path)).unwrap_or_else(|error| panic!("{path}: {error}"));
        Self { name: path.into(), checkpoint, ..Self::open(source) }
    }

    pub fn set(mut self, patch: Value) -> Self {
        self.name = format!("{} with {patch}", self.name);
        merge(&mut self.checkpoint.config, patch);
        self
    }

    pub fn unset(mut self, keys: &[&str]) -> Self {
        for key in keys {
            assert!(self.checkpoint.config.as_object_mut().unwrap().remove(*key).is_some(), "{key} is not set");
        }
        self
    }

    pub fn insert(mut self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        self.checkpoint.tensors.insert(name.into(), Tensor::from_f32(name, shape.to_vec(), values));
        self
    }

    pub fn rename(mut self, rename: impl Fn(&str) -> String) -> Self {
        let tensors = std::mem::take(&mut self.checkpoint.tensors);
        self.checkpoint.tensors = tensors.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect();
        self.checkpoint.tables.iter_mut().for_each(|name| *name = rename(name));
        self
    }

    pub fn values(&self, tensor: &str) -> Vec<f32> {
        self.checkpoint.tensors[tensor].to_f32().unwrap()
    }

    pub fn model(&self) -> Model {
        build(&self.checkpoint).unwrap_or_else(|error| panic!("{}: {error}", self.name))
    }

    pub fn recorded(&self, key: &str) -> Vec<f32> {
        self.expected[key].as_array().unwrap().iter().map(|value| value.as_f64().unwrap() as f32).collect()
    }

    pub fn last_logits(&self) -> Vec<f32> {
        logits(&self.model(), &[&self.ids("input_ids")]).pop().unwrap()
    }

    /// Runs the prompt in one step and the recorded continuation token by token.
    pub fn assert_results(&self) {
        let prompt = self.ids("input_ids");
        let greedy = self.ids("greedy_ids");
        let steps: Vec<_> = [&prompt[..]].into_iter().chain(greedy[..greedy.len() - 1].chunks(1)).collect();
        let rows = logits(&self.model(), &steps);
        let prompt_rows = &rows[..prompt.len()];
        let greedy_rows = &rows[prompt.len() - 1..];
        assert_close(&self.name, &greedy_rows[0], &self.recorded("last_logits"));
        let logsumexp = |row: &Vec<f32>| row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        assert_close(&self.name, &prompt_rows.iter().map(logsumexp).collect::<Vec<_>>(), &self.recorded("logsumexp"));
        for (rows, ids, margins) in [(prompt_rows, "top1", "top1_margin"), (greedy_rows, "greedy_ids", "greedy_margin")]
        {
            let lead = |(row, id): (&Vec<f32>, u32)| {
                let others = row.iter().enumerate().filter(|(other, _)| *other != id as usize);
                row[id as usize] - others.map(|(_, logit)| *logit).fold(f32::MIN, f32::max)
            };
            let leads: Vec<_> = rows.iter().zip(self.ids(ids)).map(lead).collect();
            assert_close(&format!("{}: {margins}", self.name), &leads, &self.recorded(margins));
        }
    }

    /// The error must be one line that holds all the words.
    pub fn assert_refused(&self, words: &[&str]) {
        let Err(error) = build(&self.checkpoint) else { panic!("{} was accepted", self.name) };
        let named = words.iter().all(|word| error.to_string().contains(word));
        assert!(named && error.to_string().lines().count() == 1, "{}: wanted {words:?} in {error:?}", self.name);
    }

    fn ids(&self, key: &str) -> Vec<u32> {
        self.recorded(key).into_iter().map(|id| id as u32).collect()
    }
}

/// Decompresses a CMF file, or all its shards, and returns the first.
fn unpack(name: &str, into: &Path) -> PathBuf {
    let is_its_file =
        |file: &String| file.strip_prefix(name).is_some_and(|rest| rest == ".cmf.gz" || rest.contains("-of-"));
    let unpack = |file: String| {
        let path = into.join(Path::new(&file).file_stem().unwrap());
        let mut packed = flate2::read::GzDecoder::new(File::open(root().join(file)).unwrap());
        std::io::copy(&mut packed, &mut File::create(&path).unwrap()).unwrap();
        path
    };
    list("cmf", ".cmf.gz").into_iter().filter(is_its_file).map(unpack).min().unwrap()
}

/// The logits at every position of one sequence, given in steps.
pub fn logits(model: &Model, steps: &[&[u32]]) -> Vec<Vec<f32>> {
    let length: usize = steps.iter().map(|tokens| tokens.len()).sum();
    let pages = length.div_ceil(PAGE_TOKENS);
    let capacity = Capacity { rows: length, outputs: length, context: length, pages, window_pages: pages, slots: 1 };
    let mut executor = Reference.compile(&model.plan, capacity).unwrap();
    let table: Vec<u32> = (0..pages as u32).collect();
    let mut rows = Vec::new();
    for tokens in steps {
        let mut step = Step::default();
        step.push(tokens, rows.len(), [&table, &table], 0, tokens.len());
        let ticket = executor.submit(&step).unwrap();
        rows.extend(executor.wait(ticket).unwrap().chunks(model.plan.output_width()).map(<[f32]>::to_vec));
    }
    rows
}

pub fn assert_close(what: &str, found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= TOLERANCE, "{what}: value {i} is {found}, not {expected}");
    }
}
