//! Autotuning: finding the fastest schedule whose results are right, and remembering it on disk.

use std::time::Duration;

use crate::{Digest, Error, Kernel, Params, Result, Runner, Trial};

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
    /// Why the winner could not be saved for the next time, if it could not.
    pub unsaved: Option<String>,
}

/// A candidate's time. The cache holds the winner's.
#[derive(Clone, Copy)]
struct Timing {
    /// The index in [`Kernel::candidates`].
    candidate: usize,
    time: Duration,
}

impl Timing {
    /// Two native `u64`s: the index and the nanoseconds.
    fn to_bytes(self) -> Vec<u8> {
        bytemuck::bytes_of(&[self.candidate as u64, self.time.as_nanos() as u64]).to_vec()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [candidate, nanos]: [u64; 2] = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        Some(Self { candidate: candidate as usize, time: Duration::from_nanos(nanos) })
    }
}

impl Kernel {
    /// Checks and times every candidate, and saves the winner by device, driver, sources and sizes of buffers. A winner
    /// from the cache is checked again, and a damaged or stale one is ignored.
    pub fn tune(&self, trial: &Trial, runner: &dyn Runner) -> Result<Tuned> {
        let candidates = self.candidates()?;
        let key = self.cache_key(&candidates, trial, runner);
        if let Some(Timing { candidate, time }) = self.load_winner(key)
            && let Some(params) = candidates.get(candidate)
            && self.check(params, trial, runner).is_ok()
        {
            return Ok(Tuned { params: params.clone(), time, cached: true, rejected: Vec::new(), unsaved: None });
        }

        let mut timings = Vec::new();
        let mut rejected = Vec::new();
        for (candidate, params) in candidates.iter().enumerate() {
            match self.check_and_time(params, trial, runner) {
                Ok(time) => timings.push(Timing { candidate, time }),
                Err(error) => rejected.push((params.clone(), error)),
            }
        }
        let Some(winner) = timings.into_iter().min_by_key(|timing| timing.time) else {
            // There is always a candidate, if only the one with no parameters.
            let (_, first) = &rejected[0];
            return Err(Error::new(first.kind(), format!("no candidate of {} passes; the first: {first}", self.name)));
        };
        let unsaved = self.save_winner(key, winner).err();
        Ok(Tuned { params: candidates[winner.candidate].clone(), time: winner.time, cached: false, rejected, unsaved })
    }

    fn check_and_time(&self, params: &Params, trial: &Trial, runner: &dyn Runner) -> Result<Duration> {
        self.check(params, trial, runner)?;
        runner.time(&self.job(params, trial, &runner.platform())?)
    }

    /// A hash of all that decides the winner: what is computed, the buffers' sizes, each candidate's source and grid,
    /// and the device.
    fn cache_key(&self, candidates: &[Params], trial: &Trial, runner: &dyn Runner) -> Digest {
        let platform = runner.platform();
        let summarize = |params| {
            let job = self.job(params, trial, &platform).ok()?;
            Some((params, job.code.source_hash(), job.grid))
        };
        let summaries: Vec<_> = candidates.iter().map(summarize).collect();
        let description = format!("{} {} {summaries:?}", self.meaning, trial.buffer_sizes_digest());
        Digest::of(&[description.as_bytes(), runner.identity().as_bytes()])
    }

    fn load_winner(&self, key: Digest) -> Option<Timing> {
        Timing::from_bytes(&self.cache.as_ref()?.get(key)?)
    }

    fn save_winner(&self, key: Digest, winner: Timing) -> std::result::Result<(), String> {
        let cache = self.cache.as_ref().ok_or("the user has no cache folder")?;
        cache.put(key, &winner.to_bytes()).map_err(|error| error.to_string())
    }
}
