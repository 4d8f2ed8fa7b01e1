//! Pools of reference-counted pages and state slots, which get their memory from the device at first use.

use lowbeam_plan::{CacheKind, CacheMemory, Capacity, Error, Executor};

/// A pool for each [`CacheKind`].
pub(crate) struct Pools {
    /// The pages of full attention.
    pub pages: Pool,
    /// The pages of sliding-window attention.
    pub window_pages: Pool,
    /// The slots of recurrent state.
    pub state_slots: Pool,
    last_refusal: Option<Error>,
}

impl Pools {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            pages: Pool::new(capacity.pages),
            window_pages: Pool::new(capacity.window_pages),
            state_slots: Pool::new(capacity.slots),
            last_refusal: None,
        }
    }

    pub fn get_mut(&mut self, kind: CacheKind) -> &mut Pool {
        match kind {
            CacheKind::Page => &mut self.pages,
            CacheKind::WindowPage => &mut self.window_pages,
            CacheKind::Slot => &mut self.state_slots,
        }
    }

    /// Adds one free page or slot to a pool, and says whether its capacity and the device allowed that.
    pub fn grow(&mut self, kind: CacheKind, device: &mut dyn Executor) -> bool {
        let pool = self.get_mut(kind);
        if pool.allocated() >= pool.limit() {
            return false;
        }
        let number = pool.allocated() as u32;
        match device.allocate(kind, number) {
            Ok(()) => {
                pool.reference_counts.push(0);
                pool.free.push(number);
                true
            }
            Err(error) => {
                pool.is_refused = true;
                self.last_refusal = Some(error);
                false
            }
        }
    }

    /// Why the device last gave no more memory.
    pub fn last_refusal(&self) -> Option<&Error> {
        self.last_refusal.as_ref()
    }

    /// The bytes that the device has given, whether they are in use or not.
    pub fn allocated_bytes(&self, memory: CacheMemory) -> usize {
        self.pages.allocated() * memory.page
            + self.window_pages.allocated() * memory.window_page
            + self.state_slots.allocated() * memory.slot
    }
}

/// The numbers of the pages, or of the slots, of one kind. The device never takes memory back, so freed numbers are
/// used again before new ones.
pub(crate) struct Pool {
    /// The most numbers that it may come to have.
    capacity: usize,
    /// Whether the device has refused it more memory.
    is_refused: bool,
    /// There is a count for each number that has memory.
    reference_counts: Vec<u32>,
    /// The numbers whose count is 0. The one freed last is used first.
    free: Vec<u32>,
}

impl Pool {
    fn new(capacity: usize) -> Self {
        Self { capacity, is_refused: false, reference_counts: Vec::new(), free: Vec::new() }
    }

    /// How many numbers it can count on: its capacity, or after a refusal only those that it has.
    pub fn limit(&self) -> usize {
        if self.is_refused { self.allocated() } else { self.capacity }
    }

    /// How many numbers have memory, whether they are free or not.
    pub fn allocated(&self) -> usize {
        self.reference_counts.len()
    }

    /// How many numbers have a holder.
    pub fn used(&self) -> usize {
        self.allocated() - self.free.len()
    }

    pub fn lower_capacity(&mut self, capacity: usize) {
        self.capacity = self.capacity.min(capacity);
    }

    /// Lets it ask the device for memory again after a refusal.
    pub fn allow_growth(&mut self) {
        self.is_refused = false;
    }

    /// Takes a free number, with one reference.
    pub fn take_free(&mut self) -> Option<u32> {
        let number = self.free.pop()?;
        self.retain(number);
        Some(number)
    }

    pub fn retain(&mut self, number: u32) {
        self.reference_counts[number as usize] += 1;
    }

    pub fn release(&mut self, number: u32) {
        let count = &mut self.reference_counts[number as usize];
        *count -= 1;
        if *count == 0 {
            self.free.push(number);
        }
    }
}

/// The full-attention pages of running sequences: those that no eviction can free.
#[derive(Default)]
pub(super) struct PinnedPages {
    /// For each page, the number of running sequences that hold it.
    holders: Vec<u32>,
    distinct: usize,
}

impl PinnedPages {
    /// The number of pinned pages. A shared page counts once.
    pub fn len(&self) -> usize {
        self.distinct
    }

    pub fn contains(&self, page: u32) -> bool {
        self.holders.get(page as usize).is_some_and(|&holders| holders > 0)
    }

    pub fn pin(&mut self, pages: &[u32]) {
        for &page in pages {
            let page = page as usize;
            if page >= self.holders.len() {
                self.holders.resize(page + 1, 0);
            }
            if self.holders[page] == 0 {
                self.distinct += 1;
            }
            self.holders[page] += 1;
        }
    }

    pub fn unpin(&mut self, pages: &[u32]) {
        for &page in pages {
            let holders = &mut self.holders[page as usize];
            *holders -= 1;
            if *holders == 0 {
                self.distinct -= 1;
            }
        }
    }
}
