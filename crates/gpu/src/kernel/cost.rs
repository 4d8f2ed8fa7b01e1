//! The cost model: a default schedule for a spec on a target. Its constants were fitted on an H100.

use crate::kernel::{AttentionSpec, PartShape, Product, Schedule, Spec, Target};
use lowbeam_plan::{Error, Result};

const GEMV_THREADS: usize = 512;

impl Schedule {
    pub fn choose(spec: &Spec, target: &Target) -> Result<Self> {
        if let Some(device) = target.wgsl {
            return crate::kernel::wgsl::choose(spec, target, device);
        }
        let simple = |threads: usize| Some(Schedule { threads, resident: 1, splits: 1, ..Schedule::default() });
        let schedule = match spec {
            Spec::Gemv(product) => gemv(spec, product, target),
            Spec::Gemm(product) => gemm(spec, product, target),
            Spec::Attention(layer) => attention(spec, layer, target),
            Spec::Store(layer) => simple(128).map(|schedule| Schedule { team: team(layer), ..schedule }),
            Spec::Prepare { norm: Some(_), deterministic: true, .. } => simple(GEMV_THREADS),
            Spec::Prepare { width, .. } => simple(width.div_ceil(16).next_power_of_two().clamp(32, 512)),
            // Few registers let the blocks start beside the product before.
            Spec::Shrink { width, .. } => simple(width.div_ceil(16).next_power_of_two().clamp(32, 512))
                .map(|schedule| Schedule { resident: (768 / schedule.threads).clamp(1, 8), ..schedule }),
            Spec::Expand => simple(128).map(|schedule| Schedule { resident: 4, ..schedule }),
            Spec::Conv { taps, decoding } => {
                simple(128).map(|schedule| Schedule { tokens: if *decoding { 1 } else { 16.max(*taps) }, ..schedule })
            }
            Spec::Delta { value_dim, .. } => {
                simple(2 * value_dim.next_multiple_of(16)).filter(|schedule| schedule.threads <= 1024)
            }
            Spec::Pick | Spec::Sort { .. } => simple(1024),
            Spec::Map { run } => simple(run.div_ceil(2).next_power_of_two().clamp(32, 1024)),
            Spec::Read => simple(256),
            Spec::Embed(_) | Spec::Combine | Spec::Rope | Spec::Route { .. } => simple(128),
            Spec::Turns | Spec::Stamp => simple(64),
            Spec::Merge { .. } => None,
        };
        schedule.filter(|schedule| schedule.shared_bytes(spec, target) <= target.shared_bytes).ok_or_else(|| {
            let room = target.shared_bytes / 1024;
            Error::new(format!("a layer is too wide for this GPU's {room} KiB of shared memory ({spec:?})"))
                .with_remedies(&[lowbeam_plan::Remedy::UseCpu])
        })
    }
}

impl Product {
    /// The slots in a block of `gemm`: the same for all products of one prepared input.
    pub fn slot_size(&self, target: &Target) -> usize {
        let rows = self.routing.map_or(self.tokens, |routing| 3 * self.tokens * routing.top_k / (2 * routing.experts));
        match target.wgsl {
            Some(_) => rows.next_power_of_two().clamp(32, 128),
            None => rows.next_power_of_two().clamp(8, if target.level >= 90 { 128 } else { 64 }),
        }
    }

    /// The segments for a deterministic pass of these parts: what gives the warps of `gemv` one each. A pair has one,
    /// since at many rows its two sums leave `gemm` no registers for totals.
    pub fn fixed_segments(&self, target: &Target) -> usize {
        if target.wgsl.is_some() || !self.deterministic || self.parts.iter().any(|part| part.paired) {
            return 1;
        }
        let tiles = self.parts.iter().map(PartShape::tiles).sum::<usize>().div_ceil(target.multiprocessors);
        1 << (GEMV_THREADS / 32 / tiles).clamp(1, most_gemm_splits(self).min(8)).ilog2()
    }
}

/// The deepest pipeline, of at most `most` stages, that fits.
pub(crate) fn deepest(schedule: Schedule, spec: &Spec, target: &Target, room: usize, most: usize) -> Option<Schedule> {
    (1..=most)
        .rev()
        .map(|stages| Schedule { stages, ..schedule.clone() })
        .find(|schedule| schedule.shared_bytes(spec, target) <= room)
}

/// `gemv`: the bytes of weights that the busiest of a part's blocks reads.
fn block_load(part: &PartShape, blocks: usize) -> usize {
    part.tiles().div_ceil(blocks) * part.chunks() * part.chunk_bytes * part.matrices()
}

/// `gemv`: each part's blocks, as even in their loads as can be. They fill whole waves of multiprocessors, at least so
/// many, where the tiles allow.
pub(crate) fn deal(product: &Product, target: &Target, threads: usize, waves: usize) -> Vec<usize> {
    let (parts, choices) = (&product.parts, product.choices());
    let mut part_blocks: Vec<usize> = parts.iter().map(|part| part.least_gemv_blocks(threads)).collect();
    let least: usize = part_blocks.iter().sum();
    let waves = waves.max((least * choices).div_ceil(target.multiprocessors));
    for _ in least..waves * target.multiprocessors / choices {
        let load = |&i: &usize| block_load(&parts[i], part_blocks[i]);
        let Some(busiest) = (0..parts.len()).filter(|&i| part_blocks[i] < parts[i].tiles()).max_by_key(load) else {
            break;
        };
        part_blocks[busiest] += 1;
    }
    part_blocks
}

/// One block a multiprocessor where the tiles allow, leaving room for the next kernel's block to start beside it.
fn gemv(spec: &Spec, product: &Product, target: &Target) -> Option<Schedule> {
    // The threads set the order of the norm's sum.
    let shapes = [(GEMV_THREADS, 2), (GEMV_THREADS, 1), (128, 1)];
    // Several rows need all the registers.
    let shapes = if product.tokens > 1 { &shapes[1..2] } else { &shapes };
    shapes.iter().copied().filter(|&(threads, _)| threads == GEMV_THREADS || !product.deterministic).find_map(
        |(threads, resident)| {
            let part_blocks = deal(product, target, threads, 1);
            let one_wave = part_blocks.iter().sum::<usize>() * product.choices() <= target.multiprocessors;
            let room = target.shared_among(resident) - 256;
            let streamed = product
                .parts
                .iter()
                .zip(&part_blocks)
                .any(|(part, &blocks)| !part.paired && block_load(part, blocks) > room / 4 * 3);
            // An input that takes longer to prepare would queue behind a deeper ring's first fetches.
            let most = match product.tokens {
                1 if product.deterministic && streamed => 4,
                1 => 8,
                _ => 3,
            };
            let most = product.batch() * if target.level < 80 { 1 } else { most };
            let schedule = Schedule { threads, resident, splits: 1, part_blocks, ..Schedule::default() };
            let alone = product.alone && target.level >= 90 && resident > 1 && one_wave;
            let least_shared_bytes = if alone { room + 512 } else { 0 };
            deepest(schedule, spec, target, room, most).map(|schedule| Schedule { least_shared_bytes, ..schedule })
        },
    )
}

/// Of a block of `gemm`: its threads, the tiles of a warp, and the blocks resident together.
pub(crate) const GEMM_SHAPES: [(usize, usize, usize); 10] = [
    (256, 1, 1),
    (256, 2, 1),
    (256, 1, 2),
    (256, 2, 2),
    (128, 1, 2),
    (128, 2, 2),
    (128, 1, 4),
    (128, 2, 3),
    (128, 1, 1),
    (128, 2, 1),
];

/// The deepest pipeline for a shape of block, with the most splits that it may have to take, if it is possible.
pub(crate) fn gemm_of_shape(
    spec: &Spec,
    product: &Product,
    target: &Target,
    (threads, warp_tiles, resident): (usize, usize, usize),
) -> Option<Schedule> {
    let tokens = product.slot_size(target);
    let schedule = Schedule { threads, resident, warp_tiles, tokens, splits: product.segments, ..Schedule::default() };
    let most = if target.level < 80 { 1 } else { 6 };
    deepest(schedule.completed(spec, target), spec, target, target.shared_among(resident), most)
        .filter(|schedule| schedule.check(spec, target).is_ok())
}

pub(crate) fn most_gemm_splits(product: &Product) -> usize {
    let chunks = product.parts.iter().map(PartShape::chunks).min().filter(|_| product.routing.is_none());
    chunks.map_or(1, |chunks| chunks.div_ceil(2).min(16))
}

fn gemm(spec: &Spec, product: &Product, target: &Target) -> Option<Schedule> {
    let splits = 1..=if product.deterministic { product.segments } else { most_gemm_splits(product) };
    GEMM_SHAPES
        .into_iter()
        .filter_map(|shape| gemm_of_shape(spec, product, target, shape))
        .flat_map(|schedule| splits.clone().map(move |splits| Schedule { splits, ..schedule.clone() }))
        .filter(|schedule| schedule.check(spec, target).is_ok())
        .min_by(|a, b| gemm_cycles(product, a, target).total_cmp(&gemm_cycles(product, b, target)))
        .map(|schedule| spread(schedule, product, target))
}

/// Blocks that are placed while another kernel runs would pile up on the multiprocessors that it leaves free. Asking for
/// more shared memory keeps each of those to its share.
pub(crate) fn spread(schedule: Schedule, product: &Product, target: &Target) -> Schedule {
    let blocks = product.slot_blocks(schedule.tokens) * schedule.part_blocks.iter().sum::<usize>() * schedule.splits;
    let share = blocks.div_ceil(target.multiprocessors);
    let one_wave = target.level >= 90 && share <= schedule.resident;
    Schedule { least_shared_bytes: if one_wave { target.shared_among(share + 1) + 256 } else { 0 }, ..schedule }
}

/// The busiest multiprocessor's time: the longer of its blocks' latencies in turn and of their work together.
pub(crate) fn gemm_cycles(product: &Product, schedule: &Schedule, target: &Target) -> f64 {
    let row_blocks: usize = schedule.part_blocks.iter().sum();
    let blocks = (product.slot_blocks(schedule.tokens) * row_blocks * schedule.splits).div_ceil(target.multiprocessors);
    let chunks = product.parts.iter().map(PartShape::chunks).max().unwrap_or(1).div_ceil(schedule.splits) as f64;
    let (tiles, tokens) = ((schedule.warps() * schedule.warp_tiles) as f64, schedule.tokens as f64);
    let bytes = tiles * product.layouts[0].slot_bytes() as f64;
    let inputs = tokens * if product.two_inputs { 512.0 } else { 256.0 };

    // For one chunk: the tensor cores, the decoding, and the traffic from L2.
    let (multiply, decode) = (tiles * tokens, tiles * 40.0);
    let work = multiply.max(decode).max((bytes + inputs) / 32.0) + 0.1 * (decode + (bytes + inputs) / 32.0);
    let own = schedule.warp_tiles as f64 * (300.0 + 4.0 * tokens.max(32.0));
    let latency = own.max(1500.0 / (schedule.stages as f64 - 0.9));
    let results = tiles * tokens * 64.0;
    let partials = (schedule.splits + 1) * schedule.block_segments(product);
    let merge = if schedule.splits > 1 { 2500.0 + partials as f64 * results / 32.0 } else { 0.0 };
    let ends = 2500.0 + results / 16.0 + merge;
    let rounds = blocks.div_ceil(schedule.resident) as f64;
    (rounds * chunks * latency).max(blocks as f64 * chunks * work) + rounds * ends
}

/// It must divide the rotated pairs, and must not vary with the batch where that would change the bits.
fn team(layer: &AttentionSpec) -> usize {
    let most = if layer.decoding || layer.deterministic || layer.head_dim > 128 { 16 } else { 8 };
    1 << (layer.half | most).trailing_zeros()
}

fn attention(spec: &Spec, layer: &AttentionSpec, target: &Target) -> Option<Schedule> {
    let base = Schedule { resident: 1, splits: 1, key_warps: 1, team: team(layer), ..Schedule::default() };
    let most = |stages: usize| if target.level < 80 { 1 } else { stages };
    let units = layer.tokens * layer.group.div_ceil(16) * layer.kv_heads;
    // A few tokens after a long prefix, as in a chat, fill the card only if their keys are shared out.
    let prefill_units = (layer.tokens * layer.group).div_ceil(16) * layer.kv_heads;
    if !layer.decoding && !layer.deterministic && prefill_units > 2 * target.multiprocessors {
        let shapes = [(if layer.head_dim > 128 { 256 } else { 128 }, 64), (128, 64), (128, 32), (64, 16)].into_iter();
        let shape =
            |(threads, tokens)| Schedule { threads, tokens, queries: threads / 2, segment_tiles: 1, ..base.clone() };
        return shapes.map(shape).find_map(|schedule| deepest(schedule, spec, target, target.shared_bytes, most(2)));
    }
    let splits = match (layer.decoding, layer.deterministic) {
        (true, _) => (2 * target.multiprocessors / units).clamp(1, 64),
        (false, true) => 1,
        (false, false) => (3 * target.multiprocessors / prefill_units).clamp(1, 16),
    };
    [64, 32].into_iter().find_map(|tokens| {
        let segment_tiles = if layer.deterministic { 512 } else { 256 } / tokens;
        let schedule = Schedule {
            threads: 2 * tokens,
            tokens,
            key_warps: tokens / 16,
            queries: 16,
            splits,
            segment_tiles,
            ..base.clone()
        };
        let among = |blocks: usize, resident: usize| {
            let (room, stages) = (target.shared_among(blocks), most(3 + usize::from(layer.byte_cache)));
            deepest(Schedule { resident, ..schedule.clone() }, spec, target, room, stages).filter(|fit| fit.stages > 1)
        };
        // Prefill has many short blocks, so more of them at once are worth fewer registers each.
        let crowded = among(3, 3).filter(|_| !layer.decoding && layer.head_dim <= 128);
        crowded.or_else(|| among(2, 1)).or_else(|| deepest(schedule, spec, target, target.shared_bytes, most(3)))
    })
}
