//! Qwen4 is Qwen3.5 with three changes: hyper-connections in place of the layers' norms, sparse attention, and in the
//! MoE models hashed n-gram embeddings. `qwen4_exp` is its preview, Qwen3.8-Flash-Next.

use super::prelude::*;
use super::qwen3_5::{QWEN3_5, Qwen35, with_shared_expert};
use crate::blocks::ends::begin_lm_head;
use crate::blocks::hyper_connection::{
    AROUND_FFN, AROUND_MIXER, FINAL_MIXER, StreamArgs, hyper_connection, mix_streams,
};
use crate::blocks::indexer::IndexerArgs;
use crate::blocks::mtp::mtp_head_of_streams;
use crate::blocks::ngram::{HashRecipe, NgramArgs, add_ngram_embedding};
use lowbeam_error::ensure;
use lowbeam_plan::{Indexer, NgramHash, PAGE_TOKENS, Sparsity};
use serde_json::Value as Json;
use std::collections::BTreeMap;

pub const QWEN4_EXP: Family = Family {
    name: "qwen4_exp",
    class: "Qwen4Exp",
    gguf_name: "qwen4exp",
    // mlx-vlm has its own name for the shards of the n-gram table.
    hf_layout: Layout { synonyms: &[(".shards.", ".shard_")], ..QWEN3_5.hf_layout },
    gguf_layout: Layout::GGUF,
    from_hf: moe_from_hf,
    from_gguf,
    tiny_config: |hidden| tiny_config(hidden, json!({"ple_layer_ids": [1], "output_gate_type": "sigmoid"})),
};

pub const QWEN4_MOE: Family = Family {
    name: "qwen4_moe",
    class: "Qwen4Moe",
    from_hf: |config| moe_from_hf(&with_indexer_defaults(config, 4)),
    tiny_config: |hidden| tiny_config(hidden, json!({"ple_layer_ids": [1], "mtp_num_hidden_layers": 1})),
    ..QWEN4_EXP
};

pub const QWEN4: Family = Family {
    name: "qwen4",
    class: "Qwen4",
    from_hf: |config| Ok(Box::new(Qwen4::read_hf(&with_indexer_defaults(config, 16))?)),
    tiny_config: |hidden| tiny_config(hidden, json!({})),
    ..QWEN4_EXP
};

/// Its budget keeps every block, since random scores are often near a tie that any rounding would tip.
fn tiny_config(hidden: usize, mut config: Json) -> Json {
    let shared = json!({
        "full_attention_interval": 2, "shared_expert_intermediate_size": hidden, "hc_lowrank": hidden,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
        "linear_value_head_dim": hidden / 4, "indexer_n_heads": 2, "indexer_kv_heads": 1,
        "indexer_head_dim": hidden / 4, "indexer_budget": 512, "indexer_compress_ratio": 4,
        "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 3, "eos_token_id": 2,
    });
    for (key, value) in shared.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}

struct Qwen4 {
    base: Qwen35,
    streams: StreamArgs,
    indexer: IndexerArgs,
    /// The n-gram embeddings, by the layer before which they are added.
    ngrams: BTreeMap<usize, NgramArgs>,
}

fn with_indexer_defaults(config: &Config, heads: usize) -> Config {
    config.with_defaults(json!({
        "indexer_n_heads": heads, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4,
    }))
}

fn moe_from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    let config = &config.with_defaults(json!({"num_experts_per_tok": 10, "norm_topk_prob": true}));
    let mut qwen4 = Qwen4::read_hf(config)?;
    let shared_width = config.optional_size("shared_expert_intermediate_size", MAX_WIDTH)?;
    qwen4.base.moe = Some(with_shared_expert(hf::moe(config, config.flag("norm_topk_prob")?)?, shared_width));
    qwen4.ngrams = read_hf_ngrams(config, qwen4.dimensions())?;
    Ok(Box::new(qwen4))
}

fn read_hf_ngrams(config: &Config, dimensions: Dimensions) -> Result<BTreeMap<usize, NgramArgs>> {
    let layer_ids = config.indices("ple_layer_ids")?;
    if layer_ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let config = config.with_defaults(json!({
        "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128, "seed": 1234, "split_ngram_parts": 512,
    }));
    let layers = dimensions.layers;
    ensure!(
        layer_ids.len() <= MAX_NGRAM_LAYERS && layer_ids.iter().all(|id| (1..=layers).contains(id)),
        "the config's ple_layer_ids must be at most {MAX_NGRAM_LAYERS} numbers from 1 to {layers}"
    );
    let vocabulary = config.size("vocab_size", MAX_VOCABULARY)?;
    let eos = config.required("eos_token_id", config.get("eos_token_id"))?;
    let separator = eos.get(0).unwrap_or(eos).as_u64().filter(|&token| token < vocabulary as u64);
    let mut recipe = HashRecipe {
        order: config.size("ngram_size", NgramHash::MAX_ORDER)?,
        heads_per_order: config.size("heads_per_ngram", MAX_NGRAM_HEADS)?,
        vocabulary,
        seed: config.count("seed", usize::MAX)? as u64,
        separator: separator.ok_or_else(|| config.unsupported("eos_token_id", eos))? as u32,
        least_head_size: config.size("ngram_vocab_size_base", MAX_NGRAM_ROWS)? as u64,
        layers_before: 0,
    };
    let heads = (recipe.order - 1) * recipe.heads_per_order;
    let width = config.optional_size("ple_embed_dim", MAX_WIDTH)?.unwrap_or(dimensions.hidden);
    ensure!(width.is_multiple_of(heads), "n-gram embeddings of {width} values are not {heads} equal heads");
    let row_multiple = config.size("make_ngram_vocab_size_divisible_by", MAX_NGRAM_ROWS)?;
    let shards = config.size("split_ngram_parts", MAX_NGRAM_SHARDS)?;
    let taps = config.size("ple_conv_kernel_size", MAX_CONV_TAPS)?;
    let layer_args = |id: &usize| {
        let hash = recipe.next_hash();
        let used_rows: u64 = hash.heads.iter().map(|&(_, size)| size).sum();
        let rows = Some((used_rows as usize).next_multiple_of(row_multiple));
        (id - 1, NgramArgs { hash, head_dim: width / heads, rows, shards, taps })
    };
    Ok(layer_ids.iter().map(layer_args).collect())
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    let mut base = Qwen35::read_gguf(config, weights)?;
    base.moe = Some(with_shared_expert(gguf::moe(config)?, None));
    // No key records the gate, and llama.cpp takes this one.
    base.delta_net.gate = Activation::Sigmoid;

    const RATIOS: &str = "attention.compress_ratios";
    let blocks = config.size("block_count", MAX_LAYERS)?;
    let ratios = config.required(RATIOS, config.list(RATIOS, blocks, Json::as_u64)?)?;
    let block_len = ratios.iter().copied().max().unwrap_or(0);
    let mut attention_layers = (0..base.config.dimensions.layers).filter(|&layer| !base.linear_layers.contains(layer));
    ensure!(
        block_len > 0 && attention_layers.all(|layer| ratios[layer] == block_len),
        "the GGUF's {RATIOS} does not give every attention layer one size of block. llama.cpp's converter writes 0 \
         there if its transformers knows Qwen4: convert again with an older one, or run the safetensors"
    );
    let indexer_keys = ["attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k"];
    let stream_keys = ["hyper_connection.count", "hyper_connection.low_rank"];
    let qwen4 = Qwen4::new(base, config, stream_keys, indexer_keys, block_len as usize)?;
    Ok(Box::new(Qwen4 { ngrams: read_gguf_ngrams(config, qwen4.dimensions())?, ..qwen4 }))
}

fn read_gguf_ngrams(config: &Config, dimensions: Dimensions) -> Result<BTreeMap<usize, NgramArgs>> {
    let layers = config.indices("ple.layers")?;
    let Some(&layer) = layers.first() else { return Ok(BTreeMap::new()) };
    // A file has only one table.
    ensure!(layers.len() == 1 && layer < dimensions.layers, config.unsupported("ple.layers", json!(layers)));
    let order = config.size("ple.ngram_size", NgramHash::MAX_ORDER)?;
    let heads = (order - 1) * config.size("ple.heads_per_ngram", MAX_NGRAM_HEADS)?;
    let integers = |key, len| config.required(key, config.list(key, len, Json::as_u64)?);
    let offsets = integers("ple.head_offsets", heads)?;
    config.required("ple.eos_token_id", config.get("ple.eos_token_id"))?;
    // llama.cpp hashes this token in place of an image, which text has none of.
    config.get("ple.image_token_id");
    let hash = NgramHash {
        multipliers: integers("ple.layer_multipliers", order)?,
        heads: offsets.into_iter().zip(integers("ple.head_vocab_sizes", heads)?).collect(),
        separator: config.count("ple.eos_token_id", MAX_VOCABULARY)? as u32,
    };
    let head_dim = config.size("embedding_length_per_layer_input", MAX_WIDTH)?;
    let taps = config.size("ple.conv_kernel", MAX_CONV_TAPS)?;
    Ok([(layer, NgramArgs { hash, head_dim, rows: None, shards: 1, taps })].into())
}

impl Qwen4 {
    /// A model with no n-gram embeddings, from the names that its format has for the keys.
    fn new(
        base: Qwen35,
        config: &Config,
        [streams_key, rank_key]: [&str; 2],
        [heads_key, head_dim_key, budget_key]: [&str; 3],
        block_len: usize,
    ) -> Result<Self> {
        let epsilon = base.config.layer.norm.epsilon;
        let streams = StreamArgs {
            streams: config.size(streams_key, MAX_STREAMS)?,
            rank: config.size(rank_key, MAX_WIDTH)?,
            epsilon,
        };
        let budget = config.size(budget_key, MAX_SPARSE_BUDGET)?;
        ensure!(budget.is_multiple_of(block_len), "the config's {budget_key} is not whole blocks of {block_len} keys");
        let indexer = IndexerArgs {
            heads: config.size(heads_key, Indexer::MAX_HEADS)?,
            head_dim: config.size(head_dim_key, MAX_HEAD_DIM)?,
            sparsity: Sparsity { block_len, kept_blocks: budget / block_len },
            rope: config.required("rope_theta", base.config.attention.rope.clone())?,
            epsilon,
        };
        Ok(Self { base, streams, indexer, ngrams: BTreeMap::new() })
    }

    /// Reads a dense model.
    fn read_hf(config: &Config) -> Result<Self> {
        let mut config = config.with_defaults(json!({"hc_count": 4, "hc_lowrank": 320, "partial_rotary_factor": 1}));
        config.expect("indexer_kv_heads", 1)?;
        let gate = match config.optional_text("output_gate_type")? {
            Some("sigmoid") => Activation::Sigmoid,
            None | Some("silu") => Activation::Silu,
            Some(other) => return Err(config.unsupported("output_gate_type", other)),
        };
        config.remove("output_gate_type");
        // Published configs call the sparse layers full attention, as Qwen3.5 calls its own. transformers renames them.
        let as_published =
            |kind: &Json| Some(if kind == "indexed_attention" { json!("full_attention") } else { kind.clone() });
        if let Some(layer_types) = config.entries("layer_types", as_published)? {
            config.set("layer_types", layer_types);
        }

        let mut base = Qwen35::read_hf(&config)?;
        base.delta_net.gate = gate;
        let block_len = config.size("indexer_compress_ratio", PAGE_TOKENS)?;
        let indexer_keys = ["indexer_n_heads", "indexer_head_dim", "indexer_budget"];
        Self::new(base, &config, ["hc_count", "hc_lowrank"], indexer_keys, block_len)
    }

    fn layer(&self, model: &mut ModelBuilder, streams: Value, is_linear: bool) -> Result<Value> {
        let Qwen35 { config, delta_net, .. } = &self.base;
        let attention_args = AttentionArgs {
            qk_norm: Some(config.layer.norm),
            output_gate: true,
            indexer: Some(self.indexer.clone()),
            ..config.attention.clone()
        };
        let streams = hyper_connection(model, streams, AROUND_MIXER, &self.streams, |model, x| {
            if is_linear { gated_delta_net(model, x, delta_net) } else { attention(model, x, &attention_args) }
        })?;
        let streams = model.gather_in_last_layer(streams)?;
        hyper_connection(model, streams, AROUND_FFN, &self.streams, |model, x| match &self.base.moe {
            Some(moe_args) => moe(model, x, moe_args),
            None => mlp(model, x, &config.mlp),
        })
    }
}

impl Architecture for Qwen4 {
    fn dimensions(&self) -> Dimensions {
        self.base.config.dimensions
    }

    fn forward(&self, model: &mut ModelBuilder) -> Result<Value> {
        let config = &self.base.config;
        let x = token_embedding(model, &config.embedding)?;
        let mut streams = model.plan.spread(x, None, self.streams.scales(1.0))?;
        for layer in 0..config.dimensions.layers {
            model.begin_layer(layer)?;
            if let Some(ngram_args) = self.ngrams.get(&layer) {
                streams = add_ngram_embedding(model, streams, ngram_args, &self.streams)?;
            }
            streams = self.layer(model, streams, self.base.linear_layers.contains(layer))?;
        }
        let (streams, head) = begin_lm_head(model, streams, &config.lm_head)?;
        let x = mix_streams(model, streams, FINAL_MIXER, &self.streams)?;
        model.plan.linear(x, head, None)
    }

    /// The head's layer always has attention, and no n-gram embeddings.
    fn mtp_head(&self, model: &mut ModelBuilder) -> Result<Value> {
        let layer = |model: &mut ModelBuilder, streams| self.layer(model, streams, false);
        mtp_head_of_streams(model, &self.base.config.embedding, &self.streams, layer)
    }
}
