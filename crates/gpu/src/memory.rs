//! What a model asks of a device's memory while it loads.

use lowbeam_codec::{Codec, Matrix};
use lowbeam_plan::Result;

pub const SMALLER_MODEL: &[lowbeam_plan::Remedy] = &[lowbeam_plan::Remedy::SmallerModel, lowbeam_plan::Remedy::AddCpu];

/// About what a matrix takes once it is packed: floats are f16, and `vbit` may have 8 bits in every row.
pub fn weight_bytes(matrix: &Matrix) -> usize {
    let weights = matrix.rows() * matrix.cols();
    let bytes = if matches!(matrix.codec(), Codec::Vbit | Codec::VbitRo) {
        weights
    } else {
        matrix.stored_bytes().min(2 * weights)
    };
    bytes + bytes / 32 + 16 * matrix.rows()
}

/// Addresses are multiples of 256, and 0 is null.
pub trait DeviceMemory {
    fn zeroed(&mut self, bytes: usize) -> Result<u64>;
    fn upload(&mut self, bytes: &[u8]) -> Result<u64>;

    /// Where kernels must bind what they read, the address's high half numbers the bank that holds the matrix.
    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        self.upload(bytes)
    }

    /// Is told of each stage before its matrices come. Returns whether those before it will be gone when it runs.
    fn begins_block(&mut self, _stage: usize) -> bool {
        false
    }

    /// The most bytes in a bank, if there are banks. Larger matrices are cut by rows.
    fn bank_bytes(&self) -> Option<usize> {
        None
    }

    fn floats(&mut self, values: Option<&[f32]>) -> Result<u64> {
        values.map_or(Ok(0), |values| self.upload(bytemuck::cast_slice(values)))
    }
}

/// Keeps nothing: for lowering a plan with no device.
pub struct NullMemory;

impl DeviceMemory for NullMemory {
    fn zeroed(&mut self, _: usize) -> Result<u64> {
        Ok(256)
    }

    fn upload(&mut self, _: &[u8]) -> Result<u64> {
        Ok(256)
    }
}
