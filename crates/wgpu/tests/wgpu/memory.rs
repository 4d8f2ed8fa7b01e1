//! The device knows its size, and the KV cache gets all that a model leaves.

use crate::support::{SMALL_CAPACITY, decode, open, private_options};
use lowbeam_codec::Codec;
use lowbeam_plan::{Backend, CacheKind, Capacity};

const CAP_BYTES: usize = 24 << 20;
/// The buffers that a cap does not count, such as those of the kernels' arguments.
const UNCOUNTED_BYTES: usize = 64 << 10;

#[test]
fn the_size_is_known_and_a_cap_lowers_it() {
    let Some(wgpu) = open(private_options()) else { return };
    let free_bytes = wgpu.free_memory(None).unwrap();
    assert!((CAP_BYTES..wgpu.report().budget_bytes.unwrap()).contains(&free_bytes));
    assert!((CAP_BYTES / 2..CAP_BYTES).contains(&wgpu.free_memory(Some(CAP_BYTES)).unwrap()));
}

#[test]
fn pages_and_states_fill_what_a_cap_leaves_and_keep_their_contents() {
    let Some(wgpu) = open(private_options()) else { return };
    let memory = &wgpu.device().memory;
    let plan = lowbeam_models::random_tiny("qwen3_5", Codec::Q4_0).unwrap().plan;
    let expected_logits = {
        let mut executor = wgpu.compile(&plan, SMALL_CAPACITY).unwrap();
        decode(executor.as_mut(), 1, 0).unwrap();
        decode(executor.as_mut(), 2, 1).unwrap()
    };

    let capacity = Capacity { pages: 10_000, slots: 10_000, ..SMALL_CAPACITY };
    let mut executor = wgpu.compile(&plan.with_memory_cap(Some(CAP_BYTES)), capacity).unwrap();
    let cache = executor.cache_memory();
    let room = cache.room.unwrap();
    assert!(room + memory.allocated_bytes() >= CAP_BYTES - UNCOUNTED_BYTES, "{room}");
    decode(executor.as_mut(), 1, 0).unwrap();

    // The pages get spare ones as they grow, which they must give up for the states.
    for kind in [CacheKind::Page, CacheKind::Slot] {
        for number in 0..room / 2 / cache.bytes(kind) {
            executor.allocate(kind, number as u32).unwrap();
            assert!(memory.allocated_bytes() <= CAP_BYTES + UNCOUNTED_BYTES, "{kind:?} {number}");
        }
    }
    assert_eq!(decode(executor.as_mut(), 2, 1).unwrap(), expected_logits);
}
