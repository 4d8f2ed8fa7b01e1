//! Which pages and slots each sequence holds. Integers only: the back end has the contents.

use crate::{Layout, Result, Usage, pool::Pool};
use lowbeam_plan::{Capacity, PAGE_TOKENS, Step};

pub(crate) struct Cache {
    pub layout: Layout,
    pages: Pool,
    window_pages: Pool,
    slots: Pool,
}

/// One sequence's share of the cache.
#[derive(Default)]
pub(crate) struct Held {
    /// The positions that the cache has.
    len: usize,
    pages: Table,
    window_pages: Table,
    slot: Option<u32>,
    snapshot: Option<Snapshot>,
    /// A copy between `slot` and the snapshot's, due before the sequence's next span.
    copy: Option<(u32, u32)>,
}

/// The state at an earlier position, as far as the sequence itself would lose it. It shares its last page with the
/// sequence, which writes only the positions after it.
struct Snapshot {
    len: usize,
    window_pages: Table,
    slot: Option<u32>,
}

/// Entry `i` is the page of the positions from `i · PAGE_TOKENS`. Those before `first` have been given back.
#[derive(Default)]
struct Table {
    pages: Vec<u32>,
    first: usize,
}

impl Table {
    fn cover(&mut self, len: usize, pool: &mut Pool) -> Result<()> {
        while self.pages.len() * PAGE_TOKENS < len {
            self.pages.push(pool.take()?);
        }
        Ok(())
    }

    fn truncate(&mut self, len: usize, pool: &mut Pool) {
        let keep = len.div_ceil(PAGE_TOKENS).min(self.pages.len());
        self.pages[keep.max(self.first)..].iter().rev().for_each(|&page| pool.release(page));
        self.pages.truncate(keep);
        self.first = self.first.min(keep);
    }

    fn release_before(&mut self, first: usize, pool: &mut Pool) {
        self.pages[self.first..first].iter().for_each(|&page| pool.release(page));
        self.first = first;
    }

    fn share(&self, pool: &mut Pool) -> Self {
        self.pages[self.first..].iter().for_each(|&page| pool.retain(page));
        Self { pages: self.pages.clone(), first: self.first }
    }
}

impl Held {
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Cache {
    pub fn new(layout: Layout, capacity: Capacity) -> Self {
        Self {
            layout,
            pages: Pool::new("page", capacity.pages),
            window_pages: Pool::new("window page", capacity.window_pages),
            slots: Pool::new("state slot", capacity.slots),
        }
    }

    pub fn usage(&self) -> Usage {
        Usage { pages: self.pages.used(), window_pages: self.window_pages.used(), slots: self.slots.used() }
    }

    /// Takes room for `tokens` and adds them to the step, with logits for the last `outputs` of them.
    pub fn add_span(&mut self, held: &mut Held, tokens: &[u32], outputs: usize, step: &mut Step) -> Result<()> {
        let end = held.len + tokens.len();
        if self.layout.full_attention {
            held.pages.cover(end, &mut self.pages)?;
        }
        if self.layout.window.is_some() {
            held.window_pages.cover(end, &mut self.window_pages)?;
        }
        if self.layout.recurrent && held.slot.is_none() {
            held.slot = Some(self.slots.take()?);
        }
        step.state_copies.extend(held.copy);
        step.push(tokens, held.len, [&held.pages.pages, &held.window_pages.pages], held.slot.unwrap_or(0), outputs);
        Ok(())
    }

    /// Gives back the pages of a span that did not run.
    pub fn withdraw(&mut self, held: &mut Held) {
        held.pages.truncate(held.len, &mut self.pages);
        held.window_pages.truncate(held.len, &mut self.window_pages);
    }

    /// Records that a span was submitted, and frees the window pages that no later token reads.
    pub fn commit(&mut self, held: &mut Held, end: usize) {
        (held.len, held.copy) = (end, None);
        held.window_pages.release_before(self.layout.first_window_page(end), &mut self.window_pages);
    }

    /// Makes the present position one that [`rewind`](Self::rewind) can return to, in place of the last such.
    pub fn snapshot(&mut self, held: &mut Held) -> Result<()> {
        if held.snapshot.as_ref().is_some_and(|snapshot| snapshot.len == held.len) {
            return Ok(());
        }
        self.drop_snapshot(held);
        let slot = held.slot.map(|_| self.slots.take()).transpose()?;
        held.copy = held.slot.zip(slot);
        let window_pages = held.window_pages.share(&mut self.window_pages);
        held.snapshot = Some(Snapshot { len: held.len, window_pages, slot });
        Ok(())
    }

    /// Returns to the latest position, at most `len`, from which the model can go on.
    pub fn rewind(&mut self, held: &mut Held, len: usize) {
        if len >= held.len {
            return;
        }
        if held.snapshot.as_ref().is_some_and(|snapshot| snapshot.len > len) {
            self.drop_snapshot(held);
        }
        if !self.layout.recurrent && self.layout.first_window_page(len) >= held.window_pages.first {
            held.len = len;
            held.window_pages.truncate(len, &mut self.window_pages);
        } else if let Some(snapshot) = &held.snapshot {
            held.len = snapshot.len;
            held.window_pages.truncate(0, &mut self.window_pages);
            held.window_pages = snapshot.window_pages.share(&mut self.window_pages);
            held.copy = snapshot.slot.zip(held.slot);
        } else {
            self.clear(held);
        }
        held.pages.truncate(held.len, &mut self.pages);
    }

    pub fn clear(&mut self, held: &mut Held) {
        self.drop_snapshot(held);
        held.pages.truncate(0, &mut self.pages);
        held.window_pages.truncate(0, &mut self.window_pages);
        held.slot.take().into_iter().for_each(|slot| self.slots.release(slot));
        held.len = 0;
    }

    fn drop_snapshot(&mut self, held: &mut Held) {
        if let Some(mut snapshot) = held.snapshot.take() {
            snapshot.window_pages.truncate(0, &mut self.window_pages);
            snapshot.slot.into_iter().for_each(|slot| self.slots.release(slot));
            held.copy = None;
        }
    }
}
