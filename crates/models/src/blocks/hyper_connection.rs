//! Hyper-connections: several residual streams in place of one, and in place of the layers' norms.
//!
//! A block's input is a mean of the normalised streams, under sigmoid gates of low rank. Its result is added to each
//! stream with a weight from 0 to 2.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::weights::{MatrixSpec, Name};
use lowbeam_plan::{Activation, StreamNorm, Value, Vector, WeightRole};

/// The tensors that make one stream of all.
#[derive(Clone, Copy)]
pub struct MixerNames {
    pub norm: Name,
    pub down: Name,
    pub up: Name,
}

/// The tensors around one block.
#[derive(Clone, Copy)]
pub struct ConnectionNames {
    mixer: MixerNames,
    inject: Name,
    down_and_inject: Name,
}

/// The names of a mixer's tensors, from the name of its module in each format.
macro_rules! mixer_names {
    ($hf:literal, $gguf:literal) => {
        MixerNames {
            norm: Name::new(concat!($hf, ".hc_norm.weight"), concat!($gguf, "_norm.weight")),
            down: Name::new(concat!($hf, ".input_mix_weight_down.weight"), concat!($gguf, "_down.weight")),
            up: Name::new(concat!($hf, ".input_mix_weight_up.weight"), concat!($gguf, "_up.weight")),
        }
    };
}

macro_rules! connection_names {
    ($hf:literal, $gguf:literal) => {
        ConnectionNames {
            mixer: mixer_names!($hf, $gguf),
            inject: Name::new(concat!($hf, ".block_inject_weight.weight"), concat!($gguf, "_inject.weight")),
            down_and_inject: Name::gguf_only(concat!($gguf, "_down_inject.weight")),
        }
    };
}

pub const AROUND_MIXER: ConnectionNames = connection_names!("{layer}.attn_hyper_connection", "{layer}.hc_attn");
pub const AROUND_FFN: ConnectionNames = connection_names!("{layer}.mlp_hyper_connection", "{layer}.hc_ffn");
pub const FINAL_MIXER: MixerNames = mixer_names!("model.hyper_connection_mixer", "output_hc");
pub const MTP_MIXER: MixerNames = mixer_names!("model.mtp.hyper_connection_mixer", "{layer}.nextn.hc_head");

#[derive(Clone, Copy)]
pub struct StreamArgs {
    pub streams: usize,
    /// The rank of the gates on a block's input.
    pub rank: usize,
    pub epsilon: f32,
}

impl StreamArgs {
    /// The same scale for each stream.
    pub fn scales(&self, scale: f32) -> Vector {
        vec![scale; self.streams].into()
    }

    /// The scales that take one stream, and leave the others out.
    pub fn only(&self, stream: usize) -> Vector {
        (0..self.streams).map(|index| if index == stream { 1.0 } else { 0.0 }).collect()
    }
}

/// Runs a block on a mix of the streams, and adds its result to them.
pub fn hyper_connection(
    model: &mut ModelBuilder,
    streams: Value,
    names: ConnectionNames,
    args: &StreamArgs,
    block: impl FnOnce(&mut ModelBuilder, Value) -> Result<Value>,
) -> Result<Value> {
    let width = args.streams * model.dimensions.hidden;
    let shares = normalized_shares(model, streams, names.mixer, args)?;
    let [down_proj, inject_proj] = model.weights.fusable_projections(
        names.down_and_inject,
        [
            MatrixSpec::new(names.mixer.down, args.rank, width),
            MatrixSpec::new(names.inject, args.streams, width).role(WeightRole::ScalarGate),
        ],
    )?;
    let low_rank = model.linear(shares, &down_proj)?;
    let injection = model.linear(shares, &inject_proj)?;
    let injection = model.plan.activate(injection, Activation::Sigmoid)?;
    let input = gated_sum(model, shares, low_rank, names.mixer, args)?;
    let output = block(model, input)?;
    let output = model.plan.spread(output, Some(injection), args.scales(2.0))?;
    model.plan.add(streams, output)
}

/// Makes one stream of all, as the LM head needs.
pub fn mix_streams(model: &mut ModelBuilder, streams: Value, names: MixerNames, args: &StreamArgs) -> Result<Value> {
    let shares = normalized_shares(model, streams, names, args)?;
    let down_spec = MatrixSpec::new(names.down, args.rank, args.streams * model.dimensions.hidden);
    let down_proj = model.weights.projection(down_spec)?;
    let low_rank = model.linear(shares, &down_proj)?;
    gated_sum(model, shares, low_rank, names, args)
}

/// An RMSNorm of each stream, times a factor.
pub fn stream_norm(model: &mut ModelBuilder, x: Value, name: Name, factor: f32, args: &StreamArgs) -> Result<Value> {
    let weight = model.weights.norm_weight(name, args.streams * model.dimensions.hidden)?;
    let weight = weight.iter().map(|weight| weight * factor).collect();
    model.plan.stream_norm(x, StreamNorm { streams: args.streams, weight, epsilon: args.epsilon })
}

/// The normalised streams, divided by their number. Both projections of them and their mean need that division.
fn normalized_shares(model: &mut ModelBuilder, streams: Value, names: MixerNames, args: &StreamArgs) -> Result<Value> {
    stream_norm(model, streams, names.norm, (args.streams as f32).recip(), args)
}

fn gated_sum(
    model: &mut ModelBuilder,
    shares: Value,
    low_rank: Value,
    names: MixerNames,
    args: &StreamArgs,
) -> Result<Value> {
    let up_spec = MatrixSpec::new(names.up, args.streams * model.dimensions.hidden, args.rank);
    let up_proj = model.weights.projection(up_spec)?;
    let low_rank = model.plan.activate(low_rank, Activation::Silu)?;
    let gates = model.linear(low_rank, &up_proj)?;
    let gates = model.plan.activate(gates, Activation::Sigmoid)?;
    model.plan.mix(shares, Some(gates), args.scales(1.0))
}
