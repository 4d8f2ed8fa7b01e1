//! What the builder records: the section of each op, the role of each matrix, and the host's inputs and outputs.

use crate::support::*;
use lowbeam_codec::Codec;
use lowbeam_plan::{Op, Plan, Section, Value, WeightId, WeightRole};

fn sections(plan: &Plan) -> Vec<Section> {
    let mut sections: Vec<Section> = plan.nodes().iter().map(|node| node.section).collect();
    sections.dedup();
    sections
}

fn role_count(plan: &Plan, role: WeightRole) -> usize {
    (0..plan.weights().len()).filter(|&index| plan.role(WeightId(index)) == role).count()
}

#[test]
fn an_mtp_head_is_a_section_after_the_logits_and_no_layer() {
    let plan = model_with_mtp_head();
    assert_eq!(sections(&plan), [Section::Embedding, Section::Layer(0), Section::LmHead, Section::MtpHead]);
    assert_eq!(plan.layer_count(), 1);
    assert_eq!(plan.section(plan.output()), Section::LmHead);
    for value in (0..plan.nodes().len()).map(Value) {
        assert_eq!(plan.runs(value, true), plan.section(value) == Section::MtpHead);
        assert_ne!(plan.runs(value, true), plan.runs(value, false));
    }
}

#[test]
fn sections_cannot_go_back() {
    let mut model = TestModel::default();
    model.builder.begin(Section::Layer(1)).unwrap();
    assert!(model.builder.begin(Section::Layer(0)).is_err());
    model.builder.begin(Section::LmHead).unwrap();
    assert!(model.builder.begin(Section::Layer(2)).is_err());
}

#[test]
fn every_family_has_its_sections_in_order_with_one_mixer_in_each_layer() {
    for family in lowbeam_models::TINY_FAMILIES {
        let plan = lowbeam_models::random_tiny(family, Codec::F16).unwrap().plan;
        let layers: Vec<Section> = (0..plan.layer_count()).map(Section::Layer).collect();
        let mut expected = [&[Section::Embedding], &layers[..], &[Section::LmHead]].concat();
        expected.extend(plan.mtp_head().map(|_| Section::MtpHead));
        assert_eq!(sections(&plan), expected, "{family}");

        let nodes = plan.model_nodes().iter();
        // A convolution is a mixer by itself, or a part of one.
        let mut mixers: Vec<_> = nodes.filter(|node| node.op.state().is_some()).collect();
        mixers.retain(|node| !matches!(node.op, Op::SelectBlocks { .. } | Op::NgramEmbed { .. }));
        mixers.dedup_by(|next, node| next.section == node.section && matches!(node.op, Op::Conv { .. }));
        // Nemotron-H gives each feed-forward network a layer of its own, which is the second of its tiny models.
        let mut mixer_layers = layers;
        mixer_layers.retain(|layer| !family.starts_with("nemotron_h") || *layer != Section::Layer(1));
        assert_eq!(mixers.iter().map(|node| node.section).collect::<Vec<_>>(), mixer_layers, "{family}");
    }
}

/// Quantisation goes by the roles, so a matrix that feeds a router or a recurrent state must be marked as such.
#[test]
fn every_family_gives_its_matrices_the_roles_that_their_readers_need() {
    for family in lowbeam_models::TINY_FAMILIES {
        let plan = lowbeam_models::random_tiny(family, Codec::F16).unwrap().plan;
        let role_of = |value: Value| plan.role(plan.nodes()[value.0].op.weights()[0]);
        for node in plan.nodes() {
            match node.op {
                Op::Route { scores, .. } => assert_eq!(role_of(scores), WeightRole::Router, "{family}"),
                // The gated input of a short convolution leaves its state within a few tokens.
                Op::Conv { x, .. } if plan.nodes()[x.0].op.is_matmul() => {
                    assert_eq!(role_of(x), WeightRole::RecurrentInput, "{family}");
                }
                Op::Delta { a, b, .. } => assert_eq!([role_of(a), role_of(b)], [WeightRole::ScalarGate; 2], "{family}"),
                _ => {}
            }
        }
        assert_eq!(role_of(Value(0)), WeightRole::TokenEmbedding, "{family}");
        assert!(role_count(&plan, WeightRole::LmHead) <= 1, "{family}");
    }
}

#[test]
fn a_matrix_keeps_its_role_and_canonical_name_through_a_cut_or_a_replacement() {
    let mut plan = model(&[MOE_LAYER]);
    let is_router = |id: &WeightId| plan.role(*id) == WeightRole::Router;
    let scores = Value(plan.nodes().iter().position(|node| node.op.weights().iter().any(is_router)).unwrap());
    let router = plan.nodes()[scores.0].op.weights()[0];
    let canonical_name = format!("canonical {}", plan.weights()[router.0].name());
    let assert_last_is_router = |plan: &Plan| {
        let last = WeightId(plan.weights().len() - 1);
        assert_eq!(plan.role(last), WeightRole::Router);
        assert_eq!(plan.canonical_name(last), canonical_name);
    };

    assert_last_is_router(&plan.cut(None, scores, None).unwrap());
    plan.replace_weight(scores, plan.weights()[router.0].clone()).unwrap();
    assert_last_is_router(&plan);
    assert_eq!(role_count(&plan, WeightRole::Router), 2);
}

#[test]
fn inputs_and_outputs_are_found_by_names_that_must_differ() {
    let plan = plan_of(|model, x| {
        let image = model.builder.input("image", HIDDEN_SIZE).unwrap();
        assert!(model.builder.input("image", HIDDEN_SIZE).is_err());
        let sum = model.add(x, image);
        model.builder.output("sum", sum).unwrap();
        assert!(model.builder.output("sum", x).is_err());
        sum
    });
    assert_eq!(plan.named_inputs().collect::<Vec<_>>(), [("image", Value(1))]);
    assert_eq!(plan.named_outputs().collect::<Vec<_>>(), [("sum", Value(2))]);
    assert_eq!(plan.named_input("sum"), None);
}
