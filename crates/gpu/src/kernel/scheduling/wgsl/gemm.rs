//! Which of WGSL's four GEMM templates a matmul takes. Each has a file of its own for its schedules.

use super::{gemm_matrices, gemm_narrow, gemm_narrow_matrices, gemm_tiled};
use crate::kernel::layout::Layout;
use crate::kernel::schedule::Schedule;
use crate::kernel::spec::{MatmulSpec, OperandFormat};
use crate::kernel::target::{Target, WgslFeatures};
use lowbeam_plan::{Result, ensure};

/// The slots in a block of the narrow GEMMs.
pub const NARROW_SLOTS: usize = 8;
/// The least and the most slots in a block of the tiled GEMM.
const MIN_TILED_SLOTS: usize = 32;
const MAX_TILED_SLOTS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WgslGemm {
    /// Cooperative matrices, on f16.
    Matrices,
    /// Cooperative matrices for a few rows, with split-K among all of a block's warps.
    NarrowMatrices,
    /// Tiles in shared memory and in registers, for a device without cooperative matrices.
    Tiled,
    /// Weights straight from memory, for a few rows. Every step of a deterministic matmul takes it.
    Narrow,
}

impl WgslGemm {
    pub fn operand_format(self) -> OperandFormat {
        match self {
            Self::Matrices => OperandFormat::Halves,
            Self::NarrowMatrices => OperandFormat::NarrowHalves,
            Self::Tiled | Self::Narrow => OperandFormat::Plain,
        }
    }

    pub fn uses_matrices(self) -> bool {
        self.operand_format() != OperandFormat::Plain
    }
}

impl WgslFeatures {
    /// Whether the GEMMs without cooperative matrices multiply a layout in packed integers, and not in floats.
    pub(crate) fn multiplies_integers(&self, layout: Layout) -> bool {
        self.integer_dots && layout.has_integer_codes() && !layout.column_factors
    }
}

impl MatmulSpec {
    /// The template of its GEMM. It is the same for all matmuls of one prepared input.
    pub fn wgsl_gemm(&self, features: WgslFeatures) -> WgslGemm {
        let has_matrices = features.cooperative_matrices.is_some();
        let has_few_rows = match self.routing {
            _ if features.emulated => false,
            Some(_) => !has_matrices && self.mean_rows() < MIN_TILED_SLOTS,
            None if has_matrices => self.tokens <= NARROW_SLOTS,
            // The tiled GEMM has no split-K, so one block of slots would not fill the device.
            None => self.tokens <= MIN_TILED_SLOTS,
        };
        match (has_matrices, has_few_rows) {
            _ if self.deterministic => WgslGemm::Narrow,
            (true, true) => WgslGemm::NarrowMatrices,
            (true, false) => WgslGemm::Matrices,
            (false, true) => WgslGemm::Narrow,
            (false, false) => WgslGemm::Tiled,
        }
    }

    /// The slots in a block of its GEMM, where WGSL does not follow the rule for tensor cores. An emulated device gets
    /// few, and the same for every step, so that its kernels are short and few.
    pub(crate) fn wgsl_block_slots(&self, target: &Target) -> Option<usize> {
        let features = target.wgsl_features()?;
        // In less than 32 KiB, the two inputs of a pair would not fit. Integers need many registers beside their sums.
        let has_room = target.shared_bytes >= 32 << 10 && !features.integer_dots;
        let max_slots = if has_room { MAX_TILED_SLOTS } else { MAX_TILED_SLOTS / 2 };
        // Empty slots cost as much as full ones, so a dense step is cut into several blocks.
        let wanted_rows = if self.routing.is_some() { self.mean_rows() } else { self.tokens / 4 };
        match self.wgsl_gemm(features) {
            WgslGemm::Matrices | WgslGemm::Tiled if features.emulated => Some(16),
            WgslGemm::Matrices => None,
            WgslGemm::Tiled => Some(wanted_rows.next_power_of_two().clamp(MIN_TILED_SLOTS, max_slots)),
            WgslGemm::Narrow if features.emulated => Some(2),
            WgslGemm::Narrow | WgslGemm::NarrowMatrices => Some(NARROW_SLOTS),
        }
    }

    /// The same as [`WgslFeatures::multiplies_integers`], for its one layout.
    pub(crate) fn multiplies_integers(&self, features: WgslFeatures) -> bool {
        features.multiplies_integers(self.layouts[0])
    }

    /// The inputs that a part reads.
    pub(crate) fn inputs(&self) -> usize {
        if self.two_inputs { 2 } else { 1 }
    }
}

pub fn part_blocks(schedule: &Schedule, matmul: &MatmulSpec, features: WgslFeatures) -> Vec<usize> {
    match matmul.wgsl_gemm(features) {
        WgslGemm::Matrices => gemm_matrices::part_blocks(schedule, matmul),
        WgslGemm::NarrowMatrices => gemm_narrow_matrices::part_blocks(schedule, matmul),
        WgslGemm::Tiled => gemm_tiled::part_blocks(schedule, matmul),
        WgslGemm::Narrow => gemm_narrow::part_blocks(schedule, matmul),
    }
}

pub fn shared_bytes(schedule: &Schedule, matmul: &MatmulSpec, features: WgslFeatures) -> usize {
    match matmul.wgsl_gemm(features) {
        WgslGemm::Matrices => gemm_matrices::shared_bytes(schedule),
        WgslGemm::NarrowMatrices => gemm_narrow_matrices::shared_bytes(schedule, features),
        WgslGemm::Tiled => gemm_tiled::shared_bytes(schedule, matmul, features),
        WgslGemm::Narrow => gemm_narrow::shared_bytes(schedule, features),
    }
}

pub fn check(schedule: &Schedule, matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Result<()> {
    let slots = matmul.slots_per_block(target);
    ensure!(schedule.tokens == slots, "the tokens of a block must be the slots' {slots}");
    match matmul.wgsl_gemm(features) {
        WgslGemm::Matrices => gemm_matrices::check(schedule, matmul, features),
        WgslGemm::NarrowMatrices => gemm_narrow_matrices::check(schedule, matmul, features),
        WgslGemm::Tiled => gemm_tiled::check(schedule),
        WgslGemm::Narrow => gemm_narrow::check(schedule, matmul),
    }
}

pub fn proposals(matmul: &MatmulSpec, target: &Target, features: WgslFeatures) -> Vec<Schedule> {
    match matmul.wgsl_gemm(features) {
        WgslGemm::Matrices => gemm_matrices::proposals(matmul, target, features),
        WgslGemm::NarrowMatrices => gemm_narrow_matrices::proposals(matmul, target),
        WgslGemm::Tiled => gemm_tiled::proposals(matmul, target, features),
        WgslGemm::Narrow => gemm_narrow::proposals(matmul, target, features),
    }
}
