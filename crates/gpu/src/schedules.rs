//! The schedule that a device uses for each spec: the one that tuning has stored, or else the cost model's.

use crate::kernel::{Cache, Digest, Schedule, Spec, Target, generate};
use lowbeam_plan::{Error, Result};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A schedule for each of some specs. A spec that is absent has the cost model's.
pub(crate) type Choices = HashMap<Spec, Schedule>;

/// One device's schedules, which all its executors share.
pub struct Schedules {
    pub target: Target,
    /// The device and its driver, in words.
    identity: String,
    /// The tuned schedules on disk.
    store: Option<Cache>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    generation: u64,
    /// The answers so far. The two lowerings of a step must agree, whatever another process stores between them.
    answers: Choices,
    /// While tuning, these hold in place of the store.
    trial: Option<Choices>,
    /// While tuning, the name and the spec of each launch of the last lowering.
    last_launches: Vec<(String, Spec)>,
}

impl Schedules {
    /// The cost model's schedules only.
    pub fn new(target: Target) -> Self {
        Self { target, identity: String::new(), store: None, state: Mutex::default() }
    }

    /// With those that the user has tuned for the device and the driver that `identity` names.
    pub fn of_device(target: Target, identity: String) -> Self {
        Self { identity, store: Cache::of_user().map(|kernels| kernels.beside("schedules")), ..Self::new(target) }
    }

    /// A spec's schedule. It fails if none fits the device.
    pub fn get(&self, spec: &Spec) -> Result<Schedule> {
        let or_default = |schedule: Option<Schedule>| schedule.map_or_else(|| Schedule::choose(spec, &self.target), Ok);
        let mut state = self.state();
        if let Some(trial) = &state.trial {
            return or_default(trial.get(spec).cloned());
        }
        if !state.answers.contains_key(spec) {
            state.answers.insert(spec.clone(), or_default(self.stored(spec))?);
        }
        Ok(state.answers[spec].clone())
    }

    /// This changes whenever [`get`](Self::get) may answer differently, upon which an executor lowers its steps again.
    pub fn generation(&self) -> u64 {
        self.state().generation
    }

    /// Puts some choices in place of the store, or with `None` returns to the store.
    pub fn try_out(&self, trial: Option<Choices>) {
        let mut state = self.state();
        *state = State { generation: state.generation + 1, trial, ..State::default() };
    }

    /// Remembers a lowering's launches during a trial. That is how the tuner learns which kernels a step runs.
    pub(crate) fn note_launches<'a>(&self, launches: impl Iterator<Item = (&'a str, &'a Spec)>) {
        let mut state = self.state();
        if state.trial.is_some() {
            state.last_launches = launches.map(|(name, spec)| (name.to_owned(), spec.clone())).collect();
        }
    }

    /// The name and the spec of each launch of the trial's last lowering.
    pub(crate) fn take_launches(&self) -> Vec<(String, Spec)> {
        std::mem::take(&mut self.state().last_launches)
    }

    /// The tuned schedule of a spec, if there is a sound one. An entry holds the hash of the source that was timed, and
    /// is stale once the generator gives another.
    pub(crate) fn stored(&self, spec: &Spec) -> Option<Schedule> {
        if !spec.is_tunable() {
            return None;
        }
        let entry = self.store.as_ref()?.get(self.key(spec))?;
        let (timed_source, schedule): (String, Schedule) = serde_json::from_slice(&entry).ok()?;
        schedule.check(spec, &self.target).ok()?;
        (timed_source == self.source_hash(spec, &schedule)).then_some(schedule)
    }

    /// Makes the store's folder, and returns it. The tuner does this first, so that no search is wasted.
    pub(crate) fn create_folder(&self) -> Result<&Path> {
        let folder = self.store()?.folder();
        std::fs::create_dir_all(folder).map_err(unwritable)?;
        Ok(folder)
    }

    /// Stores a spec's schedule. The cost model's own leaves no entry, so that it follows any change of that model.
    pub(crate) fn save(&self, spec: &Spec, schedule: &Schedule) -> Result<()> {
        if *schedule == Schedule::choose(spec, &self.target)? {
            return self.store()?.remove(self.key(spec)).map_err(unwritable);
        }
        let entry = serde_json::json!([self.source_hash(spec, schedule), schedule]);
        self.store()?.put(self.key(spec), entry.to_string().as_bytes()).map_err(unwritable)
    }

    fn store(&self) -> Result<&Cache> {
        self.store.as_ref().ok_or_else(|| unwritable("no home folder"))
    }

    /// The key of a spec's entry in the store.
    fn key(&self, spec: &Spec) -> Digest {
        let target = format!("{:?}", self.target);
        let spec = spec.digest().to_string();
        Digest::of(&[self.identity.as_bytes(), target.as_bytes(), spec.as_bytes()])
    }

    fn source_hash(&self, spec: &Spec, schedule: &Schedule) -> String {
        generate(spec, schedule, &self.target).digest().to_string()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot store tuned schedules ({cause}): set XDG_CACHE_HOME to a writable folder"))
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::kernel::AttentionSpec;
    use tempfile::TempDir;

    const H100: Target = Target::cuda(90, 132, 227 << 10);

    /// The spec of attention for decoding one token.
    pub fn attention(kv_heads: usize, deterministic: bool) -> Spec {
        Spec::Attention(AttentionSpec {
            head_dim: 128,
            rope_pairs: 64,
            gqa_group: 4,
            kv_heads,
            tokens: 1,
            decoding: true,
            sparsity: None,
            short_context: false,
            softcapped: false,
            has_sinks: false,
            values_are_keys: false,
            bidirectional: false,
            int8_kv_cache: false,
            deterministic,
        })
    }

    /// An empty store, with a spec and two schedules for it.
    struct Fixture {
        folder: TempDir,
        spec: Spec,
        default: Schedule,
        tuned: Schedule,
    }

    impl Fixture {
        fn new() -> Self {
            let spec = attention(8, false);
            let default = Schedule::choose(&spec, &H100).unwrap();
            let tuned = Schedule { stages: 1, ..default.clone() };
            assert_ne!(tuned, default);
            Self { folder: tempfile::tempdir().unwrap(), spec, default, tuned }
        }

        /// The schedules of a run that starts now.
        fn new_run(&self) -> Schedules {
            let store = Some(Cache::new(self.folder.path().into()));
            Schedules { identity: "a driver".into(), store, ..Schedules::new(H100) }
        }
    }

    #[test]
    fn a_stored_schedule_holds_from_the_next_run_on() {
        let fixture = Fixture::new();
        let Fixture { spec, default, tuned, .. } = &fixture;
        let earlier_run = fixture.new_run();
        assert_eq!(earlier_run.get(spec).unwrap(), *default);
        fixture.new_run().save(spec, tuned).unwrap();
        assert_eq!(fixture.new_run().get(spec).unwrap(), *tuned);
        assert_eq!(earlier_run.get(spec).unwrap(), *default);
    }

    #[test]
    fn it_holds_only_for_its_own_driver_and_spec_and_never_when_deterministic() {
        let fixture = Fixture::new();
        let Fixture { spec, default, tuned, .. } = &fixture;
        let deterministic = attention(8, true);
        fixture.new_run().save(spec, tuned).unwrap();
        fixture.new_run().save(&deterministic, tuned).unwrap();
        let other_driver = Schedules { identity: "another driver".into(), ..fixture.new_run() };
        assert_eq!(other_driver.get(spec).unwrap(), *default);
        assert_eq!(fixture.new_run().stored(&attention(4, false)), None);
        assert_eq!(fixture.new_run().stored(&deterministic), None);
    }

    #[test]
    fn a_stale_impossible_or_damaged_entry_is_ignored() {
        let fixture = Fixture::new();
        let Fixture { spec, default, tuned, folder } = &fixture;
        let run = fixture.new_run();
        let impossible = Schedule { threads: 96, ..tuned.clone() };
        let stale_entry = serde_json::json!([run.source_hash(spec, default), tuned]);
        let impossible_entry = serde_json::json!([run.source_hash(spec, &impossible), impossible]);
        for entry in [stale_entry.to_string(), impossible_entry.to_string(), "[\"\", {".into()] {
            run.store().unwrap().put(run.key(spec), entry.as_bytes()).unwrap();
            assert_eq!(fixture.new_run().get(spec).unwrap(), *default, "{entry}");
        }
        std::fs::write(folder.path().join(run.key(spec).to_string()), "damaged").unwrap();
        assert_eq!(fixture.new_run().get(spec).unwrap(), *default);
    }

    #[test]
    fn storing_the_default_removes_the_entry() {
        let fixture = Fixture::new();
        let run = fixture.new_run();
        let entry = fixture.folder.path().join(run.key(&fixture.spec).to_string());
        run.save(&fixture.spec, &fixture.tuned).unwrap();
        assert!(entry.exists());
        run.save(&fixture.spec, &fixture.default).unwrap();
        assert!(!entry.exists());
    }
}
