//! The devices, cases and fixture models that the tests share.

use crate::fixtures::{self, Fixture};
use crate::skip;
use lowbeam_cpu::Cpu;
use lowbeam_diagnostics::conformance::{Case, cases, check_each};
use lowbeam_place::{Member, Split, Wishes, arrange};
use lowbeam_plan::{Capacity, Plan, Result};
use lowbeam_wgpu::Wgpu;
use std::sync::Arc;

pub const CAPACITY: Capacity = Capacity { rows: 256, outputs: 8, context: 4096, pages: 64, window_pages: 64, slots: 4 };

/// These use every device that is named.
pub const WISHES: Wishes = Wishes {
    layers: None,
    experts_on_host: false,
    fewest: false,
    cache_tokens: 4096,
    reserved: 0,
    first_is_named_alone: true,
    host_memory: None,
};

pub const ALL_FIXTURES: &[&str] = &[""];

/// Software GPUs are slow to compile, so they get one fixture of each kind.
pub const GPU_FIXTURES: &[&str] = &["hf/gemma3_wrapped", "hf/gpt2", "hf/qwen3_5_moe", "qwen3-q4tp", "qwen3-blr"];

/// A deterministic CPU. Its bits depend on no chunk, so however it shares work with itself, they must stay the same.
pub fn cpu() -> Member {
    let options = lowbeam_cpu::Options { threads: Some(1), deterministic: true, ..Default::default() };
    Member { is_host: true, ..Member::new("cpu", Arc::new(Cpu::new(options).unwrap())) }
}

/// The first wgpu adapter. If there is none, the test is reported as skipped.
pub fn gpu() -> Option<Member> {
    if lowbeam_wgpu::adapters().is_empty() {
        skip::for_tool("there is no Vulkan, Metal or DirectX 12 adapter");
        return None;
    }
    Some(Member::new("wgpu:0", Arc::new(Wgpu::new(Default::default()).unwrap())))
}

/// A split with the routed experts on the CPU, and the rest of each layer on a GPU.
pub fn experts_on_cpu(plan: &Plan, gpu: &Member) -> Split {
    arrange(plan, CAPACITY, vec![gpu.clone(), cpu()], &Wishes { experts_on_host: true, ..WISHES }).unwrap()
}

/// Checks the conformance cases whose names begin with one of the prefixes.
pub fn each_case<T>(prefixes: &[&str], check: impl Fn(&Case) -> Result<T>) {
    let mut chosen = cases();
    chosen.retain(|case| prefixes.iter().any(|prefix| case.name.starts_with(prefix)));
    for prefix in prefixes {
        assert!(chosen.iter().any(|case| case.name.starts_with(prefix)), "no case's name begins with {prefix}");
    }
    if let Err(failures) = check_each(&chosen, |case| check(case).and(Ok(()))) {
        panic!("{failures}");
    }
}

/// Visits the fixtures whose paths have one of the words, each with its plan and the error that the CPU may have in it.
pub fn each_fixture(words: &[&str], test: impl Fn(&Fixture, &Plan, f64)) {
    for fixture in &fixtures::among(words) {
        // The folders hold safetensors with float weights, and the files are quantised.
        let tolerance = if fixture.path.is_dir() { 0.05 } else { 0.15 };
        fixture.open(|plan| test(fixture, plan, tolerance));
    }
}
