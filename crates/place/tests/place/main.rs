//! Several devices: the CPU, the first wgpu adapter, and a model of a unit that multiplies in f16.

mod arrange;
mod assisted;
#[path = "../../../../tests/fixtures.rs"]
mod fixtures;
mod split;
mod unit;

use lowbeam_cpu::Cpu;
use lowbeam_diagnostics::conformance::{Case, cases, check_each};
use lowbeam_place::{Member, Wishes};
use lowbeam_plan::{Capacity, Plan, Result};
use lowbeam_wgpu::Wgpu;
use std::io::Write;
use std::sync::Arc;

const CAPACITY: Capacity = Capacity { rows: 256, outputs: 8, context: 4096, pages: 64, window_pages: 64, slots: 4 };
const WISHES: Wishes = Wishes { layers: None, experts_on_host: false, fewest: false, cache_tokens: 4096, reserved: 0 };

/// Its bits depend on no chunk, so any sharing of its work with itself must give the same.
fn cpu() -> Member {
    let options = lowbeam_cpu::Options { threads: Some(1), deterministic: true, ..Default::default() };
    Member { is_host: true, ..Member::new("cpu", Arc::new(Cpu::new(options).unwrap())) }
}

fn gpu() -> Option<Member> {
    if lowbeam_wgpu::adapters().is_empty() {
        let _ = writeln!(std::io::stderr(), "skipped: there is no Vulkan, Metal or DirectX 12 adapter");
        return None;
    }
    Some(Member::new("wgpu:0", Arc::new(Wgpu::new(Default::default()).unwrap())))
}

/// Checks the cases whose names begin with one of the words.
fn each_case(words: &[&str], check: impl Fn(&Case) -> Result<()>) {
    let chosen =
        cases().into_iter().filter(|case| words.iter().any(|word| case.name.starts_with(word))).collect::<Vec<_>>();
    assert!(
        words.iter().all(|word| chosen.iter().any(|case| case.name.starts_with(word))),
        "one of {words:?} is no case"
    );
    check_each(&chosen, check).unwrap_or_else(|failures| panic!("{failures}"));
}

/// Visits the fixtures whose paths have one of the words, each with the error that the CPU may have in it.
fn each_fixture(words: &[&str], test: impl Fn(&fixtures::Fixture, &Plan, f64)) {
    for fixture in &fixtures::among(words) {
        fixture.open(|plan| test(fixture, plan, if fixture.path.is_dir() { 0.05 } else { 0.15 }));
    }
}

/// Software GPUs are slow to compile, so they get one fixture of each kind.
const KINDS: &[&str] = &["hf/gemma3_wrapped", "hf/gpt2", "hf/qwen3_5_moe", "qwen3-q4tp", "qwen3-blr"];
