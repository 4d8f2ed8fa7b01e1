//! The conformance cases and the fixtures, with each of the paths that an adapter's features and limits choose.

use crate::fixtures;
use crate::support::open;
use lowbeam_diagnostics::check;
use lowbeam_diagnostics::conformance::{Case, cases, check_each};
use lowbeam_plan::Result;
use lowbeam_wgpu::{Options, Wgpu, Without, adapters};

/// Every name contains the empty word.
pub const ALL: &[&str] = &[""];
/// The fixtures' embeddings are cut into pieces that fit this, as are most of their matrices.
const SMALL_BANK_BYTES: Option<usize> = Some(24_000);
/// The error allowed in a fixture's last logits, relative to their spread.
const FIXTURE_TOLERANCE: f64 = 0.02;

/// Runs `check` on the cases whose names have one of the words.
fn for_each_case(options: Options, words: &[&str], check: impl Fn(&Case, &Wgpu) -> Result<()>) {
    let Some(wgpu) = open(options) else { return };
    let mut chosen = cases();
    chosen.retain(|case| words.iter().any(|word| case.name.contains(word)));
    for word in words {
        assert!(chosen.iter().any(|case| case.name.contains(word)), "no case is named {word:?}");
    }
    check_each(&chosen, |case| check(case, &wgpu)).unwrap_or_else(|failures| panic!("{failures}"));
}

/// Compares cases with the reference back end. Software is slow, so there each is cut into steps in only one way. The
/// tolerance is the same.
pub fn assert_cases_match(options: Options, words: &[&str]) {
    for_each_case(options, words, |case, wgpu| {
        if adapters()[options.ordinal].is_software() && !options.like_hardware {
            case.check_briefly(wgpu)?;
        } else {
            case.check(wgpu)?;
        }
        Ok(())
    });
}

/// Compares the fixtures whose paths have one of the words with their records.
pub fn assert_fixtures_match(options: Options, words: &[&str]) {
    let Some(wgpu) = open(options) else { return };
    for fixture in fixtures::among(words) {
        fixture.open(|plan| {
            fixture.check(plan, &wgpu, FIXTURE_TOLERANCE);
        });
    }
}

fn options_without(without: Without) -> Options {
    Options { without, ..Options::default() }
}

#[test]
fn every_case_matches_the_reference() {
    assert_cases_match(Options::default(), ALL);
}

#[test]
fn every_fixture_matches_its_record() {
    assert_fixtures_match(Options::default(), ALL);
}

#[test]
fn quantised_safetensors_match_their_records() {
    assert_fixtures_match(Options::default(), &["quantized/models/gptq_act_order", "quantized/models/mlx_mixed"]);
}

#[test]
fn every_fixture_matches_through_staging_memory_and_small_bindings() {
    let without = Without { mapping: true, ..Without::default() };
    assert_fixtures_match(Options { without, bank_bytes: SMALL_BANK_BYTES, ..Options::default() }, ALL);
}

/// Only the matmuls use subgroups, integer dot products and cooperative matrices.
#[test]
fn matmuls_match_without_each_optional_feature() {
    assert_cases_match(
        options_without(Without { subgroups: true, ..Without::default() }),
        &["linear Q6_K 37", "fused f32", "fused q8_2f", "fused blr"],
    );
    assert_cases_match(
        options_without(Without { integer_dots: true, ..Without::default() }),
        &["linear Q4_0 37", "linear Q8_0 37", "linear Q6_K 37", "linear Q2_K 37", "linear q1 37"],
    );
    assert_cases_match(
        options_without(Without { integer_dots: true, matrices: true, subgroups: true, ..Without::default() }),
        &["linear IQ2_XS 37", "linear int8_g64_min 37", "linear trellis3 unrotated"],
    );
    assert_cases_match(
        options_without(Without { matrices: true, ..Without::default() }),
        &["linear f16 37", "linear Q2_K 37", "linear q1t 37", "linear IQ1_M 37", "linear fp8 37", "experts [Q4tp]"],
    );
}

/// With no subgroups, the kernels also take the further barriers that FXC needs.
#[test]
fn sampling_matches_the_host_without_subgroups() {
    let Some(wgpu) = open(options_without(Without { subgroups: true, ..Without::default() })) else { return };
    let mut checks = check::all(&wgpu, false).unwrap();
    checks.retain(|check| check.name.starts_with("pick from 384 logits"));
    assert_eq!(checks.len(), 2);
    for outcome in check::run_all(&checks, &wgpu, 1, || {}) {
        outcome.unwrap();
    }
}

#[test]
fn fixtures_match_without_any_optional_feature() {
    let without = Without { subgroups: true, matrices: true, integer_dots: true, mapping: true };
    let options = Options { without, bank_bytes: SMALL_BANK_BYTES, ..Options::default() };
    assert_fixtures_match(options, &["qwen3-q4tp", "qwen3_moe-q4tp", "gpt2-bf16"]);
}

#[test]
fn experts_and_low_rank_factors_larger_than_a_binding_are_split() {
    let options = Options { bank_bytes: Some(40_000), ..Options::default() };
    assert_cases_match(options, &["fused q2tp", "fused blr", "experts [Q4tp, ", "linear vbit 64"]);
}

/// A software adapter otherwise gets short kernels, which leave out much of what the templates can do. Cooperative
/// matrices would take it minutes to compile, so they are left to `scripts/check_profiles`.
pub fn like_hardware(options: Options) -> Options {
    let matrices = adapters().first().is_some_and(|adapter| adapter.is_software());
    Options { like_hardware: true, without: Without { matrices, ..options.without }, ..options }
}

#[test]
fn the_schedules_of_a_real_gpu_match() {
    let words = ["linear Q4_0 130", "fused stack", "fused blr", "attention 2/2", "recurrent delta rule, 1"];
    assert_cases_match(like_hardware(Options::default()), &words);
}

/// Only a real GPU's schedules take the narrow GEMM on cooperative matrices. With few rows, no other is compiled.
#[test]
fn the_narrow_gemm_on_cooperative_matrices_matches() {
    let Some(wgpu) = open(Options { like_hardware: true, ..Options::default() }) else { return };
    let case = cases().into_iter().find(|case| case.name.starts_with("linear Q4_0 130")).unwrap();
    case.with_few_rows().check_briefly(&wgpu).unwrap();
}

/// The narrow GEMM and the tiled one, with each expert's rows in several blocks, in integers and in floats.
#[test]
fn the_grouped_gemms_of_a_real_gpu_match() {
    for without in [Without::default(), Without { integer_dots: true, subgroups: true, ..Without::default() }] {
        let options = like_hardware(options_without(without));
        for_each_case(options, &["skills of both kinds of experts"], |case, wgpu| case.check_briefly(wgpu).map(drop));
    }
}

#[test]
fn deterministic_bits_do_not_depend_on_the_batch() {
    let options = Options { deterministic: true, ..Options::default() };
    let words = ["attention 5/1", "convolution of 37", "delta rule, 1", "Mamba-2, 1", "fused Q4_0", "experts [Q4tp]"];
    for_each_case(options, &words, |case, wgpu| case.check_invariance(&[wgpu]));

    for_each_case(like_hardware(options), &["long 8-bit cache", "linear Q4_K 130", "linear f16 37"], |case, wgpu| {
        case.check_invariance(&[wgpu])?;
        case.check_briefly(wgpu)?;
        Ok(())
    });
}
