//! The reference back end: the unfused plan in plain f32, written to be read. Every other back end is tested against it.

use crate::{
    Attention, Backend, CacheMemory, Capacity, Conv, Delta, Executor, Index, Node, Norm, NormKind, Op, PAGE_TOKENS,
    Plan, Result, Rope, Skill, Step, StepCheck, Ticket, Value, WeightId, available_memory, ensure,
};
use lowbeam_codec::{Form, Matrix, OpenMatrix, Plane};
use rayon::prelude::*;
use std::{collections::HashMap, sync::Arc};

#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    fn describe(&self) -> String {
        "reference (scalar f32)".into()
    }

    fn preferred_rows(&self) -> usize {
        512
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Interpreter {
            variants: HashMap::from([(0, Variant::new(plan, &[])?)]),
            check: StepCheck::new(plan, capacity),
            caches: vec![Store::new(); plan.nodes().len()],
            states: vec![Store::new(); plan.nodes().len()],
            logits: Vec::new(),
            carried: Vec::new(),
            steps: 0,
        }))
    }
}

/// One node's pages, or its recurrent states, by number.
type Store = HashMap<u32, Vec<f32>>;

/// The model, or a skill.
struct Variant {
    plan: Plan,
    weights: Vec<Arc<OpenMatrix>>,
    /// The values of each adapter's `down` and `up`.
    adapters: HashMap<WeightId, [Vec<f32>; 2]>,
}

impl Variant {
    fn new(plan: &Plan, shared: &[Arc<OpenMatrix>]) -> Result<Self> {
        let own = plan.weights()[shared.len()..].iter().map(|matrix| Ok(Arc::new(matrix.open()?)));
        let weights = shared.iter().cloned().map(Ok).chain(own).collect::<Result<_>>()?;
        Ok(Self { plan: plan.clone(), weights, adapters: HashMap::new() })
    }

    fn linear(&self, id: WeightId, x: &[f32]) -> Vec<f32> {
        let matrix = &self.weights[id.0];
        let mut y = linear(matrix, x);
        if let Some([down, up]) = self.adapters.get(&id) {
            for (x, y) in x.chunks(matrix.cols()).zip(y.chunks_mut(matrix.rows())) {
                let middle: Vec<f32> = down.chunks(x.len()).map(|row| dot(row, x)).collect();
                y.iter_mut().zip(up.chunks(middle.len())).for_each(|(y, row)| *y += dot(row, &middle));
            }
        }
        y
    }
}

struct Interpreter {
    /// By slot; the model has 0.
    variants: HashMap<u32, Variant>,
    check: StepCheck,
    caches: Vec<Store>,
    states: Vec<Store>,
    logits: Vec<f32>,
    /// What the last step left for the draft head.
    carried: Vec<f32>,
    steps: u64,
}

impl Executor for Interpreter {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        self.check.check(step)?;
        for store in &mut self.states {
            for (from, to) in &step.state_copies {
                store.insert(*to, store.get(from).cloned().unwrap_or_default());
            }
        }
        let (mut logits, mut carried) = (Vec::new(), Vec::new());
        for (skill, spans) in step.runs(|_| true) {
            let [own_logits, own_carried] = self.forward(skill, &step.slice(spans).0);
            logits.extend(own_logits);
            carried.extend(own_carried);
        }
        (self.logits, self.carried) = (logits, carried);
        self.steps += 1;
        Ok(Ticket(self.steps))
    }

    fn wait(&mut self, ticket: Ticket) -> Result<&[f32]> {
        ensure!(ticket.0 == self.steps, "only the last step's logits are kept");
        Ok(&self.logits)
    }

    fn set_skill(&mut self, slot: u32, skill: Option<&Skill>) -> Result<()> {
        self.check.set_skill(slot, false)?;
        self.variants.remove(&slot);
        let Some(skill) = skill else { return Ok(()) };
        let adapters =
            skill.adapters().iter().map(|(&id, adapter)| Ok((id, adapter.values()?))).collect::<Result<_>>()?;
        self.variants.insert(slot, Variant { adapters, ..Variant::new(skill.plan(), &self.variants[&0].weights)? });
        self.check.set_skill(slot, true).map(drop)
    }

    fn cache_memory(&self) -> CacheMemory {
        let plan = &self.variants[&0].plan;
        // The weights stay in their mapped files, whose pages count as available.
        let weights: usize = plan.weights().iter().map(Matrix::stored_bytes).sum();
        let room = available_memory().map(|bytes| bytes.saturating_sub(weights).max(bytes / 4) / 2);
        let mut memory = CacheMemory { room, ..CacheMemory::default() };
        for Node { op, shape } in plan.nodes() {
            let (total, numbers) = match op {
                Op::Attention { attention, .. } => (
                    if attention.window.is_some() { &mut memory.window_page } else { &mut memory.page },
                    PAGE_TOKENS * 2 * attention.kv_heads * attention.head_dim,
                ),
                Op::Conv { conv, .. } => (&mut memory.slot, shape.width * (conv.taps - 1)),
                Op::Delta { delta, .. } => (&mut memory.slot, shape.width * delta.key_dim),
                _ => continue,
            };
            *total += numbers * size_of::<f32>();
        }
        memory
    }
}

impl Interpreter {
    /// The logits of spans of one skill, and what they leave for the draft head.
    fn forward(&mut self, skill: u32, step: &Step) -> [Vec<f32>; 2] {
        let plan = &self.variants[&skill].plan;
        let (logits, first) = (plan.logits(step.drafting), if step.drafting { plan.output().0 + 1 } else { 0 });
        let carried = plan.draft_head().map(|head| if step.drafting { head.carried } else { head.recalled });
        let inputs: Vec<_> = plan.nodes()[..=logits.0].iter().map(|node| node.op.inputs()).collect();
        let readers = inputs.iter().enumerate().flat_map(|(at, inputs)| inputs.iter().map(move |&input| (input, at)));
        let (last_reader, mut values) = (HashMap::<_, _>::from_iter(readers), vec![Vec::new(); first]);
        for (at, inputs) in inputs.iter().enumerate().skip(first) {
            values.push(self.run(skill, at, &values, step));
            for input in inputs.iter().filter(|&&input| last_reader[&input] == at && Some(input) != carried) {
                values[input.0] = Vec::new();
            }
        }
        [Some(logits), carried].map(|value| value.map(|value| std::mem::take(&mut values[value.0])).unwrap_or_default())
    }

    fn run(&mut self, skill: u32, at: usize, values: &[Vec<f32>], step: &Step) -> Vec<f32> {
        let variant @ Variant { plan, weights, .. } = &self.variants[&skill];
        let Node { op, shape } = &plan.nodes()[at];
        let all = |value: &Value| values[value.0].as_slice();
        let row = |value: &Value, row: usize| {
            let width = plan.shape(*value).width;
            &values[value.0][row * width..][..width]
        };
        let mut out = vec![0.0; shape.row_count(step.tokens.len(), step.outputs.len()) * shape.width];
        let rows = out.chunks_mut(shape.width).enumerate();
        match op {
            Op::Embed { table, index, scale } => {
                for ((r, y), position) in rows.zip(step.positions()) {
                    let entry = if *index == Index::Token { step.tokens[r] as usize } else { position };
                    weights[table.0].decode_row(entry, y);
                    y.iter_mut().for_each(|y| *y *= scale);
                }
            }
            Op::Norm { x, norm } => out = all(x).chunks(norm.gain.len()).flat_map(|x| normalize(norm, x)).collect(),
            Op::Linear { x, weight, bias } => {
                out = variant.linear(*weight, all(x));
                out.iter_mut().zip(bias.iter().flat_map(|bias| bias.iter()).cycle()).for_each(|(y, bias)| *y += bias);
            }
            Op::Rope { x, rope } => {
                for ((r, y), position) in rows.zip(step.positions()) {
                    y.copy_from_slice(row(x, r));
                    y.chunks_mut(rope.head_dim).for_each(|head| rotate(rope, position, head));
                }
            }
            Op::Attention { q, k, v, attention } => {
                let kept = |x: &[f32]| if plan.has_byte_cache() { round_to_bytes(x) } else { x.to_vec() };
                let [k, v] = [k, v].map(|x| all(x).chunks(attention.head_dim).flat_map(kept).collect::<Vec<_>>());
                attend(attention, [all(q), &k, &v], step, &mut self.caches[at], &mut out);
            }
            Op::Conv { x, conv } => {
                let size = shape.width * (conv.taps - 1);
                recur(step, &mut self.states[at], size, &mut out, |r, past, y| convolve(conv, row(x, r), past, y));
            }
            Op::Delta { qkv, a, b, delta } => {
                recur(step, &mut self.states[at], shape.width * delta.key_dim, &mut out, |r, state, y| {
                    delta_rule(delta, [row(qkv, r), row(a, r), row(b, r)], state, y);
                });
            }
            Op::Activate { x, activation } => out = all(x).iter().map(|&x| activation.apply(x)).collect(),
            Op::Add { a, b } => out = all(a).iter().zip(all(b)).map(|(a, b)| a + b).collect(),
            Op::Mul { a, b } => {
                for (r, y) in rows {
                    y.iter_mut().zip(row(a, r).iter().zip(row(b, r).iter().cycle())).for_each(|(y, (a, b))| *y = a * b);
                }
            }
            Op::Route { scores, route } => rows.for_each(|(r, y)| route.choose(row(scores, r), y)),
            Op::Experts { x, route, weights } => {
                let (top_k, routed) = (shape.choices.unwrap_or(1), plan.shape(*x).choices.is_some());
                for (r, y) in rows {
                    let expert = weights[row(route, r / top_k)[r % top_k] as usize];
                    y.copy_from_slice(&variant.linear(expert, row(x, if routed { r } else { r / top_k })));
                }
            }
            Op::Combine { x, route } => {
                let top_k = plan.shape(*route).width / 2;
                for (r, y) in rows {
                    for (k, weight) in row(route, r)[top_k..].iter().enumerate() {
                        y.iter_mut().zip(row(x, r * top_k + k)).for_each(|(y, x)| *y += weight * x);
                    }
                }
            }
            Op::Gather { x } => rows.for_each(|(r, y)| y.copy_from_slice(row(x, step.outputs[r] as usize))),
            Op::Recall { .. } => {
                let rows = step.spans.iter().flat_map(|span| span.recalls..span.recalls + span.rows.len());
                out = rows.flat_map(|row| &self.carried[row * shape.width..][..shape.width]).copied().collect();
            }
        }
        out
    }
}

/// Sums in eight interleaved parts, which rounds less than one running sum and lets the compiler vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let parts = a.iter().zip(b).fold([0.0; 8], |sums: [f32; 8], (a, b)| std::array::from_fn(|i| sums[i] + a[i] * b[i]));
    parts.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

/// blr is multiplied factor by factor, since decoding one of its weights takes as many steps as its rank.
fn linear(matrix: &OpenMatrix, x: &[f32]) -> Vec<f32> {
    let by = |plane: &Plane, x: &[f32]| product(plane.rows(), plane.cols(), &|r, row| plane.decode_row(r, row), x);
    let terms = if let Form::Sum(terms) = matrix.form() { terms } else { Vec::new() };
    let paths = terms.iter().filter_map(|term| Some(by(&term.outer, &by(term.inner.as_ref()?, x))));
    let sum = paths.reduce(|sum, path| sum.iter().zip(path).map(|(a, b)| a + b).collect());
    sum.unwrap_or_else(|| product(matrix.rows(), matrix.cols(), &|r, row| matrix.decode_row(r, row), x))
}

fn product(rows: usize, width: usize, decode_row: &(dyn Fn(usize, &mut [f32]) + Sync), x: &[f32]) -> Vec<f32> {
    let count = x.len() / width;
    let mut transposed = vec![0.0; rows * count];
    transposed.par_chunks_mut(count.max(1)).enumerate().with_min_len(64).for_each_init(
        || vec![0.0; width],
        |weights, (r, y)| {
            decode_row(r, weights);
            y.iter_mut().zip(x.chunks(width)).for_each(|(y, x)| *y = dot(weights, x));
        },
    );
    (0..count).flat_map(|t| transposed.iter().skip(t).step_by(count).copied()).collect()
}

pub fn normalize(norm: &Norm, x: &[f32]) -> Vec<f32> {
    let mean = if norm.kind == NormKind::Layer { x.iter().sum::<f32>() / x.len() as f32 } else { 0.0 };
    let x: Vec<f32> = x.iter().map(|x| x - mean).collect();
    let scale = 1.0 / (dot(&x, &x) / x.len() as f32 + norm.epsilon).sqrt();
    (0..x.len()).map(|i| x[i] * scale * norm.gain[i] + norm.bias.as_ref().map_or(0.0, |bias| bias[i])).collect()
}

fn rotate(rope: &Rope, position: usize, head: &mut [f32]) {
    let half = rope.frequencies.len();
    for i in 0..half {
        let ((cos, sin), a, b) = (rope.turn(position as u32, i), head[i], head[i + half]);
        (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
    }
}

fn round_to_bytes(x: &[f32]) -> Vec<f32> {
    let unit = x.iter().fold(1e-30, |peak: f32, x| peak.max(x.abs())) / 127.0;
    x.iter().map(|x| (x / unit).round_ties_even() * unit).collect()
}

/// A page holds, for each position, all keys and then all values.
fn attend(attention: &Attention, [q, k, v]: [&[f32]; 3], step: &Step, cache: &mut Store, out: &mut [f32]) {
    let Attention { heads, kv_heads, head_dim, scale, window, softcap } = *attention;
    let width = kv_heads * head_dim;
    let offset = |position: usize| position % PAGE_TOKENS * 2 * width;
    for span in &step.spans {
        let table = step.table(span, window.is_some());
        for row in span.rows.clone() {
            let position = span.position_of(row);
            let page = cache.entry(table[position / PAGE_TOKENS]).or_insert_with(|| vec![0.0; PAGE_TOKENS * 2 * width]);
            page[offset(position)..][..width].copy_from_slice(&k[row * width..][..width]);
            page[offset(position) + width..][..width].copy_from_slice(&v[row * width..][..width]);
        }
        let (cache, first) = (&*cache, span.rows.start * heads);
        let out = &mut out[first * head_dim..span.rows.end * heads * head_dim];
        out.par_chunks_mut(head_dim).enumerate().for_each(|(i, y)| {
            let (position, kv_head) = (span.position + i / heads, i % heads / (heads / kv_heads));
            let entry = |p: usize| Some(&cache.get(&table[p / PAGE_TOKENS])?[offset(p) + kv_head * head_dim..]);
            let seen: Vec<&[f32]> = (attention.first_visible(position)..=position).filter_map(entry).collect();
            let score = |entry: &&[f32]| {
                let score = dot(&q[(first + i) * head_dim..][..head_dim], &entry[..head_dim]) * scale;
                softcap.map_or(score, |cap| cap * (score / cap).tanh())
            };
            let scores: Vec<f32> = seen.iter().map(score).collect();
            let max = scores.iter().copied().fold(f32::MIN, f32::max);
            let total: f32 = scores.iter().map(|score| (score - max).exp()).sum();
            for (score, entry) in scores.iter().zip(seen) {
                let weight = (score - max).exp() / total;
                y.iter_mut().zip(&entry[width..]).for_each(|(y, v)| *y += weight * v);
            }
        });
    }
}

/// Calls `advance(row, state, out)` for each row in turn, with its sequence's state of `size` numbers.
fn recur(
    step: &Step,
    states: &mut Store,
    size: usize,
    out: &mut [f32],
    advance: impl Fn(usize, &mut [f32], &mut [f32]),
) {
    let width = out.len() / step.tokens.len().max(1);
    for span in &step.spans {
        let mut state = states.remove(&span.slot).filter(|_| span.position > 0).unwrap_or_default();
        state.resize(size, 0.0);
        for (i, row) in span.rows.clone().enumerate() {
            advance(row, &mut state, &mut out[row * width..][..width]);
            states.extend(step.saves(span).get(i).map(|&slot| (slot, state.clone())));
        }
        states.insert(span.slot, state);
    }
}

/// `past` holds each channel's last `taps − 1` inputs, oldest first.
fn convolve(conv: &Conv, x: &[f32], past: &mut [f32], y: &mut [f32]) {
    let kept = conv.taps - 1;
    for (c, taps) in conv.weights.chunks(conv.taps).enumerate() {
        let past = &mut past[c * kept..][..kept];
        y[c] = dot(&taps[..kept], past) + taps[kept] * x[c];
        if kept > 0 {
            past.rotate_left(1);
            past[kept - 1] = x[c];
        }
    }
}

/// `state` is `[value_heads, value_dim, key_dim]`.
fn delta_rule(delta: &Delta, [qkv, a, b]: [&[f32]; 3], state: &mut [f32], y: &mut [f32]) {
    let Delta { key_heads, key_dim, value_dim, .. } = *delta;
    let unit = |head: usize, length: f32| {
        let x = &qkv[head * key_dim..][..key_dim];
        let scale = length / (dot(x, x) + Delta::EPSILON).sqrt();
        x.iter().map(|x| x * scale).collect::<Vec<f32>>()
    };
    for (h, (state, y)) in state.chunks_mut(value_dim * key_dim).zip(y.chunks_mut(value_dim)).enumerate() {
        let q = unit(delta.key_head(h), (key_dim as f32).sqrt().recip());
        let k = unit(key_heads + delta.key_head(h), 1.0);
        let v = &qkv[2 * key_heads * key_dim + h * value_dim..][..value_dim];
        let (decay, strength) = (delta.log_decay(h, a[h]).exp(), crate::Activation::Sigmoid.apply(b[h]));
        for ((s, y), v) in state.chunks_mut(key_dim).zip(y).zip(v) {
            s.iter_mut().for_each(|s| *s *= decay);
            let change = strength * (v - dot(s, &k));
            s.iter_mut().zip(&k).for_each(|(s, k)| *s += k * change);
            *y = dot(s, &q);
        }
    }
}
