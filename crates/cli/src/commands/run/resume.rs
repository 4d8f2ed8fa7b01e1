//! `run --batch --resume`: the answers of an earlier run, and the file that gets all of them.

use crate::input::read_batch;
use anyhow::{Context, Result, ensure};
use lowbeam_format::PartialFile;
use lowbeam_server::Line;
use serde_json::Value;
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{BufWriter, Write},
    path::{Path, PathBuf},
};

pub struct Resumed {
    path: PathBuf,
    /// The lines of output, by the numbers of their requests.
    outcomes: BTreeMap<usize, String>,
}

impl Resumed {
    /// Reads the answers that `path` has, if it exists, and takes their requests off the list. Failed requests stay.
    pub fn open(path: &Path, requests: &mut Vec<Line>) -> Result<Self> {
        let text = if path.exists() { read_batch(path)? } else { String::new() };
        let outcomes = match_answers(&text, requests).with_context(|| format!("cannot resume {}", path.display()))?;
        requests.retain(|request| !outcomes.contains_key(&request.number));
        // A link keeps pointing at the answers.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        // A file that cannot be written is best found before the work.
        PartialFile::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path, outcomes })
    }

    pub fn add(&mut self, number: usize, outcome: &Value) {
        self.outcomes.insert(number, outcome.to_string());
    }

    /// Replaces the file with all outcomes, in the order of their requests.
    pub fn save(self) -> Result<()> {
        let write = |file| {
            let mut out = BufWriter::<PartialFile>::new(file);
            self.outcomes.values().try_for_each(|line| writeln!(out, "{line}"))?;
            out.into_inner()?.finish()
        };
        PartialFile::create(&self.path).and_then(write).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Finds each answer's request by its hash, so that lines may have been added or moved. An answer to none of them is an
/// error, since replacing the file would lose it.
fn match_answers(text: &str, requests: &[Line]) -> Result<BTreeMap<usize, String>> {
    let mut by_hash = HashMap::<String, VecDeque<&Line>>::new();
    requests.iter().for_each(|request| by_hash.entry(request.hash()).or_default().push_back(request));
    let by_id: HashMap<String, &Line> = requests.iter().map(|request| (request.id(), request)).collect();

    let mut answers = BTreeMap::new();
    let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).peekable();
    while let Some((number, line)) = lines.next() {
        let mut outcome = serde_json::from_str::<Value>(line).unwrap_or_default();
        // A run that was killed may have left half a line.
        let is_torn = outcome.is_null() && lines.peek().is_none() && line.starts_with('{');
        let status = outcome["response"]["status_code"].as_u64();
        ensure!(status.is_some() || is_torn, "line {number} is no output of --batch; give the file of answers");
        if status != Some(200) {
            continue;
        }
        let in_place = by_id.get(outcome["id"].as_str().unwrap_or_default()).copied();
        let is_free = |request: &&Line| !answers.contains_key(&request.number);
        let request = match outcome["request_hash"].as_str() {
            Some(hash) => in_place.filter(|request| is_free(request) && request.hash() == hash).or_else(|| {
                let twins = by_hash.get_mut(hash)?;
                std::iter::from_fn(|| twins.pop_front()).find(is_free)
            }),
            None => in_place.filter(|request| request.custom_id() == outcome["custom_id"]),
        };
        let request = request.with_context(|| {
            format!("line {number} answers a request that the batch does not have; remove it, or use another file")
        })?;
        outcome["id"] = request.id().into();
        answers.insert(request.number, outcome.to_string());
    }
    Ok(answers)
}
