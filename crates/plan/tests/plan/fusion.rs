//! Which stages a plan fuses into. A lost fusion changes no result, so only these tests would show it.

use crate::support::*;
use lowbeam_codec::Codec;
use lowbeam_plan::stage::{AttentionInput, Projection, Stage};
use lowbeam_plan::{Activation, Plan, Section, Value, fuse};

/// Joins the names of the parts that are present.
fn join(parts: &[(bool, &str)]) -> String {
    parts.iter().filter(|(is_present, _)| *is_present).map(|(_, name)| *name).collect::<Vec<_>>().join(" ")
}

/// Names the ops in a stage, in their order. Brackets hold what runs side by side.
fn describe(stage: &Stage) -> String {
    match stage {
        Stage::Input { .. } => "input".into(),
        Stage::Embed { .. } => "embed".into(),
        Stage::NgramEmbed { .. } => "ngram-embed".into(),
        Stage::ImageFeatures { .. } => "image-features".into(),
        Stage::SelectBlocks { .. } => "select-blocks".into(),
        Stage::Mix { .. } => "mix".into(),
        Stage::StreamNorm { .. } => "stream-norm".into(),
        Stage::StreamGate { .. } => "stream-gate".into(),
        Stage::Spread(stage) => {
            join(&[(true, "spread"), (stage.plus.is_some(), "add"), (stage.normed.is_some(), "stream-norm")])
        }
        Stage::Rope { .. } => "rope".into(),
        Stage::Slice { .. } => "slice".into(),
        Stage::Regroup { .. } => "regroup".into(),
        Stage::HeadRoute { .. } => "head-route".into(),
        Stage::Route { .. } => "route".into(),
        Stage::Gather { .. } => "gather".into(),
        Stage::MtpHidden { .. } => "mtp-hidden".into(),
        Stage::Conv { activation, .. } => join(&[(true, "conv"), (activation.is_some(), "activate")]),
        Stage::Combine { plus, .. } => join(&[(true, "combine"), (plus.is_some(), "add")]),
        Stage::ExpertEpilogue(stage) => join(&[
            (stage.x.bias.is_some(), "bias"),
            (stage.up.as_ref().is_some_and(|(up, _)| up.bias.is_some()), "up-bias"),
            (stage.up.is_some(), "clamped-swiglu"),
        ]),
        Stage::Delta(stage) => join(&[(true, "delta"), (stage.norm.is_some(), "norm"), (stage.gate.is_some(), "mul")]),
        Stage::Elementwise(stage) => join(&[
            (stage.norm.is_some(), "norm"),
            (stage.activation.is_some(), "activate"),
            (stage.times.is_some(), "mul"),
            (stage.plus.is_some(), "add"),
            (stage.scale.is_some(), "scale"),
        ]),
        Stage::Attention(stage) => {
            let input = |name: &str, input: &AttentionInput| {
                join(&[(true, name), (input.norm.is_some(), "norm"), (input.rope.is_some(), "rope")])
            };
            let inputs = format!("[{}, {}]", input("q", &stage.q), input("k", &stage.k));
            join(&[
                (true, &inputs),
                (stage.v_norm.is_some(), "v-norm"),
                (true, "attention"),
                (stage.gate.is_some(), "mul"),
            ])
        }
        Stage::Projections(stage) => {
            let projection = |projection: &Projection| {
                join(&[
                    (true, if stage.route.is_some() { "experts" } else { "linear" }),
                    (projection.activation.is_some(), "activate"),
                    (projection.up.is_some(), "times-up"),
                    (projection.plus.is_some(), "add"),
                ])
            };
            let projections = stage.projections.iter().map(projection).collect::<Vec<_>>().join(", ");
            join(&[(stage.norm.is_some(), "norm"), (true, &format!("[{projections}]"))])
        }
    }
}

fn stages(plan: &Plan) -> Vec<String> {
    fuse(plan).iter().map(describe).collect()
}

fn stages_in(plan: &Plan, section: Section) -> Vec<String> {
    fuse(plan).iter().filter(|stage| plan.section(stage.outputs()[0]) == section).map(describe).collect()
}

/// The stages of some ops, without the embedding before them and the gather after.
fn stages_of(add_ops: impl FnOnce(&mut TestModel, Value) -> Value) -> Vec<String> {
    let all = stages(&plan_of(add_ops));
    all[1..all.len() - 1].to_vec()
}

const LLAMA_STAGES: [&str; 5] = [
    "norm [linear, linear, linear]",
    "[q rope, k rope] attention",
    "[linear add]",
    "norm [linear activate times-up]",
    "[linear add]",
];

#[test]
fn a_llama_layer_is_five_stages() {
    let expected = [&["embed"][..], &LLAMA_STAGES, &LLAMA_STAGES, &["gather", "norm [linear]"]].concat();
    assert_eq!(stages(&model(&[LLAMA_LAYER, LLAMA_LAYER])), expected);
}

/// The norm is a stage of its own, since both the router and the experts read it.
#[test]
fn an_moe_block_is_six_stages() {
    assert_eq!(
        stages_of(TestModel::moe_block),
        ["norm", "[linear]", "route", "[experts activate times-up]", "[experts]", "combine add"]
    );
}

#[test]
fn a_delta_net_block_is_four_stages() {
    assert_eq!(
        stages_of(TestModel::delta_net_block),
        ["norm [linear, linear, linear, linear activate]", "conv activate", "delta norm mul", "[linear add]"]
    );
}

#[test]
fn an_mtp_head_fuses_as_a_layer_does() {
    let plan = model_with_mtp_head();
    assert_eq!(stages_in(&plan, Section::Layer(0)), LLAMA_STAGES);
    let (attention, feed_forward) = LLAMA_STAGES.split_at(3);
    let expected = [&["mtp-hidden"], attention, &["gather"], feed_forward, &["norm [linear]"]].concat();
    assert_eq!(stages_in(&plan, Section::MtpHead), expected);
}

/// The families' own forward pass must give the patterns that fusion looks for.
#[test]
fn the_layers_of_real_families_take_so_many_stages() {
    let stage_counts = |family: &str| {
        let plan = lowbeam_models::random_tiny(family, Codec::F16).unwrap().plan;
        // The last layer may gather the rows whose logits are wanted before its feed-forward block.
        let count = |layer| stages_in(&plan, Section::Layer(layer)).iter().filter(|stage| *stage != "gather").count();
        (0..plan.layer_count()).map(count).collect::<Vec<_>>()
    };
    for family in ["llama", "mistral", "qwen2", "qwen3", "gpt2"] {
        assert_eq!(stage_counts(family), [5, 5], "{family}");
    }
    assert_eq!(stage_counts("qwen3_moe"), [9, 9]);
    // The third layer has attention, and the others are delta nets.
    assert_eq!(stage_counts("qwen3_5"), [6, 6, 5, 6]);
    // Gemma also normalises the result of each block, which takes a further stage.
    assert_eq!(stage_counts("gemma3"), [7, 7, 7]);
}

#[test]
fn attention_takes_in_qk_norm_rope_and_a_gate() {
    let stages = stages_of(|model, x| {
        let mut normed_and_rotated = |heads: usize| {
            let projected = model.linear(x, heads * HEAD_DIM);
            let normed = model.builder.norm(projected, rms_norm(HEAD_DIM)).unwrap();
            model.builder.rope(normed, rope(2)).unwrap()
        };
        let q = normed_and_rotated(2);
        let k = normed_and_rotated(1);
        let v = model.linear(x, HEAD_DIM);
        let attended = model.builder.attention(q, k, v, ATTENTION).unwrap();
        model.builder.mul(attended, x).unwrap()
    });
    assert_eq!(stages, ["[linear, linear, linear]", "[q norm rope, k norm rope] attention mul"]);
}

#[test]
fn keys_that_rotate_other_pairs_than_the_queries_keep_a_rope_stage() {
    let stages = stages_of(|model, x| {
        let q = model.rotated_heads(x, 2, 4);
        let k = model.rotated_heads(x, 1, 2);
        let v = model.linear(x, HEAD_DIM);
        model.builder.attention(q, k, v, ATTENTION).unwrap()
    });
    assert_eq!(stages, ["[linear, linear, linear]", "rope", "[q rope, k] attention"]);
}

#[test]
fn a_value_with_two_readers_is_not_swallowed() {
    let matmul_read_twice = stages_of(|model, x| {
        let projected = model.linear(x, HIDDEN_SIZE);
        let activated = model.silu(projected);
        model.add(projected, activated)
    });
    assert_eq!(matmul_read_twice, ["[linear]", "activate add"]);

    let norm_read_twice = stages_of(|model, x| {
        let normed = model.norm(x);
        let projected = model.linear(normed, HIDDEN_SIZE);
        model.add(normed, projected)
    });
    assert_eq!(norm_read_twice, ["norm", "[linear add]"]);
}

#[test]
fn a_named_output_is_not_swallowed() {
    let stages_with_output = |name: &str| {
        stages_of(|model, x| {
            let normed = model.norm(x);
            let projected = model.linear(normed, HIDDEN_SIZE);
            let activated = model.silu(projected);
            let outputs = [("normed", normed), ("projected", projected), ("activated", activated)];
            let (_, value) = outputs.into_iter().find(|output| output.0 == name).unwrap();
            model.builder.output(name, value).unwrap();
            activated
        })
    };
    assert_eq!(stages_with_output("normed"), ["norm", "[linear activate]"]);
    assert_eq!(stages_with_output("projected"), ["norm [linear]", "activate"]);
    assert_eq!(stages_with_output("activated"), ["norm [linear activate]"]);
}

#[test]
fn what_nothing_reads_is_dropped_unless_the_host_writes_or_reads_it() {
    let stages = stages_of(|model, x| {
        model.linear(x, HIDDEN_SIZE);
        model.builder.input("unread", HIDDEN_SIZE).unwrap();
        let normed = model.norm(x);
        model.builder.output("normed", normed).unwrap();
        x
    });
    assert_eq!(stages, ["input", "norm"]);
}

#[test]
fn a_projection_whose_residual_is_not_ready_is_not_merged() {
    let stages = stages_of(|model, x| {
        let first = model.linear(x, HIDDEN_SIZE);
        let second = model.linear(x, HIDDEN_SIZE);
        model.add(first, second)
    });
    assert_eq!(stages, ["[linear]", "[linear add]"]);
}

#[test]
fn an_unfused_plan_has_one_stage_for_each_op() {
    for plan in [hybrid_model().unfused(), model_with_mtp_head().unfused()] {
        let stages = fuse(&plan);
        assert_eq!(stages.len(), plan.nodes().len());
        for (index, (stage, node)) in stages.iter().zip(plan.nodes()).enumerate() {
            let mut stage_inputs = stage.inputs();
            let mut op_inputs = node.op.inputs();
            stage_inputs.sort();
            op_inputs.sort();
            assert_eq!(stage_inputs, op_inputs, "{}", describe(stage));
            assert_eq!(stage.outputs(), [Value(index)], "{}", describe(stage));
        }
    }
}

#[test]
fn only_the_scale_of_a_sum_joins_that_sum() {
    let scaled_sum = stages_of(|model, x| {
        let y = model.builder.activate(x, Activation::Silu).unwrap();
        let sum = model.builder.add(x, y).unwrap();
        model.builder.activate(sum, Activation::Scale(0.5)).unwrap()
    });
    assert_eq!(scaled_sum, ["activate add scale"]);
    assert_eq!(stages_of(|model, x| model.builder.activate(x, Activation::Scale(0.5)).unwrap()), ["activate"]);
}
