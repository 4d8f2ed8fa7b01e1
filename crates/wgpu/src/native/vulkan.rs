//! What Vulkan tells of a GPU.

use super::Budget;
use crate::adapter::Adapter;
use ash::{ext, khr, vk};
use std::ops::Deref;

/// What the desktop and other programs are taken to use of a GPU whose driver gives only its size.
const OTHERS_BYTES: usize = 768 << 20;

/// The budget of the largest heap of local memory. Without `VK_EXT_memory_budget`, a discrete GPU's is estimated from
/// the size of that heap.
pub fn memory_budget(adapter: &Adapter) -> Option<Budget> {
    let vulkan = hal_adapter(adapter)?;
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: the physical device is one of this instance's.
    let memory = unsafe { instance.get_physical_device_memory_properties(vulkan.raw_physical_device()) };
    let heaps = memory.memory_heaps_as_slice().iter().enumerate();
    let local_heaps = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local_heaps.max_by_key(|(_, heap)| heap.size)?;

    if !has_budget_extension(&vulkan) {
        let bytes = (heap.size as usize).saturating_sub(OTHERS_BYTES);
        return (!adapter.shares_host_memory()).then_some(Budget::Granted { bytes, used_bytes: 0 });
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    // SAFETY: the instance has this call, and the device has the extension whose structure is in the chain.
    unsafe { instance.get_physical_device_memory_properties2(vulkan.raw_physical_device(), &mut properties) };
    Some(Budget::Granted { bytes: budget.heap_budget[index] as usize, used_bytes: budget.heap_usage[index] as usize })
}

pub fn has_native_dots(adapter: &Adapter) -> bool {
    let Some(vulkan) = hal_adapter(adapter) else { return false };
    let capabilities = vulkan.physical_device_capabilities();
    let has_dots = capabilities.properties().api_version >= vk::API_VERSION_1_3
        || capabilities.supports_extension(khr::shader_integer_dot_product::NAME);
    if !has_extended_queries(&vulkan) || !has_dots {
        return false;
    }
    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dots);
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: the instance has this call, and the device knows the structure that is in the chain.
    unsafe { instance.get_physical_device_properties2(vulkan.raw_physical_device(), &mut properties) };
    dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE
}

fn hal_adapter(adapter: &Adapter) -> Option<impl Deref<Target = wgpu::hal::vulkan::Adapter>> {
    // SAFETY: this file only asks the handle for its properties, and never destroys it.
    unsafe { adapter.raw.as_hal::<wgpu::hal::api::Vulkan>() }
}

fn has_budget_extension(vulkan: &wgpu::hal::vulkan::Adapter) -> bool {
    has_extended_queries(vulkan) && vulkan.physical_device_capabilities().supports_extension(ext::memory_budget::NAME)
}

/// Whether the queries that take a chain of structures are there, which came with Vulkan 1.1.
fn has_extended_queries(vulkan: &wgpu::hal::vulkan::Adapter) -> bool {
    let device_version = vulkan.physical_device_capabilities().properties().api_version;
    vulkan.shared_instance().instance_api_version().min(device_version) >= vk::API_VERSION_1_1
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{adapters, skip};

    /// The back end does not ask a software adapter, but lavapipe answers as a GPU would.
    #[test]
    fn the_driver_grants_a_budget() {
        let has_budget = |adapter: &&Adapter| hal_adapter(adapter).is_some_and(|vulkan| has_budget_extension(&vulkan));
        let Some(adapter) = adapters().iter().find(has_budget) else {
            return skip::for_tool("no adapter has VK_EXT_memory_budget, as lavapipe 26 does");
        };
        let budget = memory_budget(adapter);
        assert!(matches!(budget, Some(Budget::Granted { bytes, used_bytes }) if bytes > used_bytes), "{budget:?}");
    }
}
