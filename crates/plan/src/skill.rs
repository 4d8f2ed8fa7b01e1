//! A specialisation of a compiled plan: other weights in some of its ops, and low-rank terms added to others.

use crate::{Delta, Op, Plan, Result, Route, Value, WeightId, ensure, fuse, stage::Stage};
use lowbeam_codec::Matrix;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

/// The most skills that a device holds at once.
pub const SKILL_SLOTS: usize = 256;

#[derive(Debug)]
pub struct Skill {
    id: u64,
    plan: Plan,
    shared: usize,
    narrowed: HashSet<Value>,
    adapters: BTreeMap<WeightId, Adapter>,
}

/// A LoRA: `scale · up · down · x` is added to a matrix's product.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub down: Matrix,
    pub up: Matrix,
    pub scale: f32,
}

impl Adapter {
    pub fn rank(&self) -> usize {
        self.down.rows()
    }

    /// `down`, and `up` times the scale, row by row.
    pub fn values(&self) -> Result<[Vec<f32>; 2]> {
        let values = |matrix: &Matrix, scale: f32| {
            let mut values = vec![0.0; matrix.rows() * matrix.cols()];
            matrix.open()?.take_rows(0, &mut values);
            values.iter_mut().for_each(|value| *value *= scale);
            let finite = values.iter().all(|value| value.is_finite());
            ensure!(finite, "tensor {} holds a NaN or an infinity: save the adapter again", matrix.name());
            Ok(values)
        };
        Ok([values(&self.down, 1.0)?, values(&self.up, self.scale)?])
    }
}

impl Skill {
    /// `changed` has the base's ops, none of them wider. The adapters go by the base's ids, and apply to products only.
    pub fn new(base: &Plan, changed: &Plan, adapters: BTreeMap<WeightId, Adapter>) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(1);
        const OTHER: &str =
            "the skill changes the model's structure or settings, and not only its weights: run it as a model";
        ensure!(changed.output() == base.output(), "{OTHER}");
        let (mut plan, mut added) = (base.clone(), HashMap::new());
        for (at, new) in changed.nodes()[..=base.output().0].iter().enumerate() {
            let (old, mut node) = (&base.nodes()[at], new.clone());
            ensure!(alike(&old.op, &new.op) && new.shape.width <= old.shape.width, "{OTHER}");
            if let Op::Rope { .. } = old.op {
                continue;
            }
            for (id, &shared) in node.op.weights_mut().iter_mut().zip(old.op.weights()) {
                let matrix = &changed.weights()[id.0];
                if matrix.is(&base.weights()[shared.0]) {
                    *id = shared;
                    continue;
                }
                let adapted = adapters.contains_key(&shared) && !matches!(old.op, Op::Embed { .. });
                ensure!(!adapted, "the skill both replaces and adapts {}: merge the two first", matrix.name());
                *id = *added.entry(*id).or_insert_with(|| plan.add_weight(matrix.clone()));
            }
            plan.nodes[at] = node;
        }
        for (id, Adapter { down, up, .. }) in &adapters {
            let matrix = &base.weights()[id.0];
            let fits = [down.cols(), up.cols(), up.rows()] == [matrix.cols(), down.rows(), matrix.rows()];
            ensure!(fits, "tensors {} and {} do not fit {}", down.name(), up.name(), matrix.name());
        }
        let values = (0..plan.nodes().len()).map(Value);
        let narrowed = values.filter(|&value| plan.shape(value) != base.shape(value)).collect();
        Ok(Self { narrowed, id: MADE.fetch_add(1, Ordering::Relaxed), plan, shared: base.weights().len(), adapters })
    }

    /// The same skill for a device that has this share of the base.
    pub fn within(&self, share: &Plan) -> Self {
        let plan = Plan { share: share.share.clone(), ..self.plan.clone() };
        let adapters = plan.held_weights().filter_map(|(id, _)| Some((id, self.adapters.get(&id)?.clone()))).collect();
        Self { plan, adapters, narrowed: self.narrowed.clone(), ..*self }
    }

    /// No other skill of this process has it, and it is never 0.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its weights are the base's, and then its own.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The number of the base's weights.
    pub fn shared(&self) -> usize {
        self.shared
    }

    pub fn adapters(&self) -> &BTreeMap<WeightId, Adapter> {
        &self.adapters
    }

    /// About what it takes on a device, with its adapters in f32.
    pub fn bytes(&self) -> usize {
        let of_adapter = |adapter: &Adapter| 4 * adapter.rank() * (adapter.down.cols() + adapter.up.rows());
        let own = self.plan.weights()[self.shared..].iter().map(Matrix::stored_bytes);
        own.chain(self.adapters.values().map(of_adapter)).sum()
    }

    /// Its stages that differ from the base's, by their numbers.
    pub fn stages<'a>(&self, base: impl Iterator<Item = &'a Stage>) -> Result<BTreeMap<usize, Stage>> {
        let stages = fuse(&self.plan)?.into_iter().zip(base).enumerate();
        let changed: Vec<_> = stages
            .filter(|(_, (new, old))| new != *old || new.outputs().iter().any(|out| self.narrowed.contains(out)))
            .filter(|(_, (new, _))| self.plan.holds(new.outputs()[0]))
            .collect();
        let alike =
            changed.iter().all(|(_, (new, old))| (new.inputs(), new.outputs()) == (old.inputs(), old.outputs()));
        ensure!(alike, "the skill narrows a layer too far to run beside its base: run it as a model");
        Ok(changed.into_iter().map(|(at, (new, _))| (at, new)).collect())
    }
}

/// Whether two ops differ only in their weights. Formats round a rotation's frequencies differently.
fn alike(old: &Op, new: &Op) -> bool {
    let near = |a: &f32, b: &f32| (a - b).abs() <= 1e-5 * a.abs();
    let settings = match (old, new) {
        (Op::Embed { index, scale, .. }, Op::Embed { index: by, scale: other, .. }) => {
            index == by && near(scale, other)
        }
        (Op::Norm { norm: a, .. }, Op::Norm { norm: b, .. }) => {
            (a.kind, a.epsilon, a.gain.len()) == (b.kind, b.epsilon, b.gain.len())
        }
        (Op::Rope { rope: a, .. }, Op::Rope { rope: b, .. }) => {
            let frequencies = a.frequencies.iter().zip(b.frequencies.iter()).all(|(a, b)| near(a, b));
            frequencies
                && near(&a.magnitude, &b.magnitude)
                && (a.head_dim, a.frequencies.len()) == (b.head_dim, b.frequencies.len())
        }
        (Op::Attention { attention: a, .. }, Op::Attention { attention: b, .. }) => a == b,
        (Op::Conv { conv: a, .. }, Op::Conv { conv: b, .. }) => (a.taps, a.weights.len()) == (b.taps, b.weights.len()),
        (Op::Delta { delta: a, .. }, Op::Delta { delta: b, .. }) => {
            *a == Delta { decay: a.decay.clone(), dt_bias: a.dt_bias.clone(), ..*b }
        }
        (Op::Activate { activation: a, .. }, Op::Activate { activation: b, .. }) => a == b,
        (Op::Route { route: a, .. }, Op::Route { route: b, .. }) => *a == Route { bias: a.bias.clone(), ..*b },
        _ => std::mem::discriminant(old) == std::mem::discriminant(new),
    };
    settings && (old.inputs(), old.weights().len()) == (new.inputs(), new.weights().len())
}

impl Plan {
    fn add_weight(&mut self, matrix: Matrix) -> WeightId {
        self.weights.push(matrix);
        WeightId(self.weights.len() - 1)
    }

    /// Gives one op a matrix of its own, and leaves any other reader of the old one alone.
    pub fn replace_weight(&mut self, at: Value, matrix: Matrix) -> Result<()> {
        let old = &self.weights[self.nodes[at.0].op.weights()[0].0];
        let (found, wanted) = ([matrix.rows(), matrix.cols()], [old.rows(), old.cols()]);
        ensure!(found == wanted, "tensor {} has shape {found:?}, but the base's is {wanted:?}", matrix.name());
        let id = self.add_weight(matrix);
        self.nodes[at.0].op.weights_mut()[0] = id;
        Ok(())
    }
}
