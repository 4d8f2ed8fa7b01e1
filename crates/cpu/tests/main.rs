//! The conformance cases, on each instruction set that this CPU runs.

use lowbeam_cpu::{Cpu, Isa, Options};
use lowbeam_diagnostics::conformance::{Case, cases, check_each, check_steps};
use lowbeam_plan::{Result, reference::Reference};
use std::io::Write;

fn cpu(isa: Isa, threads: usize, deterministic: bool) -> Cpu {
    Cpu::new(Options { threads: Some(threads), deterministic, isa: Some(isa), ..Options::default() }).unwrap()
}

/// The fastest whose bits depend on no batch.
fn exact() -> Isa {
    Isa::available().into_iter().find(|&isa| isa != Isa::Amx).unwrap()
}

fn is_among(case: &Case, kinds: &[&str]) -> bool {
    kinds.iter().any(|kind| case.name.starts_with(kind))
}

fn each_case(isa: Isa, check: impl Fn(&Case) -> Result<()>) {
    if !Isa::available().contains(&isa) {
        return drop(writeln!(std::io::stderr(), "skipped: this CPU does not run {isa} kernels"));
    }
    check_each(&cases(), check).unwrap_or_else(|failures| panic!("{failures}"));
}

#[test]
fn avx2_matches_the_reference() {
    each_case(Isa::Avx2, |case| case.check(&cpu(Isa::Avx2, 2, false)).map(drop));
}

#[test]
fn avx512_has_the_bits_of_avx2() {
    each_case(Isa::Avx512, |case| {
        case.check(&cpu(Isa::Avx512, 2, false))?;
        case.check_same_bits([&cpu(Isa::Avx512, 2, false), &cpu(Isa::Avx2, 2, false)])
    });
}

#[test]
fn amx_matches_the_reference() {
    each_case(Isa::Amx, |case| case.check(&cpu(Isa::Amx, 2, false)).map(drop));
}

#[test]
fn a_model_of_amx_matches_the_reference() {
    let cpu =
        Cpu::new(Options { threads: Some(2), isa: Some(exact()), emulate_amx: true, ..Options::default() }).unwrap();
    each_case(exact(), |case| {
        if is_among(case, &["linear", "fused", "experts", "model", "skills"]) {
            case.check(&cpu).map(drop)
        } else {
            Ok(())
        }
    });
}

/// These two mostly run under qemu, so they leave out the cases that only repeat others' kernels at greater length.
#[test]
fn neon_matches_the_reference() {
    let check = |case: &Case| case.check_briefly(&cpu(Isa::Neon, 1, false)).map(drop);
    each_case(Isa::Neon, |case| {
        if is_among(case, &["long", "skills", "8-bit cache, attention"]) { Ok(()) } else { check(case) }
    });
}

#[test]
fn i8mm_has_the_bits_of_neon() {
    let check = |case: &Case| case.check_same_bits([&cpu(Isa::I8mm, 1, false), &cpu(Isa::Neon, 1, false)]);
    each_case(Isa::I8mm, |case| if is_among(case, &["linear", "fused"]) { check(case) } else { Ok(()) });
}

#[test]
fn portable_matches_the_reference() {
    each_case(Isa::Portable, |case| case.check(&cpu(Isa::Portable, 2, false)).map(drop));
}

#[test]
fn deterministic_bits_depend_on_neither_batch_nor_threads() {
    let isa = exact();
    each_case(isa, |case| case.check_invariance(&[&cpu(isa, 1, true), &cpu(isa, 3, true)]));
}

#[test]
fn the_steps_of_a_scheduler_run() {
    check_steps(&cpu(Isa::available()[0], 2, false)).unwrap();
    check_steps(&Reference).unwrap();
}

#[test]
fn a_thread_count_out_of_range_is_refused() {
    for threads in [0, 1 << 20] {
        let error = Cpu::new(Options { threads: Some(threads), ..Options::default() }).unwrap_err();
        assert!(error.to_string().contains("choose 1 to 1024"), "{error}");
    }
}
