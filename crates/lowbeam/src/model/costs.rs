//! The least work that a token takes, from which benchmarks derive FLOP/s and memory traffic.

use lowbeam_plan::{Op, Plan, Sparsity, State};

/// A number in the KV cache counts as 16 bits, whatever the device keeps, so that shares of the memory bandwidth
/// compare between devices.
const KV_NUMBER_BYTES: usize = 2;

/// The arithmetic and the memory traffic of one token.
pub(crate) struct TokenCosts {
    /// The bytes of weights that a step of one token reads.
    weight_bytes: usize,
    expert_matmuls: Vec<ExpertMatmul>,
    /// The multiply-adds with weights.
    pub multiply_adds: usize,
    attention_layers: Vec<AttentionLayer>,
    /// The bytes of a sequence's recurrent state, counted twice since a step reads and writes it.
    recurrent_bytes: usize,
}

/// One projection of an MoE layer.
struct ExpertMatmul {
    /// The bytes of all its experts' matrices.
    bytes: usize,
    /// The share of the experts that one token is routed to.
    chosen_share: f64,
}

struct AttentionLayer {
    /// The bytes of keys and values for one position, or its share of an indexer's keys.
    position_bytes: usize,
    /// The most positions that it attends to, if it has a sliding window or is sparse.
    window: Option<usize>,
}

impl TokenCosts {
    pub fn of(plan: &Plan) -> Self {
        let mut attention_layers = Vec::new();
        let mut recurrent_numbers = 0;
        // The MTP head's state is left out, since only drafting steps touch it.
        let drafting = false;
        for (value, state) in plan.states().filter(|&(value, _)| plan.runs(value, drafting)) {
            match state {
                State::KvCache(cache) => {
                    let position_bytes = state.number_count() * KV_NUMBER_BYTES;
                    let sparsity = match plan.nodes()[value.0].op {
                        Op::Attention { selection: Some(selection), .. } => plan.sparsity_of(selection),
                        _ => None,
                    };
                    let window = sparsity.map(Sparsity::first_sparse_position).or(cache.window);
                    attention_layers.push(AttentionLayer { position_bytes, window });
                }
                State::IndexKeys { head_dim, sparsity } => {
                    let position_bytes = head_dim * KV_NUMBER_BYTES / sparsity.block_len;
                    attention_layers.push(AttentionLayer { position_bytes, window: None });
                }
                State::ConvHistory { .. } | State::LinearAttention { .. } => recurrent_numbers += state.number_count(),
            }
        }
        let mut expert_matmuls = Vec::new();
        for node in plan.model_nodes().iter().filter(|node| !plan.is_matmul_by_head(&node.op)) {
            if let Op::Experts { weights, .. } = &node.op {
                let bytes = weights.iter().map(|id| plan.weights()[id.0].stored_bytes()).sum();
                let chosen_share = node.shape.choices.unwrap_or(1) as f64 / weights.len() as f64;
                expert_matmuls.push(ExpertMatmul { bytes, chosen_share });
            }
        }
        Self {
            weight_bytes: plan.bytes_per_token(),
            expert_matmuls,
            multiply_adds: plan.multiply_adds_per_token(),
            attention_layers,
            recurrent_bytes: 2 * recurrent_numbers * size_of::<f32>(),
        }
    }

    pub fn has_routed_experts(&self) -> bool {
        !self.expert_matmuls.is_empty()
    }

    /// The bytes of weights that a step of so many tokens reads. An expert counts once, however many tokens choose it.
    /// This is the mean if tokens choose independently, and no expert is a favourite.
    pub fn step_weight_bytes(&self, tokens: usize) -> f64 {
        let beyond_one_token = |matmul: &ExpertMatmul| {
            let unread_share = (1.0 - matmul.chosen_share).powf(tokens as f64);
            matmul.bytes as f64 * (1.0 - unread_share - matmul.chosen_share)
        };
        self.weight_bytes as f64 + self.expert_matmuls.iter().map(beyond_one_token).sum::<f64>()
    }

    /// The bytes of KV cache and recurrent state that a decode step moves for a sequence of so many positions.
    pub fn sequence_bytes(&self, positions: usize) -> usize {
        let layer_bytes = |layer: &AttentionLayer| {
            let visible_positions = layer.window.map_or(positions, |window| positions.min(window));
            layer.position_bytes * visible_positions
        };
        self.recurrent_bytes + self.attention_layers.iter().map(layer_bytes).sum::<usize>()
    }
}
