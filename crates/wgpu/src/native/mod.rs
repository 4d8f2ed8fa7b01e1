//! Asks Vulkan, Metal and DirectX 12 for what wgpu does not tell.

#[cfg(windows)]
mod dx12;
#[cfg(target_os = "macos")]
mod metal;
#[cfg(any(windows, target_os = "linux"))]
mod vulkan;

use crate::adapter::Adapter;
use lowbeam_plan::available_memory;
use wgpu::{Backend, Features};

/// How much memory this process may use on a GPU, at one moment.
#[derive(Clone, Copy, Debug)]
pub enum Budget {
    /// It may have `bytes` in all, and by the driver's count has `used_bytes` of those.
    Granted { bytes: usize, used_bytes: usize },
    /// It may take so much more.
    Free { bytes: usize },
}

/// Returns `None` if the GPU's size is unknown.
pub fn memory_budget(adapter: &Adapter) -> Option<Budget> {
    let granted = match adapter.info.backend {
        _ if adapter.is_software() => None,
        #[cfg(any(windows, target_os = "linux"))]
        Backend::Vulkan => vulkan::memory_budget(adapter),
        #[cfg(target_os = "macos")]
        Backend::Metal => metal::memory_budget(adapter),
        #[cfg(windows)]
        Backend::Dx12 => dx12::memory_budget(adapter),
        _ => None,
    };
    if granted.is_none() && adapter.shares_host_memory() {
        return available_memory().map(|bytes| Budget::Free { bytes });
    }
    granted
}

/// Whether `dot4I8Packed` is one instruction. Elsewhere it becomes four integer multiplications.
pub fn has_native_dots(adapter: &Adapter) -> bool {
    match adapter.info.backend {
        // Software is there to test the kernels of real GPUs, and most of those have them.
        _ if adapter.is_software() => true,
        #[cfg(any(windows, target_os = "linux"))]
        Backend::Vulkan => vulkan::has_native_dots(adapter),
        // Like subgroups, they need DXC.
        Backend::Dx12 => adapter.raw.features().contains(Features::SUBGROUP),
        _ => false,
    }
}
