//! The conformance cases, on each instruction set that this CPU runs.

use crate::{cpu, fastest_isa, skip};
use lowbeam_cpu::{Cpu, Isa, Options};
use lowbeam_diagnostics::conformance::{Case, cases, check_each, check_steps};
use lowbeam_plan::{Result, reference::Reference};

/// The fastest instruction set whose bits depend on no batch.
fn deterministic_isa() -> Isa {
    Isa::available().into_iter().find(|&isa| isa != Isa::Amx).unwrap()
}

fn is_among(case: &Case, kinds: &[&str]) -> bool {
    kinds.iter().any(|kind| case.name.starts_with(kind))
}

/// Checks the cases that `is_wanted` chooses, unless this CPU lacks the instruction set.
fn check_some<T>(isa: Isa, is_wanted: impl Fn(&Case) -> bool, check: impl Fn(&Case) -> Result<T>) {
    if !Isa::available().contains(&isa) {
        return skip::for_hardware(format!("this CPU does not run {isa} kernels"));
    }
    let mut cases = cases();
    cases.retain(is_wanted);
    let outcome = check_each(&cases, |case| {
        check(case)?;
        Ok(())
    });
    if let Err(failures) = outcome {
        panic!("{failures}");
    }
}

fn check_all<T>(isa: Isa, check: impl Fn(&Case) -> Result<T>) {
    check_some(isa, |_| true, check);
}

#[test]
fn avx2_matches_the_reference() {
    check_all(Isa::Avx2, |case| case.check(&cpu(Isa::Avx2, 2)));
}

#[test]
fn avx512_has_the_bits_of_avx2() {
    check_all(Isa::Avx512, |case| {
        case.check(&cpu(Isa::Avx512, 2))?;
        case.check_same_bits([&cpu(Isa::Avx512, 2), &cpu(Isa::Avx2, 2)])
    });
}

#[test]
fn avx_vnni_has_the_bits_of_avx2() {
    check_all(Isa::AvxVnni, |case| case.check_same_bits([&cpu(Isa::AvxVnni, 2), &cpu(Isa::Avx2, 2)]));
}

#[test]
fn amx_matches_the_reference() {
    check_all(Isa::Amx, |case| case.check(&cpu(Isa::Amx, 2)));
}

#[test]
fn a_model_of_amx_matches_the_reference() {
    let isa = deterministic_isa();
    let cpu = Cpu::new(Options { threads: Some(2), isa: Some(isa), emulate_amx: true, ..Options::default() }).unwrap();
    let has_matmuls = |case: &Case| is_among(case, &["linear", "fused", "experts", "model", "skills"]);
    check_some(isa, has_matmuls, |case| case.check(&cpu));
}

/// This and the next test mostly run under qemu, so they leave out cases that only repeat kernels at greater length.
#[test]
fn neon_matches_the_reference() {
    let is_brief = |case: &Case| !is_among(case, &["long", "skills", "8-bit cache, attention"]);
    check_some(Isa::Neon, is_brief, |case| case.check_briefly(&cpu(Isa::Neon, 1)));
}

#[test]
fn i8mm_has_the_bits_of_neon() {
    let is_matmul = |case: &Case| is_among(case, &["linear", "fused"]);
    check_some(Isa::I8mm, is_matmul, |case| case.check_same_bits([&cpu(Isa::I8mm, 1), &cpu(Isa::Neon, 1)]));
}

#[test]
fn portable_matches_the_reference() {
    check_all(Isa::Portable, |case| case.check(&cpu(Isa::Portable, 2)));
}

#[test]
fn deterministic_bits_depend_on_neither_batch_nor_threads() {
    let isa = deterministic_isa();
    let deterministic = |threads| {
        Cpu::new(Options { threads: Some(threads), deterministic: true, isa: Some(isa), ..Options::default() }).unwrap()
    };
    check_all(isa, |case| case.check_invariance(&[&deterministic(1), &deterministic(3)]));
}

#[test]
fn the_steps_of_a_scheduler_run() {
    check_steps(&cpu(fastest_isa(), 2)).unwrap();
    check_steps(&Reference).unwrap();
}
