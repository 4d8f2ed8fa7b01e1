//! The schedules of WGSL's GEMM on cooperative matrices.
//!
//! The block's sums are dealt among *teams* of `team` threads. That is fastest if a team is a subgroup, but the driver
//! may choose any size in its range. The kernel is right with each, and tuning finds the one that the driver takes.
//!
//! The block's warps are also dealt among `splits`, which take the chunks of the same rows in turn.

use super::common::{blocks_of_part, splits_to_fill_device, with_threads};
use crate::kernel::layout::TILE_ROWS;
use crate::kernel::schedule::{Schedule, WARP_THREADS};
use crate::kernel::spec::MatmulSpec;
use crate::kernel::target::{CooperativeMatrices, Target, WgslFeatures};
use lowbeam_plan::{Result, ensure};

/// The most slots that a team takes, past which its inputs would not stay in registers.
const MAX_TEAM_SLOTS: usize = 32;

impl Schedule {
    /// The cooperative matrices that one team of WGSL's GEMM sums: `[down the weights' rows, across the tokens]`.
    ///
    /// Inputs cost more to load than weights, so teams share none, unless each must keep to one split or to one
    /// matrix of a pair.
    pub(crate) fn team_matrices(&self, matmul: &MatmulSpec, features: WgslFeatures) -> [usize; 2] {
        let side = features.matrix_shape().side;
        let teams = self.threads / self.team;
        let teams_across = (teams / self.splits / matmul.inputs()).clamp(1, self.tokens.div_ceil(side));
        // The block has a tile for each warp, and each set of teams across the tokens takes its threads' share.
        let rows = teams_across * self.team * TILE_ROWS / WARP_THREADS;
        [rows / side, self.tokens / teams_across / side]
    }

    /// The results that a thread of that GEMM finishes, or 1 if only some threads have any.
    pub(crate) fn thread_results(&self, matmul: &MatmulSpec) -> usize {
        let output_rows = split_tiles(self) * TILE_ROWS / matmul.parts[0].matrices();
        (self.tokens * output_rows).div_ceil(self.threads)
    }
}

/// The distinct tiles of a block.
fn split_tiles(schedule: &Schedule) -> usize {
    schedule.warps() / schedule.splits.max(1)
}

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec) -> Vec<usize> {
    matmul.parts.iter().map(|part| blocks_of_part(part, split_tiles(schedule))).collect()
}

pub fn shared_bytes(schedule: &Schedule) -> usize {
    // A thread dequantises 64 weights to f16, which are padded by four.
    schedule.threads * 2 * (64 + 4)
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec, features: WgslFeatures) -> Result<()> {
    let &Schedule { threads, team, splits, warp_tiles, .. } = schedule;
    ensure!(team.is_power_of_two(), "a team of {team} threads is not a power of two");
    let has_whole_tiles = splits.is_power_of_two() && split_tiles(schedule) >= matmul.parts[0].matrices();
    ensure!(has_whole_tiles, "{splits} splits are not a power of two that leaves each a tile of each matrix");
    ensure!(threads / splits >= team * matmul.inputs(), "{splits} splits leave too few threads for a team of {team}");
    let min_threads = features.matrix_shape().max_subgroup_size.max(2 * team.max(WARP_THREADS));
    let fills_subgroups =
        threads.is_power_of_two() && threads >= min_threads && !schedule.team_matrices(matmul, features).contains(&0);
    ensure!(fills_subgroups, "{threads} threads are not a power of two of at least two subgroups");
    ensure!(warp_tiles == 1, "this gemm has a limit of one tile a warp");
    Ok(())
}

pub fn proposals(matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    let CooperativeMatrices { min_subgroup_size, max_subgroup_size, .. } = features.matrix_shape();
    // Where a GPU has a choice, 32 is the usual size. Software has subgroups of 8, and small teams keep its code short.
    // Within a range it takes another size than its own, so that it runs the passes, or else the spare subgroups.
    let wanted_size = match features.emulated {
        false => 32,
        true if min_subgroup_size < 8 => 4,
        true => 16,
    };
    let likeliest = max_subgroup_size.min(wanted_size).max(min_subgroup_size);
    // A team may have to be larger than any subgroup, to have a whole matrix.
    let mut teams = vec![4, 8, 16, 32, 64, 128];
    teams.retain(|team| (min_subgroup_size..=max_subgroup_size.max(32)).contains(team));
    teams.sort_by_key(|team| team.abs_diff(likeliest));

    let tokens = matmul.slots_per_block(target);
    // Software runs the splits whatever the shape, so that they are tested and all shapes share their kernels.
    let wanted_splits = match features.emulated {
        true => 2,
        false => splits_to_fill_device(matmul, target, 1, matmul.slot_blocks(tokens)),
    };
    let mut blocks = Vec::new();
    for threads in [128, 256, 64] {
        let warps = threads / WARP_THREADS;
        let useful = |&splits: &usize| splits == 1 || splits * tokens.div_ceil(MAX_TEAM_SLOTS) <= warps;
        blocks.extend([1, 2, 4, 8].into_iter().filter(useful).map(|splits| (threads, splits)));
    }
    blocks.sort_by_key(|&(_, splits)| splits.ilog2().abs_diff(wanted_splits.ilog2()));

    let mut schedules = Vec::new();
    for team in teams {
        let of_block = |&(threads, splits)| Schedule { tokens, team, splits, ..with_threads(threads) };
        schedules.extend(blocks.iter().map(of_block));
    }
    schedules
}
