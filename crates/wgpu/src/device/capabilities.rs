//! Decides which of an adapter's features and limits the kernels use.

use crate::adapter::Adapter;
use crate::options::Options;
use lowbeam_gpu::kernel::{CooperativeMatrices, Target, WgslFeatures};
use lowbeam_plan::{Remedy, Result, ensure};
use wgpu::{CooperativeScalarType, DeviceType, Features};

/// The kernels address a buffer with 32 bits.
const MAX_BINDING_BYTES: u64 = (1 << 31) - 256;
/// The attention kernel needs workgroups of this size.
const MIN_WORKGROUP_THREADS: usize = 256;

#[derive(Clone, Copy)]
pub struct Capabilities {
    /// What to ask of wgpu when the device opens.
    pub features: Features,
    /// What the kernels are generated for.
    pub target: Target,
    /// The most bytes in a buffer that a kernel can bind.
    pub binding_bytes: usize,
    /// The most bytes in a bank of weights.
    pub bank_bytes: usize,
    /// Whether the host can write weights straight to where the kernels read them.
    pub maps_weights: bool,
}

impl Capabilities {
    pub fn of(adapter: &Adapter, options: Options) -> Result<Self> {
        let without = options.without;
        let offered = adapter.raw.features();
        let limits = adapter.raw.limits();
        let max_threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize;
        ensure!(
            max_threads >= MIN_WORKGROUP_THREADS,
            [Remedy::UseCpu],
            "{adapter} runs {max_threads} threads a workgroup, but {MIN_WORKGROUP_THREADS} are needed"
        );

        // The GEMV shuffles among four neighbouring threads.
        let has_subgroups = offered.contains(Features::SUBGROUP) && adapter.info.subgroup_min_size >= 4;
        let kernel_features = WgslFeatures {
            max_threads,
            subgroups: has_subgroups && !without.subgroups,
            cooperative_matrices: cooperative_matrices(adapter).filter(|_| !without.matrices && !without.subgroups),
            integer_dots: !without.integer_dots,
            emulated: adapter.is_software() && !options.like_hardware,
        };
        let maps_weights =
            adapter.shares_host_memory() && offered.contains(Features::MAPPABLE_PRIMARY_BUFFERS) && !without.mapping;

        let mut features = offered & (Features::TIMESTAMP_QUERY | Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        let matrix_features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16;
        features.set(Features::SUBGROUP, kernel_features.subgroups);
        features.set(matrix_features, kernel_features.cooperative_matrices.is_some());
        features.set(Features::MAPPABLE_PRIMARY_BUFFERS, maps_weights);

        // wgpu does not tell, so this is a guess by the kind of device. Tuning corrects what follows from it.
        let multiprocessors = if adapter.info.device_type == DeviceType::DiscreteGpu { 128 } else { 16 };
        let shared_bytes = limits.max_compute_workgroup_storage_size as usize;
        let target = Target::wgsl(kernel_features, multiprocessors, shared_bytes);

        let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let binding_bytes = binding_bytes.min(MAX_BINDING_BYTES) as usize;
        let bank_bytes = options.bank_bytes.unwrap_or(usize::MAX).min(binding_bytes);
        Ok(Self { features, target, binding_bytes, bank_bytes, maps_weights })
    }

    pub fn kernel_features(&self) -> WgslFeatures {
        self.target.wgsl_features().expect("the target was made for WGSL")
    }
}

/// The cooperative matrices that the GEMM can use. They must be square, of f16 with f32 sums, and the subgroups must
/// have one known size of at least 32.
fn cooperative_matrices(adapter: &Adapter) -> Option<CooperativeMatrices> {
    let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
    let subgroup_size = adapter.info.subgroup_max_size;
    let has_fixed_subgroups = adapter.info.subgroup_min_size == subgroup_size && subgroup_size >= 32;
    if !has_fixed_subgroups || !adapter.raw.features().contains(needed) {
        return None;
    }
    let shapes = adapter.raw.cooperative_matrix_properties();
    let is_offered = |side: &u32| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [*side; 3]
                && shape.ab_type == CooperativeScalarType::F16
                && shape.cr_type == CooperativeScalarType::F32
        })
    };
    let side = [16, 8].into_iter().find(is_offered)?;
    let subgroup_size = subgroup_size as usize;
    Some(CooperativeMatrices {
        side: side as usize,
        min_subgroup_size: subgroup_size,
        max_subgroup_size: subgroup_size,
    })
}

/// The size of the device's largest heap of local memory, which wgpu does not tell but Vulkan does.
#[cfg(any(windows, target_os = "linux"))]
pub fn local_memory_bytes(device: &wgpu::Device) -> Option<usize> {
    /// Vulkan's `VK_MEMORY_HEAP_DEVICE_LOCAL_BIT`.
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles live as long as `device`, and are only asked for their properties.
    let properties = unsafe {
        let vulkan = device.as_hal::<wgpu::hal::api::Vulkan>()?;
        vulkan.shared_instance().raw_instance().get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let local_heaps = properties.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    local_heaps.map(|heap| usize::try_from(heap.size).unwrap_or(usize::MAX)).max()
}

#[cfg(not(any(windows, target_os = "linux")))]
pub fn local_memory_bytes(_: &wgpu::Device) -> Option<usize> {
    None
}
