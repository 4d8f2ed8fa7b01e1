//! A model's state at one moment, for the routes that report on it. A status does not keep its model loaded.

use super::{catalog::CatalogEntry, keep_alive::KeepAlive, schedule::Slot};
use crate::{served::ServedModel, telemetry::Latencies};
use lowbeam::{Activity, MemoryEstimate, Task};
use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

pub struct ModelStatus {
    /// A single model has none.
    pub entry: Option<Arc<CatalogEntry>>,
    /// Its name, and then its aliases.
    pub names: Vec<String>,
    pub skill_names: Vec<String>,
    pub task: Task,
    pub takes_images: bool,
    /// It is `None` unless the model is loaded.
    pub residence: Option<Residence>,
    /// The requests that wait for it to load, or for its turn in memory.
    pub waiting: usize,
    /// Whether it is being loaded, or waits for the memory to be.
    pub is_loading: bool,
    /// How often it has been loaded.
    pub loads: u64,
}

/// What is known only of a loaded model.
pub struct Residence {
    pub memory: MemoryEstimate,
    pub activity: Activity,
    pub latencies: Latencies,
    /// When it will be unloaded if no more requests come, if ever.
    pub expires: Option<SystemTime>,
}

impl ModelStatus {
    pub(super) fn of_single(served: &ServedModel) -> Self {
        Self {
            entry: None,
            names: served.names.clone(),
            skill_names: served.skills().keys().cloned().collect(),
            task: served.model.task(),
            takes_images: served.model.takes_images(),
            residence: Some(Residence::of(served, None)),
            waiting: 0,
            is_loading: false,
            loads: 1,
        }
    }

    pub(super) fn of_slot<Waiter>(entry: &Arc<CatalogEntry>, slot: &Slot<Arc<ServedModel>, Waiter>) -> Self {
        let time_left = match (slot.expiry(), slot.keep_alive) {
            (Some(expiry), _) => Some(expiry.saturating_duration_since(Instant::now())),
            (None, KeepAlive::For(time)) => Some(time),
            (None, KeepAlive::Forever) => None,
        };
        let expires = time_left.map(|time| SystemTime::now() + time);
        Self {
            entry: Some(entry.clone()),
            names: entry.names.clone(),
            skill_names: entry.skill_names.clone(),
            task: entry.card.info.task,
            takes_images: entry.takes_images,
            residence: slot.model.as_ref().map(|served| Residence::of(served, expires)),
            waiting: slot.waiting_count(),
            is_loading: slot.is_loading || (slot.model.is_none() && slot.waiting_count() > 0),
            loads: slot.loads,
        }
    }

    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// `loaded`, `loading` or `unloaded`.
    pub fn state(&self) -> &'static str {
        match (&self.residence, self.is_loading) {
            (Some(_), _) => "loaded",
            (None, true) => "loading",
            (None, false) => "unloaded",
        }
    }

    /// The context length, which is certain only once the model is loaded.
    pub fn context(&self) -> Option<usize> {
        self.residence.as_ref().map(|residence| residence.memory.context)
    }
}

impl Residence {
    fn of(served: &ServedModel, expires: Option<SystemTime>) -> Self {
        let model = &served.model;
        Self {
            memory: model.memory().clone(),
            activity: model.activity(),
            latencies: served.latencies.clone(),
            expires,
        }
    }
}
