//! The KV cache manager: which pages and state slots each sequence and each cached prefix holds. It keeps only their
//! numbers; the back end has their contents.
//!
//! A page or a slot comes from the free list first, then from new memory on the device, and then from evicting a
//! prefix. If all three fail, the scheduler must preempt.
//!
//! Whole pages are never written again, so any number of sequences and prefixes share them. A page that is partly
//! filled has one holder, and passes to the sequence that continues it. Recurrent state is never shared, but copied.

mod block_table;
mod pool;
mod prefix_cache;

pub(crate) use block_table::{BlockTables, page_start};
pub(crate) use pool::Pools;
pub(crate) use prefix_cache::{PrefixMatch, common_prefix_len};

use crate::{Layout, scope::Origin};
use lowbeam_plan::{CacheKind, Capacity, Executor, PAGE_TOKENS, Step};
use pool::PinnedPages;
use prefix_cache::PrefixCache;

/// Hands out the KV cache and the recurrent states of one model.
pub(crate) struct KvCacheManager {
    layout: Layout,
    pools: Pools,
    pinned: PinnedPages,
    prefixes: PrefixCache,
    /// Copies between state slots as `(from, to)`, which are due in this order before the next step.
    state_copies: Vec<(u32, u32)>,
}

impl KvCacheManager {
    pub fn new(layout: Layout, capacity: Capacity, max_prefixes: usize) -> Self {
        Self {
            layout,
            pools: Pools::new(capacity),
            pinned: PinnedPages::default(),
            prefixes: PrefixCache::new(layout, max_prefixes),
            state_copies: Vec::new(),
        }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    /// The number of distinct full-attention pages that running sequences hold.
    pub fn pinned_pages(&self) -> usize {
        self.pinned.len()
    }

    /// The number of full-attention pages that are free, or that only the prefix cache holds.
    pub fn unpinned_pages(&self) -> usize {
        self.pools.pages.limit() - self.pinned.len()
    }

    /// Lowers the capacity of full-attention pages, before any is in use.
    pub fn limit_pages(&mut self, pages: usize) {
        self.pools.pages.lower_capacity(pages);
    }

    /// Lets the pools ask the device again for memory that it has refused. Another process may have freed some.
    pub fn retry_allocations(&mut self) {
        self.pools.pages.allow_growth();
        self.pools.window_pages.allow_growth();
        self.pools.state_slots.allow_growth();
    }

    /// Whether a sequence of `len` tokens would find its full-attention pages if it ran alone. If an earlier refusal is
    /// in the way, this asks the device again.
    pub fn could_hold_alone(&mut self, len: usize, device: &mut dyn Executor) -> bool {
        let needed = self.layout.pages_for(len);
        if needed > self.pools.pages.limit() {
            self.pools.pages.allow_growth();
            while self.pools.pages.allocated() < needed && self.pools.grow(CacheKind::Page, device) {}
        }
        needed <= self.pools.pages.limit()
    }

    /// Extends the full-attention block table to `len` tokens, and says whether there were enough pages.
    pub fn reserve_pages(&mut self, blocks: &mut BlockTables, len: usize, device: &mut dyn Executor) -> bool {
        while blocks.full.len() < self.layout.pages_for(len) {
            // Eviction could free nothing, and would only empty the prefix cache.
            if self.unpinned_pages() == 0 {
                return false;
            }
            let Some(page) = self.take(CacheKind::Page, device) else { return false };
            self.pinned.pin(&[page]);
            blocks.full.push(page);
        }
        true
    }

    /// Takes the state slot and the window pages for a span up to `end`. Returns the end that they allow, which is less
    /// if the memory ran out.
    pub fn reserve_span(&mut self, blocks: &mut BlockTables, end: usize, device: &mut dyn Executor) -> usize {
        if self.layout.recurrent && blocks.state_slot.is_none() {
            let Some(slot) = self.take_state_slot(device) else { return blocks.len };
            blocks.state_slot = Some(slot);
        }
        if self.layout.window.is_some() {
            while blocks.window.covered_tokens() < end {
                let Some(page) = self.take(CacheKind::WindowPage, device) else {
                    return blocks.window.covered_tokens();
                };
                blocks.window.push(page);
            }
        }
        end
    }

    pub fn take_state_slot(&mut self, device: &mut dyn Executor) -> Option<u32> {
        self.take(CacheKind::Slot, device)
    }

    pub fn release_state_slot(&mut self, slot: u32) {
        self.pools.state_slots.release(slot);
    }

    /// Takes a page or a state slot, unless running sequences hold all that there are.
    fn take(&mut self, kind: CacheKind, device: &mut dyn Executor) -> Option<u32> {
        loop {
            if let Some(number) = self.pools.get_mut(kind).take_free() {
                return Some(number);
            }
            if !self.pools.grow(kind, device) && !self.prefixes.evict(kind, &mut self.pools) {
                return None;
            }
        }
    }

    /// Takes a further slot, which gets a copy of the state in `source` before the next step. No cached prefix may hold
    /// `source`, or it might be evicted to make room for its own copy.
    pub fn copy_state(&mut self, source: u32, device: &mut dyn Executor) -> Option<u32> {
        let target = self.take_state_slot(device)?;
        // A copy into the slot that is still due has lost its purpose, unless another copy reads it.
        if self.state_copies.iter().all(|&(from, _)| from != target) {
            self.state_copies.retain(|&(_, to)| to != target);
        }
        self.state_copies.push((source, target));
        Some(target)
    }

    /// Gives the state copies that are due to the step that is about to be submitted.
    pub fn move_state_copies_to(&mut self, step: &mut Step) {
        step.state_copies.append(&mut self.state_copies);
    }

    /// Records that the tokens up to `end` have been submitted, and frees the window pages that no later token reads.
    pub fn commit(&mut self, blocks: &mut BlockTables, end: usize) {
        blocks.len = end;
        blocks.window.release_before(self.layout.first_window_page(end), &mut self.pools.window_pages);
    }

    /// Commits only the first `len` tokens, after draft tokens beyond them have run. `saved_state` is the slot with the
    /// recurrent state after `len` tokens, unless the sequence's own slot has that.
    pub fn roll_back(&mut self, blocks: &mut BlockTables, len: usize, saved_state: Option<u32>) {
        blocks.window.truncate(len, &mut self.pools.window_pages);
        if let Some(saved) = saved_state
            && let Some(overrun) = blocks.state_slot.replace(saved)
        {
            self.release_state_slot(overrun);
        }
        self.commit(blocks, len);
    }

    /// Takes back a running sequence's memory, and keeps what it has computed of `tokens` as a prefix.
    pub fn release_to_prefix_cache(&mut self, mut blocks: BlockTables, tokens: &[u32]) {
        self.unpin_and_trim(&mut blocks);
        if self.prefixes.refresh(&tokens[..blocks.len], &blocks.origin) {
            blocks.release(&mut self.pools);
        } else {
            self.prefixes.add(tokens, blocks, &mut self.pools);
        }
    }

    /// Takes back a running sequence's memory, and keeps nothing.
    pub fn discard(&mut self, mut blocks: BlockTables) {
        self.unpin_and_trim(&mut blocks);
        blocks.release(&mut self.pools);
    }

    /// Unpins the pages of a sequence that stops running, and frees those that it had reserved and not filled.
    fn unpin_and_trim(&mut self, blocks: &mut BlockTables) {
        self.pinned.unpin(blocks.full.live_pages());
        blocks.full.truncate(blocks.len, &mut self.pools.pages);
        blocks.window.truncate(blocks.len, &mut self.pools.window_pages);
    }

    /// Finds the cached prefix that saves the most of `tokens`.
    pub fn find_prefix(&self, tokens: &[u32], origin: &Origin) -> PrefixMatch {
        self.prefixes.find(tokens, origin)
    }

    /// The number of pages, unpinned so far, that a sequence of `len` tokens would pin if it started from a prefix.
    pub fn pages_to_pin(&self, found: PrefixMatch, len: usize) -> usize {
        let reused = self.prefixes.pages_of(found).iter().take(self.layout.pages_for(found.len));
        let pinned_already = reused.filter(|&&page| self.pinned.contains(page)).count();
        self.layout.pages_for(len) - pinned_already
    }

    /// Makes the block tables of a sequence that starts from a prefix that was just found.
    ///
    /// A match of whole pages is shared, and stays in the prefix cache. The sequence takes the prefix itself if the
    /// match ends within a page, or if there is no slot for a copy of its state.
    pub fn adopt(&mut self, found: PrefixMatch, origin: Origin, device: &mut dyn Executor) -> BlockTables {
        // While the prefix is out of the cache, making room for a copy of its state cannot evict it.
        let Some(prefix) = self.prefixes.take_match(found, &origin) else {
            return BlockTables { origin, ..BlockTables::default() };
        };
        let blocks = if found.len.is_multiple_of(PAGE_TOKENS)
            && let Some(shared) = self.share(&prefix.blocks, found.len, device)
        {
            self.prefixes.put_back_after_hit(prefix);
            shared
        } else {
            if !self.layout.needs_checkpoints() {
                // Others can still use its whole pages.
                self.publish(&prefix.tokens, &prefix.blocks, device);
            }
            prefix.blocks
        };
        self.pinned.pin(blocks.full.live_pages());
        BlockTables { len: found.len, origin, ..blocks }
    }

    /// Lets others start from the whole pages of a sequence that goes on, unless there is no slot for a copy of its
    /// state. If the model needs checkpoints, the sequence must be at a page boundary.
    pub fn publish(&mut self, tokens: &[u32], blocks: &BlockTables, device: &mut dyn Executor) {
        self.publish_first(page_start(blocks.len), tokens, blocks, device);
    }

    /// Does so for the tokens before a page boundary. The block tables must still have the window before that, and any
    /// recurrent state must be the one there.
    pub fn publish_first(&mut self, len: usize, tokens: &[u32], blocks: &BlockTables, device: &mut dyn Executor) {
        if !self.prefixes.refresh(&tokens[..len], &blocks.origin)
            && let Some(shared) = self.share(blocks, len, device)
        {
            self.prefixes.add(tokens, shared, &mut self.pools);
        }
    }

    /// Makes a second holder of the first `len` tokens of `blocks`, which must not be in the prefix cache. Returns
    /// `None` if there is no slot for a copy of the recurrent state.
    fn share(&mut self, blocks: &BlockTables, len: usize, device: &mut dyn Executor) -> Option<BlockTables> {
        let state_slot = match blocks.state_slot {
            Some(source) => Some(self.copy_state(source, device)?),
            None => None,
        };
        let mut window = blocks.window.share(len, &mut self.pools.window_pages);
        window.release_before(self.layout.first_window_page(len), &mut self.pools.window_pages);
        let full = blocks.full.share(len, &mut self.pools.pages);
        Some(BlockTables { len, full, window, state_slot, origin: blocks.origin.clone() })
    }

    pub fn clear_prefixes(&mut self) {
        self.prefixes.clear(&mut self.pools);
    }

    /// Drops the prefixes and the state copies that are due, after the device has failed and all sequences have ended.
    pub fn discard_contents(&mut self) {
        self.clear_prefixes();
        self.state_copies.clear();
    }
}
