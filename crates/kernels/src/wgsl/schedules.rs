//! The schedules of the WGSL templates: their limits, their defaults, and the others worth trying.

use crate::{PartShape, Product, Schedule, Spec, Target, Wgsl};
use lowbeam_plan::{PAGE_TOKENS, Result, ensure};

const TEAM: usize = 16;
const ATTENTION_THREADS: usize = 4 * PAGE_TOKENS;

/// The rounded copies of a row that `gemv` keeps: two for a pair whose inputs or column factors differ.
pub(super) fn inputs(product: &Product) -> usize {
    1 + usize::from(product.parts[0].paired && (product.two_inputs || product.layouts[0].column_factors))
}

/// The cooperative matrices that a subgroup of `gemm` sums: down the weights' rows, and across the tokens.
pub(super) fn matrices(schedule: &Schedule, device: Wgsl) -> [usize; 2] {
    let (side, subgroup) = device.matrices.unwrap_or((16, 32));
    let columns = (schedule.threads / subgroup / 2).clamp(1, schedule.tokens.div_ceil(side));
    [subgroup * columns / 2 / side, schedule.tokens / columns / side]
}

/// The blocks of each part that follow from a schedule's other fields.
pub fn part_blocks(schedule: &Schedule, spec: &Spec) -> Vec<usize> {
    let (product, tiles) = match spec {
        Spec::Gemv(product) => (product, schedule.warps() / schedule.splits.max(1) * schedule.warp_tiles),
        Spec::Gemm(product) => (product, schedule.warps()),
        _ => return Vec::new(),
    };
    product.parts.iter().map(|part| part.tiles().div_ceil((tiles / part.matrices()).max(1))).collect()
}

/// Mirrors each template's workgroup variables.
pub fn shared_bytes(schedule: &Schedule, spec: &Spec) -> usize {
    let &Schedule { threads, tokens, queries, .. } = schedule;
    let reduce = 4 * (threads + 16);
    match spec {
        Spec::Gemv(product) => {
            reduce
                + 320 * inputs(product) * tokens * schedule.splits * schedule.stages * schedule.segment_tiles
                + 20 * threads
        }
        Spec::Gemm(_) => threads * 136,
        Spec::Attention(layer) => {
            let dim = layer.padded_dim();
            4 * ((queries + 2) * dim
                + 3 * threads
                + (queries * threads).max(4 * dim + 4)
                + queries * (PAGE_TOKENS + 4)
                + PAGE_TOKENS
                + 8)
        }
        Spec::Store(layer) => 4 * (threads / TEAM * layer.padded_dim() + 3 * threads),
        Spec::Delta { key_dim, .. } => 4 * tokens * (2 * key_dim.next_multiple_of(4) + threads + 20),
        Spec::Route { experts } => reduce + 4 * experts.next_multiple_of(4),
        Spec::Sort { experts } => 8 * experts.next_multiple_of(4),
        Spec::Pick => reduce + 4 * (2048 + 68),
        _ => reduce,
    }
}

/// Refuses a schedule by the limit that it breaks.
pub fn check(schedule: &Schedule, spec: &Spec, target: &Target, device: Wgsl) -> Result<()> {
    let &Schedule { threads, tokens, splits, stages, warp_tiles, queries, .. } = schedule;
    let fits = threads.is_multiple_of(32) && (32..=device.threads).contains(&threads);
    ensure!(fits, "{threads} threads are not a multiple of 32 within the device's limit of {}", device.threads);
    match spec {
        Spec::Gemv(product) => {
            ensure!(
                schedule.warps().is_multiple_of(splits),
                "{splits} splits do not divide the {} warps",
                schedule.warps()
            );
            ensure!((1..=16).contains(&stages), "{stages} stages are outside the limit of 1 to 16");
            ensure!(schedule.segment_tiles > 0, "a slab needs at least one batch of chunks");
            let least = product.parts[0].matrices();
            ensure!(
                (least..=2).contains(&warp_tiles),
                "{warp_tiles} tiles a warp are outside the limit of {least} to 2"
            );
            let most = if product.routing.is_some() { 1 } else { 16 };
            ensure!((1..=most).contains(&tokens), "{tokens} tokens a block are outside the limit of 1 to {most}");
        }
        Spec::Gemm(product) => {
            let (side, subgroup) = device.matrices.unwrap_or_default();
            ensure!(side > 0, "this gemm needs cooperative matrices, which the target lacks");
            let fits = threads.is_power_of_two()
                && threads >= 2 * subgroup.max(32)
                && matrices(schedule, device).iter().all(|&count| count > 0);
            ensure!(fits, "{threads} threads are not a power of two of at least two subgroups");
            ensure!(
                tokens == product.slot_size(target),
                "the tokens of a block must be the slots' {}",
                product.slot_size(target)
            );
            ensure!((splits, warp_tiles) == (1, 1), "this gemm has a limit of one split and one tile a warp");
        }
        Spec::Attention(layer) => {
            ensure!(
                (threads, tokens) == (ATTENTION_THREADS, PAGE_TOKENS),
                "attention needs {ATTENTION_THREADS} threads and tiles of {PAGE_TOKENS} keys"
            );
            ensure!(
                (1..=threads / TEAM - 2).contains(&queries),
                "{queries} queries a block are outside the limit of 1 to {}",
                threads / TEAM - 2
            );
            ensure!((1..=1024).contains(&schedule.segment_tiles), "a segment has a limit of 1 to 1024 tiles");
            let most = if layer.decoding { 1024 } else { 1 };
            ensure!((1..=most).contains(&splits), "{splits} splits are outside the limit of 1 to {most}");
        }
        Spec::Store(_) => ensure_that(schedule.team == TEAM, "a team must be 16 threads")?,
        Spec::Conv { taps, decoding } => {
            ensure_that(
                if *decoding { tokens == 1 } else { (*taps.max(&2)..=64).contains(&tokens) },
                "a block's rows must cover the taps, up to a limit of 64",
            )?;
        }
        Spec::Delta { value_dim, .. } => {
            ensure!(threads >= *value_dim, "{threads} threads are fewer than the {value_dim} value dimensions");
            ensure!((1..=16).contains(&tokens), "{tokens} tokens at a time are outside the limit of 1 to 16");
        }
        Spec::Pick => ensure_that(threads >= 64, "picking needs at least 64 threads")?,
        Spec::Turns | Spec::Stamp => ensure_that(false, "this kernel exists only for CUDA")?,
        _ => {}
    }
    ensure!(
        schedule.part_blocks == part_blocks(schedule, spec),
        "the blocks of the parts do not follow from the schedule"
    );
    let (bytes, room) = (shared_bytes(schedule, spec), target.shared_bytes);
    ensure!(bytes <= room, "{bytes} bytes of shared memory exceed the device's limit of {room}");
    Ok(())
}

fn ensure_that(holds: bool, message: &str) -> Result<()> {
    ensure!(holds, "{message}");
    Ok(())
}

pub fn choose(spec: &Spec, target: &Target, device: Wgsl) -> Result<Schedule> {
    let mut all = proposals(spec, target, device);
    let first = all.iter().position(|schedule| check(schedule, spec, target, device).is_ok()).unwrap_or(all.len() - 1);
    let schedule = all.swap_remove(first);
    check(&schedule, spec, target, device)
        .map_err(|cause| lowbeam_plan::Error(format!("a layer does not fit this GPU ({cause}): use --device cpu")))?;
    Ok(schedule)
}

/// The most promising first.
pub fn candidates(spec: &Spec, target: &Target, device: Wgsl) -> Vec<Schedule> {
    proposals(spec, target, device)
        .into_iter()
        .filter(|schedule| check(schedule, spec, target, device).is_ok())
        .take(24)
        .collect()
}

/// In order of preference, whether or not they fit; never none.
fn proposals(spec: &Spec, target: &Target, device: Wgsl) -> Vec<Schedule> {
    let base = Schedule { resident: 1, splits: 1, warp_tiles: 1, team: TEAM, ..Schedule::default() };
    let with_threads = |counts: &[usize], tokens: usize| {
        counts.iter().map(|&threads| Schedule { threads, tokens, ..base.clone() }).collect()
    };
    let mut all: Vec<Schedule> = match spec {
        Spec::Gemv(product) => gemv(spec, product, target, &base),
        Spec::Gemm(product) => with_threads(&[256, 128, 64], product.slot_size(target)),
        Spec::Attention(layer) => {
            let even = layer.group.div_ceil(layer.group.div_ceil(8));
            let units = layer.tokens * layer.kv_heads;
            let queries = match layer.decoding {
                // Reading a few pages once for each query costs less than leaving the device empty.
                true if layer.short && units * layer.group <= target.multiprocessors => [1, even.div_ceil(2), even],
                true => [even, even.div_ceil(2), 1],
                false => [8, 4, 1],
            };
            let splits = if layer.decoding { (4 * target.multiprocessors / units).clamp(1, 64) } else { 1 };
            let each = |queries| {
                [2, 4, 1, 8].map(|segment_tiles| Schedule {
                    threads: ATTENTION_THREADS,
                    tokens: PAGE_TOKENS,
                    queries,
                    splits,
                    segment_tiles,
                    ..base.clone()
                })
            };
            queries.into_iter().flat_map(each).collect()
        }
        Spec::Store(_) => with_threads(&[128, 32], 0),
        Spec::Conv { taps, decoding } => with_threads(&[128], if *decoding { 1 } else { 8.max(*taps) }),
        Spec::Delta { value_dim, decoding, .. } => {
            let lengths: &[usize] = if *decoding { &[1] } else { &[8, 4, 1] };
            lengths
                .iter()
                .map(|&tokens| Schedule { threads: value_dim.next_multiple_of(32), tokens, ..base.clone() })
                .collect()
        }
        Spec::Pick => with_threads(&[device.threads.min(1024), 256], 0),
        Spec::Prepare { width: run, .. } | Spec::Map { run } => {
            with_threads(&[run.div_ceil(4).next_power_of_two().clamp(32, 256)], 0)
        }
        Spec::Sort { .. } | Spec::Read => with_threads(&[256], 0),
        // The lowering gives each warp of `route` a row.
        Spec::Route { .. } => with_threads(&[32], 0),
        _ => with_threads(&[64], 0),
    };
    all.iter_mut().for_each(|schedule| schedule.part_blocks = part_blocks(schedule, spec));
    all.dedup();
    all
}

fn gemv(spec: &Spec, product: &Product, target: &Target, base: &Schedule) -> Vec<Schedule> {
    // A deterministic product has one kernel for every step.
    let rows = if product.deterministic { 4 } else { product.tokens };
    let most_tokens = if product.routing.is_some() { 1 } else { rows.min(8) };
    let chunks = product.parts.iter().map(PartShape::chunks).max().unwrap_or(1);
    let mut all = Vec::new();
    for tokens in [8, 4, 2, 1].into_iter().filter(|&tokens| tokens <= most_tokens) {
        for (threads, splits) in
            [(256, 8), (256, 4), (256, 2), (256, 1), (128, 4), (128, 2), (128, 1), (512, 16), (512, 8), (512, 4)]
        {
            for warp_tiles in product.parts[0].matrices()..=2 {
                // The weights that are fetched ahead wait in registers.
                let most = (if tokens == 1 { 40 } else { 20 }) / (warp_tiles * (2 * product.layouts[0].bits + 1));
                for stages in
                    [1, 2, 4].into_iter().filter(|&stages| stages == 1 || stages <= most.min(chunks.div_ceil(splits)))
                {
                    let mut schedule = Schedule { threads, splits, warp_tiles, tokens, stages, ..base.clone() };
                    let room = target.shared_bytes.saturating_sub(shared_bytes(&schedule, spec));
                    let (batches, fitting) =
                        (chunks.div_ceil(splits * stages), room / (320 * inputs(product) * tokens * splits * stages));
                    schedule.segment_tiles = batches.div_ceil(batches.div_ceil(fitting.max(1)));
                    all.push(schedule);
                }
            }
        }
    }
    all.sort_by_cached_key(|schedule| gemv_cycles(spec, product, rows, schedule, target) as u64);
    all
}

/// The busiest multiprocessor's time: its blocks' instructions or bytes, and the waits that other blocks do not cover.
fn gemv_cycles(spec: &Spec, product: &Product, rows: usize, schedule: &Schedule, target: &Target) -> f64 {
    let &Schedule { threads, splits, stages, warp_tiles, tokens, .. } = schedule;
    let choices = product.routing.map_or(1, |routing| routing.top_k);
    let blocks = (part_blocks(schedule, spec).iter().sum::<usize>() * rows.div_ceil(tokens) * choices)
        .div_ceil(target.multiprocessors);
    let chunks = product.parts.iter().map(PartShape::chunks).max().unwrap_or(1);
    let (batches, tiles) = (chunks.div_ceil(splits * stages), schedule.warps() / splits * warp_tiles);
    let slabs = batches.div_ceil(schedule.segment_tiles);
    let rounds = inputs(product) * tokens * slabs * (16 * chunks.div_ceil(slabs)).div_ceil(threads);
    let instructions = schedule.warps() * (130 * rounds + 200 + 100 * tokens)
        + tiles * chunks.next_multiple_of(splits) * (55 + 55 * tokens);
    let work = (instructions as f64 / 2.5).max((tiles * chunks * product.layouts[0].chunk_bytes()) as f64 / 14.0);
    let registers = 56 + 2 * stages * warp_tiles * (2 * product.layouts[0].bits + 1) + 8 * tokens;
    let resident = 65536 / (registers * threads);
    let waits = 3000 + 900 * batches + 500 * rounds + 100 * stages * warp_tiles * tokens;
    let turns = blocks.div_ceil(resident.max(1)) * if resident == 0 { 4 } else { 1 };
    let (busy, idle) = (blocks as f64 * work, (turns * waits) as f64);
    busy.max(idle) + 0.5 * busy.min(idle)
}
