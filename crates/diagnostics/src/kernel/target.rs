//! The imagined GPUs for which kernels are printed.

use lowbeam_gpu::kernel::{CooperativeMatrices, Target, WgslFeatures};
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
        let target = if language == Language::Cuda {
            Target::cuda(90, 132, 227 * KIB)
        } else {
            let is_apple = language == Language::Msl;
            let matrices = if is_apple { CooperativeMatrices::APPLE } else { CooperativeMatrices::NVIDIA };
            let has_matrices = Platform::new(language).has(Feature::CooperativeMatrices);
            let wgsl = WgslFeatures {
                max_threads: THREADS,
                subgroups: true,
                integer_dots: !is_apple,
                cooperative_matrices: has_matrices.then_some(matrices),
                emulated: false,
            };
            Target::wgsl(wgsl, 64, 32 * KIB)
        };
        Self { target, platform: Platform::new(language).limits(THREADS, target.shared_bytes) }
    }

    /// The least GPU that lowbeam supports in a language. In CUDA it is a T4.
    pub fn baseline(language: Language) -> Self {
        const THREADS: usize = 256;
        let target = if language == Language::Cuda {
            Target::cuda(75, 40, 64 * KIB)
        } else {
            let wgsl = WgslFeatures {
                max_threads: THREADS,
                subgroups: false,
                integer_dots: false,
                cooperative_matrices: None,
                emulated: false,
            };
            Target::wgsl(wgsl, 16, 16 * KIB)
        };
        Self { target, platform: Platform::new(language).limits(THREADS, target.shared_bytes) }
    }
}
