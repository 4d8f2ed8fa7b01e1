//! Buffers are reused, but never while their value is still needed.

use crate::support::*;
use lowbeam_codec::Codec;
use lowbeam_plan::stage::Stage;
use lowbeam_plan::{Buffers, Conv, Plan, Value, fuse};
use std::collections::HashMap;

/// Plays a step of the model and one of any MTP head. Whatever is read must still be in its buffer.
fn assert_no_live_value_is_overwritten(plan: &Plan) {
    let stages = fuse(plan);
    let buffers = Buffers::new(plan, &stages, CAPACITY);
    let mut contents: HashMap<usize, Value> = HashMap::new();
    let assert_intact = |contents: &HashMap<usize, Value>, value: Value| {
        assert_eq!(contents.get(&buffers.buffer_of(value)), Some(&value), "{value:?} has been overwritten");
    };

    // The host writes the named inputs before any stage runs.
    for (_, input) in plan.named_inputs() {
        contents.insert(buffers.buffer_of(input), input);
    }
    for stage in stages.iter().filter(|stage| !matches!(stage, Stage::Input { .. })) {
        for output in stage.outputs() {
            let shape = plan.shape(output);
            let buffer = buffers.buffer_of(output);
            assert!(buffers.lengths[buffer] >= shape.row_count(CAPACITY.rows, CAPACITY.outputs) * shape.width);
            contents.insert(buffer, output);
        }
        // These are checked after the writes, since a kernel may write while it still reads.
        for value in stage.inputs().into_iter().chain(stage.outputs()) {
            assert_intact(&contents, value);
        }
    }

    assert_intact(&contents, plan.logits(true));
    for (_, output) in plan.named_outputs() {
        assert_intact(&contents, output);
    }
    if let Some(head) = plan.mtp_head() {
        assert_intact(&contents, head.draft_hidden);
    }
}

fn buffer_count(plan: &Plan) -> usize {
    Buffers::new(plan, &fuse(plan), CAPACITY).lengths.len()
}

#[test]
fn more_layers_need_no_more_buffers() {
    // The residual stream, the queries, the keys, the values and the result of attention are alive together.
    assert_eq!(buffer_count(&model(&[LLAMA_LAYER])), 5);
    assert_eq!(buffer_count(&model(&[LLAMA_LAYER; 12])), 5);
}

#[test]
fn no_model_loses_a_live_value() {
    let mut plans = vec![hybrid_model(), model_with_mtp_head()];
    for family in lowbeam_models::TINY_FAMILIES {
        plans.push(lowbeam_models::random_tiny(family, Codec::F16).unwrap().plan);
    }
    for plan in plans {
        assert_no_live_value_is_overwritten(&plan);
        assert_no_live_value_is_overwritten(&plan.unfused());
    }
}

#[test]
fn a_late_input_and_an_early_output_keep_their_buffers() {
    let plan = plan_of(|model, x| {
        let early = model.attention_block(x);
        model.builder.output("early", early).unwrap();
        let x = model.swiglu_block(early);
        let x = model.attention_block(x);
        let late = model.builder.input("late", HIDDEN_SIZE).unwrap();
        let x = model.add(x, late);
        model.attention_block(x)
    });
    assert_no_live_value_is_overwritten(&plan);
    assert_no_live_value_is_overwritten(&plan.unfused());
}

#[test]
fn both_hidden_states_of_an_mtp_head_lie_in_one_buffer() {
    let plan = model_with_mtp_head();
    let head = plan.mtp_head().unwrap();
    let buffers = Buffers::new(&plan, &fuse(&plan), CAPACITY);
    assert_eq!(buffers.buffer_of(head.draft_hidden), buffers.buffer_of(head.model_hidden));
}

/// One kernel may make both, so the convolution must not write where the projections read.
#[test]
fn a_convolution_shares_no_buffer_with_the_projections_before_it() {
    let plan = plan_of(|model, x| {
        // Nothing reads this after the projections, so its buffer is free once they are done.
        let input = model.silu(x);
        let projected = model.linear(input, HIDDEN_SIZE);
        let conv = Conv { taps: 2, weights: vec![1.0; 2 * HIDDEN_SIZE].into(), bias: None };
        let convolved = model.builder.conv(projected, conv).unwrap();
        model.add(x, convolved)
    });
    let stages = fuse(&plan);
    let buffers = Buffers::new(&plan, &stages, CAPACITY);
    let [_, _, projections, conv @ Stage::Conv { .. }, ..] = &stages[..] else { panic!("{stages:?}") };
    assert_ne!(buffers.buffer_of(conv.outputs()[0]), buffers.buffer_of(projections.inputs()[0]));
}

#[test]
fn the_host_cannot_reach_a_fused_value_or_past_a_buffer() {
    let plan = model(&[LLAMA_LAYER]);
    let buffers = Buffers::new(&plan, &fuse(&plan), CAPACITY);
    let embedding = Value(0);
    let fused_norm = Value(1);
    assert!(buffers.checked_buffer_of(embedding, CAPACITY.rows * HIDDEN_SIZE).is_ok());
    assert!(buffers.checked_buffer_of(embedding, 1 << 20).is_err());
    assert!(buffers.checked_buffer_of(fused_norm, 1).is_err());
    assert!(buffers.checked_buffer_of(Value(plan.nodes().len()), 1).is_err());
}
