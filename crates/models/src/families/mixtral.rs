//! Mixtral, which is Mistral with a mixture of experts for each feed-forward network. Its GGUF files say that they are
//! Llama.

use super::llama::LLAMA;
use super::prelude::*;

pub const MIXTRAL: Family = Family {
    name: "mixtral",
    class: "Mixtral",
    hf_layout: Layout {
        synonyms: &[
            (".block_sparse_moe.", ".mlp."),
            (".w1.", ".gate_proj."),
            (".w2.", ".down_proj."),
            (".w3.", ".up_proj."),
            // Only MiniMax-M2, which shares this layout, has this one.
            (".e_score_correction_bias", ".expert_bias"),
        ],
        ..Layout::HF
    },
    from_hf,
    from_gguf,
    tiny_config: |_| json!({}),
    ..LLAMA
};

/// Llama's decoder with experts. Other families that differ from it only in their blocks' arguments use it too.
pub struct Mixtral {
    pub config: DecoderConfig,
    pub moe: MoeArgs,
    /// The number of layers at the start that have a dense feed-forward network.
    pub dense_layers: usize,
}

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    }));
    let mut mixtral = Mixtral::read_hf(config, Rotary::WholeHead)?;
    mixtral.config.attention.window = config.optional_size("sliding_window", MAX_CONTEXT)?;
    Ok(Box::new(mixtral))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Mixtral { config: gguf::rotary_decoder(config, weights)?, moe: gguf::moe(config)?, dense_layers: 0 }))
}

impl Mixtral {
    /// Reads the keys that MiniMax-M2 has too. An expert's width is the config's `intermediate_size`.
    pub fn read_hf(config: &Config, rotary: Rotary) -> Result<Self> {
        config.refuse(&["attention_bias"])?;
        let decoder = hf::rotary_decoder(config, rotary)?;
        let moe = MoeArgs { width: decoder.mlp.width, ..hf::moe(config, true)? };
        Ok(Self { config: decoder, moe, dense_layers: 0 })
    }

    fn layer(&self, model: &mut ModelBuilder, x: Value, has_experts: bool) -> Result<Value> {
        let config = &self.config;
        decoder_layer(
            model,
            x,
            &config.layer,
            |model, x| attention(model, x, &config.attention),
            |model, x| moe_or_mlp(model, x, has_experts.then_some(&self.moe), &config.mlp),
        )
    }
}

impl Architecture for Mixtral {
    fn dimensions(&self) -> Dimensions {
        self.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let mut x = token_embedding(model, &self.config.embedding)?;
        for layer in 0..self.config.dimensions.layers {
            model.begin_layer(layer)?;
            x = self.layer(model, x, layer >= self.dense_layers)?;
        }
        lm_head(model, x, &self.config.lm_head)
    }

    /// GLM's checkpoints have such a head, whose layer always has experts.
    fn mtp_head(&self, model: &mut ModelBuilder) -> Result<Value> {
        mtp_head(model, &self.config.embedding, &self.config.lm_head, |model, x| self.layer(model, x, true))
    }
}
