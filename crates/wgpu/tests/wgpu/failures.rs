//! Failures are errors that name their cause and a remedy.

use crate::support::{SMALL_CAPACITY, decode, open, private_options, tiny_plan};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{Activation, Attention, Backend, Builder, Capacity, Index, PAGE_TOKENS, Remedy, Step};
use lowbeam_wgpu::{Options, Wgpu};

#[test]
fn an_adapter_that_is_not_there_is_refused() {
    let error = Wgpu::new(Options { ordinal: 99, ..Options::default() }).err().unwrap();
    assert!(error.cause().contains("Vulkan, Metal or DirectX 12"), "{error}");
    assert!(error.remedies().contains(&Remedy::UseCpu), "{error}");
}

#[test]
fn a_kernel_that_does_not_compile_gives_the_compilers_message_and_spares_the_device() {
    let Some(wgpu) = open(private_options()) else { return };
    let error = wgpu.device().compile_custom("fn main_kernel() { missing(); }", "broken").unwrap_err();
    assert!(error.cause().contains("compiling the broken kernel") && error.cause().contains("missing"), "{error}");
    wgpu.compile(&tiny_plan(), SMALL_CAPACITY).unwrap();
}

#[test]
fn activations_larger_than_a_binding_are_refused_and_leave_nothing_allocated() {
    let Some(wgpu) = open(private_options()) else { return };
    let error = wgpu.compile(&tiny_plan(), Capacity { rows: 1 << 21, ..SMALL_CAPACITY }).err().unwrap();
    assert!(error.cause().contains("MB of activations"), "{error}");
    assert_eq!(error.remedies(), [Remedy::SmallerPrefillBatch]);
    assert_eq!(wgpu.device().memory.allocated_bytes(), 0);
}

/// The latent attention of DeepSeek V3 has this many heads.
#[test]
fn the_default_prefill_batch_stays_within_the_limit_on_workgroups() {
    const HEADS: usize = 128;
    let Some(wgpu) = open(private_options()) else { return };
    let mut builder = Builder::default();
    let table = builder.weight(Tensor::random("table", Codec::F32, 4, 4 * HEADS, 1).unwrap().matrix().unwrap());
    let x = builder.embed(table, Index::Token, 1.0).unwrap();
    let x = builder.split_heads(x, HEADS, 0).unwrap();
    let x = builder.activate(x, Activation::Silu).unwrap();
    let x = builder.join_heads(x, None, HEADS).unwrap();
    let x = builder.gather(x).unwrap();
    let plan = builder.finish(x).unwrap();

    let prefill = |rows: usize| {
        let pages = rows.div_ceil(PAGE_TOKENS);
        let mut executor = wgpu.compile(&plan, Capacity { rows, context: rows, pages, ..SMALL_CAPACITY })?;
        let table: Vec<u32> = (0..pages as u32).collect();
        let mut step = Step::default();
        step.push(&vec![1; rows], 0, [&table, &table], 0, 1);
        let ticket = executor.submit(&step)?;
        executor.wait(ticket).map(drop)
    };
    let max_rows = wgpu.max_rows(&plan);
    assert!(wgpu.default_rows(&plan) <= max_rows);
    prefill(max_rows).unwrap();
    assert_eq!(prefill(2 * max_rows).unwrap_err().remedies(), [Remedy::SmallerPrefillBatch]);
}

#[test]
fn a_layer_that_no_kernel_fits_is_refused_while_loading() {
    const HEAD_DIM: usize = 16_384;
    let Some(wgpu) = open(private_options()) else { return };
    let mut builder = Builder::default();
    let table = builder.weight(Tensor::random("table", Codec::F32, 4, HEAD_DIM, 1).unwrap().matrix().unwrap());
    let x = builder.embed(table, Index::Token, 1.0).unwrap();
    let attention = Attention {
        heads: 1,
        kv_heads: 1,
        head_dim: HEAD_DIM,
        value_dim: HEAD_DIM,
        scale: 1.0,
        window: None,
        softcap: None,
        values_are_keys: false,
        bidirectional: false,
        sees_whole_images: false,
    };
    let attended = builder.attention(x, x, x, attention).unwrap();
    let outputs = builder.gather(attended).unwrap();
    let error = wgpu.compile(&builder.finish(outputs).unwrap(), SMALL_CAPACITY).err().unwrap();
    assert!(error.cause().contains("shared memory") && error.remedies().contains(&Remedy::UseCpu), "{error}");
}

#[test]
fn a_lost_device_is_an_error_and_the_next_model_gets_a_new_one() {
    let options = private_options();
    let Some(lost) = open(options) else { return };
    let plan = tiny_plan();
    let mut executor = lost.compile(&plan, SMALL_CAPACITY).unwrap();
    lost.device().raw.destroy();
    let error = decode(executor.as_mut(), 1, 0).unwrap_err();
    assert!(error.remedies().contains(&Remedy::UseCpu), "{error}");

    let reopened = Wgpu::new(options).unwrap();
    let mut executor = reopened.compile(&plan, SMALL_CAPACITY).unwrap();
    decode(executor.as_mut(), 1, 0).unwrap();
}
