//! Builds small plans by hand, as a model's family would, and runs them on the reference back end.

use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::reference::Reference;
use lowbeam_plan::{
    Activation, Attention, Backend, Builder, Capacity, Conv, Delta, HeadOrder, Index, Norm, NormKind, Plan, Rope,
    Route, Section, StateUpdate, Step, Value, WeightId, WeightRole,
};

pub const HIDDEN_SIZE: usize = 16;
pub const VOCABULARY: usize = 11;
pub const HEAD_DIM: usize = 8;
pub const EXPERTS: usize = 3;
const INTERMEDIATE_SIZE: usize = 24;

pub const CAPACITY: Capacity = Capacity { rows: 8, outputs: 8, context: 64, pages: 1, window_pages: 1, slots: 1 };

pub const ATTENTION: Attention = Attention {
    heads: 2,
    kv_heads: 1,
    head_dim: HEAD_DIM,
    value_dim: HEAD_DIM,
    scale: 0.35,
    window: None,
    softcap: None,
    values_are_keys: false,
    bidirectional: false,
    sees_whole_images: false,
};

pub fn rms_norm(len: usize) -> Norm {
    Norm { kind: NormKind::Rms, weight: vec![1.0; len].into(), bias: None, epsilon: 1e-6 }
}

/// RoPE that rotates so many pairs of each head.
pub fn rope(pairs: usize) -> Rope {
    let frequencies = (0..pairs).map(|pair| 0.5f32.powi(pair as i32)).collect();
    Rope { head_dim: HEAD_DIM, frequencies, magnitude: 1.0, temperature: None, axes: None }
}

/// A block of a layer: it takes the residual stream, and returns it with its own result added.
pub type Block = fn(&mut TestModel, Value) -> Value;

pub const LLAMA_LAYER: &[Block] = &[TestModel::attention_block, TestModel::swiglu_block];
pub const MOE_LAYER: &[Block] = &[TestModel::attention_block, TestModel::moe_block];
pub const DELTA_NET_LAYER: &[Block] = &[TestModel::delta_net_block, TestModel::swiglu_block];

/// A whole model with these layers.
pub fn model(layers: &[&[Block]]) -> Plan {
    let mut model = TestModel::default();
    let mut x = model.embed();
    for (index, blocks) in layers.iter().enumerate() {
        model.builder.begin(Section::Layer(index)).unwrap();
        for block in *blocks {
            x = block(&mut model, x);
        }
    }
    let logits = model.lm_head(x);
    model.builder.finish(logits).unwrap()
}

/// A model with a layer of each kind.
pub fn hybrid_model() -> Plan {
    model(&[LLAMA_LAYER, MOE_LAYER, DELTA_NET_LAYER])
}

/// A model of one Llama layer, with an MTP head of another.
pub fn model_with_mtp_head() -> Plan {
    let mut model = TestModel::default();
    let x = model.embed();
    model.builder.begin(Section::Layer(0)).unwrap();
    let x = model.attention_block(x);
    let hidden = model.swiglu_block(x);
    model.lm_head(hidden);

    let x = model.builder.mtp_hidden(hidden).unwrap();
    let x = model.attention_block(x);
    let x = model.builder.gather(x).unwrap();
    let draft_hidden = model.swiglu_block(x);
    let normed = model.norm(draft_hidden);
    let draft_logits = model.linear(normed, VOCABULARY);
    model.builder.finish_with_mtp_head(draft_logits, draft_hidden).unwrap()
}

/// A plan of the ops that `add_ops` puts after an embedding. Its output is the value that `add_ops` returns.
pub fn plan_of(add_ops: impl FnOnce(&mut TestModel, Value) -> Value) -> Plan {
    let mut model = TestModel::default();
    let x = model.embed();
    let result = add_ops(&mut model, x);
    let output = model.builder.gather(result).unwrap();
    model.builder.finish(output).unwrap()
}

/// The tokens that [`run`] gives to a plan.
pub const TOKENS: [u32; 5] = [3, 1, 4, 1, 5];

/// Runs [`TOKENS`] on the reference back end, and returns the output of every row.
pub fn run(plan: &Plan, inputs: &[(&str, &[f32])]) -> Vec<f32> {
    let mut executor = Reference.compile(plan, CAPACITY).unwrap();
    for (name, numbers) in inputs {
        executor.write(plan.named_input(name).unwrap(), numbers).unwrap();
    }
    let mut step = Step::default();
    step.push(&TOKENS, 0, [&[0], &[0]], 0, TOKENS.len());
    let ticket = executor.submit(&step).unwrap();
    executor.wait(ticket).unwrap().to_vec()
}

/// A model under construction, with random weights.
#[derive(Default)]
pub struct TestModel {
    pub builder: Builder,
    weight_count: u64,
}

impl TestModel {
    fn weight(&mut self, role: WeightRole, rows: usize, cols: usize) -> WeightId {
        self.weight_count += 1;
        let name = format!("weight {}", self.weight_count);
        let matrix = Tensor::random(&name, Codec::F32, rows, cols, self.weight_count).unwrap().matrix().unwrap();
        self.builder.named_weight(matrix, role, &format!("canonical {name}"))
    }

    pub fn embed(&mut self) -> Value {
        let table = self.weight(WeightRole::TokenEmbedding, VOCABULARY, HIDDEN_SIZE);
        self.builder.embed(table, Index::Token, 1.0).unwrap()
    }

    /// The RMSNorm of a whole row.
    pub fn norm(&mut self, x: Value) -> Value {
        self.builder.norm(x, rms_norm(self.builder.shape(x).width)).unwrap()
    }

    pub fn silu(&mut self, x: Value) -> Value {
        self.builder.activate(x, Activation::Silu).unwrap()
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.builder.add(a, b).unwrap()
    }

    pub fn linear(&mut self, x: Value, width: usize) -> Value {
        self.linear_as(WeightRole::Projection, x, width)
    }

    fn linear_as(&mut self, role: WeightRole, x: Value, width: usize) -> Value {
        let weight = self.weight(role, width, self.builder.shape(x).width);
        self.builder.linear(x, weight, None).unwrap()
    }

    /// Projects to so many heads, and rotates so many pairs of each.
    pub fn rotated_heads(&mut self, x: Value, heads: usize, pairs: usize) -> Value {
        let projected = self.linear(x, heads * HEAD_DIM);
        self.builder.rope(projected, rope(pairs)).unwrap()
    }

    /// Attention over a new KV cache, with its projections and RoPE.
    pub fn attention(&mut self, x: Value, attention: Attention) -> Value {
        let q = self.rotated_heads(x, attention.heads, HEAD_DIM / 2);
        let k = self.rotated_heads(x, attention.kv_heads, HEAD_DIM / 2);
        let v = self.linear(x, attention.kv_heads * HEAD_DIM);
        self.builder.attention(q, k, v, attention).unwrap()
    }

    pub fn attention_block(&mut self, x: Value) -> Value {
        let normed = self.norm(x);
        let attended = self.attention(normed, ATTENTION);
        let projected = self.linear(attended, HIDDEN_SIZE);
        self.add(x, projected)
    }

    pub fn swiglu_block(&mut self, x: Value) -> Value {
        let normed = self.norm(x);
        let gate = self.linear(normed, INTERMEDIATE_SIZE);
        let up = self.linear(normed, INTERMEDIATE_SIZE);
        let gate = self.silu(gate);
        let gated = self.builder.mul(gate, up).unwrap();
        let down = self.linear(gated, HIDDEN_SIZE);
        self.add(x, down)
    }

    pub fn moe_block(&mut self, x: Value) -> Value {
        let normed = self.norm(x);
        let scores = self.linear_as(WeightRole::Router, normed, EXPERTS);
        let route = Route::softmax(2);
        let route = self.builder.route(scores, route).unwrap();
        let gate = self.experts(normed, route, INTERMEDIATE_SIZE);
        let up = self.experts(normed, route, INTERMEDIATE_SIZE);
        let gate = self.silu(gate);
        let gated = self.builder.mul(gate, up).unwrap();
        let down = self.experts(gated, route, HIDDEN_SIZE);
        let combined = self.builder.combine(down, route).unwrap();
        self.add(x, combined)
    }

    fn experts(&mut self, x: Value, route: Value, width: usize) -> Value {
        let cols = self.builder.shape(x).width;
        let weights = (0..EXPERTS).map(|_| self.weight(WeightRole::Projection, width, cols)).collect();
        self.builder.experts(x, route, weights).unwrap()
    }

    /// A Gated DeltaNet with one key head and two value heads, and a convolution of four taps.
    pub fn delta_net_block(&mut self, x: Value) -> Value {
        const CHANNELS: usize = 4 * HEAD_DIM;
        let normed = self.norm(x);
        let qkv = self.linear_as(WeightRole::RecurrentInput, normed, CHANNELS);
        let qkv =
            self.builder.conv(qkv, Conv { taps: 4, weights: vec![0.25; 4 * CHANNELS].into(), bias: None }).unwrap();
        let qkv = self.silu(qkv);
        let a = self.linear_as(WeightRole::ScalarGate, normed, 2);
        let b = self.linear_as(WeightRole::ScalarGate, normed, 2);
        let gate = self.linear(normed, 2 * HEAD_DIM);
        let gate = self.silu(gate);
        let mixed = self.builder.delta(qkv, a, b, delta_rule(HeadOrder::Grouped)).unwrap();
        let mixed = self.builder.norm(mixed, rms_norm(HEAD_DIM)).unwrap();
        let gated = self.builder.mul(mixed, gate).unwrap();
        let projected = self.linear(gated, HIDDEN_SIZE);
        self.add(x, projected)
    }

    fn lm_head(&mut self, x: Value) -> Value {
        self.builder.begin(Section::LmHead).unwrap();
        let gathered = self.builder.gather(x).unwrap();
        let normed = self.norm(gathered);
        self.linear_as(WeightRole::LmHead, normed, VOCABULARY)
    }
}

pub fn delta_rule(order: HeadOrder) -> Delta {
    let decay = [-0.1, -0.2].into();
    Delta {
        key_heads: 1,
        value_heads: 2,
        key_dim: HEAD_DIM,
        value_dim: HEAD_DIM,
        order,
        decay,
        dt_bias: [0.0; 2].into(),
        update: StateUpdate::DeltaRule,
    }
}
