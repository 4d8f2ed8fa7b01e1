//! Pipeline splits, which must compute what one device does.

use crate::support::*;
use lowbeam_diagnostics::conformance::check_steps;
use lowbeam_place::{Member, Split, Wishes, arrange};
use lowbeam_plan::{Activation, Backend, Builder, Plan, Step};

/// The splits that give the first member from none to all of the layers.
fn at_each_layer(plan: &Plan, members: [Member; 2]) -> impl Iterator<Item = Split> {
    (0..=plan.layer_count()).map(move |first_layers| {
        arrange(plan, CAPACITY, members.to_vec(), &Wishes { layers: Some(vec![first_layers]), ..WISHES }).unwrap()
    })
}

#[test]
fn a_change_of_device_at_every_stage_changes_no_bit() {
    let split = Split::in_turn(vec![cpu(), cpu(), cpu()]);
    let kinds = ["fused", "experts", "model", "8-bit cache, both", "skills", "unfused", "rope", "named", "streams"];
    let attention = ["attention whose queries rotate", "attention of 2 layers", "attention of 3 layers", "images"];
    each_case(&[&kinds[..], &attention].concat(), |case| case.check_same_bits([&split, cpu().backend.as_ref()]));
    check_steps(&split).unwrap();
}

#[test]
fn the_host_writes_and_reads_named_values_as_on_one_device() {
    let mut builder = Builder::default();
    let input = builder.input("x", 2).unwrap();
    let doubled = builder.activate(input, Activation::Scale(2.0)).unwrap();
    builder.output("x", input).unwrap();
    builder.output("doubled", doubled).unwrap();
    let logits = builder.gather(doubled).unwrap();
    let plan = builder.finish(logits).unwrap();
    let mut executor = Split::in_turn(vec![cpu(), cpu()]).compile(&plan, CAPACITY).unwrap();
    let mut step = Step::default();
    step.push(&[0, 0], 0, [&[]; 2], 0, 1);

    let error = executor.submit(&step).unwrap_err().to_string();
    assert!(error.contains("has not been written"), "{error}");

    executor.write(input, &[1.0, 2.0, 3.0, 4.0]).unwrap();
    executor.submit(&step).unwrap();
    let mut read = |value, len| {
        let mut numbers = vec![0.0; len];
        executor.read(value, &mut numbers).map(|()| numbers)
    };
    assert_eq!(read(doubled, 2).unwrap(), [2.0, 4.0]);
    assert_eq!(read(doubled, 4).unwrap(), [2.0, 4.0, 6.0, 8.0]);
    assert_eq!(read(input, 4).unwrap(), [1.0, 2.0, 3.0, 4.0]);
    assert!(read(doubled, 6).is_err());
}

#[test]
fn every_fixture_gives_its_record_when_split_at_each_layer() {
    each_fixture(ALL_FIXTURES, |fixture, plan, tolerance| {
        let on_one_device = fixture.check(plan, cpu().backend.as_ref(), tolerance);
        for split in at_each_layer(plan, [cpu(), cpu()]) {
            assert_eq!(split.members().len(), 2, "{}", split.describe());
            assert!(fixture.check(plan, &split, tolerance) == on_one_device, "{}", split.describe());
        }
    });
}

#[test]
fn a_gpu_shares_a_model_with_the_cpu_and_with_itself() {
    let Some(gpu) = gpu() else { return };
    each_fixture(GPU_FIXTURES, |fixture, plan, tolerance| {
        for members in [[gpu.clone(), cpu()], [cpu(), gpu.clone()], [gpu.clone(), gpu.clone()]] {
            for split in at_each_layer(plan, members) {
                fixture.check(plan, &split, tolerance);
            }
        }
    });
    let split = Split::in_turn(vec![gpu.clone(), gpu, cpu()]);
    let chosen =
        ["skills of both kinds of model qwen3_5", "experts [Bf16]", "attention of 3 layers", "named", "images in the"];
    each_case(&chosen, |case| case.check_briefly(&split));
    check_steps(&split).unwrap();
}

#[test]
fn experts_run_on_the_cpu_beside_their_layers_on_a_gpu() {
    let Some(gpu) = gpu() else { return };
    each_fixture(&["hf/qwen3_moe_sharded", "hf/qwen3_5_moe"], |fixture, plan, tolerance| {
        let split = experts_on_cpu(plan, &gpu);
        assert!(split.describe().contains("the embedding, the experts of layer"), "{}", split.describe());
        fixture.check(plan, &split, tolerance);
    });
}
