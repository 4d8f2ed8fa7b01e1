//! LFM3, which is LFM2 with norms on both sides of each block, a sigmoid gate for each head of attention, and local
//! layers with a sliding window and a RoPE of their own.

use super::lfm2::{LFM2, Lfm, NORMS};
use super::prelude::*;
use crate::blocks::attention::GATE_PROJ;
use crate::rope::RopeArgs;

pub const LFM3: Family = Family {
    name: "lfm3",
    class: "Lfm3",
    gguf_name: "lfm3",
    gguf_layout: Layout::GGUF,
    from_hf,
    from_gguf,
    tiny_config: |_| {
        json!({
            "num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"], "sliding_window": 24,
        })
    },
    ..LFM2
};

const POST_OPERATOR_NORM: Name = Name::new("{layer}.post_operator_norm.weight", "{layer}.post_attention_norm.weight");
const POST_FFN_NORM: Name = Name::new("{layer}.post_ffn_norm.weight", "{layer}.post_ffw_norm.weight");

/// What LFM3 adds to LFM2.
struct Additions {
    has_post_norms: bool,
    has_gate: bool,
    local_layers: LayerSet,
    window: usize,
    local_rope: RopeArgs,
}

#[derive(Clone, Copy, PartialEq)]
enum LayerType {
    Conv,
    Sliding,
    Full,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let defaults = json!({
        "num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256,
        "use_sandwich_norm": true, "use_attention_gate": true,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    });
    let config = &Lfm::hf_config(config, defaults)?;
    config.refuse(&["rope_scaling"])?;
    let mut decoder = hf::decoder(config)?;
    decoder.attention.rope = Some(hf::rope_of_layer_type(config, "full_attention", &decoder, Rotary::WholeHead)?);

    let types = layer_types(config, decoder.dimensions.layers)?;
    let layers_of = |wanted| LayerSet::Listed(types.iter().map(|&layer_type| layer_type == wanted).collect());
    let additions = Additions {
        has_post_norms: config.flag("use_sandwich_norm")?,
        has_gate: config.flag("use_attention_gate")?,
        local_layers: layers_of(LayerType::Sliding),
        window: config.size("sliding_window", MAX_CONTEXT)?,
        local_rope: hf::rope_of_layer_type(config, "sliding_attention", &decoder, Rotary::WholeHead)?,
    };
    Ok(additions.add_to(Lfm::new(decoder, &layers_of(LayerType::Conv), config.size("conv_L_cache", MAX_CONV_TAPS)?)))
}

fn layer_types(config: &Config, layers: usize) -> Result<Vec<LayerType>> {
    let read_type = |entry: &serde_json::Value| match entry.as_str()? {
        "conv" => Some(LayerType::Conv),
        "sliding_attention" => Some(LayerType::Sliding),
        "full_attention" => Some(LayerType::Full),
        _ => None,
    };
    let default_type = |layer: usize| match layer % 4 {
        0 if layer > 0 => LayerType::Sliding,
        2 => LayerType::Full,
        _ => LayerType::Conv,
    };
    Ok(config.list("layer_types", layers, read_type)?.unwrap_or_else(|| (0..layers).map(default_type).collect()))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    // This tensor is all that tells which pairs of a global layer rotate.
    weights.given_or_columns(None, gguf::ROPE_FACTORS, MAX_HEAD_DIM)?;
    let lfm = Lfm::read_gguf(config, weights)?;
    let layers = lfm.config.dimensions.layers;
    let additions = Additions {
        has_post_norms: weights.has(POST_OPERATOR_NORM),
        has_gate: weights.any_layer_has(layers, GATE_PROJ),
        local_layers: config.required(gguf::SLIDING_PATTERN, gguf::sliding_layers(config, layers)?)?,
        window: config.size("attention.sliding_window", MAX_CONTEXT)?,
        local_rope: RopeArgs::new(lfm.config.attention.head_dim, config.number("rope.freq_base_swa", ROPE_BASE)?),
    };
    Ok(additions.add_to(lfm))
}

impl Additions {
    fn add_to(self, mut lfm: Lfm) -> Box<dyn Architecture> {
        if self.has_post_norms {
            lfm.config.layer.norms =
                LayerNorms { after_mixer: Some(POST_OPERATOR_NORM), after_ffn: Some(POST_FFN_NORM), ..NORMS };
        }
        for (layer, attention_args) in lfm.attention_by_layer.iter_mut().enumerate() {
            let Some(args) = attention_args else { continue };
            args.separate_gate =
                self.has_gate.then_some(GateArgs { activation: Activation::Sigmoid, is_per_head: true });
            if self.local_layers.contains(layer) {
                args.window = Some(self.window);
                args.rope = Some(self.local_rope.clone());
            }
        }
        Box::new(lfm)
    }
}
