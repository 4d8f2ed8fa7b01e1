//! GPT-2: learned positions, LayerNorm, biases everywhere, and a feed-forward network with no gate.

use super::llama::llama_layer;
use super::prelude::*;
use crate::blocks::attention::{O_PROJ, Q_PROJ, QKV_PROJ};
use crate::blocks::ends::{FINAL_NORM, POSITION_EMBEDDING, TOKEN_EMBEDDING};
use crate::blocks::mlp::{DOWN_PROJ, UP_PROJ};

pub const GPT2: Family = Family {
    name: "gpt2",
    class: "GPT2",
    gguf_name: "gpt2",
    hf_layout: Layout { layer_prefix: "h", renames: HF_NAMES, transposed: true, ..Layout::HF },
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |hidden| {
        json!({
            "n_layer": 2, "n_embd": hidden, "n_head": 4, "n_inner": 2 * hidden, "n_positions": 512,
        })
    },
};

const HF_NAMES: &[(Name, &str)] = &[
    (TOKEN_EMBEDDING, "wte.weight"),
    (POSITION_EMBEDDING, "wpe.weight"),
    (LayerNorms::PRE_NORM.before_mixer, "{layer}.ln_1.weight"),
    (QKV_PROJ, "{layer}.attn.c_attn.weight"),
    // Q, K and V are always fused, so this only says what a file without them lacks.
    (Q_PROJ, "{layer}.attn.c_attn.weight"),
    (O_PROJ, "{layer}.attn.c_proj.weight"),
    (LayerNorms::PRE_NORM.before_ffn, "{layer}.ln_2.weight"),
    (UP_PROJ, "{layer}.mlp.c_fc.weight"),
    (DOWN_PROJ, "{layer}.mlp.c_proj.weight"),
    (FINAL_NORM, "ln_f.weight"),
];

struct Gpt2 {
    config: DecoderConfig,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true,
    }));
    config.refuse(&["scale_attn_by_inverse_layer_idx"])?;
    config.expect("scale_attn_weights", true)?;
    let layers = config.size("n_layer", MAX_LAYERS)?;
    let hidden = config.size("n_embd", MAX_WIDTH)?;
    let heads = config.size("n_head", MAX_HEADS)?;
    let context = config.size("n_positions", MAX_CONTEXT)?;
    let norm = NormArgs::layer(config.number("layer_norm_epsilon", EPSILON)?);
    let attention = AttentionArgs::new(heads, heads, config.head_dim("head_dim", hidden, heads)?);

    let mut decoder = with_gpt2_blocks(DecoderConfig::new(Dimensions { layers, hidden, context }, norm, attention));
    decoder.embedding.vocabulary = Some(config.size("vocab_size", MAX_VOCABULARY)?);
    decoder.lm_head.tied = config.flag("tie_word_embeddings")?;
    decoder.mlp.width = Some(config.optional_size("n_inner", MAX_WIDTH)?.unwrap_or(4 * hidden));
    decoder.mlp.activation = config.required_activation("activation_function")?;
    Ok(Box::new(Gpt2 { config: decoder }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let norm = NormArgs::layer(config.number("attention.layer_norm_epsilon", EPSILON)?);
    Ok(Box::new(Gpt2 { config: with_gpt2_blocks(gguf::decoder(config, weights, norm)?) }))
}

/// Sets what is the same in both formats.
fn with_gpt2_blocks(mut decoder: DecoderConfig) -> DecoderConfig {
    decoder.attention.qkv_bias = true;
    decoder.attention.output_bias = true;
    decoder.mlp = MlpArgs { activation: Activation::GeluTanh, gate: None, bias: true, ..decoder.mlp };
    decoder
}

impl Architecture for Gpt2 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.config;
        let mut x = token_embedding(model, &config.embedding)?;
        x = add_position_embedding(model, x)?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            x = llama_layer(model, x, config, &config.attention)?;
        }
        lm_head(model, x, &config.lm_head)
    }
}
