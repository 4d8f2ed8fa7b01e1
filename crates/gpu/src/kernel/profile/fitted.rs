//! The cost model's constants. All were fitted on an H100, and tuning corrects what follows from them on other GPUs.

/// The most stages that each CUDA kernel's pipeline from memory gets, if shared memory has room for them.
#[derive(Debug)]
pub struct PipelineDepths {
    /// The fetches in a warp's ring, in a GEMV of one token.
    pub gemv: usize,
    /// The same, in a deterministic GEMV that streams its weights. Its input takes longer to prepare, and would queue
    /// behind a deeper ring's first fetches.
    pub deterministic_gemv: usize,
    /// The same, in a GEMV of several tokens, whose input takes longer still.
    pub small_batch_gemv: usize,
    /// The most bytes in the ring of a GEMV of grids. Its look-ups bound it, and a deeper ring only delays its input.
    pub grid_gemv_bytes: usize,
    pub gemm: usize,
    /// Attention in which each warp has queries of its own.
    pub prefill_attention: usize,
    /// Attention in which the warps share out the keys.
    pub split_attention: usize,
    /// The same, over the smaller tiles of an 8-bit KV cache.
    pub int8_split_attention: usize,
}

impl PipelineDepths {
    pub const H100: Self = Self {
        gemv: 8,
        deterministic_gemv: 4,
        small_batch_gemv: 3,
        grid_gemv_bytes: 5000,
        gemm: 6,
        prefill_attention: 2,
        split_attention: 3,
        int8_split_attention: 4,
    };

    /// For a GPU without asynchronous copies, where a second stage would hide nothing.
    pub const NONE: Self = Self {
        gemv: 1,
        deterministic_gemv: 1,
        small_batch_gemv: 1,
        grid_gemv_bytes: 0,
        gemm: 1,
        prefill_attention: 1,
        split_attention: 1,
        int8_split_attention: 1,
    };
}

/// How far attention splits the keys among blocks (flash decoding), in order to fill the GPU.
#[derive(Debug)]
pub struct AttentionSplits {
    /// The blocks for each SM that decoding aims at.
    pub decode_blocks_per_sm: usize,
    pub max_decode_splits: usize,
    /// The blocks for each SM above which a prefill fills the GPU with its queries alone.
    pub unsplit_prefill_blocks_per_sm: usize,
    /// The blocks for each SM that a smaller prefill aims at.
    pub prefill_blocks_per_sm: usize,
    pub max_prefill_splits: usize,
    /// The least keys in a segment, which is what one block sums at a time.
    pub segment_keys: usize,
    /// The exact keys in a segment of deterministic attention.
    pub deterministic_segment_keys: usize,
}

impl AttentionSplits {
    pub const H100: Self = Self {
        decode_blocks_per_sm: 2,
        max_decode_splits: 64,
        unsplit_prefill_blocks_per_sm: 2,
        prefill_blocks_per_sm: 3,
        max_prefill_splits: 16,
        segment_keys: 256,
        deterministic_segment_keys: 512,
    };

    /// WGSL splits the keys only when decoding.
    pub const H100_WGSL: Self = Self { decode_blocks_per_sm: 4, ..Self::H100 };
}

/// The shape of a block of CUDA's GEMM, in the terms of a schedule.
#[derive(Clone, Copy, Debug)]
pub struct GemmBlock {
    pub threads: usize,
    pub warp_tiles: usize,
    pub resident: usize,
}

impl GemmBlock {
    /// Of two that cost the same, the earlier is chosen.
    pub const H100: [Self; 10] = [
        Self { threads: 256, warp_tiles: 1, resident: 1 },
        Self { threads: 256, warp_tiles: 2, resident: 1 },
        Self { threads: 256, warp_tiles: 1, resident: 2 },
        Self { threads: 256, warp_tiles: 2, resident: 2 },
        Self { threads: 128, warp_tiles: 1, resident: 2 },
        Self { threads: 128, warp_tiles: 2, resident: 2 },
        Self { threads: 128, warp_tiles: 1, resident: 4 },
        Self { threads: 128, warp_tiles: 2, resident: 3 },
        Self { threads: 128, warp_tiles: 1, resident: 1 },
        Self { threads: 128, warp_tiles: 2, resident: 1 },
    ];
}

/// What CUDA's GEMM costs, in cycles of one SM. The tensor cores take one cycle for each chunk and token.
#[derive(Debug)]
pub struct GemmCosts {
    /// To dequantise one chunk.
    pub dequantize_cycles: f64,
    /// The rate at which an SM issues its warps' instructions, for layouts that take more of those.
    pub instructions_per_cycle: f64,
    /// The traffic between L2 and one SM.
    pub l2_bytes_per_cycle: f64,
    /// The share of dequantisation and traffic that hides behind nothing.
    pub exposed_share: f64,
    /// The latency of a warp's work on one chunk is this, and `token_latency` for each token.
    pub chunk_latency: f64,
    pub token_latency: f64,
    /// Fewer tokens than this are no quicker.
    pub min_latency_tokens: f64,
    /// The latency of a fetch, which the stages in flight share.
    pub fetch_latency: f64,
    /// The stages that are in use, and so not in flight.
    pub busy_stages: f64,
    /// To start and to end a block.
    pub block_cycles: f64,
    /// The rate at which the epilogue writes results.
    pub result_bytes_per_cycle: f64,
    /// To merge the partial sums of split-K, apart from their traffic.
    pub merge_cycles: f64,
}

impl GemmCosts {
    pub const H100: Self = Self {
        dequantize_cycles: 40.0,
        instructions_per_cycle: 4.0,
        l2_bytes_per_cycle: 32.0,
        exposed_share: 0.1,
        chunk_latency: 300.0,
        token_latency: 4.0,
        min_latency_tokens: 32.0,
        fetch_latency: 1500.0,
        busy_stages: 0.9,
        block_cycles: 2500.0,
        result_bytes_per_cycle: 16.0,
        merge_cycles: 2500.0,
    };
}

/// What WGSL's GEMV costs on one SM. It was fitted for one token.
#[derive(Debug)]
pub struct WgslGemvCosts {
    /// The instructions of a warp: once, for each token, and for each round in which it quantises activations.
    pub warp_instructions: usize,
    pub warp_token_instructions: usize,
    pub round_instructions: usize,
    /// The instructions for a chunk of weights: once, and for each token.
    pub chunk_instructions: usize,
    pub chunk_token_instructions: usize,
    pub instructions_per_cycle: f64,
    /// The SM's share of the memory bandwidth.
    pub bytes_per_cycle: f64,

    /// The cycles that a block waits: once, for each batch of weights, and for each fetch of activations.
    pub block_wait: usize,
    pub batch_wait: usize,
    pub fetch_wait: usize,
    /// The cycles that a warp takes to unpack a chunk, and again to multiply it by each token.
    pub chunk_wait: usize,
    /// The weight of the shorter of an SM's working and waiting times, when it is added to the longer.
    pub overlap_weight: f64,

    /// The cycles for the first fetch of the code of each unrolled chunk: its unpacking, and again each token.
    pub chunk_code_cycles: usize,
    /// The same for each unrolled round of activations.
    pub round_code_cycles: usize,

    /// What the resident blocks of an SM share.
    pub sm_registers: usize,
    pub sm_shared_bytes: usize,
    pub sm_threads: usize,
    /// The registers of a thread past which they spill to memory.
    pub thread_registers: usize,
}

impl WgslGemvCosts {
    pub const H100: Self = Self {
        warp_instructions: 68,
        warp_token_instructions: 10,
        round_instructions: 68,
        chunk_instructions: 23,
        chunk_token_instructions: 26,
        instructions_per_cycle: 2.5,
        bytes_per_cycle: 14.0,

        block_wait: 280,
        batch_wait: 325,
        fetch_wait: 980,
        chunk_wait: 150,
        overlap_weight: 1.3,

        chunk_code_cycles: 400,
        round_code_cycles: 1950,

        sm_registers: 1 << 16,
        sm_shared_bytes: 200 << 10,
        sm_threads: 2048,
        thread_registers: 200,
    };
}
