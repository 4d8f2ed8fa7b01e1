//! Describes a model in CMF's own keys, from its plan. This is the inverse of `decoder`.
//!
//! The description may be wrong where the keys cannot say what the model does. The caller finds that out by building
//! the model from it again.

use super::{FULL_ATTENTION, LINEAR_ATTENTION, SLIDING_ATTENTION};
use crate::Result;
use crate::blocks::LayerSet;
use crate::blocks::attention::inverse_sqrt;
use crate::model::Model;
use crate::rope::{RopeArgs, Scaling};
use lowbeam_codec::Tensor;
use lowbeam_plan::{Activation, Attention, Index, Op, Plan, Section};
use serde_json::{Value, json};

/// Adds the keys to an `arch` that has the model's name and sizes. `tensors` are the model's, in canonical form.
pub fn describe(arch: &mut Value, model: &Model, tensors: &[&Tensor]) -> Result<()> {
    let plan = &model.plan;
    let most_rows = |ending: &str| {
        tensors.iter().filter(|tensor| tensor.name().ends_with(ending)).map(|tensor| tensor.shape()[0]).max()
    };
    let expert_width = most_rows(".experts.0.up_proj.weight");
    arch["intermediate_size"] = json!(most_rows(".mlp.up_proj.weight").or(expert_width));
    arch["max_position_embeddings"] = json!(model.context);
    arch["tie_word_embeddings"] = json!(most_rows("lm_head.weight").is_none());

    let mut layer_types = vec![FULL_ATTENTION; model.layers];
    for node in plan.model_nodes() {
        match (&node.op, node.section) {
            (&Op::Embed { index: Index::Token, scale, .. }, _) if scale != 1.0 => {
                arch["embed_multiplier"] = shortest(scale);
            }
            (Op::Norm { norm, .. }, _) => arch["rms_norm_eps"] = shortest(norm.epsilon),
            (Op::Attention { attention, .. }, Section::Layer(layer)) => {
                describe_attention(arch, attention);
                if attention.window.is_some() {
                    layer_types[layer] = SLIDING_ATTENTION;
                }
            }
            (Op::Conv { conv, .. }, _) => arch["linear_conv_kernel_dim"] = json!(conv.taps),
            (Op::Delta { delta, .. }, Section::Layer(layer)) => {
                layer_types[layer] = LINEAR_ATTENTION;
                arch["linear_core"] = json!({
                    "kind": "gated_delta_net",
                    "num_heads": delta.value_heads,
                    "value_head_dim": delta.value_dim,
                });
                arch["linear_num_key_heads"] = json!(delta.key_heads);
                arch["linear_key_head_dim"] = json!(delta.key_dim);
                arch["linear_num_value_heads"] = json!(delta.value_heads);
                arch["linear_value_head_dim"] = json!(delta.value_dim);
            }
            (Op::Route { route, .. }, _) if arch.get("moe").is_none() => {
                arch["moe"] = json!({
                    "num_experts": most_rows(".mlp.gate.weight"),
                    "top_k": route.top_k,
                    "moe_intermediate_size": expert_width,
                    "norm_topk_prob": route.normalize,
                    "shared_expert_intermediate_size": most_rows(".shared_expert.up_proj.weight"),
                    "router_sigmoid": route.sigmoid,
                    "routed_scaling_factor": shortest(route.scale),
                });
            }
            (&Op::Activate { activation, .. }, Section::LmHead) => match activation {
                Activation::Scale(scale) => arch["logit_multiplier"] = shortest(scale),
                Activation::Softcap(cap) => arch["final_logit_softcapping"] = shortest(cap),
                _ => {}
            },
            (&Op::Activate { x, activation }, _) if is_feed_forward_gate(plan, x) => {
                arch["hidden_act"] = json!(match activation {
                    Activation::GeluTanh => "gelu_tanh",
                    Activation::GeluErf => "gelu",
                    _ => "silu",
                });
            }
            _ => {}
        }
    }

    let is_sliding = |layer: usize| layer_types[layer] == SLIDING_ATTENTION;
    let has_period =
        |period| (0..model.layers).all(|layer| LayerSet::ExceptEvery(period).contains(layer) == is_sliding(layer));
    if let Some(period) = (2..=model.layers).find(|&period| has_period(period)) {
        arch["sliding_window_pattern"] = json!(period);
    }
    arch["layer_types"] = json!(layer_types);
    describe_ropes(arch, model)
}

fn is_feed_forward_gate(plan: &Plan, value: lowbeam_plan::Value) -> bool {
    let weights = plan.nodes()[value.0].op.weights();
    weights.first().is_some_and(|&weight| plan.canonical_name(weight).ends_with(".gate_proj.weight"))
}

fn describe_attention(arch: &mut Value, attention: &Attention) {
    arch["num_attention_heads"] = json!(attention.heads);
    arch["num_kv_heads"] = json!(attention.kv_heads);
    arch["head_dim"] = json!(attention.head_dim);
    if attention.scale != inverse_sqrt(attention.head_dim as f64) {
        let scalar = f64::from(attention.scale).powi(-2);
        let is_whole = inverse_sqrt(scalar.round()) == attention.scale;
        arch["query_pre_attn_scalar"] = json!(if is_whole { scalar.round() } else { scalar });
    }
    if let Some(cap) = attention.softcap {
        arch["attn_logit_softcapping"] = shortest(cap);
    }
    if let Some(window) = attention.window {
        arch["sliding_window"] = json!(window);
    }
}

/// CMF has keys for the RoPE of full attention, and for another base in the layers with a sliding window.
fn describe_ropes(arch: &mut Value, model: &Model) -> Result<()> {
    let nodes = model.plan.model_nodes();
    let rope_of_layers = |sliding: bool| {
        let rope = nodes.iter().find_map(|node| match node.op {
            Op::Attention { q, attention, .. } if attention.window.is_some() == sliding => match &nodes[q.0].op {
                Op::Rope { rope, .. } => Some(rope),
                _ => None,
            },
            _ => None,
        })?;
        model.origin.ropes.iter().find(|used| used.rope == *rope)
    };
    let sliding = rope_of_layers(true);
    let Some(main) = rope_of_layers(false).or(sliding) else { return Ok(()) };
    describe_rope(arch, &main.args, main.rope.head_dim)?;
    if let Some(sliding) = sliding.filter(|sliding| sliding.rope != main.rope) {
        arch["rope_local_base_freq"] = json!(sliding.args.base);
    }
    Ok(())
}

/// CMF has keys for YaRN as it is usually set. Any other scaling becomes a divisor for each frequency.
fn describe_rope(arch: &mut Value, rope: &RopeArgs, head_dim: usize) -> Result<()> {
    // Readers multiply and round down, so a share that is not exact in binary is put between two whole numbers.
    let is_exact = rope.rotary_dim == head_dim || (rope.rotary_dim * 256).is_multiple_of(head_dim);
    let margin = if is_exact { 0.0 } else { 0.25 };
    arch["partial_rotary_factor"] = json!((rope.rotary_dim as f64 + margin) / head_dim as f64);
    arch["rope_theta"] = json!(rope.base);

    let mut divisors = rope.divisors.clone();
    if let Scaling::Yarn(yarn) = &rope.scaling
        && yarn.truncate
    {
        arch["yarn"] = json!({
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_context,
            "beta_fast": yarn.beta_fast,
            "beta_slow": yarn.beta_slow,
            "attention_factor": rope.magnitude,
        });
    } else {
        if divisors.is_none() || rope.scaling != Scaling::None {
            let plain = RopeArgs::new(rope.rotary_dim, rope.base).build(head_dim)?.frequencies;
            let scaled = rope.build(head_dim)?.frequencies;
            let ratios = plain.iter().zip(scaled.iter()).map(|(plain, scaled)| plain / scaled);
            divisors = (plain != scaled).then(|| ratios.collect());
        }
        if rope.magnitude != 1.0 {
            arch["yarn"] =
                json!({"factor": 1.0, "original_max_position_embeddings": 1, "attention_factor": rope.magnitude});
        }
    }
    if let Some(divisors) = divisors {
        arch["rope_freq_factors"] = divisors.into_iter().map(shortest).collect();
    }
    Ok(())
}

/// The number with no more digits than an f32 has.
fn shortest(number: f32) -> Value {
    json!(number.to_string().parse::<f64>().unwrap_or(number.into()))
}
