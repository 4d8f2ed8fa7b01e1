//! Lowers the stages that keep a recurrent state: the causal convolution, and the delta rule or Mamba-2's scan.

use super::context::Lowering;
use super::matmul::fuse_conv_into_gemv;
use crate::kernel::args::{ConvArgs, DeltaArgs, FusedConvArgs};
use crate::kernel::{Schedule, Spec};
use crate::load::LoadedStage;
use lowbeam_plan::stage::FusedDelta;
use lowbeam_plan::{Activation, Conv, HeadOrder, Result, Value};

pub fn conv(
    lowering: &mut Lowering,
    loaded: &LoadedStage,
    x: Value,
    conv: &Conv,
    activation: Option<Activation>,
    out: Value,
) -> Result<()> {
    let (state_start, state_bytes) = lowering.cache_start_and_bytes();
    let args = ConvArgs {
        batch: lowering.batch(),
        x: lowering.address(x),
        weights: loaded.conv_weights,
        bias: loaded.bias,
        out: lowering.address(out),
        state_start,
        state_bytes,
        width: lowering.plan.shape(out).width,
        activation: activation.into(),
    };
    let fused = FusedConvArgs { weights: args.weights, out: args.out, state_start, activation: args.activation };
    // The convolution within a GEMV adds no bias.
    let has_bias = conv.bias.is_some();
    if !has_bias && fuse_conv_into_gemv(lowering, args.x, conv.taps, fused)? {
        return Ok(());
    }

    let bucket = lowering.bucket;
    let tokens = lowering.tokens(out);
    let grid = |schedule: &Schedule| {
        // A block's rows are of one span, so each span may leave a block partly empty.
        let row_blocks = if bucket.decoding { tokens } else { tokens / schedule.tokens + bucket.spans };
        [row_blocks, args.width.div_ceil(schedule.threads), 1]
    };
    lowering.launch("convolution", Spec::Conv { taps: conv.taps, has_bias, decoding: bucket.decoding }, args, grid)
}

/// A block takes one value head of one span.
pub fn delta_rule(lowering: &mut Lowering, loaded: &LoadedStage, fused: &FusedDelta) -> Result<()> {
    let delta = &fused.delta;
    let (state_start, state_bytes) = lowering.cache_start_and_bytes();
    let args = DeltaArgs {
        batch: lowering.batch(),
        qkv: lowering.address(fused.qkv),
        decay_inputs: lowering.address(fused.a),
        beta_inputs: lowering.address(fused.b),
        gate: lowering.address_or_null(fused.gate),
        decay: loaded.decay,
        dt_bias: loaded.bias,
        skip: loaded.skip,
        out: lowering.address(fused.out),
        state_start,
        state_bytes,
        key_heads: delta.key_heads,
        tiled: delta.order == HeadOrder::Tiled,
        norm: loaded.norm,
    };
    let spec = Spec::Delta {
        key_dim: delta.key_dim,
        value_dim: delta.value_dim,
        is_mamba2: delta.skip().is_some(),
        // Deterministic steps all take one kernel, which keeps the compiler from rounding two of them differently.
        decoding: lowering.bucket.decoding && !lowering.deterministic,
        deterministic: lowering.deterministic,
    };
    let grid = [delta.value_heads, lowering.bucket.spans, 1];
    lowering.launch(delta.name(), spec, args, |_| grid)
}
