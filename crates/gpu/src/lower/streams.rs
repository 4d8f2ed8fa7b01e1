//! Lowers the ops on several residual streams.

use super::context::Lowering;
use crate::kernel::Spec;
use crate::kernel::args::{MixArgs, SpreadArgs};
use crate::load::LoadedStage;
use lowbeam_plan::stage::FusedSpread;
use lowbeam_plan::{Result, StreamNorm, Value};

pub fn spread(lowering: &mut Lowering, loaded: &LoadedStage, fused: &FusedSpread) -> Result<()> {
    let args = SpreadArgs {
        batch: lowering.batch(),
        x: lowering.address(fused.x),
        gates: lowering.address_or_null(fused.gates),
        scales: loaded.stream_scales,
        plus: lowering.address_or_null(fused.plus),
        out: lowering.address(fused.out),
        normed: lowering.address_or_null(fused.normed.as_ref().map(|(_, normed)| *normed)),
        streams: fused.scales.len(),
        count_index: lowering.count_index(fused.out),
        norm: loaded.norm,
    };
    launch_spread(lowering, "spread", args, fused.out)
}

/// A norm by itself is the same kernel with nothing to add.
pub fn norm(lowering: &mut Lowering, loaded: &LoadedStage, x: Value, norm: &StreamNorm, out: Value) -> Result<()> {
    let args = SpreadArgs {
        batch: lowering.batch(),
        plus: lowering.address(x),
        normed: lowering.address(out),
        streams: norm.streams,
        count_index: lowering.count_index(out),
        norm: loaded.norm,
        ..SpreadArgs::default()
    };
    launch_spread(lowering, "stream norm", args, out)
}

/// A block takes one stream of one row.
fn launch_spread(lowering: &mut Lowering, name: &str, args: SpreadArgs, out: Value) -> Result<()> {
    let width = lowering.plan.shape(out).width / args.streams;
    let grid = [lowering.tokens(out), args.streams, 1];
    lowering.launch(name, Spec::Spread { width }, args, |_| grid)
}

pub fn mix(lowering: &mut Lowering, loaded: &LoadedStage, x: Value, gates: Option<Value>, out: Value) -> Result<()> {
    let tokens = lowering.tokens(out);
    let width = lowering.plan.shape(out).width;
    let args = MixArgs { scales: loaded.stream_scales, ..mix_args(lowering, x, gates, width, out) };
    lowering.launch("mix", Spec::Mix, args, |schedule| [tokens, width.div_ceil(schedule.threads), 1])
}

pub fn gate(lowering: &mut Lowering, a: Value, b: Value, out: Value) -> Result<()> {
    let streams = lowering.plan.shape(out).width;
    let args = mix_args(lowering, a, Some(b), lowering.plan.shape(a).width / streams, out);
    let grid = [lowering.tokens(out), streams, 1];
    lowering.launch("stream gate", Spec::StreamGate, args, |_| grid)
}

fn mix_args(lowering: &Lowering, x: Value, gates: Option<Value>, width: usize, out: Value) -> MixArgs {
    MixArgs {
        batch: lowering.batch(),
        x: lowering.address(x),
        gates: lowering.address_or_null(gates),
        scales: 0,
        out: lowering.address(out),
        streams: lowering.plan.shape(x).width / width,
        width,
        count_index: lowering.count_index(out),
    }
}
