//! Turns the options of `lowbeam kernel emit` into the source of kernels.

use super::catalogue::{CATALOGUE, CONTEXT, Entry, TERNARY_CODECS};
use super::invalid;
use super::plans::Sizes;
use super::target::ImaginedGpu;
use anyhow::{Context, Result};
use lowbeam_codec::Codec;
use lowbeam_gpu::kernel::{Schedule, Spec, Target, generate};
use lowbeam_gpu::{DeviceModel, Launch, NullMemory, Schedules, StepAddresses, lower};
use lowbeam_kernels::{Emitted, Language};
use lowbeam_plan::Capacity;
use std::collections::{BTreeMap, HashMap};

/// A request for an entry of the catalogue, with what differs from its defaults.
pub struct Order<'a> {
    pub name: &'a str,
    pub language: Language,
    /// Whether it is for the least GPU that is supported, and not for a recent one.
    pub baseline: bool,
    /// Which of the entry's kernels is wanted, counting from 1. By default all are.
    pub part: Option<usize>,
    pub codec: Option<Codec>,
    /// The sizes of the shape, by the names of their options.
    pub sizes: BTreeMap<&'static str, usize>,
    /// The fields of the schedule, by the names of their options.
    pub schedule: BTreeMap<&'static str, usize>,
}

impl Order<'_> {
    /// The kernels, in the order of their launches.
    pub fn emit(&self) -> Result<Vec<Emitted>> {
        let name = self.name;
        let entry = CATALOGUE.iter().find(|entry| entry.name == name).context("there is no such kernel")?;
        let ImaginedGpu { target, platform } =
            if self.baseline { ImaginedGpu::baseline(self.language) } else { ImaginedGpu::recent(self.language) };
        let launches = self.launches(entry, &target)?;
        let count = launches.len();
        if let Some(part) = self.part
            && !(1..=count).contains(&part)
        {
            return Err(invalid(format!("--part must be from 1 to {count}, not {part}")));
        }
        if self.language == Language::SpirV && count > 1 && self.part.is_none() {
            return Err(invalid(format!("{name} is {count} kernels, and a SPIR-V file holds one: choose with --part")));
        }

        let mut kernels = Vec::new();
        for (part, launch) in (1..).zip(launches) {
            if self.part.is_none_or(|wanted| wanted == part) {
                let title = format!("{name}, part {part} of {count}: {}", launch.name);
                let source = generate(&launch.spec, &launch.schedule, &target);
                kernels.push(source.emit(&title, launch.spec.digest(), &platform)?);
            }
        }
        Ok(kernels)
    }

    /// The entry's default sizes, with those of this order in their place.
    fn sizes_for(&self, entry: &Entry) -> Result<Sizes> {
        let mut sizes: BTreeMap<_, _> = entry.sizes.iter().copied().collect();
        for (option, &size) in &self.sizes {
            *sizes.get_mut(option).ok_or_else(|| no_such_option(entry, option))? = size;
        }
        Ok(Sizes(sizes))
    }

    fn codec_for(&self, entry: &Entry) -> Result<Codec> {
        match (entry.codec, self.codec) {
            (None, Some(_)) => Err(no_such_option(entry, "codec")),
            (Some(default), Some(codec)) if TERNARY_CODECS.contains(&default) && !TERNARY_CODECS.contains(&codec) => {
                Err(invalid(format!("{codec} is not ternary; use {}", TERNARY_CODECS.map(Codec::name).join(", "))))
            }
            (default, given) => Ok(given.or(default).unwrap_or(Codec::F32)),
        }
    }

    /// Lowers the entry's plan, and returns the launches that it shows.
    fn launches(&self, entry: &Entry, target: &Target) -> Result<Vec<Launch>> {
        let sizes = self.sizes_for(entry)?;
        let plan = entry.plan(&sizes, self.codec_for(entry)?)?;
        let bucket = entry.bucket(&sizes, target);
        let capacity = Capacity {
            rows: bucket.rows,
            outputs: bucket.outputs,
            context: CONTEXT,
            pages: 1,
            window_pages: 1,
            slots: 1,
        };
        let model = DeviceModel::load(&plan, capacity, target, &mut NullMemory).map_err(too_large)?;
        let schedules = Schedules::new(*target);
        let shown_launches = || -> Result<Vec<Launch>> {
            let mut launches =
                lower(&model, &schedules, false, &bucket.into(), StepAddresses::default()).map_err(too_large)?.launches;
            launches.retain(|launch| entry.shows(launch));
            Ok(launches)
        };

        // The schedule's options go to the chosen part. Without one they go to the matmuls and the attention, or to
        // all kernels if there are none of those.
        let default_launches = shown_launches()?;
        let has_tunable = default_launches.iter().any(|launch| launch.spec.is_tunable());
        let mut changed_schedules = HashMap::new();
        for (part, launch) in (1..).zip(default_launches) {
            let takes_options = match self.part {
                Some(wanted) => wanted == part,
                None => launch.spec.is_tunable() || !has_tunable,
            };
            if takes_options {
                changed_schedules.insert(launch.spec.clone(), self.schedule_for(&launch, target)?);
            }
        }
        schedules.try_out(Some(changed_schedules));
        // The plan is lowered again, since one kernel's schedule can change the next kernel.
        shown_launches()
    }

    /// A launch's schedule, with this order's options applied.
    fn schedule_for(&self, launch: &Launch, target: &Target) -> Result<Schedule> {
        let Launch { name, spec, .. } = launch;
        let mut schedule = launch.schedule.clone();
        let fields = [
            ("threads", &mut schedule.threads),
            ("resident", &mut schedule.resident),
            ("stages", &mut schedule.stages),
            ("splits", &mut schedule.splits),
            ("warp-tiles", &mut schedule.warp_tiles),
            ("tile", &mut schedule.tokens),
            ("key-warps", &mut schedule.key_warps),
        ];
        for (option, field) in fields {
            let Some(&value) = self.schedule.get(option) else { continue };
            // The cost model leaves a field at 0 if the kernel has no use for it.
            if *field == 0 {
                return Err(invalid(format!("{name} has no --{option} on this target")));
            }
            if value == 0 {
                return Err(invalid(format!("--{option} must be at least 1")));
            }
            *field = value;
        }
        if schedule == launch.schedule {
            return Ok(schedule);
        }

        // WGSL's GEMV splits a sum among its warps. So by default the splits become the greatest power of two that
        // divides both their old number and the new number of warps. In CUDA's they are 1, and stay so.
        if matches!(spec, Spec::Gemv(_)) && !self.schedule.contains_key("splits") {
            schedule.splits = 1 << (schedule.splits | schedule.warps()).trailing_zeros();
        }
        let schedule = schedule.completed(spec, target);
        schedule.check(spec, target).map_err(|limit| invalid(format!("{name} cannot have this schedule: {limit}")))?;
        Ok(schedule)
    }
}

fn no_such_option(entry: &Entry, option: &str) -> anyhow::Error {
    invalid(format!("{} has no --{option}: see `lowbeam kernel list`", entry.name))
}

/// Rewords an error of the lowering, whose own remedies are for running a model.
fn too_large(error: lowbeam_plan::Error) -> anyhow::Error {
    invalid(format!("{}: choose a smaller shape", error.cause()))
}
