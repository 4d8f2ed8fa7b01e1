//! Multi-head or grouped-query attention (GQA), with its projections, QK-norm and RoPE.

use super::indexer::{IndexerArgs, select_blocks};
use super::norm::{NormArgs, norm};
use crate::Result;
use crate::builder::{Direction, ModelBuilder};
use crate::rope::RopeArgs;
use crate::weights::{Channels, MatrixSpec, Name, Projection, VectorKind};
use lowbeam_plan::{Activation, Attention, Value, WeightRole};

pub const Q_PROJ: Name = Name::new("{layer}.self_attn.q_proj.weight", "{layer}.attn_q.weight");
pub const K_PROJ: Name = Name::new("{layer}.self_attn.k_proj.weight", "{layer}.attn_k.weight");
pub const V_PROJ: Name = Name::new("{layer}.self_attn.v_proj.weight", "{layer}.attn_v.weight");
pub const QKV_PROJ: Name = Name::gguf_only("{layer}.attn_qkv.weight");
pub const O_PROJ: Name = Name::new("{layer}.self_attn.o_proj.weight", "{layer}.attn_output.weight");
pub const Q_NORM: Name = Name::new("{layer}.self_attn.q_norm.weight", "{layer}.attn_q_norm.weight");
pub const K_NORM: Name = Name::new("{layer}.self_attn.k_norm.weight", "{layer}.attn_k_norm.weight");
const SINKS: Name = Name::new("{layer}.self_attn.sinks", "{layer}.attn_sinks.weight");
pub const GATE_PROJ: Name = Name::new("{layer}.self_attn.gate_proj.weight", "{layer}.attn_gate.weight");

#[derive(Clone)]
pub struct AttentionArgs {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// The soft cap on the scores.
    pub softcap: Option<f32>,
    /// The size of a sliding window.
    pub window: Option<usize>,
    /// A layer without RoPE has no positions of its own (NoPE).
    pub rope: Option<RopeArgs>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// The norm of each head of the queries and the keys.
    pub qk_norm: Option<NormArgs>,
    /// Whether that norm is of all heads together, with a weight for each of their numbers.
    pub qk_norm_spans_heads: bool,
    /// Whether each head of the query projection is followed by a sigmoid gate for that head's result.
    pub output_gate: bool,
    /// With an indexer, the attention is sparse.
    pub indexer: Option<IndexerArgs>,
    /// A gate of the result that has a projection of its own instead.
    pub separate_gate: Option<GateArgs>,
    /// Whether each head has a learned score that takes its share of the softmax.
    pub has_sinks: bool,
}

#[derive(Clone, Copy)]
pub struct GateArgs {
    pub activation: Activation,
    /// Whether it has one number for each head, and not one for each number of the result.
    pub is_per_head: bool,
}

impl AttentionArgs {
    /// Full attention with no RoPE, no biases and the usual scale.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            scale: inverse_sqrt(head_dim as f64),
            softcap: None,
            window: None,
            rope: None,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            qk_norm_spans_heads: false,
            output_gate: false,
            separate_gate: None,
            has_sinks: false,
            indexer: None,
        }
    }
}

/// The scale of the scores that a head's size, or a config's `query_pre_attn_scalar`, gives.
pub fn inverse_sqrt(x: f64) -> f32 {
    x.sqrt().recip() as f32
}

pub fn attention(model: &mut ModelBuilder, x: Value, args: &AttentionArgs) -> Result<Value> {
    let AttentionArgs { heads, kv_heads, head_dim, scale, softcap, window, .. } = *args;
    let hidden = model.dimensions.hidden;
    let width = heads * head_dim;
    let kv_width = kv_heads * head_dim;
    let query_rows = if args.output_gate { 2 * width } else { width };
    let rotary = Channels::RotaryRows { head_dim };
    let [mut q_proj, k_proj, v_proj] = model.weights.fusable_projections(
        QKV_PROJ,
        [
            MatrixSpec::new(Q_PROJ, query_rows, hidden).bias(args.qkv_bias).channels(rotary),
            MatrixSpec::new(K_PROJ, kv_width, hidden).bias(args.qkv_bias).channels(rotary),
            MatrixSpec::new(V_PROJ, kv_width, hidden).bias(args.qkv_bias),
        ],
    )?;
    let mut gate_proj = None;
    if args.output_gate {
        gate_proj = Some(half_of_each_head(&q_proj, head_dim, head_dim)?);
        q_proj = half_of_each_head(&q_proj, head_dim, 0)?;
    } else if let Some(gate) = args.separate_gate {
        let spec = if gate.is_per_head {
            MatrixSpec::new(GATE_PROJ, heads, hidden).role(WeightRole::ScalarGate)
        } else {
            MatrixSpec::new(GATE_PROJ, width, hidden)
        };
        gate_proj = Some(model.weights.projection(spec)?);
    }

    let q = model.linear(x, &q_proj)?;
    let k = model.linear(x, &k_proj)?;
    let v = model.linear(x, &v_proj)?;
    let gate = gate_proj.map(|gate_proj| model.linear(x, &gate_proj)).transpose()?;
    let selection = args.indexer.as_ref().map(|indexer| select_blocks(model, x, indexer)).transpose()?;
    let key_rope = args.rope.as_ref().map(RopeArgs::for_keys);
    let q = normalize_and_rotate(model, q, Q_NORM, args.rope.as_ref(), args)?;
    let k = normalize_and_rotate(model, k, K_NORM, key_rope.as_ref(), args)?;
    let attention = Attention {
        heads,
        kv_heads,
        head_dim,
        value_dim: head_dim,
        scale,
        window,
        softcap,
        values_are_keys: false,
        bidirectional: model.encoding == Some(Direction::Bidirectional),
        sees_whole_images: model.sees_whole_images(window),
    };
    let sinks = args.has_sinks.then(|| model.weights.vector(SINKS, VectorKind::Bias, heads, Channels::Plain));
    let mut y = match selection {
        Some(selection) => model.plan.sparse_attention([q, k, v], selection, attention)?,
        None => model.plan.attention_with_sinks(q, k, v, attention, sinks.transpose()?)?,
    };
    if let Some(gate) = gate {
        let activation = args.separate_gate.map_or(Activation::Sigmoid, |gate| gate.activation);
        let gate = model.plan.activate(gate, activation)?;
        y = model.plan.mul(y, gate)?;
    }

    let o_proj = model.weights.projection(MatrixSpec::new(O_PROJ, hidden, width).bias(args.output_bias))?;
    model.linear(y, &o_proj)
}

/// A gated query projection has `2 · head_dim` rows for each head. This keeps the `head_dim` of them from `offset` on.
fn half_of_each_head(projection: &Projection, head_dim: usize, offset: usize) -> Result<Projection> {
    let head_starts = (0..projection.matrix.rows()).step_by(2 * head_dim);
    projection.select_rows(head_starts.flat_map(|start| start + offset..start + offset + head_dim))
}

/// The QK-norm and the RoPE of the queries or of the keys.
pub fn normalize_and_rotate(
    model: &mut ModelBuilder,
    mut x: Value,
    norm_name: Name,
    rope: Option<&RopeArgs>,
    args: &AttentionArgs,
) -> Result<Value> {
    if let Some(qk_norm) = args.qk_norm {
        let len = if args.qk_norm_spans_heads { model.plan.shape(x).width } else { args.head_dim };
        x = norm(model, x, norm_name, len, qk_norm)?;
    }
    if let Some(rope) = rope {
        x = model.rope(x, rope, args.head_dim)?;
    }
    Ok(x)
}
