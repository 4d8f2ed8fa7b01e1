//! Multi-head latent attention (MLA), in its absorbed form.
//!
//! A token leaves one vector in the KV cache: a short key that RoPE rotates, and then the *latent*, from which every
//! head's key and value would be made. They never are. Each head's query is multiplied by the transpose of that head's
//! key matrix instead, and its weighted sum of latents by its value matrix. So all heads share one KV head, whose keys
//! are also its values.

use super::attention::{O_PROJ, Q_PROJ};
use super::moe::routed_linear;
use super::norm::{NormArgs, norm};
use crate::Result;
use crate::builder::ModelBuilder;
use crate::rope::RopeArgs;
use crate::weights::{ExpertNames, HeadMatrixSpec, MatrixSpec, Name};
use lowbeam_plan::{Attention, Value};

const Q_A_PROJ: Name = Name::new("{layer}.self_attn.q_a_proj.weight", "{layer}.attn_q_a.weight");
const Q_A_NORM: Name = Name::new("{layer}.self_attn.q_a_layernorm.weight", "{layer}.attn_q_a_norm.weight");
const Q_B_PROJ: Name = Name::new("{layer}.self_attn.q_b_proj.weight", "{layer}.attn_q_b.weight");
const KV_A_PROJ: Name = Name::new("{layer}.self_attn.kv_a_proj_with_mqa.weight", "{layer}.attn_kv_a_mqa.weight");
const KV_A_NORM: Name = Name::new("{layer}.self_attn.kv_a_layernorm.weight", "{layer}.attn_kv_a_norm.weight");
const KV_B_PROJ: Name = Name::new("{layer}.self_attn.kv_b_proj.weight", "{layer}.attn_kv_b.weight");
// GGUF and MLX store that matrix's two halves apart, each with all heads.
const K_B_PROJS: ExpertNames = ExpertNames {
    single: Name::new("{layer}.self_attn.k_b_proj.{expert}.weight", "{layer}.attn_k_b.weight"),
    packed: &[Name::new("{layer}.self_attn.embed_q.weight", "{layer}.attn_k_b.weight")],
};
const V_B_PROJS: ExpertNames = ExpertNames {
    single: Name::new("{layer}.self_attn.v_b_proj.{expert}.weight", "{layer}.attn_v_b.weight"),
    packed: &[Name::new("{layer}.self_attn.unembed_out.weight", "{layer}.attn_v_b.weight")],
};

/// transformers gives the norms of both latents this epsilon, whatever the config's is.
const LATENT_EPSILON: f64 = 1e-6;

pub struct LatentAttentionArgs {
    pub heads: usize,
    /// The size of the queries' own latent, if they have one.
    pub query_rank: Option<usize>,
    /// The size of the latent of the keys and the values.
    pub kv_rank: usize,
    /// The numbers of a head's query and key that RoPE does not rotate. Those that it does come after them.
    pub nope_dim: usize,
    pub value_dim: usize,
    pub rope: RopeArgs,
    /// Whether the numbers that rotate together are neighbours in the file.
    pub interleaved_rope: bool,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// Whether the projections to the latents, and that of the result, have biases.
    pub bias: bool,
}

impl LatentAttentionArgs {
    /// The rows that RoPE rotates, which the file has from `start` on, in the order of the plan's RoPE.
    fn rotary_rows(&self, start: usize) -> impl Iterator<Item = usize> {
        let pairs = self.rope.rotary_dim / 2;
        let stored = move |row: usize| if self.interleaved_rope { row % pairs * 2 + row / pairs } else { row };
        (0..2 * pairs).map(move |row| start + stored(row))
    }
}

pub fn latent_attention(model: &mut ModelBuilder, x: Value, args: &LatentAttentionArgs) -> Result<Value> {
    let LatentAttentionArgs { heads, kv_rank, nope_dim, value_dim, scale, bias, .. } = *args;
    let hidden = model.dimensions.hidden;
    let rotary_dim = args.rope.rotary_dim;
    let head_dim = rotary_dim + kv_rank;
    // This refuses an odd number of rotated values before any rows are chosen by it.
    args.rope.build(head_dim)?;

    let kv_proj = model.weights.projection(MatrixSpec::new(KV_A_PROJ, head_dim, hidden).bias(bias))?;
    let latent = model.linear(x, &kv_proj.select_rows(0..kv_rank)?)?;
    let k_rotary = model.linear(x, &kv_proj.select_rows(args.rotary_rows(kv_rank))?)?;
    let [q_nope, q_rotary] = queries(model, x, args)?;
    let latent = norm(model, latent, KV_A_NORM, kv_rank, NormArgs::rms(LATENT_EPSILON))?;

    let key_spec = HeadMatrixSpec { names: K_B_PROJS, joint_rows: nope_dim, is_transposed: true };
    let value_spec = HeadMatrixSpec { names: V_B_PROJS, joint_rows: value_dim, is_transposed: false };
    let [key_projs, value_projs] = model.weights.head_matrices(KV_B_PROJ, [key_spec, value_spec], heads, kv_rank)?;
    let route = model.plan.head_route(heads)?;
    let q_nope = model.plan.split_heads(q_nope, heads, 0)?;
    let q_latent = routed_linear(model, q_nope, route, &key_projs)?;

    let q = model.plan.join_heads(q_rotary, Some(q_latent), heads)?;
    let k = model.plan.join_heads(k_rotary, Some(latent), 1)?;
    let q = model.rope(q, &args.rope, head_dim)?;
    let k = model.rope(k, &args.rope, head_dim)?;
    let attention = Attention {
        heads,
        kv_heads: 1,
        head_dim,
        value_dim: head_dim,
        scale,
        window: None,
        softcap: None,
        values_are_keys: true,
        bidirectional: false,
        sees_whole_images: false,
    };
    let y = model.plan.attention(q, k, k, attention)?;

    // Of each head's weighted sum, only the latent is wanted.
    let y = model.plan.split_heads(y, heads, rotary_dim)?;
    let y = routed_linear(model, y, route, &value_projs)?;
    let y = model.plan.join_heads(y, None, heads)?;
    let o_proj = model.weights.projection(MatrixSpec::new(O_PROJ, hidden, heads * value_dim).bias(bias))?;
    model.linear(y, &o_proj)
}

/// The part of every head's query that RoPE leaves alone, and the part that it will rotate.
fn queries(model: &mut ModelBuilder, mut x: Value, args: &LatentAttentionArgs) -> Result<[Value; 2]> {
    let hidden = model.dimensions.hidden;
    let query_dim = args.nope_dim + args.rope.rotary_dim;
    let rows = args.heads * query_dim;
    let mut spec = MatrixSpec::new(Q_PROJ, rows, hidden);
    if let Some(rank) = args.query_rank {
        let down_proj = model.weights.projection(MatrixSpec::new(Q_A_PROJ, rank, hidden).bias(args.bias))?;
        x = model.linear(x, &down_proj)?;
        x = norm(model, x, Q_A_NORM, rank, NormArgs::rms(LATENT_EPSILON))?;
        spec = MatrixSpec::new(Q_B_PROJ, rows, rank);
    }
    let q_proj = model.weights.projection(spec)?;
    let head_starts = (0..rows).step_by(query_dim);
    let nope_proj = q_proj.select_rows(head_starts.clone().flat_map(|start| start..start + args.nope_dim))?;
    let rotary_proj = q_proj.select_rows(head_starts.flat_map(|start| args.rotary_rows(start + args.nope_dim)))?;
    Ok([model.linear(x, &nope_proj)?, model.linear(x, &rotary_proj)?])
}
