//! The forward pass of every family.
//!
//! The fusion pass relies on the order of the ops: all linears of one input come together, before anything uses them.

use crate::{
    Anatomy, Model, Result,
    families::Family,
    limits::*,
    spec::{DeltaSpec, MoeSpec, Size, Spec},
    weights::{Part, Projection, Side, Source, Weights},
};
use lowbeam_codec::Matrix;
use lowbeam_plan::{
    Activation, Attention, Builder, Conv, Delta, Index, Norm, NormKind, Rope, Route, Section, Value, WeightId,
    WeightRole, ensure,
};
use std::sync::Arc;

/// With `head`, the plan also has the multi-token prediction head whose tensors that holds.
pub fn build<'a>(
    family: &'static Family,
    spec: Spec,
    source: &'a mut dyn Source,
    head: Option<&'a mut dyn Source>,
) -> Result<Model> {
    let weights = Weights { source, layout: spec.layout, layer: 0 };
    let mut decoder =
        Decoder { spec: &spec, weights, plan: Builder::default(), parts: Vec::new(), ropes: [None, None] };
    let ends = decoder.forward(head.is_some())?;
    let parts = decoder.parts.clone();
    let plan = match head {
        Some(source) => {
            decoder.weights = Weights { source, layout: spec.layout, layer: 0 };
            let [carried, logits] = decoder.draft_head(&ends)?;
            decoder.plan.finish_with_mtp_head(logits, carried)?
        }
        None => decoder.plan.finish(ends.logits)?,
    };
    Ok(Model {
        plan,
        family: family.name.into(),
        layers: spec.layers,
        hidden: spec.hidden,
        context: spec.context.max(spec.attention.rope.as_ref().map_or(0, |rope| rope.stretched_context())),
        skipped: Vec::new(),
        anatomy: Arc::new(Anatomy { family, spec, parts }),
    })
}

struct Decoder<'a> {
    spec: &'a Spec,
    weights: Weights<'a>,
    plan: Builder,
    /// The layer and the role of each of the plan's weights.
    parts: Vec<(usize, Part)>,
    /// The common rope and that of the local layers, each made once.
    ropes: [Option<Rope>; 2],
}

/// What a draft head takes from its model.
struct Ends {
    embedding: WeightId,
    head: WeightId,
    /// The last layer's result.
    hidden: Value,
    logits: Value,
}

impl Decoder<'_> {
    fn forward(&mut self, drafts: bool) -> Result<Ends> {
        let spec = self.spec;
        let vocabulary = self.weights.rows(spec.vocabulary, Part::Embedding, MAX_VOCABULARY)?;
        let embedding = self.table(Part::Embedding, vocabulary)?;
        let mut x = self.plan.embed(embedding, Index::Token, spec.embedding_scale)?;
        if spec.learned_positions {
            let table = self.table(Part::Positions, spec.context)?;
            let positions = self.plan.embed(table, Index::Position, 1.0)?;
            x = self.plan.add(x, positions)?;
        }

        for layer in 0..spec.layers {
            self.weights.layer = layer;
            self.plan.begin(Section::Layer(layer))?;
            x = self.residual(x, [Part::MixerNorm, Part::MixerOutputNorm], Self::mixer)?;
            if layer + 1 == spec.layers && !drafts {
                // Nothing later mixes rows, so only those whose logits are wanted go on.
                x = self.plan.gather(x)?;
            }
            x = self.residual(x, [Part::FfnNorm, Part::FfnOutputNorm], Self::feed_forward)?;
        }

        self.plan.begin(Section::LmHead)?;
        let hidden = x;
        let x = if drafts { self.plan.gather(x)? } else { x };
        let head =
            if spec.tied && !self.weights.has(Part::Head) { embedding } else { self.table(Part::Head, vocabulary)? };
        Ok(Ends { embedding, head, hidden, logits: self.logits(x, Part::FinalNorm, head)? })
    }

    /// From the result at a position and the token after it: what a further draft starts from, and the next logits.
    fn draft_head(&mut self, model: &Ends) -> Result<[Value; 2]> {
        let (hidden, recalled) = (self.spec.hidden, self.plan.mtp_hidden(model.hidden)?);
        let token = self.plan.embed(model.embedding, Index::Token, self.spec.embedding_scale)?;
        let input = self.weights.projection(Part::DraftInput, hidden, 2 * hidden, false)?;
        let token = self.norm(token, Part::DraftEmbeddingNorm, hidden)?;
        let token = self.linear(token, input.columns(0..hidden)?)?;
        let recalled = self.norm(recalled, Part::DraftHiddenNorm, hidden)?;
        let recalled = self.linear(recalled, input.columns(hidden..2 * hidden)?)?;
        let x = self.plan.add(token, recalled)?;
        let x = self.residual(x, [Part::MixerNorm, Part::MixerOutputNorm], Self::attention)?;
        let x = self.plan.gather(x)?;
        let x = self.residual(x, [Part::FfnNorm, Part::FfnOutputNorm], Self::feed_forward)?;
        Ok([x, self.logits(x, Part::DraftNorm, model.head)?])
    }

    fn logits(&mut self, x: Value, norm: Part, head: WeightId) -> Result<Value> {
        let (spec, x) = (self.spec, self.norm(x, norm, self.spec.hidden)?);
        let logits = self.plan.linear(x, head, None)?;
        let last = [spec.logit_scale.map(Activation::Scale), spec.logit_softcap.map(Activation::Softcap)];
        last.into_iter().flatten().try_fold(logits, |logits, activation| self.plan.activate(logits, activation))
    }

    /// `x + block(norm(x))`, with a second norm after the block if the model has one.
    fn residual(&mut self, x: Value, norms: [Part; 2], block: fn(&mut Self, Value) -> Result<Value>) -> Result<Value> {
        let input = self.norm(x, norms[0], self.spec.hidden)?;
        let mut output = block(self, input)?;
        if self.spec.output_norms {
            output = self.norm(output, norms[1], self.spec.hidden)?;
        }
        self.plan.add(x, output)
    }

    fn mixer(&mut self, x: Value) -> Result<Value> {
        match &self.spec.delta {
            Some(delta) if delta.layers.contains(self.weights.layer) => self.delta_net(x, delta),
            _ => self.attention(x),
        }
    }

    fn attention(&mut self, x: Value) -> Result<Value> {
        let (spec, hidden) = (&self.spec.attention, self.spec.hidden);
        let (heads, kv_heads, dim) = (spec.heads, spec.kv_heads, spec.head_dim);
        let (width, kv_width) = (heads * dim, kv_heads * dim);
        let query_rows = if spec.gated { 2 * width } else { width };
        let parts = [(Part::Query, query_rows), (Part::Key, kv_width), (Part::Value, kv_width)];
        let [mut q, mut k, v] = self.weights.stackable(Part::QueryKeyValue, parts, hidden, spec.qkv_bias)?;
        let mut gate = None;
        if spec.gated {
            let query_row = |i: usize| i / dim * 2 * dim + i % dim;
            gate = Some(Projection { part: Part::QueryGate, ..q.select(width, |i| query_row(i) + dim)? });
            q = q.select(width, query_row)?;
        }
        let (window, rope) = self.reach()?;
        if self.spec.layout.interleaved {
            let half = dim.div_ceil(2);
            let stored_row = |i: usize| i / dim * dim + i % dim % half * 2 + i % dim / half;
            (q, k) = (q.select(width, stored_row)?, k.select(kv_width, stored_row)?);
        }

        let (mut q, mut k, v) = (self.linear(x, q)?, self.linear(x, k)?, self.linear(x, v)?);
        let gate = gate.map(|gate| self.linear(x, gate)).transpose()?;
        for (heads, norm) in [(&mut q, Part::QueryNorm), (&mut k, Part::KeyNorm)] {
            if spec.head_norms {
                *heads = self.norm(*heads, norm, dim)?;
            }
            if let Some(rope) = &rope {
                *heads = self.plan.rope(*heads, rope.clone())?;
            }
        }
        let scale = spec.score_divisor.sqrt().recip() as f32;
        let attention =
            Attention { heads, kv_heads, head_dim: dim, value_dim: dim, scale, window, softcap: spec.softcap };
        let mut y = self.plan.attention(q, k, v, attention)?;
        if let Some(gate) = gate {
            y = self.gate(y, gate, Activation::Sigmoid)?;
        }
        self.project(y, Part::AttentionOut, hidden, spec.out_bias)
    }

    /// This layer's sliding window and rope.
    fn reach(&mut self) -> Result<(Option<usize>, Option<Rope>)> {
        let spec = &self.spec.attention;
        let local = spec.local.as_ref().filter(|local| local.layers.contains(self.weights.layer));
        let own = local.and_then(|local| local.rope.as_ref());
        let made = &mut self.ropes[usize::from(own.is_some())];
        if made.is_none() {
            *made = own.or(spec.rope.as_ref()).map(|rope| rope.build(spec.head_dim)).transpose()?;
        }
        Ok((local.map(|local| local.window), made.clone()))
    }

    fn delta_net(&mut self, x: Value, spec: &DeltaSpec) -> Result<Value> {
        let DeltaSpec { key_heads, value_heads, key_dim, value_dim, taps, .. } = *spec;
        let (hidden, width) = (self.spec.hidden, value_heads * value_dim);
        let (channels, state) = (2 * key_heads * key_dim + width, width * key_dim);
        ensure!(state <= MAX_STATE, "a delta net's state of {state} numbers is over the limit of {MAX_STATE}");
        let parts = [(Part::DeltaQkv, channels), (Part::DeltaZ, width)];
        let [qkv, z] = self.weights.stackable(Part::DeltaQkvZ, parts, hidden, false)?;
        let parts = [(Part::DeltaB, value_heads), (Part::DeltaA, value_heads)];
        let [b, a] = self.weights.stackable(Part::DeltaBA, parts, hidden, false)?;
        let conv = Conv { taps, weights: self.weights.vector(Part::DeltaConv, &[channels, taps])? };
        let (decay, dt_bias) =
            (self.weights.decay(value_heads)?, self.weights.vector(Part::DeltaBias, &[value_heads])?);
        let order = self.spec.layout.head_order;

        let (qkv, z, a, b) = (self.linear(x, qkv)?, self.linear(x, z)?, self.linear(x, a)?, self.linear(x, b)?);
        let qkv = self.plan.conv(qkv, conv)?;
        let qkv = self.plan.activate(qkv, Activation::Silu)?;
        let y =
            self.plan.delta(qkv, a, b, Delta { key_heads, value_heads, key_dim, value_dim, order, decay, dt_bias })?;
        let y = self.norm(y, Part::DeltaNorm, value_dim)?;
        let y = self.gate(y, z, Activation::Silu)?;
        self.project(y, Part::DeltaOut, hidden, false)
    }

    fn feed_forward(&mut self, x: Value) -> Result<Value> {
        match &self.spec.moe {
            Some(moe) if !self.weights.has(Part::Ffn(Side::Down)) => self.mixture(x, moe),
            _ => self.dense(x, Part::Ffn, self.spec.ffn.width),
        }
    }

    fn dense(&mut self, x: Value, part: fn(Side) -> Part, width: Size) -> Result<Value> {
        let spec = &self.spec.ffn;
        let width = self.weights.cols(width, part(Side::Down), MAX_WIDTH)?;
        let gate = spec.gated.then(|| self.project(x, part(Side::Gate), width, spec.bias)).transpose()?;
        let up = self.project(x, part(Side::Up), width, spec.bias)?;
        let y = self.activate(gate, up)?;
        self.project(y, part(Side::Down), self.spec.hidden, spec.bias)
    }

    fn mixture(&mut self, x: Value, spec: &MoeSpec) -> Result<Value> {
        let count = self.weights.rows(spec.experts, Part::Router, MAX_EXPERTS)?;
        let scores = self.project(x, Part::Router, count, false)?;
        let mut shared = None;
        if let Some(expert) = &spec.shared {
            let weight = expert.weighted.then(|| self.project(x, Part::SharedWeight, 1, false)).transpose()?;
            let y = self.dense(x, Part::Shared, expert.width)?;
            shared = Some(weight.map_or(Ok(y), |weight| self.gate(y, weight, Activation::Sigmoid))?);
        }

        let width = self.weights.expert_width(spec.width, MAX_WIDTH)?;
        let [gate, up, down] = self.weights.experts(count, width, self.spec.hidden)?;
        let bias = spec.route_bias.then(|| self.weights.vector(Part::RouterBias, &[count])).transpose()?;
        let route = self.plan.route(scores, Route { bias, ..spec.route })?;
        let (gate, up) = (self.experts(x, route, Side::Gate, gate)?, self.experts(x, route, Side::Up, up)?);
        let y = self.activate(Some(gate), up)?;
        let y = self.experts(y, route, Side::Down, down)?;
        let y = self.plan.combine(y, route)?;
        shared.map_or(Ok(y), |shared| self.plan.add(y, shared))
    }

    /// `act(gate) · up`, or `act(up)` with no gate.
    fn activate(&mut self, gate: Option<Value>, up: Value) -> Result<Value> {
        let activated = self.plan.activate(gate.unwrap_or(up), self.spec.ffn.activation)?;
        if gate.is_some() { self.plan.mul(activated, up) } else { Ok(activated) }
    }

    /// `x · activation(gate)`.
    fn gate(&mut self, x: Value, gate: Value, activation: Activation) -> Result<Value> {
        let gate = self.plan.activate(gate, activation)?;
        self.plan.mul(x, gate)
    }

    fn norm(&mut self, x: Value, part: Part, len: usize) -> Result<Value> {
        let (kind, gain) = (self.spec.norm, self.weights.gain(part, len)?);
        let bias = (kind == NormKind::Layer).then(|| self.weights.bias(part, len)).transpose()?;
        self.plan.norm(x, Norm { kind, weight: gain, bias, epsilon: self.spec.epsilon })
    }

    fn project(&mut self, x: Value, part: Part, rows: usize, bias: bool) -> Result<Value> {
        let projection = self.weights.projection(part, rows, self.plan.shape(x).width, bias)?;
        self.linear(x, projection)
    }

    fn linear(&mut self, x: Value, Projection { part, matrix, bias }: Projection) -> Result<Value> {
        let weight = self.weight(part, matrix);
        self.plan.linear(x, weight, bias)
    }

    fn experts(&mut self, x: Value, route: Value, side: Side, matrices: Vec<Matrix>) -> Result<Value> {
        let weights =
            (0..).zip(matrices).map(|(expert, matrix)| self.weight(Part::Expert(expert, side), matrix)).collect();
        self.plan.experts(x, route, weights)
    }

    fn table(&mut self, part: Part, rows: usize) -> Result<WeightId> {
        let matrix = self.weights.table(part, rows, self.spec.hidden)?;
        Ok(self.weight(part, matrix))
    }

    fn weight(&mut self, part: Part, matrix: Matrix) -> WeightId {
        self.parts.push((self.weights.layer, part));
        let role = match part {
            Part::Embedding => WeightRole::TokenEmbedding,
            Part::Positions => WeightRole::PositionEmbedding,
            Part::Head => WeightRole::LmHead,
            Part::Router => WeightRole::Router,
            Part::DeltaQkv => WeightRole::RecurrentInput,
            Part::DeltaA | Part::DeltaB | Part::SharedWeight => WeightRole::ScalarGate,
            _ => WeightRole::Projection,
        };
        let name = matrix.name().to_owned();
        self.plan.named_weight(matrix, role, &name)
    }
}
