//! The schedules of WGSL's GEMM, which runs on cooperative matrices. Only its threads can vary.

use super::common::{blocks_of_part, with_threads};
use crate::kernel::layout::TILE_ROWS;
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::MatmulSpec;
use crate::kernel::target::{CooperativeMatrices, Target, WgslFeatures};
use lowbeam_plan::{Error, Result, ensure};

impl Schedule {
    /// The cooperative matrices that one subgroup of WGSL's GEMM sums: `[down the weights' rows, across the tokens]`.
    ///
    /// Inputs cost more to load than weights, so subgroups share none, unless each must keep to one matrix of a pair.
    pub(crate) fn subgroup_matrices(&self, matmul: &MatmulSpec, features: WgslFeatures) -> [usize; 2] {
        let CooperativeMatrices { side, max_subgroup_size: subgroup_size, .. } = features.matrix_shape();
        let inputs = if matmul.two_inputs { 2 } else { 1 };
        let subgroups = self.threads / subgroup_size;
        let subgroups_across = (subgroups / inputs).clamp(1, self.tokens.div_ceil(side));
        // The block has a tile for each warp, and each set of subgroups across the tokens takes its threads' share.
        let rows = subgroups_across * subgroup_size * TILE_ROWS / WARP_THREADS;
        [rows / side, self.tokens / subgroups_across / side]
    }
}

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    matmul.parts.iter().map(|part| blocks_of_part(part, schedule.warps())).collect()
}

pub fn shared_bytes(schedule: &Schedule) -> usize {
    // A thread dequantises 64 weights to f16, which are padded by four.
    schedule.threads * 2 * (64 + 4)
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Result<()> {
    let &Schedule { threads, tokens, splits, warp_tiles, .. } = schedule;
    let Some(CooperativeMatrices { max_subgroup_size: subgroup_size, .. }) = features.cooperative_matrices else {
        return Err(Error::new("this gemm needs cooperative matrices, which the target lacks"));
    };
    let slots = matmul.slots_per_block(target);
    ensure!(tokens == slots, "the tokens of a block must be the slots' {slots}");
    let fills_subgroups = threads.is_power_of_two()
        && threads >= 2 * subgroup_size.max(WARP_THREADS)
        && !schedule.subgroup_matrices(matmul, features).contains(&0);
    ensure!(fills_subgroups, "{threads} threads are not a power of two of at least two subgroups");
    ensure!(splits == 1 && warp_tiles == 1, "this gemm has a limit of one split and one tile a warp");
    Ok(())
}

pub fn proposals(matmul: &MatmulSpec, target: &Target) -> Vec<Schedule> {
    let tokens = matmul.slots_per_block(target);
    [128, 256, 64].map(|threads| Schedule { tokens, ..with_threads(threads) }).into()
}
