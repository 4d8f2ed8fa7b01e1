//! The models of a process share each adapter's device and memory.

use crate::support::{SMALL_CAPACITY, decode, open, private_options, tiny_plan};
use lowbeam_plan::Backend;
use lowbeam_wgpu::{Options, Wgpu};
use std::sync::Arc;
use std::thread;

#[test]
fn handles_share_one_device_which_closes_with_the_last_model() {
    let options = private_options();
    let Some(first) = open(options) else { return };
    let second = Wgpu::new(Options { deterministic: true, ..options }).unwrap();
    assert!(Arc::ptr_eq(first.device(), second.device()));

    let device = Arc::downgrade(first.device());
    let executor = first.compile(&tiny_plan(), SMALL_CAPACITY).unwrap();
    drop([first, second]);
    assert!(device.upgrade().is_some());
    drop(executor);
    assert!(device.upgrade().is_none());
}

#[test]
fn the_device_counts_the_memory_of_every_model() {
    let options = private_options();
    let Some(wgpu) = open(options) else { return };
    let memory = &wgpu.device().memory;
    let plan = tiny_plan();

    let first = wgpu.compile(&plan, SMALL_CAPACITY).unwrap();
    let model_bytes = memory.allocated_bytes();
    assert!(model_bytes > 0);
    let mut second = Wgpu::new(options).unwrap().compile(&plan, SMALL_CAPACITY).unwrap();
    assert_eq!(memory.allocated_bytes(), 2 * model_bytes);

    // A step adds the KV cache.
    decode(second.as_mut(), 1, 0).unwrap();
    assert!(memory.allocated_bytes() >= 2 * model_bytes + second.cache_memory().page);
    drop(second);
    assert_eq!(memory.allocated_bytes(), model_bytes);
    drop(first);
    assert_eq!(memory.allocated_bytes(), 0);
}

#[test]
fn models_that_run_at_once_on_one_device_get_the_logits_that_they_get_alone() {
    let Some(_keeps_the_device_open) = open(Options::default()) else { return };
    let plan = &tiny_plan();
    let run_sequence = |first_token: u32| -> Vec<Vec<f32>> {
        let mut executor = Wgpu::new(Options::default()).unwrap().compile(plan, SMALL_CAPACITY).unwrap();
        let tokens = (first_token..first_token + 12).enumerate();
        tokens.map(|(position, token)| decode(executor.as_mut(), token, position).unwrap()).collect()
    };
    let first_tokens = [1, 5, 9];
    let alone = first_tokens.map(run_sequence);
    let at_once = thread::scope(|scope| {
        let threads = first_tokens.map(|first_token| scope.spawn(move || run_sequence(first_token)));
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(alone[0] != alone[1]);
    assert!(at_once == alone);
}
