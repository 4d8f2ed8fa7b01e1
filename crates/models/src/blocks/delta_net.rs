//! Gated DeltaNet, the linear attention of Qwen3.5: a short convolution, the gated delta rule, and a gated norm.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::limits::MAX_STATE;
use crate::weights::{Channels, MatrixSpec, Name, Projection, ValueHeads, VectorKind, Weights};
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Conv, Delta, Norm, NormKind, StateUpdate, Value, WeightRole};
use std::sync::Arc;

const QKV_PROJ: Name = Name::new("{layer}.linear_attn.in_proj_qkv.weight", "{layer}.attn_qkv.weight");
const Z_PROJ: Name = Name::new("{layer}.linear_attn.in_proj_z.weight", "{layer}.attn_gate.weight");
const QKVZ_PROJ: Name = Name::gguf_only("{layer}.attn_qkv_gate.weight");
const A_PROJ: Name = Name::new("{layer}.linear_attn.in_proj_a.weight", "{layer}.ssm_alpha.weight");
const B_PROJ: Name = Name::new("{layer}.linear_attn.in_proj_b.weight", "{layer}.ssm_beta.weight");
const BA_PROJ: Name = Name::gguf_only("{layer}.ssm_beta_alpha.weight");
const QKVZ_BY_KEY_HEAD: Name = Name::new("{layer}.linear_attn.in_proj_qkvz.weight", "{layer}.ssm_in.weight");
const BA_BY_KEY_HEAD: Name = Name::new("{layer}.linear_attn.in_proj_ba.weight", "{layer}.ssm_ba.weight");
const CONV: Name = Name::new("{layer}.linear_attn.conv1d.weight", "{layer}.ssm_conv1d.weight");
const DECAY: Name = Name::new("{layer}.linear_attn.A_log", "{layer}.ssm_a");
const DT_BIAS: Name = Name::new("{layer}.linear_attn.dt_bias", "{layer}.ssm_dt.bias");
const NORM: Name = Name::new("{layer}.linear_attn.norm.weight", "{layer}.ssm_norm.weight");
const OUT_PROJ: Name = Name::new("{layer}.linear_attn.out_proj.weight", "{layer}.ssm_out.weight");

#[derive(Clone, Copy)]
pub struct DeltaNetArgs {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The size of the convolution's kernel.
    pub taps: usize,
    /// The epsilon of the RMSNorm of each head's result.
    pub epsilon: f32,
    /// Whether the fused input projections are those of Qwen3-Next, which keep the rows of each key head together.
    pub fused_by_key_head: bool,
    /// The activation of the gate on that result.
    pub gate: Activation,
}

pub fn gated_delta_net(model: &mut ModelBuilder, x: Value, args: &DeltaNetArgs) -> Result<Value> {
    let DeltaNetArgs { key_heads, value_heads, key_dim, value_dim, taps, epsilon, .. } = *args;
    let hidden = model.dimensions.hidden;
    let value_width = value_heads * value_dim;
    let qkv_width = 2 * key_heads * key_dim + value_width;
    let state_len = value_width * key_dim;
    ensure!(state_len <= MAX_STATE, "a delta net's state of {state_len} numbers is over the limit of {MAX_STATE}");
    let whole_heads = ValueHeads { key_heads, value_heads, channels_per_head: value_dim };
    let head_rows = Channels::ValueHeadRows(whole_heads);
    let row_per_head = Channels::ValueHeadRows(ValueHeads { channels_per_head: 1, ..whole_heads });

    let weights = &mut model.weights;
    let qkv_spec = MatrixSpec::new(QKV_PROJ, qkv_width, hidden).role(WeightRole::RecurrentInput).channels(head_rows);
    let z_spec = MatrixSpec::new(Z_PROJ, value_width, hidden).channels(head_rows);
    let gate = |name| MatrixSpec::new(name, value_heads, hidden).role(WeightRole::ScalarGate).channels(row_per_head);
    let [qkv_proj, z_proj, b_proj, a_proj] =
        input_projections(weights, args, [qkv_spec, z_spec, gate(B_PROJ), gate(A_PROJ)])?;
    let kernel = weights.vector(CONV, VectorKind::ConvKernel { taps }, qkv_width, head_rows)?;
    let conv = Conv { taps, weights: kernel, bias: None };
    let decay = weights.decay(DECAY, value_heads, row_per_head)?;
    let dt_bias = weights.vector(DT_BIAS, VectorKind::Bias, value_heads, row_per_head)?;
    let order = weights.layout.head_order;
    let update = StateUpdate::DeltaRule;
    let delta = Delta { key_heads, value_heads, key_dim, value_dim, order, decay, dt_bias, update };
    let norm_weight = weights.vector(NORM, VectorKind::PlainNormWeight, value_dim, Channels::Plain)?;
    let out_spec = MatrixSpec::new(OUT_PROJ, hidden, value_width).channels(Channels::ValueHeadColumns(whole_heads));
    let out_proj = weights.projection(out_spec)?;

    let qkv = model.linear(x, &qkv_proj)?;
    let z = model.linear(x, &z_proj)?;
    let a = model.linear(x, &a_proj)?;
    let b = model.linear(x, &b_proj)?;
    let qkv = model.plan.conv(qkv, conv)?;
    let qkv = model.plan.activate(qkv, Activation::Silu)?;
    let y = model.plan.delta(qkv, a, b, delta)?;
    let y = model.plan.norm(y, Norm { kind: NormKind::Rms, weight: norm_weight, bias: None, epsilon })?;
    let z = model.plan.activate(z, args.gate)?;
    let y = model.plan.mul(y, z)?;
    model.linear(y, &out_proj)
}

/// Takes the projections to the queries, keys and values, to the gate, and to the delta rule's `b` and `a`.
fn input_projections(weights: &mut Weights, args: &DeltaNetArgs, specs: [MatrixSpec; 4]) -> Result<[Projection; 4]> {
    let [qkv, z, b, a] = specs;
    if !args.fused_by_key_head {
        let [qkv, z] = weights.fusable_projections(QKVZ_PROJ, [qkv, z])?;
        let [b, a] = weights.fusable_projections(BA_PROJ, [b, a])?;
        return Ok([qkv, z, b, a]);
    }
    let DeltaNetArgs { key_heads, value_heads, key_dim, value_dim, .. } = *args;
    ensure!(value_heads.is_multiple_of(key_heads), "{value_heads} value heads cannot share {key_heads} key heads");
    let group = value_heads / key_heads;
    let [q_rows, k_rows, v_rows, z_rows] =
        interleaved_rows(key_heads, [key_dim, key_dim, group * value_dim, group * value_dim]);
    let qkv_rows = [q_rows, k_rows, v_rows].concat().into();
    let [b_rows, a_rows] = interleaved_rows(key_heads, [group, group]);
    let [qkv, z] = weights.interleaved_projections(QKVZ_BY_KEY_HEAD, [(qkv, qkv_rows), (z, z_rows)])?;
    let [b, a] = weights.interleaved_projections(BA_BY_KEY_HEAD, [(b, b_rows), (a, a_rows)])?;
    Ok([qkv, z, b, a])
}

/// The rows of each part of a matrix in which every key head has a run of each part in turn, of these lengths.
fn interleaved_rows<const N: usize>(key_heads: usize, run_lens: [usize; N]) -> [Arc<[usize]>; N] {
    let head_len: usize = run_lens.iter().sum();
    std::array::from_fn(|part| {
        let offset: usize = run_lens[..part].iter().sum();
        (0..key_heads).flat_map(|head| (head * head_len + offset..).take(run_lens[part])).collect()
    })
}
