//! A prefill device made of a unit that only multiplies matrices in f16, such as Apple's Neural Engine.
//!
//! f16 has a narrow range. So each row of weights is staged with a scale that takes it within ±1, and each row of
//! activations is scaled so that no dot product can pass 2¹⁵. The host undoes both scales, and does all else in f32.

mod executor;
mod staging;
mod unit;

pub use unit::{MatmulShape, MatmulUnit, WeightFormat};

use crate::memory::weights_of;
use crate::prefill::MAX_CHUNK_ROWS;
use executor::F16Executor;
use lowbeam_codec::Codec;
use lowbeam_plan::stage::{FusedProjections, Stage};
use lowbeam_plan::{
    Assistant, Backend, Capacity, Error, Executor, MatmulPrecision, Plan, Remedy, Result, WeightId, fuse,
};
use staging::{DoubleBuffer, SourceMatrix};
use std::ops::Range;
use std::sync::Arc;

/// A back end that can only be the prefill device. Its unit does the matmuls, and the host all else.
pub struct F16Backend {
    unit: Arc<dyn MatmulUnit>,
}

impl F16Backend {
    pub fn new(unit: Arc<dyn MatmulUnit>) -> Self {
        Self { unit }
    }

    /// Only a matrix that is quantised already is rounded to int8, and only if nothing magnifies its errors.
    fn format_of(&self, plan: &Plan, id: WeightId) -> WeightFormat {
        let needs_f16 = plan.role(id).needs_precise_matmul() || plan.weights()[id.0].codec().is_float();
        if needs_f16 { WeightFormat::F16 } else { self.unit.narrowest_format() }
    }

    fn open_matrices(&self, plan: &Plan, block: &[Stage]) -> Result<Vec<SourceMatrix>> {
        let mut matrices = Vec::new();
        for id in block.iter().flat_map(weights_of) {
            matrices.push(SourceMatrix { id, format: self.format_of(plan, id), matrix: plan.weights()[id.0].open()? });
        }
        Ok(matrices)
    }
}

impl Backend for F16Backend {
    fn describe(&self) -> String {
        self.unit.describe()
    }

    fn preferred_rows(&self) -> usize {
        MAX_CHUNK_ROWS
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        match self.unit.narrowest_format() {
            WeightFormat::Int8 => MatmulPrecision::Int8,
            WeightFormat::F16 => MatmulPrecision::F16WithResult,
        }
    }

    fn compile(&self, _: &Plan, _: Capacity) -> Result<Box<dyn Executor>> {
        let cause = format!("{} cannot run a whole model", self.describe());
        Err(Error::new(cause).with_remedies(&[Remedy::UseAsPrefillDevice]))
    }

    /// It takes no experts, which get too few rows each for a bucket. Nor does it take `blr` matrices, whose factors
    /// would have to be multiplied out.
    fn takes(&self, plan: &Plan, stage: &Stage) -> bool {
        let has_blr = weights_of(stage).iter().any(|id| plan.weights()[id.0].codec() == Codec::Blr);
        !has_blr && matches!(stage, Stage::Projections(FusedProjections { route: None, .. }) | Stage::Elementwise(_))
    }

    fn assist(&self, plan: &Plan, _: Capacity, blocks: &[Range<usize>]) -> Result<Assistant> {
        let stages = fuse(plan);
        let mut matrices_by_block = Vec::new();
        let mut largest_block_bytes = 0;
        for block in blocks {
            let matrices = self.open_matrices(plan, &stages[block.clone()])?;
            largest_block_bytes = largest_block_bytes.max(matrices.iter().map(SourceMatrix::staged_bytes).sum());
            matrices_by_block.push(matrices);
        }
        // This refuses a memory cap that has no room for both buffers.
        plan.memory_left_after(2 * largest_block_bytes)?;

        let buffers = Arc::new(DoubleBuffer::default());
        let executor = F16Executor::new(self.unit.clone(), plan.clone(), stages, blocks.into(), buffers.clone());
        let longest_side = self.unit.longest_side();
        let stage = move |block: usize| {
            buffers.lock(block).stage(&matrices_by_block[block], longest_side);
            Ok(())
        };
        Ok(Assistant { executor: Box::new(executor), stage: Box::new(stage) })
    }
}
