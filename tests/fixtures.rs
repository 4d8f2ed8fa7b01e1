//! The fixture models, against what transformers recorded for them. Several crates' tests include this file.

use lowbeam_format::Checkpoint;
use lowbeam_plan::{Backend, Capacity, PAGE_TOKENS, Plan, Step};
use serde_json::Value;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// Tokens are compared only where their recorded lead is more than this.
const MARGIN: f64 = 0.5;

pub struct Fixture {
    /// A folder or a file; for CMF, with no ending.
    pub path: PathBuf,
    record: Value,
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Those whose paths have one of the words.
pub fn among(words: &[&str]) -> Vec<Fixture> {
    let mut chosen = all();
    chosen.retain(|fixture| words.iter().any(|word| fixture.path.to_string_lossy().contains(word)));
    assert!(chosen.len() >= words.len());
    chosen
}

fn all() -> Vec<Fixture> {
    let files = |format| files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(format));
    let records = |format| files(format).into_iter().filter(|path| path.extension() == Some("json".as_ref()));
    let read = |path, record| Fixture { path, record: serde_json::from_slice(&fs::read(record).unwrap()).unwrap() };
    let all: Vec<_> = (files("hf").into_iter().map(|folder| read(folder.clone(), folder.join("expected.json"))))
        .chain(records("gguf").map(|record| read(record.with_extension("gguf"), record)))
        .chain(records("cmf").map(|record| read(record.with_extension(""), record)))
        .filter(|fixture| fixture.record.get("base").is_none())
        .collect();
    assert!(all.len() >= 50, "only {} fixtures", all.len());
    all
}

impl Fixture {
    fn numbers(&self, key: &str) -> Vec<f64> {
        self.record[key].as_array().into_iter().flatten().map(|number| number.as_f64().unwrap()).collect()
    }

    /// Decompresses a CMF file or all its shards, and returns the first.
    fn unpack(&self, folder: &Path) -> Option<PathBuf> {
        let unpack = |packed: PathBuf| {
            let name = packed.file_name()?.to_str()?.strip_suffix(".gz")?;
            let rest = name.strip_prefix(self.path.file_name()?.to_str()?)?;
            (rest == ".cmf" || rest.starts_with("-000")).then(|| {
                let mut source = flate2::read::GzDecoder::new(File::open(&packed).unwrap());
                std::io::copy(&mut source, &mut File::create(folder.join(name)).unwrap()).unwrap();
                folder.join(name)
            })
        };
        files_in(self.path.parent()?).into_iter().filter_map(unpack).min()
    }

    /// Lends the model's plan.
    pub fn open(&self, test: impl FnOnce(&Plan)) {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Checkpoint::open(&self.unpack(folder.path()).unwrap_or(self.path.clone())).unwrap();
        test(&lowbeam_models::build(&checkpoint).unwrap().plan);
    }

    /// Reads the prompt in one step, and then the first tokens of the recorded answer one by one. Returns all logits.
    pub fn check(&self, plan: &Plan, backend: &dyn Backend, tolerance: f64) -> Vec<Vec<f32>> {
        let name = format!("{} on {}", self.path.display(), backend.describe());
        let [prompt, answer] =
            ["input_ids", "greedy_ids"].map(|key| self.numbers(key).iter().map(|&id| id as u32).collect::<Vec<_>>());
        let (rows, context, width) = (prompt.len(), prompt.len() + answer.len(), plan.output_width());
        let pages = context.div_ceil(PAGE_TOKENS);
        let capacity = Capacity { rows, outputs: rows, context, pages, window_pages: pages, slots: 1 };
        let (mut executor, table) = (backend.compile(plan, capacity).unwrap(), Vec::from_iter(0..pages as u32));
        let (mut logits, mut position) = (Vec::new(), 0);
        for tokens in [&prompt[..]].into_iter().chain(answer.chunks(1).take(2)) {
            let (mut step, used) = (Step::default(), (position + tokens.len()).div_ceil(PAGE_TOKENS));
            step.push(tokens, position, [&table[..used]; 2], 0, tokens.len());
            let ticket = executor.submit(&step).unwrap();
            logits.extend(executor.wait(ticket).unwrap().chunks(width).map(<[f32]>::to_vec));
            position += tokens.len();
        }

        let expected = self.numbers("last_logits");
        let mean = expected.iter().sum::<f64>() / width as f64;
        let squares: f64 = logits[rows - 1].iter().zip(&expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
        let error = (squares / expected.iter().map(|x| (x - mean).powi(2)).sum::<f64>()).sqrt();
        assert!(error <= tolerance, "{name}: an error of {error}");
        for (first, ids, leads) in [(0, "top1", "top1_margin"), (rows - 1, "greedy_ids", "greedy_margin")] {
            for ((row, id), lead) in logits[first..].iter().zip(self.numbers(ids)).zip(self.numbers(leads)) {
                assert!(lead <= MARGIN || row.iter().all(|&logit| logit <= row[id as usize]), "{name}: {ids}");
            }
        }
        logits
    }
}
