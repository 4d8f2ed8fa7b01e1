//! The autotuner: finds faster schedules for a model's steps on a device, and stores them for later runs.

use crate::Schedules;
use crate::kernel::{Schedule, Spec};
use crate::schedules::Choices;
pub use crate::tune_search::Kernel;
use crate::tune_search::{Search, median};
use crate::tune_steps::{Steps, largest};
use lowbeam_plan::{Backend, Plan, Result, ensure};
use serde::Serialize;
use std::ops::RangeInclusive;
use std::time::Instant;

/// A model magnifies any rounding, so a candidate may be so many times as far from the defaults as they are from the
/// reference, within these bounds. The upper one leaves room for a router that tips to another expert.
const MARGIN: f32 = 4.0;
const TOLERANCES: RangeInclusive<f32> = 0.01..=0.25;

/// A back end whose kernels have schedules.
pub trait Tunable: Backend + Send + Sync {
    fn schedules(&self) -> &Schedules;

    /// May compile a kernel ahead of its use, on any thread. A failure shows when it is used.
    fn precompile(&self, _: &Spec, _: &Schedule) {}
}

/// A step of `batch` sequences, each of which has `depth` tokens in its cache and runs `tokens` more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Shape {
    pub tokens: usize,
    pub depth: usize,
    pub batch: usize,
}

impl Shape {
    pub(crate) fn rows(&self) -> usize {
        self.batch * self.tokens
    }

    pub(crate) fn end(&self) -> usize {
        self.depth + self.tokens
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub device: String,
    pub shapes: Vec<Speeds>,
    pub kernels: Vec<Kernel>,
    /// The default schedules' largest error against the reference, and the most that a candidate may differ from them.
    pub reference_error: f32,
    pub tolerance: f32,
    /// The entries that were written or removed, and their folder.
    pub stored: usize,
    pub folder: String,
    /// Of loading and checking, of the search, and of the last measurement.
    pub seconds: [f64; 3],
}

/// In tokens a second.
#[derive(Debug, Serialize)]
pub struct Speeds {
    #[serde(flatten)]
    pub shape: Shape,
    pub before: f64,
    /// With the bad schedules, if the search began from those.
    pub start: Option<f64>,
    pub after: f64,
    /// Of the ratio of `after` to `before`.
    pub noise: f64,
    /// The kernels whose schedules differ between those two.
    pub changed: usize,
}

/// Searches for so many seconds, and tells `progress` the share that is done and what is under way.
/// `from_worst` tests the search: it starts from bad schedules, compares its result with the defaults, and stores nothing.
pub fn tune(
    device: &dyn Tunable,
    plan: &Plan,
    shapes: &[Shape],
    seconds: f64,
    from_worst: bool,
    progress: &mut dyn FnMut(f64, &str),
) -> Result<Report> {
    let (schedules, began) = (device.schedules(), Instant::now());
    let (target, folder) = (&schedules.target, schedules.folder()?.display().to_string());
    progress(0.0, "loading");
    let mut steps = Steps::new(device, plan, shapes)?;
    progress(0.0, "running the reference");
    let errors = steps.reference_errors()?;
    let (reference_error, usual) = (largest(&errors), median(errors.iter().map(|&error| error.into())) as f32);
    ensure!(
        reference_error.is_finite() && usual <= *TOLERANCES.end(),
        "the untuned logits differ from the reference's by {reference_error:.1e}: run `lowbeam check` on this device, and `lowbeam verify` on the model"
    );
    let tolerance = (MARGIN * reference_error).clamp(*TOLERANCES.start(), *TOLERANCES.end());

    progress(0.0, "profiling");
    let (mut defaults, mut start, mut launched) = (Choices::new(), Choices::new(), Vec::new());
    for shape in 0..shapes.len() {
        let specs: Vec<Spec> = steps.launched(shape, &Choices::new())?.into_iter().map(|kernel| kernel.spec).collect();
        for spec in &specs {
            let default = Schedule::choose(spec, target)?;
            let own = if from_worst { Schedule::worst(spec, target) } else { schedules.stored(spec) };
            start.insert(spec.clone(), own.unwrap_or_else(|| default.clone()));
            defaults.insert(spec.clone(), default);
        }
        launched.push(specs);
    }
    let mut kernels = kernels(&mut steps, shapes.len(), &start, schedules)?;

    let mut search = Search { bench: &mut steps, launched, tolerance, best: start.clone() };
    let prepared = Instant::now();
    search.run(&mut kernels, seconds, progress)?;
    let searched = Instant::now();
    progress(1.0, "measuring");
    let mut speeds = Vec::new();
    for (index, (&shape, settled)) in shapes.iter().zip(search.settle(&start)?).enumerate() {
        let (old, result) = if from_worst { (&defaults, search.measure(index, &defaults)?) } else { (&start, settled) };
        let [before, first, after] =
            [result.old, settled.old, result.new_seconds()].map(|time| shape.rows() as f64 / time);
        let (start, changed) = (from_worst.then_some(first), search.changed(index, old));
        speeds.push(Speeds { shape, before, start, after, noise: result.noise, changed });
    }
    kernels.iter_mut().for_each(|kernel| kernel.after = search.best[&kernel.spec].clone());
    kernels.sort_by_key(|kernel| kernel.shape);

    let winners: Vec<_> = search.best.iter().filter(|(spec, best)| !from_worst && start[spec] != **best).collect();
    winners.iter().try_for_each(|(spec, best)| schedules.save(spec, best))?;
    let seconds = [prepared - began, searched - prepared, searched.elapsed()].map(|time| time.as_secs_f64());
    let (device, stored) = (device.describe(), winners.len());
    Ok(Report { device, shapes: speeds, kernels, reference_error, tolerance, stored, folder, seconds })
}

/// A product is searched in the shape where it counts most. Attention, which differs with the depth, is searched in each.
fn kernels(steps: &mut Steps, shapes: usize, start: &Choices, schedules: &Schedules) -> Result<Vec<Kernel>> {
    let mut all = Vec::new();
    for shape in 0..shapes {
        let checked = steps.checked_specs(shape)?;
        let own = steps.launched(shape, start)?.into_iter().filter(|kernel| checked.contains(&kernel.spec));
        all.extend(own.map(|kernel| (shape, kernel)));
    }
    all.sort_by(|(_, a), (_, b)| b.share.total_cmp(&a.share));
    let mut kernels: Vec<Kernel> = Vec::new();
    for (shape, kernel) in all {
        let (spec, candidates) = (kernel.spec.clone(), Schedule::candidates(&kernel.spec, &schedules.target));
        if matches!(spec, Spec::Attention(_)) || kernels.iter().all(|other| other.spec != spec) {
            kernels.push(Kernel::new(kernel.name, shape, kernel.share, spec, &start[&kernel.spec], candidates));
        }
    }
    Ok(kernels)
}
