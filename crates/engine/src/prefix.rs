//! The prefix cache: states that no sequence runs on, kept until their room is needed.
//!
//! Whole pages are never written again, so any number of sequences and prefixes share them. A page that is partly
//! filled has one holder, and passes to the sequence that continues it, or a part of it. Recurrent state is copied.
//!
//! A model that forgets can go on only from where a prefix ends, so its prefixes are checkpoints, and one conversation
//! leaves many. They are evicted by their [worth](Prefix::worth), and not by age alone.

use crate::{
    cache::{Cache, Held},
    scope::Origin,
};
use lowbeam_plan::{CacheKind, Executor, PAGE_TOKENS};
use std::cmp::Reverse;

/// A partly filled page loses its later tokens only to a prompt that shares so many of the earlier ones.
const LEAST_OF_PAGE: usize = 8;
/// How much less likely a checkpoint is to be needed once its conversation has gone on from it.
const PASSED_DISCOUNT: f32 = 16.0;

pub(crate) struct Prefix {
    tokens: Vec<u32>,
    held: Held,
    /// When it, or a prefix that continues it, was last used.
    used: u64,
    /// The length of the longest checkpoint that it continues: where a prompt would start without it.
    fallback: usize,
    /// Whether a later prompt has gone on from it, or past it.
    is_passed: bool,
    /// The prompts that have started from it.
    hits: u32,
}

impl Prefix {
    /// The tokens that a checkpoint saves, times a guess at how likely it is to be needed. The latest of a conversation
    /// is likely, as is that of a system prompt, and one from which several prompts have branched.
    fn worth(&self, age: u64) -> f32 {
        let is_likely = !self.is_passed || self.hits > 1 || self.held.len <= self.held.origin.scope.public_tokens;
        let discount = if is_likely { 1.0 } else { PASSED_DISCOUNT };
        (self.held.len - self.fallback) as f32 / discount / age as f32
    }

    /// Whether `tokens` begin with all of it, and may use it.
    fn leads_to(&self, tokens: &[u32], origin: &Origin) -> bool {
        self.held.len <= self.held.origin.shareable(origin) && tokens.starts_with(&self.tokens)
    }
}

/// What the prefix cache has for a prompt. It holds until the prefix cache changes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Found {
    at: usize,
    /// The tokens that need not run.
    pub len: usize,
    /// The most tokens that any prefix shares with it, even if the model cannot go on from there.
    pub shared: usize,
}

/// The start of the page that has `position`.
pub(crate) fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

/// The length of the common prefix, up to `most`.
pub(crate) fn common(a: &[u32], b: &[u32], most: usize) -> usize {
    let a = &a[..a.len().min(most)];
    let pages = a.chunks_exact(PAGE_TOKENS).zip(b.chunks_exact(PAGE_TOKENS)).take_while(|(a, b)| a == b).count();
    let whole = pages * PAGE_TOKENS;
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

impl Cache {
    pub fn find(&self, tokens: &[u32], origin: &Origin) -> Found {
        let mut found = Found::default();
        for (at, prefix) in self.prefixes.iter().enumerate() {
            let shareable = prefix.held.origin.shareable(origin);
            let shared = common(&prefix.tokens, tokens, shareable);
            let start = page_start(shared);
            let goes_back =
                !self.layout.recurrent && self.layout.first_window_page(start) >= prefix.held.window_pages.first;
            // Taking a page from another user would show whether their prompt ends in it.
            let branches = !self.layout.forgets()
                && shareable == usize::MAX
                && start == page_start(prefix.held.len)
                && shared >= start + LEAST_OF_PAGE;
            let len = if shared == prefix.held.len || branches { shared } else { start * usize::from(goes_back) };
            if len > found.len || (len == found.len && prefix.used >= self.prefixes[found.at].used) {
                (found.at, found.len) = (at, len);
            }
            found.shared = found.shared.max(shared);
        }
        found
    }

    /// The spare pages that a sequence of `len` tokens would take if it began with what was found.
    pub fn cost(&self, found: Found, len: usize) -> usize {
        let shared = self.prefixes.get(found.at).map_or(&[][..], |prefix| prefix.held.pages.held());
        let pinned = shared.iter().take(self.pages_for(found.len)).filter(|&&page| self.pins.has(page)).count();
        self.pages_for(len) - pinned
    }

    /// Gives a sequence what was just found.
    pub fn adopt(&mut self, found: Found, origin: Origin, device: &mut dyn Executor) -> Held {
        if found.len == 0 {
            return Held { origin, ..Held::default() };
        }
        let mut prefix = self.take_prefix(found.at);
        self.pass(&prefix.tokens[..found.len], &origin);
        let copy = (found.len == page_start(found.len)).then(|| self.share(&prefix.held, found.len, device));
        let held = match copy.flatten() {
            Some(held) => {
                prefix.hits += 1;
                prefix.is_passed = true;
                self.insert(prefix);
                held
            }
            None => {
                if !self.layout.forgets() {
                    self.publish(&prefix.tokens, &prefix.held, device);
                }
                Held { len: found.len, ..prefix.held }
            }
        };
        self.pins.add(held.pages.held());
        Held { origin, ..held }
    }

    /// Lets others start from the whole pages of a state, if there is a slot for its copy. If the model forgets, the
    /// state must end with a page.
    pub fn publish(&mut self, tokens: &[u32], held: &Held, device: &mut dyn Executor) {
        let len = page_start(held.len);
        if !self.renew(&tokens[..len], &held.origin)
            && let Some(shared) = self.share(held, len, device)
        {
            self.add_prefix(tokens, shared);
        }
    }

    /// Says whether the cache has these tokens already, and if so counts that as a use.
    pub fn renew(&mut self, tokens: &[u32], origin: &Origin) -> bool {
        let found = self.find(tokens, origin);
        if found.len > 0 && found.len == tokens.len() {
            self.clock += 1;
            self.prefixes[found.at].used = self.clock;
            self.prefixes[found.at].is_passed = false;
        }
        found.len == tokens.len()
    }

    pub fn add_prefix(&mut self, tokens: &[u32], held: Held) {
        let tokens = tokens[..held.len].to_vec();
        let is_covered = |old: &Prefix| old.leads_to(&tokens, &held.origin);
        while let Some(at) = self.prefixes.iter().position(|old| !self.layout.forgets() && is_covered(old)) {
            self.drop_prefix(at);
        }
        if self.prefixes.len() >= self.max_prefixes
            && let Some(at) = self.least_valuable(CacheKind::Slot)
        {
            self.drop_prefix(at);
        }
        self.insert(Prefix { tokens, held, used: 0, fallback: 0, is_passed: false, hits: 0 });
    }

    /// Gives up a prefix for want of this kind of memory, or only its last page where the rest stays of use.
    pub fn evict(&mut self, kind: CacheKind) -> bool {
        let Some(at) = self.least_valuable(kind) else { return false };
        let Prefix { tokens, held, .. } = &mut self.prefixes[at];
        if self.layout.forgets() || held.len <= PAGE_TOKENS {
            self.drop_prefix(at);
        } else {
            held.len = page_start(held.len - 1);
            held.pages.truncate(held.len, &mut self.pages);
            tokens.truncate(held.len);
        }
        true
    }

    pub fn clear_prefixes(&mut self) {
        std::mem::take(&mut self.prefixes).into_iter().for_each(|prefix| self.release(prefix.held));
    }

    fn least_valuable(&self, kind: CacheKind) -> Option<usize> {
        let prefixes = self.prefixes.iter().enumerate();
        let least = if self.layout.forgets() && kind != CacheKind::Page {
            // Ages that are short beside the time that it takes to replace all entries count alike.
            let worth = |prefix: &Prefix| prefix.worth(self.clock - prefix.used + self.prefixes.len() as u64);
            prefixes.min_by(|(_, a), (_, b)| worth(a).total_cmp(&worth(b)))
        } else {
            // Only the last checkpoint of a conversation has full pages of its own.
            prefixes.min_by_key(|(_, prefix)| (prefix.used, Reverse(prefix.held.len)))
        };
        least.map(|(at, _)| at)
    }

    /// Notes that a prompt goes on from these tokens.
    fn pass(&mut self, tokens: &[u32], origin: &Origin) {
        let checkpoints = self.prefixes.iter_mut().filter(|_| self.layout.forgets());
        checkpoints.filter(|prefix| prefix.leads_to(tokens, origin)).for_each(|prefix| prefix.is_passed = true);
    }

    fn insert(&mut self, mut new: Prefix) {
        self.clock += 1;
        new.used = self.clock;
        new.fallback = 0;
        for old in self.prefixes.iter_mut().filter(|_| self.layout.forgets()) {
            if old.leads_to(&new.tokens, &new.held.origin) {
                old.used = self.clock;
                new.fallback = new.fallback.max(old.held.len);
            } else if new.leads_to(&old.tokens, &old.held.origin) {
                old.fallback = old.fallback.max(new.held.len);
            }
        }
        self.prefixes.push(new);
    }

    fn take_prefix(&mut self, at: usize) -> Prefix {
        let taken = self.prefixes.swap_remove(at);
        for other in &mut self.prefixes {
            if other.fallback == taken.held.len && taken.leads_to(&other.tokens, &other.held.origin) {
                other.fallback = taken.fallback;
            }
        }
        taken
    }

    fn drop_prefix(&mut self, at: usize) {
        let prefix = self.take_prefix(at);
        self.release(prefix.held);
    }

    /// A second holder of the first `len` tokens of a state that the prefix cache does not have.
    fn share(&mut self, held: &Held, len: usize, device: &mut dyn Executor) -> Option<Held> {
        let slot = match held.slot {
            Some(from) => Some(self.copy_slot(from, device)?),
            None => None,
        };
        let mut window_pages = held.window_pages.share(len, &mut self.window_pages);
        window_pages.release_before(self.layout.first_window_page(len), &mut self.window_pages);
        let pages = held.pages.share(len, &mut self.pages);
        Some(Held { len, pages, window_pages, slot, origin: held.origin.clone() })
    }
}
