//! How a kernel divides its work, and the shared memory that follows from that.

use crate::kernel::args::Language;
use crate::kernel::{Layout, PartShape, Product, Spec};

/// A GPU, as far as kernels depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The compute capability whose instructions may be used: 75, 80 or 90.
    pub level: u32,
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    /// Present if the kernels are to be WGSL, which has no `level`; otherwise they are CUDA.
    pub wgsl: Option<Wgsl>,
}

/// What a WGSL device offers beyond the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wgsl {
    /// In one block; at least 256.
    pub threads: usize,
    /// Subgroups of at least 4 consecutive threads.
    pub subgroups: bool,
    /// `dot4I8Packed`, which wgpu emulates where the hardware lacks it. Turning it off tests that way.
    pub integer_dots: bool,
    /// The side of its cooperative matrices of f16 with f32 sums, and the size of its subgroups.
    pub matrices: Option<(usize, usize)>,
    /// Whether it is emulated on the CPU, where compiling takes longer than running. Kernels are then few and short.
    pub emulated: bool,
}

impl Target {
    pub fn language(&self) -> Language {
        if self.wgsl.is_some() { Language::Wgsl } else { Language::Cuda }
    }

    /// The shared memory of each of `resident` blocks on a multiprocessor; the driver takes 1 KiB for each.
    pub(crate) fn shared_among(&self, resident: usize) -> usize {
        (self.shared_bytes + 1024) / resident - 1024
    }
}

/// A kernel ignores the fields that do not concern it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Schedule {
    pub threads: usize,
    /// The blocks that must fit a multiprocessor together, which limits their registers.
    pub resident: usize,
    /// The depth of the pipeline from memory; for `gemv`, the chunks of the widest layout in a warp's ring.
    pub stages: usize,
    /// The blocks that share one sum, over columns or keys.
    pub splits: usize,
    /// `gemv`: asking for over half of the shared memory keeps two of its blocks off one multiprocessor, where they would
    /// take twice as long. The next kernel's blocks then find one place each, so every other kernel need do this.
    /// `gemm`: likewise, it keeps each multiprocessor to its share of the blocks.
    pub least_shared_bytes: usize,
    /// Products: the blocks among which each part's tiles are dealt.
    pub part_blocks: Vec<usize>,
    /// `gemm`: the tiles of a warp.
    pub warp_tiles: usize,
    /// The rows of activations in a block of `gemm` or `conv`; the keys in a tile of attention.
    pub tokens: usize,
    /// Attention: the queries in a block.
    pub queries: usize,
    /// Attention: the warps that share a tile's keys; the others take more queries.
    pub key_warps: usize,
    /// Attention: the tiles in a segment of keys: exactly, if it is deterministic, and otherwise at least.
    /// `gemv` in WGSL: the turns of its loop that one slab of activations serves.
    pub segment_tiles: usize,
    /// Attention: the lanes that normalise and rotate one head.
    pub team: usize,
    /// `gemv` in WGSL: the octets of activations that a thread fetches at once.
    pub rounds: usize,
}

/// The tiles, of either matrix of a pair, that a block of `gemv.cu` can hold.
pub(crate) const MAX_ITEMS: usize = 32;

impl Schedule {
    pub fn warps(&self) -> usize {
        self.threads / 32
    }

    /// The groups of four numbers that each thread holds of a row.
    pub(crate) fn held(&self, width: usize) -> usize {
        width.div_ceil(4 * self.threads)
    }

    pub(crate) fn ring_bytes(&self, layouts: &[Layout]) -> usize {
        self.stages * layouts.iter().map(Layout::chunk_bytes).max().unwrap_or(0)
    }

    /// The tiles that a block of `gemv.cu` has room for.
    pub(crate) fn items(&self, product: &Product) -> usize {
        let of_part = |(part, &blocks): (&PartShape, &usize)| part.tiles().div_ceil(blocks) * part.matrices();
        product.parts.iter().zip(&self.part_blocks).map(of_part).max().unwrap_or(MAX_ITEMS)
    }

    /// The warps of `gemv.cu` that stream weights, and the sums of a tile that a block keeps. Segments cannot be cut, so
    /// they may leave some warps idle, and the others then get deeper rings.
    pub(crate) fn streams(&self, product: &Product) -> (usize, usize) {
        if !product.deterministic {
            return (self.warps(), self.items(product) + self.warps());
        }
        let of_part = |(part, &blocks): (&PartShape, &usize)| {
            let (units, sides) = (part.tiles().div_ceil(blocks) * product.segments, part.matrices());
            (sides * units.div_ceil(units.div_ceil(self.warps() / sides)), sides * units)
        };
        product.parts.iter().zip(&self.part_blocks).map(of_part).fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
    }

    /// The segments that a block of `gemm.cu` takes in turn.
    pub fn block_segments(&self, product: &Product) -> usize {
        product.segments.div_ceil(self.splits)
    }

    /// Mirrors the `Shared` struct of each template, which asserts that it fits.
    pub fn shared_bytes(&self, spec: &Spec, target: &Target) -> usize {
        if let Some(device) = target.wgsl {
            return crate::kernel::wgsl::shared_bytes(self, spec, device);
        }
        let warps = self.warps();
        match spec {
            Spec::Gemv(product) => {
                let (streams, sums) = self.streams(product);
                let rings = streams * self.ring_bytes(&product.layouts);
                let of_token = 256 * product.input_chunks() + 8 * product.groups() + 384;
                (self.items(product) * 256 + rings + product.tokens * (of_token + sums * 64))
                    .max(self.least_shared_bytes)
            }
            Spec::Gemm(product) => {
                let inputs = (256 * self.tokens) << usize::from(product.two_inputs);
                let rings = warps * self.warp_tiles * product.layouts[0].slot_bytes();
                (self.stages * (inputs + 16 + rings)).max(self.least_shared_bytes)
            }
            Spec::Attention(spec) => {
                let (dim, tiles) = (spec.padded_dim(), self.stages * self.tokens / 16 * spec.block_bytes());
                tiles.max(self.key_warps * 16 * (4 * dim + 16)) + self.queries * (2 * dim + 4) + 4 * dim + 16
            }
            Spec::Delta { key_dim, value_dim, .. } => {
                4 * (32 * (key_dim.next_multiple_of(32) + 8)
                    + 16 * (value_dim.next_multiple_of(32) + 4)
                    + 2 * 16 * 24
                    + 48)
            }
            Spec::Sort { experts } => 8 * experts,
            Spec::Shrink { .. } => 384 + 16 * warps,
            Spec::Expand => 32 * 16 * 4,
            Spec::Pick => 3 * 4 * 2048 + 1024,
            _ => 384,
        }
    }
}
