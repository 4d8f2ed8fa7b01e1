use crate::*;
use lowbeam_place::{Split, arrange};
use lowbeam_plan::{Backend, Op};

fn at_each_layer(plan: &Plan, members: [Member; 2]) -> impl Iterator<Item = Split> {
    let layers = plan.nodes().iter().filter(|node| matches!(node.op, Op::Attention { .. } | Op::Delta { .. })).count();
    (0..=layers).map(move |first| {
        arrange(plan, CAPACITY, members.to_vec(), &Wishes { layers: Some(vec![first]), ..WISHES }).unwrap()
    })
}

#[test]
fn a_change_of_device_at_every_stage_changes_no_bit() {
    let split = Split::in_turn(vec![cpu(), cpu(), cpu()]);
    each_case(&["fused", "experts", "model", "8-bit cache, both", "skills"], |case| {
        case.check_same_bits([&split, cpu().backend.as_ref()])
    });
    lowbeam_diagnostics::conformance::check_steps(&split).unwrap();
}

#[test]
fn every_fixture_gives_its_record_when_split_at_each_layer() {
    each_fixture(&[""], |fixture, plan, tolerance| {
        let whole = fixture.check(plan, cpu().backend.as_ref(), tolerance);
        for split in at_each_layer(plan, [cpu(), cpu()]) {
            assert!(
                split.members().len() == 2 && fixture.check(plan, &split, tolerance) == whole,
                "{}",
                split.describe()
            );
        }
    });
}

#[test]
fn a_gpu_shares_a_model_with_the_cpu_and_with_itself() {
    let Some(gpu) = gpu() else { return };
    each_fixture(KINDS, |fixture, plan, tolerance| {
        for members in [[gpu.clone(), cpu()], [cpu(), gpu.clone()], [gpu.clone(), gpu.clone()]] {
            at_each_layer(plan, members).for_each(|split| drop(fixture.check(plan, &split, tolerance)));
        }
    });
    let split = Split::in_turn(vec![gpu.clone(), gpu, cpu()]);
    each_case(&["skills of both kinds of model qwen3_5", "experts [Bf16]"], |case| {
        case.check_briefly(&split).map(drop)
    });
    lowbeam_diagnostics::conformance::check_steps(&split).unwrap();
}

#[test]
fn experts_run_on_the_cpu_beside_their_layers_on_a_gpu() {
    let Some(gpu) = gpu() else { return };
    each_fixture(&["hf/qwen3_moe_sharded", "hf/qwen3_5_moe"], |fixture, plan, tolerance| {
        let split =
            arrange(plan, CAPACITY, vec![gpu.clone(), cpu()], &Wishes { experts_on_host: true, ..WISHES }).unwrap();
        assert!(split.describe().contains("the embedding, the experts of layer"), "{}", split.describe());
        fixture.check(plan, &split, tolerance);
    });
}
