//! A GPU that leaves its experts in the host's memory computes what the reference does, whatever its cache holds.

use crate::support::*;
use lowbeam_offload::Offloader;
use lowbeam_place::{AllOnHost, Member, Wishes, arrange};
use lowbeam_plan::{Backend, Step};
use lowbeam_wgpu::{Options, Wgpu};
use std::sync::Arc;

fn offloading_gpu(options: Options, adjust: fn(Offloader) -> Offloader) -> Option<Member> {
    gpu()?;
    let wgpu = Arc::new(Wgpu::new(options).unwrap());
    let cpu = lowbeam_cpu::Options { threads: Some(2), deterministic: options.deterministic, ..Default::default() };
    let offload = Arc::new(adjust(Offloader::new(wgpu.clone(), cpu)));
    Some(Member { offload: Some(offload), ..Member::new("wgpu:0", wgpu) })
}

#[test]
fn experts_are_right_from_the_cache_the_link_and_the_cpu() {
    let Some(gpu) = offloading_gpu(Options::default(), Offloader::for_checking) else { return };
    let backend = AllOnHost(gpu);
    let chosen =
        ["experts [Q4tp], 4 of 16", "experts [Q4_0]", "experts with biases, scales and a clamped SwiGLU in mxfp4"];
    each_case(&chosen, |case| case.check(&backend));
    each_case(&["skills of both kinds of experts [Q4tp]", "experts in one trellis code"], |case| {
        case.check_briefly(&backend)
    });
}

/// The banks are so small that the cache lies in several.
#[test]
fn a_quantised_model_takes_every_path_and_gives_its_record() {
    let options = Options { bank_bytes: Some(96 << 10), ..Options::default() };
    let Some(gpu) = offloading_gpu(options, Offloader::for_checking) else { return };
    let backend = AllOnHost(gpu);
    each_fixture(&["qwen3_moe-q4tp"], |fixture, plan, tolerance| {
        fixture.check(plan, &backend, tolerance);

        let mut executor = backend.compile(plan, CAPACITY).unwrap();
        for position in 0..20 {
            let mut step = Step::default();
            step.push(&[7 * position as u32], position, [&[0], &[0]], 0, 1);
            executor.submit(&step).unwrap();
        }
        let traffic = executor.take_expert_traffic().unwrap();
        assert_eq!(traffic.hits + traffic.fetched + traffic.computed, 20 * 2 * 2);
        assert!(traffic.hits > 0 && traffic.fetched > 0 && traffic.computed > 0, "{traffic:?}");
    });
}

#[test]
fn without_a_cache_no_expert_stays_on_the_gpu() {
    let Some(gpu) = offloading_gpu(Options::default(), |offloader| offloader) else { return };
    each_fixture(&["qwen3_moe-q4tp"], |fixture, plan, tolerance| {
        let split =
            arrange(plan, CAPACITY, vec![gpu.clone(), cpu()], &Wishes { experts_on_host: true, ..WISHES }).unwrap();
        assert!(split.describe().ends_with("leaving the experts of layers 0 to 1 in the host's memory"));
        fixture.check(plan, &split, tolerance);

        let mut executor = split.compile(plan, CAPACITY).unwrap();
        let mut step = Step::default();
        step.push(&[5], 0, [&[0], &[0]], 0, 1);
        for _ in 0..3 {
            executor.submit(&step).unwrap();
        }
        assert_eq!(executor.take_expert_traffic().unwrap().hits, 0);
    });
}

#[test]
fn deterministic_steps_have_the_bits_of_the_gpu_alone() {
    let options = Options { deterministic: true, ..Options::default() };
    let Some(gpu) = offloading_gpu(options, Offloader::for_checking) else { return };
    let offloading = AllOnHost(gpu.clone());
    each_case(&["experts [Q4_0]"], |case| case.check_same_bits([&offloading, gpu.backend.as_ref()]));
}
