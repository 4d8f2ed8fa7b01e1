//! Devices with no model: one whose cache holds hashes, so that any wrong page or state shows, and one that picks.

use lowbeam_codec::Tensor;
use lowbeam_engine::{Engine, Layout, Limits, Sampler};
use lowbeam_plan::{
    Builder, CacheKind, CacheMemory, Capacity, Executor, Index, NO_SAMPLE, PAGE_TOKENS, Result, SAMPLED, Skill, Step,
    Ticket, ensure,
};
use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{Arc, Mutex},
};

const VOCABULARY: usize = 8;
pub const SKILL_BYTES: usize = 16;
/// Makes the logits NaN from its position on. No logits favour it.
pub const POISON: u32 = 8;
/// Makes the step fail.
pub const FAULT: u32 = 9;

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// The pages, window pages and slots of a device.
#[derive(Default)]
pub struct Allocations {
    pub most: [usize; 3],
    pub allocated: [usize; 3],
    pub refusals: usize,
}

pub type Memory = Arc<Mutex<Allocations>>;

struct Hasher {
    memory: Memory,
    layout: Layout,
    capacity: Capacity,
    /// By kind, page and offset.
    entries: HashMap<(bool, u32, usize), u32>,
    states: HashMap<u32, u64>,
    /// The ids of the skills, by slot. They are part of every hash.
    skills: HashMap<u32, u32>,
    logits: Vec<f32>,
}

impl Executor for Hasher {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        ensure!(!step.tokens.contains(&FAULT), "the device is gone");
        assert!(step.tokens.len() <= self.capacity.rows && step.outputs.len() <= self.capacity.outputs);
        assert!(step.state_copies.len() <= 2 * self.capacity.slots);
        let [pages, window_pages, allocated_slots] = self.memory.lock().unwrap().allocated;
        assert!(pages <= self.capacity.pages && window_pages <= self.capacity.window_pages);
        assert!(allocated_slots <= self.capacity.slots);
        let mut slots = HashSet::new();
        assert!(
            !self.layout.recurrent
                || step.spans.iter().all(|span| step
                    .saved_states(span)
                    .iter()
                    .chain([&span.slot])
                    .all(|slot| slots.insert(slot)))
        );
        for &(from, to) in &step.state_copies {
            assert!(from != to && (to as usize) < allocated_slots);
            self.states.insert(to, self.states[&from]);
        }
        self.logits.clear();
        let windows = [self.layout.full_attention.then_some(usize::MAX), self.layout.window];
        for span in &step.spans {
            assert!(span.end() <= self.capacity.context);
            for row in span.rows.clone() {
                let (position, token) = (span.position_of(row), step.tokens[row] + (self.skills[&span.skill] << 8));
                let (mut hash, mut poisoned) = (position as u64, false);
                for (windowed, window) in [false, true].into_iter().zip(windows) {
                    let Some(window) = window else { continue };
                    let key = |p: usize| (windowed, step.block_table(span, windowed)[p / PAGE_TOKENS], p % PAGE_TOKENS);
                    assert!((key(position).1 as usize) < [pages, window_pages][windowed as usize]);
                    self.entries.insert(key(position), token);
                    if step.outputs.contains(&(row as u32)) {
                        for seen in ((position + 1).saturating_sub(window)..=position).map(|p| self.entries[&key(p)]) {
                            (hash, poisoned) = (mix(hash, seen.into()), poisoned || seen == POISON);
                        }
                    }
                }
                if self.layout.recurrent {
                    let state = mix(if position == 0 { 0 } else { self.states[&span.slot] }, token.into());
                    for &slot in step.saved_states(span).get(row - span.rows.start).into_iter().chain([&span.slot]) {
                        assert!((slot as usize) < allocated_slots);
                        self.states.insert(slot, state);
                    }
                    hash = mix(hash, state);
                }
                if step.outputs.contains(&(row as u32)) {
                    let logit = |i| if poisoned { f32::NAN } else { (mix(hash, i) >> 44) as f32 / 1e6 };
                    self.logits.extend((0..VOCABULARY as u64).map(logit));
                }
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
        let fits = (number as usize) < memory.most[kind as usize];
        memory.refusals += usize::from(!fits);
        ensure!(fits, "a neighbour has the rest");
        memory.allocated[kind as usize] = number as usize + 1;
        Ok(())
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.skills.remove(&slot);
        self.skills.extend(skill.map(|skill| (slot, skill.id() as u32)));
        Ok(())
    }
}

pub fn layout(full_attention: bool, window: Option<usize>, recurrent: bool) -> Layout {
    Layout { full_attention, window, recurrent, vocabulary: VOCABULARY + 2, logits: VOCABULARY, attention_parity: 1024 }
}

pub fn hasher(layout: Layout, limits: Limits) -> Box<dyn Executor> {
    limited_hasher(layout, limits, Arc::new(Mutex::new(Allocations { most: [usize::MAX; 3], ..Default::default() })))
}

pub fn limited_hasher(layout: Layout, limits: Limits, memory: Memory) -> Box<dyn Executor> {
    let (entries, states, logits) = Default::default();
    Box::new(Hasher {
        memory,
        layout,
        capacity: layout.capacity(limits),
        entries,
        states,
        skills: [(0, 0)].into(),
        logits,
    })
}

pub fn engine(layout: Layout, limits: Limits) -> Engine {
    Engine::with_executor(hasher(layout, limits), layout, limits)
}

/// It takes [`SKILL_BYTES`].
pub fn skill() -> Arc<Skill> {
    let plan = || {
        let mut plan = Builder::default();
        let table = plan.weight(Tensor::from_f32("table", vec![2, 2], &[1.0; 4]).matrix()?);
        let x = plan.embed(table, Index::Token, 1.0).and_then(|x| plan.gather(x))?;
        plan.finish(x)
    };
    Arc::new(Skill::new(&plan().unwrap(), &plan().unwrap(), Default::default()).unwrap())
}

pub fn tokens(rng: &mut fastrand::Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// What a [`Picker`] has done, and how it is to fail.
#[derive(Default)]
pub struct Panel {
    pub steps: usize,
    pub rows: usize,
    /// Steps that had tokens of the step before.
    pub ahead: usize,
    /// Rows of logits that came to the host.
    pub logits: usize,
    /// The step whose picks never come.
    pub lost: Option<usize>,
}

/// Makes any executor one that picks tokens.
struct Picker {
    inner: Box<dyn Executor>,
    width: usize,
    last: Ticket,
    /// By the parity of their steps.
    picks: [Vec<u32>; 2],
    panel: Arc<Mutex<Panel>>,
}

impl Executor for Picker {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let mut panel = self.panel.lock().unwrap();
        let ahead = step.tokens.iter().any(|&token| token >= SAMPLED);
        let resolve = |&token: &u32| match token.checked_sub(SAMPLED).map(|i| self.picks[panel.steps % 2][i as usize]) {
            Some(NO_SAMPLE) => 0,
            picked => picked.unwrap_or(token),
        };
        let plain = Step { tokens: step.tokens.iter().map(resolve).collect(), samples: Vec::new(), ..step.clone() };
        self.last = self.inner.submit(&plain)?;
        assert!(step.samples.is_empty() || step.samples.len() == step.outputs.len());
        let pick = |(row, pick): (&[f32], _)| match row.iter().all(|logit| logit.is_finite()) {
            true => Sampler::default().apply(row, pick, &step.penalized_tokens),
            false => NO_SAMPLE,
        };
        panel.steps += 1;
        panel.rows += step.tokens.len();
        panel.ahead += usize::from(ahead);
        self.picks[panel.steps % 2] =
            self.inner.wait(self.last)?.chunks(self.width).zip(&step.samples).map(pick).collect();
        Ok(Ticket(panel.steps as u64))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        let steps = self.panel.lock().unwrap().steps;
        assert!(ticket.0 == steps as u64 && self.picks[steps % 2].is_empty(), "these logits are not kept");
        self.inner.wait(self.last)
    }

    fn logits_of(&mut self, outputs: Range<usize>) -> Result<&[f32]> {
        self.panel.lock().unwrap().logits += outputs.len();
        Ok(&self.inner.wait(self.last)?[outputs.start * self.width..outputs.end * self.width])
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.inner.set_skill(slot, skill)
    }

    fn allocate(&mut self, kind: CacheKind, number: u32) -> Result<()> {
        self.inner.allocate(kind, number)
    }

    fn samples_tokens(&self) -> bool {
        true
    }

    fn wait_for_samples(&mut self, ticket: Ticket) -> Result<&[u32]> {
        let (panel, step) = (self.panel.lock().unwrap(), ticket.0 as usize);
        assert!(step + 2 > panel.steps, "these picks are not kept");
        ensure!(panel.lost != Some(step), "the device is gone");
        Ok(&self.picks[step % 2])
    }
}

pub fn picker(inner: Box<dyn Executor>, layout: Layout, panel: Arc<Mutex<Panel>>) -> Box<dyn Executor> {
    Box::new(Picker { inner, width: layout.logits, last: Ticket(0), picks: Default::default(), panel })
}

pub fn picking(inner: Box<dyn Executor>, layout: Layout, limits: Limits) -> (Engine, Arc<Mutex<Panel>>) {
    let panel = Arc::<Mutex<Panel>>::default();
    (Engine::with_executor(picker(inner, layout, panel.clone()), layout, limits), panel)
}
