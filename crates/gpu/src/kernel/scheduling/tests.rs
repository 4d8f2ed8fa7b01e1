//! The defaults, candidates and limits, on a few typical GPUs.

use crate::kernel::layout::ScaleKind;
use crate::kernel::{
    AttentionSpec, CooperativeMatrices, Layout, MatmulSpec, PartShape, Routing, Schedule, Spec, Target, WgslFeatures,
};
use lowbeam_plan::Remedy;

const H100: Target = Target::cuda(90, 132, 227 << 10);
const A10: Target = Target::cuda(80, 84, 99 << 10);
const T4: Target = Target::cuda(75, 40, 64 << 10);

const FEATURES: WgslFeatures = WgslFeatures {
    max_threads: 1024,
    subgroups: true,
    integer_dots: true,
    cooperative_matrices: Some(CooperativeMatrices::NVIDIA),
    emulated: false,
};
const VULKAN: Target = Target::wgsl(FEATURES, 128, 48 << 10);
const NO_MATRICES: Target = Target::wgsl(WgslFeatures { cooperative_matrices: None, ..FEATURES }, 128, 48 << 10);
const APPLE: Target =
    Target::wgsl(WgslFeatures { cooperative_matrices: Some(CooperativeMatrices::APPLE), ..FEATURES }, 16, 32 << 10);

fn matmul(rows: usize, cols: usize, tokens: usize, paired: bool) -> MatmulSpec {
    let layout = Layout { bits: 4, ..Layout::FLOATS };
    MatmulSpec {
        layouts: vec![layout],
        parts: vec![PartShape { rows, cols, paired, chunk_bytes: layout.chunk_bytes() }],
        tokens,
        routing: None,
        two_inputs: false,
        norm: None,
        activation_mask: 1,
        has_times: false,
        has_plus: false,
        has_lora: false,
        exclusive_sm: true,
        deterministic: false,
        k_segments: 1,
        column_slices: 1,
        input_summands: 1,
        conv_taps: 0,
        hadamard_len: 0,
    }
}

fn attention(decoding: bool) -> Spec {
    Spec::Attention(AttentionSpec {
        sparsity: None,
        head_dim: 128,
        rope_pairs: 64,
        gqa_group: 4,
        kv_heads: 8,
        tokens: if decoding { 1 } else { 512 },
        decoding,
        short_context: false,
        softcapped: false,
        has_sinks: false,
        values_are_keys: false,
        bidirectional: false,
        int8_kv_cache: false,
        deterministic: false,
    })
}

#[test]
fn candidates_begin_with_the_default_and_are_few() {
    let mut specs = vec![attention(true), attention(false)];
    for (rows, cols, paired) in [(4096, 4096, false), (12_288, 4096, true), (151_936, 1024, false), (40, 96, true)] {
        for routing in [None, Some(Routing { experts: 128, top_k: 8 })] {
            let of_tokens = |tokens| MatmulSpec { routing, ..matmul(rows, cols, tokens, paired) };
            specs.extend([Spec::Gemv(of_tokens(1)), Spec::Gemm(of_tokens(8)), Spec::Gemm(of_tokens(512))]);
        }
    }
    for target in [&H100, &A10, &T4, &VULKAN, &NO_MATRICES, &APPLE] {
        for spec in &specs {
            let candidates = Schedule::candidates(spec, target);
            assert_eq!(candidates[0], Schedule::choose(spec, target).unwrap(), "{spec:?}");
            assert!((2..=80).contains(&candidates.len()), "{} for {spec:?} on {target:?}", candidates.len());
            Schedule::worst(spec, target).unwrap().check(spec, target).unwrap();
        }
    }
}

#[test]
fn every_wgsl_gemm_fits_the_least_shared_memory_and_256_threads() {
    let ranges = [(8, 4, 64), (8, 8, 8), (16, 8, 8), (16, 8, 32), (16, 32, 64), (16, 64, 64)];
    let matrices = ranges.map(|(side, min_subgroup_size, max_subgroup_size)| {
        Some(CooperativeMatrices { side, min_subgroup_size, max_subgroup_size })
    });
    for cooperative_matrices in matrices.into_iter().chain([None]) {
        // The wgpu back end uses no cooperative matrices on an adapter with less than 32 KiB.
        let shared_bytes = if cooperative_matrices.is_some() { 32 << 10 } else { 16 << 10 };
        for (integer_dots, two_inputs) in [(false, false), (false, true), (true, false), (true, true)] {
            let subgroups = cooperative_matrices.is_some();
            let features = WgslFeatures { max_threads: 256, subgroups, integer_dots, cooperative_matrices, ..FEATURES };
            for tokens in [8, 16, 64, 2048] {
                let mut matmul = MatmulSpec { two_inputs, ..matmul(4096, 4096, tokens, true) };
                matmul.layouts[0].scales = ScaleKind::Group;
                let chosen = Schedule::choose(&Spec::Gemm(matmul), &Target::wgsl(features, 16, shared_bytes));
                assert!(chosen.is_ok(), "{tokens} tokens with {features:?}: {chosen:?}");
            }
        }
    }
}

#[test]
fn a_deterministic_kernel_has_no_candidates() {
    let spec = Spec::Gemm(MatmulSpec { deterministic: true, ..matmul(4096, 4096, 8, false) });
    assert_eq!(Schedule::candidates(&spec, &H100), []);
}

#[test]
fn a_gemv_with_few_threads_still_has_one_for_each_row() {
    let spec = Spec::Gemv(matmul(32_768, 20_480, 1, false));
    let schedule = Schedule::choose(&spec, &T4).unwrap();
    assert_eq!(schedule.threads, 128);
    assert!(schedule.part_blocks[0] * schedule.threads >= 32_768);
}

#[test]
fn a_layer_that_fits_no_schedule_is_refused_with_a_remedy() {
    let spec = Spec::Delta { key_dim: 128, value_dim: 2048, is_mamba2: false, decoding: true };
    for target in [&H100, &VULKAN] {
        assert_eq!(Schedule::choose(&spec, target).unwrap_err().remedies(), [Remedy::UseCpu]);
    }
}

/// A spec, a change to its default schedule, and some words of the error that the change must cause.
type Breach<'a> = (&'a Spec, fn(&mut Schedule), &'a str);

fn assert_refused(target: &Target, breaches: &[Breach]) {
    for (spec, change, words) in breaches {
        let mut schedule = Schedule::choose(spec, target).unwrap();
        change(&mut schedule);
        let error = schedule.check(spec, target).unwrap_err().to_string();
        assert!(error.contains(words), "{words}: {error}");
    }
}

#[test]
fn an_impossible_cuda_schedule_is_refused_by_its_limit() {
    let gemv = Spec::Gemv(matmul(4096, 4096, 1, true));
    let gemm = Spec::Gemm(matmul(4096, 512, 512, true));
    let decode = attention(true);
    let prefill = attention(false);
    let breaches: [Breach; _] = [
        (&gemv, |schedule| schedule.threads = 2048, "limit of 1024"),
        (&gemv, |schedule| schedule.threads = 0, "whole warps"),
        (&gemv, |schedule| schedule.threads = 384, "power of two"),
        (&gemv, |schedule| schedule.stages = 30, "shared memory"),
        (&gemv, |schedule| schedule.stages = usize::MAX, "limit of 32"),
        (&gemv, |schedule| schedule.resident = 5, "resident"),
        (&gemv, |schedule| schedule.part_blocks = vec![15], "16 to 256 blocks"),
        (&gemm, |schedule| schedule.stages = 1, "at least 2"),
        (&gemm, |schedule| schedule.threads = 64, "128 threads"),
        (&gemm, |schedule| schedule.threads = 512, "registers"),
        (&gemm, |schedule| schedule.warp_tiles = 1, "pair"),
        (&gemm, |schedule| schedule.splits = 5, "from 1 to 4"),
        (&gemm, |schedule| schedule.part_blocks[0] -= 1, "blocks"),
        (&decode, |schedule| schedule.tokens = 128, "page"),
        (&decode, |schedule| schedule.threads = 256, "need 128 threads"),
        (&decode, |schedule| schedule.team = 32, "team"),
        (&prefill, |schedule| schedule.splits = 2, "2 key warps"),
    ];
    assert_refused(&H100, &breaches);
}

#[test]
fn an_impossible_wgsl_schedule_is_refused_by_its_limit() {
    let gemv = Spec::Gemv(matmul(4096, 4096, 1, true));
    let gemm = Spec::Gemm(matmul(4096, 512, 512, true));
    let prefill = attention(false);
    let breaches: [Breach; _] = [
        (&gemv, |schedule| schedule.threads = 48, "multiple of 32"),
        (&gemv, |schedule| schedule.splits = 0, "do not divide"),
        (&gemv, |schedule| schedule.warp_tiles = 1, "limit of 2 to 2"),
        (&gemv, |schedule| schedule.segment_tiles = 4096, "shared memory"),
        (&gemm, |schedule| schedule.tokens = 0, "slots"),
        (&gemm, |schedule| schedule.threads = 96, "power of two"),
        (&gemm, |schedule| schedule.part_blocks[0] -= 1, "blocks"),
        (&prefill, |schedule| schedule.queries = 15, "limit of 1 to 14"),
        (&prefill, |schedule| schedule.splits = 2, "limit of 1 to 1"),
    ];
    assert_refused(&VULKAN, &breaches);

    let narrow = Spec::Gemm(matmul(4096, 512, 8, true));
    let breaches: [Breach; _] = [
        (&gemm, |schedule| schedule.splits = 8, "a tile of each matrix"),
        (&narrow, |schedule| schedule.threads = 64, "at least 128"),
        (&narrow, |schedule| schedule.splits = 1, "one split"),
        (&narrow, |schedule| schedule.warp_tiles = 3, "multiple of 2"),
        (&narrow, |schedule| schedule.stages = 5, "limit of 1 to 8 chunks"),
    ];
    assert_refused(&VULKAN, &breaches);

    let breaches: [Breach; _] = [
        (&gemm, |schedule| schedule.threads = 96, "power of two"),
        (&gemm, |schedule| schedule.warp_tiles = 2, "sums a thread"),
        (&gemm, |schedule| schedule.splits = 2, "one split"),
        (&narrow, |schedule| schedule.splits = 3, "do not divide"),
        (&narrow, |schedule| schedule.warp_tiles = 1, "limit of 2 to 2"),
    ];
    // Only a device that multiplies floats gets enough slots to exceed a thread's sums.
    let with_floats = WgslFeatures { cooperative_matrices: None, integer_dots: false, ..FEATURES };
    assert_refused(&Target::wgsl(with_floats, 128, 48 << 10), &breaches);
}
