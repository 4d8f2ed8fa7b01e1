//! What a kernel is emitted for: a language, optional features and limits.

use std::{fmt, str::FromStr};

use lowbeam_error::ensure;
use naga::valid::Capabilities;

use crate::{Error, Result};

// The limits on a workgroup, unless [`Platform::limits`] sets others.
const DEFAULT_MAX_THREADS: usize = 1024;
const DEFAULT_MAX_SHARED_BYTES: usize = 32 << 10;

/// A shading language. It parses from and displays as `wgsl`, `msl`, `hlsl`, `spirv` or `cuda`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Language {
    /// WGSL, with wgpu's extensions.
    Wgsl,
    /// The Metal Shading Language 3.0.
    Msl,
    /// HLSL for shader model 6.5.
    Hlsl,
    /// SPIR-V 1.5, for Vulkan 1.2.
    SpirV,
    /// CUDA C++, which is not translated from WGSL: a kernel must bring its own.
    Cuda,
}

/// A capability that not every language or device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Arithmetic in `f16`.
    F16,
    /// `i64` and `u64`.
    Int64,
    /// Operations across a subgroup.
    Subgroups,
    /// Matrices that a subgroup multiplies together.
    CooperativeMatrices,
    /// Rays traced through an acceleration structure.
    RayQueries,
}

/// A language, and what the devices that are to run it offer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Platform {
    pub(crate) language: Language,
    pub(crate) capabilities: Capabilities,
    /// The most threads in a workgroup.
    pub(crate) max_threads: usize,
    /// The most shared memory of a workgroup.
    pub(crate) max_shared_bytes: usize,
}

impl Platform {
    /// Every feature that the language has, and workgroups of up to 1,024 threads and 32 KiB.
    pub fn new(language: Language) -> Self {
        let capabilities = match language {
            Language::Wgsl => Capabilities::all(),
            Language::Msl => naga::back::msl::supported_capabilities(),
            Language::Hlsl => naga::back::hlsl::supported_capabilities(),
            Language::SpirV => naga::back::spv::supported_capabilities(),
            Language::Cuda => Capabilities::all() - Feature::RayQueries.capabilities(),
        };
        Self { language, capabilities, max_threads: DEFAULT_MAX_THREADS, max_shared_bytes: DEFAULT_MAX_SHARED_BYTES }
    }

    /// Removes a feature, for devices that lack it.
    pub fn without(self, feature: Feature) -> Self {
        Self { capabilities: self.capabilities - feature.capabilities(), ..self }
    }

    /// Sets the most threads and bytes of shared memory in a workgroup.
    pub fn limits(self, threads: usize, shared_bytes: usize) -> Self {
        Self { max_threads: threads, max_shared_bytes: shared_bytes, ..self }
    }

    /// Whether kernels may use the feature.
    pub fn has(&self, feature: Feature) -> bool {
        self.capabilities.intersects(feature.capabilities())
    }

    /// Fails, naming the kernel, unless the platform has the feature.
    pub(crate) fn check_feature(&self, kernel: &str, feature: Feature) -> Result<()> {
        ensure!(
            self.has(feature),
            Error::unsupported(format!("{kernel} needs {feature}, which this {} target lacks", self.language))
        );
        Ok(())
    }
}

impl Feature {
    pub(crate) const ALL: [Self; 5] =
        [Self::F16, Self::Int64, Self::Subgroups, Self::CooperativeMatrices, Self::RayQueries];

    pub(crate) fn capabilities(self) -> Capabilities {
        match self {
            Self::F16 => Capabilities::SHADER_FLOAT16,
            Self::Int64 => Capabilities::SHADER_INT64,
            Self::Subgroups => Capabilities::SUBGROUP | Capabilities::SUBGROUP_BARRIER,
            Self::CooperativeMatrices => Capabilities::COOPERATIVE_MATRIX,
            Self::RayQueries => Capabilities::RAY_QUERY,
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F16 => "f16",
            Self::Int64 => "64-bit integers",
            Self::Subgroups => "subgroups",
            Self::CooperativeMatrices => "cooperative matrices",
            Self::RayQueries => "ray queries",
        })
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Wgsl => "wgsl",
            Self::Msl => "msl",
            Self::Hlsl => "hlsl",
            Self::SpirV => "spirv",
            Self::Cuda => "cuda",
        })
    }
}

impl FromStr for Language {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [Self::Wgsl, Self::Msl, Self::Hlsl, Self::SpirV, Self::Cuda];
        all.into_iter()
            .find(|language| language.to_string().eq_ignore_ascii_case(name))
            .ok_or_else(|| Error::invalid(format!("{name:?} is not a language; use wgsl, msl, hlsl, spirv or cuda")))
    }
}
