//! Laguna: global and local layers that differ in their number of heads and in their RoPE, attention with QK-norm and a
//! softplus gate, and a sigmoid router with a shared expert.

use super::prelude::*;
use crate::blocks::attention::GATE_PROJ;
use crate::rope::RopeArgs;

pub const LAGUNA: Family = Family {
    name: "laguna",
    class: "Laguna",
    gguf_name: "laguna",
    hf_layout: Layout {
        synonyms: &[
            (".g_proj.", ".gate_proj."),
            (".shared_experts.", ".shared_expert."),
            (".experts.e_score_correction_bias", ".expert_bias"),
            (".gate.e_score_correction_bias", ".expert_bias"),
            // These two are MLX's.
            (".gate.proj.", ".gate."),
            (".switch_mlp.gate_up_proj.weight", ".experts.gate_up_proj"),
        ],
        ..Layout::HF
    },
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |hidden| {
        json!({
            "layer_types": ["full_attention", "sliding_attention"], "num_attention_heads_per_layer": [4, 8],
            "sliding_window": 24, "shared_expert_intermediate_size": hidden, "moe_routed_scaling_factor": 1.5,
        })
    },
};

/// Where a GGUF file lists no pattern, the first of every so many layers is global.
const PATTERN_PERIOD: usize = 4;

struct Laguna {
    /// Its attention is that of the global layers, but for the number of heads.
    config: DecoderConfig,
    heads_by_layer: Vec<usize>,
    has_gate_per_head: bool,
    local_layers: LayerSet,
    window: Option<usize>,
    local_rope: Option<RopeArgs>,
    moe: MoeArgs,
    moe_layers: LayerSet,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "head_dim": 128, "sliding_window": 512,
        "num_experts_per_tok": 8, "gating": true,
        "rope_parameters": {
            "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1},
        },
    }));
    config.refuse(&["moe_apply_router_weight_on_input", "rope_scaling"])?;
    config.expect("moe_router_logit_softcapping", 0)?;
    config.expect("norm_topk_prob", true)?;
    let mut decoder = hf::decoder(config)?;
    let layers = decoder.dimensions.layers;

    let local_layers = hf::layer_types(config, layers, "sliding_attention")?.unwrap_or(LayerSet::Empty);
    let mut window = None;
    let mut local_rope = None;
    if (0..layers).any(|layer| local_layers.contains(layer)) {
        window = Some(config.size("sliding_window", MAX_CONTEXT)?);
        local_rope = Some(hf::rope_of_layer_type(config, "sliding_attention", &decoder, Rotary::Partial(1.0))?);
    }
    decoder.attention.rope = Some(hf::rope_of_layer_type(config, "full_attention", &decoder, Rotary::Partial(1.0))?);

    let has_gate_per_head = match config.required("gating", config.get("gating"))? {
        gating if gating == true || gating == "per-head" => true,
        gating if gating == "per-element" => false,
        other => return Err(config.unsupported("gating", other)),
    };
    let listed_heads = config.sizes("num_attention_heads_per_layer", layers, 1..=MAX_HEADS)?;
    let heads_by_layer = listed_heads.unwrap_or(vec![decoder.attention.heads; layers]);

    let mut moe = hf::moe(config, true)?.with_sigmoid_router();
    moe.route.scale = config.factor("moe_routed_scaling_factor")?.unwrap_or(1.0);
    let shared_width = config.optional_size("shared_expert_intermediate_size", MAX_WIDTH)?;
    moe.shared_expert = Some(SharedExpertArgs::ungated(shared_width));
    let is_sparse = |entry: &serde_json::Value| (entry == "sparse" || entry == "dense").then(|| entry == "sparse");
    let moe_layers = config.list("mlp_layer_types", layers, is_sparse)?.map_or(LayerSet::From(1), LayerSet::Listed);
    let config = decoder;
    Ok(Box::new(Laguna {
        config,
        heads_by_layer,
        has_gate_per_head,
        local_layers,
        window,
        local_rope,
        moe,
        moe_layers,
    }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    const HEADS: &str = "attention.head_count";
    let layers = gguf::mtp_blocks(config)?.start;
    let heads_by_layer = gguf::sizes_by_layer(config, HEADS, layers, 1..=MAX_HEADS)?;
    let mut config = config.clone();
    config.set(HEADS, heads_by_layer[0]);
    let decoder = gguf::partly_rotary_decoder(&config, weights)?;
    let head_dim = decoder.attention.head_dim;
    // No key tells the kind of gate.
    let has_gate_per_head = weights.given_or_rows(None, GATE_PROJ, MAX_HEADS * MAX_HEAD_DIM)? == heads_by_layer[0];

    let window = gguf::sliding_window(&config)?;
    let is_local = |layer: usize| window.is_some() && !layer.is_multiple_of(PATTERN_PERIOD);
    let usual_local_layers = LayerSet::Listed((0..layers).map(is_local).collect());
    let local_layers = gguf::sliding_layers(&config, layers)?.unwrap_or(usual_local_layers);
    let local_dim = config.optional_size("rope.dimension_count_swa", head_dim)?;
    let local_base = config.optional_number("rope.freq_base_swa", ROPE_BASE)?;
    let unscaled = |global: &RopeArgs| RopeArgs::new(local_dim.unwrap_or(head_dim), local_base.unwrap_or(global.base));
    let local_rope = decoder.attention.rope.as_ref().map(unscaled);

    config.expect("expert_shared_count", 1)?;
    let moe = MoeArgs { shared_expert: Some(SharedExpertArgs::ungated(None)), ..gguf::sigmoid_moe(&config, false)? };
    let moe_layers = LayerSet::From(config.count("leading_dense_block_count", MAX_LAYERS)?);
    let config = decoder;
    Ok(Box::new(Laguna {
        config,
        heads_by_layer,
        has_gate_per_head,
        local_layers,
        window,
        local_rope,
        moe,
        moe_layers,
    }))
}

impl Architecture for Laguna {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for (layer, &heads) in self.heads_by_layer.iter().enumerate() {
            model.begin_layer(layer)?;
            let mut attention_args = AttentionArgs {
                heads,
                qk_norm: Some(config.layer.norm),
                separate_gate: Some(GateArgs { activation: Activation::Softplus, is_per_head: self.has_gate_per_head }),
                ..config.attention.clone()
            };
            if self.local_layers.contains(layer) {
                attention_args.window = self.window;
                attention_args.rope = self.local_rope.clone();
            }
            let moe_args = self.moe_layers.contains(layer).then_some(&self.moe);
            x = decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| attention(model, x, &attention_args),
                |model, x| moe_or_mlp(model, x, moe_args, &config.mlp),
            )?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
