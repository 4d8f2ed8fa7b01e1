//! The form of a plan, on which fusion and memory use depend.

use crate::common::Fixture;
use lowbeam_codec::Codec;
use lowbeam_models::{TINY_FAMILIES, random_tiny};
use lowbeam_plan::{Op, Plan, Section, WeightId};
use std::{collections::HashSet, sync::Arc};

fn ops(plan: &Plan) -> String {
    plan.nodes().iter().map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
}

#[test]
fn ops_come_in_the_order_that_fusion_expects() {
    let ffn = "Norm Linear Linear Activate Mul Linear Add";
    let delta = "Norm Linear Linear Linear Linear Conv Activate Delta Norm Activate Mul Linear Add";
    let gated = "Norm Linear Linear Linear Linear Norm Rope Norm Rope Attention Activate Mul Linear Add";
    let expected = format!("Embed {delta} {ffn} {delta} {ffn} {gated} {ffn} {delta} Gather {ffn} Norm Linear");
    assert_eq!(ops(&Fixture::open("hf/qwen3_5").model().plan), expected);

    let attention = "Norm Linear Linear Linear Norm Rope Norm Rope Attention Linear Add";
    let experts = "Norm Linear Route Experts Experts Activate Mul Experts Combine Add";
    let expected = format!("Embed {attention} {experts} {attention} Gather {experts} Norm Linear");
    assert_eq!(ops(&Fixture::open("hf/qwen3_moe").model().plan), expected);
}

#[test]
fn the_linears_of_one_input_are_consecutive() {
    for family in TINY_FAMILIES {
        let plan = random_tiny(family, Codec::F16).unwrap().plan;
        let input = |op: &Op| if let Op::Linear { x, .. } = op { Some(*x) } else { None };
        let mut runs: Vec<_> = plan.nodes().iter().map(|node| input(&node.op)).collect();
        runs.dedup();
        let mut seen = HashSet::new();
        assert!(runs.into_iter().flatten().all(|input| seen.insert(input)), "{family}");
    }
}

#[test]
fn every_format_records_the_same_sections_roles_and_names() {
    let record_of = |name: &str| {
        let plan = Fixture::open(name).model().plan;
        let mut sections: Vec<Section> = plan.nodes().iter().map(|node| node.section).collect();
        sections.dedup();
        let weights = (0..plan.weights().len()).map(WeightId);
        (sections, weights.map(|id| (plan.canonical_name(id).to_owned(), plan.role(id))).collect::<Vec<_>>())
    };
    let (sections, weights) = record_of("hf/qwen3_5");
    let layers = (0..4).map(Section::Layer);
    assert_eq!(sections, [Section::Embedding].into_iter().chain(layers).chain([Section::LmHead]).collect::<Vec<_>>());
    assert_eq!(weights[1].0, "model.layers.0.linear_attn.in_proj_qkv.weight");
    for name in ["gguf/qwen3_5-bf16", "cmf/qwen3_5-q4tp"] {
        assert_eq!(record_of(name), (sections.clone(), weights.clone()), "{name}");
    }
}

#[test]
fn a_tied_head_and_the_ropes_are_shared() {
    let plan = Fixture::open("hf/gemma3").model().plan;
    let first = &plan.nodes()[0].op;
    let last = &plan.nodes()[plan.output().0].op;
    assert!(matches!((first, last), (Op::Embed { table, .. }, Op::Linear { weight, .. }) if table == weight));
    let table = |op: &Op| if let Op::Rope { rope, .. } = op { Some(Arc::as_ptr(&rope.frequencies)) } else { None };
    assert_eq!(plan.nodes().iter().filter_map(|node| table(&node.op)).collect::<HashSet<_>>().len(), 2);
}
