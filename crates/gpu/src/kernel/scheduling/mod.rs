//! Chooses and checks schedules. The methods here ask the target's language, whose folder has a file for each template
//! with its shared memory, its limits, its default and its candidates for tuning.
//!
//! The constants that were fitted by measurement are in the [`DeviceProfile`](crate::kernel::DeviceProfile).

mod cuda;
#[cfg(test)]
mod tests;
mod wgsl;

pub use wgsl::{NARROW_SLOTS, WgslGemm};

use crate::kernel::schedule::Schedule;
use crate::kernel::spec::Spec;
use crate::kernel::target::{Isa, Target};
use lowbeam_plan::{Result, ensure};
use std::collections::HashSet;

/// The limit of any count in a schedule. It is far above use, and keeps the sums of sizes from overflowing.
const MAX_COUNT: usize = 4096;
const MAX_STAGES: usize = 32;

impl Schedule {
    /// The cost model's default. It fails if no schedule fits the GPU.
    pub fn choose(spec: &Spec, target: &Target) -> Result<Self> {
        match target.isa {
            Isa::Cuda { .. } => cuda::choose(spec, target),
            Isa::Wgsl(features) => wgsl::choose(spec, target, features),
        }
    }

    /// Refuses a schedule that the kernel cannot run with, and names the limit that it breaks. Such a schedule would
    /// hang, or be silently wrong.
    pub fn check(&self, spec: &Spec, target: &Target) -> Result<()> {
        match target.isa {
            Isa::Cuda { .. } => {
                self.check_counts(cuda::MAX_THREADS)?;
                cuda::check(self, spec, target)
            }
            Isa::Wgsl(features) => {
                self.check_counts(features.max_threads)?;
                wgsl::check(self, spec, target, features)
            }
        }
    }

    /// Sets the fields that follow from the others: `part_blocks` and, in CUDA, `queries`.
    pub fn completed(mut self, spec: &Spec, target: &Target) -> Self {
        // `check` refuses such counts, whose products could overflow here.
        if self.threads.max(self.warp_tiles) > MAX_COUNT {
            return self;
        }
        match target.isa {
            Isa::Cuda { .. } => cuda::complete(&mut self, spec, target),
            Isa::Wgsl(features) => wgsl::complete(&mut self, spec, features),
        }
        self
    }

    /// The shared memory that one block takes.
    pub fn shared_bytes(&self, spec: &Spec, target: &Target) -> usize {
        match target.isa {
            Isa::Cuda { .. } => cuda::shared_bytes(self, spec),
            Isa::Wgsl(features) => wgsl::shared_bytes(self, spec, features),
        }
    }

    /// The schedules that are worth timing: the default, and then the likelier to win first. There are none if the spec
    /// is not tunable.
    pub fn candidates(spec: &Spec, target: &Target) -> Vec<Self> {
        let mut candidates = possible_schedules(spec, target);
        match target.isa {
            Isa::Cuda { .. } => cuda::drop_hopeless(&mut candidates, spec, target),
            Isa::Wgsl(_) => candidates.truncate(wgsl::MAX_CANDIDATES),
        }
        candidates
    }

    /// The possible schedule that keeps the least work in flight. It is a bad start, with which to test a search.
    pub fn worst(spec: &Spec, target: &Target) -> Option<Self> {
        possible_schedules(spec, target).into_iter().rev().min_by_key(|schedule| {
            let in_flight = schedule.threads * schedule.stages.max(1) * schedule.splits.max(1);
            (in_flight, schedule.blocks_of_all_parts())
        })
    }

    fn check_counts(&self, max_threads: usize) -> Result<()> {
        let counts = [
            ("stages", self.stages, MAX_STAGES),
            ("threads", self.threads, max_threads),
            ("resident blocks", self.resident, MAX_COUNT),
            ("splits", self.splits, MAX_COUNT),
            ("tiles of a warp", self.warp_tiles, MAX_COUNT),
            ("tokens", self.tokens, MAX_COUNT),
            ("queries", self.queries, MAX_COUNT),
            ("key warps", self.key_warps, MAX_COUNT),
            ("tiles of a segment", self.segment_tiles, MAX_COUNT),
            ("lanes of a team", self.team, MAX_COUNT),
        ];
        for (name, count, limit) in counts {
            ensure!(count <= limit, "{count} {name} exceed the limit of {limit}");
        }
        Ok(())
    }
}

/// The default and then the alternatives that pass the check, each once.
fn possible_schedules(spec: &Spec, target: &Target) -> Vec<Schedule> {
    if !spec.is_tunable() {
        return Vec::new();
    }
    let Ok(default) = Schedule::choose(spec, target) else { return Vec::new() };
    let alternatives = match target.isa {
        Isa::Cuda { .. } => cuda::alternatives(&default, spec, target),
        Isa::Wgsl(features) => wgsl::proposals(spec, target, features),
    };
    let mut seen = HashSet::new();
    std::iter::once(default)
        .chain(alternatives)
        .filter(|schedule| schedule.check(spec, target).is_ok() && seen.insert(schedule.clone()))
        .collect()
}
