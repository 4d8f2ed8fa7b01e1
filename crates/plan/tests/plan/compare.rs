//! `Plan::first_difference`, which says whether two files hold the same model.

use crate::support::*;
use lowbeam_codec::{Codec, Matrix, Tensor};
use lowbeam_plan::{Activation, Attention, HeadOrder, Norm, Plan, Rope, Section, Value};

/// What can differ between two readings of a small model.
#[derive(Clone, Copy)]
struct Settings {
    norm_weight: f32,
    epsilon: f32,
    rope_frequency: f32,
    window: Option<usize>,
    last_op: fn(&mut TestModel, Value) -> Value,
}

const USUAL: Settings =
    Settings { norm_weight: 0.01, epsilon: 1e-6, rope_frequency: 1e-4, window: None, last_op: TestModel::silu };

fn build(settings: Settings) -> Plan {
    plan_of(|model, x| {
        model.builder.begin(Section::Layer(0)).unwrap();
        let weight = vec![settings.norm_weight; HIDDEN_SIZE].into();
        let normed = model.builder.norm(x, Norm { weight, epsilon: settings.epsilon, ..rms_norm(1) }).unwrap();
        let rope = Rope { frequencies: [1.0, settings.rope_frequency].into(), ..rope(2) };
        let rotated = model.builder.rope(normed, rope).unwrap();
        model.builder.begin(Section::Layer(1)).unwrap();
        let attended = model.attention(rotated, Attention { window: settings.window, ..ATTENTION });
        (settings.last_op)(model, attended)
    })
}

fn difference(settings: Settings) -> Option<String> {
    build(USUAL).first_difference(&build(settings))
}

#[test]
fn a_changed_setting_norm_weight_or_op_is_named_with_its_layer() {
    let gelu = |model: &mut TestModel, x| model.builder.activate(x, Activation::GeluTanh).unwrap();
    let changes = [
        (Settings { epsilon: 1e-5, ..USUAL }, "the Norm op of Layer(0) differs"),
        // This is a norm weight to which 1 has been added twice.
        (Settings { norm_weight: 1.01, ..USUAL }, "the Norm op of Layer(0) differs"),
        (Settings { norm_weight: 0.0101, ..USUAL }, "the Norm op of Layer(0) differs"),
        (Settings { rope_frequency: 1.001e-4, ..USUAL }, "the Rope op of Layer(0) differs"),
        (Settings { window: Some(4), ..USUAL }, "the Attention op of Layer(1) differs"),
        (Settings { last_op: gelu, ..USUAL }, "the Activate op of Layer(1) differs"),
        (Settings { last_op: TestModel::norm, ..USUAL }, "the Activate op of Layer(1) differs"),
        (Settings { epsilon: 1e-5, window: Some(4), ..USUAL }, "the Norm op of Layer(0) differs"),
    ];
    for (settings, expected) in changes {
        assert_eq!(difference(settings).as_deref(), Some(expected));
    }
}

#[test]
fn rounding_is_no_difference() {
    assert_eq!(difference(USUAL), None);
    assert_eq!(difference(Settings { rope_frequency: USUAL.rope_frequency.next_up(), ..USUAL }), None);
    // A format that stores the weight less 1 loses its low bits.
    let stored_less_one = (USUAL.norm_weight - 1.0) + 1.0;
    assert_ne!(stored_less_one, USUAL.norm_weight);
    assert_eq!(difference(Settings { norm_weight: stored_less_one, ..USUAL }), None);
}

#[test]
fn other_numbers_in_the_matrices_are_no_difference() {
    let plan = hybrid_model();
    let mut quantised = plan.clone();
    let other_matrix = |old: &Matrix, _| Tensor::random(old.name(), Codec::F16, old.rows(), old.cols(), 0)?.matrix();
    quantised.map_weights(other_matrix).unwrap();
    assert_eq!(plan.first_difference(&quantised), None);
}

#[test]
fn the_order_of_a_delta_nets_heads_is_no_difference() {
    let with_order = |order| {
        plan_of(|model, x| {
            let qkv = model.linear(x, 4 * HEAD_DIM);
            let gates = model.linear(x, 2);
            model.builder.delta(qkv, gates, gates, delta_rule(order)).unwrap()
        })
    };
    assert_eq!(with_order(HeadOrder::Grouped).first_difference(&with_order(HeadOrder::Tiled)), None);
}

#[test]
fn a_missing_layer_or_mtp_head_is_a_difference() {
    let one_layer = model(&[LLAMA_LAYER]);
    let difference = model(&[LLAMA_LAYER; 2]).first_difference(&one_layer);
    assert_eq!(difference.as_deref(), Some("the Norm op of Layer(1) differs"));
    let difference = model_with_mtp_head().first_difference(&one_layer).unwrap();
    assert!(difference.contains("ops in place of"), "{difference}");
}
