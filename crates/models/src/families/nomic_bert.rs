//! nomic-bert, which is BERT with RoPE in place of learned positions, SwiGLU, and no biases in its projections.

use super::bert::{ATTENTION_NORM, BERT, Bert, EMBEDDING_NORM, OUTPUT_NORM};
use super::prelude::*;
use crate::blocks::attention::{O_PROJ, Q_PROJ, QKV_PROJ};
use crate::blocks::ends::TOKEN_EMBEDDING;
use crate::blocks::mlp::{DOWN_PROJ, GATE_PROJ, UP_PROJ};
use crate::rope::RopeArgs;

pub const NOMIC_BERT: Family = Family {
    name: "nomic_bert",
    class: "NomicBert",
    gguf_name: "nomic-bert",
    hf_layout: Layout { layer_prefix: "encoder.layers", renames: HF_NAMES, ..Layout::HF },
    from_hf,
    from_gguf,
    ..BERT
};

const ROPE_THETA: f64 = 1000.0;

const HF_NAMES: &[(Name, &str)] = &[
    (TOKEN_EMBEDDING, "embeddings.word_embeddings.weight"),
    (EMBEDDING_NORM, "emb_ln.weight"),
    (QKV_PROJ, "{layer}.attn.Wqkv.weight"),
    // Q, K and V are always fused, so this only says what a file without them lacks.
    (Q_PROJ, "{layer}.attn.Wqkv.weight"),
    (O_PROJ, "{layer}.attn.out_proj.weight"),
    (ATTENTION_NORM, "{layer}.norm1.weight"),
    (UP_PROJ, "{layer}.mlp.fc11.weight"),
    (GATE_PROJ, "{layer}.mlp.fc12.weight"),
    (DOWN_PROJ, "{layer}.mlp.fc2.weight"),
    (OUTPUT_NORM, "{layer}.norm2.weight"),
];

/// The keys of Nomic's own code, each with its name in transformers.
const OLDER_KEYS: &[(&str, &str)] = &[
    ("n_layer", "num_hidden_layers"),
    ("n_embd", "hidden_size"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("max_trained_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("rotary_emb_base", "rope_theta"),
];

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let mut config = config.clone();
    for (older_key, key) in OLDER_KEYS {
        if let Some(value) = config.remove(older_key) {
            config = config.with_defaults(json!({*key: value}));
        }
    }
    let config = &config
        .with_defaults(json!({"max_position_embeddings": 2048, "layer_norm_eps": 1e-12, "rope_theta": ROPE_THETA}));
    config.refuse(&["causal", "prenorm", "parallel_block", "rotary_emb_interleaved", "rotary_emb_scale_base"])?;
    config.expect("moe_every_n_layers", 0)?;
    config.expect("activation_function", "swiglu")?;
    config.expect("rotary_emb_fraction", 1)?;

    // Dynamic scaling changes nothing within the trained context, which an encoder never leaves.
    let mut parameters = hf::rope_parameters(config)?;
    if parameters.optional_text("rope_type")? == Some("dynamic") {
        parameters.remove("rope_type");
        parameters.remove("factor");
    }
    let mut encoder = hf::decoder_with_rope(config, &parameters, Rotary::WholeHead)?;
    encoder.layer.norm = NormArgs::layer(config.number("layer_norm_eps", EPSILON)?);
    Ok(Box::new(Bert { config: encoder, first_position: None }))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let norm = NormArgs::layer(config.number("attention.layer_norm_epsilon", EPSILON)?);
    let mut encoder = gguf::decoder(config, weights, norm)?;
    let base = config.optional_number("rope.freq_base", ROPE_BASE)?.unwrap_or(ROPE_THETA);
    encoder.attention.rope = Some(RopeArgs::new(encoder.attention.head_dim, base));
    Ok(Box::new(Bert { config: encoder, first_position: None }))
}
