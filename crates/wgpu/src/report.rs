//! What a bug report should say of a GPU.

use crate::device::Device;
use crate::profile::Profile;

/// The adapter, its driver, and what the back end has made of them.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Report {
    pub name: String,
    /// Such as `DiscreteGpu`, `IntegratedGpu` or `Cpu`.
    pub kind: String,
    /// The PCI ids, in hexadecimal. Metal gives none.
    pub vendor_id: String,
    pub device_id: String,
    pub api: &'static str,
    pub driver: String,
    pub profile: Option<&'static str>,
    pub matmul_path: &'static str,

    /// The optional features that are in use, by wgpu's names.
    pub features: Vec<&'static str>,
    pub packed_dot_products: bool,
    /// The least and the greatest, as the adapter reports them.
    pub subgroup_sizes: [u32; 2],
    /// Every shape that the adapter offers, such as `16x16x16 F16 F32`.
    pub matrix_shapes: Vec<String>,
    /// The side of the cooperative matrices that are in use.
    pub matrix_side: Option<usize>,

    pub max_workgroup_threads: usize,
    pub shared_memory_bytes: usize,
    pub binding_bytes: usize,
    /// The memory that this process may use, and how much of that is free, if those are known.
    pub budget_bytes: Option<usize>,
    pub free_bytes: Option<usize>,
}

impl Report {
    pub(crate) fn of(device: &Device) -> Self {
        let info = &device.adapter.info;
        let capabilities = &device.capabilities;
        let kernel_features = capabilities.kernel_features();
        let (budget_bytes, free_bytes) = device.memory.total_and_free_bytes().unzip();
        let describe_shape = |shape: &wgpu::CooperativeMatrixProperties| {
            format!("{}x{}x{} {:?} {:?}", shape.m_size, shape.n_size, shape.k_size, shape.ab_type, shape.cr_type)
        };
        Self {
            name: info.name.clone(),
            kind: format!("{:?}", info.device_type),
            vendor_id: format!("{:#06x}", info.vendor),
            device_id: format!("{:#06x}", info.device),
            api: device.adapter.api(),
            driver: format!("{} {}", info.driver, info.driver_info).trim().to_owned(),
            profile: capabilities.profile.map(Profile::name),
            matmul_path: kernel_features.matmul_path(),
            features: capabilities.features.iter_names().map(|(name, _)| name).collect(),
            packed_dot_products: kernel_features.integer_dots,
            subgroup_sizes: [info.subgroup_min_size, info.subgroup_max_size],
            matrix_shapes: device.adapter.raw.cooperative_matrix_properties().iter().map(describe_shape).collect(),
            matrix_side: kernel_features.cooperative_matrices.map(|matrices| matrices.side),
            max_workgroup_threads: kernel_features.max_threads,
            shared_memory_bytes: capabilities.target.shared_bytes,
            binding_bytes: capabilities.binding_bytes,
            budget_bytes,
            free_bytes,
        }
    }
}
