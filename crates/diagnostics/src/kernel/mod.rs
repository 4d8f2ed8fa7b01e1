//! The runtime's GPU kernels as source, with no GPU.

mod catalogue;

pub use catalogue::CATALOGUE;
pub use lowbeam_codec::Codec;

use anyhow::{Context, Result};
use catalogue::{Entry, TERNARY};
use lowbeam_gpu::kernel::{Schedule, Spec, Target, Wgsl, generate};
use lowbeam_gpu::{Bucket, Launch, Model, Nowhere, Places, Schedules, lower};
use lowbeam_kernels::{Emitted, Feature, Language, Platform};
use lowbeam_plan::{Capacity, Plan};
use std::collections::{BTreeMap, HashMap};

/// Options that no kernel fits.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

fn invalid(message: impl std::fmt::Display) -> anyhow::Error {
    Invalid(message.to_string()).into()
}

/// The lowering's own remedies are for running a model.
fn too_large(error: lowbeam_plan::Error) -> anyhow::Error {
    invalid(format!("{}: choose a smaller shape", error.cause()))
}

/// An entry of the catalogue, with what differs from its defaults.
pub struct Order<'a> {
    pub name: &'a str,
    pub language: Language,
    /// Whether it is for the least device.
    pub baseline: bool,
    /// Which of several kernels, from 1.
    pub part: Option<usize>,
    pub codec: Option<Codec>,
    /// These two go by the names of their options.
    pub sizes: BTreeMap<&'static str, usize>,
    pub schedule: BTreeMap<&'static str, usize>,
}

/// A typical recent GPU for the language, or the least.
fn device(language: Language, baseline: bool) -> (Target, Platform) {
    let platform = Platform::new(language);
    let (threads, side) = (if baseline { 256 } else { 1024 }, if language == Language::Msl { 8 } else { 16 });
    let matrices = (!baseline && platform.has(Feature::CooperativeMatrices)).then_some((side, 32));
    let wgsl = Some(Wgsl { threads, subgroups: !baseline, integer_dots: !baseline, matrices, emulated: false });
    let (level, multiprocessors, shared_kib, wgsl) = match (language, baseline) {
        (Language::Cuda, false) => (90, 132, 227, None),
        (Language::Cuda, true) => (75, 40, 64, None),
        (_, false) => (0, 64, 32, wgsl),
        (_, true) => (0, 16, 16, wgsl),
    };
    let shared_bytes = shared_kib << 10;
    (Target { level, multiprocessors, shared_bytes, wgsl }, platform.limits(threads, shared_bytes))
}

impl Order<'_> {
    pub fn emit(&self) -> Result<Vec<Emitted>> {
        let (name, binary) = (self.name, self.language == Language::SpirV);
        let entry = CATALOGUE.iter().find(|entry| entry.name == name).context("there is no such kernel")?;
        let (target, platform) = device(self.language, self.baseline);
        let (plan, bucket) = self.plan(entry, &target)?;
        let launches = self.launches(entry, &plan, bucket, &target)?;
        let count = launches.len();
        if binary && count > 1 && self.part.is_none() {
            return Err(invalid(format!("{name} is {count} kernels, and a SPIR-V file holds one: choose with --part")));
        }
        let mut kernels = Vec::new();
        for (part, launch) in (1..).zip(launches).filter(|(part, _)| self.part.is_none_or(|only| only == *part)) {
            let title = format!("{name}, part {part} of {count}: {}", launch.name);
            kernels.push(generate(&launch.spec, &launch.schedule, &target).emit(
                &title,
                launch.spec.digest(),
                &platform,
            )?);
        }
        Ok(kernels)
    }

    fn plan(&self, entry: &Entry, target: &Target) -> Result<(Plan, Bucket)> {
        let mut sizes: BTreeMap<_, _> = entry.sizes.iter().copied().collect();
        let lacks = |option: &str| invalid(format!("{} has no --{option}: see `lowbeam kernel list`", entry.name));
        for (option, size) in &self.sizes {
            *sizes.get_mut(option).ok_or_else(|| lacks(option))? = *size;
        }
        match (entry.codec, self.codec) {
            (None, Some(_)) => Err(lacks("codec")),
            (Some(default), Some(codec)) if TERNARY.contains(&default) && !TERNARY.contains(&codec) => {
                Err(invalid(format!("{codec} is not ternary; use {}", TERNARY.map(Codec::name).join(", "))))
            }
            (default, given) => entry.plan(sizes, given.or(default).unwrap_or(Codec::F32), target),
        }
    }

    /// The entry's launches. The schedule's options go to the chosen part, or else to the products and the attention.
    fn launches(&self, entry: &Entry, plan: &Plan, bucket: Bucket, target: &Target) -> Result<Vec<Launch>> {
        let (rows, outputs) = (bucket.rows, bucket.outputs);
        let capacity = Capacity { rows, outputs, context: 4096, pages: 1, window_pages: 1, slots: 1 };
        let (model, schedules) =
            (Model::load(plan, capacity, target, &mut Nowhere).map_err(too_large)?, Schedules::new(*target));
        let shown = || -> Result<Vec<Launch>> {
            let (mut launches, _) =
                lower(&model, &schedules, false, &bucket.into(), Places::default()).map_err(too_large)?;
            launches.retain(|launch| entry.shows(&launch.name, &launch.spec));
            Ok(launches)
        };
        let launches = shown()?;
        let plain = !launches.iter().any(|launch| launch.spec.is_tunable());
        let mut choices = HashMap::new();
        for (part, launch) in (1..).zip(launches) {
            if self.part.map_or(plain || launch.spec.is_tunable(), |only| only == part) {
                choices.insert(launch.spec.clone(), self.apply(&launch, target)?);
            }
        }
        schedules.try_out(Some(choices));
        // One kernel's schedule can shape the next kernel.
        let launches = shown()?;
        match self.part.filter(|part| !(1..=launches.len()).contains(part)) {
            Some(part) => Err(invalid(format!("--part must be from 1 to {}, not {part}", launches.len()))),
            None => Ok(launches),
        }
    }

    fn apply(&self, launch: &Launch, target: &Target) -> Result<Schedule> {
        let (Launch { name, spec, .. }, mut schedule) = (launch, launch.schedule.clone());
        for (option, field) in [
            ("threads", &mut schedule.threads),
            ("resident", &mut schedule.resident),
            ("stages", &mut schedule.stages),
            ("splits", &mut schedule.splits),
            ("warp-tiles", &mut schedule.warp_tiles),
            ("tile", &mut schedule.tokens),
            ("key-warps", &mut schedule.key_warps),
        ] {
            match self.schedule.get(option).copied() {
                Some(_) if *field == 0 => return Err(invalid(format!("{name} has no --{option} on this target"))),
                Some(0) => return Err(invalid(format!("--{option} must be at least 1"))),
                Some(value) => *field = value,
                None => {}
            }
        }
        if schedule == launch.schedule {
            return Ok(schedule);
        }
        // WGSL's gemv splits a sum among its warps, so the default must follow the threads.
        if target.wgsl.is_some() && matches!(spec, Spec::Gemv(_)) && !self.schedule.contains_key("splits") {
            schedule.splits = 1 << (schedule.splits | schedule.warps()).trailing_zeros();
        }
        let schedule = schedule.completed(spec, target);
        schedule.check(spec, target).map_err(|limit| invalid(format!("{name} cannot have this schedule: {limit}")))?;
        Ok(schedule)
    }
}
