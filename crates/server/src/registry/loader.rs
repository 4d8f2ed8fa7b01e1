//! The thread that loads and unloads a pool's models, one at a time.

use super::{
    catalog::{CatalogEntry, LoadError, LoadedModel},
    pool::{Pool, Waiter},
    schedule::{ModelId, Step},
};
use crate::{error::Error, served::ServedModel, store::Store};
use lowbeam::{Cancel, MemoryBudget};
use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, PoisonError},
    thread,
    time::{Duration, Instant},
};

/// As much as a main thread has, since lowering a plan and compiling its shaders recurse deeply.
const STACK_BYTES: usize = 8 << 20;
/// The pause before a load is tried again, when its memory is held by a model that is already on its way out.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

struct Loader {
    pool: Arc<Pool>,
    budget: MemoryBudget,
    store: Arc<dyn Store>,
    shutdown: Cancel,
}

impl Pool {
    /// Starts the thread, which ends when the pool is closed. All models share `store` and `shutdown`.
    pub fn start_loader(self: &Arc<Self>, store: Arc<dyn Store>, shutdown: Cancel) -> io::Result<()> {
        let loader = Loader { pool: self.clone(), budget: MemoryBudget::new(), store, shutdown };
        thread::Builder::new().name("lowbeam-loader".into()).stack_size(STACK_BYTES).spawn(move || loader.run())?;
        Ok(())
    }
}

impl Loader {
    /// The steps are decided under the pool's lock, and done without it.
    fn run(&self) {
        let mut state = self.pool.state();
        while !state.is_closed {
            state.schedule.retain_waiters(|waiter| !waiter.is_closed());
            state.forget_unlisted();
            match state.schedule.next_step(Instant::now()) {
                Step::Wait(until) => {
                    let timeout = until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
                    (state, _) = self.pool.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner);
                    continue;
                }
                Step::Admit(id, served, waiters) => {
                    drop(state);
                    self.admit(id, served, waiters);
                }
                Step::Load(id) => {
                    let entry = state.entries[&id].clone();
                    drop(state);
                    self.load(id, &entry);
                }
                Step::Unload(_, served) => {
                    drop(state);
                    let name = served.names[0].clone();
                    drop(served);
                    tracing::info!("unloaded {name:?}");
                }
            }
            state = self.pool.state();
        }
    }

    fn admit(&self, id: ModelId, served: Arc<ServedModel>, waiters: Vec<Waiter>) {
        for waiter in waiters {
            // If the client has just hung up, its lease comes back and ends here.
            let _ = waiter.send(Ok(self.pool.lease_for_user(id, served.clone())));
        }
    }

    fn load(&self, id: ModelId, entry: &CatalogEntry) {
        let name = &entry.names[0];
        let began = Instant::now();
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (entry.load)(&self.budget)));
        match outcome.unwrap_or_else(|_| Err(LoadError::Failed("the server met a fault of its own".into()))) {
            Ok(loaded) => {
                tracing::info!("loaded {name:?} in {} ms on {}", began.elapsed().as_millis(), loaded.model.device());
                let served = Arc::new(self.serve(entry, loaded));
                self.pool.state().schedule.loaded(id, served, Instant::now());
            }
            Err(LoadError::CrowdedOut(error)) => {
                let is_in_the_way = |served: &Arc<ServedModel>| served.model.is_in_the_way_of(&error);
                let has_victim = self.pool.state().schedule.crowded_out(id, is_in_the_way);
                if !has_victim {
                    thread::sleep(RETRY_PAUSE);
                }
            }
            Err(LoadError::Failed(cause)) => {
                let error = Error::new(500, format!("{name} could not be loaded: {cause}")).code("model_load_failed");
                let waiters = self.pool.state().schedule.failed(id);
                for waiter in waiters {
                    let _ = waiter.send(Err(error.clone()));
                }
            }
        }
    }

    fn serve(&self, entry: &CatalogEntry, loaded: LoadedModel) -> ServedModel {
        let mut served = ServedModel::new(loaded.model, &entry.names[0]);
        served.names.clone_from(&entry.names);
        served.accepts_any_name = false;
        served.defaults = entry.defaults.clone();
        served.store = self.store.clone();
        served.shutdown = self.shutdown.clone();
        served.skills().extend(entry.skill_names.iter().cloned().zip(loaded.skills));
        served
    }
}
