//! Which kernels are compiled ahead of their use, and in which buckets steps run meanwhile.

use crate::support::*;
use lowbeam_gpu::kernel::{Schedule, Spec, Target};
use lowbeam_gpu::{DeviceModel, GraphKey, NullMemory, Precompiler, Schedules, StepAddresses, lower};
use lowbeam_plan::{Plan, Step};
use std::collections::HashSet;
use std::sync::{Arc, Mutex, mpsc};

type Kernel = (Spec, Schedule);

struct Fixture {
    model: DeviceModel,
    schedules: Schedules,
    deterministic: bool,
}

impl Fixture {
    fn new(plan: Plan, target: Target, deterministic: bool) -> Self {
        let model = DeviceModel::load(&plan, CAPACITY, &target, &mut NullMemory).unwrap();
        Self { model, schedules: Schedules::new(target), deterministic }
    }

    fn key(&self, step: Step) -> GraphKey {
        GraphKey::of(&step, &self.model, &self.schedules.target)
    }

    fn kernels(&self, keys: &[GraphKey]) -> HashSet<Kernel> {
        let lower = |key| lower(&self.model, &self.schedules, self.deterministic, key, StepAddresses::default());
        keys.iter().flat_map(|key| lower(key).unwrap().launches).map(|launch| (launch.spec, launch.schedule)).collect()
    }

    fn start(&self, compile: impl Fn(Kernel) + Send + Sync + 'static) -> Precompiler {
        let compile = move |spec: &Spec, schedule: &Schedule| compile((spec.clone(), schedule.clone()));
        Precompiler::start(&self.model, &self.schedules, self.deterministic, CAPACITY, compile).unwrap()
    }
}

/// Decoding and prefill of many sizes and depths, with and without outputs.
fn steps() -> Vec<Step> {
    let mut steps = Vec::new();
    for (batch, tokens) in [(1, 1), (3, 1), (7, 1), (16, 1), (1, 2), (1, 7), (2, 9), (1, 40), (5, 20), (9, 50)] {
        for depth in [0, 300, 3000] {
            steps.push(sampled(step(batch, tokens, depth)));
        }
        steps.push(Step { outputs: Vec::new(), ..step(batch, tokens, 0) });
    }
    steps
}

#[test]
fn the_keys_of_every_size_have_the_kernels_of_every_step() {
    for family in lowbeam_models::TINY_FAMILIES {
        for (target, deterministic) in [(CUDA, false), (CUDA, true), (WGSL, false)] {
            let fixture = Fixture::new(tiny(family), target, deterministic);
            let planned = fixture.kernels(&GraphKey::of_every_size(&fixture.model, CAPACITY, &target));
            for step in steps() {
                let key = fixture.key(step);
                let needed = fixture.kernels(std::slice::from_ref(&key));
                assert_eq!(needed.difference(&planned).next(), None, "{family}: {key:?}");
            }
        }
    }
}

#[test]
fn unasked_only_the_kernels_of_decoding_are_compiled() {
    let fixture = Fixture::new(tiny("qwen3"), CUDA, false);
    let (sender, compiled) = mpsc::channel();
    let mut precompiler = fixture.start(move |kernel| sender.send(kernel).unwrap());
    precompiler.wait_for_essentials();
    let key = fixture.key(prefill());
    assert_eq!(precompiler.ready_key(key.clone(), &fixture.model, &fixture.schedules), key);
    assert_eq!(HashSet::from_iter(compiled), fixture.kernels(&[fixture.key(sampled(decode()))]));
}

#[test]
fn until_its_own_kernels_are_ready_a_step_runs_on_the_essential_ones() {
    for target in [CUDA, WGSL] {
        let fixture = Fixture::new(tiny("qwen3_moe").with_precompiled_kernels(true), target, false);
        let essential = fixture.kernels(&GraphKey::essential(&fixture.model, CAPACITY));
        let gate = Arc::new(Mutex::new(()));
        let (sender, compiled) = mpsc::channel();
        let mut precompiler;
        // It is bound last, so that a failed assertion opens it before the threads are joined.
        let closed_gate = gate.lock().unwrap();
        precompiler = fixture.start({
            let essential = essential.clone();
            let gate = gate.clone();
            move |kernel| {
                if !essential.contains(&kernel) {
                    drop(gate.lock());
                }
                sender.send(kernel).unwrap();
            }
        });
        precompiler.wait_for_essentials();
        let mut ready_key = |key| precompiler.ready_key(key, &fixture.model, &fixture.schedules);
        for step in steps() {
            let stand_in = ready_key(fixture.key(step));
            assert!(fixture.kernels(std::slice::from_ref(&stand_in)).is_subset(&essential), "{stand_in:?}");
        }

        drop(closed_gate);
        // The channel ends with the threads.
        let compiled: Vec<Kernel> = compiled.into_iter().collect();
        assert_eq!(compiled.iter().collect::<HashSet<_>>().len(), compiled.len());
        for step in steps() {
            let key = fixture.key(step);
            assert_eq!(ready_key(key.clone()), key);
        }
    }
}

#[test]
fn a_compiler_that_panics_leaves_nobody_waiting() {
    let fixture = Fixture::new(tiny("qwen3").with_precompiled_kernels(true), CUDA, false);
    let (sender, attempts) = mpsc::channel();
    let precompiler = fixture.start(move |kernel| {
        sender.send(kernel).unwrap();
        std::panic::resume_unwind(Box::new(()));
    });
    precompiler.wait_for_essentials();
    let essential = fixture.kernels(&GraphKey::essential(&fixture.model, CAPACITY));
    assert!(essential.is_subset(&attempts.try_iter().collect()));
}
