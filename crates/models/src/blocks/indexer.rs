//! The indexer of sparse attention, which selects the blocks of keys that each token sees.

use crate::Result;
use crate::builder::ModelBuilder;
use crate::rope::RopeArgs;
use crate::weights::{MatrixSpec, Name};
use lowbeam_plan::{Indexer, Norm, NormKind, Sparsity, Value};

const Q_PROJ: Name = Name::new("{layer}.self_attn.indexer.index_q_proj.weight", "{layer}.indexer.q_proj.weight");
const K_PROJ: Name = Name::new("{layer}.self_attn.indexer.index_k_proj.weight", "{layer}.indexer.k_proj.weight");
const QK_PROJ: Name = Name::hf_only("{layer}.self_attn.indexer.index_qk_proj.weight");
const Q_NORM: Name = Name::new("{layer}.self_attn.indexer.q_layernorm.weight", "{layer}.indexer.q_norm.weight");
const K_NORM: Name = Name::new("{layer}.self_attn.indexer.k_layernorm.weight", "{layer}.indexer.k_norm.weight");

#[derive(Clone)]
pub struct IndexerArgs {
    pub heads: usize,
    pub head_dim: usize,
    pub sparsity: Sparsity,
    pub rope: RopeArgs,
    pub epsilon: f32,
}

pub fn select_blocks(model: &mut ModelBuilder, x: Value, args: &IndexerArgs) -> Result<Value> {
    let IndexerArgs { heads, head_dim, sparsity, epsilon, .. } = *args;
    let hidden = model.dimensions.hidden;
    let specs = [MatrixSpec::new(Q_PROJ, heads * head_dim, hidden), MatrixSpec::new(K_PROJ, head_dim, hidden)];
    let [q_proj, k_proj] = model.weights.fusable_projections(QK_PROJ, specs)?;
    let q = model.linear(x, &q_proj)?;
    let k = model.linear(x, &k_proj)?;

    let rms_norm = |weight| Norm { kind: NormKind::Rms, weight, bias: None, epsilon };
    let query_norm = rms_norm(model.weights.norm_weight(Q_NORM, head_dim)?);
    let key_norm = rms_norm(model.weights.norm_weight(K_NORM, head_dim)?);
    let rope = model.build_rope(&args.rope, head_dim)?;
    model.plan.select_blocks(q, k, Indexer { heads, query_norm, key_norm, rope, sparsity })
}
