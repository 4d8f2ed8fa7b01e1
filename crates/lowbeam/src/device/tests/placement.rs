//! Where published models go on the machines that people own. Sizes are the megabytes that are free.
//!
//! With their KV caches, the 8B takes about 5,400 MB, and the 27B and the 30B-A3B about 18,000.

use super::mock::{MB, MockMachine, auto, discrete, integrated, of_unknown_size, on};
use crate::device::{Placement, PrefillDevice};

const SMALL: &str = "qwen3-0.6b";
const DENSE_8B: &str = "qwen3-8b";
const DENSE_27B: &str = "qwen3.8-27b";
const MOE_30B: &str = "qwen3-30b-a3b";

#[test]
fn auto_places_each_model_on_each_machine() {
    // An NVIDIA card is there both through CUDA and through wgpu.
    let windows_nvidia = MockMachine::new(26_000, [discrete("cuda:0", 7000), discrete("wgpu:0", 7000)]);
    let windows_amd = MockMachine::new(26_000, [discrete("wgpu:0", 7000)]);
    let laptop = MockMachine::new(26_000, [discrete("wgpu:0", 3500), integrated("wgpu:1", 16_000, 2.0)]);
    let two_cards = MockMachine::new(26_000, [discrete("cuda:0", 11_000), discrete("cuda:1", 11_000)]);
    let mac_8 = MockMachine::new(5000, [integrated("wgpu:0", 5000, 3.0)]);
    let mac_16 = MockMachine::new(12_500, [integrated("wgpu:0", 11_000, 3.0)]);
    let mac_24 = MockMachine::new(20_000, [integrated("wgpu:0", 16_000, 3.0)]);
    let jetson = MockMachine::new(6500, [integrated("cuda:0", 6500, 5.0), integrated("wgpu:0", 6500, 3.0)]);
    // The firmware has set most of this machine's memory aside for its GPU.
    let large_apu = MockMachine::new(8000, [integrated("wgpu:0", 48_000, 3.0)]);

    let table = [
        (&windows_nvidia, DENSE_8B, "cuda:0"),
        (&windows_nvidia, DENSE_27B, "cuda:0 with layers 0 to 24; cpu with the embedding, layers 25 to 63, the head"),
        (&windows_amd, DENSE_27B, "wgpu:0 with layers 0 to 24; cpu with the embedding, layers 25 to 63, the head"),
        (
            &windows_amd,
            MOE_30B,
            "wgpu:0 with layers 0 to 47, the head; cpu with the embedding, the experts of layers 15 to 47",
        ),
        (&laptop, SMALL, "wgpu:0"),
        (&laptop, DENSE_8B, "wgpu:0 with layers 0 to 24; cpu with the embedding, layers 25 to 35, the head"),
        (&two_cards, DENSE_8B, "cuda:0"),
        (&two_cards, DENSE_27B, "cuda:0 with the embedding, layers 0 to 31; cuda:1 with layers 32 to 63, the head"),
        (&mac_8, SMALL, "wgpu:0"),
        // This fits only with a shorter KV cache.
        (&mac_8, DENSE_8B, "wgpu:0"),
        (&mac_16, DENSE_8B, "wgpu:0"),
        // Neither both devices together nor the CPU have room, but only the CPU's memory can be swapped out.
        (&mac_16, DENSE_27B, "cpu"),
        (&mac_24, DENSE_27B, "wgpu:0 with layers 0 to 59; cpu with the embedding, layers 60 to 63, the head"),
        (
            &mac_24,
            MOE_30B,
            "wgpu:0 with layers 0 to 47, the head; cpu with the embedding, the experts of layers 40 to 47",
        ),
        (&jetson, DENSE_8B, "cuda:0"),
        (&jetson, MOE_30B, "cpu"),
        (&large_apu, DENSE_27B, "wgpu:0"),
    ];
    let found = table.map(|(machine, shape, _)| machine.load(shape, &auto()).unwrap().description);
    assert_eq!(found, table.map(|(_, _, expected)| expected));
}

#[test]
fn unified_memory_is_not_counted_twice() {
    let mac = MockMachine::new(12_500, [integrated("wgpu:0", 11_000, 3.0)]);
    let error = mac.load(DENSE_27B, &on("wgpu,cpu", &[])).err().unwrap().to_string();
    assert!(error.contains("but wgpu:0 and cpu share 12") && error.contains("smaller model"), "{error}");
    let notes = mac.load(DENSE_27B, &auto()).unwrap().notes;
    assert!(notes[0].starts_with("passed over a GPU") && notes[0].contains("share"), "{notes:?}");

    // Each device reports room for 100 MB of KV cache.
    let halves = Placement { layers: Some(vec![14]), ..on("wgpu,cpu", &[]) };
    assert_eq!(mac.load(SMALL, &halves).unwrap().cache_room, Some(100 * MB));
    let desktop = MockMachine::new(12_500, [discrete("wgpu:0", 11_000)]);
    assert_eq!(desktop.load(SMALL, &halves).unwrap().cache_room, Some(200 * MB));
}

#[test]
fn by_default_only_a_gpu_with_its_own_memory_prefills_the_cpus_layers() {
    let by_default = Placement { prefill: PrefillDevice::Unset, ..auto() };
    let tries_prefill = |gpu| {
        let placed = MockMachine::new(20_000, [gpu]).load(DENSE_8B, &by_default).unwrap();
        placed.description.contains("prefill")
    };
    assert!(tries_prefill(discrete("wgpu:0", 4000)));
    assert!(!tries_prefill(integrated("wgpu:0", 4000, 3.0)));
}

#[test]
fn a_gpu_of_unknown_size_gets_layers_only_on_the_users_word() {
    let machine = MockMachine::new(26_000, [of_unknown_size("wgpu:0"), of_unknown_size("wgpu:1")]);
    let load = |shape, placement| machine.load(shape, &placement).unwrap();
    for placement in [auto(), on("wgpu,cpu", &[])] {
        let placed = load(SMALL, placement);
        assert_eq!(placed.description, "cpu");
        assert!(placed.notes[0].contains("wgpu:0 does not tell its size: give that as in --max-memory wgpu:0="));
    }
    let error = machine.load(SMALL, &on("wgpu:0,wgpu:1", &[])).err().unwrap().to_string();
    assert!(error.contains("wgpu:1 does not tell its size"), "{error}");

    assert_eq!(load(DENSE_27B, on("wgpu", &[])).description, "wgpu:0");
    assert_eq!(load(SMALL, on("auto", &[("auto", 2000)])).description, "wgpu:0");
    let only_first_is_capped = load(DENSE_8B, on("auto", &[("wgpu:0", 2000)])).description;
    assert!(only_first_is_capped.starts_with("wgpu:0 with") && !only_first_is_capped.contains("wgpu:1"));
    let by_layers = load(SMALL, Placement { layers: Some(vec![5]), ..on("wgpu,cpu", &[]) });
    assert!(by_layers.description.starts_with("wgpu:0 with layers 0 to 4;") && by_layers.notes.is_empty());
    let without_experts = load(MOE_30B, Placement { experts_on_cpu: true, ..on("wgpu", &[]) });
    assert!(without_experts.description.starts_with("wgpu:0 with layers 0 to 47"));
}
