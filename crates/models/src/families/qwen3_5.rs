//! Qwen3.5, a hybrid: most layers are gated delta nets, and every few have gated attention. It is dense, or has MoE
//! layers with a shared expert. Its checkpoints have an MTP head.

use super::prelude::*;
use lowbeam_error::ensure;

pub const QWEN3_5: Family = Family {
    name: "qwen3_5",
    class: "Qwen3_5",
    gguf_name: "qwen35",
    hf_layout: Layout { zero_centered_norms: true, ..Layout::HF },
    gguf_layout: Layout {
        renames: &[(LayerNorms::PRE_NORM.before_ffn, "{layer}.post_attention_norm.weight")],
        ..Layout::GGUF
    },
    from_hf: |config| Ok(Box::new(Qwen35::read_hf(config)?)),
    from_gguf: |config, weights| Ok(Box::new(Qwen35::read_gguf(config, weights)?)),
    tiny_config: |hidden| {
        json!({
            "num_hidden_layers": 4, "full_attention_interval": 3, "mtp_num_hidden_layers": 1,
            "shared_expert_intermediate_size": hidden, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 32, "linear_value_head_dim": hidden / 4,
        })
    },
};

pub const QWEN3_5_MOE: Family = Family {
    name: "qwen3_5_moe",
    class: "Qwen3_5Moe",
    gguf_name: "qwen35moe",
    from_hf: moe_from_hf,
    from_gguf: moe_from_gguf,
    ..QWEN3_5
};

pub struct Qwen35 {
    pub config: DecoderConfig,
    pub delta_net: DeltaNetArgs,
    /// The layers that are delta nets.
    pub linear_layers: LayerSet,
    pub moe: Option<MoeArgs>,
}

fn moe_from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    config.expect("norm_topk_prob", true)?;
    let shared_width = config.optional_size("shared_expert_intermediate_size", MAX_WIDTH)?;
    let moe = with_shared_expert(hf::moe(config, true)?, shared_width);
    Ok(Box::new(Qwen35 { moe: Some(moe), ..Qwen35::read_hf(config)? }))
}

fn moe_from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let moe = with_shared_expert(gguf::moe(config)?, None);
    Ok(Box::new(Qwen35 { moe: Some(moe), ..Qwen35::read_gguf(config, weights)? }))
}

pub fn with_shared_expert(moe: MoeArgs, width: Option<usize>) -> MoeArgs {
    MoeArgs { shared_expert: Some(SharedExpertArgs { width, bias: false, is_gated: true }), ..moe }
}

/// Where no key lists the layers, the last of every few has attention.
fn periodic_linear_layers(config: &Config) -> Result<LayerSet> {
    Ok(LayerSet::ExceptEvery(config.optional_size("full_attention_interval", usize::MAX)?.unwrap_or(4)))
}

impl Qwen35 {
    pub fn read_hf(config: &Config) -> Result<Self> {
        let config = &config.with_defaults(json!({
            "head_dim": 256, "max_position_embeddings": 32_768, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        }));
        config.expect("attn_output_gate", true)?;
        // These also choose the activations inside the delta net.
        for key in ["hidden_act", "output_gate_type"] {
            if config.activation(key)? != Activation::Silu {
                return Err(config.unsupported(key, config.text(key)?));
            }
        }
        let decoder = hf::rotary_decoder(config, Rotary::Partial(0.25))?;
        let linear_layers = match hf::layer_types(config, decoder.dimensions.layers, "linear_attention")? {
            Some(listed) => listed,
            None => periodic_linear_layers(config)?,
        };
        let delta_net = hf::delta_net(config, decoder.layer.norm)?;
        Ok(Self { config: decoder, delta_net, linear_layers, moe: None })
    }

    /// llama.cpp puts a delta net's sizes in the keys that it has for Mamba.
    pub fn read_gguf(config: &Config, weights: &mut Weights) -> Result<Self> {
        let decoder = gguf::partly_rotary_decoder(config, weights)?;
        let blocks = config.size("block_count", MAX_LAYERS)?;
        let listed = config.list("attention.recurrent_layers", blocks, serde_json::Value::as_bool)?;
        let linear_layers = listed.map(LayerSet::Listed).unwrap_or(periodic_linear_layers(config)?);
        let value_heads = config.size("ssm.time_step_rank", MAX_HEADS)?;
        let width = config.size("ssm.inner_size", value_heads * MAX_HEAD_DIM)?;
        ensure!(width.is_multiple_of(value_heads), "the config's ssm.inner_size is not {value_heads} equal heads");
        let delta_net = DeltaNetArgs {
            key_heads: config.size("ssm.group_count", MAX_HEADS)?,
            value_heads,
            key_dim: config.size("ssm.state_size", MAX_HEAD_DIM)?,
            value_dim: width / value_heads,
            taps: config.size("ssm.conv_kernel", MAX_CONV_TAPS)?,
            epsilon: decoder.layer.norm.epsilon,
            fused_by_key_head: false,
            gate: Activation::Silu,
        };
        Ok(Self { config: decoder, delta_net, linear_layers, moe: None })
    }

    fn layer(&self, model: &mut ModelBuilder, x: Value, is_linear: bool) -> Result<Value> {
        let config = &self.config;
        let attention_args =
            AttentionArgs { qk_norm: Some(config.layer.norm), output_gate: true, ..config.attention.clone() };
        decoder_layer(
            model,
            x,
            &config.layer,
            |model, x| {
                if is_linear {
                    gated_delta_net(model, x, &self.delta_net)
                } else {
                    attention(model, x, &attention_args)
                }
            },
            |model, x| moe_or_mlp(model, x, self.moe.as_ref(), &config.mlp),
        )
    }
}

impl Architecture for Qwen35 {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let mut x = token_embedding(model, &self.config.embedding)?;
        for layer in 0..self.config.dimensions.layers {
            model.begin_layer(layer)?;
            x = self.layer(model, x, self.linear_layers.contains(layer))?;
        }
        lm_head(model, x, &self.config.lm_head)
    }

    /// The head's layer always has attention.
    fn mtp_head(&self, model: &mut ModelBuilder) -> Result<Value> {
        mtp_head(model, &self.config.embedding, &self.config.lm_head, |model, x| self.layer(model, x, false))
    }
}
