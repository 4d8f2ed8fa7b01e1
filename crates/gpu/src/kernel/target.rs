//! A GPU, as far as the kernels depend on it.

use crate::kernel::profile::DeviceProfile;

/// The GPU for which kernels are scheduled and generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub isa: Isa,
    /// The number of SMs.
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
}

/// The language of the kernels, and the instructions that they may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    Cuda {
        /// The SM architecture (compute capability) of the set of kernels: 75, 80, 90 or 100.
        sm_arch: u32,
    },
    Wgsl(WgslFeatures),
}

/// The language of the runtime's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Cuda,
    Wgsl,
}

/// What a WGSL device offers beyond the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WgslFeatures {
    /// The most threads in one block, which is at least 256.
    pub max_threads: usize,
    /// Whether it has subgroups of at least 4 consecutive threads.
    pub subgroups: bool,
    /// Whether `dot4I8Packed` is one instruction. Where wgpu would emulate it, as on Metal, the matmuls use floats.
    pub integer_dots: bool,
    pub cooperative_matrices: Option<CooperativeMatrices>,
    /// Whether it is emulated on the CPU, where compiling takes longer than running. Kernels are then few and short.
    pub emulated: bool,
}

/// A device's cooperative matrices of f16 with f32 sums, which are WGSL's way to the tensor cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CooperativeMatrices {
    /// The rows, and also the columns, of one matrix.
    pub side: usize,
    /// The least and the most threads that may hold one matrix together. The driver chooses for each kernel.
    pub min_subgroup_size: usize,
    pub max_subgroup_size: usize,
}

impl CooperativeMatrices {
    /// Those of NVIDIA's GPUs.
    pub const NVIDIA: Self = Self { side: 16, min_subgroup_size: 32, max_subgroup_size: 32 };
    /// Those of Apple's GPUs, as wgpu reports them. Their subgroups are really of 32.
    pub const APPLE: Self = Self { side: 8, min_subgroup_size: 4, max_subgroup_size: 64 };
}

impl Target {
    pub const fn cuda(sm_arch: u32, multiprocessors: usize, shared_bytes: usize) -> Self {
        Self { isa: Isa::Cuda { sm_arch }, multiprocessors, shared_bytes }
    }

    pub const fn wgsl(features: WgslFeatures, multiprocessors: usize, shared_bytes: usize) -> Self {
        Self { isa: Isa::Wgsl(features), multiprocessors, shared_bytes }
    }

    /// What this GPU's kernels can do, and the constants that choose among them.
    pub fn profile(&self) -> &'static DeviceProfile {
        match self.isa {
            Isa::Cuda { sm_arch: 100.. } => &DeviceProfile::SM100,
            Isa::Cuda { sm_arch: 90.. } => &DeviceProfile::SM90,
            Isa::Cuda { sm_arch: 80.. } => &DeviceProfile::SM80,
            Isa::Cuda { .. } => &DeviceProfile::SM75,
            Isa::Wgsl(WgslFeatures { emulated: true, .. }) => &DeviceProfile::WGSL_EMULATED,
            Isa::Wgsl(_) => &DeviceProfile::WGSL,
        }
    }

    pub fn language(&self) -> Language {
        match self.isa {
            Isa::Cuda { .. } => Language::Cuda,
            Isa::Wgsl(_) => Language::Wgsl,
        }
    }

    /// The SM architecture, if the kernels are CUDA.
    pub fn sm_arch(&self) -> Option<u32> {
        match self.isa {
            Isa::Cuda { sm_arch } => Some(sm_arch),
            Isa::Wgsl(_) => None,
        }
    }

    /// The device's features, if the kernels are WGSL.
    pub fn wgsl_features(&self) -> Option<WgslFeatures> {
        match self.isa {
            Isa::Cuda { .. } => None,
            Isa::Wgsl(features) => Some(features),
        }
    }
}

impl WgslFeatures {
    /// The shape of its cooperative matrices. A device that has none gets the usual shape, so that sizes can be
    /// computed before a schedule is refused.
    pub fn matrix_shape(&self) -> CooperativeMatrices {
        self.cooperative_matrices.unwrap_or(CooperativeMatrices::NVIDIA)
    }

    /// How the device multiplies a prompt by quantised weights, in a few words for the user.
    pub fn matmul_path(&self) -> &'static str {
        match (self.cooperative_matrices, self.integer_dots) {
            (Some(_), _) => "cooperative matrices",
            (None, true) => "tiled, packed integers",
            (None, false) => "tiled, floats",
        }
    }
}
