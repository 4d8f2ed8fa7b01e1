//! The form of a plan, on which fusion and memory use depend.

use crate::common::Fixture;
use lowbeam_codec::Codec;
use lowbeam_models::{TINY_FAMILIES, random_tiny};
use lowbeam_plan::{Op, Plan};
use std::{collections::HashSet, sync::Arc};

fn ops(plan: &Plan) -> String {
    let name = |op: &Op| format!("{op:?}").split(' ').next().unwrap().to_owned();
    plan.nodes().iter().map(|node| name(&node.op)).collect::<Vec<_>>().join(" ")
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
fn a_tied_head_and_the_ropes_are_shared() {
    let plan = Fixture::open("hf/gemma3").model().plan;
    let (first, last) = (&plan.nodes()[0].op, &plan.nodes()[plan.output().0].op);
    assert!(matches!((first, last), (Op::Embed { table, .. }, Op::Linear { weight, .. }) if table == weight));
    let table = |op: &Op| if let Op::Rope { rope, .. } = op { Some(Arc::as_ptr(&rope.frequencies)) } else { None };
    assert_eq!(plan.nodes().iter().filter_map(|node| table(&node.op)).collect::<HashSet<_>>().len(), 2);
}
