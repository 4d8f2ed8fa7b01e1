//! Builds a plan op by op. It checks every shape, so that back ends need not, and records what each thing is.

use crate::weight::WeightInfo;
use crate::{
    Activation, Attention, ClampedSwiglu, Conv, Delta, Error, ExpertGroups, Index, KvCacheId, MtpHead, Node, Norm, Op,
    Plan, Result, Rope, Route, Rows, Section, Shape, Value, Vector, WeightId, WeightRole, ensure,
};
use lowbeam_codec::Matrix;
use std::ops::Range;

/// A plan under construction. Each method that adds an op returns the value that the op makes.
pub struct Builder {
    pub(crate) plan: Plan,
    pub(crate) section: Section,
    kv_cache_count: usize,
}

impl Default for Builder {
    fn default() -> Self {
        Self { plan: Plan::empty(), section: Section::default(), kv_cache_count: 0 }
    }
}

impl Builder {
    /// Puts the ops that follow in a section of the model.
    pub fn begin(&mut self, section: Section) -> Result<()> {
        ensure!(section >= self.section, "{section:?} cannot come after {:?}", self.section);
        self.section = section;
        Ok(())
    }

    /// Registers a matrix with its role and its canonical name. Many ops may use the id, as with a tied embedding.
    pub fn named_weight(&mut self, matrix: Matrix, role: WeightRole, canonical_name: &str) -> WeightId {
        self.plan.add_weight(matrix, WeightInfo { role, canonical_name: canonical_name.into() })
    }

    /// Registers an ordinary projection under its own name.
    pub fn weight(&mut self, matrix: Matrix) -> WeightId {
        let name = matrix.name().to_owned();
        self.named_weight(matrix, WeightRole::Projection, &name)
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.plan.shape(value)
    }

    /// Declares rows of `width` numbers that the host gives for each token, such as the patches of an image.
    pub fn input(&mut self, name: &str, width: usize) -> Result<Value> {
        ensure!(self.plan.named_input(name).is_none(), "a plan cannot have two inputs named {name}");
        ensure!(self.section != Section::MtpHead, "an MTP head cannot have a named input");
        self.push(Op::Input { name: name.into() }, Shape { rows: Rows::Tokens, choices: None, width })
    }

    /// Keeps a value to the end of each step, so that the host can read it.
    pub fn output(&mut self, name: &str, value: Value) -> Result<()> {
        ensure!(self.plan.named_output(name).is_none(), "a plan cannot have two outputs named {name}");
        ensure!(self.plan.section(value) != Section::MtpHead, "an MTP head cannot have a named output");
        self.plan.named_outputs.push((name.into(), value));
        Ok(())
    }

    pub fn embed(&mut self, table: WeightId, index: Index, scale: f32) -> Result<Value> {
        let width = self.plan.weights[table.0].cols();
        self.push(Op::Embed { table, index, scale }, Shape { rows: Rows::Tokens, choices: None, width })
    }

    pub fn norm(&mut self, x: Value, norm: Norm) -> Result<Value> {
        let shape = self.shape(x);
        let len = norm.weight.len();
        ensure!(shape.width.is_multiple_of(len), "a norm of {len} weights does not fit rows of {}", shape.width);
        ensure!(norm.bias.as_ref().is_none_or(|bias| bias.len() == len), "a norm's bias and weight differ in length");
        self.push(Op::Norm { x, norm }, shape)
    }

    pub fn linear(&mut self, x: Value, weight: WeightId, bias: Option<Vector>) -> Result<Value> {
        let width = self.matmul_width(x, weight)?;
        let name = self.plan.weights[weight.0].name();
        ensure!(bias.as_ref().is_none_or(|bias| bias.len() == width), "the bias of {name} must have {width} values");
        self.push(Op::Linear { x, weight, bias }, Shape { width, ..self.shape(x) })
    }

    pub fn rope(&mut self, x: Value, rope: Rope) -> Result<Value> {
        let shape = self.per_token_shape(x)?;
        let head_dim = rope.head_dim;
        let rotary_dim = 2 * rope.frequencies.len();
        ensure!(shape.width.is_multiple_of(head_dim), "rows of {} are not whole heads of {head_dim}", shape.width);
        rope.check()?;
        ensure!(rope.temperature.is_none() || rotary_dim == head_dim, "a temperature needs RoPE of the whole head");
        self.push(Op::Rope { x, rope }, shape)
    }

    /// Attention over a new KV cache, which `k` and `v` fill.
    pub fn attention(&mut self, q: Value, k: Value, v: Value, attention: Attention) -> Result<Value> {
        self.attention_with_sinks(q, k, v, attention, None)
    }

    /// The same, where each query head may have a sink.
    pub fn attention_with_sinks(
        &mut self,
        q: Value,
        k: Value,
        v: Value,
        attention: Attention,
        sinks: Option<Vector>,
    ) -> Result<Value> {
        let heads = attention.heads;
        ensure!(sinks.as_ref().is_none_or(|sinks| sinks.len() == heads), "{heads} heads need as many sinks");
        let cache = self.reusable_cache(attention).unwrap_or_else(|| {
            self.kv_cache_count += 1;
            KvCacheId(self.kv_cache_count - 1)
        });
        self.attention_over(q, k, v, cache, attention, sinks)
    }

    /// For bidirectional attention, the cache of an earlier such op that has the same shape.
    fn reusable_cache(&self, wanted: Attention) -> Option<KvCacheId> {
        self.plan.nodes.iter().find_map(|node| match node.op {
            Op::Attention { cache, attention, .. } if wanted.bidirectional && attention.bidirectional => {
                (attention.kv_cache(cache) == wanted.kv_cache(cache)).then_some(cache)
            }
            _ => None,
        })
    }

    /// Attention over a new KV cache, of which each token sees what a [selection](Self::select_blocks) gives it.
    pub fn sparse_attention(&mut self, [q, k, v]: [Value; 3], selection: Value, attention: Attention) -> Result<Value> {
        ensure!(self.plan.sparsity_of(selection).is_some(), "sparse attention needs the result of an indexer");
        ensure!(attention.window.is_none(), "sparse attention cannot have a sliding window");
        ensure!(!attention.bidirectional && !attention.sees_whole_images, "sparse attention cannot be bidirectional");
        ensure!(!attention.values_are_keys, "sparse attention needs values of its own");
        let out = self.attention(q, k, v, attention)?;
        if let Op::Attention { selection: unset, .. } = &mut self.plan.nodes[out.0].op {
            *unset = Some(selection);
        }
        Ok(out)
    }

    /// Attention over the KV cache of an earlier attention op, whose result is `owner`. It takes no further memory.
    pub fn attention_with_shared_cache(&mut self, q: Value, owner: Value, attention: Attention) -> Result<Value> {
        let Op::Attention { k, v, cache, attention: owners, .. } = self.plan.nodes[owner.0].op else {
            return Err(Error::new("only an attention op has a KV cache to share"));
        };
        let fits = attention.kv_cache(cache) == owners.kv_cache(cache);
        ensure!(fits, "layers that share a KV cache must have the same KV heads and sliding window");
        let same_step = (self.section == Section::MtpHead) == (self.plan.section(owner) == Section::MtpHead);
        ensure!(same_step, "an MTP head cannot share the model's KV cache");
        self.attention_over(q, k, v, cache, attention, None)
    }

    pub fn conv(&mut self, x: Value, conv: Conv) -> Result<Value> {
        let shape = self.per_token_shape(x)?;
        let taps = conv.taps;
        let count = conv.weights.len();
        let fits = taps > 0 && Some(count) == shape.width.checked_mul(taps);
        ensure!(fits, "{count} convolution weights are not {taps} taps for {} channels", shape.width);
        let bias_fits = conv.bias.as_ref().is_none_or(|bias| bias.len() == shape.width);
        ensure!(bias_fits, "the bias of a convolution must have {} values", shape.width);
        self.push(Op::Conv { x, conv }, shape)
    }

    pub fn delta(&mut self, qkv: Value, a: Value, b: Value, delta: Delta) -> Result<Value> {
        let Delta { key_heads, value_heads, key_dim, value_dim, .. } = delta;
        let heads_fit = value_heads.is_multiple_of(key_heads) && key_dim > 0;
        ensure!(heads_fit, "{value_heads} value heads cannot share {key_heads} key heads of {key_dim}");
        let is_complete = delta.decay.len() == value_heads && delta.dt_bias.len() == value_heads;
        ensure!(is_complete, "the delta rule needs a decay and a bias for each of {value_heads} heads");
        let skip_fits = delta.skip().is_none_or(|skip| skip.len() == value_heads);
        ensure!(skip_fits, "Mamba-2 needs a skip factor for each of {value_heads} heads");

        let key_width = key_heads.saturating_mul(key_dim);
        let value_width = value_heads.saturating_mul(value_dim);
        let qkv_width = key_width.saturating_mul(2).saturating_add(value_width);
        self.expect_width("the delta rule's decays", a, value_heads)?;
        self.expect_width("the delta rule's strengths", b, value_heads)?;
        let shape = self.expect_width("the delta rule's inputs", qkv, qkv_width)?;
        self.push(Op::Delta { qkv, a, b, delta }, Shape { width: value_width, ..shape })
    }

    pub fn activate(&mut self, x: Value, activation: Activation) -> Result<Value> {
        self.push(Op::Activate { x, activation }, self.shape(x))
    }

    /// Holds each number within two bounds, either of which may be infinite.
    pub fn clamp(&mut self, mut x: Value, min: f32, max: f32) -> Result<Value> {
        ensure!(min <= max, "cannot clamp numbers to lie from {min} to {max}");
        if min.is_finite() {
            x = self.activate(x, Activation::AtLeast(min))?;
        }
        if max.is_finite() {
            x = self.activate(x, Activation::AtMost(max))?;
        }
        Ok(x)
    }

    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        let left = self.shape(a);
        let right = self.shape(b);
        ensure!(left == right, "cannot add {left:?} and {right:?}");
        self.push(Op::Add { a, b }, left)
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        let left = self.shape(a);
        let right = self.shape(b);
        let fits = right == Shape { width: right.width, ..left } && left.width.is_multiple_of(right.width);
        ensure!(fits, "cannot multiply {left:?} by {right:?}");
        self.push(Op::Mul { a, b }, left)
    }

    pub fn clamped_swiglu(&mut self, gate: Value, up: Value, swiglu: ClampedSwiglu) -> Result<Value> {
        let shape = self.shape(gate);
        ensure!(shape == self.shape(up), "a gate of {shape:?} does not fit {:?}", self.shape(up));
        ensure!(swiglu.limit > 0.0, "the limit of a clamped SwiGLU must be positive");
        self.push(Op::ClampedSwiglu { gate, up, swiglu }, shape)
    }

    /// Keeps some columns of each token's row.
    pub fn slice(&mut self, x: Value, columns: Range<usize>) -> Result<Value> {
        let shape = self.per_token_shape(x)?;
        ensure!(columns.end <= shape.width, "rows of {} have no columns {columns:?}", shape.width);
        self.push(Op::Slice { x, start: columns.start }, Shape { width: columns.len(), ..shape })
    }

    pub fn route(&mut self, scores: Value, route: Route) -> Result<Value> {
        let shape = self.shape(scores);
        let experts = shape.width;
        let top_k = route.top_k;
        ensure!(shape.choices.is_none(), "routed rows cannot be routed again");
        ensure!((1..=experts).contains(&top_k), "cannot choose {top_k} of {experts} experts");
        let vectors_fit = route.bias.iter().chain(&route.expert_scales).all(|vector| vector.len() == experts);
        ensure!(vectors_fit, "the router's bias and scales must have {experts} values");
        if let Some(ExpertGroups { count, kept }) = route.groups {
            let max_count = ExpertGroups::MAX_COUNT.min(experts / 2);
            let is_even = count <= max_count && experts.is_multiple_of(count);
            ensure!(
                is_even,
                "{experts} experts cannot form {count} groups, which must be equal and at most {max_count}"
            );
            let suffices = kept <= count && top_k <= kept * (experts / count);
            ensure!(suffices, "cannot choose {top_k} of {experts} experts from {kept} of {count} groups");
            ensure!(route.bias.is_some(), "grouped routing needs a bias");
        }
        self.push(Op::Route { scores, route }, Shape { width: 2 * top_k, ..shape })
    }

    /// `weights` has a matrix for each expert that the route scores.
    pub fn experts(&mut self, x: Value, route: Value, weights: Vec<WeightId>) -> Result<Value> {
        let (routed, experts) = self.routed_shape(route)?;
        let shape = self.shape(x);
        ensure!(weights.len() == experts, "the router scores {experts} experts, but there are {}", weights.len());
        let rows_fit = shape.rows == routed.rows && (shape.choices.is_none() || shape.choices == routed.choices);
        ensure!(rows_fit, "the experts' input and their route have different rows");
        let width = self.matmul_width(x, weights[0])?;
        for &weight in &weights {
            let name = self.plan.weights[weight.0].name();
            ensure!(self.matmul_width(x, weight)? == width, "{name} must have {width} rows, as the first expert has");
        }
        self.push(Op::Experts { x, route, weights }, Shape { width, ..routed })
    }

    /// Adds a bias of `[experts, width]` to the result of [`experts`](Self::experts).
    pub fn expert_bias(&mut self, x: Value, bias: Vector) -> Result<Value> {
        let Node { op: Op::Experts { route, ref weights, .. }, shape, .. } = self.plan.nodes[x.0] else {
            return Err(Error::new("only the result of experts can take their biases"));
        };
        let experts = weights.len();
        ensure!(bias.len() == experts * shape.width, "{experts} experts need a bias of {} values each", shape.width);
        self.push(Op::ExpertBias { x, route, bias }, shape)
    }

    pub fn combine(&mut self, x: Value, route: Value) -> Result<Value> {
        let (routed, _) = self.routed_shape(route)?;
        let shape = self.shape(x);
        ensure!(shape.rows == routed.rows && shape.choices == routed.choices, "only routed rows can be combined");
        self.push(Op::Combine { x, route }, Shape { choices: None, ..shape })
    }

    /// Keeps the rows whose logits are wanted. No op with a state can follow.
    pub fn gather(&mut self, x: Value) -> Result<Value> {
        let shape = self.per_token_shape(x)?;
        self.push(Op::Gather { x }, Shape { rows: Rows::Outputs, ..shape })
    }

    /// Begins an MTP head, right after the model's logits. `model_hidden` is the result of the model's last layer.
    pub fn mtp_hidden(&mut self, model_hidden: Value) -> Result<Value> {
        let shape = self.per_token_shape(model_hidden)?;
        self.begin(Section::MtpHead)?;
        self.push(Op::MtpHidden { x: model_hidden }, shape)
    }

    /// Ends the plan at `logits`, which must be the last value made and come after a [`gather`](Self::gather).
    pub fn finish(self, logits: Value) -> Result<Plan> {
        let shape = self.shape(logits);
        let is_last = logits.0 + 1 == self.plan.nodes.len();
        let is_gathered = shape.rows == Rows::Outputs && shape.choices.is_none();
        ensure!(is_last && is_gathered, "a plan must end with its logits, on the gathered rows");
        self.plan.check_image_ops()?;
        Ok(self.plan)
    }

    /// Ends a plan that has an MTP head at that head's logits. A further draft token starts from `draft_hidden`.
    pub fn finish_with_mtp_head(self, draft_logits: Value, draft_hidden: Value) -> Result<Plan> {
        let head = self.plan.nodes.iter().enumerate().find_map(|(index, node)| match node.op {
            Op::MtpHidden { x } => Some(MtpHead { model_logits: Value(index - 1), model_hidden: x, draft_hidden }),
            _ => None,
        });
        let head = head.ok_or_else(|| Error::new("the plan has no MTP head"))?;
        let same_vocabulary = self.shape(head.model_logits) == self.shape(draft_logits);
        let same_width = self.shape(draft_hidden).width == self.shape(head.model_hidden).width;
        ensure!(same_vocabulary && same_width, "an MTP head must have the model's width and vocabulary");
        let plan = self.finish(draft_logits)?;
        ensure!(plan.window().is_none(), "an MTP head cannot go with a sliding window");
        Ok(Plan { mtp_head: Some(head), ..plan })
    }

    pub(crate) fn push(&mut self, op: Op, shape: Shape) -> Result<Value> {
        ensure!(shape.width > 0, "a layer has a width of 0");
        self.plan.nodes.push(Node { op, shape, section: self.section });
        Ok(Value(self.plan.nodes.len() - 1))
    }

    fn attention_over(
        &mut self,
        q: Value,
        k: Value,
        v: Value,
        cache: KvCacheId,
        attention: Attention,
        sinks: Option<Vector>,
    ) -> Result<Value> {
        let Attention { heads, kv_heads, head_dim, value_dim, window, .. } = attention;
        ensure!(heads.is_multiple_of(kv_heads), "{heads} query heads cannot share {kv_heads} key/value heads");
        ensure!(window != Some(0), "a sliding window must hold at least one position");
        ensure!(k == v || !attention.values_are_keys, "attention whose values are its keys cannot have other values");
        self.expect_width("the keys", k, kv_heads.saturating_mul(head_dim))?;
        self.expect_width("the values", v, kv_heads.saturating_mul(value_dim))?;
        let shape = self.expect_width("the queries", q, heads.saturating_mul(head_dim))?;
        let width = heads.saturating_mul(value_dim);
        self.push(Op::Attention { q, k, v, cache, attention, sinks, selection: None }, Shape { width, ..shape })
    }

    /// The width of `weight · x`, if the two fit.
    fn matmul_width(&self, x: Value, weight: WeightId) -> Result<usize> {
        let matrix = &self.plan.weights[weight.0];
        let width = self.shape(x).width;
        ensure!(matrix.cols() == width, "{} has {} columns, but its input has {width}", matrix.name(), matrix.cols());
        Ok(matrix.rows())
    }

    /// The shape of a value that must have exactly one row for every token.
    pub(crate) fn per_token_shape(&self, x: Value) -> Result<Shape> {
        let shape = self.shape(x);
        ensure!(shape.rows == Rows::Tokens && shape.choices.is_none(), "this op needs one row for every token");
        Ok(shape)
    }

    pub(crate) fn expect_width(&self, what: &str, x: Value, width: usize) -> Result<Shape> {
        let shape = self.per_token_shape(x)?;
        ensure!(shape.width == width, "{what} have {} values a token, but the heads need {width}", shape.width);
        Ok(shape)
    }

    /// The rows that a route gives to its experts, and the number of experts.
    fn routed_shape(&self, route: Value) -> Result<(Shape, usize)> {
        let experts = self.plan.expert_count(route).ok_or_else(|| Error::new("experts need the result of a route"))?;
        let shape = self.shape(route);
        Ok((Shape { choices: Some(shape.width / 2), ..shape }, experts))
    }
}
