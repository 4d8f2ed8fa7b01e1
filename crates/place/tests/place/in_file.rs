//! Weights that stay in their file, which must give the bits of those in memory.

use crate::support::*;
use lowbeam_codec::Codec;
use lowbeam_place::{Member, Split, Wishes, arrange};
use lowbeam_plan::{Backend, Plan};

/// A host with no free memory leaves all that it can in the file.
const NO_MEMORY: Wishes = Wishes { host_memory: Some(0), ..WISHES };

fn on_cpu(plan: &Plan, cap: Option<usize>, wishes: &Wishes) -> Split {
    arrange(plan, CAPACITY, vec![Member { cap, ..cpu() }], wishes).unwrap()
}

#[test]
fn every_fixture_keeps_its_bits() {
    let with_experts = std::cell::Cell::new(0);
    each_fixture(ALL_FIXTURES, |fixture, plan, tolerance| {
        let split = on_cpu(plan, None, &NO_MEMORY);
        if split.reads_from_file() {
            let in_memory = fixture.check(plan, cpu().backend.as_ref(), tolerance);
            assert!(fixture.check(plan, &split, tolerance) == in_memory, "{:?}", fixture.path);
            // This cap leaves an expert cache that is too small for all that the steps use.
            let wishes = Wishes { cache_tokens: 0, ..WISHES };
            let needs = split.footprints(plan, CAPACITY)[0];
            let cached = on_cpu(plan, Some(needs.fixed_bytes() + needs.file_bytes / 2), &wishes);
            assert!(fixture.check(plan, &cached, tolerance) == in_memory, "{:?}", fixture.path);
            with_experts.set(with_experts.get() + usize::from(split.describe().contains("the experts of")));
        }
    });
    assert!(with_experts.get() >= 20, "only {} fixtures left experts in their file", with_experts.get());
}

#[test]
fn a_smaller_cap_leaves_the_embedding_and_then_one_layer_after_another() {
    each_fixture(&["hf/qwen3_5_moe"], |_, plan, _| {
        let wishes = Wishes { cache_tokens: 64, ..WISHES };
        let whole = on_cpu(plan, None, &wishes).footprints(plan, CAPACITY)[0];
        let mut endings = Vec::new();
        for cap in (whole.scratch_bytes..whole.scratch_bytes + 4 * whole.weight_bytes).rev().step_by(4096) {
            let split = on_cpu(plan, Some(cap), &wishes);
            let footprint = split.footprints(plan, CAPACITY)[0];
            assert_eq!(footprint.weight_bytes + footprint.file_bytes, whole.weight_bytes);
            let ending = split.describe().split_once(')').unwrap().1.to_owned();
            assert!(footprint.fixed_bytes() <= cap || ending.contains("layers 0 to 2"), "{ending}");
            endings.push(ending);
        }
        endings.dedup();
        let expected = [
            "",
            ", reading the embedding from the file",
            ", reading the embedding and the experts of layer 2 from the file",
            ", reading the embedding and the experts of layers 1 to 2 from the file",
            ", reading the embedding and the experts of layers 0 to 2 from the file",
        ];
        assert_eq!(endings, expected);
    });
}

#[test]
fn weights_that_are_made_while_loading_stay_in_memory() {
    let plan = lowbeam_models::random("qwen3-30b-a3b", Codec::Q4_0).unwrap().plan;
    assert!(!on_cpu(&plan, None, &NO_MEMORY).reads_from_file());
}

#[test]
fn a_capped_cpu_beside_a_gpu_reads_its_experts_from_the_file() {
    let Some(gpu) = gpu() else { return };
    each_fixture(&["hf/qwen3_5_moe"], |fixture, plan, tolerance| {
        let in_memory = experts_on_cpu(plan, &gpu);
        let needs = in_memory.footprints(plan, CAPACITY)[1];
        let capped = Member { cap: Some(needs.scratch_bytes + needs.weight_bytes / 2), ..cpu() };
        let wishes = Wishes { experts_on_host: true, ..WISHES };
        let split = arrange(plan, CAPACITY, vec![gpu.clone(), capped], &wishes).unwrap();
        assert!(split.describe().contains("reading the embedding and the experts of"), "{}", split.describe());
        assert!(fixture.check(plan, &split, tolerance) == fixture.check(plan, &in_memory, tolerance));
    });
}
