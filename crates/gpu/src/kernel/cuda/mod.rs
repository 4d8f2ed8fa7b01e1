//! Generates the CUDA kernels. A source is the constants that specialise a template, the declarations of `args`, and
//! then the template with its headers. The comment at the head of each template says what its constants mean.
//!
//! | Folder | Holds |
//! | --- | --- |
//! | `common` | what all kernels use: PDL, cp.async, `mma`, reductions and the batch metadata |
//! | `matmul` | the GEMV for decoding, the GEMM for prefill, and the dequantisation that they share |
//! | `attention` | flash attention, the paged KV cache, and RoPE |
//! | `indexer` | the selection of the keys that sparse attention sees |
//! | `streams` | the ops on several residual streams |
//! | `recurrent` | the causal convolution and the gated delta rule |
//! | `moe` | the router, and the sorting and combining around a grouped GEMM |
//! | `lora` | the two matmuls of each row's own LoRA adapter |
//! | `sampling` | the sampler |
//!
//! A `.cu` file is a template with one kernel, a `.cuh` file is a header, and an `.inc` file is one stage of a
//! kernel's body. `clang-format` formats them all.

mod files;
mod layouts;

use crate::kernel::args::{self, Language};
use crate::kernel::layout::FETCH_BYTES;
use crate::kernel::{
    AttentionSpec, DELTA_CHUNK_TOKENS, MatmulSpec, PartShape, Schedule, Source, Spec, transform_run_cols,
};
use layouts::define_layouts;
use lowbeam_plan::NormKind;
use std::ops::Range;

/// Appends a `#define` for each whole number or flag.
macro_rules! define {
    ($text:expr, $($name:ident = $value:expr),+ $(,)?) => {
        $($text.push_str(&format!("#define {} {}\n", stringify!($name), $value as u64));)+
    };
}

/// `shared_bytes` is the dynamic shared memory with which the kernel will be launched.
pub(super) fn generate(spec: &Spec, schedule: &Schedule, sm_arch: u32, shared_bytes: usize) -> Source {
    let mut text = String::new();
    define!(text, SM_ARCH = sm_arch, THREADS = schedule.threads);
    define!(text, BLOCKS_PER_SM = schedule.resident, SHARED_BYTES = shared_bytes);
    define_constants(&mut text, spec, schedule, sm_arch);
    text += &args::declarations(spec, Language::Cuda);
    let path = template_of(spec);
    files::append_with_includes(&mut text, path);
    let file_name = path.rsplit_once('/').map_or(path, |(_, file_name)| file_name);
    Source { name: file_name.trim_end_matches(".cu"), text }
}

fn template_of(spec: &Spec) -> &'static str {
    match spec {
        Spec::Gemv(_) => "matmul/gemv.cu",
        Spec::Gemm(_) => "matmul/gemm.cu",
        Spec::Prepare { .. } => "matmul/prepare.cu",
        Spec::Shrink { .. } => "lora/shrink.cu",
        Spec::Expand => "lora/expand.cu",
        Spec::Attention(_) => "attention/attention.cu",
        Spec::StoreKv(_) => "attention/store_kv.cu",
        Spec::RopeTable => "attention/rope_table.cu",
        Spec::Rope => "attention/rope.cu",
        Spec::IndexKeys(_) => "indexer/index_keys.cu",
        Spec::ScoreBlocks(_) => "indexer/score_blocks.cu",
        Spec::SelectBlocks(_) => "indexer/select_blocks.cu",
        Spec::Spread { .. } => "streams/spread.cu",
        Spec::Mix => "streams/mix.cu",
        Spec::StreamGate => "streams/stream_gate.cu",
        Spec::Conv { .. } => "recurrent/conv.cu",
        Spec::Delta { .. } => "recurrent/delta.cu",
        Spec::DeltaChunks { .. } => "recurrent/delta_chunks.cu",
        Spec::DeltaScan { .. } => "recurrent/delta_scan.cu",
        Spec::Route { .. } => "moe/route.cu",
        Spec::Sort { .. } => "moe/sort.cu",
        Spec::Transform { .. } => "transform.cu",
        Spec::Regroup => "attention/regroup.cu",
        Spec::ExpertEpilogue => "moe/expert_epilogue.cu",
        Spec::Combine => "moe/combine.cu",
        Spec::Sample => "sampling/sample.cu",
        Spec::Embed(_) => "embed.cu",
        Spec::ImageFeatures => "image_features.cu",
        Spec::Elementwise { .. } => "elementwise.cu",
        Spec::Bandwidth => "bandwidth.cu",
        // `attention.cu` merges its own splits, so a merge has nothing left to do.
        Spec::Timestamp | Spec::Merge { .. } => "timestamp.cu",
    }
}

/// Defines the constants that only this spec's template has.
fn define_constants(text: &mut String, spec: &Spec, schedule: &Schedule, sm_arch: u32) {
    match spec {
        Spec::Gemv(matmul) => define_gemv(text, matmul, schedule),
        Spec::Gemm(matmul) => define_gemm(text, matmul, schedule),
        &Spec::Prepare { width, norm, hadamard_len, .. } => {
            define!(text, NORM = norm_code(norm), VECTORS_PER_THREAD = schedule.quads_per_thread(width));
            define!(text, HADAMARD_LEN = hadamard_len, TEAMS = schedule.teams());
        }
        &Spec::Shrink { width, norm } => {
            define!(text, NORM = norm_code(norm), VECTORS_PER_THREAD = schedule.quads_per_thread(width));
        }
        Spec::Attention(attention) => define_attention(text, attention, schedule, sm_arch),
        Spec::StoreKv(attention) => define_heads(text, attention, schedule),
        Spec::IndexKeys(indexer) | Spec::ScoreBlocks(indexer) | Spec::SelectBlocks(indexer) => {
            text.extend(indexer.constants().map(|(name, value)| format!("#define {name} {value}\n")));
        }
        &Spec::Spread { width } => {
            define!(text, STREAM_COLS = width);
        }
        &Spec::Conv { taps, has_bias, .. } => {
            define!(text, CONV_TAPS = taps, HAS_BIAS = has_bias, BLOCK_ROWS = schedule.tokens);
        }
        &Spec::Delta { key_dim, value_dim, is_mamba2, decoding } => {
            define!(text, KEY_DIM = key_dim, VALUE_DIM = value_dim, MAMBA2 = is_mamba2);
            define!(text, CHUNK_TOKENS = if decoding { 1 } else { DELTA_CHUNK_TOKENS });
        }
        &Spec::DeltaChunks { key_dim, value_dim, is_mamba2 } | &Spec::DeltaScan { key_dim, value_dim, is_mamba2 } => {
            define!(text, KEY_DIM = key_dim, VALUE_DIM = value_dim, MAMBA2 = is_mamba2, STAGES = schedule.stages);
            define!(text, KEY_WARPS = schedule.key_warps);
        }
        &Spec::Elementwise { block_cols } => {
            define!(text, RUN_COLS = block_cols, TEAMS = schedule.teams());
        }
        Spec::Embed(layout) => {
            define!(text, F32_TABLE = layout.is_none());
            define_layouts(text, layout.as_slice());
        }
        &Spec::Transform { block_len } => {
            define!(text, BLOCK_LEN = block_len, RUN_COLS = transform_run_cols(block_len));
        }
        &Spec::Route { experts, groups } => {
            define!(text, EXPERTS = experts, GROUPS = groups.map_or(0, |groups| groups.count));
            define!(text, KEPT_GROUPS = groups.map_or(0, |groups| groups.kept));
        }
        Spec::Expand
        | Spec::RopeTable
        | Spec::Rope
        | Spec::Sort { .. }
        | Spec::Regroup
        | Spec::ImageFeatures
        | Spec::ExpertEpilogue
        | Spec::Combine
        | Spec::Mix
        | Spec::StreamGate
        | Spec::Sample
        | Spec::Bandwidth
        | Spec::Timestamp
        | Spec::Merge { .. } => {}
    }
}

/// The value of `NO_NORM`, `RMS` or `LAYER`.
fn norm_code(norm: Option<NormKind>) -> args::NormCode {
    norm.map_or(args::NormCode::None, args::NormCode::from)
}

/// Defines the constants of `head_vector.cuh` and `kv_cache.cuh`.
fn define_heads(text: &mut String, attention: &AttentionSpec, schedule: &Schedule) {
    define!(
        text,
        HEAD_DIM = attention.head_dim,
        ROPE_PAIRS = attention.rope_pairs,
        HEAD_LANES = schedule.team,
        KV_INT8 = attention.int8_kv_cache,
        VALUES_ARE_KEYS = attention.values_are_keys,
    );
}

fn define_attention(text: &mut String, attention: &AttentionSpec, schedule: &Schedule, sm_arch: u32) {
    define_heads(text, attention, schedule);
    let uses_wgmma = sm_arch == 90 && schedule.suits_wgmma(attention);
    if uses_wgmma {
        // One instruction gives at most 256 columns.
        let warp_dims = attention.padded_dim() / attention.value_warps();
        let wgmma_dims = if warp_dims > 256 { warp_dims / 2 } else { warp_dims };
        define!(text, WGMMA_DIMS = wgmma_dims);
        define_wgmma(text, "WGMMA_SCORES", schedule.tokens, WgmmaForm::SharedA);
        define_wgmma(text, "WGMMA_VALUES", wgmma_dims, WgmmaForm::TransposedB);
    }
    define!(
        text,
        USES_WGMMA = uses_wgmma,
        GQA_GROUP = attention.gqa_group,
        BLOCK_QUERIES = schedule.queries,
        DECODING = attention.decoding,
        SPARSE = attention.sparsity.is_some(),
        BLOCK_LEN = attention.sparsity.map_or(1, |sparsity| sparsity.block_len),
        KEPT_BLOCKS = attention.sparsity.map_or(0, |sparsity| sparsity.kept_blocks),
        BIDIRECTIONAL = attention.bidirectional,
        SOFTCAPPED = attention.softcapped,
        HAS_SINKS = attention.has_sinks,
        TILE_KEYS = schedule.tokens,
        STAGES = schedule.stages,
        MIN_SEGMENT_TILES = schedule.segment_tiles,
        KEY_WARPS = schedule.key_warps,
        VALUE_WARPS = attention.value_warps(),
        QUERY_WARPS = schedule.warps() / (schedule.key_warps * attention.value_warps()),
        FIXED_SEGMENT_TILES = if attention.deterministic { schedule.segment_tiles } else { 0 },
    );
}

/// Defines the constants that the GEMV and the GEMM share.
fn define_matmul(text: &mut String, matmul: &MatmulSpec) {
    define!(
        text,
        ROUTED = matmul.routing.is_some(),
        TWO_INPUTS = matmul.two_inputs,
        HAS_LORA = matmul.has_lora,
        ACTIVATIONS = matmul.activation_mask,
        HAS_TIMES = matmul.has_times,
        HAS_PLUS = matmul.has_plus,
        GRID_TABLE_BYTES = matmul.grid_table_bytes(),
    );
    define_layouts(text, &matmul.layouts);
}

fn define_gemv(text: &mut String, matmul: &MatmulSpec, schedule: &Schedule) {
    define_matmul(text, matmul);
    define!(
        text,
        NORM = norm_code(matmul.norm),
        DEQUANTIZE = matmul.dequantizes_to_f16(),
        INPUT_GROUPS = matmul.scale_groups(),
        MAX_BLOCK_TILES = schedule.gemv_block_tiles(matmul),
        RING_BYTES = schedule.ring_bytes(&matmul.layouts),
        TOKENS = matmul.tokens,
        INPUT_CHUNKS = matmul.input_chunks(),
        MAX_FETCH_BYTES = FETCH_BYTES,
        DETERMINISTIC = matmul.deterministic,
        SEGMENTS = matmul.k_segments,
        STREAMING_WARPS = schedule.streaming_warps(matmul),
        PARTIAL_SUMS = schedule.gemv_partial_sums(matmul),
        K_SLICES = matmul.column_slices,
        INPUT_SLICES = matmul.input_summands,
        CONV_TAPS = matmul.conv_taps,
        HADAMARD_LEN = matmul.hadamard_len,
    );
    define_shapes(text, matmul, schedule);
}

fn define_gemm(text: &mut String, matmul: &MatmulSpec, schedule: &Schedule) {
    define_matmul(text, matmul);
    let segments = schedule.block_segments(matmul);
    define!(
        text,
        TOKENS = schedule.tokens,
        WARP_TILES = schedule.warp_tiles,
        STAGES = schedule.stages,
        PAIRED = matmul.parts[0].paired,
        SEGMENTS = segments,
        KEEPS_TOTALS = segments > 1 && schedule.splits == 1,
    );
    define_wgmma(text, "WGMMA", schedule.tokens, WgmmaForm::Plain);
    // With fewer slots, dequantising takes longer than multiplying.
    let skips_quarters = matmul.routing.is_some() && schedule.tokens >= 64;
    define!(text, SKIPS_QUARTERS = skips_quarters);
    if skips_quarters {
        for quarters in 1..4 {
            define_wgmma(text, &format!("WGMMA_{quarters}_QUARTERS"), schedule.tokens * quarters / 4, WgmmaForm::Plain);
        }
    }
}

/// Defines `FOR_EACH_SHAPE(F)`, which calls `F` for each run of neighbouring parts that can share their code.
fn define_shapes(text: &mut String, matmul: &MatmulSpec, schedule: &Schedule) {
    let parts: Vec<_> = matmul.parts.iter().zip(&schedule.part_blocks).collect();
    let mut first_part = 0;
    let mut first_block = 0;
    *text += "#define FOR_EACH_SHAPE(F)";
    for run in parts.chunk_by(|part, next| part == next) {
        let count = run.len();
        let (PartShape { rows, cols, paired, chunk_bytes }, blocks) = run[0];
        *text +=
            &format!(" F({first_part}, {count}, {first_block}, {blocks}, {rows}, {cols}, {paired}, {chunk_bytes})");
        first_part += count;
        first_block += count * blocks;
    }
    *text += "\n";
}

enum WgmmaForm {
    /// `a` is four registers, and `b` is a descriptor of shared memory.
    Plain,
    /// `a` is a descriptor too.
    SharedA,
    /// `b` lies with its columns side by side, and not with the numbers that are summed.
    TransposedB,
}

/// Defines a macro `name(d, a, b)`, which computes `d += a · b` for a warpgroup. The instruction lists each of its
/// accumulators, so its text depends on the number of columns.
fn define_wgmma(text: &mut String, name: &str, columns: usize, form: WgmmaForm) {
    fn list(indices: Range<usize>, item: impl Fn(usize) -> String) -> String {
        indices.map(item).collect::<Vec<_>>().join(", ")
    }
    // The 128 threads share 64 rows of results. The operands are numbered in the order d, b, a.
    let accumulators = columns / 2;
    let d = list(0..accumulators, |i| format!("%{i}"));
    let first_a = accumulators + 1;
    let a_registers = format!("{{{}}}", list(first_a..first_a + 4, |i| format!("%{i}")));
    let a_words = list(0..4, |i| format!("\"r\"(a[{i}])"));
    let (a, a_inputs, transposes) = match form {
        WgmmaForm::Plain => (a_registers, a_words, "0"),
        WgmmaForm::SharedA => (format!("%{first_a}"), "\"l\"(a)".into(), "0, 0"),
        WgmmaForm::TransposedB => (a_registers, a_words, "1"),
    };
    let instruction =
        format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{d}}}, {a}, %{accumulators}");
    let ptx = format!("{{.reg .pred add; setp.eq.u32 add, 0, 0; {instruction}, add, 1, 1, {transposes};}}");
    let outputs = list(0..accumulators, |i| format!("\"+f\"(d[{}][{}])", i / 4, i % 4));
    *text += &format!("#define {name}(d, a, b) asm volatile(\"{ptx}\" : {outputs} : \"l\"(b), {a_inputs})\n");
}
