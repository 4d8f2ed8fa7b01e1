//! Decides which model to load or unload next. This is plain data: it has no threads, no clock and no real models.
//!
//! Requests for a loaded model start at once. The others wait, and the oldest of them decides what is loaded next. If
//! other models hold the memory, idle ones go first, the least recently used before the rest. If all are busy, one of
//! them *drains*: it takes no new requests, and goes when its last has ended. A model that has loaded takes all the
//! requests that wait for it. So every request is served after a bounded number of loads, and none is interrupted.

use super::keep_alive::KeepAlive;
use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    time::Instant,
};

pub type ModelId = u64;

/// The state of each model. `Waiter` is the way to reach a request that waits.
pub struct Schedule<Model, Waiter> {
    pub slots: BTreeMap<ModelId, Slot<Model, Waiter>>,
    /// Waiting requests are numbered in the order of their arrival.
    next_ticket: u64,
    /// Why the last load found no room, for as long as nothing has changed since.
    shortage: Option<Shortage>,
}

pub struct Slot<Model, Waiter> {
    /// It is `Some` while the model is loaded.
    pub model: Option<Model>,
    pub is_loading: bool,
    pub keep_alive: KeepAlive,
    pub loads: u64,
    default_keep_alive: KeepAlive,
    /// The requests that are using the model.
    users: usize,
    /// When its last request ended, or it was loaded.
    last_used: Instant,
    is_draining: bool,
    waiting: VecDeque<Waiting<Waiter>>,
}

struct Waiting<Waiter> {
    ticket: u64,
    keep_alive: Option<KeepAlive>,
    waiter: Waiter,
}

struct Shortage {
    wanted: ModelId,
    /// The loaded models that hold the memory which it needs.
    in_the_way: Vec<ModelId>,
}

/// What the loader is to do next.
#[derive(Debug, PartialEq)]
pub enum Step<Model, Waiter> {
    /// Give these requests the model. They already count as its users.
    Admit(ModelId, Model, Vec<Waiter>),
    /// Try to load the model, and report the outcome.
    Load(ModelId),
    /// Free the model, which has no users.
    Unload(ModelId, Model),
    /// Wait for a change, or at most until this time.
    Wait(Option<Instant>),
}

impl<Model, Waiter> Default for Schedule<Model, Waiter> {
    fn default() -> Self {
        Self { slots: BTreeMap::new(), next_ticket: 0, shortage: None }
    }
}

impl<Model, Waiter> Slot<Model, Waiter> {
    pub fn new(keep_alive: KeepAlive, now: Instant) -> Self {
        Self {
            model: None,
            is_loading: false,
            keep_alive,
            loads: 0,
            default_keep_alive: keep_alive,
            users: 0,
            last_used: now,
            is_draining: false,
            waiting: VecDeque::new(),
        }
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    /// Whether it has no model, and none is on its way.
    pub fn is_vacant(&self) -> bool {
        self.model.is_none() && !self.is_loading && self.waiting.is_empty()
    }

    /// When an idle model is to be unloaded.
    pub fn expiry(&self) -> Option<Instant> {
        match self.keep_alive {
            KeepAlive::For(time) if self.model.is_some() && self.users == 0 => Some(self.last_used + time),
            _ => None,
        }
    }

    fn add_user(&mut self, keep_alive: Option<KeepAlive>) {
        self.users += 1;
        self.keep_alive = keep_alive.unwrap_or(self.keep_alive);
    }
}

impl<Model: Clone, Waiter> Schedule<Model, Waiter> {
    /// Counts a request among a model's users and returns the model, if it can start at once.
    pub fn try_use(&mut self, id: ModelId, keep_alive: Option<KeepAlive>) -> Option<Model> {
        let slot = self.slots.get_mut(&id).filter(|slot| !slot.is_draining)?;
        let model = slot.model.clone()?;
        slot.add_user(keep_alive);
        Some(model)
    }

    /// Adds a request that could not start at once.
    pub fn enqueue(&mut self, id: ModelId, keep_alive: Option<KeepAlive>, waiter: Waiter) {
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        self.slot(id).waiting.push_back(Waiting { ticket, keep_alive, waiter });
    }

    /// Forgets the waiting requests whose clients have hung up.
    pub fn retain_waiters(&mut self, is_there: impl Fn(&Waiter) -> bool) {
        for slot in self.slots.values_mut() {
            slot.waiting.retain(|waiting| is_there(&waiting.waiter));
        }
    }

    /// Records that a request has ended, and returns whether that has left its model idle.
    pub fn release(&mut self, id: ModelId, now: Instant) -> bool {
        let slot = self.slot(id);
        slot.users -= 1;
        slot.last_used = now;
        slot.users == 0
    }

    /// Records that a load has succeeded.
    pub fn loaded(&mut self, id: ModelId, model: Model, now: Instant) {
        let slot = self.slot(id);
        slot.is_loading = false;
        slot.model = Some(model);
        slot.keep_alive = slot.default_keep_alive;
        slot.last_used = now;
        slot.loads += 1;
    }

    /// Records that a load has failed, and returns the requests that waited for it.
    pub fn failed(&mut self, id: ModelId) -> Vec<Waiter> {
        let slot = self.slot(id);
        slot.is_loading = false;
        slot.waiting.drain(..).map(|waiting| waiting.waiter).collect()
    }

    /// Records that a load has found no room, and returns whether any loaded model is in its way.
    pub fn crowded_out(&mut self, wanted: ModelId, is_in_the_way: impl Fn(&Model) -> bool) -> bool {
        self.slot(wanted).is_loading = false;
        let holders = self.slots.iter().filter(|(_, slot)| slot.model.as_ref().is_some_and(&is_in_the_way));
        let in_the_way: Vec<ModelId> = holders.map(|(&id, _)| id).collect();
        self.shortage = (!in_the_way.is_empty()).then_some(Shortage { wanted, in_the_way });
        self.shortage.is_some()
    }

    /// Decides what to do, and records that it is being done.
    pub fn next_step(&mut self, now: Instant) -> Step<Model, Waiter> {
        let wanted = self.longest_awaited();
        let shortage = self.shortage.take().filter(|shortage| Some(shortage.wanted) == wanted);
        let victim = shortage.as_ref().and_then(|shortage| self.choose_victim(&shortage.in_the_way));
        for (&id, slot) in &mut self.slots {
            slot.is_draining = Some(id) == victim;
        }
        self.shortage = shortage;

        if let Some(step) = self.admit_to_a_loaded_model() {
            return step;
        }
        let must_go = |id: ModelId, slot: &Slot<Model, Waiter>| {
            (Some(id) == victim && slot.users == 0) || slot.expiry().is_some_and(|expiry| expiry <= now)
        };
        for (&id, slot) in &mut self.slots {
            if must_go(id, slot)
                && let Some(model) = slot.model.take()
            {
                self.shortage = None;
                return Step::Unload(id, model);
            }
        }
        if let Some(id) = wanted.filter(|_| victim.is_none()) {
            self.slot(id).is_loading = true;
            return Step::Load(id);
        }
        Step::Wait(self.slots.values().filter_map(Slot::expiry).min())
    }

    /// The model of the request that has waited longest.
    fn longest_awaited(&self) -> Option<ModelId> {
        let first_tickets = self.slots.iter().filter_map(|(&id, slot)| Some((slot.waiting.front()?.ticket, id)));
        first_tickets.min().map(|(_, id)| id)
    }

    /// An idle model if there is one; or else the one that is draining already, lest none ever finish.
    fn choose_victim(&self, candidates: &[ModelId]) -> Option<ModelId> {
        candidates.iter().copied().min_by_key(|id| {
            let slot = &self.slots[id];
            (slot.users > 0, !slot.is_draining, slot.last_used)
        })
    }

    fn admit_to_a_loaded_model(&mut self) -> Option<Step<Model, Waiter>> {
        let can_admit =
            |slot: &Slot<Model, Waiter>| slot.model.is_some() && !slot.is_draining && !slot.waiting.is_empty();
        let (&id, slot) = self.slots.iter_mut().find(|(_, slot)| can_admit(slot))?;
        let mut waiters = Vec::new();
        for waiting in mem::take(&mut slot.waiting) {
            slot.add_user(waiting.keep_alive);
            waiters.push(waiting.waiter);
        }
        Some(Step::Admit(id, slot.model.clone()?, waiters))
    }

    /// A slot is removed only while it is vacant, so the id of a request under way always has one.
    fn slot(&mut self, id: ModelId) -> &mut Slot<Model, Waiter> {
        self.slots.get_mut(&id).expect("a model in use has a slot")
    }
}

#[cfg(test)]
mod tests;
