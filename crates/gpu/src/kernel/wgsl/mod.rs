//! Turns a spec and a schedule into WGSL, which runs on Vulkan, Metal and DirectX 12.
//!
//! A kernel's source is its constants, then the types that it shares with the host, and then its template with the
//! files that this includes. `common/prelude.wgsl` has the bindings and the words that all kernels use.

mod constants;
mod preprocess;

use crate::kernel::args::{self, Language};
use crate::kernel::{OperandFormat, Schedule, Source, Spec, WgslFeatures, WgslGemm};
use constants::Constants;
use preprocess::{File, preprocess};

macro_rules! files {
    ($($path:literal,)+) => {
        &[$(($path, include_str!($path))),+]
    };
}

/// Every template, and every file that one includes.
const FILES: &[File] = files![
    "attention/attention.wgsl",
    "attention/head_vector.wgsl",
    "attention/kv_cache.wgsl",
    "attention/merge.wgsl",
    "attention/regroup.wgsl",
    "attention/rope.wgsl",
    "attention/segments.wgsl",
    "attention/sparse.wgsl",
    "attention/store_kv.wgsl",
    "bandwidth.wgsl",
    "common/activation.wgsl",
    "common/batch.wgsl",
    "common/math.wgsl",
    "common/norm.wgsl",
    "common/prelude.wgsl",
    "common/reduce.wgsl",
    "elementwise.wgsl",
    "embed.wgsl",
    "image_features.wgsl",
    "indexer/index_cache.wgsl",
    "indexer/index_keys.wgsl",
    "indexer/score_blocks.wgsl",
    "indexer/select_blocks.wgsl",
    "lora/adapters.wgsl",
    "lora/expand.wgsl",
    "lora/shrink.wgsl",
    "matmul/bit_planes.wgsl",
    "matmul/dequantize.wgsl",
    "matmul/gemm.wgsl",
    "matmul/gemm_narrow.wgsl",
    "matmul/gemm_narrow_matrices.wgsl",
    "matmul/gemm_operand.wgsl",
    "matmul/gemm_tiled.wgsl",
    "matmul/gemv.wgsl",
    "matmul/gemv_co_launched.wgsl",
    "matmul/gemv_dot.wgsl",
    "matmul/gemv_input.wgsl",
    "matmul/gemv_shared.wgsl",
    "matmul/grid.wgsl",
    "matmul/matrix_gemm.wgsl",
    "matmul/parts.wgsl",
    "matmul/plain_gemm.wgsl",
    "matmul/plain_operand.wgsl",
    "matmul/prepare.wgsl",
    "matmul/prepare_plain.wgsl",
    "matmul/split_bytes.wgsl",
    "matmul/trellis.wgsl",
    "matmul/weights.wgsl",
    "moe/combine.wgsl",
    "moe/expert_epilogue.wgsl",
    "moe/route.wgsl",
    "moe/sort.wgsl",
    "recurrent/conv.wgsl",
    "recurrent/delta.wgsl",
    "recurrent/delta_decode.wgsl",
    "recurrent/delta_prefill.wgsl",
    "recurrent/delta_state.wgsl",
    "sampling/sample.wgsl",
    "streams/mix.wgsl",
    "streams/spread.wgsl",
    "streams/stream_gate.wgsl",
    "transform.wgsl",
];

pub fn generate(spec: &Spec, schedule: &Schedule, features: WgslFeatures) -> Source {
    let path = template_path(spec, features);
    let constants = Constants::of(spec, schedule, features);
    let mut text = String::new();
    if matches!(spec, Spec::Gemm(matmul) if matmul.wgsl_gemm(features).uses_matrices()) {
        text += &cooperative_matrix_types(features.matrix_shape().side);
    }
    text += &constants.declarations();
    text += &args::declarations(spec, Language::Wgsl);
    text += &preprocess(path, FILES, &constants);
    Source { name: file_stem(path), text }
}

fn template_path(spec: &Spec, features: WgslFeatures) -> &'static str {
    match spec {
        Spec::Gemv(_) => "matmul/gemv.wgsl",
        Spec::Gemm(matmul) => match matmul.wgsl_gemm(features) {
            WgslGemm::Matrices => "matmul/gemm.wgsl",
            WgslGemm::NarrowMatrices => "matmul/gemm_narrow_matrices.wgsl",
            WgslGemm::Tiled => "matmul/gemm_tiled.wgsl",
            WgslGemm::Narrow => "matmul/gemm_narrow.wgsl",
        },
        Spec::Prepare { format: OperandFormat::Plain, .. } => "matmul/prepare_plain.wgsl",
        Spec::Prepare { .. } => "matmul/prepare.wgsl",
        Spec::Shrink { .. } => "lora/shrink.wgsl",
        Spec::Expand => "lora/expand.wgsl",
        Spec::Attention(_) => "attention/attention.wgsl",
        Spec::Merge { .. } => "attention/merge.wgsl",
        Spec::StoreKv(_) => "attention/store_kv.wgsl",
        Spec::Rope => "attention/rope.wgsl",
        Spec::IndexKeys(_) => "indexer/index_keys.wgsl",
        Spec::ScoreBlocks(_) => "indexer/score_blocks.wgsl",
        Spec::SelectBlocks(_) => "indexer/select_blocks.wgsl",
        Spec::Spread { .. } => "streams/spread.wgsl",
        Spec::Mix => "streams/mix.wgsl",
        Spec::StreamGate => "streams/stream_gate.wgsl",
        Spec::Conv { .. } => "recurrent/conv.wgsl",
        Spec::Delta { .. } => "recurrent/delta.wgsl",
        Spec::Route { .. } => "moe/route.wgsl",
        Spec::Sort { .. } => "moe/sort.wgsl",
        Spec::Transform { .. } => "transform.wgsl",
        Spec::ImageFeatures => "image_features.wgsl",
        Spec::Regroup => "attention/regroup.wgsl",
        Spec::ExpertEpilogue => "moe/expert_epilogue.wgsl",
        Spec::Combine => "moe/combine.wgsl",
        Spec::Embed(_) => "embed.wgsl",
        Spec::Elementwise { .. } => "elementwise.wgsl",
        Spec::Sample => "sampling/sample.wgsl",
        Spec::Bandwidth => "bandwidth.wgsl",
        Spec::RopeTable | Spec::DeltaChunks { .. } | Spec::DeltaScan { .. } | Spec::Timestamp => {
            unreachable!("no schedule for WGSL is valid for {spec:?}")
        }
    }
}

fn file_stem(path: &str) -> &str {
    let file_name = path.rsplit_once('/').map_or(path, |(_, file_name)| file_name);
    file_name.trim_end_matches(".wgsl")
}

/// What `matrix_gemm.wgsl` needs before all else. The side of a cooperative matrix is part of its type's name.
fn cooperative_matrix_types(side: usize) -> String {
    format!(
        "enable f16;\n\
         enable wgpu_cooperative_matrix;\n\
         alias WeightMatrix = coop_mat{side}x{side}<f16, A>;\n\
         alias InputMatrix = coop_mat{side}x{side}<f16, B>;\n\
         alias SumMatrix = coop_mat{side}x{side}<f32, C>;\n"
    )
}
