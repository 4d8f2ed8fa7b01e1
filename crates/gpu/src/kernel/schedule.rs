//! How a kernel divides its work. `scheduling/` chooses and checks schedules.

/// The threads of a warp. The WGSL templates also work in groups of so many, whatever the size of a subgroup.
pub(crate) const WARP_THREADS: usize = 32;

/// One type serves all kernels, and a kernel ignores the fields that do not concern it.
///
/// The fields' names are keys in the tuner's JSON report and in its store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Schedule {
    /// The threads in a block.
    pub threads: usize,
    /// The blocks that must fit an SM together, which limits their registers.
    pub resident: usize,
    /// The depth of the pipeline from memory. In CUDA's GEMV it is the chunks of the widest layout in a warp's ring,
    /// and in WGSL's the chunks that a thread fetches ahead.
    pub stages: usize,
    /// The blocks that share one sum, over the columns (split-K) or over the keys. In WGSL's matmuls and delta rule,
    /// warps share it.
    pub splits: usize,
    /// The shared memory to ask for even if it is not needed, which limits the blocks on one SM.
    ///
    /// A GEMV that asks for over half keeps two of its blocks off one SM, where they would take twice as long. The next
    /// kernel's blocks then find one place each, so only every other kernel need do this. A GEMM keeps each SM to its
    /// share of the blocks in the same way.
    pub least_shared_bytes: usize,
    /// In a matmul, the blocks among which each part's tiles are dealt.
    pub part_blocks: Vec<usize>,
    /// In the GEMM and in WGSL's GEMV, the tiles of a warp.
    pub warp_tiles: usize,
    /// The rows of activations that a block takes at a time. In attention it is the keys in a tile.
    pub tokens: usize,
    /// In attention, the queries in a block.
    pub queries: usize,
    /// In attention, the warps that share a tile's keys. The other warps take more queries. In the
    /// chunked delta rule, those that share the key dimensions.
    pub key_warps: usize,
    /// In attention, the tiles in a segment of keys: exactly so many if it is deterministic, and otherwise at least. In
    /// WGSL's GEMV, the turns of its loop that one slab of activations serves.
    pub segment_tiles: usize,
    /// In attention, the lanes that normalise and rotate one head. In WGSL's GEMM on cooperative matrices, the threads
    /// that a subgroup is expected to have.
    pub team: usize,
    /// In WGSL's GEMV, the groups of eight activations that a thread fetches at once.
    pub rounds: usize,
}

impl Schedule {
    /// The warps in a block.
    pub fn warps(&self) -> usize {
        self.threads / WARP_THREADS
    }

    /// In `prepare` and the elementwise kernel, the teams among which a block's threads are divided.
    pub(crate) fn teams(&self) -> usize {
        self.tokens.max(1)
    }

    /// The blocks of a matmul, for one block of tokens and one split.
    pub(crate) fn blocks_of_all_parts(&self) -> usize {
        self.part_blocks.iter().sum()
    }

    /// The groups of four numbers that each thread holds, when a team holds a row of `width` numbers.
    pub(crate) fn quads_per_thread(&self, width: usize) -> usize {
        width.div_ceil(4 * self.threads / self.teams())
    }
}
