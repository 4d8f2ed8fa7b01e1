//! What skills add to a step's launches.

use crate::support::*;
use lowbeam_codec::{Codec, Matrix};
use lowbeam_gpu::Launch;
use lowbeam_plan::{Adapter, Plan, Skill, Step, WeightId, WeightRole};

const RANK: usize = 8;

/// LoRA adapters for the layers' projections whose names contain `part`.
fn lora(plan: &Plan, part: &str) -> Skill {
    let mut adapters = std::collections::BTreeMap::new();
    for (index, matrix) in plan.weights().iter().enumerate() {
        if matrix.name().contains("_proj") && matrix.name().contains(part) {
            let down = random_matrix(Codec::F16, RANK, matrix.cols());
            let up = random_matrix(Codec::F16, matrix.rows(), RANK);
            adapters.insert(WeightId(index), Adapter { down, up, scale: 1.0 });
        }
    }
    Skill::new(plan, plan, adapters).unwrap()
}

/// Gives each span of a step the skill in a slot, or none for 0.
fn with_skills(mut step: Step, slots: &[u32]) -> Step {
    for (span, &slot) in step.spans.iter_mut().zip(slots) {
        span.skill = slot;
    }
    step
}

/// At prefill `prepare` comes between the two, so that it can run beside `shrink`.
#[test]
fn lora_launches_shrink_and_expand_before_each_adapted_matmul() {
    let plan = tiny("qwen3");
    let first_layer = layer(&plan, 0);
    for target in [CUDA, WGSL] {
        let mut loaded = Loaded::new(&first_layer, target);
        loaded.add_skill(1, &lora(&plan, "self_attn").for_partition(&first_layer));
        assert_eq!(
            loaded.layer_kernels(&with_skills(decode(), &[1])),
            "shrink expand gemv attention shrink expand gemv gemv gemv"
        );
        assert_eq!(
            loaded.layer_kernels(&with_skills(prefill(), &[1])),
            "shrink prepare expand gemm store_kv attention shrink prepare expand gemm prepare gemm prepare gemm"
        );
    }
}

#[test]
fn lora_adds_only_its_own_launches() {
    for family in ["qwen3", "qwen3_moe", "qwen3_5"] {
        let plan = tiny(family);
        for target in [CUDA, WGSL] {
            let mut loaded = Loaded::new(&plan, target);
            loaded.add_skill(1, &lora(&plan, ""));
            for step in [decode(), step(3, 1, 20), prefill()] {
                let plain = loaded.kernels(&step);
                let mut adapted = loaded.kernels(&with_skills(step, &[1]));
                assert!(adapted.len() > plain.len(), "{family}");
                adapted.retain(|kernel| !["shrink", "expand"].contains(kernel));
                assert_eq!(adapted, plain, "{family}");
            }
        }
    }
}

#[test]
fn a_loaded_skill_changes_no_launch_of_a_step_that_does_not_use_it() {
    let plan = tiny("qwen3");
    let contents = |launch: Launch| (launch.spec, launch.grid, launch.args);
    for target in [CUDA, WGSL] {
        let mut loaded = Loaded::new(&plan, target);
        let before: Vec<_> = loaded.launches(&decode()).into_iter().map(contents).collect();
        loaded.add_skill(1, &lora(&plan, ""));
        let after: Vec<_> = loaded.launches(&decode()).into_iter().map(contents).collect();
        assert_eq!(after, before);
        assert!(!loaded.key(&decode()).has_skills());
    }
}

#[test]
fn any_mix_of_lora_adapters_shares_one_graph() {
    let plan = tiny("qwen3");
    let mut loaded = Loaded::new(&plan, CUDA);
    loaded.add_skill(1, &lora(&plan, "self_attn"));
    loaded.add_skill(2, &lora(&plan, "mlp"));
    let key = |slots: [u32; 3]| loaded.key(&with_skills(step(3, 1, 20), &slots));
    assert_eq!(key([1, 1, 1]), key([2, 0, 1]));
    assert_ne!(key([1, 1, 1]), key([0, 0, 0]));
}

#[test]
fn replaced_weights_repeat_only_their_own_stage_for_each_run_of_spans() {
    let plan = tiny("qwen3");
    let mut changed = plan.clone();
    let replace_down = |matrix: &Matrix, _: WeightRole| {
        let is_down = matrix.name().contains("down_proj");
        Ok(if is_down { random_matrix(Codec::Q8_0, matrix.rows(), matrix.cols()) } else { matrix.clone() })
    };
    changed.map_weights(replace_down).unwrap();
    let first_layer = layer(&plan, 0);
    let skill = Skill::new(&plan, &changed, Default::default()).unwrap().for_partition(&first_layer);
    for target in [CUDA, WGSL] {
        let mut loaded = Loaded::new(&first_layer, target);
        loaded.add_skill(1, &skill);
        let launched = |slots: [u32; 3]| loaded.layer_kernels(&with_skills(step(3, 1, 20), &slots));
        // WGSL takes a GEMM for several rows. Here only the number of matmuls matters.
        let kernels = |slots: [u32; 3]| launched(slots).replace("prepare gemm", "gemv");
        assert_eq!(kernels([1, 1, 1]), "gemv attention gemv gemv gemv");
        assert_eq!(kernels([1, 1, 0]), "gemv attention gemv gemv gemv gemv");
        assert_eq!(kernels([1, 0, 1]), "gemv attention gemv gemv gemv gemv gemv");
    }
}
