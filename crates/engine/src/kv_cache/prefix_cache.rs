//! The prefix cache: what sequences have computed and left behind, kept until its room is needed.
//!
//! With full attention alone, a prompt can start from any page boundary of a prefix. The least recently used prefix is
//! evicted first, a page at a time from its end.
//!
//! A model with a sliding window or a recurrent state can go on only from where a prefix ends. Its prefixes are *state
//! checkpoints*, and one conversation leaves many. They are evicted by their [worth](Prefix::worth), not by age alone.

use super::{
    block_table::{BlockTables, page_start},
    pool::Pools,
};
use crate::{Layout, scope::Origin};
use lowbeam_plan::{CacheKind, PAGE_TOKENS};
use std::cmp::Reverse;

/// A partly filled page loses its later tokens only to a prompt that shares at least this many of the earlier ones.
const MIN_TOKENS_TO_TAKE_PAGE: usize = 8;
/// How much less likely a checkpoint is to be needed once its conversation has gone past it.
const PASSED_DISCOUNT: f32 = 16.0;

/// An entry of the prefix cache.
pub(super) struct Prefix {
    /// There are exactly `blocks.len` of them.
    pub tokens: Vec<u32>,
    pub blocks: BlockTables,
    /// The cache's clock when this, or a checkpoint that continues it, was last used.
    last_used: u64,
    /// The length of the longest checkpoint that it continues. A prompt would start there if this one were gone.
    fallback_len: usize,
    /// Whether a later prompt has gone on from it, or past it.
    is_passed: bool,
    /// The number of prompts that have started from it.
    hits: u32,
}

impl Prefix {
    fn len(&self) -> usize {
        self.blocks.len
    }

    /// The tokens that a checkpoint saves, times an estimate of how likely it is to be needed. The latest of a
    /// conversation is likely, as is that of a system prompt, and one from which several prompts have branched.
    fn worth(&self, age: u64) -> f32 {
        let is_system_prompt = self.len() <= self.blocks.origin.scope.public_tokens;
        let is_likely = !self.is_passed || self.hits > 1 || is_system_prompt;
        let discount = if is_likely { 1.0 } else { PASSED_DISCOUNT };
        (self.len() - self.fallback_len) as f32 / discount / age as f32
    }

    /// Whether `tokens` begin with all of it, and their origin may use it.
    fn is_prefix_of(&self, tokens: &[u32], origin: &Origin) -> bool {
        let is_allowed = self.blocks.origin.sharing_limit(origin).is_none_or(|limit| self.len() <= limit);
        is_allowed && tokens.starts_with(&self.tokens)
    }

    fn is_continued_by(&self, other: &Self) -> bool {
        self.is_prefix_of(&other.tokens, &other.blocks.origin)
    }
}

/// What the prefix cache has for a prompt. It is valid until the prefix cache changes.
#[derive(Clone, Copy, Default)]
pub(crate) struct PrefixMatch {
    /// The index of the entry to start from, if any saves a token.
    entry: Option<usize>,
    /// The number of tokens that need not run.
    pub len: usize,
    /// The most tokens that any entry has in common with the prompt, even if the model cannot go on from there.
    pub longest_common: usize,
}

/// The number of tokens at the start of `a` and `b` that are the same, up to `limit` if there is one.
pub(crate) fn common_prefix_len(a: &[u32], b: &[u32], limit: Option<usize>) -> usize {
    let a = limit.map_or(a, |limit| &a[..a.len().min(limit)]);
    // Whole pages are compared first, which is faster than going token by token.
    let pages = a.chunks_exact(PAGE_TOKENS).zip(b.chunks_exact(PAGE_TOKENS));
    let in_whole_pages = PAGE_TOKENS * pages.take_while(|(a, b)| a == b).count();
    let rest = a[in_whole_pages..].iter().zip(&b[in_whole_pages..]);
    in_whole_pages + rest.take_while(|(a, b)| a == b).count()
}

/// A short list of prefixes, which a search goes through one by one.
pub(super) struct PrefixCache {
    layout: Layout,
    entries: Vec<Prefix>,
    max_entries: usize,
    /// Counts the uses of the cache, by which its entries age.
    clock: u64,
}

impl PrefixCache {
    pub fn new(layout: Layout, max_entries: usize) -> Self {
        Self { layout, entries: Vec::new(), max_entries, clock: 0 }
    }

    /// Finds the entry that saves the most of `tokens`, and among equals the most recently used.
    pub fn find(&self, tokens: &[u32], origin: &Origin) -> PrefixMatch {
        let mut best = PrefixMatch::default();
        for (index, prefix) in self.entries.iter().enumerate() {
            let limit = prefix.blocks.origin.sharing_limit(origin);
            let common = common_prefix_len(&prefix.tokens, tokens, limit);
            let len = self.reusable_len(prefix, common, origin);
            let is_better = match best.entry {
                Some(entry) if len == best.len => prefix.last_used >= self.entries[entry].last_used,
                _ => len > best.len,
            };
            if is_better {
                best.entry = Some(index);
                best.len = len;
            }
            best.longest_common = best.longest_common.max(common);
        }
        best
    }

    /// The number of tokens that a prompt can skip if it has `common` tokens in common with a prefix.
    fn reusable_len(&self, prefix: &Prefix, common: usize, origin: &Origin) -> usize {
        let boundary = page_start(common);
        // A prompt may take over a partly filled page and overwrite its end. Taking it from another user would show
        // whether their prompt ends in that page.
        let takes_last_page = !self.layout.needs_checkpoints()
            && prefix.blocks.origin.limit_but_for_images(origin).is_none()
            && boundary == page_start(prefix.len())
            && common >= boundary + MIN_TOKENS_TO_TAKE_PAGE;
        if common == prefix.len() || takes_last_page {
            return common;
        }
        let has_window_pages = self.layout.first_window_page(boundary) >= prefix.blocks.window.first_live();
        let can_go_back = !self.layout.recurrent && has_window_pages;
        if can_go_back { boundary } else { 0 }
    }

    /// The full-attention pages of the entry that was found.
    pub fn pages_of(&self, found: PrefixMatch) -> &[u32] {
        found.entry.map_or(&[], |entry| self.entries[entry].blocks.full.live_pages())
    }

    /// Takes out the entry that was found, for a prompt to start from. The checkpoints before it count as passed.
    pub fn take_match(&mut self, found: PrefixMatch, origin: &Origin) -> Option<Prefix> {
        let taken = self.remove(found.entry?);
        if self.layout.needs_checkpoints() {
            for checkpoint in &mut self.entries {
                if checkpoint.is_prefix_of(&taken.tokens[..found.len], origin) {
                    checkpoint.is_passed = true;
                }
            }
        }
        Some(taken)
    }

    /// Returns an entry from [`take_match`](Self::take_match), once the prompt has got a share of it.
    pub fn put_back_after_hit(&mut self, mut prefix: Prefix) {
        prefix.hits += 1;
        prefix.is_passed = true;
        self.insert(prefix);
    }

    /// Says whether the cache has all of these tokens already, and if so counts that as a use of their entry.
    pub fn refresh(&mut self, tokens: &[u32], origin: &Origin) -> bool {
        let found = self.find(tokens, origin);
        if found.len < tokens.len() {
            return false;
        }
        if let Some(entry) = found.entry {
            self.clock += 1;
            self.entries[entry].last_used = self.clock;
            self.entries[entry].is_passed = false;
        }
        true
    }

    /// Adds an entry for the first `blocks.len` of `tokens`.
    pub fn add(&mut self, tokens: &[u32], blocks: BlockTables, pools: &mut Pools) {
        let tokens = tokens[..blocks.len].to_vec();
        let new = Prefix { tokens, blocks, last_used: 0, fallback_len: 0, is_passed: false, hits: 0 };
        if !self.layout.needs_checkpoints() {
            // The new entry serves every prompt that its own prefixes would.
            while let Some(index) = self.entries.iter().position(|old| old.is_continued_by(&new)) {
                self.remove(index).blocks.release(pools);
            }
        }
        if self.entries.len() >= self.max_entries
            && let Some(index) = self.least_valuable()
        {
            self.remove(index).blocks.release(pools);
        }
        self.insert(new);
    }

    /// Gives up an entry for want of one kind of memory, or only its last page where the rest stays of use. Says
    /// whether there was an entry. What it held may be shared, and so may not have become free.
    pub fn evict(&mut self, kind: CacheKind, pools: &mut Pools) -> bool {
        let victim = match kind {
            // Only the last checkpoint of a conversation has full-attention pages of its own, so worth is no guide.
            CacheKind::Page => self.least_recently_used(),
            CacheKind::WindowPage | CacheKind::Slot => self.least_valuable(),
        };
        let Some(index) = victim else { return false };
        let prefix = &mut self.entries[index];
        if self.layout.needs_checkpoints() || prefix.len() <= PAGE_TOKENS {
            self.remove(index).blocks.release(pools);
        } else {
            let len = page_start(prefix.len() - 1);
            prefix.tokens.truncate(len);
            prefix.blocks.len = len;
            prefix.blocks.full.truncate(len, &mut pools.pages);
        }
        true
    }

    pub fn clear(&mut self, pools: &mut Pools) {
        for prefix in self.entries.drain(..) {
            prefix.blocks.release(pools);
        }
    }

    /// Among entries that were last used together, this is the longest.
    fn least_recently_used(&self) -> Option<usize> {
        let entries = self.entries.iter().enumerate();
        let (index, _) = entries.min_by_key(|(_, prefix)| (prefix.last_used, Reverse(prefix.len())))?;
        Some(index)
    }

    /// The checkpoint of least worth, or the least recently used entry if the model needs no checkpoints.
    fn least_valuable(&self) -> Option<usize> {
        if !self.layout.needs_checkpoints() {
            return self.least_recently_used();
        }
        // With this added, ages that are short beside the time that it takes to replace all entries count alike.
        let base_age = self.entries.len() as u64;
        let worths = self.entries.iter().map(|prefix| prefix.worth(self.clock - prefix.last_used + base_age));
        let (index, _) = worths.enumerate().min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        Some(index)
    }

    /// Adds an entry as the most recently used, and links it with the checkpoints before and after it.
    fn insert(&mut self, mut new: Prefix) {
        self.clock += 1;
        new.last_used = self.clock;
        new.fallback_len = 0;
        if self.layout.needs_checkpoints() {
            for old in &mut self.entries {
                if old.is_continued_by(&new) {
                    old.last_used = self.clock;
                    new.fallback_len = new.fallback_len.max(old.len());
                } else if new.is_continued_by(old) {
                    old.fallback_len = old.fallback_len.max(new.len());
                }
            }
        }
        self.entries.push(new);
    }

    /// Takes out an entry, which keeps its memory. The checkpoints that fell back to it now fall back to where it did.
    fn remove(&mut self, index: usize) -> Prefix {
        let removed = self.entries.swap_remove(index);
        for other in &mut self.entries {
            if other.fallback_len == removed.len() && removed.is_continued_by(other) {
                other.fallback_len = removed.fallback_len;
            }
        }
        removed
    }
}
