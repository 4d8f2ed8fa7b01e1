//! The CUDA files of this folder, built into the library. Their `#include`s are resolved here, so that a kernel's
//! source is one text that NVRTC can compile with no file system, and whose digest covers all of its code.

/// Pairs each path with the text of that file.
macro_rules! files {
    ($($path:literal,)*) => {
        &[$(($path, include_str!($path))),*]
    };
}

/// A new file must be listed here. An `#include` names a file by the same path.
const FILES: &[(&str, &str)] = files![
    "attention/attention.cu",
    "attention/attention_epilogue.inc",
    "attention/attention_main_loop.inc",
    "attention/attention_prologue.inc",
    "attention/attention_segment_end.inc",
    "attention/attention_shape.cuh",
    "attention/attention_wgmma.cuh",
    "attention/head_vector.cuh",
    "attention/kv_cache.cuh",
    "attention/regroup.cu",
    "attention/rope.cu",
    "attention/rope_table.cu",
    "attention/sparse.cuh",
    "attention/store_kv.cu",
    "bandwidth.cu",
    "common/activation.cuh",
    "common/batch.cuh",
    "common/cp_async.cuh",
    "common/hopper.cuh",
    "common/math.cuh",
    "common/mma.cuh",
    "common/pdl.cuh",
    "common/prelude.cuh",
    "common/reduce.cuh",
    "elementwise.cu",
    "embed.cu",
    "image_features.cu",
    "indexer/index_cache.cuh",
    "indexer/index_keys.cu",
    "indexer/score_blocks.cu",
    "indexer/select_blocks.cu",
    "lora/adapters.cuh",
    "lora/expand.cu",
    "lora/shrink.cu",
    "matmul/bit_planes.cuh",
    "matmul/dequantize.cuh",
    "matmul/fused_conv.cuh",
    "matmul/gemm.cu",
    "matmul/gemm_epilogue.inc",
    "matmul/gemm_main_loop_mma.inc",
    "matmul/gemm_main_loop_wgmma.inc",
    "matmul/gemm_operand.cuh",
    "matmul/gemm_prologue.inc",
    "matmul/gemm_shape.cuh",
    "matmul/gemv.cu",
    "matmul/gemv_epilogue.inc",
    "matmul/gemv_main_loop.inc",
    "matmul/gemv_prologue.inc",
    "matmul/gemv_shape.cuh",
    "matmul/grid.cuh",
    "matmul/hadamard.cuh",
    "matmul/input_row.cuh",
    "matmul/integer_dot.cuh",
    "matmul/prepare.cu",
    "matmul/trellis.cuh",
    "matmul/weight_ring.cuh",
    "matmul/weights.cuh",
    "moe/combine.cu",
    "moe/expert_epilogue.cu",
    "moe/route.cu",
    "moe/sort.cu",
    "recurrent/conv.cu",
    "recurrent/delta.cu",
    "recurrent/delta_chunk.cuh",
    "recurrent/delta_chunks.cu",
    "recurrent/delta_head.cuh",
    "recurrent/delta_scan.cu",
    "recurrent/delta_state.cuh",
    "sampling/radix_select.cuh",
    "sampling/sample.cu",
    "streams/mix.cu",
    "streams/spread.cu",
    "streams/stream_gate.cu",
    "timestamp.cu",
    "transform.cu",
];

/// Appends a file to `source`, with each `#include` replaced by its file. A file comes only once, as if it had
/// `#pragma once`, so a header must not be included under an `#if`.
pub(super) fn append_with_includes(source: &mut String, path: &'static str) {
    append(source, path, &mut Vec::new());
}

fn append(source: &mut String, path: &'static str, appended: &mut Vec<&'static str>) {
    if appended.contains(&path) {
        return;
    }
    appended.push(path);
    let (_, text) = FILES.iter().find(|(listed, _)| *listed == path).unwrap_or_else(|| panic!("FILES lacks {path}"));
    // With these directives, the compiler's messages name the file and the line within it.
    *source += &format!("#line 1 \"{path}\"\n");
    for (index, line) in text.lines().enumerate() {
        if let Some(quoted_path) = line.strip_prefix("#include ") {
            append(source, quoted_path.trim_matches('"'), appended);
            *source += &format!("#line {} \"{path}\"\n", index + 2);
        } else {
            source.push_str(line);
            source.push('\n');
        }
    }
}
