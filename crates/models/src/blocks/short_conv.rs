//! The gated short convolution of LFM2 and LFM3, which takes the place of attention in most of their layers.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::weights::{Channels, MatrixSpec, Name, VectorKind};
use lowbeam_plan::{Conv, Value};

const IN_PROJ: Name = Name::new("{layer}.conv.in_proj.weight", "{layer}.shortconv.in_proj.weight");
const KERNEL: Name = Name::new("{layer}.conv.conv.weight", "{layer}.shortconv.conv.weight");
const OUT_PROJ: Name = Name::new("{layer}.conv.out_proj.weight", "{layer}.shortconv.out_proj.weight");

/// `out(C · conv(B · x))`, where one projection of the input gives `B`, `C` and `x`, and the kernel has so many taps.
pub fn gated_short_conv(model: &mut ModelBuilder, input: Value, taps: usize) -> Result<Value> {
    let hidden = model.dimensions.hidden;
    let in_proj = model.weights.projection(MatrixSpec::new(IN_PROJ, 3 * hidden, hidden))?;
    let weights = model.weights.vector(KERNEL, VectorKind::ConvKernel { taps }, hidden, Channels::Plain)?;
    let out_proj = model.weights.projection(MatrixSpec::new(OUT_PROJ, hidden, hidden))?;

    let third = |index: usize| in_proj.select_rows(index * hidden..(index + 1) * hidden);
    let input_gate = model.linear(input, &third(0)?)?;
    let output_gate = model.linear(input, &third(1)?)?;
    let x = model.linear(input, &third(2)?)?;
    let x = model.plan.mul(input_gate, x)?;
    let y = model.plan.conv(x, Conv { taps, weights, bias: None })?;
    let y = model.plan.mul(y, output_gate)?;
    model.linear(y, &out_proj)
}
