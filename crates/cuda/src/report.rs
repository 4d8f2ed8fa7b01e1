//! What a bug report needs to say about a CUDA GPU.

use crate::kernels::Kernels;
use serde::Serialize;

/// A GPU, its driver and compiler, and the kernels that it was given.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub name: String,
    /// Such as `8.6`.
    pub compute_capability: String,
    pub multiprocessors: usize,
    pub tensor_cores: bool,
    /// Whether its memory is the host's.
    pub unified_memory: bool,
    /// This and the next are `None` if the driver has failed.
    pub total_memory_bytes: Option<usize>,
    pub free_memory_bytes: Option<usize>,
    /// The version of CUDA that the driver supports.
    pub driver: String,
    pub nvrtc: String,
    /// The file that NVRTC was loaded from. A bare name was found on the system's library path.
    pub nvrtc_path: String,
    /// The SM architecture of the set of kernels.
    pub kernels: String,
    /// The most shared memory that a block of those may have.
    pub shared_memory_bytes: usize,
    pub programmatic_dependent_launch: bool,
    /// The instruction that the GEMM multiplies with.
    pub matmul_path: &'static str,
}

impl Report {
    pub(crate) fn new(kernels: &Kernels, sm_arch: u32) -> Self {
        let device = kernels.device();
        let compiler = kernels.gpu().compiler();
        let target = kernels.target();
        let usage = device.make_current().and_then(|()| device.memory()).ok();
        let matmul_path = match (target.profile().has_wgmma, device.has_tensor_cores()) {
            (true, _) => "tensor cores (wgmma)",
            (false, true) => "tensor cores (mma)",
            (false, false) => "emulated tensor cores (mma)",
        };
        Self {
            name: device.name.clone(),
            compute_capability: dotted(device.capability),
            multiprocessors: device.multiprocessors,
            tensor_cores: device.has_tensor_cores(),
            unified_memory: device.is_integrated,
            total_memory_bytes: usage.map(|usage| usage.total),
            free_memory_bytes: usage.map(|usage| usage.free),
            driver: format!("{}.{}", device.driver_major, device.driver_minor),
            nvrtc: format!("{}.{}", compiler.version.0, compiler.version.1),
            nvrtc_path: compiler.path.display().to_string(),
            kernels: dotted(sm_arch),
            shared_memory_bytes: target.shared_bytes,
            programmatic_dependent_launch: target.profile().has_pdl,
            matmul_path,
        }
    }
}

/// A compute capability as NVIDIA writes it: 8.6 for 86.
pub(crate) fn dotted(capability: u32) -> String {
    format!("{}.{}", capability / 10, capability % 10)
}
