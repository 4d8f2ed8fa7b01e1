//! Each kernel's arguments. The kernel knows its own as the struct `Args`.
//!
//! Activations are rows of f32, and an optional address is 0 if it is absent.

use super::declare::{Address, device_struct};
use super::nested::{
    ActivationArgs, BatchArgs, FusedConvArgs, Gather, HeadSourceArgs, KvCacheArgs, LoraSideArgs, NormArgs, Parts,
};
use super::records::CountIndex;
use crate::kernel::spec::MAX_PARTS;

device_struct! {
    /// For `gemv.cu`.
    pub struct CudaGemvArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        /// In a MoE layer, the router's result: each token's `top_k` experts, and then their weights.
        route: Address as "const float*",
        /// The numbers between the inputs of two tokens, experts or column slices; 0 if the experts share one input.
        x_stride: usize,
        count_index: CountIndex,
        norm: NormArgs,
        parts: Parts,
        convolution: FusedConvArgs,
        /// For a Hadamard transform of the input, a bit for each column that is set where it is negated.
        signs: Address as "const u32*",
    }

    /// For `gemv.wgsl`.
    pub struct WgslGemvArgs as "Args" {
        batch: BatchArgs,
        x: Address,
        /// In a MoE layer, the router's result: each token's `top_k` experts, and then their weights.
        route: Address,
        /// The numbers in a row of `x`.
        width: usize,
        count_index: CountIndex,
        /// The output rows that read one input row.
        copies: usize,
        /// The experts that each token meets, or 1.
        top_k: usize,
        /// The launch skips the experts that have another layout, or lie in other banks than these.
        layout_index: usize,
        first_bank: usize,
        second_bank: usize,
        norm: NormArgs,
        parts: Parts,
    }

    /// For `gemm`, which multiplies what `prepare` wrote.
    pub struct GemmArgs as "Args" {
        batch: BatchArgs,
        operand: Address as "const u8*",
        slots: Address as "const struct Slot*",
        /// In a MoE layer, the expert of each block of slots, or `NONE`.
        experts: Address as "const u32*",
        /// Scratch memory for the sums: in CUDA those of split-K, and in WGSL those of cooperative matrices.
        partials: Address as "float4*",
        /// A counter for each group of CUDA blocks that share a sum.
        counters: Address as "u32*",
        slot_count: usize,
        count_index: CountIndex,
        /// The launch skips the experts that have another layout, or in WGSL lie in other banks than these.
        layout_index: usize,
        first_bank: usize where Wgsl,
        second_bank: usize where Wgsl,
        /// The numbers in a row of the operand.
        width: usize where Wgsl,
        parts: Parts,
    }

    /// For `prepare`, which normalises rows and writes them for `gemm`.
    pub struct PrepareArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        /// In a MoE layer, the output row of each slot.
        sorted: Address as "const u32*",
        /// Gets the rows as floats, unless it is null.
        operand: Address as "u8*",
        /// Gets the rows as integers, unless it is null.
        integers: Address where Wgsl,
        /// Gets each slot's scale and output row.
        slots: Address as "struct Slot*",
        slot_count: usize,
        width: usize,
        /// The numbers from one row of `x` to the next.
        x_stride: usize where Cuda,
        count_index: CountIndex,
        /// The output rows that read one input row.
        copies: usize,
        norm: NormArgs,
        /// Whether it follows `shrink`. That lets it start only once their common input is ready, so it need not wait.
        after_shrink: bool where Cuda,
        /// For a Hadamard transform of the rows, a bit for each column that is set where it is negated.
        signs: Address as "const u32*" where Cuda,
    }

    /// For `shrink` and `expand`, which multiply each row by the two matrices of its own LoRA adapters.
    pub struct LoraArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        /// In a MoE layer, the router's result.
        route: Address as "const float*",
        /// What `shrink` hands to `expand`, as `[row][side][rank]`.
        middle: Address as "float*",
        width: usize,
        count_index: CountIndex,
        /// The output rows that read one input row.
        copies: usize,
        /// The output rows of each token.
        choices: usize,
        /// The greatest rank of any adapter.
        rank: usize,
        /// The rows that one block takes.
        block_rows: usize,
        norm: NormArgs,
        sides: [LoraSideArgs; MAX_PARTS],
    }

    /// For `attention`, and for WGSL's `merge`.
    pub struct AttentionArgs as "Args" {
        batch: BatchArgs,
        /// The keys, the values and the queries.
        sources: [HeadSourceArgs; 3],
        kv_cache: KvCacheArgs,
        /// For each query head, a score that takes its share of the softmax and has no value.
        sinks: Address as "const float*",
        /// In sparse attention, the blocks that each row has selected.
        selection: Address as "const float*",
        /// Multiplies the result.
        gate: Address as "const float*",
        out: Address as "float*",
        /// Scratch memory for the result of each segment of keys, if several blocks share the keys.
        partials: Address as "float4*",
        /// A counter for each group of CUDA blocks that share the keys.
        counters: Address as "u32*",
        /// The most positions that a query sees, up to its own.
        window: usize,
        /// The most positions after its own that a query sees, if the attention is bidirectional.
        max_ahead: usize,
        /// The segments that `partials` has room for, for each query.
        max_segments: usize,
        /// Multiplies the scores.
        scale: f32,
        softcap: f32,
    }

    /// For `store_kv`, which writes a step's keys and values to the KV cache.
    pub struct StoreKvArgs as "Args" {
        batch: BatchArgs,
        /// The keys and the values.
        sources: [HeadSourceArgs; 2],
        kv_cache: KvCacheArgs,
    }

    /// For `index_keys`, `score_blocks` and `select_blocks`: the indexer of sparse attention.
    pub struct IndexerArgs as "Args" {
        batch: BatchArgs,
        /// The keys and the queries. A key's cos and sin are those of the first position of the block that it ends.
        sources: [HeadSourceArgs; 2],
        /// Only its place within a page is used.
        kv_cache: KvCacheArgs,
        /// Scratch memory for the queries after their norm and RoPE.
        queries: Address as "float*",
        /// Scratch memory for the scores of this launch's groups of rows, as `[group][row][block]`.
        scores: Address as "float*",
        /// Gets the blocks that each row selects.
        out: Address as "float*",
        /// The first group of rows that this launch takes.
        first_group: usize,
        /// The numbers in a row of `scores`.
        max_blocks: usize,
    }

    /// For `spread`, which computes `x · scale · gate + plus` for each residual stream, and the norm of that.
    pub struct SpreadArgs as "Args" {
        batch: BatchArgs,
        /// One stream. Without it, the result is `plus`.
        x: Address as "const float*",
        /// A number for each stream of each row.
        gates: Address as "const float*",
        /// A number for each stream.
        scales: Address as "const float*",
        plus: Address as "const float*",
        /// Gets the result, unless it is null.
        out: Address as "float*",
        /// Gets the result's norm, unless it is null.
        normed: Address as "float*",
        streams: usize,
        count_index: CountIndex,
        /// An RMSNorm with a weight for each number of all streams.
        norm: NormArgs,
    }

    /// For `mix`, which sums `x · scale · gate` over the residual streams, and for `stream_gate`, which compares `x`
    /// with `gates`.
    pub struct MixArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        /// As many numbers as `x` has.
        gates: Address as "const float*",
        /// A number for each stream.
        scales: Address as "const float*",
        out: Address as "float*",
        streams: usize,
        /// The numbers in a stream.
        width: usize,
        count_index: CountIndex,
    }

    /// For `rope_table.cu`, which computes the RoPE cos and sin of a step's positions.
    pub struct RopeTableArgs as "Args" {
        batch: BatchArgs,
        /// The inverse frequency of each rotated pair.
        frequencies: Address as "const float*",
        /// Which of a row's three coordinates each pair takes. If this is null, all take the first.
        axes: Address as "const u32*",
        /// The result, as `[row][rotated pair]`.
        cos_sin: Address as "float2*",
        /// The rotated pairs of a head.
        pairs: usize,
        /// The angles are those of the position that lies so far before each row's.
        lag: usize,
        /// The place of this table in a row's list of RoPE coordinates.
        table_index: usize,
        /// Multiplies both the cos and the sin.
        magnitude: f32,
        /// The attention temperature, which multiplies them by position. A period of 0 means none.
        temperature_beta: f32,
        temperature_period: usize,
    }

    /// For `rope`.
    pub struct RopeArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        /// The RoPE cos and sin, as `[row][rotated pair]`.
        cos_sin: Address as "const float2*",
        out: Address as "float*",
        width: usize,
        head_dim: usize,
        /// The rotated pairs of a head.
        pairs: usize,
    }

    /// For `conv`, the causal convolution.
    pub struct ConvArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        /// As `[channel][tap]`.
        weights: Address as "const float*",
        bias: Address as "const float*",
        out: Address as "float*",
        /// The offset in bytes of this layer's state within a slot.
        state_start: u64 where Cuda,
        /// The bytes that a slot takes in this layer's own buffer.
        state_bytes: u64 where Wgsl,
        width: usize,
        activation: ActivationArgs,
    }

    /// For `delta`, the gated delta rule or Mamba-2's scan, with each head's norm and gate; and for its chunked form.
    pub struct DeltaArgs as "Args" {
        batch: BatchArgs,
        /// Each row has all queries, then all keys, and then all values.
        qkv: Address as "const float*",
        /// The paper's `a`, as `[row][value head]`.
        decay_inputs: Address as "const float*",
        /// The paper's `b`, which gives β, as `[row][value head]`.
        beta_inputs: Address as "const float*",
        /// Multiplies the result.
        gate: Address as "const float*",
        /// For each value head. The logarithm of the decay is `decay · softplus(decay input + dt_bias)`.
        decay: Address as "const float*",
        dt_bias: Address as "const float*",
        /// Mamba-2's `D`, for each value head.
        skip: Address as "const float*",
        /// Scratch memory of the chunked form. Unless it is null, `delta` leaves the long spans to that.
        chunks: Address as "struct Chunk*" where Cuda,
        out: Address as "float*",
        /// The offset in bytes of this layer's state within a slot.
        state_start: u64 where Cuda,
        /// The bytes that a slot takes in this layer's own buffer.
        state_bytes: u64 where Wgsl,
        key_heads: usize,
        /// Whether value head `i` uses key head `i % key_heads`. Otherwise neighbouring value heads share one.
        tiled: bool,
        norm: NormArgs,
    }

    /// For `embed`, which looks rows up in a table, or in the piece of it that fits a bank.
    pub struct EmbedArgs as "Args" {
        batch: BatchArgs,
        table: Address,
        /// The tokens that the step before sampled.
        sampled: Address as "const u32*",
        out: Address as "float*",
        /// The rows of this piece.
        rows: usize,
        cols: usize,
        /// Whether a row's position is its index, and not its token.
        by_position: bool,
        scale: f32,
        /// The row of the whole table at which this piece begins.
        first_row: usize,
        /// The rows of the whole table.
        all_rows: usize,
    }

    /// For `elementwise`, which computes `(activation(norm(x)) · times + plus) · scale`.
    pub struct ElementwiseArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        times: Address as "const float*",
        plus: Address as "const float*",
        out: Address as "float*",
        width: usize,
        /// The numbers in a row of `x`, and the first of them that is read.
        x_width: usize,
        x_start: usize,
        /// The columns that one block takes, which are also those that a norm spans.
        run: usize where Wgsl,
        /// The consecutive numbers of a row that each number of `times` multiplies.
        times_run: usize,
        count_index: CountIndex,
        /// The rows of each token: one for each of its experts, or 1.
        choices: usize,
        gather: Gather,
        scale: f32,
        norm: NormArgs,
        activation: ActivationArgs,
    }

    /// For `transform`, which takes rows to the basis in which a matrix is stored, or back.
    pub struct TransformArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        out: Address as "float*",
        /// For each stored column, its input's index, with the top bit set where that is negated.
        sources: Address as "const u32*",
        /// If this is not null, each expert has sources of its own.
        route: Address as "const float*",
        width: usize,
        count_index: CountIndex,
        /// The rows of the result for each token.
        choices: usize,
        /// The rows of the result that read one row of `x`.
        copies: usize,
        /// Whether it applies the inverse.
        restores: bool,
        /// Makes the Hadamard transform orthogonal.
        scale: f32,
        norm: NormArgs,
    }

    /// For `route`, the MoE router.
    pub struct RouteArgs as "Args" {
        batch: BatchArgs,
        scores: Address as "const float*",
        /// Is added to the weights for choosing the experts only.
        bias: Address as "const float*",
        /// Each expert's entry multiplies its weight last.
        expert_scales: Address as "const float*",
        /// Gets each token's `top_k` experts, and then their weights.
        out: Address as "float*",
        top_k: usize,
        count_index: CountIndex,
        /// Whether the weights are the scores' sigmoids, and not their softmax.
        sigmoid: bool,
        /// Whether the chosen weights are scaled to add up to 1.
        renormalize: bool,
        scale: f32,
    }

    /// For `sort`, which groups a MoE layer's rows by expert.
    pub struct SortArgs as "Args" {
        batch: BatchArgs,
        route: Address as "const float*",
        /// Gets the output row of each slot, or `NONE`.
        sorted: Address as "u32*",
        /// Gets the expert of each block of slots, or `NONE`.
        experts: Address as "u32*",
        top_k: usize,
        count_index: CountIndex,
        expert_count: usize,
        /// The slots in a block, which is a power of two.
        block_slots: usize,
        blocks: usize,
    }

    /// For `expert_epilogue`, which computes `x + bias`, or the clamped SwiGLU of that and `up + up_bias`.
    pub struct ExpertEpilogueArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        up: Address as "const float*",
        /// Both are `[expert][width]`.
        bias: Address as "const float*",
        up_bias: Address as "const float*",
        /// The router's result, if there is any bias.
        route: Address as "const float*",
        out: Address as "float*",
        width: usize,
        count_index: CountIndex,
        /// The rows of each token: one for each of its experts, or 1.
        choices: usize,
        alpha: f32,
        limit: f32,
    }

    /// For `image_features`.
    pub struct ImageFeaturesArgs as "Args" {
        batch: BatchArgs,
        /// The rows, which it changes in place.
        x: Address as "float*",
        width: usize,
        /// The first of a token's features that it takes. From 0 they replace the row, and otherwise they are added.
        start: usize,
    }

    /// For `regroup`, which copies heads, or without `x` writes the route of heads.
    pub struct RegroupArgs as "Args" {
        batch: BatchArgs,
        x: Address as "const float*",
        tail: Address as "const float*",
        out: Address as "float*",
        /// The numbers of the result that each token has.
        width: usize,
        /// The size of a head of `x`, and the first of its numbers that is copied.
        x_dim: usize,
        x_start: usize,
        tail_dim: usize,
    }

    /// For `combine`, the weighted sum of the experts' results.
    pub struct CombineArgs as "Args" {
        batch: BatchArgs,
        /// As `[token][top_k][width]`.
        x: Address as "const float*",
        route: Address as "const float*",
        plus: Address as "const float*",
        out: Address as "float*",
        width: usize,
        top_k: usize,
        count_index: CountIndex,
    }

    /// For `sample`, which samples a token from each row of logits.
    pub struct SampleArgs as "Args" {
        batch: BatchArgs,
        /// The settings of each output.
        params: Address as "const SampleParams*",
        logits: Address as "float*",
        /// Scratch memory for what CUDA finds in each run of a row.
        summaries: Address as "struct Summary*",
        /// A counter for each row.
        counters: Address as "u32*",
        /// Gets the tokens.
        sampled: Address as "u32*",
        /// The size of the vocabulary.
        width: usize,
    }

    /// For `timestamp.cu`, whose timestamp closes the last interval of a profile.
    pub struct TimestampArgs as "Args" {
        batch: BatchArgs,
    }

    /// For `bandwidth`, which measures the memory bandwidth.
    pub struct BandwidthArgs as "Args" {
        /// It is not read, but a WGSL struct cannot be empty.
        batch: BatchArgs where Wgsl,
        /// The zeros to read. WGSL reads the first bank.
        memory: Address as "uint4*" where Cuda,
    }
}
