//! Turns a spec and a schedule into source, in the target's language.

use crate::kernel::{Isa, Schedule, Source, Spec, Target, cuda, wgsl};

/// Generates a kernel. This is a pure function, so the text can be the key of a cache.
pub fn generate(spec: &Spec, schedule: &Schedule, target: &Target) -> Source {
    match target.isa {
        Isa::Cuda { sm_arch } => cuda::generate(spec, schedule, sm_arch, schedule.shared_bytes(spec, target)),
        Isa::Wgsl(features) => wgsl::generate(spec, schedule, features),
    }
}
