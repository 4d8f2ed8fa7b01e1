//! Finds the adapters of this machine. An adapter is one GPU as Vulkan, Metal or DirectX 12 sees it.

use pollster::block_on;
use std::fmt;
use std::sync::OnceLock;
use wgpu::{Backend, Backends, DeviceType};

#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) raw: wgpu::Adapter,
    pub(crate) info: wgpu::AdapterInfo,
}

impl Adapter {
    /// Whether it is an emulation on the CPU, such as lavapipe.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Whether its buffers take the host's memory.
    pub(crate) fn shares_host_memory(&self) -> bool {
        matches!(self.info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu)
    }

    /// Names the GPU and its driver. Tuning results are stored under this, so a change of its form would lose them.
    pub(crate) fn identity(&self) -> String {
        let wgpu::AdapterInfo { name, backend, driver, driver_info, .. } = &self.info;
        format!("{name}, {backend}{}, {driver} {driver_info}", self.software_note())
    }

    fn software_note(&self) -> &'static str {
        if self.is_software() { ", in software" } else { "" }
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let api = match self.info.backend {
            Backend::Vulkan => "Vulkan",
            Backend::Metal => "Metal",
            Backend::Dx12 => "DirectX 12",
            other => other.to_str(),
        };
        write!(f, "{}, {api}{}", self.info.name, self.software_note())
    }
}

/// All adapters, with discrete GPUs first and software last. They are looked for once, at the first call.
pub fn adapters() -> &'static [Adapter] {
    static ADAPTERS: OnceLock<Vec<Adapter>> = OnceLock::new();
    ADAPTERS.get_or_init(find_adapters)
}

fn find_adapters() -> Vec<Adapter> {
    let backends = Backends::VULKAN | Backends::METAL | Backends::DX12;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let found = block_on(instance.enumerate_adapters(backends));
    let mut adapters: Vec<Adapter> = found.into_iter().map(|raw| Adapter { info: raw.get_info(), raw }).collect();
    adapters.sort_by_key(|adapter| match adapter.info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    });
    adapters
}

/// This is false only where there is surely no GPU. Linux drivers reach one through a node in `/dev`, and looking there
/// is far cheaper than [`adapters`], which loads every installed driver, even the software ones with their compilers.
pub fn may_have_gpu() -> bool {
    if !cfg!(target_os = "linux") {
        return true;
    }
    match std::fs::read_dir("/dev") {
        Ok(nodes) => nodes.flatten().any(|node| is_gpu_node(&node.file_name().to_string_lossy())),
        Err(_) => true,
    }
}

fn is_gpu_node(name: &str) -> bool {
    const GPU_PREFIXES: [&str; 7] = ["dri", "nv", "dxg", "mali", "kgsl", "galcore", "pvr"];
    let is_storage = name.starts_with("nvme") || name == "nvram";
    !is_storage && GPU_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::is_gpu_node;

    #[test]
    fn disks_are_not_taken_for_nvidia_gpus() {
        assert!(["dri", "nvidia0", "nvhost-gpu", "dxg"].into_iter().all(is_gpu_node));
        assert!(!["nvme0n1", "nvram", "null"].into_iter().any(is_gpu_node));
    }
}
