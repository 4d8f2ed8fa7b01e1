//! Finds the adapters of this machine. An adapter is one GPU as one driver of Vulkan, Metal or DirectX 12 sees it.

use pollster::block_on;
use std::fmt;
use std::sync::OnceLock;
use wgpu::{AdapterInfo, Backend, Backends, DeviceType};

#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) raw: wgpu::Adapter,
    pub(crate) info: AdapterInfo,
}

impl Adapter {
    /// Whether it is an emulation on the CPU, such as lavapipe.
    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Whether it is a real GPU that shares the host's memory. Apple's are.
    pub fn is_integrated(&self) -> bool {
        self.info.device_type == DeviceType::IntegratedGpu
    }

    /// Whether its buffers take the host's memory.
    pub(crate) fn shares_host_memory(&self) -> bool {
        self.is_integrated() || self.is_software()
    }

    /// Names the GPU and its driver. Tuning results are stored under this, so a change of its form would lose them.
    pub(crate) fn identity(&self) -> String {
        let AdapterInfo { name, backend, driver, driver_info, .. } = &self.info;
        format!("{name}, {backend}{}, {driver} {driver_info}", self.software_note())
    }

    pub(crate) fn api(&self) -> &'static str {
        match self.info.backend {
            Backend::Vulkan => "Vulkan",
            Backend::Metal => "Metal",
            Backend::Dx12 => "DirectX 12",
            other => other.to_str(),
        }
    }

    fn software_note(&self) -> &'static str {
        if self.is_software() { ", in software" } else { "" }
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {}{}", self.info.name, self.api(), self.software_note())
    }
}

/// One adapter for each card, with discrete GPUs first and software last. They are looked for once, at the first call.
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
    let infos: Vec<AdapterInfo> = found.iter().map(wgpu::Adapter::get_info).collect();
    let adapter_at = |index: usize| Adapter { raw: found[index].clone(), info: infos[index].clone() };
    let mut adapters: Vec<Adapter> = one_for_each_card(&infos).into_iter().map(adapter_at).collect();
    adapters.sort_by_key(|adapter| match adapter.info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    });
    adapters
}

/// Returns the indices of the adapters to keep. Windows lists a card under both Vulkan and DirectX 12, and Linux lists
/// it once for each driver. Their PCI addresses may be missing, and DirectX gives two cards of one model the same. So
/// each model is left to its best driver, and only that driver's addresses are compared.
fn one_for_each_card(infos: &[AdapterInfo]) -> Vec<usize> {
    let mut by_preference: Vec<usize> = (0..infos.len()).collect();
    by_preference.sort_by_key(|&index| driver_rank(&infos[index]));
    let mut kept: Vec<usize> = Vec::new();
    for index in by_preference {
        if !kept.iter().any(|&earlier| may_be_one_card(&infos[earlier], &infos[index])) {
            kept.push(index);
        }
    }
    kept.sort_unstable();
    kept
}

fn may_be_one_card(first: &AdapterInfo, second: &AdapterInfo) -> bool {
    // Metal gives no ids, and Qualcomm's differ between the APIs.
    let has_same_ids = first.device != 0 && first.device == second.device && first.vendor == second.vendor;
    let is_same_model = has_same_ids || first.name == second.name;
    let is_same_driver = first.backend == second.backend && first.driver == second.driver;
    let has_same_address = !first.device_pci_bus_id.is_empty() && first.device_pci_bus_id == second.device_pci_bus_id;
    is_same_model && (has_same_address || !is_same_driver)
}

/// The lowest is the best. Vulkan comes before DirectX 12, which has no cooperative matrices, and without DXC no
/// subgroups either.
fn driver_rank(info: &AdapterInfo) -> u8 {
    match (info.backend, info.driver.as_str()) {
        // This is Vulkan on top of DirectX 12.
        (_, "Dozen") => 3,
        (Backend::Dx12, _) => 2,
        // NVIDIA's own driver and RADV are the usual ones for these cards.
        (_, "NVK" | "AMD open-source driver") => 1,
        _ => 0,
    }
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
    use super::*;

    fn listed(backend: Backend, driver: &str, name: &str, device: u32, address: &str) -> AdapterInfo {
        AdapterInfo {
            name: name.into(),
            device,
            driver: driver.into(),
            device_pci_bus_id: address.into(),
            ..AdapterInfo::new(DeviceType::DiscreteGpu, backend)
        }
    }

    #[test]
    fn each_card_is_listed_once() {
        let windows_laptop = [
            listed(Backend::Dx12, "32.0", "RTX 4060", 1, "01:00"),
            listed(Backend::Dx12, "31.0", "Iris Xe", 2, "00:02"),
            listed(Backend::Vulkan, "Dozen", "Direct3D12 (Iris Xe)", 2, ""),
            listed(Backend::Vulkan, "NVIDIA", "RTX 4060", 1, ""),
        ];
        assert_eq!(one_for_each_card(&windows_laptop), [1, 3]);

        let twins_on_windows = [
            listed(Backend::Vulkan, "NVIDIA", "RTX 3090", 1, "01:00"),
            listed(Backend::Vulkan, "NVIDIA", "RTX 3090", 1, "02:00"),
            listed(Backend::Dx12, "32.0", "RTX 3090", 1, "01:00"),
            listed(Backend::Dx12, "32.0", "RTX 3090", 1, "01:00"),
        ];
        assert_eq!(one_for_each_card(&twins_on_windows), [0, 1]);

        let three_drivers_on_linux = [
            listed(Backend::Vulkan, "AMD open-source driver", "RX 7600", 1, "03:00"),
            listed(Backend::Vulkan, "radv", "RX 7600 (RADV)", 1, "03:00"),
            listed(Backend::Vulkan, "radv", "RX 7600 (RADV)", 1, "03:00"),
        ];
        assert_eq!(one_for_each_card(&three_drivers_on_linux), [1]);

        let mac_pro =
            [listed(Backend::Metal, "", "Radeon Pro", 0, ""), listed(Backend::Metal, "", "Radeon Pro", 0, "")];
        assert_eq!(one_for_each_card(&mac_pro), [0, 1]);
    }

    #[test]
    fn disks_are_not_taken_for_nvidia_gpus() {
        assert!(["dri", "nvidia0", "nvhost-gpu", "dxg"].into_iter().all(is_gpu_node));
        assert!(!["nvme0n1", "nvram", "null"].into_iter().any(is_gpu_node));
    }
}
