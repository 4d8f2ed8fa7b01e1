//! The kernels that can be printed, with the options of their shapes.

use super::invalid;
use super::plans::{self, EntryBuilder, Sizes};
use anyhow::Result;
use lowbeam_codec::Codec;
use lowbeam_gpu::kernel::{Spec, Target};
use lowbeam_gpu::{Bucket, Launch};
use lowbeam_plan::{Builder, Plan, Value};

/// The positions in the KV cache that attention is scheduled for.
pub const CONTEXT: usize = 4096;

pub const TERNARY_CODECS: [Codec; 3] = [Codec::Q1t, Codec::Tq1_0, Codec::Tq2_0];

/// A piece of a model's work, which lowers to one kernel or a few.
pub struct Entry {
    pub name: &'static str,
    /// One line for `lowbeam kernel list`.
    pub about: &'static str,
    /// The options of its shape, with their defaults.
    pub sizes: &'static [(&'static str, usize)],
    /// The default codec, if it has weights whose codec can be chosen.
    pub codec: Option<Codec>,
    /// Builds its plan, and returns the result.
    add_ops: fn(&mut EntryBuilder) -> Result<Value>,
}

pub const CATALOGUE: &[Entry] = &[
    Entry {
        name: "gemm",
        about: "A matrix times many rows: one kernel prepares the rows and one multiplies",
        sizes: &[("rows", 4096), ("cols", 4096), ("tokens", 512)],
        codec: Some(Codec::Q4tp),
        add_ops: plans::matmul,
    },
    Entry {
        name: "gemv",
        about: "A matrix times one row",
        sizes: &[("rows", 4096), ("cols", 4096)],
        codec: Some(Codec::Q4tp),
        add_ops: plans::matmul,
    },
    Entry {
        name: "ternary-gemv",
        about: "A matrix of -1, 0 and 1 times one row, from its packed bits",
        sizes: &[("rows", 4096), ("cols", 4096)],
        codec: Some(TERNARY_CODECS[0]),
        add_ops: plans::matmul,
    },
    Entry {
        name: "blr",
        about: "A binary low-rank matrix, as two matmuls: by its inner factors, then by the outer",
        sizes: &[("rows", 4096), ("cols", 4096), ("rank", 512), ("paths", 2), ("tokens", 1)],
        codec: None,
        add_ops: plans::binary_low_rank_matmul,
    },
    Entry {
        name: "rms-norm",
        about: "An RMSNorm on its own; before a matmul, it is part of that kernel",
        sizes: &[("cols", 4096)],
        codec: None,
        add_ops: plans::rms_norm,
    },
    Entry {
        name: "qkv-rope",
        about: "The norm and the fused q, k and v, then the kernel that rotates and stores: for 1 token, attention",
        sizes: &[("cols", 4096), ("heads", 32), ("kv-heads", 8), ("head-size", 128), ("tokens", 8)],
        codec: Some(Codec::Q4tp),
        add_ops: plans::projected_attention,
    },
    Entry {
        name: "feed-forward",
        about: "Two matmuls: the norm and silu(gate) * up, then down and the residual",
        sizes: &[("rows", 12288), ("cols", 4096), ("tokens", 1)],
        codec: Some(Codec::Q4tp),
        add_ops: plans::feed_forward,
    },
    Entry {
        name: "decode-attention",
        about: "Rotates, stores and attends for one token a sequence; outside CUDA, a second kernel merges the splits",
        sizes: &[("heads", 32), ("kv-heads", 8), ("head-size", 128), ("sequences", 1)],
        codec: None,
        add_ops: plans::attention,
    },
    Entry {
        name: "prefill-attention",
        about: "One kernel rotates and stores a prompt's keys and values, and one attends",
        sizes: &[("heads", 32), ("kv-heads", 8), ("head-size", 128), ("tokens", 512)],
        codec: None,
        add_ops: plans::attention,
    },
    Entry {
        name: "top-k",
        about: "Samples the next token from the logits; their count and k are arguments of the launch",
        sizes: &[],
        codec: None,
        add_ops: plans::logits,
    },
    Entry {
        name: "route",
        about: "Chooses the top k experts",
        sizes: &[("experts", 128)],
        codec: None,
        add_ops: plans::route,
    },
];

impl Entry {
    pub(super) fn plan(&self, sizes: &Sizes, codec: Codec) -> Result<Plan> {
        let mut entry = EntryBuilder { builder: Builder::default(), sizes, codec };
        let result = (self.add_ops)(&mut entry).map_err(invalid)?;
        let logits = entry.builder.gather(result)?;
        Ok(entry.builder.finish(logits)?)
    }

    /// The shape of the step that launches its kernels.
    pub(super) fn bucket(&self, sizes: &Sizes, target: &Target) -> Bucket {
        let spans = Bucket::size(sizes.get("sequences"), target);
        let rows = Bucket::size(sizes.get("tokens"), target).max(spans);
        let decoding = rows == spans;
        let max_kv_len = if decoding { CONTEXT } else { 0 };
        Bucket { rows, outputs: spans, spans, decoding, samples: self.name == "top-k", max_kv_len }
    }

    /// Whether a launch is one of the entry's own, and not just a way into or out of its plan.
    pub(super) fn shows(&self, launch: &Launch) -> bool {
        // This entry ends at the write to the KV cache. When decoding, the attention kernel does that too.
        let ends_before_attention = self.name == "qkv-rope";
        match &launch.spec {
            Spec::Embed(_) | Spec::RopeTable => false,
            Spec::Attention(layer) => layer.decoding || !ends_before_attention,
            Spec::Merge { .. } => !ends_before_attention,
            _ => launch.name != "gather",
        }
    }
}
