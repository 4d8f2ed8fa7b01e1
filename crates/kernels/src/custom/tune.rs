//! The fastest candidate that agrees with the oracle.

use crate::{Digest, Error, ErrorKind, Kernel, Params, Result, Runner, Trial};
use std::time::Duration;

/// What [`Kernel::tune`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The winner.
    pub params: Params,
    /// The time of its launch, when it was measured.
    pub time: Duration,
    /// Whether it came from the cache, with no search.
    pub cached: bool,
    /// The candidates that the search passed over because they were refused, failed or disagreed.
    pub rejected: Vec<(Params, Error)>,
    /// Why the winner could not be kept for the next time, if it could not.
    pub unsaved: Option<String>,
}

impl Kernel {
    /// Checks and times every candidate, and keeps the winner by device, driver, sources and sizes of buffers. A winner
    /// from the cache is checked again, and a damaged or stale one is ignored.
    pub fn tune(&self, trial: &Trial, runner: &dyn Runner) -> Result<Tuned> {
        let (candidates, platform) = (self.candidates()?, runner.platform());
        let job = |params| trial.job(self.emit(params, &platform)?, params);
        let summary = |params| job(params).ok().map(|job| (params, job.code.source_hash(), job.grid));
        let sources: Vec<_> = candidates.iter().map(summary).collect();
        let key = format!("{} {} {sources:?}", self.meaning, trial.digest());
        let key = Digest::of(&[key.as_bytes(), runner.identity().as_bytes()]);

        let kept = self.cache.as_ref().and_then(|cache| {
            let [index, nanos]: [u64; 2] = bytemuck::try_pod_read_unaligned(&cache.get(key)?).ok()?;
            Some((candidates.get(index as usize)?.clone(), Duration::from_nanos(nanos)))
        });
        if let Some((params, time)) = kept.filter(|(params, _)| self.check(params, trial, runner).is_ok()) {
            return Ok(Tuned { params, time, cached: true, rejected: Vec::new(), unsaved: None });
        }

        let (mut times, mut rejected) = (Vec::new(), Vec::new());
        for (index, params) in candidates.iter().enumerate() {
            match self.check(params, trial, runner).and_then(|()| runner.time(&job(params)?)) {
                Ok(time) => times.push((time, index)),
                Err(error) => rejected.push((params.clone(), error)),
            }
        }
        let Some((time, index)) = times.into_iter().min() else {
            let (kind, first) =
                rejected.first().map_or((ErrorKind::Invalid, String::new()), |(_, e)| (e.kind(), e.to_string()));
            return Err(Error::new(kind, format!("no candidate of {} passes; the first: {first}", self.name)));
        };
        let unsaved = match &self.cache {
            Some(cache) => {
                cache.put(key, bytemuck::bytes_of(&[index as u64, time.as_nanos() as u64])).err().map(|e| e.to_string())
            }
            None => Some("the user has no cache folder".into()),
        };
        Ok(Tuned { params: candidates[index].clone(), time, cached: false, rejected, unsaved })
    }
}
