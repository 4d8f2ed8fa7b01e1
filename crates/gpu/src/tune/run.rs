//! The phases of a run of the tuner.

use super::comparison::median;
use super::replay::{Replayer, Tunable, largest_error};
use super::report::{Kernel, Report, Shape, Speeds};
use super::search::Search;
use crate::kernel::{Schedule, Spec, Target};
use crate::schedules::{Choices, Schedules};
use lowbeam_plan::{Plan, Result, ensure};
use std::time::Instant;

/// A model magnifies any rounding. So a candidate may be so many times as far from the default schedules as those are
/// from the reference, within the two bounds below.
const ERROR_MARGIN: f32 = 4.0;
const MIN_TOLERANCE: f32 = 0.01;
/// This leaves room for a MoE router that tips to another expert.
const MAX_TOLERANCE: f32 = 0.25;

/// Searches for so many seconds, and stores the winners. `progress` is told the share that is done, and what is under
/// way.
///
/// `from_worst` tests the search: it starts from bad schedules, compares its result with the defaults, and stores
/// nothing.
pub fn tune(
    device: &dyn Tunable,
    plan: &Plan,
    shapes: &[Shape],
    seconds: f64,
    from_worst: bool,
    progress: &mut dyn FnMut(f64, &str),
) -> Result<Report> {
    let began = Instant::now();
    let schedules = device.schedules();
    let folder = schedules.create_folder()?.display().to_string();
    progress(0.0, "loading");
    let mut replayer = Replayer::new(device, plan, shapes)?;

    progress(0.0, "running the reference");
    let reference_error = check_against_reference(&mut replayer)?;
    let tolerance = (ERROR_MARGIN * reference_error).clamp(MIN_TOLERANCE, MAX_TOLERANCE);

    progress(0.0, "profiling");
    let specs_by_shape = tunable_specs(&mut replayer, shapes.len())?;
    let defaults = default_schedules(&specs_by_shape, &schedules.target)?;
    let start = starting_schedules(&defaults, schedules, from_worst);
    let mut kernels = kernels_to_search(&mut replayer, shapes.len(), &start, &schedules.target)?;

    let search_began = Instant::now();
    let mut search = Search { bench: &mut replayer, specs_by_shape, tolerance, best: start.clone() };
    search.run(&mut kernels, seconds, progress)?;
    let search_ended = Instant::now();

    progress(1.0, "measuring");
    let speeds = final_speeds(&mut search, shapes, &start, from_worst.then_some(&defaults))?;
    for kernel in &mut kernels {
        kernel.after = search.best[&kernel.spec].clone();
    }
    kernels.sort_by_key(|kernel| kernel.shape);
    let stored = if from_worst { 0 } else { store_changes(schedules, &start, &search.best)? };

    let phases = [search_began - began, search_ended - search_began, search_ended.elapsed()];
    Ok(Report {
        device: device.describe(),
        shapes: speeds,
        kernels,
        reference_error,
        tolerance,
        stored,
        folder,
        seconds: phases.map(|time| time.as_secs_f64()),
    })
}

/// Returns the default schedules' largest error. Candidates are checked against those, so it fails if they are wrong.
fn check_against_reference(replayer: &mut Replayer) -> Result<f32> {
    let errors = replayer.reference_errors()?;
    let largest = largest_error(&errors);
    let typical = median(errors.iter().map(|&error| error.into())) as f32;
    ensure!(
        largest.is_finite() && typical <= MAX_TOLERANCE,
        "the untuned logits differ from the reference's by {largest:.1e}: \
         run `lowbeam check` on this device, and `lowbeam verify` on the model"
    );
    Ok(largest)
}

/// The tunable specs that each shape launches.
fn tunable_specs(replayer: &mut Replayer, shapes: usize) -> Result<Vec<Vec<Spec>>> {
    let mut specs_by_shape = Vec::new();
    for shape in 0..shapes {
        let kernels = replayer.profile(shape, &Choices::new())?;
        specs_by_shape.push(kernels.into_iter().map(|kernel| kernel.spec).collect());
    }
    Ok(specs_by_shape)
}

fn default_schedules(specs_by_shape: &[Vec<Spec>], target: &Target) -> Result<Choices> {
    specs_by_shape.iter().flatten().map(|spec| Ok((spec.clone(), Schedule::choose(spec, target)?))).collect()
}

/// A search starts from the stored schedules, or from the worst, and from the defaults where there are no such.
fn starting_schedules(defaults: &Choices, schedules: &Schedules, from_worst: bool) -> Choices {
    let mut start = defaults.clone();
    for (spec, schedule) in &mut start {
        let other = if from_worst { Schedule::worst(spec, &schedules.target) } else { schedules.stored(spec) };
        if let Some(other) = other {
            *schedule = other;
        }
    }
    start
}

/// A matmul is searched in the shape where it counts most. Attention differs with the depth, so it is searched in each.
fn kernels_to_search(replayer: &mut Replayer, shapes: usize, start: &Choices, target: &Target) -> Result<Vec<Kernel>> {
    let mut shares = Vec::new();
    for shape in 0..shapes {
        let checked_specs = replayer.checked_specs(shape)?;
        let checked = replayer.profile(shape, start)?.into_iter().filter(|kernel| checked_specs.contains(&kernel.spec));
        shares.extend(checked.map(|kernel| (shape, kernel)));
    }
    shares.sort_by(|(_, a), (_, b)| b.share.total_cmp(&a.share));

    let mut kernels: Vec<Kernel> = Vec::new();
    for (shape, kernel) in shares {
        let is_new = kernels.iter().all(|other| other.spec != kernel.spec);
        if is_new || matches!(kernel.spec, Spec::Attention(_)) {
            let before = &start[&kernel.spec];
            let candidates = Schedule::candidates(&kernel.spec, target);
            kernels.push(Kernel::new(kernel.name, shape, kernel.share, kernel.spec, before, candidates));
        }
    }
    Ok(kernels)
}

/// Takes back the changes that do not last, and times each shape. With `defaults`, the result is compared with those,
/// and not with the start.
fn final_speeds(
    search: &mut Search,
    shapes: &[Shape],
    start: &Choices,
    defaults: Option<&Choices>,
) -> Result<Vec<Speeds>> {
    let against_start = search.settle(start)?;
    let mut speeds = Vec::new();
    for (index, &shape) in shapes.iter().enumerate() {
        let comparison = match defaults {
            Some(defaults) => search.measure(index, defaults)?,
            None => against_start[index],
        };
        let tokens_per_second = |seconds: f64| shape.rows() as f64 / seconds;
        speeds.push(Speeds {
            shape,
            before: tokens_per_second(comparison.old_seconds),
            start: defaults.map(|_| tokens_per_second(against_start[index].old_seconds)),
            after: tokens_per_second(comparison.new_seconds()),
            noise: comparison.noise,
            changed: search.count_changed(index, defaults.unwrap_or(start)),
        });
    }
    Ok(speeds)
}

/// Returns how many there are.
fn store_changes(schedules: &Schedules, start: &Choices, best: &Choices) -> Result<usize> {
    let mut count = 0;
    for (spec, schedule) in best {
        if *schedule != start[spec] {
            schedules.save(spec, schedule)?;
            count += 1;
        }
    }
    Ok(count)
}
