//! Parts of a plan, run by themselves as calibration runs them.

use crate::support::*;
use lowbeam_plan::{CUT_INPUT, Op, Plan, Section, Value, known_input_name};

/// The numbers of a value in the whole plan, computed from the tokens.
fn numbers_of(plan: &Plan, value: Value) -> Vec<f32> {
    run(&plan.cut(None, value, None).unwrap(), &[])
}

fn first_value(plan: &Plan, is_wanted: fn(&Op) -> bool) -> Value {
    Value(plan.nodes().iter().position(|node| is_wanted(&node.op)).unwrap())
}

#[test]
fn the_boundaries_are_the_embedding_and_the_end_of_each_block() {
    let plan = hybrid_model();
    let describe = |&value: &Value| (plan.nodes()[value.0].op.name(), plan.section(value));
    let mut expected = vec![("Embed", Section::Embedding)];
    for layer in 0..3 {
        expected.extend([("Add", Section::Layer(layer)); 2]);
    }
    assert_eq!(plan.residual_boundaries().iter().map(describe).collect::<Vec<_>>(), expected);
}

#[test]
fn a_cut_from_any_boundary_gives_the_logits_of_the_whole_plan() {
    let plan = hybrid_model();
    let logits = run(&plan, &[]);
    assert!(logits.len() == TOKENS.len() * VOCABULARY && logits.iter().all(|logit| logit.is_normal()));
    for boundary in plan.residual_boundaries() {
        let rest = plan.cut(Some(boundary), plan.output(), None).unwrap();
        assert_eq!(run(&rest, &[(CUT_INPUT, &numbers_of(&plan, boundary))]), logits, "from {boundary:?}");
    }
}

#[test]
fn a_model_runs_a_block_at_a_time() {
    let plan = hybrid_model();
    let boundaries = plan.residual_boundaries();
    let mut hidden = numbers_of(&plan, boundaries[0]);
    let mut weight_count = 0;
    for pair in boundaries.windows(2) {
        let block = plan.cut(Some(pair[0]), pair[1], None).unwrap();
        hidden = run(&block, &[(CUT_INPUT, &hidden)]);
        assert_eq!(hidden, numbers_of(&plan, pair[1]));
        weight_count += block.weights().len();
    }
    // Each block has only its own matrices. The two that are left are the embedding and the LM head.
    assert_eq!(weight_count + 2, plan.weights().len());
}

#[test]
fn a_cut_continues_from_a_known_value() {
    let plan = model(&[LLAMA_LAYER]);
    let boundaries = plan.residual_boundaries();
    let attended = first_value(&plan, |op| matches!(op, Op::Attention { .. }));
    let rest = plan.cut_with_known(Some(boundaries[0]), &[attended], boundaries[1], None).unwrap();
    assert_eq!(rest.weights().len(), 1);
    let hidden = numbers_of(&plan, boundaries[0]);
    let output = run(&rest, &[(CUT_INPUT, &hidden), (&known_input_name(attended), &numbers_of(&plan, attended))]);
    assert_eq!(output, numbers_of(&plan, boundaries[1]));
}

#[test]
fn a_cut_from_inside_a_block_is_refused() {
    let plan = model(&[LLAMA_LAYER]);
    let attended = first_value(&plan, |op| matches!(op, Op::Attention { .. }));
    let error = plan.cut(Some(attended), plan.output(), None).unwrap_err();
    assert!(error.cause().contains("only at a residual boundary"), "{error}");
}

#[test]
fn a_block_takes_a_shared_kv_cache_as_inputs_and_makes_per_layer_embeddings_anew() {
    let plan = plan_of(|model, x| {
        let per_layer = model.linear(x, 2 * HIDDEN_SIZE);
        model.builder.begin(Section::Layer(0)).unwrap();
        let owner = model.attention(x, ATTENTION);
        let x = model.add(x, owner);
        model.builder.begin(Section::Layer(1)).unwrap();
        let sharer = model.builder.attention_with_shared_cache(x, owner, ATTENTION).unwrap();
        let own_embedding = model.builder.slice(per_layer, HIDDEN_SIZE..2 * HIDDEN_SIZE).unwrap();
        let gated = model.builder.mul(sharer, own_embedding).unwrap();
        model.add(x, gated)
    });
    let [embedding, after_owner, after_sharer] = plan.residual_boundaries()[..] else { panic!("not two blocks") };
    assert_eq!(embedding, Value(0));

    let mut named = plan.shared_keys_and_values();
    assert_eq!(named.len(), 2);
    named.insert(after_owner, CUT_INPUT.into());
    let numbers: Vec<Vec<f32>> = named.keys().map(|&value| numbers_of(&plan, value)).collect();
    let inputs: Vec<(&str, &[f32])> =
        named.values().map(String::as_str).zip(numbers.iter().map(Vec::as_slice)).collect();
    let block = plan.cut(Some(after_owner), after_sharer, None).unwrap();
    assert_eq!(run(&block, &inputs), numbers_of(&plan, after_sharer));
}

#[test]
fn routed_rows_are_cut_out_for_one_expert() {
    let plan = model(&[MOE_LAYER]);
    let routed = first_value(&plan, |op| matches!(op, Op::Experts { .. }));
    assert!(plan.cut(None, routed, None).is_err());

    let expert_weights = plan.nodes()[routed.0].op.weights();
    for (expert, &weight) in expert_weights.iter().enumerate() {
        let part = plan.cut(None, routed, Some(expert)).unwrap();
        assert_eq!(part.weights().last().unwrap().name(), plan.weights()[weight.0].name());
        assert_eq!(run(&part, &[]).len(), TOKENS.len() * plan.shape(routed).width);
    }
}
