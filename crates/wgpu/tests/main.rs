//! The conformance cases on the first adapter, which in CI is lavapipe.

use lowbeam_conform::{Case, cases};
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
    let failures: Vec<String> =
        chosen.iter().filter_map(|case| Some(format!("{}: {}", case.name, check(case, &wgpu).err()?))).collect();
    assert!(chosen.len() >= words.len() && failures.is_empty(), "{}", failures.join("\n"));
}

fn matches(options: Options, words: &[&str]) {
    each_case(options, words, |case, wgpu| case.check(wgpu).map(drop));
}

/// One of each way to take a product.
const PRODUCTS: &[&str] =
    &["linear f16 37", "linear Q4_0 37", "linear Q6_K 37", "linear q8_2f 37", "fused blr", "model qwen3_moe q4tp"];

#[test]
fn every_case_matches_the_reference() {
    matches(Options::default(), &[""]);
}

#[test]
fn products_match_with_each_optional_feature_off() {
    let all = Without::default();
    let each = [
        Without { subgroups: true, ..all },
        Without { matrices: true, ..all },
        Without { integer_dots: true, ..all },
        Without { mapping: true, ..all },
    ];
    each.into_iter().for_each(|without| matches(Options { without, ..Options::default() }, PRODUCTS));
}

#[test]
fn matrices_larger_than_a_binding_are_split() {
    let words =
        ["model qwen3_moe", "model gemma3 q4tp", "model gpt2 bf16", "fused q2tp", "fused blr", "experts [Q4tp, "];
    matches(Options { bank_bytes: Some(40_000), ..Options::default() }, &words);
}

#[test]
fn deterministic_bits_do_not_depend_on_the_batch() {
    let words = ["attention 9/3", "attention 16/2", "recurrent", "model qwen3_5_moe q4tp", "model gpt2 bf16"];
    each_case(Options { deterministic: true, ..Options::default() }, &words, |case, wgpu| {
        case.check_invariance(&[wgpu])
    });
}

#[test]
fn the_steps_of_a_scheduler_run() {
    open(Options::default()).iter().for_each(|wgpu| lowbeam_conform::check_steps(wgpu).unwrap());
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
