//! A skill is a specialisation of a compiled plan: other weights in some of its ops, and LoRA adapters on others.

use crate::{Op, Plan, Result, Value, WeightId, ensure, fuse, stage::Stage};
use lowbeam_codec::Matrix;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

/// The most skills that a device holds at once.
pub const SKILL_SLOTS: usize = 256;

const NOT_ONLY_WEIGHTS: &str =
    "the skill changes the model's structure or settings, and not only its weights: run it as a model";

#[derive(Debug)]
pub struct Skill {
    id: u64,
    plan: Plan,
    base_weight_count: usize,
    /// The values that are narrower than the base's, as in a pruned feed-forward network.
    narrowed: HashSet<Value>,
    adapters: BTreeMap<WeightId, Adapter>,
}

/// The LoRA adapter of one matrix: `scale · up · down · x` is added to the result of its matmul.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// LoRA's `A`, of `[rank, inputs]`.
    pub down: Matrix,
    /// LoRA's `B`, of `[outputs, rank]`.
    pub up: Matrix,
    pub scale: f32,
}

impl Adapter {
    pub fn rank(&self) -> usize {
        self.down.rows()
    }

    /// Decodes `down`, and `up` times the scale, each in row-major order.
    pub fn values(&self) -> Result<[Vec<f32>; 2]> {
        Ok([decode_scaled(&self.down, 1.0)?, decode_scaled(&self.up, self.scale)?])
    }

    /// The bytes that it takes in f32.
    fn bytes(&self) -> usize {
        size_of::<f32>() * self.rank() * (self.down.cols() + self.up.rows())
    }
}

fn decode_scaled(matrix: &Matrix, scale: f32) -> Result<Vec<f32>> {
    let mut values = vec![0.0; matrix.rows() * matrix.cols()];
    matrix.open()?.take_rows(0, &mut values);
    for value in &mut values {
        *value *= scale;
    }
    let is_finite = values.iter().all(|value| value.is_finite());
    ensure!(is_finite, "tensor {} holds a NaN or an infinity: save the adapter again", matrix.name());
    Ok(values)
}

impl Skill {
    /// `changed` must have the base's ops, none of them wider. `adapters` go by the base's ids, and apply only to
    /// matmuls.
    pub fn new(base: &Plan, changed: &Plan, adapters: BTreeMap<WeightId, Adapter>) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let plan = with_changed_weights(base, changed, &adapters)?;
        for (id, Adapter { down, up, .. }) in &adapters {
            let matrix = &base.weights()[id.0];
            let fits = down.cols() == matrix.cols() && up.cols() == down.rows() && up.rows() == matrix.rows();
            ensure!(fits, "tensors {} and {} do not fit {}", down.name(), up.name(), matrix.name());
        }
        let values = (0..plan.nodes().len()).map(Value);
        let narrowed = values.filter(|&value| plan.shape(value) != base.shape(value)).collect();
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { id, plan, base_weight_count: base.weights().len(), narrowed, adapters })
    }

    /// The same skill for a device that [holds](Plan::holding) only a part of the base.
    pub fn for_partition(&self, partition: &Plan) -> Self {
        let mut plan = self.plan.clone();
        plan.options.held_nodes = partition.options.held_nodes.clone();
        plan.options.memory_cap = partition.options.memory_cap;
        let adapters = plan.held_weights().filter_map(|(id, _)| Some((id, self.adapters.get(&id)?.clone()))).collect();
        Self { plan, adapters, narrowed: self.narrowed.clone(), ..*self }
    }

    /// No other skill of this process has the same id, and it is never 0.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The base's plan with the skill's weights in it. Its list of weights has the base's, and then the skill's own.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// How many of its plan's weights are the base's.
    pub fn base_weight_count(&self) -> usize {
        self.base_weight_count
    }

    pub fn adapters(&self) -> &BTreeMap<WeightId, Adapter> {
        &self.adapters
    }

    /// About what it takes on a device, with its adapters in f32.
    pub fn bytes(&self) -> usize {
        let own_weights = &self.plan.weights()[self.base_weight_count..];
        let weight_bytes: usize = own_weights.iter().map(Matrix::stored_bytes).sum();
        let adapter_bytes: usize = self.adapters.values().map(Adapter::bytes).sum();
        weight_bytes + adapter_bytes
    }

    /// The stages in which it differs from the base and which this device holds, by their indices.
    pub fn stages<'a>(&self, base_stages: impl Iterator<Item = &'a Stage>) -> Result<BTreeMap<usize, Stage>> {
        let mut changed = BTreeMap::new();
        for (index, (stage, base_stage)) in fuse(&self.plan).into_iter().zip(base_stages).enumerate() {
            let outputs = stage.outputs();
            let differs = stage != *base_stage || outputs.iter().any(|output| self.narrowed.contains(output));
            if differs && self.plan.holds(outputs[0]) {
                // Rows of the skill and of the base share buffers, so both must have been fused alike.
                let is_fused_alike = stage.inputs() == base_stage.inputs() && outputs == base_stage.outputs();
                ensure!(is_fused_alike, "the skill narrows a layer too far to run beside its base: run it as a model");
                changed.insert(index, stage);
            }
        }
        Ok(changed)
    }
}

/// The base's plan with the parameters of `changed`. Matrices that both have keep the base's ids, and so load once.
fn with_changed_weights(base: &Plan, changed: &Plan, adapters: &BTreeMap<WeightId, Adapter>) -> Result<Plan> {
    ensure!(changed.output() == base.output(), "{NOT_ONLY_WEIGHTS}");
    let mut plan = base.clone();
    let mut added_ids = HashMap::new();
    for (index, (old, new)) in base.nodes().iter().zip(changed.model_nodes()).enumerate() {
        ensure!(old.op.has_same_settings(&new.op) && new.shape.width <= old.shape.width, "{NOT_ONLY_WEIGHTS}");
        // The frequencies may differ in their last bits. Keeping the base's lets both share the cos and sin tables.
        if let Op::Rope { .. } = old.op {
            continue;
        }
        let mut node = new.clone();
        match (&old.op, &mut node.op) {
            (Op::SelectBlocks { indexer: base, .. }, Op::SelectBlocks { indexer, .. }) => {
                indexer.rope = base.rope.clone();
            }
            (Op::NgramEmbed { table: base }, Op::NgramEmbed { table }) => {
                ensure!(table.has_same_weights(base), "the skill changes the n-gram table: run it as a model");
            }
            _ => {}
        }
        for (id, &base_id) in node.op.weights_mut().iter_mut().zip(old.op.weights()) {
            let matrix = &changed.weights()[id.0];
            if matrix.is(&base.weights()[base_id.0]) {
                *id = base_id;
                continue;
            }
            let is_adapted = adapters.contains_key(&base_id) && old.op.is_matmul();
            ensure!(!is_adapted, "the skill both replaces and adapts {}: merge the two first", matrix.name());
            let info = &changed.weight_infos[id.0];
            *id = *added_ids.entry(*id).or_insert_with(|| plan.add_weight(matrix.clone(), info.clone()));
        }
        plan.nodes[index] = node;
    }
    Ok(plan)
}
