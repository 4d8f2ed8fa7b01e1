//! A plan on the device: its stages with the addresses of their constants, and its buffers.

use crate::adapters::{self, Ranks};
use crate::kernel::args::NormArgs;
use crate::kernel::{AttentionSpec, Target};
use crate::memory::DeviceMemory;
use crate::stack::{Pass, TablePiece, Uploaded, Uploader};
use crate::staged::{BlockWeights, Staged};
use lowbeam_plan::stage::{FusedAttention, FusedDelta, Stage};
use lowbeam_plan::{
    Buffers, CacheKind, CacheLayout, CacheRegion, Capacity, Norm, PAGE_TOKENS, Plan, Remedy, Result, Rope, Skill,
    State, Value, ensure, fuse,
};
use std::collections::HashMap;
use std::ops::Range;

pub struct DeviceModel {
    pub plan: Plan,
    pub context: usize,
    pub(crate) stages: Vec<Loaded>,
    /// Each distinct rotation, with the addresses of its frequencies and of a step's turns.
    pub rope_tables: Vec<RopeTable>,
    /// The bytes of a full page, of a window page, and of a sequence's recurrent state.
    pub cache_bytes: [usize; 3],
    /// The positions that a row sees in each kind of page, if the plan has that kind.
    pub windows: [Option<usize>; 2],
    /// The tokens picked in the last step.
    pub sampled_tokens: u64,
    /// By slot.
    pub(crate) skills: HashMap<u32, LoadedSkill>,
    /// Over all of them.
    pub(crate) ranks: Ranks,
    layout: CacheLayout,
    uploaded: Uploaded,
    buffers: Buffers,
    addresses: Vec<u64>,
}

pub(crate) struct LoadedSkill {
    pub plan: Plan,
    /// Those that differ from the model's, by number.
    pub stages: HashMap<usize, Loaded>,
    /// Their address, or 0.
    pub adapters: u64,
    ranks: Ranks,
}

/// A stage, and those of these that it needs.
pub struct Loaded {
    pub stage: Stage,
    pub passes: Vec<Pass>,
    pub table: Vec<TablePiece>,
    pub norms: [NormArgs; 2],
    pub vectors: [u64; 2],
    pub kept: Option<CacheRegion>,
    /// The matrices of all stacks before it, which is where its own begin among a skill's adapters.
    pub first_entry: usize,
}

/// One RoPE, with the addresses of its frequencies and of the cos and sin of a step.
pub struct RopeTable {
    pub rope: Rope,
    pub frequencies: u64,
    pub cos_sin: u64,
}

impl DeviceModel {
    pub fn load(plan: &Plan, capacity: Capacity, target: &Target, memory: &mut dyn DeviceMemory) -> Result<Self> {
        let stages = fuse(plan);
        let buffers = Buffers::new(plan, &stages, capacity);
        let small = buffers.lengths.iter().all(|&length| length < 1 << 31);
        ensure!(
            small,
            [Remedy::SmallerPrefillBatch],
            "a chunk of {} tokens is too large for this model on a GPU",
            capacity.rows
        );
        let unequal = |state| matches!(state, State::KvCache(cache) if cache.key_dim != cache.value_dim);
        ensure!(
            !plan.states().any(|(_, state)| unequal(state)),
            [Remedy::UseCpu],
            "keys and values of different widths do not run on a GPU"
        );
        let layout = CacheLayout::new(plan, &stages, |state| region_bytes(plan, state));
        let addresses = buffers.lengths.iter().map(|length| memory.zeroed(4 * length)).collect::<Result<_>>()?;
        let picked = memory.zeroed(4 * capacity.outputs)?;
        let windows = [plan.has_full_attention().then_some(usize::MAX), plan.window()];
        let (plan, context) = (plan.clone(), capacity.context);
        let mut model = Self {
            plan,
            context,
            stages: vec![],
            rope_tables: vec![],
            cache_bytes: CacheKind::ALL.map(|kind| layout.bytes(kind)),
            layout,
            windows,
            sampled_tokens: picked,
            skills: HashMap::new(),
            ranks: Ranks::new(),
            uploaded: Uploaded::default(),
            buffers,
            addresses,
        };
        let plan = model.plan.clone();
        let (mut uploader, mut entries) = (Uploader { plan: &plan, target, memory, done: Uploaded::default() }, 0);
        for (at, stage) in stages.into_iter().enumerate() {
            let (held, first_entry) = (plan.holds(stage.outputs()[0]), entries);
            let kept = model.layout.region(at);
            if held {
                model.add_ropes(&stage, capacity, uploader.memory)?;
            }
            if let Stage::Projections(stack) = &stage {
                entries += stack.weight_lists().flatten().count();
            }
            if uploader.memory.begins_block(at) {
                uploader.done = Uploaded::default();
            }
            model.stages.push(load_stage(stage, kept, first_entry, &mut uploader)?);
        }
        Ok(Self { uploaded: uploader.done, ..model })
    }

    /// The same or, with `blocks`, a model whose matrices are [`Staged`]; and those.
    pub fn load_staged(
        plan: &Plan,
        capacity: Capacity,
        target: &Target,
        memory: &mut dyn DeviceMemory,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(Self, Vec<BlockWeights>)> {
        let Some(blocks) = blocks else { return Ok((Self::load(plan, capacity, target, memory)?, Vec::new())) };
        let mut staged = Staged::new(memory, plan, blocks)?;
        Ok((Self::load(plan, capacity, target, &mut staged)?, staged.images))
    }

    /// Takes only what the model lacks. Returns whether programs with skills are now out of date.
    pub fn add_skill(
        &mut self,
        slot: u32,
        skill: &Skill,
        target: &Target,
        memory: &mut dyn DeviceMemory,
    ) -> Result<bool> {
        let (units, ranks) = adapters::pack(skill, &self.stages)?;
        let adapters = if units.is_empty() { 0 } else { memory.upload(bytemuck::cast_slice(&units))? };
        let mut uploader = Uploader { plan: skill.plan(), target, memory, done: self.uploaded.clone() };
        let load = |(at, stage): (usize, Stage)| {
            Ok((at, load_stage(stage, self.stages[at].kept, self.stages[at].first_entry, &mut uploader)?))
        };
        let stages = skill.stages(self.stages.iter().map(|loaded| &loaded.stage))?;
        let stages = stages.into_iter().map(load).collect::<Result<_>>()?;
        self.skills.insert(slot, LoadedSkill { plan: skill.plan().clone(), stages, adapters, ranks });
        Ok(self.update_ranks())
    }

    /// Returns the same.
    pub fn remove_skill(&mut self, slot: u32) -> bool {
        let had_stages = self.skills.remove(&slot).is_some_and(|skill| !skill.stages.is_empty());
        self.update_ranks() || had_stages
    }

    fn update_ranks(&mut self) -> bool {
        let old = std::mem::take(&mut self.ranks);
        for (&entry, &rank) in self.skills.values().flat_map(|skill| &skill.ranks) {
            self.ranks.entry(entry).and_modify(|most| *most = rank.max(*most)).or_insert(rank);
        }
        old != self.ranks
    }

    /// Each stage's share of the pages and states.
    pub fn cache_regions(&self) -> impl Iterator<Item = CacheRegion> {
        self.layout.regions().iter().copied()
    }

    pub fn address(&self, value: Value) -> u64 {
        self.addresses[self.buffers.buffer_of(value)]
    }

    /// The same, for a value of which the host writes or reads so many numbers.
    pub fn checked_address(&self, value: Value, len: usize) -> Result<u64> {
        Ok(self.addresses[self.buffers.checked_buffer_of(value, len)?])
    }

    /// For decoding one token.
    pub(crate) fn attention_spec(&self, attend: &FusedAttention) -> AttentionSpec {
        let (layer, rope) = (&attend.attention, attend.q.rope.as_ref().or(attend.k.rope.as_ref()));
        AttentionSpec {
            head_dim: layer.head_dim,
            rope_pairs: rope.map_or(0, |rope| rope.frequencies.len()),
            gqa_group: layer.heads / layer.kv_heads,
            kv_heads: layer.kv_heads,
            tokens: 1,
            decoding: true,
            short_context: false,
            softcapped: layer.softcap.is_some(),
            int8_kv_cache: self.plan.has_int8_kv_cache(),
            deterministic: false,
        }
    }

    /// Gives each RoPE that the stage is the first to use its frequencies, and room for a step's cosines and sines.
    fn add_ropes(&mut self, stage: &Stage, capacity: Capacity, memory: &mut dyn DeviceMemory) -> Result<()> {
        let ropes = match stage {
            Stage::Attention(attend) => [attend.q.rope.as_ref(), attend.k.rope.as_ref()],
            Stage::Rope { rope, .. } => [Some(rope), None],
            _ => [None, None],
        };
        for rope in ropes.into_iter().flatten() {
            if !self.rope_tables.iter().any(|table| table.rope == *rope) {
                let turns = memory.zeroed(8 * capacity.rows * rope.frequencies.len())?;
                let frequencies = memory.floats(Some(&rope.frequencies))?;
                self.rope_tables.push(RopeTable { rope: rope.clone(), frequencies, cos_sin: turns });
            }
        }
        Ok(())
    }
}

/// The bytes that a state takes in one page, or in one sequence's slot.
fn region_bytes(plan: &Plan, state: &State) -> usize {
    let bytes = match *state {
        State::KvCache(cache) => {
            cache.kv_heads * PAGE_TOKENS / 16 * AttentionSpec::block_bytes_of(cache.key_dim, plan.has_int8_kv_cache())
        }
        State::ConvHistory { channels, positions } => 4 * channels * positions,
        State::LinearAttention { heads, key_dim, value_dim } => {
            4 * heads * key_dim.next_multiple_of(8) * value_dim.next_multiple_of(16)
        }
    };
    bytes.max(1).next_multiple_of(256)
}

fn load_stage(stage: Stage, kept: Option<CacheRegion>, first_entry: usize, uploader: &mut Uploader) -> Result<Loaded> {
    let (mut passes, mut table, mut norms, mut vectors) = (Vec::new(), Vec::new(), [None; 2], [None; 2]);
    match &stage {
        _ if !uploader.plan.holds(stage.outputs()[0]) => {}
        Stage::Embed { table: id, .. } => table = uploader.table(*id)?,
        Stage::Projections(stack) => (passes, norms[0]) = (uploader.passes(stack)?, stack.norm.as_ref()),
        Stage::Elementwise(map) => norms[0] = map.norm.as_ref(),
        Stage::Route { route, .. } => vectors[0] = route.bias.as_deref(),
        Stage::Attention(attend) => norms = [attend.q.norm.as_ref(), attend.k.norm.as_ref()],
        Stage::Conv { conv, .. } => vectors[0] = Some(&*conv.weights),
        Stage::Delta(FusedDelta { delta, norm, .. }) => {
            (norms[0], vectors) = (norm.as_ref(), [Some(&*delta.decay), Some(&*delta.dt_bias)]);
        }
        Stage::Input { .. }
        | Stage::Rope { .. }
        | Stage::Combine { .. }
        | Stage::Gather { .. }
        | Stage::MtpHidden { .. } => {}
    }
    let memory = &mut *uploader.memory;
    let norms = [upload_norm(memory, norms[0])?, upload_norm(memory, norms[1])?];
    let vectors = [memory.floats(vectors[0])?, memory.floats(vectors[1])?];
    Ok(Loaded { stage, passes, table, norms, vectors, kept, first_entry })
}

fn upload_norm(memory: &mut dyn DeviceMemory, norm: Option<&Norm>) -> Result<NormArgs> {
    let Some(Norm { kind, weight, bias, epsilon }) = norm else { return Ok(NormArgs::default()) };
    Ok(NormArgs {
        kind: (*kind).into(),
        weight: memory.floats(Some(weight))?,
        bias: memory.floats(bias.as_deref())?,
        epsilon: *epsilon,
    })
}
