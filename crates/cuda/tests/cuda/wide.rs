//! The layers of large models on cards with little shared memory. Only a matrix's columns decide what fits, so these
//! have a real model's widths and few rows.

use crate::compile::{bucket, find_compiler};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_cuda::Compiler;
use lowbeam_gpu::kernel::{Source, Target};
use lowbeam_gpu::sources;
use lowbeam_plan::{Activation, Builder, Norm, NormKind, Plan, Result, Value};
use rayon::prelude::*;

const TURING: Target = Target::cuda(75, 30, 64 << 10);
const BLACKWELL: Target = Target::cuda(100, 48, 99 << 10);
const HOPPER: Target = Target::cuda(90, 132, 227 << 10);

/// The hidden and the feed-forward width.
type Widths = (usize, usize);
const MISTRAL_24B: Widths = (5120, 32_768);
const QWEN_32B: Widths = (5120, 25_600);
const LLAMA_70B: Widths = (8192, 28_672);
const LLAMA_405B: Widths = (16_384, 53_248);

const ROWS: usize = 32;

fn linear(builder: &mut Builder, x: Value, codec: Codec) -> Result<Value> {
    let cols = builder.shape(x).width;
    let tensor = match codec {
        Codec::Blr => Tensor::random_blr("weights", ROWS, cols, 2, 16, 1)?,
        _ => Tensor::random("weights", codec, ROWS, cols, 1)?,
    };
    let weight = builder.weight(tensor.matrix()?);
    builder.linear(x, weight, None)
}

/// A norm and SwiGLU on the hidden width, and a down projection with its residual.
fn feed_forward((hidden, intermediate): Widths, codec: Codec) -> Result<Plan> {
    let mut builder = Builder::default();
    let x = builder.input("hidden", hidden)?;
    let wide = builder.input("intermediate", intermediate)?;
    let norm = Norm { kind: NormKind::Rms, weight: vec![1.0; hidden].into(), bias: None, epsilon: 1e-6 };
    let x = builder.norm(x, norm)?;
    let gate = linear(&mut builder, x, codec)?;
    let up = linear(&mut builder, x, codec)?;
    let gate = builder.activate(gate, Activation::Silu)?;
    let gated = builder.mul(gate, up)?;
    let down = linear(&mut builder, wide, codec)?;
    let sum = builder.add(down, gated)?;
    let logits = builder.gather(sum)?;
    builder.finish(logits)
}

/// The kernels of the matmuls of a step of one row.
fn decode_matmuls(widths: Widths, codec: Codec, target: Target) -> Vec<Source> {
    let mut kernels = sources(&feed_forward(widths, codec).unwrap(), &target, false, &[bucket(1)]).unwrap();
    kernels.retain(|source| ["gemv", "prepare", "gemm"].contains(&source.name));
    kernels
}

fn names(kernels: &[Source]) -> Vec<&'static str> {
    kernels.iter().map(|source| source.name).collect()
}

#[test]
fn every_step_of_a_wide_layer_fits_turing() {
    for widths in [MISTRAL_24B, QWEN_32B, LLAMA_70B, LLAMA_405B] {
        for codec in [Codec::Q4_0, Codec::Q6K, Codec::Q8TwoField, Codec::Bf16, Codec::Blr] {
            let plan = feed_forward(widths, codec).unwrap();
            for deterministic in [false, true] {
                let lowered = sources(&plan, &TURING, deterministic, &[1, 4, 8, 64, 2048].map(bucket));
                assert!(lowered.is_ok(), "{widths:?} in {codec}: {:?}", lowered.err());
            }
        }
    }
}

#[test]
fn one_row_takes_the_gemm_only_where_the_gemv_has_no_room() {
    let with_gemm = ["gemv", "prepare", "gemm"];
    assert_eq!(names(&decode_matmuls((5120, 17_408), Codec::Q4_0, TURING)), ["gemv", "gemv"]);
    assert_eq!(names(&decode_matmuls(LLAMA_70B, Codec::Q4_0, TURING)), with_gemm);
    assert_eq!(names(&decode_matmuls(LLAMA_70B, Codec::Q4_0, BLACKWELL)), ["gemv", "gemv"]);
    assert_eq!(names(&decode_matmuls(LLAMA_405B, Codec::Q4_0, BLACKWELL)), with_gemm);
    assert_eq!(names(&decode_matmuls(LLAMA_405B, Codec::Q4_0, HOPPER)), ["gemv", "gemv"]);
}

/// The GEMM leaves one row of results, so the GEMV after it must not add up the rows of several column slices.
#[test]
fn blr_is_sliced_only_if_the_slices_fit_the_gemv() {
    let sums_slices = |kernels: &[Source]| !kernels.last().unwrap().text.contains("#define INPUT_SLICES 1\n");
    let sliced = decode_matmuls(LLAMA_405B, Codec::Blr, TURING);
    assert_eq!(names(&sliced), ["gemv"; 4]);
    assert!(sums_slices(&sliced));
    let whole = decode_matmuls((1024, 131_072), Codec::Blr, TURING);
    assert_eq!(names(&whole), ["gemv", "gemv", "prepare", "gemm", "gemv"]);
    assert!(!sums_slices(&whole));
}

/// Each template asserts that its shared memory fits what the host allots.
#[test]
fn the_widest_kernels_compile_for_turing() {
    let Some(compiler) = find_compiler() else { return };
    decode_matmuls(LLAMA_405B, Codec::Q4_0, TURING).par_iter().for_each(|source| {
        let compiled = compiler.compile(source, &Compiler::options(75)).unwrap();
        assert!(compiled.cubin.starts_with(b"\x7fELF"), "{}", source.name);
    });
}
