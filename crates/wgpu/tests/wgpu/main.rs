//! The conformance cases on the first adapter, which in CI is lavapipe.

#[path = "../../../../tests/fixtures.rs"]
mod fixtures;

use lowbeam_diagnostics::conformance::{Case, cases, check_each};
use lowbeam_plan::{Backend, Capacity, Result, Step};
use lowbeam_wgpu::{Options, Wgpu, Without, adapters};
use std::io::Write;

fn open(options: Options) -> Option<Wgpu> {
    if adapters().is_empty() {
        // Written past the test harness's capture, so that it shows.
        std::io::stderr().write_all(b"skipped: there is no Vulkan, Metal or DirectX 12 adapter\n").unwrap();
        return None;
    }
    Some(Wgpu::new(options).unwrap())
}

/// Checks the cases whose names have one of the words.
fn each_case(options: Options, words: &[&str], check: impl Fn(&Case, &Wgpu) -> Result<()>) {
    let Some(wgpu) = open(options) else { return };
    let chosen: Vec<Case> =
        cases().into_iter().filter(|case| words.iter().any(|word| case.name.contains(word))).collect();
    assert!(words.iter().all(|word| chosen.iter().any(|case| case.name.contains(word))), "one of {words:?} is no case");
    check_each(&chosen, |case| check(case, &wgpu)).unwrap_or_else(|failures| panic!("{failures}"));
}

/// Software is slow, so there each case is cut into steps in only one way.
fn matches(options: Options, words: &[&str]) {
    each_case(options, words, |case, wgpu| {
        let brief = wgpu.device.target.wgsl_features().is_some_and(|device| device.emulated);
        if brief { case.check_briefly(wgpu) } else { case.check(wgpu) }.map(drop)
    });
}

/// Checks the fixtures whose paths have one of the words.
fn fixtures_match(options: Options, words: &[&str]) {
    let Some(wgpu) = open(options) else { return };
    fixtures::among(words).iter().for_each(|fixture| fixture.open(|plan| drop(fixture.check(plan, &wgpu, 0.02))));
}

/// The fixtures' embeddings are cut into pieces that fit this, as are most of their matrices.
const SMALL_BANK: Option<usize> = Some(24_000);

#[test]
fn every_case_matches_the_reference() {
    matches(Options::default(), &[""]);
}

#[test]
fn every_fixture_matches_its_record_also_through_small_bindings() {
    fixtures_match(Options::default(), &[""]);
    let without = Without { mapping: true, ..Without::default() };
    fixtures_match(Options { without, bank_bytes: SMALL_BANK, ..Options::default() }, &[""]);
}

/// Subgroups and integer dots are used only in `gemv`, and cooperative matrices only in its place.
#[test]
fn products_match_with_each_optional_feature_off() {
    let all = Without::default();
    let each: [(_, &[_]); 3] = [
        (Without { subgroups: true, ..all }, &["linear Q6_K 37", "fused f32", "fused q8_2f", "fused blr"]),
        (Without { integer_dots: true, ..all }, &["linear Q4_0 37", "linear Q8_0 37", "linear Q6_K 37"]),
        (Without { matrices: true, ..all }, &["linear f16 37", "experts [Q4tp]"]),
    ];
    each.into_iter().for_each(|(without, words)| matches(Options { without, ..Options::default() }, words));
    let without = Without { subgroups: true, matrices: true, integer_dots: true, mapping: true };
    let options = Options { without, bank_bytes: SMALL_BANK, ..Options::default() };
    fixtures_match(options, &["qwen3-q4tp", "qwen3_moe-q4tp", "gpt2-bf16"]);
}

#[test]
fn experts_and_factors_larger_than_a_binding_are_split() {
    matches(
        Options { bank_bytes: Some(40_000), ..Options::default() },
        &["fused q2tp", "fused blr", "experts [Q4tp, "],
    );
}

/// A software adapter otherwise gets short kernels, which leave out much of what the templates can do.
#[test]
fn the_schedules_of_a_real_gpu_match() {
    let words = ["linear Q4_0 130", "fused stack", "fused blr", "attention 2/2", "recurrent delta rule, 1"];
    matches(Options { like_hardware: true, ..Options::default() }, &words);
}

#[test]
fn deterministic_bits_do_not_depend_on_the_batch() {
    let words = ["attention 5/1", "convolution of 37", "delta rule, 1", "fused Q4_0", "experts [Q4tp]"];
    each_case(Options { deterministic: true, ..Options::default() }, &words, |case, wgpu| {
        case.check_invariance(&[wgpu])
    });
    let options = Options { deterministic: true, like_hardware: true, ..Options::default() };
    each_case(options, &["long 8-bit cache"], |case, wgpu| {
        case.check_invariance(&[wgpu]).and(case.check_briefly(wgpu).map(drop))
    });
}

#[test]
fn failures_are_errors_that_say_so() {
    let Some(wgpu) = open(Options::default()) else { return };
    let error = wgpu.device.compile("fn main_kernel() { missing(); }", "broken", None).unwrap_err().to_string();
    assert!(error.contains("compiling the broken kernel") && error.contains("missing"), "{error}");

    let plan = cases()[0].plan().unwrap();
    let capacity = Capacity { rows: 4, outputs: 4, context: 64, pages: 1, window_pages: 1, slots: 1 };
    let error = wgpu.compile(&plan, Capacity { rows: 1 << 21, ..capacity }).err().unwrap().to_string();
    assert!(error.contains("MB of activations") && error.contains("lower --chunk"), "{error}");

    let (mut executor, mut step) = (wgpu.compile(&plan, capacity).unwrap(), Step::default());
    step.push(&[1], 0, [&[0], &[0]], 0, 1);
    wgpu.device.device.destroy();
    let error = executor.submit(&step).and_then(|ticket| executor.wait(ticket).map(drop)).unwrap_err().to_string();
    assert!(error.contains("--device cpu"), "{error}");
}
