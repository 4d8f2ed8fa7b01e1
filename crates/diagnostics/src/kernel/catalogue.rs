//! The kernels that can be printed. Each is a tiny plan, which is lowered as a model would be.

use crate::kernel::invalid;
use anyhow::Result;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_gpu::Bucket;
use lowbeam_gpu::kernel::{Spec, Target};
use lowbeam_plan::{Activation, Attention, Builder, Index, Norm, NormKind, Plan, Rope, Route, Value};
use std::collections::BTreeMap;

/// Random weights are really made and packed, which takes time and memory.
const MAX_WEIGHTS: usize = 1 << 31;
const MAX_SIDE: usize = 1 << 20;

pub struct Entry {
    pub name: &'static str,
    pub about: &'static str,
    /// The options of its shape, with their defaults.
    pub sizes: &'static [(&'static str, usize)],
    /// The default, if it has weights that `--codec` may change.
    pub codec: Option<Codec>,
    build: fn(&mut Draft) -> Result<Value>,
}

pub const TERNARY: [Codec; 3] = [Codec::Q1t, Codec::Tq1_0, Codec::Tq2_0];

pub const CATALOGUE: &[Entry] = &[
    Entry {
        name: "gemm",
        about: "A matrix times many rows: one kernel prepares the rows and one multiplies; one wide gemv in HLSL",
        sizes: &[("rows", 4096), ("cols", 4096), ("tokens", 512)],
        codec: Some(Codec::Q4tp),
        build: Draft::product,
    },
    Entry {
        name: "gemv",
        about: "A matrix times one row",
        sizes: &[("rows", 4096), ("cols", 4096)],
        codec: Some(Codec::Q4tp),
        build: Draft::product,
    },
    Entry {
        name: "ternary-gemv",
        about: "A matrix of -1, 0 and 1 times one row, from its packed bits",
        sizes: &[("rows", 4096), ("cols", 4096)],
        codec: Some(TERNARY[0]),
        build: Draft::product,
    },
    Entry {
        name: "blr",
        about: "A binary low-rank matrix, as two products: by its inner factors, then by the outer",
        sizes: &[("rows", 4096), ("cols", 4096), ("rank", 512), ("paths", 2), ("tokens", 1)],
        codec: None,
        build: |d| {
            let (rows, cols, rank) = (d.size("rows"), d.size("cols"), d.size("rank"));
            bounded(rows + cols, rank * d.size("paths"))?;
            let tensor = Tensor::random_blr("weights", rows, cols, d.size("paths"), rank, 1).map_err(invalid)?;
            let (x, weight) = (d.input(cols)?, d.plan.weight(tensor.matrix()?));
            Ok(d.plan.linear(x, weight, None)?)
        },
    },
    Entry {
        name: "rms-norm",
        about: "An RMS norm on its own; before a product, it is part of that kernel",
        sizes: &[("cols", 4096)],
        codec: None,
        build: |d| Ok(d.normed_input()?.1),
    },
    Entry {
        name: "qkv-rope",
        about: "The norm and the stacked q, k and v, then the kernel that rotates and stores: for 1 token, attention",
        sizes: &[("cols", 4096), ("heads", 32), ("kv-heads", 8), ("head-size", 128), ("tokens", 8)],
        codec: Some(Codec::Q4tp),
        build: |d| {
            let (_, x) = d.normed_input()?;
            d.attention(|d, width| d.linear(x, width))
        },
    },
    Entry {
        name: "feed-forward",
        about: "Two products: the norm and silu(gate) * up, then down and the residual",
        sizes: &[("rows", 12288), ("cols", 4096), ("tokens", 1)],
        codec: Some(Codec::Q4tp),
        build: |d| {
            let ((x, normed), rows) = (d.normed_input()?, d.size("rows"));
            let (gate, up) = (d.linear(normed, rows)?, d.linear(normed, rows)?);
            let gate = d.plan.activate(gate, Activation::Silu)?;
            let gated = d.plan.mul(gate, up)?;
            let down = d.linear(gated, d.size("cols"))?;
            Ok(d.plan.add(x, down)?)
        },
    },
    Entry {
        name: "decode-attention",
        about: "Rotates, stores and attends for one token a sequence; outside CUDA, a second kernel merges the splits",
        sizes: &[("heads", 32), ("kv-heads", 8), ("head-size", 128), ("sequences", 1)],
        codec: None,
        build: |d| d.attention(Draft::input),
    },
    Entry {
        name: "prefill-attention",
        about: "One kernel rotates and stores a prompt's keys and values, and one attends",
        sizes: &[("heads", 32), ("kv-heads", 8), ("head-size", 128), ("tokens", 512)],
        codec: None,
        build: |d| d.attention(Draft::input),
    },
    Entry {
        name: "top-k",
        about: "Picks the next token from the logits; their count and k are arguments of the launch",
        sizes: &[],
        codec: None,
        build: |d| d.input(4096),
    },
    Entry {
        name: "route",
        about: "Chooses the top k experts",
        sizes: &[("experts", 128)],
        codec: None,
        build: |d| {
            let scores = d.input(d.size("experts"))?;
            Ok(d.plan.route(scores, Route { top_k: 1, sigmoid: false, bias: None, normalize: true, scale: 1.0 })?)
        },
    },
];

impl Entry {
    /// The plan, and the step that launches the kernels.
    pub fn plan(&self, sizes: BTreeMap<&'static str, usize>, codec: Codec, target: &Target) -> Result<(Plan, Bucket)> {
        let mut draft = Draft { plan: Builder::default(), sizes, codec };
        let result = (self.build)(&mut draft).map_err(invalid)?;
        let round = |count: usize| Bucket::size(count, target);
        let spans = round(draft.size("sequences"));
        let rows = round(draft.size("tokens")).max(spans);
        let (decoding, picks) = (rows == spans, self.name == "top-k");
        let bucket = Bucket { rows, outputs: spans, spans, decoding, picks, keys: if decoding { 4096 } else { 0 } };
        let logits = draft.plan.gather(result)?;
        Ok((draft.plan.finish(logits)?, bucket))
    }

    /// Whether a launch is one of the entry's, and not just a way in or out of its plan.
    pub fn shows(&self, launch: &str, spec: &Spec) -> bool {
        match spec {
            Spec::Embed(_) | Spec::Turns => false,
            Spec::Attention(layer) => layer.decoding || self.name != "qkv-rope",
            Spec::Merge { .. } => self.name != "qkv-rope",
            _ => launch != "gather",
        }
    }
}

fn bounded(rows: usize, cols: usize) -> Result<()> {
    let small = rows.max(cols) <= MAX_SIDE && rows.checked_mul(cols).is_some_and(|weights| weights <= MAX_WEIGHTS);
    anyhow::ensure!(small, "{rows} by {cols} is past the limit of {MAX_SIDE} a side and {MAX_WEIGHTS} weights");
    Ok(())
}

struct Draft {
    plan: Builder,
    sizes: BTreeMap<&'static str, usize>,
    codec: Codec,
}

impl Draft {
    fn size(&self, name: &str) -> usize {
        self.sizes.get(name).copied().unwrap_or(1)
    }

    fn input(&mut self, width: usize) -> Result<Value> {
        bounded(1, width)?;
        let table = self.plan.weight(Tensor::random("input", Codec::F32, 1, width, 1)?.matrix()?);
        Ok(self.plan.embed(table, Index::Token, 1.0)?)
    }

    /// The input, and its norm.
    fn normed_input(&mut self) -> Result<(Value, Value)> {
        let x = self.input(self.size("cols"))?;
        let norm = Norm { kind: NormKind::Rms, weight: vec![1.0; self.size("cols")].into(), bias: None, epsilon: 1e-6 };
        Ok((x, self.plan.norm(x, norm)?))
    }

    fn linear(&mut self, x: Value, rows: usize) -> Result<Value> {
        let cols = self.plan.shape(x).width;
        bounded(rows, cols)?;
        let weight = self.plan.weight(Tensor::random("weights", self.codec, rows, cols, 1)?.matrix()?);
        Ok(self.plan.linear(x, weight, None)?)
    }

    fn product(&mut self) -> Result<Value> {
        let x = self.input(self.size("cols"))?;
        self.linear(x, self.size("rows"))
    }

    /// `source` makes q, k and v, each from its width.
    fn attention(&mut self, source: impl Fn(&mut Self, usize) -> Result<Value>) -> Result<Value> {
        let (heads, kv_heads, head_dim) = (self.size("heads"), self.size("kv-heads"), self.size("head-size"));
        let (q, k, v) =
            (source(self, heads * head_dim)?, source(self, kv_heads * head_dim)?, source(self, kv_heads * head_dim)?);
        let rope = Rope { head_dim, frequencies: vec![1.0; head_dim / 2].into(), magnitude: 1.0 };
        let (q, k) = (self.plan.rope(q, rope.clone())?, self.plan.rope(k, rope)?);
        let attention =
            Attention { heads, kv_heads, head_dim, value_dim: head_dim, scale: 1.0, window: None, softcap: None };
        Ok(self.plan.attention(q, k, v, attention)?)
    }
}
