//! Decides which of an adapter's features and limits the kernels use.

use crate::adapter::Adapter;
use crate::native::has_native_dots;
use crate::options::Options;
use crate::profile::{Offer, Profile};
use lowbeam_gpu::kernel::{CooperativeMatrices, Target, WgslFeatures};
use lowbeam_gpu::lacks_tensor_cores;
use lowbeam_plan::{Remedy, Result, ensure};
use wgpu::{Backend, CooperativeScalarType, DeviceType, Features};

/// The kernels address a buffer with 32 bits.
const MAX_BINDING_BYTES: u64 = (1 << 31) - 256;
/// The attention kernel needs workgroups of this size.
const MIN_WORKGROUP_THREADS: usize = 256;
/// The GEMMs on cooperative matrices need so much shared memory.
const MIN_MATRIX_SHARED_BYTES: usize = 32 << 10;

const MATRIX_FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16);

const GFLOP: u64 = 1_000_000_000;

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
    /// The work of one submission, which the slowest GPU of this kind should finish within a second.
    pub max_submission_flops: u64,
    /// The default prefill batch size.
    pub preferred_rows: usize,
    pub profile: Option<Profile>,
}

impl Capabilities {
    pub fn of(adapter: &Adapter, options: Options) -> Result<Self> {
        let without = options.without;
        let offered = adapter.raw.features();
        let mut offer = offer_of(adapter);
        if let Some(profile) = options.profile {
            offer = profile.restrict(offer);
        }
        let max_threads = offer.max_threads;
        ensure!(
            max_threads >= MIN_WORKGROUP_THREADS,
            [Remedy::UseCpu],
            "{adapter} runs {max_threads} threads a workgroup, but {MIN_WORKGROUP_THREADS} are needed"
        );

        // The GEMV shuffles among four neighbouring threads.
        let (min_subgroup_size, max_subgroup_size) = offer.subgroup_sizes.into_inner();
        let subgroups = offered.contains(Features::SUBGROUP) && min_subgroup_size >= 4 && !without.subgroups;
        let can_use_matrices = subgroups && offer.shared_bytes >= MIN_MATRIX_SHARED_BYTES && !without.matrices;
        let matrix_side = offer.matrix_sides.first().filter(|_| can_use_matrices);
        let matrices = matrix_side.map(|&side| CooperativeMatrices { side, min_subgroup_size, max_subgroup_size });
        let kernel_features = WgslFeatures {
            max_threads,
            subgroups,
            cooperative_matrices: matrices,
            integer_dots: offer.has_native_dots && !without.integer_dots,
            emulated: adapter.is_software() && !options.like_hardware,
        };
        let maps_weights =
            adapter.shares_host_memory() && offered.contains(Features::MAPPABLE_PRIMARY_BUFFERS) && !without.mapping;

        let mut features = offered & (Features::TIMESTAMP_QUERY | Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        features.set(Features::SUBGROUP, subgroups);
        features.set(MATRIX_FEATURES, matrices.is_some());
        features.set(Features::MAPPABLE_PRIMARY_BUFFERS, maps_weights);

        let is_discrete = adapter.info.device_type == DeviceType::DiscreteGpu;
        // wgpu does not tell, so this is a guess by the kind of device. Tuning corrects what follows from it.
        let multiprocessors = if is_discrete { 128 } else { 16 };
        let target = Target::wgsl(kernel_features, multiprocessors, offer.shared_bytes);

        let limits = adapter.raw.limits();
        let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let binding_bytes = binding_bytes.min(MAX_BINDING_BYTES) as usize;
        let bank_bytes = options.bank_bytes.unwrap_or(usize::MAX).min(binding_bytes);

        let (max_submission_flops, rows) = match (is_discrete, matrices.is_some()) {
            (true, true) => (1000 * GFLOP, 512),
            (true, false) | (false, true) => (200 * GFLOP, 512),
            // A dispatch is never cut, and with more rows one matmul alone could take seconds on such a GPU.
            (false, false) => (50 * GFLOP, 128),
        };
        // A step's activations must fit one binding.
        let preferred_rows = if binding_bytes >= 1 << 30 { rows } else { 128 };
        Ok(Self {
            features,
            target,
            binding_bytes,
            bank_bytes,
            maps_weights,
            max_submission_flops,
            preferred_rows,
            profile: options.profile,
        })
    }

    pub fn kernel_features(&self) -> WgslFeatures {
        self.target.wgsl_features().expect("the target was made for WGSL")
    }
}

fn offer_of(adapter: &Adapter) -> Offer {
    let limits = adapter.raw.limits();
    Offer {
        max_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) as usize,
        shared_bytes: limits.max_compute_workgroup_storage_size as usize,
        subgroup_sizes: adapter.info.subgroup_min_size as usize..=adapter.info.subgroup_max_size as usize,
        matrix_sides: matrix_sides(adapter),
        has_native_dots: has_native_dots(adapter),
    }
}

/// The sides of the cooperative matrices that the GEMM can use. They must be square, and of f16 with f32 sums.
fn matrix_sides(adapter: &Adapter) -> Vec<usize> {
    // wgpu also offers them on the GPUs of Intel Macs, for which Metal has none.
    let is_intel_mac = adapter.info.backend == Backend::Metal && !adapter.info.name.starts_with("Apple");
    let is_emulated = lacks_tensor_cores(&adapter.info.name);
    // lavapipe offers matrices of 8 × 8 with any size of subgroup, but its compiler crashes on them unless that is 8.
    let would_crash = adapter.is_software() && adapter.info.subgroup_max_size != 8;
    if is_intel_mac || is_emulated || would_crash || !adapter.raw.features().contains(MATRIX_FEATURES) {
        return Vec::new();
    }
    let shapes = adapter.raw.cooperative_matrix_properties();
    let is_offered = |side: &usize| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [*side as u32; 3]
                && shape.ab_type == CooperativeScalarType::F16
                && shape.cr_type == CooperativeScalarType::F32
        })
    };
    [16, 8].into_iter().filter(is_offered).collect()
}
