//! Reference-counted numbers, of pages or of state slots, and tables of pages.

use lowbeam_plan::PAGE_TOKENS;

/// Numbers that the device has given memory to. It never takes that back, so freed numbers go out before new ones.
pub(crate) struct Pool {
    /// The most numbers that it may come to have.
    pub capacity: usize,
    /// Whether the device has refused it more memory.
    pub is_refused: bool,
    counts: Vec<u32>,
    free: Vec<u32>,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, is_refused: false, counts: Vec::new(), free: Vec::new() }
    }

    /// The numbers that it can count on.
    pub fn limit(&self) -> usize {
        if self.is_refused { self.allocated() } else { self.capacity }
    }

    /// The numbers that have memory, whether they are free or not.
    pub fn allocated(&self) -> usize {
        self.counts.len()
    }

    /// Adds the next number, which now has memory.
    pub fn add(&mut self) {
        self.free.push(self.counts.len() as u32);
        self.counts.push(0);
    }

    pub fn take(&mut self) -> Option<u32> {
        let number = self.free.pop()?;
        self.retain(number);
        Some(number)
    }

    pub fn retain(&mut self, number: u32) {
        self.counts[number as usize] += 1;
    }

    pub fn release(&mut self, number: u32) {
        self.counts[number as usize] -= 1;
        if self.counts[number as usize] == 0 {
            self.free.push(number);
        }
    }

    pub fn used(&self) -> usize {
        self.counts.len() - self.free.len()
    }
}

/// Entry `i` is the page of the positions from `i · PAGE_TOKENS`. Those before `first` have been given back.
#[derive(Default)]
pub(crate) struct Table {
    pub pages: Vec<u32>,
    pub first: usize,
}

impl Table {
    /// The pages that it has not given back.
    pub fn held(&self) -> &[u32] {
        &self.pages[self.first..]
    }

    pub fn covers(&self, len: usize) -> bool {
        self.pages.len() * PAGE_TOKENS >= len
    }

    pub fn truncate(&mut self, len: usize, pool: &mut Pool) {
        let keep = len.div_ceil(PAGE_TOKENS).min(self.pages.len());
        self.pages[keep.max(self.first)..].iter().rev().for_each(|&page| pool.release(page));
        self.pages.truncate(keep);
        self.first = self.first.min(keep);
    }

    pub fn release_before(&mut self, first: usize, pool: &mut Pool) {
        self.pages[self.first..first].iter().for_each(|&page| pool.release(page));
        self.first = first;
    }

    /// A second table of the first `len` positions.
    pub fn share(&self, len: usize, pool: &mut Pool) -> Self {
        let keep = len.div_ceil(PAGE_TOKENS).min(self.pages.len());
        let shared = Self { pages: self.pages[..keep].to_vec(), first: self.first.min(keep) };
        shared.held().iter().for_each(|&page| pool.retain(page));
        shared
    }
}

/// Counts the distinct pages of running sequences: those that no eviction can free.
#[derive(Default)]
pub(crate) struct Pins {
    counts: Vec<u32>,
    pub distinct: usize,
}

impl Pins {
    pub fn has(&self, page: u32) -> bool {
        self.counts.get(page as usize).is_some_and(|&count| count > 0)
    }

    pub fn add(&mut self, pages: &[u32]) {
        for &page in pages {
            self.distinct += usize::from(!self.has(page));
            self.counts.resize(self.counts.len().max(page as usize + 1), 0);
            self.counts[page as usize] += 1;
        }
    }

    pub fn remove(&mut self, pages: &[u32]) {
        for &page in pages {
            self.counts[page as usize] -= 1;
            self.distinct -= usize::from(!self.has(page));
        }
    }
}
