//! A plan on a device: its stages with their constants, its activation buffers, and the skills that are loaded.

use super::expert_slots::ExpertSlots;
use super::lora::{LoraRanks, PackedLora, pack_lora};
use super::memory::DeviceMemory;
use super::stage::LoadedStage;
use super::streamed::{BlockWeights, StreamedMemory};
use super::weights::{UploadedWeights, Uploader};
use crate::kernel::{AttentionSpec, Target};
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{
    Buffers, CacheKind, CacheLayout, CacheRegion, Capacity, PAGE_TOKENS, Plan, Remedy, Result, Rope, Skill, State,
    Value, ensure, fuse,
};
use std::collections::HashMap;
use std::ops::Range;

/// A plan whose weights are on a device. The back end owns the memory, and allocates the KV cache as it is needed.
pub struct DeviceModel {
    pub plan: Plan,
    /// The most positions of a sequence.
    pub context: usize,
    /// One for each distinct RoPE of the plan.
    pub rope_tables: Vec<RopeTable>,
    /// The bytes of a page of the KV cache, of a window page and of a sequence's recurrent state, in the order of
    /// [`CacheKind::ALL`]. A kind that the device does not hold has 0.
    pub cache_bytes: [usize; 3],
    /// The address of the tokens that the last step sampled.
    pub sampled_tokens: u64,
    /// The room for the experts that lie in the host's memory.
    pub expert_slots: ExpertSlots,
    /// The first position at which some layer's attention is sparse, on any device.
    pub(crate) first_sparse_position: usize,
    /// Whether the plan is an encoder's.
    pub(crate) is_bidirectional: bool,
    pub(crate) stages: Vec<LoadedStage>,
    /// The skills by their slots.
    pub(crate) skills: HashMap<u32, LoadedSkill>,
    /// The greatest ranks among all those skills.
    pub(crate) lora_ranks: LoraRanks,
    /// The positions that a row sees in the full pages and in the window pages, if the plan has pages of that kind.
    pub(crate) visible_positions: [Option<usize>; 2],
    cache_layout: CacheLayout,
    uploaded: UploadedWeights,
    buffers: Buffers,
    buffer_addresses: Vec<u64>,
}

/// One RoPE, and its memory on the device.
pub struct RopeTable {
    pub rope: Rope,
    /// The angles are those of the position that lies so far before each row's.
    pub lag: usize,
    /// The address of the inverse frequency of each rotated pair.
    pub frequencies: u64,
    /// The address of the axis of each rotated pair, or 0 if the RoPE has no axes.
    pub axes: u64,
    /// The address of a step's cos and sin, as `[row][rotated pair][2]` in f32.
    pub cos_sin: u64,
}

impl RopeTable {
    /// Whether it has the cos and sin of this RoPE, which do not depend on the size of a head.
    pub(crate) fn serves(&self, rope: &Rope, lag: usize) -> bool {
        self.lag == lag && self.rope == Rope { head_dim: self.rope.head_dim, ..rope.clone() }
    }
}

pub(crate) struct LoadedSkill {
    pub plan: Plan,
    /// The stages in which it replaces some of the model's weights, by their indices.
    pub stages: HashMap<usize, LoadedStage>,
    /// The address of its packed LoRA adapters, or 0 if it has none.
    pub adapters: u64,
    lora_ranks: LoraRanks,
}

impl DeviceModel {
    /// Fuses the plan, allocates its activations for steps of up to `capacity`, and uploads its weights.
    pub fn load(plan: &Plan, capacity: Capacity, target: &Target, memory: &mut dyn DeviceMemory) -> Result<Self> {
        let stages = fuse(plan);
        let buffers = Buffers::new(plan, &stages, capacity);
        check_supported(plan, &buffers, capacity)?;
        let cache_layout = CacheLayout::new(plan, &stages, |state| region_bytes(plan, state));
        let buffer_addresses =
            buffers.lengths.iter().map(|length| memory.zeroed(size_of::<f32>() * length)).collect::<Result<_>>()?;
        let sampled_tokens = memory.zeroed(size_of::<u32>() * capacity.outputs)?;

        let mut uploader = Uploader { plan, target, memory, uploaded: UploadedWeights::default() };
        let expert_slots = ExpertSlots::load(&mut uploader, &stages)?;
        let mut rope_tables = Vec::new();
        let mut loaded_stages = Vec::new();
        let mut lora_entries = 0;
        for (index, stage) in stages.iter().enumerate() {
            if plan.holds(stage.outputs()[0]) {
                add_rope_tables(&mut rope_tables, stage, capacity, uploader.memory)?;
            }
            if uploader.memory.begins_block(index) {
                uploader.uploaded = UploadedWeights::default();
            }
            loaded_stages.push(LoadedStage::load(&mut uploader, stage, cache_layout.region(index), lora_entries)?);
            if let Stage::Projections(fused) = stage {
                lora_entries += fused.weight_lists().flatten().count();
            }
        }
        Ok(Self {
            plan: plan.clone(),
            context: capacity.context,
            rope_tables,
            cache_bytes: CacheKind::ALL.map(|kind| cache_layout.bytes(kind)),
            sampled_tokens,
            expert_slots,
            first_sparse_position: first_sparse_position(&stages),
            is_bidirectional: plan.is_bidirectional(),
            stages: loaded_stages,
            skills: HashMap::new(),
            lora_ranks: LoraRanks::new(),
            visible_positions: [plan.has_full_attention().then_some(usize::MAX), plan.window()],
            cache_layout,
            uploaded: uploader.uploaded,
            buffers,
            buffer_addresses,
        })
    }

    /// Loads a model as [`load`](Self::load) does. But with `blocks` of stages, its matrices stay on the host and are
    /// returned, and the caller must copy each block's to the device before that block runs.
    pub fn load_staged(
        plan: &Plan,
        capacity: Capacity,
        target: &Target,
        memory: &mut dyn DeviceMemory,
        blocks: Option<&[Range<usize>]>,
    ) -> Result<(Self, Vec<BlockWeights>)> {
        let Some(blocks) = blocks else { return Ok((Self::load(plan, capacity, target, memory)?, Vec::new())) };
        let mut streamed = StreamedMemory::new(memory, plan, blocks)?;
        let model = Self::load(plan, capacity, target, &mut streamed)?;
        Ok((model, streamed.into_weights()))
    }

    /// Uploads a skill's LoRA adapters, and those of its weights that the model lacks. Returns whether the graphs whose
    /// keys have skills are now out of date.
    pub fn add_skill(
        &mut self,
        slot: u32,
        skill: &Skill,
        target: &Target,
        memory: &mut dyn DeviceMemory,
    ) -> Result<bool> {
        let PackedLora { units, ranks } = pack_lora(skill, &self.stages)?;
        let adapters = if units.is_empty() { 0 } else { memory.upload(bytemuck::cast_slice(&units))? };
        let mut uploader = Uploader { plan: skill.plan(), target, memory, uploaded: self.uploaded.clone() };
        let mut stages = HashMap::new();
        for (index, stage) in skill.stages(self.stages.iter().map(|loaded| &loaded.stage))? {
            let base = &self.stages[index];
            stages.insert(index, LoadedStage::load(&mut uploader, &stage, base.cache_region, base.first_lora_entry)?);
        }
        self.skills.insert(slot, LoadedSkill { plan: skill.plan().clone(), stages, adapters, lora_ranks: ranks });
        Ok(self.update_lora_ranks())
    }

    /// Forgets the skill in a slot, if there is one. Returns whether the graphs whose keys have skills are now out of
    /// date.
    pub fn remove_skill(&mut self, slot: u32) -> bool {
        let had_stages = self.skills.remove(&slot).is_some_and(|skill| !skill.stages.is_empty());
        let ranks_changed = self.update_lora_ranks();
        had_stages || ranks_changed
    }

    /// Returns whether they have changed.
    fn update_lora_ranks(&mut self) -> bool {
        let old_ranks = std::mem::take(&mut self.lora_ranks);
        for (&entry, &rank) in self.skills.values().flat_map(|skill| &skill.lora_ranks) {
            let greatest = self.lora_ranks.entry(entry).or_default();
            *greatest = rank.max(*greatest);
        }
        old_ranks != self.lora_ranks
    }

    /// Each layer's share of a page of the KV cache, or of a sequence's recurrent state.
    pub fn cache_regions(&self) -> impl Iterator<Item = CacheRegion> {
        self.cache_layout.regions().iter().copied()
    }

    /// The address of a value's rows.
    pub fn address(&self, value: Value) -> u64 {
        self.buffer_addresses[self.buffers.buffer_of(value)]
    }

    /// The address of a value of which the host writes or reads `len` numbers. It fails if there is no room for them.
    pub fn checked_address(&self, value: Value, len: usize) -> Result<u64> {
        Ok(self.buffer_addresses[self.buffers.checked_buffer_of(value, len)?])
    }
}

fn check_supported(plan: &Plan, buffers: &Buffers, capacity: Capacity) -> Result<()> {
    // Kernels index activations with 32 bits.
    ensure!(
        buffers.lengths.iter().all(|&length| length < 1 << 31),
        [Remedy::SmallerPrefillBatch],
        "a chunk of {} tokens is too large for this model on a GPU",
        capacity.rows
    );
    let widths_differ = |state| matches!(state, State::KvCache(cache) if cache.key_dim != cache.value_dim);
    ensure!(
        !plan.states().any(|(_, state)| widths_differ(state)),
        [Remedy::UseCpu],
        "keys and values of different widths do not run on a GPU"
    );
    Ok(())
}

fn first_sparse_position(stages: &[Stage]) -> usize {
    let positions = stages.iter().filter_map(|stage| match stage {
        Stage::SelectBlocks { indexer, .. } => Some(indexer.sparsity.first_sparse_position()),
        _ => None,
    });
    positions.min().unwrap_or(usize::MAX)
}

/// The bytes that a layer takes in one page of the KV cache, or in one sequence's state slot.
fn region_bytes(plan: &Plan, state: &State) -> usize {
    let bytes = match *state {
        State::KvCache(cache) => {
            // A block has the keys and values of one head at 16 positions.
            let blocks = cache.kv_heads * PAGE_TOKENS / 16;
            blocks * AttentionSpec::block_bytes_of(cache.key_dim, cache.values_are_keys, plan.has_int8_kv_cache())
        }
        State::IndexKeys { head_dim, .. } => size_of::<f32>() * PAGE_TOKENS * head_dim,
        State::ConvHistory { channels, positions } => size_of::<f32>() * channels * positions,
        State::LinearAttention { heads, key_dim, value_dim } => {
            size_of::<f32>() * heads * key_dim.next_multiple_of(8) * value_dim.next_multiple_of(16)
        }
    };
    bytes.max(1).next_multiple_of(256)
}

/// Adds a table for each RoPE that the stage is the first to use.
fn add_rope_tables(
    tables: &mut Vec<RopeTable>,
    stage: &Stage,
    capacity: Capacity,
    memory: &mut dyn DeviceMemory,
) -> Result<()> {
    let ropes_and_lags = match stage {
        Stage::Attention(fused) => fused.q.rope.iter().chain(&fused.k.rope).map(|rope| (rope, 0)).collect(),
        Stage::Rope { rope, .. } => vec![(rope, 0)],
        Stage::SelectBlocks { indexer, .. } => {
            vec![(&indexer.rope, 0), (&indexer.rope, indexer.sparsity.block_len - 1)]
        }
        _ => Vec::new(),
    };
    for (rope, lag) in ropes_and_lags {
        if !tables.iter().any(|table| table.serves(rope, lag)) {
            let cos_sin = memory.zeroed(size_of::<[f32; 2]>() * capacity.rows * rope.frequencies.len())?;
            let frequencies = memory.upload_floats(Some(&rope.frequencies))?;
            let axes: Vec<u32> = rope.axes.as_deref().unwrap_or_default().iter().map(|&axis| axis.into()).collect();
            let axes = if axes.is_empty() { 0 } else { memory.upload(bytemuck::cast_slice(&axes))? };
            tables.push(RopeTable { rope: rope.clone(), lag, frequencies, axes, cos_sin });
        }
    }
    Ok(())
}
