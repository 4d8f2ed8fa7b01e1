//! What loading compiles, and steps that are cut into many submissions, one of which may go missing. So
//! may an upload or a copy.

use super::*;
use crate::{Options, adapters, device::TRANSFERS_BEFORE_LOSS, registry::shared_device, skip};
use lowbeam_codec::Codec;
use lowbeam_diagnostics::conformance::{cases, check_each};
use lowbeam_plan::{Backend, MatmulPrecision, SampleParams};
use std::{collections::HashSet, thread, time::Duration};

const CAPACITY: Capacity = Capacity { rows: 1, outputs: 1, context: 64, pages: 1, window_pages: 1, slots: 1 };

fn open(options: Options) -> Option<Arc<Device>> {
    if adapters().is_empty() {
        skip::for_tool("there is no Vulkan, Metal or DirectX 12 adapter, not even lavapipe");
        return None;
    }
    Some(shared_device(options).unwrap())
}

fn load(device: &Arc<Device>) -> WgpuExecutor {
    try_load(device).unwrap()
}

fn try_load(device: &Arc<Device>) -> Result<WgpuExecutor> {
    let plan = lowbeam_models::random_tiny("qwen3", Codec::Q4_0).unwrap().plan;
    let schedules = Arc::new(Schedules::new(device.capabilities.target));
    Ok(WgpuExecutor::load(device.clone(), schedules, false, &plan, CAPACITY, None)?.0)
}

fn greedy_step(position: usize) -> Step {
    let mut step = Step::default();
    step.push(&[7], position, [&[0], &[0]], 0, 1);
    step.samples.push(SampleParams::GREEDY);
    step
}

/// Runs a step, and returns how many submissions it took, its token and its logits.
fn run(executor: &mut WgpuExecutor, position: usize) -> (usize, Vec<u32>, Vec<f32>) {
    executor.receipts.submissions_before_loss = Some(usize::MAX);
    let ticket = executor.submit(&greedy_step(position)).unwrap();
    let submissions = usize::MAX - executor.receipts.submissions_before_loss.unwrap();
    let tokens = executor.wait_for_samples(ticket).unwrap().to_vec();
    (submissions, tokens, executor.wait(ticket).unwrap().to_vec())
}

#[test]
fn a_real_gpu_compiles_the_kernels_of_decoding_while_loading() {
    let Some(device) = open(Options { like_hardware: true, ..Options::default() }) else { return };
    let executor = load(&device);
    let compiled_at_load = device.compiled_count();

    let key = &GraphKey::largest(&executor.model, CAPACITY)[0];
    let decoding = lower(&executor.model, &executor.schedules, false, key, StepAddresses::default()).unwrap();
    assert!(compile_all(&device, &decoding.launches).unwrap().len() >= 5);
    assert_eq!(device.compiled_count(), compiled_at_load);
}

/// A back end whose compiler never gets beyond the essential kernels, so that steps run in the largest bucket.
struct StalledCompiler {
    device: Arc<Device>,
    deterministic: bool,
}

impl Backend for StalledCompiler {
    fn describe(&self) -> String {
        "wgpu with a stalled compiler".into()
    }

    fn preferred_rows(&self) -> usize {
        128
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        MatmulPrecision::F16
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        let deterministic = self.deterministic;
        let schedules = Arc::new(Schedules::new(self.device.capabilities.target));
        let (mut executor, _) =
            WgpuExecutor::load(self.device.clone(), schedules.clone(), deterministic, plan, capacity, None)?;
        executor.model.plan = plan.clone().with_precompiled_kernels(true);
        let mut essential = HashSet::new();
        for key in GraphKey::essential(&executor.model, capacity) {
            let lowered = lower(&executor.model, &schedules, deterministic, &key, StepAddresses::default())?;
            essential.extend(lowered.launches.into_iter().map(|launch| launch.spec));
        }
        // An executor drops its schedules before its precompiler, which waits for these calls.
        let owner = Arc::downgrade(&schedules);
        let compile = move |spec: &Spec, _: &Schedule| {
            while !essential.contains(spec) && owner.strong_count() > 0 {
                thread::sleep(Duration::from_millis(1));
            }
        };
        executor.precompiler = Precompiler::start(&executor.model, &schedules, deterministic, capacity, compile)?;
        executor.precompiler.wait_for_essentials();
        Ok(Box::new(executor))
    }
}

#[test]
fn steps_are_right_in_the_largest_bucket_and_deterministic_ones_keep_their_bits() {
    let Some(device) = open(Options::default()) else { return };
    let names = [
        "linear nvfp4 37x96",
        "experts chosen from 1 of 3 groups, 4 of 45",
        "attention 3/1 heads of 20, window Some(40), values near 1, sinks",
        "recurrent Mamba-2, 1 groups of 20 and 3 heads of 27",
    ];
    let mut chosen = cases();
    chosen.retain(|case| names.contains(&case.name.as_str()));
    assert_eq!(chosen.len(), names.len());
    let stalled = |deterministic| StalledCompiler { device: device.clone(), deterministic };
    let usual = crate::Wgpu::new(Options { deterministic: true, ..Options::default() }).unwrap();
    check_each(&chosen, |case| {
        case.compare_decoding(&stalled(false))??;
        case.check_same_bits([&usual, &stalled(true)])
    })
    .unwrap();
}

#[test]
fn cutting_a_step_keeps_its_results() {
    let Some(device) = open(Options::default()) else { return };
    let mut whole = load(&device);
    let mut cut = load(&device);
    cut.max_submission_flops = 1;
    for position in 0..3 {
        let (submissions, tokens, logits) = run(&mut whole, position);
        let (cut_submissions, cut_tokens, cut_logits) = run(&mut cut, position);
        assert_eq!(submissions, 1);
        assert!(cut_submissions >= 10, "{cut_submissions}");
        assert_eq!(cut_tokens, tokens);
        assert_eq!(cut_logits, logits);
    }
}

#[test]
fn the_loss_of_any_submission_is_an_error_from_then_on() {
    let Some(device) = open(Options::default()) else { return };
    for lost in 0.. {
        let mut executor = load(&device);
        executor.max_submission_flops = 1;
        // These leave tokens in both sample buffers.
        run(&mut executor, 0);
        let (submissions, ..) = run(&mut executor, 1);
        if lost == submissions {
            break;
        }

        executor.receipts.submissions_before_loss = Some(lost);
        for position in [2, 3] {
            let ticket = executor.submit(&greedy_step(position)).unwrap();
            let errors = [
                executor.wait_for_samples(ticket).unwrap_err(),
                executor.wait_for_samples(ticket).unwrap_err(),
                executor.wait(ticket).unwrap_err(),
            ];
            assert!(errors.iter().all(|error| error.cause().contains("did not run all of a step")), "{errors:?}");
        }
    }
}

#[test]
fn the_loss_of_any_upload_or_copy_is_an_error() {
    let Some(device) = open(Options::default()) else { return };
    let load_and_step = || try_load(&device)?.submit(&greedy_step(0));
    TRANSFERS_BEFORE_LOSS.set(Some(usize::MAX));
    load_and_step().unwrap();
    let transfers = usize::MAX - TRANSFERS_BEFORE_LOSS.get().unwrap();
    // The weights are uploaded, and the heap grows for the step.
    assert!(transfers >= 2, "{transfers}");
    for lost in 0..transfers {
        TRANSFERS_BEFORE_LOSS.set(Some(lost));
        let error = load_and_step().unwrap_err();
        assert!(error.cause().contains("lost a transfer"), "{error}");
    }
}
