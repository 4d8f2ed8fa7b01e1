//! The schedules of WGSL's GEMV, which are ranked by an estimate of their cycles.
//!
//! A *team* of `splits` warps shares `warp_tiles` tiles, and its warps take their chunks in turn. A *batch* is the
//! `stages` chunks that each warp fetches at once. The activations go by in *slabs*, each of which serves
//! `segment_tiles` batches; a thread fetches `rounds` *octets* of them, eight numbers each, at a time.

use super::common::{block_sum_bytes, blocks_of_part, with_threads};
use crate::kernel::layout::{CHUNK_COLUMNS, CHUNK_INPUT_BYTES, TILE_ROWS};
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::{MatmulSpec, PartShape};
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{Result, ensure};
use std::collections::BTreeSet;

const MAX_STAGES: usize = 16;
const MAX_ROUNDS: usize = 8;
const MAX_BLOCK_TOKENS: usize = 16;

const CHUNK_OCTETS: usize = CHUNK_COLUMNS / 8;
/// The shared memory for the scales and sums of a chunk of activations: a vector for each 32.
const CHUNK_SCALE_BYTES: usize = 64;

impl MatmulSpec {
    /// The parts of WGSL's GEMV that have its main layout. Any others are co-launched rows of floats, which come last.
    pub(crate) fn main_parts(&self) -> &[PartShape] {
        let Some(floats) = self.layouts.get(1) else { return &self.parts };
        let main_count = self.parts.iter().take_while(|part| part.chunk_bytes != floats.chunk_bytes()).count();
        &self.parts[..main_count]
    }

    /// The rounded copies of a row that WGSL's GEMV keeps: two for a pair whose inputs or column factors differ.
    pub(crate) fn rounded_inputs(&self) -> usize {
        let inputs_differ = self.two_inputs || self.layouts[0].column_factors;
        if inputs_differ { self.parts[0].matrices() } else { 1 }
    }
}

impl Schedule {
    /// Whether a thread of WGSL's GEMV fetches all its weights at the start, so that none wait behind those in use.
    pub(crate) fn fetches_all_at_once(&self, matmul: &MatmulSpec) -> bool {
        self.stages > 1 && tile_chunks(matmul) <= batch_chunks(self)
    }
}

/// The chunks in a tile of the widest main part.
fn tile_chunks(matmul: &MatmulSpec) -> usize {
    matmul.main_parts().iter().map(PartShape::chunks).max().unwrap_or(1)
}

/// The chunks of a tile that a team fetches at once.
fn batch_chunks(schedule: &Schedule) -> usize {
    schedule.splits * schedule.stages
}

fn block_tiles(schedule: &Schedule) -> usize {
    schedule.warps() / schedule.splits.max(1) * schedule.warp_tiles
}

/// The rows of activations that a block holds.
fn input_rows(schedule: &Schedule, matmul: &MatmulSpec) -> usize {
    matmul.rounded_inputs() * schedule.tokens
}

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    let (main_parts, colaunched_parts) = matmul.parts.split_at(matmul.main_parts().len());
    let main_blocks = main_parts.iter().map(|part| blocks_of_part(part, block_tiles(schedule)));
    // A block of co-launched floats takes two rows.
    let colaunched_blocks = colaunched_parts.iter().map(|part| part.tiles() * TILE_ROWS / 2);
    main_blocks.chain(colaunched_blocks).collect()
}

pub fn shared_bytes(schedule: &Schedule, matmul: &MatmulSpec, features: WgslFeatures) -> usize {
    let &Schedule { threads, tokens, segment_tiles, .. } = schedule;
    let slab_chunks = input_rows(schedule, matmul) * batch_chunks(schedule) * segment_tiles;
    // The threads' sums take the place of the slab in the end. Subgroups add up each four threads' beforehand.
    let threads_per_sum = if features.subgroups { 4 } else { 1 };
    let sum_bytes = 16 * threads.max(tokens * threads / threads_per_sum);
    let slab_or_sums = sum_bytes.max(slab_chunks * CHUNK_INPUT_BYTES);
    let token_norms = 16 * tokens;
    block_sum_bytes(threads) + slab_or_sums + slab_chunks * CHUNK_SCALE_BYTES + token_norms
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec) -> Result<()> {
    let &Schedule { tokens, splits, stages, warp_tiles, segment_tiles, rounds, .. } = schedule;
    let warps = schedule.warps();
    ensure!(warps.is_multiple_of(splits), "{splits} splits do not divide the {warps} warps");
    ensure!((1..=MAX_STAGES).contains(&stages), "{stages} stages are outside the limit of 1 to {MAX_STAGES}");
    ensure!(segment_tiles > 0, "a slab needs at least one batch of chunks");
    ensure!((1..=MAX_ROUNDS).contains(&rounds), "{rounds} rounds are outside the limit of 1 to {MAX_ROUNDS}");
    let min_tiles = matmul.parts[0].matrices();
    ensure!(
        (min_tiles..=2).contains(&warp_tiles),
        "{warp_tiles} tiles a warp are outside the limit of {min_tiles} to 2"
    );
    // In a MoE layer each token has its own experts.
    let max_tokens = if matmul.routing.is_some() { 1 } else { MAX_BLOCK_TOKENS };
    ensure!((1..=max_tokens).contains(&tokens), "{tokens} tokens a block are outside the limit of 1 to {max_tokens}");
    Ok(())
}

pub fn proposals(matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    let max_tokens = if matmul.routing.is_some() { 1 } else { matmul.tokens };
    let mut schedules = Vec::new();
    for tokens in [8, 4, 1].into_iter().filter(|&tokens| tokens <= max_tokens) {
        for warp_tiles in matmul.parts[0].matrices()..=2 {
            for block in blocks(matmul, target, tokens, warp_tiles) {
                schedules.extend(pipelines(&block, matmul, target));
            }
        }
    }
    schedules.sort_by_cached_key(|schedule| cycles(schedule, matmul, target, features) as u64);
    if features.emulated {
        schedules.insert(0, for_emulation(matmul));
    }
    schedules
}

/// One schedule for every shape and step, so that they share their kernels.
fn for_emulation(matmul: &MatmulSpec) -> Schedule {
    let tokens = if matmul.routing.is_some() { 1 } else { 2 };
    let warp_tiles = matmul.parts[0].matrices();
    Schedule { stages: 1, segment_tiles: 4, rounds: 1, tokens, warp_tiles, ..with_threads(64) }
}

/// The ways to make a block of up to 32 warps from teams.
fn blocks(matmul: &MatmulSpec, target: &Target, tokens: usize, warp_tiles: usize) -> Vec<Schedule> {
    let tiles = matmul.main_parts().iter().map(PartShape::tiles).sum::<usize>() * matmul.parts[0].matrices();
    // With so many teams in a block, the blocks fill the device evenly.
    let teams_for_waves = |waves: usize| tiles.div_ceil(warp_tiles * waves * target.multiprocessors);
    let mut schedules = Vec::new();
    for teams in BTreeSet::from([1, 2, 4, 8, teams_for_waves(1), teams_for_waves(2)]) {
        let split_counts = [4, 8, 16, 32].map(|warps: usize| (warps / teams).min(tile_chunks(matmul)));
        for splits in BTreeSet::from(split_counts).into_iter().filter(|&splits| splits > 0) {
            schedules.push(Schedule { splits, warp_tiles, tokens, ..with_threads(WARP_THREADS * teams * splits) });
        }
    }
    schedules
}

/// The ways for a block to fetch its weights and its activations.
fn pipelines(block: &Schedule, matmul: &MatmulSpec, target: &Target) -> Vec<Schedule> {
    let chunks = tile_chunks(matmul);
    let warp_chunks = chunks.div_ceil(block.splits);
    let max_stages = warp_chunks.min(MAX_STAGES);
    let mut schedules = Vec::new();
    for stages in BTreeSet::from([1, 2, 4, warp_chunks]).into_iter().filter(|&stages| stages <= max_stages) {
        let mut schedule = Schedule { stages, ..block.clone() };
        schedule.segment_tiles = even_share(warp_chunks.div_ceil(stages), max_slab_batches(&schedule, matmul, target));

        let slab_chunks = chunks.min(batch_chunks(&schedule) * schedule.segment_tiles);
        let thread_octets = (CHUNK_OCTETS * input_rows(block, matmul) * slab_chunks).div_ceil(block.threads);
        for rounds in BTreeSet::from([1, 2, 5].map(|max_rounds| even_share(thread_octets, max_rounds))) {
            schedules.push(Schedule { rounds, ..schedule.clone() });
        }
    }
    schedules
}

/// The most batches whose activations fit in shared memory together, or 1 if none does.
fn max_slab_batches(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> usize {
    let other_bytes = 4 * schedule.threads + 256;
    let chunk_bytes = (CHUNK_INPUT_BYTES + CHUNK_SCALE_BYTES) * input_rows(schedule, matmul);
    let max_chunks = target.shared_bytes.saturating_sub(other_bytes) / chunk_bytes;
    (max_chunks / batch_chunks(schedule)).max(1)
}

/// The size of a piece, when `total` is cut evenly into as few pieces of at most `max_size` as will do.
fn even_share(total: usize, max_size: usize) -> usize {
    total.div_ceil(total.div_ceil(max_size))
}

/// Estimates the time of the busiest SM: its blocks' work, their waits, and the first fetch of the code. That fetch
/// makes each unrolled copy cost more than it hides.
fn cycles(schedule: &Schedule, matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> f64 {
    let &Schedule { threads, stages, warp_tiles, tokens, rounds, .. } = schedule;
    let costs = &target.profile().wgsl_gemv_costs;
    let main_blocks: usize = matmul.main_parts().iter().map(|part| blocks_of_part(part, block_tiles(schedule))).sum();
    let experts = matmul.routing.map_or(1, |routing| routing.top_k);
    let grid_blocks = main_blocks * matmul.tokens.div_ceil(tokens) * experts;
    let blocks = grid_blocks.div_ceil(target.multiprocessors);

    let registers = thread_registers(schedule, matmul);
    let resident = (costs.sm_registers / (registers * threads))
        .min(costs.sm_shared_bytes / shared_bytes(schedule, matmul, features))
        .min(costs.sm_threads / threads)
        .max(1);
    let working = blocks as f64 * block_work(schedule, matmul, target);
    let waiting = (blocks.div_ceil(resident) * block_waits(schedule, matmul, target)) as f64;
    let code_fetch = costs.chunk_code_cycles * stages * warp_tiles * (1 + tokens) + costs.round_code_cycles * rounds;

    // Registers that do not fit spill to memory.
    let sm_pressure = (registers * threads) as f64 / costs.sm_registers as f64;
    let thread_pressure = registers as f64 / costs.thread_registers as f64;
    let spill_factor = sm_pressure.max(thread_pressure).max(1.0);
    (working.max(waiting) + costs.overlap_weight * working.min(waiting) + code_fetch as f64) * spill_factor
}

/// The cycles for which one block keeps its SM busy, with instructions or with reading weights.
fn block_work(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> f64 {
    let &Schedule { splits, tokens, rounds, .. } = schedule;
    let costs = &target.profile().wgsl_gemv_costs;
    let tiles = block_tiles(schedule);
    let chunks = tile_chunks(matmul);
    let per_warp = costs.warp_instructions
        + costs.warp_token_instructions * tokens
        + costs.round_instructions * activation_fetches(schedule, matmul) * rounds;
    let unpacking = costs.chunk_instructions + matmul.layouts[0].extra_decoding_instructions();
    let per_chunk = unpacking + costs.chunk_token_instructions * tokens;
    let instructions = schedule.warps() * per_warp + tiles * chunks.next_multiple_of(splits) * per_chunk;
    let weight_bytes = tiles * chunks * matmul.layouts[0].chunk_bytes();
    (instructions as f64 / costs.instructions_per_cycle).max(weight_bytes as f64 / costs.bytes_per_cycle)
}

/// The cycles of one block's latencies, in turn.
fn block_waits(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> usize {
    let costs = &target.profile().wgsl_gemv_costs;
    let chunks = tile_chunks(matmul);
    let warp_chunks = chunks.div_ceil(schedule.splits) * schedule.warp_tiles;
    costs.block_wait
        + costs.batch_wait * chunks.div_ceil(batch_chunks(schedule))
        + costs.fetch_wait * activation_fetches(schedule, matmul)
        + costs.chunk_wait * warp_chunks * (1 + schedule.tokens)
}

/// How often a block waits for activations.
fn activation_fetches(schedule: &Schedule, matmul: &MatmulSpec) -> usize {
    let chunks = tile_chunks(matmul);
    let slabs = chunks.div_ceil(batch_chunks(schedule)).div_ceil(schedule.segment_tiles);
    let slab_octets = CHUNK_OCTETS * input_rows(schedule, matmul) * chunks.div_ceil(slabs);
    slabs * slab_octets.div_ceil(schedule.threads * schedule.rounds)
}

/// Estimates the registers of a thread.
fn thread_registers(schedule: &Schedule, matmul: &MatmulSpec) -> usize {
    const BASE_REGISTERS: usize = 20;
    const MULTIPLY_REGISTERS: usize = 16;

    let &Schedule { stages, warp_tiles, tokens, rounds, .. } = schedule;
    let layout = matmul.layouts[0];
    // A lane's share of a chunk is two rows of 32 codes, and a word of scales.
    let batch = stages * warp_tiles * (layout.fragment_words() + 1);
    let next_batch = if schedule.fetches_all_at_once(matmul) { 0 } else { batch };
    // An octet has its numbers, the norm's weights and the column factors.
    let octet = 8 + 8 * usize::from(matmul.norm.is_some()) + 4 * usize::from(layout.column_factors);
    let sums = tokens * (2 * warp_tiles + 1);
    // A thread either multiplies or rounds activations, so those share registers.
    BASE_REGISTERS + batch + (next_batch + MULTIPLY_REGISTERS).max(rounds * octet) + sums
}
