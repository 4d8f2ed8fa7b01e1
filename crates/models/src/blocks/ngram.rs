//! Hashed n-gram embeddings, which Qwen4 calls per-layer embeddings (PLE). Each residual stream gates a token's
//! embedding by how well it matches that, and gets the result and a dilated convolution of it.

use super::hyper_connection::{StreamArgs, stream_norm};
use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::{MAX_CONV_TAPS, MAX_NGRAM_ROWS};
use crate::weights::{Channels, MatrixSpec, Name, VectorKind};
use lowbeam_codec::Matrix;
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Conv, NgramHash, NgramTable, Value, WeightRole};

const TABLE: Name = Name::new("{layer}.ple.ple_embedding.ngram_embedding.weight", "per_layer_token_embd.weight");
const TABLE_SHARD: Name =
    Name::new("{layer}.ple.ple_embedding.ngram_embedding.shard_{expert}.weight", "per_layer_token_embd.weight");
const MULTIPLIERS: Name = Name::hf_only("{layer}.ple.ple_embedding.layer_multipliers");
const HEAD_OFFSETS: Name = Name::hf_only("{layer}.ple.ple_embedding.ngram_heads_offsets");
const HEAD_SIZES: Name = Name::hf_only("{layer}.ple.ple_embedding.ngram_heads_vocab_sizes");
const KEY_PROJ: Name = Name::new("{layer}.ple.key_proj.weight", "{layer}.ple_key.weight");
const VALUE_PROJ: Name = Name::new("{layer}.ple.value_proj.weight", "{layer}.ple_value.weight");
const KEY_NORM: Name = Name::new("{layer}.ple.norm_key.weight", "{layer}.ple_norm_key.weight");
const QUERY_NORM: Name = Name::new("{layer}.ple.norm_query.weight", "{layer}.ple_norm_query.weight");
const CONV_NORM: Name = Name::new("{layer}.ple.norm_conv.weight", "{layer}.ple_norm_conv.weight");
const CONV: Name = Name::new("{layer}.ple.conv1d.weight", "{layer}.ple_conv1d.weight");

pub struct NgramArgs {
    pub hash: NgramHash,
    /// The numbers in a row of the table.
    pub head_dim: usize,
    /// The rows of the table, with its padding. Without it, the table's tensor gives them.
    pub rows: Option<usize>,
    /// The tensors into which the table is cut, unless the file has it whole.
    pub shards: usize,
    /// The size of the convolution's kernel, whose taps lie as far apart as the longest n-gram is long.
    pub taps: usize,
}

/// Returns the streams with the embeddings added.
pub fn add_ngram_embedding(
    model: &mut ModelBuilder,
    streams: Value,
    args: &NgramArgs,
    stream_args: &StreamArgs,
) -> Result<Value> {
    let hidden = model.dimensions.hidden;
    let width = stream_args.streams * hidden;
    let hash = &args.hash;
    let (offsets, sizes): (Vec<u64>, Vec<u64>) = hash.heads.iter().copied().unzip();
    for (name, integers) in [(MULTIPLIERS, &hash.multipliers), (HEAD_OFFSETS, &offsets), (HEAD_SIZES, &sizes)] {
        model.weights.expect_integers(name, integers)?;
    }
    let shards = table_shards(model, args)?;
    let embedding = model.plan.ngram_embed(NgramTable { hash: hash.clone(), shards })?;

    let embedding_width = hash.heads.len() * args.head_dim;
    let key_proj = model.weights.projection(MatrixSpec::new(KEY_PROJ, width, embedding_width))?;
    let value_proj = model.weights.projection(MatrixSpec::new(VALUE_PROJ, hidden, embedding_width))?;
    let keys = model.linear(embedding, &key_proj)?;
    let value = model.linear(embedding, &value_proj)?;
    let keys = stream_norm(model, keys, KEY_NORM, 1.0, stream_args)?;
    let queries = stream_norm(model, streams, QUERY_NORM, 1.0, stream_args)?;
    let gates = model.plan.stream_gate(keys, queries, stream_args.streams)?;
    let gated = model.plan.spread(value, Some(gates), stream_args.scales(1.0))?;

    let normed = stream_norm(model, gated, CONV_NORM, 1.0, stream_args)?;
    let conv = dilated_conv(model, width, args.taps, hash.multipliers.len())?;
    let convolved = model.plan.conv(normed, conv)?;
    let convolved = model.plan.activate(convolved, Activation::Silu)?;
    let sum = model.plan.add(gated, convolved)?;
    model.plan.add(streams, sum)
}

fn table_shards(model: &mut ModelBuilder, args: &NgramArgs) -> Result<Vec<Matrix>> {
    let weights = &mut model.weights;
    let rows = weights.given_or_rows(args.rows, TABLE, MAX_NGRAM_ROWS)?;
    let spec = |name, rows| MatrixSpec::new(name, rows, args.head_dim).role(WeightRole::NgramEmbedding);
    if weights.has(TABLE) {
        return Ok(vec![weights.projection(spec(TABLE, rows))?.matrix]);
    }
    let shard_rows = rows.div_ceil(args.shards);
    let shards = (0..rows).step_by(shard_rows).enumerate();
    shards.map(|(index, first)| weights.shard(spec(TABLE_SHARD, shard_rows.min(rows - first)), index)).collect()
}

/// A dilated convolution is an ordinary one with zeros between its taps.
fn dilated_conv(model: &mut ModelBuilder, channels: usize, taps: usize, dilation: usize) -> Result<Conv> {
    let reach = (taps - 1) * dilation + 1;
    ensure!(reach <= MAX_CONV_TAPS, "a convolution over {reach} tokens is over the limit of {MAX_CONV_TAPS}");
    let stored = model.weights.vector(CONV, VectorKind::ConvKernel { taps }, channels, Channels::Plain)?;
    let mut weights = vec![0.0; channels * reach];
    for (index, &weight) in stored.iter().enumerate() {
        weights[index / taps * reach + index % taps * dilation] = weight;
    }
    Ok(Conv { taps: reach, weights: weights.into(), bias: None })
}

/// The hash that a Hugging Face config describes. Its heads have consecutive primes for their sizes, and its
/// multipliers come from SplitMix64.
pub struct HashRecipe {
    pub order: usize,
    pub heads_per_order: usize,
    pub vocabulary: usize,
    pub seed: u64,
    pub separator: u32,
    /// No further head may be smaller. Each layer's heads go on from those of the layer before.
    pub least_head_size: u64,
    /// The layers that have had their hash so far.
    pub layers_before: u64,
}

impl HashRecipe {
    pub fn next_hash(&mut self) -> NgramHash {
        const LAYER_SEED_STEP: u64 = 10_007;
        let mut state = self.seed.wrapping_add(LAYER_SEED_STEP * self.layers_before);
        self.layers_before += 1;
        // The product of a multiplier and a token stays within an i64. The generator's first output is not used.
        let half_bound = (i64::MAX as u64 / self.vocabulary as u64 / 2).max(1);
        let outputs = std::iter::repeat_with(|| split_mix_64(&mut state)).skip(1);
        let multipliers = outputs.take(self.order).map(|output| 2 * (output % half_bound) + 1).collect();

        let mut heads = Vec::new();
        let mut first_row = 0;
        for size in
            (self.least_head_size..).filter(|&size| is_prime(size)).take((self.order - 1) * self.heads_per_order)
        {
            heads.push((first_row, size));
            first_row += size;
            self.least_head_size = size + 1;
        }
        NgramHash { multipliers, heads, separator: self.separator }
    }
}

fn split_mix_64(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
