//! What Metal tells of a GPU.

use super::Budget;
use crate::adapter::Adapter;
use objc2_metal::MTLDevice;

/// On unified memory this is a share of the host's, beyond which Metal pages or fails command buffers.
pub fn memory_budget(adapter: &Adapter) -> Option<Budget> {
    // SAFETY: the handle is only asked for its properties, while `adapter` keeps it alive.
    let metal = unsafe { adapter.raw.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = metal.raw_device();
    let bytes = device.recommendedMaxWorkingSetSize() as usize;
    (bytes > 0).then(|| Budget::Granted { bytes, used_bytes: device.currentAllocatedSize() })
}
