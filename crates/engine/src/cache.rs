//! Which pages and slots each running sequence holds. Integers only: the back end has the contents.
//!
//! Only full pages can run out. Window pages and slots suffice for every running sequence once the prefix cache has
//! given up its own.

use crate::{
    Layout,
    pool::{Pins, Pool, Table},
    prefix::Prefix,
};
use lowbeam_plan::{Capacity, PAGE_TOKENS, Span, Step};
use std::collections::VecDeque;

pub(crate) struct Cache {
    pub layout: Layout,
    pub pages: Pool,
    pub window_pages: Pool,
    pub slots: Pool,
    pub pins: Pins,
    /// Least recently used first.
    pub prefixes: VecDeque<Prefix>,
    pub max_prefixes: usize,
    /// Copies between slots, due in this order before the next step.
    pub copies: Vec<(u32, u32)>,
}

/// The state of a model after some tokens.
#[derive(Default)]
pub(crate) struct Held {
    pub len: usize,
    pub pages: Table,
    pub window_pages: Table,
    pub slot: Option<u32>,
    /// The id of the skill that made it, or 0.
    pub variant: u64,
}

impl Cache {
    pub fn new(layout: Layout, capacity: Capacity, max_prefixes: usize) -> Self {
        Self {
            layout,
            pages: Pool::new(capacity.pages),
            window_pages: Pool::new(capacity.window_pages),
            slots: Pool::new(capacity.slots),
            pins: Pins::default(),
            prefixes: VecDeque::new(),
            max_prefixes,
            copies: Vec::new(),
        }
    }

    /// The full pages that a sequence of `len` tokens has.
    pub fn pages_for(&self, len: usize) -> usize {
        if self.layout.full_attention { len.div_ceil(PAGE_TOKENS) } else { 0 }
    }

    /// The full pages that are free, or that only the prefix cache holds.
    pub fn spare_pages(&self) -> usize {
        self.pages.limit - self.pins.distinct
    }

    /// Takes full pages for `len` tokens, and says whether there were enough.
    pub fn reserve(&mut self, held: &mut Held, len: usize) -> bool {
        while held.pages.pages.len() < self.pages_for(len) {
            if self.spare_pages() == 0 {
                return false;
            }
            let page = self.take(|cache| &mut cache.pages);
            self.pins.add(&[page]);
            held.pages.pages.push(page);
        }
        true
    }

    /// Takes from a pool that running sequences have not used up.
    pub fn take(&mut self, pool: fn(&mut Self) -> &mut Pool) -> u32 {
        loop {
            if let Some(number) = pool(self).take() {
                return number;
            }
            assert!(self.evict(), "running sequences hold more of the cache than they can need");
        }
    }

    /// Adds `tokens`, whose full pages are reserved, to the step, with logits for the last `outputs` of them.
    pub fn add_span<'a>(
        &mut self,
        held: &mut Held,
        tokens: &[u32],
        outputs: usize,
        step: &'a mut Step,
    ) -> &'a mut Span {
        let end = held.len + tokens.len();
        while self.layout.window.is_some() && !held.window_pages.covers(end) {
            held.window_pages.pages.push(self.take(|cache| &mut cache.window_pages));
        }
        if self.layout.recurrent && held.slot.is_none() {
            held.slot = Some(self.take(|cache| &mut cache.slots));
        }
        let (tables, slot) = self.tables(held, end);
        step.push(tokens, held.len, tables, slot, outputs)
    }

    /// The page tables and the slot for a span that ends there.
    pub fn tables<'a>(&self, held: &'a Held, end: usize) -> ([&'a [u32]; 2], u32) {
        ([&held.pages.pages[..self.pages_for(end)], &held.window_pages.pages], held.slot.unwrap_or(0))
    }

    /// A new slot, which gets the state of this one before the next step.
    pub fn copy_slot(&mut self, from: u32) -> u32 {
        let to = self.take(|cache| &mut cache.slots);
        self.copies.push((from, to));
        to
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
        match tokens {
            Some(tokens) if !self.renew(&tokens[..held.len], held.variant) => self.add_prefix(tokens, held),
            _ => self.release(held),
        }
    }

    pub fn release(&mut self, mut held: Held) {
        held.pages.truncate(0, &mut self.pages);
        held.window_pages.truncate(0, &mut self.window_pages);
        held.slot.into_iter().for_each(|slot| self.slots.release(slot));
    }
}
