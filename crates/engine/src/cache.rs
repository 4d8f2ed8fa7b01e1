//! Which pages and slots each running sequence holds. Integers only: the back end has the contents.
//!
//! Whatever is taken comes from the free numbers first, then from new memory, and then from the prefix cache. If all
//! three fail, the scheduler must preempt.

use crate::{
    Layout,
    pool::{Pins, Pool, Table},
    prefix::Prefix,
    scope::Origin,
};
use lowbeam_plan::{CacheKind, Capacity, Error, Executor, PAGE_TOKENS, Span, Step};

pub(crate) struct Cache {
    pub layout: Layout,
    pub pages: Pool,
    pub window_pages: Pool,
    pub slots: Pool,
    pub pins: Pins,
    pub prefixes: Vec<Prefix>,
    pub max_prefixes: usize,
    /// Counts the uses of the prefix cache, by which its entries age.
    pub clock: u64,
    /// Copies between slots, due in this order before the next step.
    pub copies: Vec<(u32, u32)>,
    /// Why the device last gave no more memory.
    pub refusal: Option<Error>,
}

/// The state of a model after some tokens.
#[derive(Default)]
pub(crate) struct Held {
    pub len: usize,
    pub pages: Table,
    pub window_pages: Table,
    pub slot: Option<u32>,
    pub origin: Origin,
}

impl Cache {
    pub fn new(layout: Layout, capacity: Capacity, max_prefixes: usize) -> Self {
        Self {
            layout,
            pages: Pool::new(capacity.pages),
            window_pages: Pool::new(capacity.window_pages),
            slots: Pool::new(capacity.slots),
            pins: Pins::default(),
            prefixes: Vec::new(),
            max_prefixes,
            clock: 0,
            copies: Vec::new(),
            refusal: None,
        }
    }

    /// The full pages that a sequence of `len` tokens has.
    pub fn pages_for(&self, len: usize) -> usize {
        if self.layout.full_attention { len.div_ceil(PAGE_TOKENS) } else { 0 }
    }

    /// The full pages that are free, or that only the prefix cache holds.
    pub fn spare_pages(&self) -> usize {
        self.pages.limit() - self.pins.distinct
    }

    /// Lets the pools ask the device for memory again, which a neighbour may have given back.
    pub fn forget_refusals(&mut self) {
        for pool in [&mut self.pages, &mut self.window_pages, &mut self.slots] {
            pool.is_refused = false;
        }
    }

    /// Whether a sequence of `len` tokens would find its full pages if it ran alone.
    pub fn can_hold(&mut self, len: usize, device: &mut dyn Executor) -> bool {
        if self.pages_for(len) > self.pages.limit() {
            self.pages.is_refused = false;
            while self.pages.allocated() < self.pages_for(len) && self.grow(CacheKind::Page, device) {}
        }
        self.pages_for(len) <= self.pages.limit()
    }

    /// Takes full pages for `len` tokens, and says whether there were enough.
    pub fn reserve(&mut self, held: &mut Held, len: usize, device: &mut dyn Executor) -> bool {
        while held.pages.pages.len() < self.pages_for(len) {
            let page = (self.spare_pages() > 0).then(|| self.take(CacheKind::Page, device));
            let Some(page) = page.flatten() else { return false };
            self.pins.add(&[page]);
            held.pages.pages.push(page);
        }
        true
    }

    /// Takes the slot and the window pages for a span up to `end`, and returns the end that they allow.
    pub fn reserve_span(&mut self, held: &mut Held, end: usize, device: &mut dyn Executor) -> usize {
        if self.layout.recurrent && held.slot.is_none() {
            held.slot = self.take(CacheKind::Slot, device);
            if held.slot.is_none() {
                return held.len;
            }
        }
        while self.layout.window.is_some() && !held.window_pages.covers(end) {
            match self.take(CacheKind::WindowPage, device) {
                Some(page) => held.window_pages.pages.push(page),
                None => return held.window_pages.pages.len() * PAGE_TOKENS,
            }
        }
        end
    }

    /// Takes a page or a slot, unless running sequences hold all that there are.
    pub fn take(&mut self, kind: CacheKind, device: &mut dyn Executor) -> Option<u32> {
        loop {
            if let Some(number) = self.pool(kind).take() {
                return Some(number);
            }
            if !self.grow(kind, device) && !self.evict(kind) {
                return None;
            }
        }
    }

    /// Adds one free number to a pool, if its capacity and the device allow.
    pub fn grow(&mut self, kind: CacheKind, device: &mut dyn Executor) -> bool {
        let pool = self.pool(kind);
        if pool.allocated() >= pool.limit() {
            return false;
        }
        match device.allocate(kind, pool.allocated() as u32) {
            Ok(()) => {
                pool.add();
                true
            }
            Err(error) => {
                pool.is_refused = true;
                self.refusal = Some(error);
                false
            }
        }
    }

    fn pool(&mut self, kind: CacheKind) -> &mut Pool {
        match kind {
            CacheKind::Page => &mut self.pages,
            CacheKind::WindowPage => &mut self.window_pages,
            CacheKind::Slot => &mut self.slots,
        }
    }

    /// Adds `tokens`, whose pages and slot are reserved, to the step, with logits for the last `outputs` of them.
    pub fn add_span<'a>(&self, held: &Held, tokens: &[u32], outputs: usize, step: &'a mut Step) -> &'a mut Span {
        let (tables, slot) = self.tables(held, held.len + tokens.len());
        step.push(tokens, held.len, tables, slot, outputs)
    }

    /// The page tables and the slot for a span that ends there.
    pub fn tables<'a>(&self, held: &'a Held, end: usize) -> ([&'a [u32]; 2], u32) {
        let window_pages = &held.window_pages.pages;
        let window_pages = &window_pages[..window_pages.len().min(end.div_ceil(PAGE_TOKENS))];
        ([&held.pages.pages[..self.pages_for(end)], window_pages], held.slot.unwrap_or(0))
    }

    /// Another slot, which gets the state of this one before the next step. No prefix may hold `from`, or it might be
    /// evicted for its own copy.
    pub fn copy_slot(&mut self, from: u32, device: &mut dyn Executor) -> Option<u32> {
        let to = self.take(CacheKind::Slot, device)?;
        // A copy into it that is still due has lost its purpose, unless a later one reads it.
        if self.copies.iter().all(|&(source, _)| source != to) {
            self.copies.retain(|&(_, target)| target != to);
        }
        self.copies.push((from, to));
        Some(to)
    }

    /// Keeps `len` tokens of some that ran and were not committed. `state` has the recurrent state after them, unless
    /// its own slot has.
    pub fn go_back(&mut self, held: &mut Held, len: usize, state: Option<u32>) {
        held.window_pages.truncate(len, &mut self.window_pages);
        state.and_then(|slot| held.slot.replace(slot)).into_iter().for_each(|old| self.slots.release(old));
        self.commit(held, len);
    }

    /// Records that a span was submitted, and frees the window pages that no later token reads.
    pub fn commit(&mut self, held: &mut Held, end: usize) {
        held.len = end;
        held.window_pages.release_before(self.layout.first_window_page(end), &mut self.window_pages);
    }

    /// Takes back a running sequence's cache. With `tokens`, of which it has the first, the prefix cache gets it.
    pub fn give_back(&mut self, mut held: Held, tokens: Option<&[u32]>) {
        self.pins.remove(held.pages.held());
        held.pages.truncate(held.len, &mut self.pages);
        held.window_pages.truncate(held.len, &mut self.window_pages);
        match tokens {
            Some(tokens) if !self.renew(&tokens[..held.len], &held.origin) => self.add_prefix(tokens, held),
            _ => self.release(held),
        }
    }

    pub fn release(&mut self, mut held: Held) {
        held.pages.truncate(0, &mut self.pages);
        held.window_pages.truncate(0, &mut self.window_pages);
        held.slot.into_iter().for_each(|slot| self.slots.release(slot));
    }
}
