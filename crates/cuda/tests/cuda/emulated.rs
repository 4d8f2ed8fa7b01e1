//! Runs conformance cases in the [emulator](crate::emulator), which needs a C++ compiler but no GPU.
//!
//! Compiling takes most of the time, so only a few cases run by default. The ignored tests run all of them.

use crate::emulator::Emulator;
use crate::skip;
use lowbeam_diagnostics::check;
use lowbeam_diagnostics::conformance::{Case, cases, integer_codec_cases};
use lowbeam_gpu::kernel::Target;
use lowbeam_plan::Result;
use rayon::prelude::*;

// With few SMs, a block of the GEMV has more of a small matrix than it can load at once, and so streams it.
const TURING: Target = Target::cuda(75, 3, 64 << 10);
const AMPERE: Target = Target::cuda(80, 1, 99 << 10);
const HOPPER: Target = Target::cuda(90, 8, 227 << 10);

fn check(target: Target, cases: &[Case], check_case: impl Fn(&Case, &Emulator) -> Result<()> + Sync) {
    let Some(emulator) = Emulator::new(target) else { return skip::for_tool("no `c++` here knows `_Float16`") };
    let failure = |case: &Case| check_case(case, &emulator).err().map(|error| format!("{}: {error}", case.name));
    let failures: Vec<String> = cases.par_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn named(names: &[&str]) -> Vec<Case> {
    let mut chosen = cases();
    chosen.retain(|case| names.contains(&case.name.as_str()));
    assert_eq!(chosen.len(), names.len(), "a case among {names:?} is missing");
    chosen
}

/// A prefill takes the GEMM, one row the GEMV of integers, and a few rows the GEMV of f16.
fn check_briefly(case: &Case, emulator: &Emulator) -> Result<()> {
    case.compare_decoding(emulator)??;
    Ok(())
}

#[test]
fn bidirectional_attention_matches_the_reference() {
    check(AMPERE, &named(&["encoder attention, 3/1 heads of 32"]), check_briefly);
}

#[test]
fn images_match_the_reference() {
    let names = ["images in the embedding, and after two layers", "images with M-RoPE by itself", "images seen whole"];
    check(AMPERE, &named(&names), check_briefly);
}

fn check_fully(case: &Case, emulator: &Emulator) -> Result<()> {
    case.check(emulator).map(drop)
}

#[test]
fn some_cases_pass_on_turing() {
    check(
        TURING,
        &named(&[
            "linear IQ3_XXS 37x256",
            "linear int3_g32_zp 37x96",
            "linear vbit 9x32",
            "embed nvfp4",
            "embed trellis3",
        ]),
        check_briefly,
    );
}

#[test]
fn some_cases_pass_on_ampere() {
    let names = [
        "linear IQ2_XS 130x1536",
        "linear int4_g64_min 37x128",
        "linear mxfp8 37x96",
        "linear trellis4.5 unrotated",
        "embed IQ1_S",
        "attention 4/1 heads of 512, window None, values near 30, sinks",
        "streams 3x37",
    ];
    check(AMPERE, &named(&names), check_briefly);
}

#[test]
fn some_cases_pass_on_hopper() {
    let names = [
        "linear IQ1_M 37x256",
        "fused projections in several grids",
        "fused projections in several trellis codes",
        "linear PTQ1_0 37x128",
        "linear nvfp4 37x96",
        "linear int4_g128_zp 37x128",
        "linear fp8_block 37x128",
        "embed F8_E4M3",
        "basis in order, Q1_0 in blocks of 1024",
        "rope of 14 numbers in 3 heads of 45",
        "experts chosen from 1 of 3 groups, 4 of 45",
        "attention 3/1 heads of 20, window Some(40), values near 1, sinks",
        "rows of a clamped SwiGLU within 4",
        "recurrent Mamba-2, 1 groups of 20 and 3 heads of 27",
        "recurrent convolution of 150 by 4, with a bias",
        "attention to latents, 3 heads of 75",
        "experts as 5 heads of 37x45",
        "experts as 3 heads of 20x64",
        "attention to latents, 5 heads of 32 and 288",
        "recurrent delta rule, 2 heads of 32 and 4 of 32",
        "sparse 3/3 heads of 16, 2 blocks of 16",
    ];
    check(HOPPER, &named(&names), check_briefly);
}

#[test]
fn sampled_tokens_are_those_of_the_host() {
    let Some(emulator) = Emulator::new(HOPPER) else { return skip::for_tool("no `c++` here knows `_Float16`") };
    let mut checks = check::all(&emulator, false).unwrap();
    checks.retain(|check| check.name == "pick from 384 logits, 9 at a time");
    check::run_all(&checks, &emulator, 1, || ()).remove(0).unwrap();
}

/// A step runs in the largest bucket while the kernels of its own are being compiled.
#[test]
fn steps_of_a_few_rows_are_right_in_a_large_bucket() {
    let names = [
        "linear nvfp4 37x96",
        "experts chosen from 1 of 3 groups, 4 of 45",
        "attention 3/1 heads of 20, window Some(40), values near 1, sinks",
        "recurrent convolution of 150 by 4, with a bias",
    ];
    check(HOPPER, &named(&names), |case, emulator| check_briefly(case, &emulator.with_stand_ins()));
}

#[test]
#[ignore = "takes minutes"]
fn every_case_passes_in_a_large_bucket() {
    check(HOPPER, &cases(), |case, emulator| check_fully(case, &emulator.with_stand_ins()));
}

#[test]
#[ignore = "takes minutes"]
fn every_case_passes_on_turing() {
    check(TURING, &cases(), check_fully);
}

#[test]
#[ignore = "takes minutes"]
fn every_case_passes_on_ampere() {
    check(AMPERE, &cases(), check_fully);
}

#[test]
#[ignore = "takes minutes"]
fn every_case_passes_on_hopper() {
    check(HOPPER, &cases(), check_fully);
}

#[test]
#[ignore = "takes minutes"]
fn every_case_is_deterministic_on_hopper() {
    check(HOPPER, &cases(), |case, emulator| case.check_invariance(&[&emulator.deterministic()]));
}

#[test]
#[ignore = "takes minutes"]
fn every_integer_codec_passes_on_hopper() {
    check(HOPPER, &integer_codec_cases(), check_briefly);
}
