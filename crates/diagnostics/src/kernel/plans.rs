//! The tiny plans of the catalogue's entries. Only their shapes and codecs matter, not their numbers.

use anyhow::{Result, ensure};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{Activation, Attention, Builder, Index, Norm, NormKind, Rope, Route, Value};
use std::collections::BTreeMap;

/// Matrices are bounded because their random weights are really made and packed, which takes time and memory.
const MAX_WEIGHTS: usize = 1 << 31;
const MAX_SIDE: usize = 1 << 20;

/// An entry's sizes, by the names of their options.
pub struct Sizes(pub BTreeMap<&'static str, usize>);

impl Sizes {
    /// A size that the entry has no option for, such as the tokens of a GEMV, is 1.
    pub fn get(&self, option: &str) -> usize {
        self.0.get(option).copied().unwrap_or(1)
    }
}

/// An entry's plan under construction.
pub struct EntryBuilder<'a> {
    pub builder: Builder,
    pub sizes: &'a Sizes,
    /// The codec of its matrices.
    pub codec: Codec,
}

impl EntryBuilder<'_> {
    fn input(&mut self, width: usize) -> Result<Value> {
        check_matrix_size(1, width)?;
        let table = self.builder.weight(Tensor::random("input", Codec::F32, 1, width, 1)?.matrix()?);
        Ok(self.builder.embed(table, Index::Token, 1.0)?)
    }

    fn rms_norm(&mut self, x: Value) -> Result<Value> {
        let weight = vec![1.0; self.builder.shape(x).width].into();
        Ok(self.builder.norm(x, Norm { kind: NormKind::Rms, weight, bias: None, epsilon: 1e-6 })?)
    }

    fn linear(&mut self, x: Value, rows: usize) -> Result<Value> {
        let cols = self.builder.shape(x).width;
        check_matrix_size(rows, cols)?;
        let weight = self.builder.weight(Tensor::random("weights", self.codec, rows, cols, 1)?.matrix()?);
        Ok(self.builder.linear(x, weight, None)?)
    }

    /// RoPE and attention. `make_input` makes each of the queries, the keys and the values, given its width.
    fn attention(&mut self, make_input: impl Fn(&mut Self, usize) -> Result<Value>) -> Result<Value> {
        let heads = self.sizes.get("heads");
        let kv_heads = self.sizes.get("kv-heads");
        let head_dim = self.sizes.get("head-size");
        let q = make_input(self, heads * head_dim)?;
        let k = make_input(self, kv_heads * head_dim)?;
        let v = make_input(self, kv_heads * head_dim)?;
        let rope = Rope {
            head_dim,
            frequencies: vec![1.0; head_dim / 2].into(),
            magnitude: 1.0,
            temperature: None,
            axes: None,
        };
        let q = self.builder.rope(q, rope.clone())?;
        let k = self.builder.rope(k, rope)?;
        let attention = Attention {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale: 1.0,
            window: None,
            softcap: None,
            values_are_keys: false,
            bidirectional: false,
            sees_whole_images: false,
        };
        Ok(self.builder.attention(q, k, v, attention)?)
    }
}

fn check_matrix_size(rows: usize, cols: usize) -> Result<()> {
    let is_small = rows.max(cols) <= MAX_SIDE && rows.checked_mul(cols).is_some_and(|weights| weights <= MAX_WEIGHTS);
    ensure!(is_small, "{rows} by {cols} is past the limit of {MAX_SIDE} a side and {MAX_WEIGHTS} weights");
    Ok(())
}

pub fn matmul(entry: &mut EntryBuilder) -> Result<Value> {
    let x = entry.input(entry.sizes.get("cols"))?;
    entry.linear(x, entry.sizes.get("rows"))
}

pub fn binary_low_rank_matmul(entry: &mut EntryBuilder) -> Result<Value> {
    let rows = entry.sizes.get("rows");
    let cols = entry.sizes.get("cols");
    let rank = entry.sizes.get("rank");
    let paths = entry.sizes.get("paths");
    check_matrix_size(rows + cols, rank * paths)?;
    let tensor = Tensor::random_blr("weights", rows, cols, paths, rank, 1)?;
    let x = entry.input(cols)?;
    let weight = entry.builder.weight(tensor.matrix()?);
    Ok(entry.builder.linear(x, weight, None)?)
}

pub fn rms_norm(entry: &mut EntryBuilder) -> Result<Value> {
    let x = entry.input(entry.sizes.get("cols"))?;
    entry.rms_norm(x)
}

/// Attention, with the norm and the projections before it.
pub fn projected_attention(entry: &mut EntryBuilder) -> Result<Value> {
    let normed = rms_norm(entry)?;
    entry.attention(|entry, width| entry.linear(normed, width))
}

pub fn attention(entry: &mut EntryBuilder) -> Result<Value> {
    entry.attention(EntryBuilder::input)
}

/// A SwiGLU block with its norm and its residual.
pub fn feed_forward(entry: &mut EntryBuilder) -> Result<Value> {
    let hidden_size = entry.sizes.get("cols");
    let intermediate_size = entry.sizes.get("rows");
    let x = entry.input(hidden_size)?;
    let normed = entry.rms_norm(x)?;
    let gate = entry.linear(normed, intermediate_size)?;
    let up = entry.linear(normed, intermediate_size)?;
    let gate = entry.builder.activate(gate, Activation::Silu)?;
    let gated = entry.builder.mul(gate, up)?;
    let down = entry.linear(gated, hidden_size)?;
    Ok(entry.builder.add(x, down)?)
}

/// A row to sample from. Its width does not change the kernel.
pub fn logits(entry: &mut EntryBuilder) -> Result<Value> {
    entry.input(4096)
}

pub fn route(entry: &mut EntryBuilder) -> Result<Value> {
    let scores = entry.input(entry.sizes.get("experts"))?;
    Ok(entry.builder.route(scores, Route::softmax(1))?)
}
