//! What DirectX 12 tells of a GPU, through DXGI.

use super::Budget;
use crate::adapter::Adapter;
use windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;

/// The local segments are a discrete GPU's own memory, and all that an integrated one may use of the host's.
pub fn memory_budget(adapter: &Adapter) -> Option<Budget> {
    // SAFETY: the handle is only asked for its properties, while `adapter` keeps it alive.
    let dx12 = unsafe { adapter.raw.as_hal::<wgpu::hal::api::Dx12>() }?;
    let info = dx12.raw_adapter().query_video_memory_info(DXGI_MEMORY_SEGMENT_GROUP_LOCAL).ok()?;
    Some(Budget::Granted { bytes: info.Budget as usize, used_bytes: info.CurrentUsage as usize })
}
