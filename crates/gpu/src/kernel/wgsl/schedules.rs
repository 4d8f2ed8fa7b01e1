//! The schedules of the WGSL templates: their limits, their defaults, and the others worth trying.

use crate::kernel::{PartShape, Product, Schedule, Spec, Target, Wgsl};
use lowbeam_plan::{PAGE_TOKENS, Result, ensure};
use std::collections::BTreeSet;

const TEAM: usize = 16;
const ATTENTION_THREADS: usize = 4 * PAGE_TOKENS;

/// The rounded copies of a row that `gemv` keeps: two for a pair whose inputs or column factors differ.
pub(super) fn inputs(product: &Product) -> usize {
    1 + usize::from(product.parts[0].paired && (product.two_inputs || product.layouts[0].column_factors))
}

/// The cooperative matrices that a subgroup of `gemm` sums: down the weights' rows, and across the tokens. Inputs cost
/// more to load than weights, so subgroups share none unless each must keep to one matrix of a pair.
pub(super) fn matrices(product: &Product, schedule: &Schedule, device: Wgsl) -> [usize; 2] {
    let (side, subgroup) = device.matrices.unwrap_or((16, 32));
    let columns =
        (schedule.threads / subgroup / (1 + usize::from(product.two_inputs))).clamp(1, schedule.tokens.div_ceil(side));
    [subgroup * columns / 2 / side, schedule.tokens / columns / side]
}

/// The blocks of each part that follow from a schedule's other fields.
pub fn part_blocks(schedule: &Schedule, spec: &Spec) -> Vec<usize> {
    let (product, tiles) = match spec {
        Spec::Gemv(product) => (product, schedule.warps() / schedule.splits.max(1) * schedule.warp_tiles),
        Spec::Gemm(product) => (product, schedule.warps()),
        _ => return Vec::new(),
    };
    let (own, riders) = product.parts.split_at(product.own_parts().len());
    let own = own.iter().map(|part| part.tiles().div_ceil((tiles / part.matrices()).max(1)));
    own.chain(riders.iter().map(|part| 8 * part.tiles())).collect()
}

fn most_chunks(product: &Product) -> usize {
    product.own_parts().iter().map(PartShape::chunks).max().unwrap_or(1)
}

/// Whether a thread of `gemv` fetches all its weights at the start, so that none wait behind those in use.
pub(super) fn is_one_batch(product: &Product, schedule: &Schedule) -> bool {
    schedule.stages > 1 && most_chunks(product) <= schedule.splits * schedule.stages
}

/// Mirrors each template's workgroup variables.
pub fn shared_bytes(schedule: &Schedule, spec: &Spec, device: Wgsl) -> usize {
    let &Schedule { threads, tokens, queries, .. } = schedule;
    let reduce = 4 * (threads + 16);
    match spec {
        Spec::Gemv(product) => {
            let chunks = inputs(product) * tokens * schedule.splits * schedule.stages * schedule.segment_tiles;
            let sums = threads.max(tokens * threads / if device.subgroups { 4 } else { 1 });
            reduce + 16 * sums.max(16 * chunks) + 64 * chunks + 16 * tokens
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
        Spec::Delta { decoding: true, .. } => 16 * (threads + schedule.splits + 8),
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
            ensure!((1..=8).contains(&schedule.rounds), "{} rounds are outside the limit of 1 to 8", schedule.rounds);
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
                && matrices(product, schedule, device).iter().all(|&count| count > 0);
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
        Spec::Delta { value_dim, decoding, .. } => {
            let even = schedule.warps().is_multiple_of(splits) && (*decoding || splits == 1);
            ensure!(even, "{splits} splits must divide the warps, and are limited to 1 unless decoding");
            ensure!(threads / splits >= *value_dim, "{threads} threads are too few for {value_dim} value dimensions");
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
    let (bytes, room) = (shared_bytes(schedule, spec, device), target.shared_bytes);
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
    check(&schedule, spec, target, device).map_err(|cause| {
        lowbeam_plan::Error::new(format!("a layer does not fit this GPU ({cause})"))
            .with_remedies(&[lowbeam_plan::Remedy::UseCpu])
    })?;
    Ok(schedule)
}

/// The most promising first.
pub fn candidates(spec: &Spec, target: &Target, device: Wgsl) -> Vec<Schedule> {
    proposals(spec, target, device)
        .into_iter()
        .filter(|schedule| check(schedule, spec, target, device).is_ok())
        .collect()
}

/// In order of preference, whether or not they fit; never none.
fn proposals(spec: &Spec, target: &Target, device: Wgsl) -> Vec<Schedule> {
    let base = Schedule { resident: 1, splits: 1, warp_tiles: 1, team: TEAM, ..Schedule::default() };
    let with_threads = |counts: &[usize], tokens: usize| {
        counts.iter().map(|&threads| Schedule { threads, tokens, ..base.clone() }).collect()
    };
    let mut all: Vec<Schedule> = match spec {
        Spec::Gemv(product) => gemv(spec, product, target, device, &base),
        Spec::Gemm(product) => with_threads(&[128, 256, 64], product.slot_size(target)),
        Spec::Attention(layer) => {
            let even = layer.group.div_ceil(layer.group.div_ceil(8));
            let units = layer.tokens * layer.kv_heads;
            let queries = match layer.stores(true) {
                true if device.emulated => [1, even.div_ceil(2), even],
                false if device.emulated => [2, 8, 1],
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
            let most = if device.emulated { 2 } else { 8 };
            let shapes = if *decoding { [(1, 4), (1, 2), (1, 1)] } else { [(most, 1), (most / 2, 1), (1, 1)] };
            let lanes = value_dim.next_multiple_of(32);
            shapes.map(|(tokens, splits)| Schedule { threads: lanes * splits, tokens, splits, ..base.clone() }).into()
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

fn gemv(spec: &Spec, product: &Product, target: &Target, device: Wgsl, base: &Schedule) -> Vec<Schedule> {
    // A deterministic product has one kernel for every step.
    let rows = if product.deterministic { 4 } else { product.tokens };
    let most_tokens = if product.routing.is_some() { 1 } else { rows.min(8) };
    let (chunks, matrices) = (most_chunks(product), product.parts[0].matrices());
    let tiles = product.own_parts().iter().map(PartShape::tiles).sum::<usize>() * matrices;
    let mut all = Vec::new();
    for (tokens, warp_tiles) in [8, 4, 1].into_iter().flat_map(|tokens| [(tokens, 1), (tokens, 2)]) {
        if tokens > most_tokens || warp_tiles < matrices {
            continue;
        }
        // The last two fill the device evenly, once and twice.
        let even = |waves: usize| tiles.div_ceil(warp_tiles * waves * target.multiprocessors);
        for teams in BTreeSet::from([1, 2, 4, 8, even(1), even(2)]) {
            let splits = [4, 8, 16, 32].map(|warps: usize| (warps / teams).min(chunks));
            for splits in BTreeSet::from(splits).into_iter().filter(|&splits| splits > 0) {
                let steps = chunks.div_ceil(splits);
                for stages in BTreeSet::from([1, 2, 4, steps]).into_iter().filter(|&stages| stages <= steps.min(16)) {
                    let threads = 32 * teams * splits;
                    let mut schedule = Schedule { threads, splits, warp_tiles, tokens, stages, ..base.clone() };
                    let chunk_bytes = 320 * inputs(product) * tokens;
                    let room = target.shared_bytes.saturating_sub(4 * threads + 256) / chunk_bytes;
                    let batches = steps.div_ceil(stages);
                    schedule.segment_tiles = batches.div_ceil(batches.div_ceil((room / (splits * stages)).max(1)));
                    let octets = 16 * inputs(product) * tokens * chunks.min(splits * stages * schedule.segment_tiles);
                    let each = |most: usize| octets.div_ceil(threads * octets.div_ceil(threads * most));
                    all.extend(
                        BTreeSet::from([1, 2, 5].map(each))
                            .into_iter()
                            .map(|rounds| Schedule { rounds, ..schedule.clone() }),
                    );
                }
            }
        }
    }
    all.sort_by_cached_key(|schedule| gemv_cycles(spec, product, rows, schedule, target, device) as u64);
    if device.emulated {
        // One schedule for every shape and step, so that they share their kernels.
        let (tokens, warp_tiles) = (if product.routing.is_some() { 1 } else { 2 }, matrices);
        all.insert(
            0,
            Schedule {
                threads: 64,
                splits: 1,
                stages: 1,
                segment_tiles: 4,
                rounds: 1,
                tokens,
                warp_tiles,
                ..base.clone()
            },
        );
    }
    all
}

/// The busiest multiprocessor's time: its blocks' instructions or bytes, their waits, and the first fetch of the code,
/// which makes each unrolled copy cost more than it hides. Fitted on an H100, for one token.
fn gemv_cycles(spec: &Spec, product: &Product, rows: usize, schedule: &Schedule, target: &Target, device: Wgsl) -> f64 {
    let &Schedule { threads, splits, stages, warp_tiles, tokens, rounds, .. } = schedule;
    let (layout, choices) = (product.layouts[0], product.routing.map_or(1, |routing| routing.top_k));
    let blocks = part_blocks(schedule, spec)[..product.own_parts().len()].iter().sum::<usize>();
    let blocks = (blocks * rows.div_ceil(tokens) * choices).div_ceil(target.multiprocessors);
    let chunks = most_chunks(product);
    let (batches, tiles) = (chunks.div_ceil(splits * stages), schedule.warps() / splits * warp_tiles);
    let slabs = batches.div_ceil(schedule.segment_tiles);
    let fetches = slabs * (16 * inputs(product) * tokens * chunks.div_ceil(slabs)).div_ceil(threads * rounds);
    let instructions = schedule.warps() * (68 * fetches * rounds + 68 + 10 * tokens)
        + tiles * chunks.next_multiple_of(splits) * (23 + 26 * tokens);
    let work = (instructions as f64 / 2.5).max((tiles * chunks * layout.chunk_bytes()) as f64 / 14.0);
    let held = stages * warp_tiles * (2 * layout.bits + 1);
    let ahead = if is_one_batch(product, schedule) { 0 } else { held };
    let octet = 8 + 8 * usize::from(product.norm.is_some()) + 4 * usize::from(layout.column_factors);
    let registers = 20 + held + (ahead + 16).max(rounds * octet) + tokens * (2 * warp_tiles + 1);
    let resident = (65536 / (registers * threads)).min((200 << 10) / shared_bytes(schedule, spec, device));
    let waits = 280 + 325 * batches + 980 * fetches + 150 * chunks.div_ceil(splits) * warp_tiles * (1 + tokens);
    let (busy, idle) = (blocks as f64 * work, (blocks.div_ceil(resident.min(2048 / threads).max(1)) * waits) as f64);
    let code = 400 * stages * warp_tiles * (1 + tokens) + 1950 * rounds;
    // Registers that do not fit go to memory.
    let crowding = ((registers * threads) as f64 / 65536.0).max(registers as f64 / 200.0).max(1.0);
    (busy.max(idle) + 1.3 * busy.min(idle) + code as f64) * crowding
}
