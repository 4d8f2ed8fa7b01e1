//! The schedules of CUDA's GEMV. Each part's tiles are dealt among blocks, and each warp of a block streams a run of
//! their chunks through its own ring buffer in shared memory.

use super::occupancy::{BLOCK_SUM_BYTES, deepest_pipeline, shared_bytes_among};
use crate::kernel::layout::{CHUNK_INPUT_BYTES, FETCH_BYTES, Layout, TILE_HEADER_BYTES, TILE_ROWS};
use crate::kernel::schedule::Schedule;
use crate::kernel::spec::{MatmulSpec, PartShape};
use crate::kernel::target::Target;
use lowbeam_plan::{NormKind, Result, ensure};

/// The most tiles that a block can hold, counting those of both matrices of a pair.
const MAX_BLOCK_TILES: usize = 32;
/// The threads of a block whose input leaves no room for the rings of more warps.
const FALLBACK_THREADS: usize = 128;
/// How far a block stays under its share of an SM's shared memory, or goes over it to keep another block out.
const MARGIN_BYTES: usize = 256;

/// The columns of the input that a thread quantises at a time.
const THREAD_COLUMNS: usize = 8;

/// The threads and the resident blocks that tuning tries.
const TUNED_BLOCKS: [(usize, usize); 5] = [(512, 2), (256, 2), (256, 4), (512, 1), (1024, 1)];

impl MatmulSpec {
    /// Whether CUDA's GEMV turns even quantised weights into f16, and does not multiply them as integers.
    pub(crate) fn dequantizes_to_f16(&self) -> bool {
        self.deterministic || self.tokens > 1 || self.norm == Some(NormKind::Layer)
    }

    /// The shared memory in which a block of CUDA's GEMV or GEMM keeps the table of a grid. An entry takes a word.
    pub(crate) fn grid_table_bytes(&self) -> usize {
        let grids = self.layouts.iter().filter_map(|layout| layout.grid);
        grids.map(|grid| size_of::<u32>() * grid.grid.entries().len()).max().unwrap_or(0)
    }

    /// The chunks of input, and of column factors, that a block of CUDA's GEMV keeps for each token.
    pub(crate) fn input_chunks(&self) -> usize {
        let has_factors = self.layouts.iter().any(|layout| layout.column_factors);
        let chunks_of = |part: &PartShape| {
            let inputs = if self.two_inputs { part.matrices() } else { 1 };
            let factor_rows = if has_factors { part.matrices() } else { 0 };
            // An input of f16 lies apart from the factors, and one of integers takes their place.
            let rows = if self.dequantizes_to_f16() { inputs + factor_rows } else { inputs.max(factor_rows) };
            rows * part.chunks()
        };
        self.parts.iter().map(chunks_of).max().unwrap_or(0)
    }

    /// The scales of an input that CUDA's GEMV rounds to integers. An input of f16 has padding in their place.
    pub(crate) fn scale_groups(&self) -> usize {
        const PADDING_GROUPS: usize = 8;
        if self.dequantizes_to_f16() {
            return PADDING_GROUPS;
        }
        let has_groups_of_16 = self.layouts.iter().any(Layout::has_scales_of_16);
        let groups_per_chunk = if has_groups_of_16 { 8 } else { 4 };
        groups_per_chunk * self.input_chunks()
    }
}

impl Schedule {
    /// The bytes of one warp's ring in CUDA's GEMV.
    pub(crate) fn ring_bytes(&self, layouts: &[Layout]) -> usize {
        self.stages * layouts.iter().map(Layout::chunk_bytes).max().unwrap_or(0)
    }

    /// The tiles that a block of CUDA's GEMV has room for.
    pub(crate) fn gemv_block_tiles(&self, matmul: &MatmulSpec) -> usize {
        max_over_parts(self, matmul, |part, tiles| tiles * part.matrices()).unwrap_or(MAX_BLOCK_TILES)
    }

    /// The warps of CUDA's GEMV that stream weights. The segments of a deterministic sum cannot be cut, so they may
    /// leave some warps idle, and the others then get deeper rings.
    pub(crate) fn streaming_warps(&self, matmul: &MatmulSpec) -> usize {
        if !matmul.deterministic {
            return self.warps();
        }
        let busy_warps = |part: &PartShape, tiles: usize| {
            let segments = tiles * matmul.k_segments;
            let segments_per_warp = segments.div_ceil(self.warps() / part.matrices());
            part.matrices() * segments.div_ceil(segments_per_warp)
        };
        max_over_parts(self, matmul, busy_warps).unwrap_or(0)
    }

    /// The sums of a tile's rows that a block of CUDA's GEMV keeps: one for each segment if it is deterministic, and
    /// otherwise one wherever a tile or a warp's run ends.
    pub(crate) fn gemv_partial_sums(&self, matmul: &MatmulSpec) -> usize {
        if !matmul.deterministic {
            return self.gemv_block_tiles(matmul) + self.warps();
        }
        max_over_parts(self, matmul, |part, tiles| part.matrices() * tiles * matmul.k_segments).unwrap_or(0)
    }
}

/// The greatest `size(part, the tiles of one matrix in the part's fullest block)`, if the blocks have been dealt.
fn max_over_parts(
    schedule: &Schedule,
    matmul: &MatmulSpec,
    size: impl Fn(&PartShape, usize) -> usize,
) -> Option<usize> {
    let parts = matmul.parts.iter().zip(&schedule.part_blocks);
    parts.map(|(part, &blocks)| size(part, part.tiles().div_ceil(blocks))).max()
}

pub fn shared_bytes(schedule: &Schedule, matmul: &MatmulSpec) -> usize {
    let rings = schedule.streaming_warps(matmul) * schedule.ring_bytes(&matmul.layouts);
    let headers = schedule.gemv_block_tiles(matmul) * TILE_HEADER_BYTES;
    let token_sums = schedule.gemv_partial_sums(matmul) * 4 * TILE_ROWS;
    let token_input = matmul.input_chunks() * CHUNK_INPUT_BYTES + 8 * matmul.scale_groups() + BLOCK_SUM_BYTES;
    let exchange = if matmul.hadamard_len > 0 { size_of::<f32>() * THREAD_COLUMNS * schedule.threads } else { 0 };
    let needed = rings + headers + matmul.tokens * (token_sums + token_input) + matmul.grid_table_bytes() + exchange;
    needed.max(schedule.least_shared_bytes)
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec) -> Result<()> {
    let &Schedule { threads, stages, splits, ref part_blocks, .. } = schedule;
    let parts = &matmul.parts;
    ensure!(schedule.warps() >= matmul.tokens, "gemv needs a warp for each of its {} rows", matmul.tokens);
    ensure!(
        holds_hadamard_blocks(matmul, threads),
        "{threads} threads cannot hold whole Hadamard blocks of {}",
        matmul.hadamard_len
    );
    ensure!(stages > 0, "gemv needs at least 1 stage");
    ensure!(splits == 1, "gemv splits its sums among warps, so it takes 1 split, not {splits}");
    ensure!(
        part_blocks.len() == parts.len(),
        "{} parts need as many counts of blocks, not {part_blocks:?}",
        parts.len()
    );
    for (part, blocks) in parts.iter().zip(part_blocks) {
        ensure!(schedule.warps() >= part.matrices(), "a pair of matrices needs at least 64 threads, not {threads}");
        let min_blocks = min_blocks(part, threads);
        let tiles = part.tiles();
        ensure!(
            (min_blocks..=tiles).contains(blocks),
            "{tiles} tiles need {min_blocks} to {tiles} blocks of {threads} threads, not {blocks}"
        );
    }
    Ok(())
}

fn holds_hadamard_blocks(matmul: &MatmulSpec, threads: usize) -> bool {
    (THREAD_COLUMNS * threads).is_multiple_of(matmul.hadamard_len.max(1))
}

/// The fewest blocks for a part. A block holds only so many tiles, and needs a thread to finish each row.
fn min_blocks(part: &PartShape, threads: usize) -> usize {
    let block_tiles = (threads / TILE_ROWS).clamp(1, MAX_BLOCK_TILES / part.matrices());
    part.tiles().div_ceil(block_tiles)
}

/// The bytes of weights that the busiest of a part's blocks reads.
fn block_load(part: &PartShape, blocks: usize) -> usize {
    part.tiles().div_ceil(blocks) * part.chunks() * part.chunk_bytes * part.matrices()
}

/// Gives each part its blocks, with loads as even as can be. Where the tiles allow, the blocks fill whole waves of SMs,
/// and at least `min_waves` of them.
pub fn deal_blocks(matmul: &MatmulSpec, target: &Target, threads: usize, min_waves: usize) -> Vec<usize> {
    let parts = &matmul.parts;
    let mut part_blocks: Vec<usize> = parts.iter().map(|part| min_blocks(part, threads)).collect();
    let dealt: usize = part_blocks.iter().sum();
    // The grid repeats these blocks for each expert or column slice.
    let waves = min_waves.max((dealt * matmul.choices()).div_ceil(target.multiprocessors));
    let wanted = waves * target.multiprocessors / matmul.choices();
    for _ in dealt..wanted {
        let divisible = (0..parts.len()).filter(|&index| part_blocks[index] < parts[index].tiles());
        let Some(busiest) = divisible.max_by_key(|&index| block_load(&parts[index], part_blocks[index])) else { break };
        part_blocks[busiest] += 1;
    }
    part_blocks
}

/// The default has one block for each SM where the tiles allow. If it can, it leaves room for a block of the next
/// kernel to start beside it.
pub fn choose(matmul: &MatmulSpec, target: &Target) -> Option<Schedule> {
    let threads = target.profile().gemv_threads;
    let fit = |threads, resident| fit_block(matmul, target, threads, resident);
    // Several rows need all the registers.
    if matmul.tokens > 1 {
        return fit(threads, 1);
    }
    let usual = fit(threads, 2).or_else(|| fit(threads, 1));
    // The threads set the order of the norm's sum.
    if matmul.deterministic { usual } else { usual.or_else(|| fit(FALLBACK_THREADS, 1)) }
}

/// The schedule with the deepest useful rings for a shape of block, if any fits.
fn fit_block(matmul: &MatmulSpec, target: &Target, threads: usize, resident: usize) -> Option<Schedule> {
    if !holds_hadamard_blocks(matmul, threads) {
        return None;
    }
    let part_blocks = deal_blocks(matmul, target, threads, 1);
    let room = room_among(resident, target);
    let mut parts = matmul.parts.iter().zip(&part_blocks);
    let streams_weights = parts.any(|(part, &blocks)| !part.paired && block_load(part, blocks) > room / 4 * 3);
    let depths = &target.profile().pipeline_depths;
    let fetches = match matmul.tokens {
        1 if matmul.deterministic && streams_weights => depths.deterministic_gemv,
        1 => depths.gemv,
        _ => depths.small_batch_gemv,
    };
    let schedule = Schedule { threads, resident, splits: 1, part_blocks, ..Schedule::default() };
    let schedule = deepest_rings(&schedule, matmul, target, fetches)?;
    let exclusive = if matmul.exclusive_sm { with_exclusive_sm(&schedule, matmul, target) } else { None };
    Some(exclusive.unwrap_or(schedule))
}

/// The shared memory that a block may fill, if `resident` blocks share an SM.
fn room_among(resident: usize, target: &Target) -> usize {
    shared_bytes_among(resident, target) - MARGIN_BYTES
}

/// The schedule with the deepest rings that fit, of at most `max_fetches` fetches.
fn deepest_rings(schedule: &Schedule, matmul: &MatmulSpec, target: &Target, max_fetches: usize) -> Option<Schedule> {
    let fitting_chunks = matmul.layouts.iter().map(|layout| FETCH_BYTES / layout.chunk_bytes()).min();
    let chunks_per_fetch = fitting_chunks.unwrap_or(1).max(1);
    let mut max_stages = max_fetches * chunks_per_fetch;
    let widest = matmul.layouts.iter().max_by_key(|layout| layout.chunk_bytes());
    if let Some(grid) = widest.filter(|layout| layout.grid.is_some()) {
        let grid_stages = target.profile().pipeline_depths.grid_gemv_bytes / grid.chunk_bytes();
        max_stages = max_stages.min(grid_stages.max(chunks_per_fetch));
    }
    let room = room_among(schedule.resident, target);
    deepest_pipeline(schedule, max_stages, |schedule| shared_bytes(schedule, matmul) <= room)
}

/// The schedule with just over half of an SM's shared memory, which keeps two of its blocks off one SM. That can help
/// only where kernels overlap, two blocks would fit an SM, and there are SMs for all blocks.
fn with_exclusive_sm(schedule: &Schedule, matmul: &MatmulSpec, target: &Target) -> Option<Schedule> {
    let is_one_wave = schedule.blocks_of_all_parts() * matmul.choices() <= target.multiprocessors;
    let can_help = target.profile().has_pdl && schedule.resident == 2 && is_one_wave;
    can_help.then(|| Schedule { least_shared_bytes: shared_bytes_among(2, target) + MARGIN_BYTES, ..schedule.clone() })
}

/// Tries each shape of block with one or more waves, and with full, two-thirds and one-third rings.
pub fn alternatives(matmul: &MatmulSpec, target: &Target) -> Vec<Schedule> {
    let mut schedules = Vec::new();
    for (threads, resident) in TUNED_BLOCKS {
        let block = Schedule { threads, resident, splits: 1, ..Schedule::default() };
        let Some(deepest) = deepest_rings(&block, matmul, target, target.profile().pipeline_depths.gemv) else {
            continue;
        };
        for waves in [1, 2, 4].into_iter().filter(|&waves| waves <= resident) {
            let part_blocks = deal_blocks(matmul, target, threads, waves);
            for thirds in [3, 2, 1] {
                let stages = (thirds * deepest.stages).div_ceil(3);
                let schedule = Schedule { stages, part_blocks: part_blocks.clone(), ..block.clone() };
                schedules.extend(with_exclusive_sm(&schedule, matmul, target));
                schedules.push(schedule);
            }
        }
    }
    schedules
}
