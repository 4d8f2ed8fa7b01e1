//! Estimates of memory, and models that share a budget.

use crate::{all_tokens, fixture, load, warm};
use lowbeam::{Device, ErrorKind, MemoryBudget, MemoryEstimate, Model, ModelBuilder, ModelFiles};

fn on_cpu() -> ModelBuilder {
    Model::builder().device(Device::Cpu).sequences(4).deterministic(true)
}

fn estimate(builder: ModelBuilder, family: &str) -> lowbeam::Result<MemoryEstimate> {
    builder.estimate(&ModelFiles::open(fixture("hf").join(family)).unwrap())
}

fn total_bytes(family: &str) -> usize {
    estimate(on_cpu(), family).unwrap().devices[0].total_bytes()
}

#[test]
fn an_estimate_counts_the_weights_and_the_cache() {
    let path = fixture("hf/qwen3");
    let config: serde_json::Value = serde_json::from_slice(&std::fs::read(path.join("config.json")).unwrap()).unwrap();
    let size = |key: &str| config[key].as_u64().unwrap() as usize;
    let numbers_per_token = 2 * size("num_hidden_layers") * size("num_key_value_heads") * size("head_dim");
    let file_bytes = ModelFiles::open(path).unwrap().info().unwrap().bytes as usize;

    let estimate = estimate(on_cpu().context(256), "qwen3").unwrap();
    let [cpu] = &estimate.devices[..] else { panic!("{estimate:?}") };
    assert_eq!((estimate.context, cpu.device.as_str()), (256, "cpu"));
    // The norms' vectors are not counted.
    assert!((file_bytes * 9 / 10..=file_bytes).contains(&cpu.weight_bytes), "{cpu:?} against {file_bytes}");
    let f16_bytes = 4 * 256 * numbers_per_token * 2;
    assert!((f16_bytes..=f16_bytes * 5 / 4).contains(&cpu.kv_cache_bytes), "{cpu:?} against {f16_bytes}");
}

#[test]
fn an_estimate_shortens_the_context_or_refuses_when_the_memory_is_short() {
    let one_sequence = || on_cpu().sequences(1);
    let whole = estimate(one_sequence(), "qwen3").unwrap();
    let cpu = &whole.devices[0];
    let capped = |bytes| estimate(one_sequence().max_memory(Device::Cpu, bytes), "qwen3");
    assert_eq!(capped(cpu.total_bytes()).unwrap().context, whole.context);
    assert_eq!(capped(cpu.total_bytes() - cpu.kv_cache_bytes / 2).unwrap().context, whole.context / 2);
    assert!(capped(cpu.weight_bytes / 2).unwrap_err().to_string().contains("--max-memory"));
}

#[test]
fn a_model_in_a_budget_takes_what_was_estimated_and_answers_as_it_would_alone() {
    // These have full attention, a sliding window and a recurrent state.
    for family in ["qwen3", "gemma3", "qwen3_5"] {
        let shared = load(on_cpu().budget(&MemoryBudget::new()), family);
        let alone = load(on_cpu(), family);
        assert_eq!(shared.memory().devices[0].total_bytes(), total_bytes(family), "{family}");
        assert_eq!((shared.context(), shared.notes()), (alone.context(), alone.notes()), "{family}");
        let answer = |model: &Model| all_tokens(model.complete("The ferry", &warm(20)).unwrap());
        assert_eq!(answer(&shared), answer(&alone), "{family}");
    }
}

#[test]
fn a_cap_holds_for_all_models_of_a_budget_together() {
    let budget = MemoryBudget::new();
    let cap = total_bytes("qwen3") * 5 / 2;
    let try_load = || on_cpu().max_memory(Device::Cpu, cap).budget(&budget).load(fixture("hf/qwen3"));
    let first = try_load().unwrap();
    let second = try_load().unwrap();
    let error = try_load().unwrap_err();
    assert_eq!((error.kind(), error.is_crowded_out()), (ErrorKind::OutOfMemory, true));
    assert!(first.is_in_the_way_of(&error) && second.is_in_the_way_of(&error));
    assert!(!load(on_cpu(), "qwen3").is_in_the_way_of(&error));

    // A generation keeps its model, and with it the model's share.
    let generation = first.complete("Hello", &warm(4)).unwrap();
    drop(first);
    assert!(try_load().is_err());
    drop(generation);
    assert!(try_load().is_ok());
}

#[test]
fn a_model_that_reads_its_file_keeps_to_its_cap_and_fills_the_budget() {
    let budget = MemoryBudget::new();
    let one_sequence = || on_cpu().sequences(1);
    let whole = estimate(one_sequence(), "qwen3_moe").unwrap().devices.remove(0);
    let cap = whole.total_bytes() - whole.weight_bytes / 2;
    let try_load = || one_sequence().max_memory(Device::Cpu, cap).budget(&budget).load(fixture("hf/qwen3_moe"));
    let capped = try_load().unwrap();
    let cpu = &capped.memory().devices[0];
    assert!(cpu.file_bytes > 0 && cpu.total_bytes() <= cap, "{cpu:?}");
    assert!(capped.is_in_the_way_of(&try_load().unwrap_err()));
}
