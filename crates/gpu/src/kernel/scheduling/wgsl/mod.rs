//! The schedules of the WGSL templates. Each template proposes schedules in order of preference, and the default is the
//! first that the device can run.

mod attention;
mod common;
mod gemm;
mod gemm_matrices;
mod gemm_narrow;
mod gemm_narrow_matrices;
mod gemm_tiled;
mod gemv;
mod untuned;

pub use gemm::{NARROW_SLOTS, WgslGemm};

use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::Spec;
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{Error, Remedy, Result, ensure};

/// The most schedules that tuning times for one kernel.
pub const MAX_CANDIDATES: usize = 24;

pub fn choose(spec: &Spec, target: &Target, features: WgslFeatures) -> Result<Schedule> {
    // The last proposal is the most modest, so its error says best what the device lacks.
    let mut refusal = Error::new("it has no schedule");
    for schedule in proposals(spec, target, features) {
        match check(&schedule, spec, target, features) {
            Ok(()) => return Ok(schedule),
            Err(error) => refusal = error,
        }
    }
    Err(Error::new(format!("a layer does not fit this GPU ({refusal})")).with_remedies(&[Remedy::UseCpu]))
}

/// Schedules in order of preference, whether or not they fit the device.
pub fn proposals(spec: &Spec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    let mut schedules = match spec {
        Spec::Gemv(matmul) => gemv::proposals(matmul, target, features),
        Spec::Gemm(matmul) => gemm::proposals(matmul, target, features),
        Spec::Attention(attention) => attention::proposals(attention, target, features),
        _ => untuned::proposals(spec, features),
    };
    schedules.iter_mut().for_each(|schedule| complete(schedule, spec, features));
    schedules.dedup();
    schedules
}

pub fn check(schedule: &Schedule, spec: &Spec, target: &Target, features: WgslFeatures) -> Result<()> {
    let threads = schedule.threads;
    let max_threads = features.max_threads;
    ensure!(
        threads.is_multiple_of(WARP_THREADS) && (WARP_THREADS..=max_threads).contains(&threads),
        "{threads} threads are not a multiple of {WARP_THREADS} within the device's limit of {max_threads}"
    );
    match spec {
        Spec::Gemv(matmul) => gemv::check(schedule, matmul)?,
        Spec::Gemm(matmul) => gemm::check(schedule, matmul, target, features)?,
        Spec::Attention(attention) => attention::check(schedule, attention)?,
        _ => untuned::check(schedule, spec)?,
    }
    let is_complete = schedule.part_blocks == part_blocks(schedule, spec, features);
    ensure!(is_complete, "the blocks of the parts do not follow from the schedule");
    let bytes = shared_bytes(schedule, spec, features);
    let limit = target.shared_bytes;
    ensure!(bytes <= limit, "{bytes} bytes of shared memory exceed the device's limit of {limit}");
    Ok(())
}

pub fn complete(schedule: &mut Schedule, spec: &Spec, features: WgslFeatures) {
    schedule.part_blocks = part_blocks(schedule, spec, features);
}

/// The blocks of each part that follow from a schedule's other fields.
fn part_blocks(schedule: &Schedule, spec: &Spec, features: WgslFeatures) -> Vec<usize> {
    match spec {
        Spec::Gemv(matmul) => gemv::part_blocks(schedule, matmul),
        Spec::Gemm(matmul) => gemm::part_blocks(schedule, matmul, features),
        _ => Vec::new(),
    }
}

/// Mirrors each template's workgroup variables.
pub fn shared_bytes(schedule: &Schedule, spec: &Spec, features: WgslFeatures) -> usize {
    let template_bytes = match spec {
        Spec::Gemv(matmul) => gemv::shared_bytes(schedule, matmul, features),
        Spec::Gemm(matmul) => gemm::shared_bytes(schedule, matmul, features),
        Spec::Attention(attention) => attention::shared_bytes(schedule, attention),
        _ => untuned::shared_bytes(schedule, spec),
    };
    template_bytes + common::prelude_shared_bytes(features)
}
