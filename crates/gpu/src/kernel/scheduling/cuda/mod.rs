//! The schedules of the CUDA templates.

mod attention;
mod gemm;
mod gemv;
mod occupancy;
mod untuned;

use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::Spec;
use crate::kernel::target::Target;
use lowbeam_plan::{Error, Remedy, Result, ensure};

pub use occupancy::MAX_THREADS;

pub fn choose(spec: &Spec, target: &Target) -> Result<Schedule> {
    let schedule = match spec {
        Spec::Gemv(matmul) => gemv::choose(matmul, target),
        Spec::Gemm(matmul) => gemm::choose(matmul, target),
        Spec::Attention(attention) => attention::choose(attention, target),
        Spec::StoreKv(attention) => Some(attention::choose_for_store_kv(attention)),
        _ => untuned::choose(spec, target),
    };
    schedule.filter(|schedule| shared_bytes(schedule, spec) <= target.shared_bytes).ok_or_else(|| {
        let kib = target.shared_bytes / 1024;
        Error::new(format!("a layer is too wide for this GPU's {kib} KiB of shared memory ({spec:?})"))
            .with_remedies(&[Remedy::UseCpu])
    })
}

pub fn check(schedule: &Schedule, spec: &Spec, target: &Target) -> Result<()> {
    let &Schedule { threads, resident, .. } = schedule;
    let is_whole_warps = threads > 0 && threads.is_multiple_of(WARP_THREADS);
    ensure!(is_whole_warps, "the threads must be whole warps of {WARP_THREADS}, not {threads}");
    let max_resident = occupancy::SM_THREADS / threads;
    ensure!(
        (1..=max_resident).contains(&resident),
        "1 to {max_resident} blocks of {threads} threads can be resident, not {resident}"
    );
    match spec {
        Spec::Gemv(matmul) => {
            check_block_sum(threads)?;
            gemv::check(schedule, matmul)?;
        }
        Spec::Gemm(matmul) => gemm::check(schedule, matmul, target)?,
        Spec::Attention(attention) => attention::check(schedule, attention)?,
        Spec::StoreKv(attention) => attention::check_team(schedule, attention)?,
        Spec::Prepare { .. } | Spec::Elementwise { .. } => check_block_sum(threads)?,
        &Spec::Conv { taps, decoding, .. } => untuned::check_conv(schedule, taps, decoding)?,
        _ => {
            let required = choose(spec, target)?.threads;
            ensure!(threads == required, "this kernel is written for {required} threads, not {threads}");
        }
    }
    let bytes = shared_bytes(schedule, spec);
    let limit = target.shared_bytes;
    ensure!(bytes <= limit, "{bytes} bytes of shared memory exceed the limit of {limit}: lower the stages or threads");
    Ok(())
}

fn check_block_sum(threads: usize) -> Result<()> {
    ensure!(threads.is_power_of_two(), "a sum over a block needs a power of two of threads, not {threads}");
    Ok(())
}

pub fn complete(schedule: &mut Schedule, spec: &Spec, target: &Target) {
    match spec {
        Spec::Gemv(matmul) => schedule.part_blocks = gemv::deal_blocks(matmul, target, schedule.threads, 1),
        Spec::Gemm(matmul) => schedule.part_blocks = gemm::part_blocks(schedule, matmul),
        Spec::Attention(layer) => schedule.queries = attention::block_queries(schedule, layer),
        _ => {}
    }
}

/// Mirrors the `Shared` struct of each template, which asserts that it fits.
pub fn shared_bytes(schedule: &Schedule, spec: &Spec) -> usize {
    match spec {
        Spec::Gemv(matmul) => gemv::shared_bytes(schedule, matmul),
        Spec::Gemm(matmul) => gemm::shared_bytes(schedule, matmul),
        Spec::Attention(attention) => attention::shared_bytes(schedule, attention),
        _ => untuned::shared_bytes(schedule, spec),
    }
}

/// Other schedules than the default, with the likelier to win first. Some may be impossible.
pub fn alternatives(default: &Schedule, spec: &Spec, target: &Target) -> Vec<Schedule> {
    match spec {
        Spec::Gemv(matmul) => nearest_first(gemv::alternatives(matmul, target), default),
        Spec::Gemm(matmul) => gemm::alternatives(matmul, target),
        Spec::Attention(layer) => nearest_first(attention::alternatives(default, layer, target), default),
        _ => Vec::new(),
    }
}

/// Removes the candidates that the cost model finds far slower than the first. It can tell only for the GEMM.
pub fn drop_hopeless(candidates: &mut Vec<Schedule>, spec: &Spec, target: &Target) {
    const HOPELESS_SLOWDOWN: f64 = 2.0;
    if let Spec::Gemm(matmul) = spec
        && let Some(default) = candidates.first()
    {
        let max_cycles = HOPELESS_SLOWDOWN * gemm::cycles(default, matmul, target);
        candidates.retain(|schedule| gemm::cycles(schedule, matmul, target) <= max_cycles);
    }
}

/// Sorts schedules by the number of fields in which they differ from the default.
fn nearest_first(mut schedules: Vec<Schedule>, default: &Schedule) -> Vec<Schedule> {
    let fields = |schedule: &Schedule| {
        let &Schedule { threads, resident, stages, splits, least_shared_bytes, tokens, segment_tiles, team, .. } =
            schedule;
        let blocks = schedule.blocks_of_all_parts();
        [threads, resident, stages, splits, least_shared_bytes, blocks, tokens, segment_tiles, team]
    };
    schedules.sort_by_key(|schedule| {
        fields(schedule).into_iter().zip(fields(default)).filter(|(value, default)| value != default).count()
    });
    schedules
}
