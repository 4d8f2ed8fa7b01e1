//! The schedules of CUDA's GEMM. The default is the shape of block and the split-K with the fewest estimated cycles.

use super::occupancy::{MAX_THREAD_REGISTERS, SM_REGISTERS, deepest_pipeline, shared_bytes_among};
use crate::kernel::layout::{CHUNK_INPUT_BYTES, TILE_ROWS};
use crate::kernel::profile::GemmBlock;
use crate::kernel::schedule::Schedule;
use crate::kernel::spec::{MatmulSpec, PartShape};
use crate::kernel::target::Target;
use lowbeam_plan::{Result, ensure};
use std::cmp::Ordering;

/// The most blocks along the second and third axes of a grid.
const MAX_GRID_BLOCKS: usize = 65_535;
/// The threads that issue one `wgmma` together.
const WARP_GROUP_THREADS: usize = 128;

/// The shapes of block that tuning tries beside the profile's.
const EXTRA_TUNED_BLOCKS: [GemmBlock; 4] = [
    GemmBlock { threads: 384, warp_tiles: 1, resident: 1 },
    GemmBlock { threads: 384, warp_tiles: 2, resident: 1 },
    GemmBlock { threads: 512, warp_tiles: 1, resident: 1 },
    GemmBlock { threads: 128, warp_tiles: 1, resident: 3 },
];
/// How many numbers of splits tuning tries for each shape of block.
const TUNED_SPLIT_COUNTS: usize = 3;

impl Schedule {
    /// The segments of a deterministic sum that one block of the GEMM takes in turn.
    pub fn block_segments(&self, matmul: &MatmulSpec) -> usize {
        matmul.k_segments.div_ceil(self.splits)
    }
}

/// The blocks of each part that follow from the threads and the tiles of a warp.
pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    let block_tiles = schedule.warps().saturating_mul(schedule.warp_tiles);
    matmul.parts.iter().map(|part| part.tiles().div_ceil((block_tiles / part.matrices()).max(1))).collect()
}

/// The blocks of the whole grid that the busiest SM gets.
fn blocks_per_sm(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> usize {
    let blocks = matmul.slot_blocks(schedule.tokens) * schedule.blocks_of_all_parts() * schedule.splits;
    blocks.div_ceil(target.multiprocessors)
}

/// The bytes of activations and of weights that a block fetches for one chunk of the columns.
fn stage_bytes(schedule: &Schedule, matmul: &MatmulSpec) -> usize {
    let inputs = if matmul.two_inputs { 2 } else { 1 };
    let activations = inputs * schedule.tokens * CHUNK_INPUT_BYTES;
    let weights = schedule.warps() * schedule.warp_tiles * matmul.layouts[0].staged_bytes();
    activations + weights
}

pub fn shared_bytes(schedule: &Schedule, matmul: &MatmulSpec) -> usize {
    const BARRIER_BYTES: usize = 16;
    let needed = schedule.stages * (stage_bytes(schedule, matmul) + BARRIER_BYTES) + matmul.grid_table_bytes();
    needed.max(schedule.least_shared_bytes)
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> Result<()> {
    let &Schedule { threads, stages, warp_tiles, tokens, .. } = schedule;
    let slots = matmul.slots_per_block(target);
    ensure!(tokens == slots, "the input is prepared in blocks of {slots} tokens, not {tokens}");
    ensure!((1..=2).contains(&warp_tiles), "a warp holds 1 or 2 tiles, not {warp_tiles}");
    ensure!(warp_tiles == 2 || !matmul.parts[0].paired, "a pair of matrices needs 2 tiles a warp, not 1");

    let has_wgmma = target.profile().has_wgmma;
    ensure!(
        !has_wgmma || threads.is_multiple_of(WARP_GROUP_THREADS),
        "wgmma needs whole groups of {WARP_GROUP_THREADS} threads, not {threads}"
    );
    // The copy engine refills a stage only once the next is under way.
    let min_stages = if has_wgmma { 2 } else { 1 };
    ensure!(stages >= min_stages, "the stages of gemm must be at least {min_stages}, not {stages}");
    check_splits(schedule.splits, matmul)?;
    check_registers(schedule, matmul)?;

    let blocks = part_blocks(schedule, matmul);
    let given = &schedule.part_blocks;
    ensure!(*given == blocks, "these threads and tiles need {blocks:?} blocks, not {given:?}");
    ensure!(
        schedule.blocks_of_all_parts() <= MAX_GRID_BLOCKS,
        "{blocks:?} blocks exceed the limit of {MAX_GRID_BLOCKS}"
    );
    Ok(())
}

fn check_splits(splits: usize, matmul: &MatmulSpec) -> Result<()> {
    let max_splits = matmul.max_splits();
    ensure!(
        (1..=max_splits).contains(&splits),
        "the splits of this matmul must be from 1 to {max_splits}, not {splits}"
    );
    let segments = matmul.k_segments;
    ensure!(
        !matmul.deterministic || segments.is_multiple_of(splits),
        "{splits} splits do not divide the {segments} segments of a deterministic matmul"
    );
    Ok(())
}

fn check_registers(schedule: &Schedule, matmul: &MatmulSpec) -> Result<()> {
    // These are what a thread needs beside its sums: once, and for each tile.
    const BASE_REGISTERS: usize = 36;
    const TILE_REGISTERS: usize = 44;

    let tile_sums = schedule.tokens / 2;
    // A block that takes all segments in turn keeps their total beside the present one's sums.
    let tile_totals = if schedule.splits == 1 && matmul.k_segments > 1 { tile_sums } else { 0 };
    let per_thread = BASE_REGISTERS + schedule.warp_tiles * (TILE_REGISTERS + tile_sums + tile_totals);
    ensure!(
        per_thread <= MAX_THREAD_REGISTERS,
        "{per_thread} registers a thread exceed the limit of {MAX_THREAD_REGISTERS}"
    );
    let per_sm = per_thread * schedule.threads * schedule.resident;
    ensure!(
        per_sm <= SM_REGISTERS,
        "{per_sm} registers exceed the limit of {SM_REGISTERS}: lower the threads, tiles or resident blocks"
    );
    Ok(())
}

pub fn choose(matmul: &MatmulSpec, target: &Target) -> Option<Schedule> {
    let max_splits = if matmul.deterministic { matmul.k_segments } else { matmul.max_useful_splits() };
    let fitting = target.profile().gemm_blocks.iter().filter_map(|&block| fit_block(block, matmul, target));
    let fastest = fitting
        .flat_map(|schedule| with_each_split(schedule, max_splits))
        .filter(|schedule| check(schedule, matmul, target).is_ok())
        .min_by(by_cycles(matmul, target))?;
    Some(spread_over_sms(fastest, matmul, target))
}

/// Tries each shape of block with its best few splits, and with shallower pipelines.
pub fn alternatives(matmul: &MatmulSpec, target: &Target) -> Vec<Schedule> {
    let blocks = target.profile().gemm_blocks.iter().copied().chain(EXTRA_TUNED_BLOCKS);
    let mut schedules = Vec::new();
    let mut shallow = Vec::new();
    for deepest in blocks.filter_map(|block| fit_block(block, matmul, target)) {
        let mut split: Vec<_> = with_each_split(deepest.clone(), matmul.max_useful_splits()).collect();
        split.sort_by(by_cycles(matmul, target));
        // A shallower pipeline leaves room for the next kernel to start.
        shallow.push(Schedule { stages: deepest.stages.min(3), ..split[0].clone() });
        shallow.push(Schedule { stages: deepest.stages.min(2), ..deepest });
        schedules.extend(split.into_iter().take(TUNED_SPLIT_COUNTS));
    }
    schedules.append(&mut shallow);
    schedules.sort_by(by_cycles(matmul, target));
    schedules.into_iter().map(|schedule| spread_over_sms(schedule, matmul, target)).collect()
}

/// The deepest pipeline for a shape of block, if that is possible. It has one split for each segment, which is the most
/// that it may have to take.
fn fit_block(block: GemmBlock, matmul: &MatmulSpec, target: &Target) -> Option<Schedule> {
    let GemmBlock { threads, warp_tiles, resident } = block;
    let tokens = matmul.slots_per_block(target);
    let mut schedule =
        Schedule { threads, resident, warp_tiles, tokens, splits: matmul.k_segments, ..Schedule::default() };
    schedule.part_blocks = part_blocks(&schedule, matmul);
    let room = shared_bytes_among(resident, target);
    deepest_pipeline(&schedule, target.profile().pipeline_depths.gemm, |schedule| {
        shared_bytes(schedule, matmul) <= room
    })
    .filter(|schedule| check(schedule, matmul, target).is_ok())
}

fn with_each_split(schedule: Schedule, max_splits: usize) -> impl Iterator<Item = Schedule> {
    (1..=max_splits).map(move |splits| Schedule { splits, ..schedule.clone() })
}

/// Blocks that are placed while another kernel runs would pile up on the SMs that it leaves free. Asking for so much
/// shared memory that one more would not fit keeps each SM to its share.
fn spread_over_sms(schedule: Schedule, matmul: &MatmulSpec, target: &Target) -> Schedule {
    const EXCESS_BYTES: usize = 256;
    let share = blocks_per_sm(&schedule, matmul, target);
    let can_help = target.profile().has_pdl && share <= schedule.resident;
    let least_shared_bytes = if can_help { shared_bytes_among(share + 1, target) + EXCESS_BYTES } else { 0 };
    Schedule { least_shared_bytes, ..schedule }
}

fn by_cycles(matmul: &MatmulSpec, target: &Target) -> impl Fn(&Schedule, &Schedule) -> Ordering {
    |left, right| cycles(left, matmul, target).total_cmp(&cycles(right, matmul, target))
}

/// Estimates the time of the busiest SM: the longer of its blocks' latencies in turn and of their work together.
pub fn cycles(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> f64 {
    let costs = &target.profile().gemm_costs;
    let blocks = blocks_per_sm(schedule, matmul, target);
    let waves = blocks.div_ceil(schedule.resident) as f64;
    let widest_chunks = matmul.parts.iter().map(PartShape::chunks).max().unwrap_or(1);
    let chunks = widest_chunks.div_ceil(schedule.splits) as f64;
    let tiles = (schedule.warps() * schedule.warp_tiles) as f64;
    let tokens = schedule.tokens as f64;

    // For each chunk, a block keeps three units busy, which mostly overlap.
    let multiply = tiles * tokens;
    let decoding_cycles = matmul.layouts[0].extra_decoding_instructions() as f64 / costs.instructions_per_cycle;
    let dequantize = tiles * (costs.dequantize_cycles + decoding_cycles);
    let traffic = stage_bytes(schedule, matmul) as f64 / costs.l2_bytes_per_cycle;
    let chunk_work = multiply.max(dequantize).max(traffic) + costs.exposed_share * (dequantize + traffic);

    // A chunk also takes as long as one warp's chain of instructions, or as its share of a fetch.
    let tile_latency = costs.chunk_latency + costs.token_latency * tokens.max(costs.min_latency_tokens);
    let fetch_latency = costs.fetch_latency / (schedule.stages as f64 - costs.busy_stages);
    let chunk_latency = (schedule.warp_tiles as f64 * tile_latency).max(fetch_latency);

    // With split-K, each block writes its partial sums, and the last reads them all.
    let result_bytes = tiles * tokens * (4 * TILE_ROWS) as f64;
    let partial_copies = ((schedule.splits + 1) * schedule.block_segments(matmul)) as f64;
    let merge = match schedule.splits {
        1 => 0.0,
        _ => costs.merge_cycles + partial_copies * result_bytes / costs.l2_bytes_per_cycle,
    };
    let start_and_end = costs.block_cycles + result_bytes / costs.result_bytes_per_cycle + merge;

    (waves * chunks * chunk_latency).max(blocks as f64 * chunks * chunk_work) + waves * start_and_end
}
