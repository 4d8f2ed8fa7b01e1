//! The Mamba-2 mixer of Nemotron-H and Granite 4: a short convolution, the selective scan, a gate, and a norm of each
//! group of heads.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::MAX_STATE;
use crate::weights::{Channels, MatrixSpec, Name, VectorKind, Weights};
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Conv, Delta, HeadOrder, StateUpdate, StreamNorm, Value, WeightRole};

const IN_PROJ: Name = Name::new("{layer}.mamba.in_proj.weight", "{layer}.ssm_in.weight");
// Only converted files store the parts of the input projection apart, so that each can have a codec of its own. GGUF
// never does, so a part's name there only says what a file without the whole lacks.
const Z_PROJ: Name = Name::new("{layer}.mamba.in_proj_z.weight", "{layer}.ssm_in.weight");
const XBC_PROJ: Name = Name::new("{layer}.mamba.in_proj_xbc.weight", "{layer}.ssm_in.weight");
const DT_PROJ: Name = Name::new("{layer}.mamba.in_proj_dt.weight", "{layer}.ssm_in.weight");
const CONV: Name = Name::new("{layer}.mamba.conv1d.weight", "{layer}.ssm_conv1d.weight");
pub const CONV_BIAS: Name = Name::new("{layer}.mamba.conv1d.bias", "{layer}.ssm_conv1d.bias");
const DECAY: Name = Name::new("{layer}.mamba.A_log", "{layer}.ssm_a");
const DT_BIAS: Name = Name::new("{layer}.mamba.dt_bias", "{layer}.ssm_dt.bias");
const SKIP: Name = Name::new("{layer}.mamba.D", "{layer}.ssm_d");
const NORM: Name = Name::new("{layer}.mamba.norm.weight", "{layer}.ssm_norm.weight");
pub const OUT_PROJ: Name = Name::new("{layer}.mamba.out_proj.weight", "{layer}.ssm_out.weight");

#[derive(Clone, Copy)]
pub struct Mamba2Args {
    pub heads: usize,
    pub head_dim: usize,
    /// The heads of a group share their `B` and `C`, and are normalised together.
    pub groups: usize,
    /// The size of one group's `B` and `C`.
    pub state_dim: usize,
    /// The size of the convolution's kernel.
    pub taps: usize,
    pub conv_bias: bool,
    pub projection_bias: bool,
    pub epsilon: f32,
}

impl Mamba2Args {
    /// The numbers of all heads.
    fn inner_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The numbers of `x`, `B` and `C`, which go through the convolution.
    fn conv_width(&self) -> usize {
        self.inner_width() + 2 * self.groups * self.state_dim
    }

    /// Files order those as `x`, `B`, `C`. The scan takes queries, keys and values, which are `C`, `B` and `x`.
    fn channels_in_scan_order(&self) -> impl Iterator<Item = usize> {
        let b_start = self.inner_width();
        let c_start = b_start + self.groups * self.state_dim;
        (c_start..self.conv_width()).chain(b_start..c_start).chain(0..b_start)
    }
}

pub fn mamba2(model: &mut ModelBuilder, x: Value, args: &Mamba2Args) -> Result<Value> {
    let Mamba2Args { heads, groups, epsilon, .. } = *args;
    let hidden = model.dimensions.hidden;
    let inner_width = args.inner_width();
    let state_len = inner_width * args.state_dim;
    ensure!(state_len <= MAX_STATE, "Mamba-2's state of {state_len} numbers is over the limit of {MAX_STATE}");
    ensure!(heads.is_multiple_of(groups), "Mamba-2's {heads} heads cannot form {groups} equal groups");

    let weights = &mut model.weights;
    let spec = |name, rows, columns| MatrixSpec::new(name, rows, columns).bias(args.projection_bias);
    let [z_proj, xbc_proj, dt_proj] = weights.fusable_projections(
        IN_PROJ,
        [
            spec(Z_PROJ, inner_width, hidden),
            spec(XBC_PROJ, args.conv_width(), hidden).role(WeightRole::RecurrentInput),
            spec(DT_PROJ, heads, hidden).role(WeightRole::ScalarGate),
        ],
    )?;
    let qkv_proj = xbc_proj.select_rows(args.channels_in_scan_order())?;
    let conv = convolution(weights, args)?;
    let scan = selective_scan(weights, args)?;
    let norm_weight = weights.grouped_norm_weight(NORM, groups, inner_width / groups)?;
    let out_proj = weights.projection(spec(OUT_PROJ, hidden, inner_width))?;

    let qkv = model.linear(x, &qkv_proj)?;
    let z = model.linear(x, &z_proj)?;
    let time_step = model.linear(x, &dt_proj)?;
    let qkv = model.plan.conv(qkv, conv)?;
    let qkv = model.plan.activate(qkv, Activation::Silu)?;
    let y = model.plan.delta(qkv, time_step, time_step, scan)?;
    let z = model.plan.activate(z, Activation::Silu)?;
    let y = model.plan.mul(y, z)?;
    let y = model.plan.stream_norm(y, StreamNorm { streams: groups, weight: norm_weight, epsilon })?;
    model.linear(y, &out_proj)
}

/// The convolution, with its channels in the scan's order.
fn convolution(weights: &mut Weights, args: &Mamba2Args) -> Result<Conv> {
    let taps = args.taps;
    let kernel = weights.vector(CONV, VectorKind::ConvKernel { taps }, args.conv_width(), Channels::Plain)?;
    let kernel = args.channels_in_scan_order().flat_map(|channel| &kernel[channel * taps..][..taps]).copied().collect();
    let mut bias = None;
    if args.conv_bias {
        let stored = weights.vector(CONV_BIAS, VectorKind::Bias, args.conv_width(), Channels::Plain)?;
        bias = Some(args.channels_in_scan_order().map(|channel| stored[channel]).collect());
    }
    Ok(Conv { taps, weights: kernel, bias })
}

fn selective_scan(weights: &mut Weights, args: &Mamba2Args) -> Result<Delta> {
    let heads = args.heads;
    Ok(Delta {
        key_heads: args.groups,
        value_heads: heads,
        key_dim: args.state_dim,
        value_dim: args.head_dim,
        // Unlike a delta net's, these heads keep their order in GGUF.
        order: HeadOrder::Grouped,
        decay: weights.decay(DECAY, heads, Channels::Plain)?,
        dt_bias: weights.vector(DT_BIAS, VectorKind::Bias, heads, Channels::Plain)?,
        update: StateUpdate::Mamba2 { skip: weights.vector(SKIP, VectorKind::Scale, heads, Channels::Plain)? },
    })
}
