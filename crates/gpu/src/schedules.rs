//! The schedule that a device uses for each spec: the one that tuning stored, or else the cost model's.

use crate::Launch;
use crate::kernel::{Cache, Digest, Schedule, Spec, Target, generate};
use lowbeam_plan::{Error, Result};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A spec that is absent has its default.
pub(crate) type Choices = HashMap<Spec, Schedule>;

pub struct Schedules {
    pub target: Target,
    /// The device and its driver, in words.
    identity: String,
    store: Option<Cache>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    generation: u64,
    /// The answers so far. The two lowerings of a step must agree, whatever another process stores between them.
    known: Choices,
    /// While tuning: what holds in place of the store.
    trial: Option<Choices>,
    /// While tuning: the names and specs of the last lowering.
    launched: Vec<(String, Spec)>,
}

impl Schedules {
    /// Only the defaults.
    pub fn new(target: Target) -> Self {
        Self { target, identity: String::new(), store: None, state: Mutex::default() }
    }

    /// With what the user has tuned for the device and driver that `identity` names.
    pub fn of_device(target: Target, identity: String) -> Self {
        Self { identity, store: Cache::of_user().map(|kernels| kernels.beside("schedules")), ..Self::new(target) }
    }

    pub fn get(&self, spec: &Spec) -> Result<Schedule> {
        let mut state = self.state();
        if let Some(trial) = &state.trial {
            return trial.get(spec).cloned().map_or_else(|| Schedule::choose(spec, &self.target), Ok);
        }
        if !state.known.contains_key(spec) {
            let schedule = self.stored(spec).map_or_else(|| Schedule::choose(spec, &self.target), Ok)?;
            state.known.insert(spec.clone(), schedule);
        }
        Ok(state.known[spec].clone())
    }

    /// Changes whenever `get` may answer differently, upon which an executor lowers its steps again.
    pub fn generation(&self) -> u64 {
        self.state().generation
    }

    /// Puts choices in place of the store, or returns to it.
    pub fn try_out(&self, trial: Option<Choices>) {
        let mut state = self.state();
        *state = State { generation: state.generation + 1, trial, ..State::default() };
    }

    pub(crate) fn note(&self, launches: &[Launch]) {
        let mut state = self.state();
        if state.trial.is_some() {
            state.launched = launches.iter().map(|launch| (launch.name.clone(), launch.spec.clone())).collect();
        }
    }

    pub(crate) fn take_launched(&self) -> Vec<(String, Spec)> {
        std::mem::take(&mut self.state().launched)
    }

    /// An entry holds the hash of the source that was timed, and is stale once the generator gives another.
    pub(crate) fn stored(&self, spec: &Spec) -> Option<Schedule> {
        let entry = self.store.as_ref().filter(|_| spec.is_tunable())?.get(self.key(spec))?;
        let (source, schedule): (String, Schedule) = serde_json::from_slice(&entry).ok()?;
        schedule.check(spec, &self.target).ok()?;
        (source == self.source(spec, &schedule)).then_some(schedule)
    }

    /// The folder of the store, which it makes, so that a search need not be wasted.
    pub(crate) fn folder(&self) -> Result<&Path> {
        let folder = self.store()?.folder();
        std::fs::create_dir_all(folder).map_err(|cause| unwritable(&cause))?;
        Ok(folder)
    }

    /// A default leaves no entry, so that it follows the cost model.
    pub(crate) fn save(&self, spec: &Spec, schedule: &Schedule) -> Result<()> {
        let saved = if *schedule == Schedule::choose(spec, &self.target)? {
            self.store()?.remove(self.key(spec))
        } else {
            let entry = serde_json::json!([self.source(spec, schedule), schedule]);
            self.store()?.put(self.key(spec), entry.to_string().as_bytes())
        };
        saved.map_err(|cause| unwritable(&cause))
    }

    fn store(&self) -> Result<&Cache> {
        self.store.as_ref().ok_or_else(|| unwritable(&"no home folder"))
    }

    fn key(&self, spec: &Spec) -> Digest {
        let (target, spec) = (format!("{:?}", self.target), spec.digest().to_string());
        Digest::of(&[self.identity.as_bytes(), target.as_bytes(), spec.as_bytes()])
    }

    fn source(&self, spec: &Spec, schedule: &Schedule) -> String {
        generate(spec, schedule, &self.target).digest().to_string()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unwritable(cause: &dyn std::fmt::Display) -> Error {
    Error::new(format!("cannot store tuned schedules ({cause}): set XDG_CACHE_HOME to a writable folder"))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::kernel::AttentionSpec;

    const TARGET: Target = Target::cuda(90, 132, 227 << 10);

    pub fn attention(kv_heads: usize, deterministic: bool) -> Spec {
        let (head_dim, half, group, tokens) = (128, 64, 4, 1);
        Spec::Attention(AttentionSpec {
            head_dim,
            rope_pairs: half,
            gqa_group: group,
            kv_heads,
            tokens,
            decoding: true,
            short_context: false,
            softcapped: false,
            int8_kv_cache: false,
            deterministic,
        })
    }

    #[test]
    fn a_later_run_uses_an_entry_only_if_it_is_sound_and_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().into());
        let open = |identity: &str| Schedules {
            identity: identity.into(),
            store: Some(cache.clone()),
            ..Schedules::new(TARGET)
        };
        let (spec, earlier) = (attention(8, false), open("a"));
        let default = earlier.get(&spec).unwrap();
        let winner = Schedule { stages: 1, ..default.clone() };
        assert_ne!(winner, default);

        open("a").save(&spec, &winner).unwrap();
        assert_eq!(open("a").get(&spec).unwrap(), winner);
        assert_eq!(earlier.get(&spec).unwrap(), default);
        assert_eq!(open("another driver").get(&spec).unwrap(), default);
        assert_eq!(open("a").stored(&attention(4, false)), None);
        open("a").save(&attention(8, true), &winner).unwrap();
        assert_eq!(open("a").stored(&attention(8, true)), None);

        let (key, impossible) = (earlier.key(&spec), Schedule { threads: 96, ..winner.clone() });
        let stale = serde_json::json!([earlier.source(&spec, &default), winner]);
        let impossible = serde_json::json!([earlier.source(&spec, &impossible), impossible]);
        for entry in [stale.to_string(), impossible.to_string(), "[\"\", {".into()] {
            cache.put(key, entry.as_bytes()).unwrap();
            assert_eq!(open("a").get(&spec).unwrap(), default, "{entry}");
        }
        std::fs::write(folder.path().join(key.to_string()), "damaged").unwrap();
        assert_eq!(open("a").get(&spec).unwrap(), default);
        open("a").save(&spec, &default).unwrap();
        assert!(!folder.path().join(key.to_string()).exists());
    }
}
