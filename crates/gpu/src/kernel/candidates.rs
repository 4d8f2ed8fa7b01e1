//! The schedules that are worth timing.

use crate::kernel::cost::{GEMM_SHAPES, deal, deepest, gemm_cycles, gemm_of_shape, most_gemm_splits, spread};
use crate::kernel::{Product, Schedule, Spec, Target};
use std::collections::HashSet;

/// A `gemm` that the cost model finds so many times slower than its best is not timed.
const HOPELESS: f64 = 2.0;
/// The numbers of splits that are timed for each block of `gemm`.
const GEMM_SPLITS: usize = 3;
const WGSL_CANDIDATES: usize = 24;

impl Spec {
    /// A schedule sets the order of sums, so a deterministic kernel keeps its own.
    pub fn is_tunable(&self) -> bool {
        match self {
            Spec::Gemv(product) | Spec::Gemm(product) => !product.deterministic,
            Spec::Attention(layer) => !layer.deterministic,
            _ => false,
        }
    }
}

impl Schedule {
    /// Possible schedules, the default first and then the likelier to win; none if the spec is not tunable.
    pub fn candidates(spec: &Spec, target: &Target) -> Vec<Self> {
        let mut all = possible(spec, target);
        if let (Spec::Gemm(product), None, Some(default)) = (spec, target.wgsl, all.first()) {
            let most = HOPELESS * gemm_cycles(product, default, target);
            all.retain(|schedule| gemm_cycles(product, schedule, target) <= most);
        }
        if target.wgsl.is_some() {
            all.truncate(WGSL_CANDIDATES);
        }
        all
    }

    /// The possible schedule that keeps the least work in flight: a bad start, to test a search with.
    pub fn worst(spec: &Spec, target: &Target) -> Option<Self> {
        let in_flight = |schedule: &Self| {
            (
                schedule.threads * schedule.stages.max(1) * schedule.splits.max(1),
                schedule.part_blocks.iter().sum::<usize>(),
            )
        };
        possible(spec, target).into_iter().rev().min_by_key(in_flight)
    }
}

fn possible(spec: &Spec, target: &Target) -> Vec<Schedule> {
    let Some(default) = Schedule::choose(spec, target).ok().filter(|_| spec.is_tunable()) else { return Vec::new() };
    let others = match (spec, target.wgsl) {
        (_, Some(device)) => crate::kernel::wgsl::candidates(spec, target, device),
        (Spec::Gemv(product), _) => nearest_first(gemv(spec, product, target), &default),
        (Spec::Gemm(product), _) => gemm(spec, product, target),
        (Spec::Attention(_), _) => nearest_first(attention(&default, target), &default),
        _ => Vec::new(),
    };
    let (all, mut seen) = ([default].into_iter().chain(others), HashSet::new());
    all.filter(|schedule| schedule.check(spec, target).is_ok() && seen.insert(schedule.clone())).collect()
}

fn nearest_first(mut all: Vec<Schedule>, default: &Schedule) -> Vec<Schedule> {
    let fields = |s: &Schedule| {
        let blocks = s.part_blocks.iter().sum();
        [s.threads, s.resident, s.stages, s.splits, s.least_shared_bytes, blocks, s.tokens, s.segment_tiles, s.team]
    };
    all.sort_by_key(|schedule| fields(schedule).into_iter().zip(fields(default)).filter(|(a, b)| a != b).count());
    all
}

fn gemv(spec: &Spec, product: &Product, target: &Target) -> Vec<Schedule> {
    let mut all = Vec::new();
    for (threads, resident) in [(512, 2), (256, 2), (256, 4), (512, 1), (1024, 1)] {
        let base = Schedule { threads, resident, splits: 1, ..Schedule::default() };
        let (room, most) =
            (target.shared_among(resident) - 256, product.batch() * if target.level < 80 { 1 } else { 8 });
        let Some(base) = deepest(base, spec, target, room, most) else { continue };
        for waves in [1, 2, 4].into_iter().filter(|&waves| waves <= resident) {
            let part_blocks = deal(product, target, threads, waves);
            let one_wave = part_blocks.iter().sum::<usize>() * product.choices() <= target.multiprocessors;
            for stages in [base.stages, (2 * base.stages).div_ceil(3), base.stages.div_ceil(3)] {
                let schedule = Schedule { stages, part_blocks: part_blocks.clone(), ..base.clone() };
                if one_wave && resident == 2 && target.level >= 90 {
                    all.push(Schedule { least_shared_bytes: room + 512, ..schedule.clone() });
                }
                all.push(schedule);
            }
        }
    }
    all
}

fn gemm(spec: &Spec, product: &Product, target: &Target) -> Vec<Schedule> {
    let by_cycles =
        |a: &Schedule, b: &Schedule| gemm_cycles(product, a, target).total_cmp(&gemm_cycles(product, b, target));
    let shapes = GEMM_SHAPES.into_iter().chain([(384, 1, 1), (384, 2, 1), (512, 1, 1), (128, 1, 3)]);
    let (mut deep, mut shallow) = (Vec::new(), Vec::new());
    for base in shapes.filter_map(|shape| gemm_of_shape(spec, product, target, shape)) {
        let mut split: Vec<_> =
            (1..=most_gemm_splits(product)).map(|splits| Schedule { splits, ..base.clone() }).collect();
        split.sort_by(by_cycles);
        // A shallower pipeline leaves room for the next kernel to start.
        shallow.push(Schedule { stages: base.stages.min(3), ..split[0].clone() });
        shallow.push(Schedule { stages: base.stages.min(2), ..base });
        deep.extend(split.into_iter().take(GEMM_SPLITS));
    }
    deep.append(&mut shallow);
    deep.sort_by(by_cycles);
    deep.into_iter().map(|schedule| spread(schedule, product, target)).collect()
}

fn attention(default: &Schedule, target: &Target) -> Vec<Schedule> {
    let mut all = Vec::new();
    for stages in 1..=if target.level < 80 { 1 } else { 3 } {
        let base = Schedule { stages, ..default.clone() };
        if default.key_warps == 1 {
            for (threads, resident) in [(64, 1), (128, 1), (128, 3), (256, 1), (256, 2)] {
                let shape = Schedule { threads, resident, queries: threads / 2, ..base.clone() };
                all.extend([64, 32].map(|tokens| Schedule { tokens, ..shape.clone() }));
            }
            continue;
        }
        for (tokens, segment) in [64, 32].into_iter().flat_map(|tokens| [64, 128, 256, 512].map(|keys| (tokens, keys)))
        {
            let shape = Schedule {
                threads: 2 * tokens,
                tokens,
                key_warps: tokens / 16,
                segment_tiles: segment / tokens,
                ..base.clone()
            };
            let splits = [default.splits, default.splits.div_ceil(2), 2 * default.splits];
            all.extend(splits.map(|splits| Schedule { splits, ..shape.clone() }));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::{AttentionSpec, Layout, PartShape, Routing};

    const TARGETS: [Target; 3] = [
        Target { level: 90, multiprocessors: 132, shared_bytes: 227 << 10, wgsl: None },
        Target { level: 80, multiprocessors: 84, shared_bytes: 99 << 10, wgsl: None },
        Target { level: 75, multiprocessors: 40, shared_bytes: 64 << 10, wgsl: None },
    ];

    fn product(rows: usize, cols: usize, tokens: usize, paired: bool) -> Product {
        let layout = Layout { bits: 4, ..Layout::FLOATS };
        Product {
            layouts: vec![layout],
            parts: vec![PartShape { rows, cols, paired, chunk_bytes: layout.chunk_bytes() }],
            tokens,
            routing: None,
            two_inputs: false,
            norm: None,
            activations: 1,
            times: false,
            plus: false,
            adapted: false,
            alone: true,
            deterministic: false,
            segments: 1,
            slices: 1,
            summands: 1,
            taps: 0,
        }
    }

    fn layer(decoding: bool) -> AttentionSpec {
        let tokens = if decoding { 1 } else { 512 };
        AttentionSpec {
            head_dim: 128,
            half: 64,
            group: 4,
            kv_heads: 8,
            tokens,
            decoding,
            short: false,
            softcapped: false,
            byte_cache: false,
            deterministic: false,
        }
    }

    #[test]
    fn candidates_begin_with_the_default_and_are_few() {
        let mut specs = vec![Spec::Attention(layer(true)), Spec::Attention(layer(false))];
        for (rows, cols, paired) in [(4096, 4096, false), (12_288, 4096, true), (151_936, 1024, false), (40, 96, true)]
        {
            for routing in [None, Some(Routing { experts: 128, top_k: 8 })] {
                let product = |tokens| Product { routing, ..product(rows, cols, tokens, paired) };
                specs.extend([Spec::Gemv(product(1)), Spec::Gemm(product(8)), Spec::Gemm(product(512))]);
            }
        }
        for (spec, target) in specs.iter().flat_map(|spec| TARGETS.iter().map(move |target| (spec, target))) {
            let all = Schedule::candidates(spec, target);
            assert_eq!(all[0], Schedule::choose(spec, target).unwrap(), "{spec:?}");
            assert!((2..=80).contains(&all.len()), "{} for {spec:?} on {target:?}", all.len());
            Schedule::worst(spec, target).unwrap().check(spec, target).unwrap();
        }
        let fixed = Spec::Gemm(Product { deterministic: true, ..product(4096, 4096, 8, false) });
        assert_eq!(Schedule::candidates(&fixed, &TARGETS[0]), []);
    }

    #[test]
    fn a_narrow_gemv_has_a_thread_for_each_row() {
        let (spec, target) = (Spec::Gemv(product(32_768, 20_480, 1, false)), &TARGETS[2]);
        let schedule = Schedule::choose(&spec, target).unwrap();
        assert_eq!(schedule.threads, 128);
        assert!(schedule.part_blocks[0] * schedule.threads >= 32_768);
    }

    #[test]
    fn an_impossible_schedule_is_refused_by_its_limit() {
        let [gemv, gemm] = [Spec::Gemv(product(4096, 4096, 1, true)), Spec::Gemm(product(4096, 512, 512, true))];
        let [decode, prefill] = [true, false].map(|decoding| Spec::Attention(layer(decoding)));
        type Edit = fn(&mut Schedule);
        let cases: [(&Spec, Edit, &str); 17] = [
            (&gemv, |s| s.threads = 2048, "limit of 1024"),
            (&gemv, |s| s.threads = 0, "whole warps"),
            (&gemv, |s| s.threads = 384, "power of two"),
            (&gemv, |s| s.stages = 30, "shared memory"),
            (&gemv, |s| s.stages = usize::MAX, "limit of 32"),
            (&gemv, |s| s.resident = 5, "resident"),
            (&gemv, |s| s.part_blocks = vec![15], "16 to 256 blocks"),
            (&gemm, |s| s.stages = 1, "at least 2"),
            (&gemm, |s| s.threads = 64, "128 threads"),
            (&gemm, |s| s.threads = 512, "registers"),
            (&gemm, |s| s.warp_tiles = 1, "pair"),
            (&gemm, |s| s.splits = 5, "from 1 to 4"),
            (&gemm, |s| s.part_blocks[0] -= 1, "blocks"),
            (&decode, |s| s.tokens = 128, "page"),
            (&decode, |s| s.threads = 256, "need 128 threads"),
            (&decode, |s| s.team = 32, "team"),
            (&prefill, |s| s.splits = 2, "2 key warps"),
        ];
        for (spec, edit, limit) in cases {
            let mut schedule = Schedule::choose(spec, &TARGETS[0]).unwrap();
            edit(&mut schedule);
            let error = schedule.check(spec, &TARGETS[0]).unwrap_err().to_string();
            assert!(error.contains(limit), "{limit}: {error}");
        }
    }
}
