//! The prefix cache: states that no sequence runs on, kept until their room is needed.
//!
//! Whole pages are never written again, so any number of sequences and prefixes share them. A page that is partly
//! filled has one holder, and passes to the sequence that continues it, or a part of it. Recurrent state is copied.

use crate::cache::{Cache, Held};
use lowbeam_plan::PAGE_TOKENS;

/// A partly filled page loses its later tokens only to a prompt that shares so many of the earlier ones.
const LEAST_OF_PAGE: usize = 8;

pub(crate) struct Prefix {
    tokens: Vec<u32>,
    held: Held,
}

/// What the prefix cache has for a prompt.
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

/// The length of the common prefix.
pub(crate) fn common(a: &[u32], b: &[u32]) -> usize {
    let pages = a.chunks_exact(PAGE_TOKENS).zip(b.chunks_exact(PAGE_TOKENS)).take_while(|(a, b)| a == b).count();
    let whole = pages * PAGE_TOKENS;
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}

impl Cache {
    pub fn find(&self, tokens: &[u32], variant: u64) -> Found {
        let mut found = Found::default();
        for (at, prefix) in self.prefixes.iter().enumerate().filter(|(_, prefix)| prefix.held.variant == variant) {
            let shared = common(&prefix.tokens, tokens);
            let start = page_start(shared);
            let goes_back =
                !self.layout.recurrent && self.layout.first_window_page(start) >= prefix.held.window_pages.first;
            let branches =
                !self.layout.forgets() && start == page_start(prefix.held.len) && shared >= start + LEAST_OF_PAGE;
            let len = if shared == prefix.held.len || branches { shared } else { start * usize::from(goes_back) };
            if len >= found.len {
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
    pub fn adopt(&mut self, found: Found, variant: u64) -> Held {
        let Some(prefix) = (found.len > 0).then(|| self.prefixes.remove(found.at)).flatten() else {
            return Held { variant, ..Held::default() };
        };
        let held = if found.len == page_start(found.len) {
            let held = self.share(&prefix.held, found.len);
            self.prefixes.push_back(prefix);
            held
        } else {
            if !self.layout.forgets() {
                self.publish(&prefix.tokens, &prefix.held);
            }
            Held { len: found.len, ..prefix.held }
        };
        self.pins.add(held.pages.held());
        held
    }

    /// Lets others start from the whole pages of a state. If the model forgets, the state must end with a page.
    pub fn publish(&mut self, tokens: &[u32], held: &Held) {
        let len = page_start(held.len);
        if !self.renew(&tokens[..len], held.variant) {
            let shared = self.share(held, len);
            self.add_prefix(tokens, shared);
        }
    }

    /// Says whether the cache has these tokens already, and if so counts that as a use.
    pub fn renew(&mut self, tokens: &[u32], variant: u64) -> bool {
        let found = self.find(tokens, variant);
        if found.len > 0 && found.len == tokens.len() {
            self.prefixes.make_contiguous()[found.at..].rotate_left(1);
        }
        found.len == tokens.len()
    }

    pub fn add_prefix(&mut self, tokens: &[u32], held: Held) {
        let tokens = tokens[..held.len].to_vec();
        let covered = |old: &Prefix| old.held.variant == held.variant && tokens.starts_with(&old.tokens);
        while let Some(at) = self.prefixes.iter().position(|old| !self.layout.forgets() && covered(old)) {
            self.drop_prefix(at);
        }
        if self.prefixes.len() >= self.max_prefixes {
            self.drop_prefix(0);
        }
        self.prefixes.push_back(Prefix { tokens, held });
    }

    /// Gives up the least recently used prefix, or only its last page where the rest stays of use.
    pub fn evict(&mut self) -> bool {
        let Some(Prefix { tokens, held }) = self.prefixes.front_mut() else { return false };
        if self.layout.forgets() || held.len <= PAGE_TOKENS {
            self.drop_prefix(0);
        } else {
            held.len = page_start(held.len - 1);
            held.pages.truncate(held.len, &mut self.pages);
            tokens.truncate(held.len);
        }
        true
    }

    pub fn clear_prefixes(&mut self) {
        while !self.prefixes.is_empty() {
            self.drop_prefix(0);
        }
    }

    fn drop_prefix(&mut self, at: usize) {
        self.prefixes.remove(at).into_iter().for_each(|prefix| self.release(prefix.held));
    }

    fn share(&mut self, held: &Held, len: usize) -> Held {
        let slot = held.slot.map(|from| self.copy_slot(from));
        let mut window_pages = held.window_pages.share(len, &mut self.window_pages);
        window_pages.release_before(self.layout.first_window_page(len), &mut self.window_pages);
        Held { len, pages: held.pages.share(len, &mut self.pages), window_pages, slot, variant: held.variant }
    }
}
