//! Lowers the stages that keep a recurrent state: the causal convolution, and the delta rule or Mamba-2's scan.

use super::context::Lowering;
use super::launch::Scratch;
use super::matmul::fuse_conv_into_gemv;
use super::rows;
use crate::kernel::args::{ConvArgs, DeltaArgs, FusedConvArgs, NormArgs};
use crate::kernel::{DELTA_CHUNK_BYTES, DELTA_CHUNK_TOKENS, Schedule, Spec};
use crate::load::LoadedStage;
use lowbeam_plan::stage::{Elementwise, FusedDelta};
use lowbeam_plan::{Activation, Conv, Delta, HeadOrder, Result, Value};

/// The fewest rows of a step that repay the three more launches of the chunked delta rule.
const MIN_CHUNKED_STEP_ROWS: usize = 32;
/// The value dimensions whose state one warp of that holds.
const WARP_VALUE_DIMS: usize = 16;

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
        chunks: 0,
        out: lowering.address(fused.out),
        state_start,
        state_bytes,
        key_heads: delta.key_heads,
        tiled: delta.order == HeadOrder::Tiled,
        norm: loaded.norm,
    };
    if takes_chunked_form(lowering, delta) {
        chunked(lowering, fused, args)
    } else {
        token_by_token(lowering, delta, args)
    }
}

fn scan_spec(delta: &Delta) -> Spec {
    Spec::DeltaScan { key_dim: delta.key_dim, value_dim: delta.value_dim, is_mamba2: delta.skip().is_some() }
}

/// That form rounds differently. It needs heads that fill its tiles, and room for two chunks of them.
fn takes_chunked_form(lowering: &mut Lowering, delta: &Delta) -> bool {
    let is_prefill = !lowering.bucket.decoding && lowering.bucket.rows >= MIN_CHUNKED_STEP_ROWS;
    let fills_tiles = delta.key_dim.is_multiple_of(8) && delta.value_dim.is_multiple_of(16);
    let is_allowed = lowering.profile().has_chunked_delta && !lowering.deterministic;
    is_allowed && is_prefill && fills_tiles && lowering.schedule(&scan_spec(delta)).is_ok()
}

fn token_by_token(lowering: &mut Lowering, delta: &Delta, args: DeltaArgs) -> Result<()> {
    let spec = Spec::Delta {
        key_dim: delta.key_dim,
        value_dim: delta.value_dim,
        is_mamba2: delta.skip().is_some(),
        // Deterministic steps all take one kernel, which keeps the compiler from rounding two of them differently.
        decoding: lowering.bucket.decoding && !lowering.deterministic,
    };
    let grid = [delta.value_heads, lowering.bucket.spans, 1];
    lowering.launch(delta.name(), spec, args, |_| grid)
}

/// Spans that are shorter than a chunk still go token by token. Several blocks share a head of any other, so the norm
/// and the gate of all come last, in place.
fn chunked(lowering: &mut Lowering, fused: &FusedDelta, fused_args: DeltaArgs) -> Result<()> {
    let Delta { key_dim, value_dim, value_heads, .. } = fused.delta;
    let is_mamba2 = fused.delta.skip().is_some();
    let name = fused.delta.name();
    let spans = lowering.bucket.spans;
    // Each span may leave a chunk partly empty.
    let chunk_count = lowering.bucket.rows / DELTA_CHUNK_TOKENS + spans;
    // A span that takes this form fills at least half of its chunks.
    let max_used_chunks = 2 * lowering.bucket.rows / DELTA_CHUNK_TOKENS;
    let chunks = lowering.scratch(Scratch::Partials, max_used_chunks * value_heads * DELTA_CHUNK_BYTES);
    let next_args = |lowering: &Lowering| DeltaArgs {
        batch: lowering.batch(),
        chunks,
        gate: 0,
        norm: NormArgs::default(),
        ..fused_args
    };

    token_by_token(lowering, &fused.delta, next_args(lowering))?;
    let spec = Spec::DeltaChunks { key_dim, value_dim, is_mamba2 };
    lowering.launch(format!("{name}, chunks"), spec, next_args(lowering), |_| [value_heads, chunk_count, 1])?;
    lowering.launch(format!("{name}, state"), scan_spec(&fused.delta), next_args(lowering), |schedule| {
        [value_heads, spans, value_dim / (WARP_VALUE_DIMS * schedule.warps() / schedule.key_warps)]
    })?;

    if fused.norm.is_none() && fused.gate.is_none() {
        return Ok(());
    }
    let stage = Elementwise { norm: fused.norm.clone(), times: fused.gate, ..Elementwise::copy(fused.out, fused.out) };
    rows::elementwise(lowering, &stage, fused_args.norm)
}
