//! Counts the weights that the back ends have loaded, for a progress bar.

use lowbeam_plan::{Plan, WeightId};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// How far the loading of a model's weights has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// The bytes of weights that are ready on their devices.
    pub done: u64,
    /// The bytes of all weights, without those of a draft model.
    pub total: u64,
}

pub(super) type LoadProgressFn = Arc<Mutex<dyn FnMut(LoadProgress) + Send>>;

/// Follows one attempt to load a plan.
pub(super) struct LoadTracker {
    callback: LoadProgressFn,
    progress: LoadProgress,
    /// The bytes of each matrix that no device has loaded yet.
    pending: HashMap<WeightId, u64>,
}

impl LoadTracker {
    /// Calls `load` with a plan whose loading is reported to `callback`, from none of the bytes to all of them.
    pub fn follow<T, E>(
        plan: &Plan,
        callback: Option<&LoadProgressFn>,
        load: impl FnOnce(&Plan) -> Result<T, E>,
    ) -> Result<T, E> {
        let Some(callback) = callback.cloned() else { return load(plan) };
        let pending: HashMap<WeightId, u64> =
            plan.held_weights().map(|(id, matrix)| (id, matrix.stored_bytes() as u64)).collect();
        let progress = LoadProgress { done: 0, total: pending.values().sum() };
        lock(&callback)(progress);

        // An executor keeps its plan, which must not keep the callback alive.
        let tracker = Arc::new(Mutex::new(Self { callback, progress, pending }));
        let weak_tracker = Arc::downgrade(&tracker);
        load(&plan.clone().with_load_observer(move |id| {
            if let Some(tracker) = weak_tracker.upgrade() {
                lock(&tracker).count(id);
            }
        }))
    }

    fn count(&mut self, id: WeightId) {
        if let Some(bytes) = self.pending.remove(&id) {
            self.progress.done += bytes;
            lock(&self.callback)(self.progress);
        }
    }
}

fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
