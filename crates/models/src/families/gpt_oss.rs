//! gpt-oss: attention with sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU.

use super::prelude::*;
use crate::blocks::moe::{DOWN_EXPERTS, GATE_EXPERTS, ROUTER, UP_EXPERTS, routed_linear};
use crate::weights::{BiasedExperts, MatrixSpec};
use lowbeam_plan::{ClampedSwiglu, Route, WeightRole};

pub const GPT_OSS: Family = Family {
    name: "gpt_oss",
    class: "GptOss",
    gguf_name: "gpt-oss",
    hf_layout: Layout {
        synonyms: &[
            (".mlp.router.", ".mlp.gate."),
            // MLX stacks each side of the experts, as it does for other families under this name.
            (".experts.gate_proj.", ".switch_mlp.gate_proj."),
            (".experts.up_proj.", ".switch_mlp.up_proj."),
            (".experts.down_proj.", ".switch_mlp.down_proj."),
        ],
        ..Layout::HF
    },
    gguf_layout: Layout {
        renames: &[(LayerNorms::PRE_NORM.before_ffn, "{layer}.post_attention_norm.weight")],
        ..Layout::GGUF
    },
    from_hf,
    from_gguf,
    tiny_config: |hidden| {
        json!({
            "intermediate_size": hidden, "num_local_experts": 3, "sliding_window": 24, "swiglu_limit": 1.5,
            "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        })
    },
};

/// The two tensors in which Hugging Face checkpoints pack a layer's experts.
const PACKED_GATE_UP: Name = Name::hf_only("{layer}.mlp.experts.gate_up_proj");
const PACKED_DOWN: Name = Name::hf_only("{layer}.mlp.experts.down_proj");

/// The activation of the published models.
const SWIGLU: ClampedSwiglu = ClampedSwiglu { alpha: 1.702, limit: 7.0 };
/// By default, the last of every so many layers has no window.
const PATTERN_PERIOD: usize = 2;

struct GptOss {
    config: DecoderConfig,
    window: usize,
    sliding_layers: LayerSet,
    experts: usize,
    top_k: usize,
    swiglu: ClampedSwiglu,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut config = config.with_defaults(json!({
        "head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "rope_theta": 150_000, "attention_bias": true, "sliding_window": 128, "num_experts_per_tok": 4,
    }));
    if config.get("rope_parameters").is_none() {
        let yarn =
            json!({"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false});
        config = config.with_defaults(json!({"rope_scaling": yarn}));
    }
    let mut decoder = hf::rotary_decoder(&config, Rotary::WholeHead)?;
    // The packed tensors cannot give it, since floats and MXFP4 have their dimensions in different orders.
    decoder.mlp.width = Some(config.size("intermediate_size", MAX_WIDTH)?);
    let listed = hf::layer_types(&config, decoder.dimensions.layers, "sliding_attention")?;
    Ok(Box::new(GptOss {
        config: decoder,
        window: config.size("sliding_window", MAX_CONTEXT)?,
        sliding_layers: listed.unwrap_or(LayerSet::ExceptEvery(PATTERN_PERIOD)),
        experts: config.size("num_local_experts", MAX_EXPERTS)?,
        top_k: config.size("num_experts_per_tok", MAX_EXPERTS)?,
        swiglu: ClampedSwiglu {
            alpha: config.factor("swiglu_alpha")?.unwrap_or(SWIGLU.alpha),
            limit: config.factor("swiglu_limit")?.unwrap_or(SWIGLU.limit),
        },
    }))
}

/// GGUF records neither the layers with a window nor the activation's constants.
fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    // Older files lack this key, though the models that they were made from have it.
    let config = &config.with_defaults(json!({"rope.scaling.yarn_truncate": false}));
    Ok(Box::new(GptOss {
        config: gguf::rotary_decoder(config, weights)?,
        window: config.size("attention.sliding_window", MAX_CONTEXT)?,
        sliding_layers: LayerSet::ExceptEvery(PATTERN_PERIOD),
        experts: config.size("expert_count", MAX_EXPERTS)?,
        top_k: config.size("expert_used_count", MAX_EXPERTS)?,
        swiglu: SWIGLU,
    }))
}

impl GptOss {
    fn moe(&self, model: &mut ModelBuilder, x: Value) -> Result<Value> {
        let spec = MatrixSpec::new(ROUTER, self.experts, model.dimensions.hidden).role(WeightRole::Router).bias(true);
        let router = model.weights.projection(spec)?;
        let [gate_projs, up_projs, down_projs] = self.take_experts(&mut model.weights)?;

        let scores = model.linear(x, &router)?;
        // The softmax of the kept scores is their share of the softmax of all.
        let route = model.plan.route(scores, Route::softmax(self.top_k))?;
        let gate = routed_linear(model, x, route, &gate_projs.projections)?;
        let up = routed_linear(model, x, route, &up_projs.projections)?;
        let gate = model.plan.expert_bias(gate, gate_projs.bias)?;
        let up = model.plan.expert_bias(up, up_projs.bias)?;
        let y = model.plan.clamped_swiglu(gate, up, self.swiglu)?;
        let y = routed_linear(model, y, route, &down_projs.projections)?;
        let y = model.plan.expert_bias(y, down_projs.bias)?;
        model.plan.combine(y, route)
    }

    /// The gate, the up and the down projection of each expert.
    fn take_experts(&self, weights: &mut Weights) -> Result<[BiasedExperts; 3]> {
        let hidden = self.config.dimensions.hidden;
        let count = self.experts;
        let width = self.config.mlp.width.map_or_else(|| weights.expert_columns(DOWN_EXPERTS, MAX_WIDTH), Ok)?;
        if weights.has(PACKED_GATE_UP) {
            let [gate, up] =
                weights.interleaved_experts(PACKED_GATE_UP, [GATE_EXPERTS, UP_EXPERTS], count, [width, hidden])?;
            let [down] = weights.interleaved_experts(PACKED_DOWN, [DOWN_EXPERTS], count, [hidden, width])?;
            return Ok([gate, up, down]);
        }
        Ok([
            weights.biased_experts(GATE_EXPERTS, count, [width, hidden])?,
            weights.biased_experts(UP_EXPERTS, count, [width, hidden])?,
            weights.biased_experts(DOWN_EXPERTS, count, [hidden, width])?,
        ])
    }
}

impl Architecture for GptOss {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            let window = self.sliding_layers.contains(layer).then_some(self.window);
            let attention_args = AttentionArgs { window, has_sinks: true, ..config.attention.clone() };
            x = decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| attention(model, x, &attention_args),
                |model, x| self.moe(model, x),
            )?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
