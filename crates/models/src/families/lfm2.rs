//! LFM2 and LFM2.5, hybrids in which most layers are gated short convolutions, and the others have attention with
//! QK-norm. They are dense, or have MoE layers with a sigmoid router.

use super::prelude::*;
use crate::blocks::ends::FINAL_NORM;
use crate::blocks::moe::ROUTER_BIAS;

pub const LFM2: Family = Family {
    name: "lfm2",
    class: "Lfm2",
    gguf_name: "lfm2",
    hf_layout: Layout {
        synonyms: &[
            (".embedding_norm.", ".norm."),
            (".feed_forward.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w2.", ".down_proj."),
            (".w3.", ".up_proj."),
            (".self_attn.out_proj.", ".self_attn.o_proj."),
            (".q_layernorm.", ".q_norm."),
            (".k_layernorm.", ".k_norm."),
            // Only LFM3, which shares this layout, has this one.
            (".g_proj.", ".gate_proj."),
        ],
        ..Layout::HF
    },
    // Despite its name, this is the norm after the last layer.
    gguf_layout: Layout { renames: &[(FINAL_NORM, "token_embd_norm.weight")], ..Layout::GGUF },
    from_hf: |config| Ok(Box::new(read_hf(config)?)),
    from_gguf: |config, weights| Ok(Box::new(Lfm::read_gguf(config, weights)?)),
    tiny_config: |_| {
        json!({
            "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": false, "num_dense_layers": 1,
        })
    },
};

pub const LFM2_MOE: Family = Family {
    name: "lfm2_moe",
    class: "Lfm2Moe",
    gguf_name: "lfm2moe",
    from_hf: moe_from_hf,
    from_gguf: moe_from_gguf,
    ..LFM2
};

pub const NORMS: LayerNorms = LayerNorms {
    before_mixer: Name::new("{layer}.operator_norm.weight", "{layer}.attn_norm.weight"),
    after_mixer: None,
    before_ffn: Name::new("{layer}.ffn_norm.weight", "{layer}.ffn_norm.weight"),
    after_ffn: None,
};

/// The decoder of LFM2, and of LFM3 too.
pub struct Lfm {
    pub config: DecoderConfig,
    /// For each layer, its attention. A layer with none has the convolution.
    pub attention_by_layer: Vec<Option<AttentionArgs>>,
    taps: usize,
    moe: Option<MoeArgs>,
    /// The number of layers at the start of an MoE model that have a dense feed-forward network.
    dense_layers: usize,
}

fn read_hf(config: &Config) -> Result<Lfm> {
    let config = &Lfm::hf_config(config, json!({"num_key_value_heads": 8, "conv_L_cache": 3, "rope_theta": 1e6}))?;
    let mut decoder = hf::rotary_decoder(config, Rotary::WholeHead)?;
    // By default the width is rounded from the config's by a formula, and is simply taken from the tensors.
    decoder.mlp.width = match config.optional_flag("block_auto_adjust_ff_dim")? {
        Some(false) => config.optional_size("block_ff_dim", MAX_WIDTH)?.or(decoder.mlp.width),
        Some(true) | None => None,
    };
    let layers = decoder.dimensions.layers;
    let conv_layers = match hf::layer_types(config, layers, "conv")? {
        Some(listed) => listed,
        None if config.get("full_attn_idxs").is_some() => {
            let attention_layers = config.indices("full_attn_idxs")?;
            LayerSet::Listed((0..layers).map(|layer| !attention_layers.contains(&layer)).collect())
        }
        None => LayerSet::Empty,
    };
    Ok(Lfm::new(decoder, &conv_layers, config.size("conv_L_cache", MAX_CONV_TAPS)?))
}

fn moe_from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "num_experts_per_tok": 4, "num_dense_layers": 2, "norm_topk_prob": true, "use_expert_bias": true,
    }));
    let mut moe = hf::moe(config, config.flag("norm_topk_prob")?)?.with_sigmoid_router();
    moe.has_router_bias = config.flag("use_expert_bias")?;
    moe.route.scale = config.factor("routed_scaling_factor")?.unwrap_or(1.0);
    let dense_layers = config.count("num_dense_layers", MAX_LAYERS)?;
    Ok(Box::new(Lfm { moe: Some(moe), dense_layers, ..read_hf(config)? }))
}

fn moe_from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let dense = Lfm::read_gguf(config, weights)?;
    let has_router_bias = weights.any_layer_has(dense.config.dimensions.layers, ROUTER_BIAS);
    let moe = MoeArgs { has_router_bias, ..gguf::sigmoid_moe(config, true)? };
    let dense_layers = config.count("leading_dense_block_count", MAX_LAYERS)?;
    Ok(Box::new(Lfm { moe: Some(moe), dense_layers, ..dense }))
}

impl Lfm {
    /// A dense model whose attention layers are all alike.
    pub fn new(mut config: DecoderConfig, conv_layers: &LayerSet, taps: usize) -> Self {
        config.layer.norms = NORMS;
        config.attention.qk_norm = Some(config.layer.norm);
        let attention_of = |layer| (!conv_layers.contains(layer)).then(|| config.attention.clone());
        let attention_by_layer = (0..config.dimensions.layers).map(attention_of).collect();
        Self { config, attention_by_layer, taps, moe: None, dense_layers: 0 }
    }

    /// Respells a config with Llama's keys, and fills it from a generation's `defaults` and from those of all.
    pub fn hf_config(config: &Config, defaults: serde_json::Value) -> Result<Config> {
        config.refuse(&["conv_bias"])?;
        config.expect("hidden_act", "silu")?;
        let common = json!({"max_position_embeddings": 128_000, "norm_eps": 1e-5, "tie_word_embeddings": true});
        let mut config = config.with_defaults(defaults).with_defaults(common);
        // transformers and llama.cpp differ in which of these two keys they prefer.
        let epsilon = config.number("norm_eps", EPSILON)?;
        config.expect("rms_norm_eps", epsilon)?;
        config.set("rms_norm_eps", epsilon);
        if let Some(is_tied) = config.optional_flag("tie_embedding")? {
            config.set("tie_word_embeddings", is_tied);
        }
        Ok(config)
    }

    pub fn read_gguf(config: &Config, weights: &mut Weights) -> Result<Self> {
        let (config, conv_layers) = gguf::hybrid_config(config)?;
        let taps = config.size("shortconv.l_cache", MAX_CONV_TAPS)?;
        Ok(Self::new(gguf::rotary_decoder(&config, weights)?, &conv_layers, taps))
    }
}

impl Architecture for Lfm {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        for (layer, attention_args) in self.attention_by_layer.iter().enumerate() {
            model.begin_layer(layer)?;
            let moe_args = self.moe.as_ref().filter(|_| layer >= self.dense_layers);
            x = decoder_layer(
                model,
                x,
                &config.layer,
                |model, x| match attention_args {
                    Some(args) => attention(model, x, args),
                    None => gated_short_conv(model, x, self.taps),
                },
                |model, x| moe_or_mlp(model, x, moe_args, &config.mlp),
            )?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
