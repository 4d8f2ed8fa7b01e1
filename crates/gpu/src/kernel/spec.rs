//! What a kernel computes. Each variant's template in `cuda/` gives its arguments, grid and order of summation.

use crate::kernel::layout::{BATCH_BYTES, ScaleKind};
use crate::kernel::{CHUNK_COLUMNS, Digest, Layout, TILE_ROWS};
use lowbeam_plan::NormKind;

/// The projections that one launch can hold.
pub const MAX_PARTS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Spec {
    /// Matrices times rows as they are. CUDA: one row, any layouts. WGSL: a few rows, one layout, all paired or none;
    /// with one row, a second layout is that of a few rows of floats, which ride along as the last parts.
    Gemv(Product),
    /// Matrices of one layout, all paired or none, times prepared rows.
    Gemm(Product),
    Prepare {
        width: usize,
        norm: Option<NormKind>,
        /// CUDA: whether the norm must sum as that of `gemv` does.
        deterministic: bool,
    },
    /// The two products of each row's own LoRA.
    Shrink {
        width: usize,
        norm: Option<NormKind>,
    },
    Expand,
    Attention(AttentionSpec),
    /// Writes the cache for an attention that is not decoding.
    Store(AttentionSpec),
    /// WGSL: adds up the segments, of so many keys, that the blocks of a split attention left.
    Merge {
        head_dim: usize,
        group: usize,
        queries: usize,
        segment: usize,
    },
    /// CUDA: the cosines and sines of a step.
    Turns,
    /// RoPE that no attention has taken in.
    Rope,
    Conv {
        taps: usize,
        decoding: bool,
    },
    Delta {
        key_dim: usize,
        value_dim: usize,
        decoding: bool,
        deterministic: bool,
    },
    /// With no layout, the table is plain f32.
    Embed(Option<Layout>),
    /// `run` is the columns that one block takes.
    Map {
        run: usize,
    },
    Route {
        experts: usize,
    },
    Sort {
        experts: usize,
    },
    Combine,
    Pick,
    Stamp,
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub layouts: Vec<Layout>,
    pub parts: Vec<PartShape>,
    /// The most tokens in a step.
    pub tokens: usize,
    pub routing: Option<Routing>,
    /// Whether the two matrices of a pair have different inputs, as in the second product of blr.
    pub two_inputs: bool,
    /// Any norm with a bias counts as a layer norm; the kernel's arguments have its true kind.
    pub norm: Option<NormKind>,
    /// A bit for each kind of activation among the parts, as `common.cuh` numbers them.
    pub activations: u32,
    pub times: bool,
    pub plus: bool,
    /// Whether LoRAs may add to the products.
    pub adapted: bool,
    /// `gemv`: whether to keep its blocks off one another's multiprocessors.
    pub alone: bool,
    /// Whether a row's bits must not depend on `tokens`.
    pub deterministic: bool,
    /// CUDA, if deterministic: the runs of chunks that are each summed from zero, and then added in turn. Otherwise 1.
    pub segments: usize,
    /// CUDA's `gemv`: the slices of the columns, each of a part's `cols`, that give a row of results each.
    pub slices: usize,
    /// CUDA's `gemv`: such rows that add up to its input.
    pub summands: usize,
    /// CUDA's `gemv`, for one row: the taps of a convolution that it also makes of its first part's result, or 0.
    pub taps: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PartShape {
    pub rows: usize,
    pub cols: usize,
    /// Whether it is `activation(gate) · up`.
    pub paired: bool,
    /// Of its widest layout.
    pub chunk_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routing {
    pub experts: usize,
    pub top_k: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionSpec {
    pub head_dim: usize,
    /// The pairs of a head that rotate.
    pub half: usize,
    /// The query heads of one key/value head.
    pub group: usize,
    pub kv_heads: usize,
    pub tokens: usize,
    /// Whether each span is one row.
    pub decoding: bool,
    /// Whether each row is known to see only a few pages.
    pub short: bool,
    pub softcapped: bool,
    /// Whether the cache holds 8-bit integers, and not f16.
    pub byte_cache: bool,
    pub deterministic: bool,
}

impl Spec {
    /// Equal for specs that mean the same, whatever their schedule and target.
    pub fn digest(&self) -> Digest {
        Digest::of(&[format!("{self:?}").as_bytes()])
    }
}

impl AttentionSpec {
    /// Whether the kernel is the one for decoding, which also stores the row's key and value. WGSL's compilers round two
    /// kernels differently, so there every deterministic step takes the other.
    pub fn stores(&self, wgsl: bool) -> bool {
        self.decoding && !(wgsl && self.deterministic)
    }
}

impl PartShape {
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }

    pub fn chunks(&self) -> usize {
        self.cols.div_ceil(CHUNK_COLUMNS)
    }

    pub(crate) fn matrices(&self) -> usize {
        1 + usize::from(self.paired)
    }
}

impl Product {
    /// The blocks of `size` slots that hold the rows. Each expert may leave one partly empty.
    pub fn slot_blocks(&self, size: usize) -> usize {
        let Some(Routing { experts, top_k }) = self.routing else { return self.tokens.div_ceil(size) };
        let (rows, used) = (self.tokens * top_k, experts.min(self.tokens * top_k));
        (rows - used) / size + used
    }

    /// The parts of a WGSL product that do not ride along.
    pub(crate) fn own_parts(&self) -> &[PartShape] {
        let rides =
            |part: &PartShape| self.layouts.get(1).is_some_and(|floats| floats.chunk_bytes() == part.chunk_bytes);
        &self.parts[..self.parts.iter().position(rides).unwrap_or(self.parts.len())]
    }

    /// The chunks of input, and of column factors, that a block of `gemv.cu` keeps.
    pub(crate) fn input_chunks(&self) -> usize {
        let factors = self.layouts.iter().any(|layout| layout.column_factors);
        let copies = |part: &PartShape| {
            let each = [self.two_inputs, factors].map(|each| if each { part.matrices() } else { 1 });
            if self.is_decoded() && factors { each[0] + each[1] } else { each[0].max(each[1]) }
        };
        self.parts.iter().map(|part| part.chunks() * copies(part)).max().unwrap_or(0)
    }

    /// Whether `gemv.cu` decodes even quantised weights to f16, and does not multiply them as integers.
    pub(crate) fn is_decoded(&self) -> bool {
        self.deterministic || self.tokens > 1 || self.norm == Some(NormKind::Layer)
    }

    /// The chunks of its widest layout that a warp of `gemv.cu` fetches at once.
    pub(crate) fn batch(&self) -> usize {
        self.layouts.iter().map(|layout| BATCH_BYTES / layout.chunk_bytes()).min().unwrap_or(1).max(1)
    }

    /// The scales of those integers, or else some padding.
    pub(crate) fn groups(&self) -> usize {
        let halved = self.layouts.iter().any(|layout| layout.scales == ScaleKind::TwoLevel16);
        if self.is_decoded() { 8 } else { (4 * self.input_chunks()) << usize::from(halved) }
    }
}

impl AttentionSpec {
    pub fn padded_dim(&self) -> usize {
        self.head_dim.next_multiple_of(16)
    }

    /// The bytes of 16 positions of one head in the cache.
    pub fn block_bytes(&self) -> usize {
        Self::block_bytes_of(self.head_dim, self.byte_cache)
    }

    pub fn block_bytes_of(head_dim: usize, byte_cache: bool) -> usize {
        (if byte_cache { 32 } else { 64 }) * head_dim.next_multiple_of(16) + 128
    }
}
