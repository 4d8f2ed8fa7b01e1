//! Several models, as requests see them: finding one by name, and waiting until it is loaded.

use super::{
    Lease, Target,
    catalog::{Catalog, CatalogEntry, RescanFn},
    keep_alive::KeepAlive,
    names,
    schedule::{ModelId, Schedule, Slot},
    status::ModelStatus,
};
use crate::{
    error::{Error, Result},
    served::ServedModel,
};
use std::{
    collections::BTreeMap,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Instant,
};
use tokio::{sync::oneshot, task};

/// The way to a request that waits for its model.
pub(super) type Waiter = oneshot::Sender<Result<Lease>>;

/// What the requests and the loader's thread share.
pub struct Pool {
    state: Mutex<State>,
    /// Wakes the loader.
    pub(super) changed: Condvar,
    scanner: Arc<tokio::sync::Mutex<Scanner>>,
}

#[derive(Default)]
pub(super) struct State {
    pub schedule: Schedule<Arc<ServedModel>, Waiter>,
    /// There is one for each slot of the schedule.
    pub entries: BTreeMap<ModelId, Arc<CatalogEntry>>,
    /// The models of the catalog, in its order. The others have left it, and are forgotten once they are unloaded.
    listed: Vec<ModelId>,
    next_id: ModelId,
    pub is_closed: bool,
}

struct Scanner {
    rescan: RescanFn,
    /// When the last scan began.
    began: Instant,
}

/// Counts a request among a model's users until it is dropped. It must not be dropped under the pool's lock.
pub(super) struct Hold {
    pool: Arc<Pool>,
    id: ModelId,
}

/// Wakes the loader when a request stops waiting, since a model may be draining for its sake.
struct WakeOnDrop<'a>(&'a Pool);

impl Pool {
    pub fn new(Catalog { entries, rescan }: Catalog) -> Arc<Self> {
        let mut state = State::default();
        state.set_catalog(entries);
        let scanner = Arc::new(tokio::sync::Mutex::new(Scanner { rescan, began: Instant::now() }));
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new(), scanner })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the catalog again. Requests that come during a scan share the next one.
    pub(super) async fn rescan(self: &Arc<Self>) -> Result<()> {
        let asked = Instant::now();
        let mut scanner = self.scanner.clone().lock_owned().await;
        if scanner.began > asked {
            return Ok(());
        }
        let pool = self.clone();
        let scan = task::spawn_blocking(move || {
            scanner.began = Instant::now();
            let entries = (scanner.rescan)();
            pool.state().set_catalog(entries);
            pool.changed.notify_one();
        });
        scan.await.map_err(|_| Error::new(500, "the server met a fault of its own in listing its models"))
    }

    /// A model that is not loaded may have been downloaded, updated or removed since the catalog was last read.
    pub(super) async fn find(self: &Arc<Self>, requested: &str) -> Result<Target> {
        if let Some(target) = self.state().find_loaded(requested) {
            return Ok(target);
        }
        self.rescan().await?;
        self.state().find(requested)
    }

    pub(super) async fn lease(self: &Arc<Self>, id: ModelId, keep_alive: Option<KeepAlive>) -> Result<Lease> {
        let (waiter, receiver) = oneshot::channel();
        {
            let mut state = self.state();
            if let Some(served) = state.schedule.try_use(id, keep_alive) {
                return Ok(self.lease_for_user(id, served));
            }
            state.check_room_to_wait(id)?;
            state.schedule.enqueue(id, keep_alive, waiter);
        }
        self.changed.notify_one();
        let _wake_on_hang_up = WakeOnDrop(self);
        receiver.await.unwrap_or_else(|_| Err(Error::shutting_down()))
    }

    /// The lease of a request that the schedule already counts among the model's users.
    pub(super) fn lease_for_user(self: &Arc<Self>, id: ModelId, served: Arc<ServedModel>) -> Lease {
        Lease { served, _hold: Some(Hold { pool: self.clone(), id }) }
    }

    pub(super) fn unload_when_idle(&self, id: ModelId) {
        if let Some(slot) = self.state().schedule.slots.get_mut(&id) {
            slot.keep_alive = KeepAlive::NONE;
        }
        self.changed.notify_one();
    }

    pub(super) fn statuses(&self) -> Vec<ModelStatus> {
        let state = self.state();
        state.listed.iter().map(|&id| state.status(id)).collect()
    }

    /// `None` if the model has left the catalog.
    pub(super) fn status(&self, id: ModelId) -> Option<ModelStatus> {
        let state = self.state();
        state.listed.contains(&id).then(|| state.status(id))
    }

    /// Ends the loader, and gives the requests that still wait an error. A load under way is not waited for.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        state.schedule.retain_waiters(|_| false);
        self.changed.notify_one();
    }
}

impl State {
    fn status(&self, id: ModelId) -> ModelStatus {
        ModelStatus::of_slot(&self.entries[&id], &self.schedule.slots[&id])
    }

    fn set_catalog(&mut self, catalog: Vec<Arc<CatalogEntry>>) {
        self.listed = catalog.into_iter().map(|entry| self.id_of(entry)).collect();
        self.forget_unlisted();
    }

    /// Finds an entry among the known ones, or adds it.
    fn id_of(&mut self, entry: Arc<CatalogEntry>) -> ModelId {
        if let Some((&id, _)) = self.entries.iter().find(|(_, known)| Arc::ptr_eq(known, &entry)) {
            return id;
        }
        let id = self.next_id;
        self.next_id += 1;
        self.schedule.slots.insert(id, Slot::new(entry.keep_alive, Instant::now()));
        self.entries.insert(id, entry);
        id
    }

    /// Lets the models that have left the catalog go as soon as they are idle, and forgets those that have gone.
    pub fn forget_unlisted(&mut self) {
        self.schedule.slots.retain(|id, slot| {
            if self.listed.contains(id) {
                return true;
            }
            slot.keep_alive = KeepAlive::NONE;
            !slot.is_vacant()
        });
        self.entries.retain(|id, _| self.schedule.slots.contains_key(id));
    }

    fn find_loaded(&self, requested: &str) -> Option<Target> {
        self.find(requested).ok().filter(|target| self.schedule.slots[&target.id].model.is_some())
    }

    fn find(&self, requested: &str) -> Result<Target> {
        let listed = || self.listed.iter().map(|&id| (id, &self.entries[&id]));
        let served_names = || listed().flat_map(|(_, entry)| entry.served_names());
        if requested.is_empty() {
            let default = listed().find(|(_, entry)| entry.is_default || self.listed.len() == 1);
            let (id, entry) = default.ok_or_else(|| names::not_named(served_names()))?;
            return Ok(Target { name: entry.names[0].clone(), task: entry.card.info.task, id });
        }
        for name in names::spellings(requested) {
            if let Some((id, entry)) = listed().find(|(_, entry)| entry.served_names().any(|served| *served == name)) {
                return Ok(Target { name, task: entry.card.info.task, id });
            }
        }
        Err(names::not_found(requested, served_names()))
    }

    fn check_room_to_wait(&mut self, id: ModelId) -> Result<()> {
        if self.is_closed {
            return Err(Error::shutting_down());
        }
        let max_waiting = self.entries.get(&id).ok_or_else(names::removed)?.max_waiting;
        self.schedule.retain_waiters(|waiter| !waiter.is_closed());
        if self.schedule.slots[&id].waiting_count() >= max_waiting {
            let message = format!("{max_waiting} requests are waiting for the model to load; retry later");
            return Err(Error::new(429, message).code("queue_full"));
        }
        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.pool.state().schedule.release(self.id, Instant::now()) {
            self.pool.changed.notify_one();
        }
    }
}

impl Drop for WakeOnDrop<'_> {
    fn drop(&mut self) {
        // With the lock, the loader is either asleep already or has yet to look at the waiting requests.
        let _state = self.0.state();
        self.0.changed.notify_one();
    }
}
