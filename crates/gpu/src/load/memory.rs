//! What a model asks of a device's memory while it loads.

use super::queue::UnpackedMatrix;
use crate::kernel::{Layout, ROW_HEADER_BYTES};
use lowbeam_codec::{Codec, Matrix};
use lowbeam_plan::{Remedy, Result};

/// The remedies for weights that do not fit.
pub const SMALLER_MODEL: &[Remedy] = &[Remedy::SmallerModel, Remedy::AddCpu];

/// A device's allocator. Its addresses are multiples of 256, and 0 is null.
///
/// A WGSL kernel can read only the buffers that are bound to it. So there the matrices lie in *banks*, which are
/// buffers that each fit a binding, and the high half of a matrix's address is the number of its bank.
pub trait DeviceMemory {
    /// Allocates so many bytes of zeros.
    fn zeroed(&mut self, bytes: usize) -> Result<u64>;

    /// Copies constants to the memory that every kernel can read.
    fn upload(&mut self, bytes: &[u8]) -> Result<u64>;

    /// Copies a packed matrix to the device, and into a bank if there are banks.
    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        self.upload(bytes)
    }

    /// Allocates room for matrices that are copied there later, in one bank if there are banks.
    fn reserve_matrix(&mut self, bytes: usize) -> Result<u64> {
        self.zeroed(bytes)
    }

    /// Gives a matrix its address, and puts it in an [`UploadQueue`](crate::UploadQueue) that is run once the model has
    /// loaded. A memory with no such queue returns `None`, and is then given the matrix packed, which is slower.
    fn queue_matrix(&mut self, _: UnpackedMatrix) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Uploads a vector if there is one, and otherwise returns null.
    fn upload_floats(&mut self, values: Option<&[f32]>) -> Result<u64> {
        match values {
            Some(values) => self.upload(bytemuck::cast_slice(values)),
            None => Ok(0),
        }
    }

    /// Is called with each stage's index before its matrices are uploaded. Returns whether the matrices of the stages
    /// before it will be gone when it runs, so that it cannot share them.
    fn begins_block(&mut self, _stage: usize) -> bool {
        false
    }

    /// The most bytes in a bank, if there are banks. Larger matrices are cut by rows.
    fn bank_bytes(&self) -> Option<usize> {
        None
    }
}

/// The number of the bank that holds the matrix at an address.
pub fn bank_of(address: u64) -> usize {
    (address >> 32) as usize
}

/// Memory that keeps nothing, for lowering a plan with no device.
pub struct NullMemory;

impl DeviceMemory for NullMemory {
    fn zeroed(&mut self, _: usize) -> Result<u64> {
        Ok(256)
    }

    fn upload(&mut self, _: &[u8]) -> Result<u64> {
        Ok(256)
    }

    fn queue_matrix(&mut self, _: UnpackedMatrix) -> Result<Option<u64>> {
        Ok(Some(256))
    }
}

/// About how many bytes a matrix takes on a device, once it is packed. It reads none of the matrix.
pub fn weight_bytes(matrix: &Matrix) -> usize {
    let codec = matrix.codec();
    let rows = matrix.rows();
    let cols = matrix.cols();
    let row_headers = ROW_HEADER_BYTES * rows;
    // Floats become f16. A 32nd more allows for what the layout alone does not show: alignment, outliers, blr's
    // padding.
    let file_bytes = matrix.stored_bytes().min(2 * rows * cols);
    let layout = codec.scheme().filter(|_| codec != Codec::Blr).map(|scheme| Layout::of(codec, scheme, false, true));
    let layout_bytes = layout.and_then(Result::ok).map_or(0, |layout| layout.matrix_bytes(rows, cols));
    layout_bytes.max(file_bytes + file_bytes / 32 + row_headers)
}
