//! What lowering gives a back end, and the memory that it asks for in return.

use crate::kernel::{Schedule, Spec};
use lowbeam_plan::CacheRegion;
use std::collections::BTreeMap;

/// The launches of a step, in their order.
pub struct Lowered {
    pub launches: Vec<Launch>,
    /// The bytes that they need of each kind of scratch memory.
    pub scratch_bytes: BTreeMap<Scratch, usize>,
}

/// One kernel launch: a node of a CUDA graph, or a wgpu dispatch.
pub struct Launch {
    /// What profiles call it, such as `gemv 4096x1024`.
    pub name: String,
    pub spec: Spec,
    pub schedule: Schedule,
    /// The blocks along x, y and z.
    pub grid: [usize; 3],
    /// The kernel's `Args`, in the layout of the target's language.
    pub args: Vec<u8>,
    /// The banks of weights to bind, on a device that has banks. The number 0 stands for none.
    pub banks: [usize; 2],
    /// The layer's share of the KV cache or of the recurrent state, for a device that must bind that.
    pub cache_region: Option<CacheRegion>,
}

/// A grid of at least so many blocks, for a kernel in which y continues x. WGSL allows only 65,535 each way.
pub fn folded_grid(blocks: usize) -> [usize; 3] {
    const MAX_WIDTH: usize = 1 << 15;
    let height = blocks.div_ceil(MAX_WIDTH).max(1);
    [blocks.div_ceil(height), height, 1]
}

/// Memory that launches hand to one another. All stages of a step reuse it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scratch {
    /// By these the blocks that share a sum find which of them is the last. They must be zero between launches, and
    /// kernels leave them so.
    Counters,
    /// The partial results of such blocks: of split-K, of attention whose keys are split, or of sampling. Also
    /// what the chunked delta rule works out ahead for each chunk.
    Partials,
    /// The queries of sparse attention's indexer, after their norm and RoPE.
    IndexQueries,
    /// The scores that those give to the blocks of keys.
    BlockScores,
    /// The normalised rows that `prepare` writes for a GEMM, as floats.
    GemmOperand,
    /// The same as integers, for WGSL's packed dot products.
    GemmIntegers,
    /// The scale and the output row of each of those rows.
    GemmSlots,
    /// A MoE layer's rows, sorted by expert.
    SortedRows,
    /// The expert of each block of those.
    BlockExperts,
    /// What lies between two low-rank factors, of blr or of a LoRA adapter.
    LowRank,
    /// Rows in the basis in which a matrix is stored: the input of a matmul, or what an embedding has looked up.
    StoredBasis,
    /// The up of the projection with this index, where it cannot share a block with its gate.
    Up(usize),
    /// What LoRA adapters add to the results of the weight list with this index.
    LoraAddends(usize),
}

/// Where a graph's own memory is.
///
/// A back end lowers a step twice. The first time it passes the default, in which all is null, and learns how much
/// scratch memory is needed. The second time it passes real addresses.
#[derive(Clone, Default)]
pub struct StepAddresses {
    /// The batch metadata.
    pub metadata: u64,
    /// When profiling with CUDA, room for a 64-bit timestamp for each launch.
    pub timestamps: Option<u64>,
    pub scratch: BTreeMap<Scratch, u64>,
}

impl StepAddresses {
    /// Lays the scratch memory out from `start` on, and puts the batch metadata after it.
    pub fn packed(start: u64, scratch_bytes: BTreeMap<Scratch, usize>) -> Self {
        let mut scratch = BTreeMap::new();
        let mut end = start;
        for (kind, bytes) in scratch_bytes {
            scratch.insert(kind, end);
            end += bytes.max(1).next_multiple_of(256) as u64;
        }
        Self { metadata: end, timestamps: None, scratch }
    }
}
