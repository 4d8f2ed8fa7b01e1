//! `run --batch --resume`: the answers of an earlier run, and the file that gets all of them.

use crate::terminal::input::read_batch_file;
use anyhow::{Context, Result, ensure};
use lowbeam_format::PartialFile;
use lowbeam_server::BatchLine;
use serde_json::Value;
use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

const HTTP_OK: u64 = 200;

/// Lines of output, by the numbers of their requests.
type Outcomes = BTreeMap<usize, String>;

/// The file that `--resume` names, with the outcomes that it is to hold.
pub struct AnswerFile {
    path: PathBuf,
    outcomes: Outcomes,
}

impl AnswerFile {
    /// Reads the answers that `path` has, if it exists, and takes their requests off the list. Failed requests stay.
    pub fn open(path: &Path, requests: &mut Vec<BatchLine>) -> Result<Self> {
        let text = if path.exists() { read_batch_file(path)? } else { String::new() };
        let outcomes = match_answers(&text, requests).with_context(|| format!("cannot resume {}", path.display()))?;
        requests.retain(|request| !outcomes.contains_key(&request.number));
        // The target of a link is replaced and not the link, which then keeps pointing at the answers.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        // A trial file, which is dropped unfinished, shows before the work whether the answers can be written.
        PartialFile::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path, outcomes })
    }

    pub fn add(&mut self, request_number: usize, outcome: &Value) {
        self.outcomes.insert(request_number, outcome.to_string());
    }

    /// Replaces the file with all outcomes, in the order of their requests.
    pub fn save(self) -> Result<()> {
        self.write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write(&self) -> io::Result<()> {
        let mut writer = BufWriter::new(PartialFile::create(&self.path)?);
        for line in self.outcomes.values() {
            writeln!(writer, "{line}")?;
        }
        writer.into_inner()?.finish()
    }
}

/// Pairs each successful answer in `text` with its request. An answer to none of them is an error, since replacing the
/// file would lose it.
fn match_answers(text: &str, requests: &[BatchLine]) -> Result<Outcomes> {
    let mut index = RequestIndex::new(requests);
    let mut answered = Outcomes::new();
    let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()).peekable();
    while let Some((number, line)) = lines.next() {
        let mut outcome = serde_json::from_str::<Value>(line).unwrap_or_default();
        // A run that was killed may have left half a line at the end.
        let is_torn = outcome.is_null() && lines.peek().is_none() && line.starts_with('{');
        let status = outcome["response"]["status_code"].as_u64();
        ensure!(status.is_some() || is_torn, "line {number} is no output of --batch; give the file of answers");
        if status != Some(HTTP_OK) {
            continue;
        }
        let request = index.request_for(&outcome, &answered).with_context(|| {
            format!("line {number} answers a request that the batch does not have; remove it, or use another file")
        })?;
        // The request may have moved to another line, which its id tells.
        outcome["id"] = request.id().into();
        answered.insert(request.number, outcome.to_string());
    }
    Ok(answered)
}

/// Finds an answer's request by the hash of its content, so that lines may have been added or moved since.
struct RequestIndex<'a> {
    by_id: HashMap<String, BatchLine<'a>>,
    /// Equal requests share a hash. They are queued in the order of the file.
    by_hash: HashMap<String, VecDeque<BatchLine<'a>>>,
}

impl<'a> RequestIndex<'a> {
    fn new(requests: &[BatchLine<'a>]) -> Self {
        let mut index = Self { by_id: HashMap::new(), by_hash: HashMap::new() };
        for &request in requests {
            index.by_id.insert(request.id(), request);
            index.by_hash.entry(request.hash()).or_default().push_back(request);
        }
        index
    }

    /// The request that `outcome` answers: the one on its old line if that is unchanged, or else the first equal one
    /// that is not `answered` yet.
    fn request_for(&mut self, outcome: &Value, answered: &Outcomes) -> Option<BatchLine<'a>> {
        let on_old_line = outcome["id"].as_str().and_then(|id| self.by_id.get(id)).copied();
        let Some(hash) = outcome["request_hash"].as_str() else {
            // With no hash, only the client's own id can confirm that the line is still the same request.
            return on_old_line.filter(|request| request.custom_id() == outcome["custom_id"]);
        };
        let is_unanswered = |request: &BatchLine| !answered.contains_key(&request.number);
        if let Some(request) = on_old_line.filter(|request| is_unanswered(request) && request.hash() == hash) {
            return Some(request);
        }
        let equal_requests = self.by_hash.get_mut(hash)?;
        while let Some(request) = equal_requests.pop_front() {
            if is_unanswered(&request) {
                return Some(request);
            }
        }
        None
    }
}
