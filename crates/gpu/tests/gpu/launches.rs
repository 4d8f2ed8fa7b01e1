//! Which kernels a layer launches. A lost fusion changes no result, so without a GPU only these tests would show it.
//!
//! Each expectation lists a layer's launches in order. `|` divides its attention, or its delta net, from its
//! feed-forward block.

use crate::support::*;
use lowbeam_codec::{Codec, Matrix, Trellis};
use lowbeam_gpu::kernel::{Spec, Target, generate};
use lowbeam_plan::{Attention, Builder, ImageEmbedding, Images, Index, Plan, Result, Route, Step, WeightRole};
use std::sync::Arc;

/// QKV with the norm; attention with QK-norm, RoPE and the KV cache; O with the residual; SwiGLU; down.
const DENSE_DECODE: &str = "gemv attention gemv | gemv gemv";
const DENSE_PREFILL: &str = "prepare gemm store_kv attention prepare gemm | prepare gemm prepare gemm";

/// The norm is a launch of its own, since both the router and the experts read it. Prefill sorts the rows only once.
const MOE_DECODE: &str = "gemv attention gemv | elementwise gemv route gemv gemv combine";
const MOE_PREFILL: &str = "prepare gemm store_kv attention prepare gemm | \
                           elementwise prepare gemm route sort prepare gemm prepare gemm combine";

/// The projections `a` and `b` are floats. When decoding they share the launch of the quantised ones, and at prefill
/// they take a second GEMM.
const DELTA_NET_DECODE: &str = "gemv conv delta gemv | gemv gemv";
const DELTA_NET_PREFILL: &str = "prepare gemm gemm conv delta prepare gemm | prepare gemm prepare gemm";
/// CUDA takes long spans through the chunked form, which leaves the norm and the gate to a launch of their own.
const DELTA_NET_CHUNKED_PREFILL: &str =
    "prepare gemm gemm conv delta delta_chunks delta_scan elementwise prepare gemm | prepare gemm prepare gemm";
/// For one token, CUDA's GEMV does the convolution too.
const DELTA_NET_FUSED_DECODE: &str = "gemv+conv delta gemv | gemv gemv";

#[track_caller]
fn assert_launches(loaded: &Loaded, step: Step, expected: &str) {
    assert_eq!(loaded.layer_kernels(&step), expected.replace("| ", ""));
}

fn first_layer(plan: &Plan, target: Target) -> Loaded {
    Loaded::new(&layer(plan, 0), target)
}

#[test]
fn a_dense_layer_decodes_in_five_launches_and_prefills_in_ten() {
    for family in ["llama", "qwen2", "qwen3", "gpt2"] {
        for target in [CUDA, WGSL] {
            let loaded = first_layer(&tiny(family), target);
            assert_launches(&loaded, decode(), DENSE_DECODE);
            assert_launches(&loaded, prefill(), DENSE_PREFILL);
        }
    }
}

#[test]
fn only_cuda_keeps_the_gemv_for_a_small_batch() {
    let with_gemms = "prepare gemm attention prepare gemm | prepare gemm prepare gemm";
    let cuda = first_layer(&tiny("qwen3"), CUDA);
    assert_launches(&cuda, step(4, 1, 20), DENSE_DECODE);
    assert_launches(&cuda, step(5, 1, 20), with_gemms);
    let wgsl = first_layer(&tiny("qwen3"), WGSL);
    assert_launches(&wgsl, step(2, 1, 20), with_gemms);
}

#[test]
fn verifying_draft_tokens_adds_only_the_write_to_the_kv_cache_to_a_small_batch() {
    let plan = tiny("qwen3");
    assert_launches(&first_layer(&plan, CUDA), step(1, 4, 20), "gemv store_kv attention gemv | gemv gemv");
    assert_launches(&first_layer(&plan, WGSL), step(1, 4, 20), DENSE_PREFILL);
}

#[test]
fn only_wgsl_needs_a_launch_to_merge_a_long_context() {
    let plan = tiny("qwen3");
    assert_launches(&first_layer(&plan, CUDA), step(1, 1, 4000), DENSE_DECODE);
    assert_launches(&first_layer(&plan, WGSL), step(1, 1, 4000), "gemv attention merge gemv | gemv gemv");
}

#[test]
fn every_wgsl_device_prefills_with_a_gemm() {
    for (target, batch_templates, prefill_templates) in [
        (WGSL, "prepare gemm_narrow_matrices", "prepare gemm"),
        (WGSL_APPLE, "prepare gemm_narrow_matrices", "prepare gemm"),
        (WGSL_WITHOUT_MATRICES, "prepare_plain gemm_narrow", "prepare_plain gemm_tiled"),
    ] {
        let dense = first_layer(&tiny("qwen3"), target);
        assert_launches(&dense, prefill(), DENSE_PREFILL);
        assert_eq!(dense.matmul_templates(&decode()), "gemv");
        assert_eq!(dense.matmul_templates(&step(8, 1, 20)), batch_templates);
        assert_eq!(dense.matmul_templates(&prefill()), prefill_templates);

        let moe = first_layer(&tiny("qwen3_moe"), target);
        assert_launches(&moe, prefill(), MOE_PREFILL);
        assert_eq!(moe.matmul_templates(&prefill()), prefill_templates);
    }
}

/// WGSL's compilers may round two kernels differently. CUDA's GEMV gives the bits of its GEMM, but only for one row.
#[test]
fn deterministic_steps_take_kernels_that_round_alike() {
    let mut wgsl = first_layer(&tiny("qwen3"), WGSL);
    wgsl.deterministic = true;
    for step in [decode(), prefill()] {
        assert_eq!(wgsl.matmul_templates(&step), "prepare_plain gemm_narrow");
        assert_launches(&wgsl, step, DENSE_PREFILL);
    }
    let mut cuda = first_layer(&tiny("qwen3"), CUDA);
    cuda.deterministic = true;
    assert_launches(&cuda, decode(), DENSE_DECODE);
    assert_launches(&cuda, step(2, 1, 20), "prepare gemm attention prepare gemm | prepare gemm prepare gemm");
}

/// The source sets the order of the sums, so it must not follow the size of the step.
#[test]
fn deterministic_wgsl_matmuls_have_one_source_for_every_step() {
    let plan = lowbeam_models::random("qwen3-0.6b", Codec::Q1).unwrap().plan;
    for plan in [plan, tiny("qwen3_moe")] {
        let mut loaded = first_layer(&plan, WGSL);
        loaded.deterministic = true;
        let sources = |step: Step| -> Vec<_> {
            let gemms = loaded.launches(&step).into_iter().filter(|launch| matches!(launch.spec, Spec::Gemm(_)));
            gemms.map(|launch| generate(&launch.spec, &launch.schedule, &WGSL).digest()).collect()
        };
        let when_decoding = sources(decode());
        assert!(when_decoding.len() >= 4);
        assert!(sources(step(8, 1, 20)) == when_decoding && sources(prefill()) == when_decoding);
    }
}

/// Random vbit has rows of all five widths.
#[test]
fn vbit_takes_no_more_launches_than_a_codec_of_one_width() {
    for target in [CUDA, WGSL] {
        let layer = |codec| first_layer(&with_codec(tiny("qwen3"), WeightRole::Projection, codec), target);
        for step in [decode(), prefill()] {
            assert_eq!(layer(Codec::VbitRo).kernels(&step), layer(Codec::Q4_0).kernels(&step));
        }
    }
}

#[test]
fn a_moe_layer_decodes_in_nine_launches() {
    for target in [CUDA, WGSL] {
        let loaded = first_layer(&tiny("qwen3_moe"), target);
        assert_launches(&loaded, decode(), MOE_DECODE);
        assert_launches(&loaded, prefill(), MOE_PREFILL);
    }
}

#[test]
fn the_biases_of_experts_take_two_launches_and_sinks_none() {
    let expected = "gemv attention gemv | elementwise gemv route gemv expert_epilogue gemv expert_epilogue combine";
    for target in [CUDA, WGSL] {
        assert_launches(&first_layer(&tiny("gpt_oss"), target), decode(), expected);
    }
}

#[test]
fn the_norm_of_the_values_and_a_layers_scalar_take_no_launch() {
    let expected = "gemv attention gemv elementwise | gemv gemv elementwise";
    for target in [CUDA, WGSL] {
        assert_launches(&first_layer(&tiny("gemma4_unified"), target), decode(), expected);
    }
}

#[test]
fn a_gated_delta_net_layer_decodes_in_five_launches_or_six() {
    let plan = tiny("qwen3_5");
    let mut cuda = first_layer(&plan, CUDA);
    let wgsl = first_layer(&plan, WGSL);
    assert_launches(&cuda, decode(), DELTA_NET_FUSED_DECODE);
    assert_launches(&cuda, step(2, 1, 20), DELTA_NET_DECODE);
    assert_launches(&wgsl, decode(), DELTA_NET_DECODE);
    assert_launches(&cuda, prefill(), DELTA_NET_CHUNKED_PREFILL);
    assert_launches(&wgsl, prefill(), DELTA_NET_PREFILL);
    cuda.deterministic = true;
    assert_launches(&cuda, prefill(), DELTA_NET_PREFILL);
}

#[test]
fn the_gate_of_a_hybrids_attention_layer_takes_no_launch() {
    for target in [CUDA, WGSL] {
        let loaded = Loaded::new(&layer(&tiny("qwen3_5"), 2), target);
        assert_launches(&loaded, decode(), DENSE_DECODE);
        assert_launches(&loaded, prefill(), DENSE_PREFILL);
    }
}

/// Two GEMVs and `mix` make a block's input. `spread` adds its result to the streams, and normalises them for the next.
#[test]
fn residual_streams_add_four_launches_to_a_block() {
    let expected = "gemv gemv mix gemv+conv delta gemv spread | gemv gemv mix gemv gemv spread";
    assert_launches(&first_layer(&tiny("qwen4"), CUDA), decode(), expected);
}

#[test]
fn sparse_attention_scores_blocks_only_past_its_budget() {
    for target in [CUDA, WGSL] {
        let loaded = Loaded::new(&layer(&tiny("qwen4"), 1), target);
        assert!(loaded.layer_kernels(&decode()).contains("mix gemv index_keys attention gemv"));
        let past_budget = loaded.layer_kernels(&step(1, 1, 4000));
        assert!(past_budget.contains("mix gemv index_keys score_blocks select_blocks store_kv attention"));
    }
}

#[test]
fn blr_takes_two_matmuls_for_each_stage_of_projections() {
    let plan = with_codec(tiny("qwen3"), WeightRole::Projection, Codec::Blr);
    for target in [CUDA, WGSL] {
        assert_launches(&first_layer(&plan, target), decode(), "gemv gemv attention gemv gemv | gemv gemv gemv gemv");
    }
}

#[test]
fn cuda_needs_no_launch_for_a_hadamard_transform_of_one_row_or_of_many() {
    let plan = lowbeam_models::random("qwen3-8b-hadamard", Codec::Q1_0).unwrap().plan;
    let mut cuda = first_layer(&plan, CUDA);
    assert_launches(&cuda, decode(), DENSE_DECODE);
    assert_launches(&cuda, prefill(), DENSE_PREFILL);
    cuda.deterministic = true;
    assert_launches(&cuda, decode(), "transform gemv attention transform gemv | transform gemv transform gemv");
}

#[test]
fn cuda_needs_no_launch_to_rotate_the_input_of_a_trellis() {
    for (shape, [expected_decode, expected_prefill]) in
        [("qwen3-8b", [DENSE_DECODE, DENSE_PREFILL]), ("qwen3-30b-a3b", [MOE_DECODE, MOE_PREFILL])]
    {
        let cuda = first_layer(&lowbeam_models::random(shape, Codec::TRELLIS).unwrap().plan, CUDA);
        assert_launches(&cuda, decode(), expected_decode);
        assert_launches(&cuda, prefill(), expected_prefill);
    }

    // This shape's LM head is its embedding, whose rows are rotated back once they are looked up.
    let tied = Loaded::new(&lowbeam_models::random("qwen3-0.6b", Codec::TRELLIS).unwrap().plan, CUDA);
    let kernels = tied.layer_kernels(&decode());
    assert!(kernels.starts_with("embed transform gemv") && kernels.matches("transform").count() == 1, "{kernels}");
}

/// Q differs from K and V, and the down projection from the gate and the up.
#[test]
fn trellis_codes_of_several_widths_share_a_gemv_and_a_prepared_input() {
    let mut plan = lowbeam_models::random("qwen3-0.6b", Codec::TRELLIS).unwrap().plan;
    let wider = Codec::Trellis(Trellis::with_bits(4.5).unwrap());
    let widen = |matrix: &Matrix, _| match matrix.rows() {
        1024 => Ok(random_matrix(wider, matrix.rows(), matrix.cols())),
        _ => Ok(matrix.clone()),
    };
    plan.map_weights(widen).unwrap();
    let cuda = first_layer(&plan, CUDA);
    assert_launches(&cuda, decode(), DENSE_DECODE);
    assert_launches(&cuda, prefill(), "prepare gemm gemm store_kv attention prepare gemm | prepare gemm prepare gemm");
}

/// Real widths must fit the same kernels. Loading packs the weights, so each takes one layer of one-bit codes.
#[test]
fn the_layers_of_published_shapes_launch_as_the_tiny_ones_do() {
    let dense = [DENSE_DECODE, DENSE_PREFILL];
    let moe = [MOE_DECODE, MOE_PREFILL];
    for (shape, cuda, wgsl) in [
        ("qwen3-0.6b", dense, dense),
        ("qwen3-8b", dense, dense),
        ("qwen3-30b-a3b", moe, moe),
        ("qwen3.8-27b", [DELTA_NET_FUSED_DECODE, DELTA_NET_CHUNKED_PREFILL], [DELTA_NET_DECODE, DELTA_NET_PREFILL]),
    ] {
        let plan = lowbeam_models::random(shape, Codec::Q1).unwrap().plan;
        for (target, [expected_decode, expected_prefill]) in [(CUDA, cuda), (WGSL, wgsl)] {
            let loaded = first_layer(&plan, target);
            assert_launches(&loaded, decode(), expected_decode);
            assert_launches(&loaded, prefill(), expected_prefill);
        }
    }
}

/// The first `regroup` writes the route of heads. CUDA copies no heads, and WGSL only those that are joined or cut.
#[test]
fn latent_attention_of_real_widths_decodes_in_eight_launches_or_eleven() {
    let plan = lowbeam_models::random("glm-4.7-flash", Codec::Q1).unwrap().plan;
    for (target, attention) in [
        (CUDA, "gemv gemv elementwise regroup gemv attention gemv gemv"),
        (WGSL, "gemv gemv elementwise regroup gemv regroup regroup attention regroup gemv gemv"),
    ] {
        let loaded = first_layer(&plan, target);
        assert_launches(&loaded, decode(), &format!("{attention} | gemv gemv"));
        assert!(loaded.kernels(&prefill()).contains(&"store_kv"));
    }
}

/// The last layer gathers the rows whose logits are wanted before its feed-forward block, so a prefill ends in GEMVs.
#[test]
fn a_whole_step_adds_the_embedding_the_lm_head_and_sampling() {
    let layers_and_head = [
        (decode(), "gemv attention gemv gemv gemv | gemv attention gemv elementwise gemv gemv | gemv"),
        (
            prefill(),
            "prepare gemm store_kv attention prepare gemm prepare gemm prepare gemm | \
             prepare gemm store_kv attention prepare gemm elementwise gemv gemv | gemv",
        ),
    ];
    for (target, prologue) in [(CUDA, "rope_table embed"), (WGSL, "embed")] {
        let loaded = Loaded::new(&tiny("qwen3"), target);
        for (step, middle) in &layers_and_head {
            let expected = format!("{prologue} {} sample", middle.replace("| ", ""));
            assert_eq!(loaded.kernels(&sampled(step.clone())).join(" "), expected);
        }
    }
}

#[test]
fn images_take_launches_only_in_the_steps_that_have_their_tokens() -> Result<()> {
    let mut builder = Builder::default();
    let weight = builder.weight(random_matrix(Codec::Q4_0, 256, 256));
    let embedded = builder.embed(weight, Index::Token, 1.0)?;
    let x = builder.embed_images(embedded)?;
    let projected = builder.linear(x, weight, None)?;
    let sum = builder.add(x, projected)?;
    let x = builder.add_image_features(sum)?;
    let logits = builder.gather(x)?;
    let plan = builder.finish(logits)?;
    let with_image_at = |position| -> Result<Step> {
        let mut step = decode();
        let image = ImageEmbedding { tokens: 4, ..ImageEmbedding::default() };
        step.spans[0].images = Images::new(vec![(position, Arc::new(image))])?;
        Ok(step)
    };
    for target in [CUDA, WGSL] {
        let loaded = Loaded::new(&plan, target);
        assert_launches(&loaded, with_image_at(16)?, "embed gemv elementwise");
        assert_launches(&loaded, with_image_at(17)?, "embed image_features gemv image_features elementwise");
    }
    Ok(())
}

/// The layer has the heads and widths of Qwen's tower, and the patches of an image of 2,048 by 2,048 pixels.
#[test]
fn a_vision_tower_keeps_within_the_grids_of_wgsl() {
    let attention = Attention {
        heads: 16,
        kv_heads: 16,
        head_dim: 72,
        value_dim: 72,
        scale: 1.0,
        window: None,
        softcap: None,
        values_are_keys: false,
        bidirectional: true,
        sees_whole_images: false,
    };
    let mut builder = Builder::default();
    let mut x = builder.input("patches", 1152).unwrap();
    x = builder.attention(x, x, x, attention).unwrap();
    for [rows, cols] in [[4304, 1152], [1152, 4304]] {
        let weight = builder.weight(random_matrix(Codec::F16, rows, cols));
        x = builder.linear(x, weight, None).unwrap();
    }
    let output = builder.gather(x).unwrap();
    assert_within_the_grids_of_wgsl(&builder.finish(output).unwrap(), 16_384);
}

/// wgpu allows as many tokens as leave a workgroup for each of their choices. The slots of a GEMM are more than those.
#[test]
fn routed_matmuls_keep_within_the_grids_of_wgsl() -> Result<()> {
    for (experts, top_k, tokens) in [(128, 128, 256), (96, 96, 512), (512, 10, 4096), (256, 15, 4096)] {
        let mut builder = Builder::default();
        let x = builder.input("x", 32)?;
        let scores = builder.input("scores", experts)?;
        let route = builder.route(scores, Route::softmax(top_k))?;
        let weights = (0..experts).map(|_| builder.weight(random_matrix(Codec::Q4_0, 16, 32))).collect();
        let results = builder.experts(x, route, weights)?;
        let sum = builder.combine(results, route)?;
        let output = builder.gather(sum)?;
        assert_within_the_grids_of_wgsl(&builder.finish(output)?, tokens);
    }
    Ok(())
}

fn assert_within_the_grids_of_wgsl(plan: &Plan, tokens: usize) {
    for target in [WGSL, WGSL_WITHOUT_MATRICES, WGSL_APPLE] {
        let mut loaded = Loaded::new(plan, target);
        for deterministic in [false, true] {
            loaded.deterministic = deterministic;
            for launch in loaded.launches(&step(1, tokens, 0)) {
                assert!(launch.grid.iter().all(|&blocks| blocks <= 65_535), "{} has {:?}", launch.name, launch.grid);
            }
        }
    }
}

#[test]
fn an_unfused_layer_launches_a_kernel_for_each_op() {
    for target in [CUDA, WGSL] {
        assert_launches(
            &first_layer(&tiny("llama").unfused(), target),
            decode(),
            "elementwise gemv gemv gemv rope rope attention gemv elementwise | \
             elementwise gemv gemv elementwise elementwise gemv elementwise",
        );
    }
}

#[test]
fn every_family_lowers_unfused_too_with_more_launches() {
    for family in lowbeam_models::TINY_FAMILIES {
        let plan = tiny(family);
        for target in [CUDA, WGSL] {
            let fused = Loaded::new(&plan, target);
            let unfused = Loaded::new(&plan.clone().unfused(), target);
            for step in [decode(), prefill()] {
                assert!(unfused.launches(&step).len() > fused.launches(&step).len(), "{family}");
            }
        }
    }
}
