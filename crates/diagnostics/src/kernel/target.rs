//! The imagined GPUs for which kernels are printed.

use lowbeam_gpu::kernel::{Target, Wgsl};
use lowbeam_kernels::{Feature, Language, Platform};

const KIB: usize = 1024;

/// A GPU, as the lowering and the emitter of source each see it.
pub struct ImaginedGpu {
    pub target: Target,
    pub platform: Platform,
}

impl ImaginedGpu {
    /// A typical recent GPU for a language. In CUDA it is an H100.
    pub fn recent(language: Language) -> Self {
        const THREADS: usize = 1024;
        const SUBGROUP_SIZE: usize = 32;
        let target = if language == Language::Cuda {
            Target { level: 90, multiprocessors: 132, shared_bytes: 227 * KIB, wgsl: None }
        } else {
            let matrix_side = if language == Language::Msl { 8 } else { 16 };
            let has_matrices = Platform::new(language).has(Feature::CooperativeMatrices);
            let matrices = has_matrices.then_some((matrix_side, SUBGROUP_SIZE));
            let wgsl = Wgsl { threads: THREADS, subgroups: true, integer_dots: true, matrices, emulated: false };
            Target { level: 0, multiprocessors: 64, shared_bytes: 32 * KIB, wgsl: Some(wgsl) }
        };
        Self { target, platform: Platform::new(language).limits(THREADS, target.shared_bytes) }
    }

    /// The least GPU that lowbeam supports in a language. In CUDA it is a T4.
    pub fn baseline(language: Language) -> Self {
        const THREADS: usize = 256;
        let target = if language == Language::Cuda {
            Target { level: 75, multiprocessors: 40, shared_bytes: 64 * KIB, wgsl: None }
        } else {
            let wgsl =
                Wgsl { threads: THREADS, subgroups: false, integer_dots: false, matrices: None, emulated: false };
            Target { level: 0, multiprocessors: 16, shared_bytes: 16 * KIB, wgsl: Some(wgsl) }
        };
        Self { target, platform: Platform::new(language).limits(THREADS, target.shared_bytes) }
    }
}
