//! A device whose logits are a hash of all that a token reads from the KV cache and the recurrent state. So any wrong
//! page, slot, skill or image changes them. It also checks that steps keep to the capacity and the allocated memory.

use super::LOGITS;
use lowbeam_engine::{Layout, Limits};
use lowbeam_plan::{
    CacheKind, CacheMemory, Capacity, Executor, PAGE_TOKENS, Result, Skill, Span, Step, Ticket, ensure,
};
use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

/// This token makes the logits NaN wherever attention sees it. It has no logit, so it is never sampled.
pub const POISON: u32 = 8;
/// This token makes its step fail.
pub const FAULT: u32 = 9;

/// A number for each [`CacheKind`].
#[derive(Clone, Copy, Default)]
pub struct UnitCounts {
    pub pages: usize,
    pub window_pages: usize,
    pub slots: usize,
}

impl UnitCounts {
    fn get_mut(&mut self, kind: CacheKind) -> &mut usize {
        match kind {
            CacheKind::Page => &mut self.pages,
            CacheKind::WindowPage => &mut self.window_pages,
            CacheKind::Slot => &mut self.slots,
        }
    }
}

/// The device's memory, which a test can shrink and grow as another process would.
#[derive(Default)]
pub struct DeviceMemory {
    /// Allocations beyond this are refused.
    pub limit: Option<UnitCounts>,
    pub allocated: UnitCounts,
    pub refusals: usize,
}

/// Where a token is in the KV cache.
#[derive(PartialEq, Eq, Hash)]
struct KvAddress {
    is_window_page: bool,
    page: u32,
    offset: usize,
}

/// What a row has read so far.
struct RowHash {
    hash: u64,
    is_poisoned: bool,
}

pub struct HashingDevice {
    layout: Layout,
    capacity: Capacity,
    memory: Arc<Mutex<DeviceMemory>>,
    /// Each entry is a token, tagged with its skill and with what images add to it.
    kv_cache: HashMap<KvAddress, u64>,
    /// Each slot has a hash of its sequence's tagged tokens.
    states: HashMap<u32, u64>,
    /// The id of the skill in each skill slot.
    skill_ids: HashMap<u32, u32>,
    /// The last step's.
    logits: Vec<f32>,
}

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// A hash of a token's features and of how far images have moved its RoPE position. It is 0 before the first image.
fn image_tag(span: &Span, position: usize) -> u64 {
    let feature = span.images.features(position).map_or(0, |features| features[0].to_bits() + 1);
    let shift = position as u32 - span.images.rope_position(position)[0];
    (u64::from(feature) << 32) ^ (u64::from(shift) << 20)
}

impl HashingDevice {
    /// It has no limit of memory at first.
    pub fn boxed(layout: Layout, limits: Limits) -> Box<Self> {
        Box::new(Self {
            layout,
            capacity: layout.capacity(limits),
            memory: Arc::default(),
            kv_cache: HashMap::new(),
            states: HashMap::new(),
            // Slot 0 is the base model's.
            skill_ids: HashMap::from([(0, 0)]),
            logits: Vec::new(),
        })
    }

    pub fn memory(&self) -> Arc<Mutex<DeviceMemory>> {
        self.memory.clone()
    }

    fn check(&self, step: &Step, allocated: UnitCounts) {
        assert!(step.tokens.len() <= self.capacity.rows);
        assert!(step.outputs.len() <= self.capacity.outputs);
        assert!(step.state_copies.len() <= 2 * self.capacity.slots);
        assert!(allocated.pages <= self.capacity.pages);
        assert!(allocated.window_pages <= self.capacity.window_pages);
        assert!(allocated.slots <= self.capacity.slots);
        for &(from, to) in &step.state_copies {
            assert!(from != to && (to as usize) < allocated.slots);
        }
        let mut written_slots = HashSet::new();
        for span in &step.spans {
            assert!(span.end() <= self.capacity.context);
            assert!(
                !self.layout.needs_whole_images || span.images.cut_at(span.end()).is_none(),
                "a span cuts an image"
            );
            if self.layout.recurrent {
                for &slot in step.saved_states(span).iter().chain([&span.slot]) {
                    assert!((slot as usize) < allocated.slots);
                    assert!(written_slots.insert(slot), "a step writes a slot twice");
                }
            }
        }
    }

    fn run_row(&mut self, step: &Step, span: &Span, row: usize, allocated: UnitCounts) {
        let position = span.position_of(row);
        let tagged_token = u64::from(step.tokens[row] + (self.skill_ids[&span.skill] << 8)) ^ image_tag(span, position);
        let is_output = step.outputs.contains(&(row as u32));
        let mut read = RowHash { hash: position as u64, is_poisoned: false };

        // Each kind of attention that the model has is given by its window, if it has one.
        let full = self.layout.full_attention.then_some(None);
        let sliding = self.layout.window.map(Some);
        for window in full.into_iter().chain(sliding) {
            let is_window_page = window.is_some();
            let table = step.block_table(span, is_window_page);
            let address = |position: usize| KvAddress {
                is_window_page,
                page: table[position / PAGE_TOKENS],
                offset: position % PAGE_TOKENS,
            };
            let allocated_pages = if is_window_page { allocated.window_pages } else { allocated.pages };
            assert!((address(position).page as usize) < allocated_pages);
            self.kv_cache.insert(address(position), tagged_token);
            if is_output {
                let first_visible = window.map_or(0, |window| (position + 1).saturating_sub(window));
                for visible in first_visible..=position {
                    let entry = self.kv_cache[&address(visible)];
                    read.hash = mix(read.hash, entry);
                    read.is_poisoned |= entry == u64::from(POISON);
                }
            }
        }

        if self.layout.recurrent {
            let previous = if position == 0 { 0 } else { self.states[&span.slot] };
            let state = mix(previous, tagged_token);
            self.states.insert(span.slot, state);
            if let Some(&rollback_slot) = step.saved_states(span).get(row - span.rows.start) {
                self.states.insert(rollback_slot, state);
            }
            read.hash = mix(read.hash, state);
        }

        if is_output {
            for token in 0..LOGITS as u64 {
                // The top 20 bits give a logit from 0 to about 1.
                let logit = (mix(read.hash, token) >> 44) as f32 / 1e6;
                self.logits.push(if read.is_poisoned { f32::NAN } else { logit });
            }
        }
    }
}

impl Executor for HashingDevice {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        ensure!(!step.tokens.contains(&FAULT), "the device is gone");
        let allocated = self.memory.lock().unwrap().allocated;
        self.check(step, allocated);
        for &(from, to) in &step.state_copies {
            self.states.insert(to, self.states[&from]);
        }
        self.logits.clear();
        for span in &step.spans {
            for row in span.rows.clone() {
                self.run_row(step, span, row, allocated);
            }
        }
        Ok(Ticket(0))
    }

    fn wait(&mut self, _: Ticket) -> Result<&[f32]> {
        Ok(&self.logits)
    }

    fn cache_memory(&self) -> CacheMemory {
        CacheMemory { page: 1_000_000, ..CacheMemory::default() }
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        let mut memory = self.memory.lock().unwrap();
        let count = number as usize + 1;
        let fits = memory.limit.is_none_or(|mut limit| count <= *limit.get_mut(kind));
        if !fits {
            memory.refusals += 1;
        }
        ensure!(fits, "another process has the rest");
        *memory.allocated.get_mut(kind) = count;
        Ok(())
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        match skill {
            Some(skill) => self.skill_ids.insert(slot, skill.id() as u32),
            None => self.skill_ids.remove(&slot),
        };
        Ok(())
    }
}
