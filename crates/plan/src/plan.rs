//! A model's compute graph: a list of ops over numbered values, and the record of what they are.

use crate::progress::LoadObserver;
use crate::weight::WeightInfo;
use crate::{CacheKind, Index, Op, Result, Rope, Shape, Sparsity, State, Value, Vector, WeightId, WeightRole, ensure};
use lowbeam_codec::Matrix;
use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

/// The part of a model that an op belongs to. Sections come in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Section {
    /// All before the first layer.
    #[default]
    Embedding,
    Layer(usize),
    /// The final norm and the LM head.
    LmHead,
    /// The multi-token prediction head.
    MtpHead,
}

/// An op, with the shape of its result and its place in the model.
#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub shape: Shape,
    pub section: Section,
}

/// The ends of a multi-token prediction (MTP) head: the ops after the model's logits, which make draft tokens. Only
/// drafting steps run them.
#[derive(Clone, Copy, Debug)]
pub struct MtpHead {
    /// The logits of the model itself, which is the last value before the head.
    pub model_logits: Value,
    /// The hidden state that the head starts from after a step of the model.
    pub model_hidden: Value,
    /// The hidden state that the head starts from after a step of its own.
    pub draft_hidden: Value,
}

/// Settings that change how a plan runs, and not what the model is.
#[derive(Clone, Debug, Default)]
pub(crate) struct RunOptions {
    pub int8_kv_cache: bool,
    pub unfused: bool,
    /// For each node, whether this device runs it. By default it runs all.
    pub held_nodes: Option<Arc<[bool]>>,
    /// The most bytes that the weights, the activations and the cache may take together on this device.
    pub memory_cap: Option<usize>,
    /// The matrices that this device leaves outside its own memory.
    pub offloaded_weights: Arc<BTreeSet<WeightId>>,
    /// The bytes in which the device keeps the most recent of the experts among those.
    pub expert_cache_bytes: usize,
    pub precompiles_kernels: bool,
    pub load_observer: Option<LoadObserver>,
}

/// A checked list of ops in running order, made by a [`Builder`](crate::Builder).
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) nodes: Vec<Node>,
    pub(crate) weights: Vec<Matrix>,
    /// This has an entry for each of `weights`.
    pub(crate) weight_infos: Vec<WeightInfo>,
    pub(crate) named_outputs: Vec<(Arc<str>, Value)>,
    pub(crate) mtp_head: Option<MtpHead>,
    pub(crate) options: RunOptions,
}

impl Plan {
    pub(crate) fn empty() -> Self {
        Self {
            nodes: Vec::new(),
            weights: Vec::new(),
            weight_infos: Vec::new(),
            named_outputs: Vec::new(),
            mtp_head: None,
            options: RunOptions::default(),
        }
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn shape(&self, value: Value) -> Shape {
        self.nodes[value.0].shape
    }

    pub fn section(&self, value: Value) -> Section {
        self.nodes[value.0].section
    }

    /// The number of the model's layers, without that of an MTP head.
    pub fn layer_count(&self) -> usize {
        let last_layer = self.nodes.iter().rev().find_map(|node| match node.section {
            Section::Layer(layer) => Some(layer),
            Section::Embedding | Section::LmHead | Section::MtpHead => None,
        });
        last_layer.map_or(0, |layer| layer + 1)
    }

    /// The value that [`Executor::wait`](crate::Executor::wait) returns, with a row for each of a step's outputs. For
    /// a language model it is the logits.
    pub fn output(&self) -> Value {
        self.logits(false)
    }

    /// The number of logits in a row.
    pub fn output_width(&self) -> usize {
        self.shape(self.output()).width
    }

    /// The logits of a step of the model, or of a drafting step.
    pub fn logits(&self, drafting: bool) -> Value {
        match self.mtp_head {
            Some(head) if !drafting => head.model_logits,
            _ => Value(self.nodes.len() - 1),
        }
    }

    /// The values that the host must [write](crate::Executor::write) before each step, beside the token ids.
    pub fn named_inputs(&self) -> impl Iterator<Item = (&str, Value)> {
        self.nodes.iter().enumerate().filter_map(|(index, node)| match &node.op {
            Op::Input { name } => Some((&**name, Value(index))),
            _ => None,
        })
    }

    /// The values that the host may [read](crate::Executor::read) after a step, beside the logits.
    pub fn named_outputs(&self) -> impl Iterator<Item = (&str, Value)> {
        self.named_outputs.iter().map(|(name, value)| (&**name, *value))
    }

    pub fn named_input(&self, name: &str) -> Option<Value> {
        self.named_inputs().find(|input| input.0 == name).map(|(_, value)| value)
    }

    pub fn named_output(&self, name: &str) -> Option<Value> {
        self.named_outputs().find(|output| output.0 == name).map(|(_, value)| value)
    }

    pub fn mtp_head(&self) -> Option<MtpHead> {
        self.mtp_head
    }

    /// Whether a step of the model, or a drafting step, computes the value.
    pub fn runs(&self, value: Value, drafting: bool) -> bool {
        let is_in_mtp_head = value > self.output();
        is_in_mtp_head == drafting
    }

    pub fn weights(&self) -> &[Matrix] {
        &self.weights
    }

    pub fn role(&self, weight: WeightId) -> WeightRole {
        self.weight_infos[weight.0].role
    }

    /// The name of a matrix's tensor in a converted file. [`Matrix::name`] is its name in the file that was read.
    pub fn canonical_name(&self, weight: WeightId) -> &str {
        &self.weight_infos[weight.0].canonical_name
    }

    /// Replaces each matrix by one of the same shape. This is how a model is quantised while it loads.
    pub fn map_weights(&mut self, mut map: impl FnMut(&Matrix, WeightRole) -> Result<Matrix>) -> Result<()> {
        for (weight, info) in self.weights.iter_mut().zip(&self.weight_infos) {
            let new = map(weight, info.role)?;
            ensure!(new.rows() == weight.rows() && new.cols() == weight.cols(), "{} changed shape", new.name());
            *weight = new;
        }
        Ok(())
    }

    /// Gives every op that has the RoPE `old` other frequencies for the same pairs.
    pub fn replace_frequencies(&mut self, old: &Rope, frequencies: &Vector) -> Result<()> {
        ensure!(frequencies.len() == old.frequencies.len(), "a RoPE cannot change its number of pairs");
        for node in &mut self.nodes {
            if let Op::Rope { rope, .. } = &mut node.op
                && rope == old
            {
                rope.frequencies = frequencies.clone();
            }
        }
        Ok(())
    }

    /// Gives the op that makes `value` a matrix of its own, and leaves any other reader of the old one alone.
    pub fn replace_weight(&mut self, value: Value, matrix: Matrix) -> Result<()> {
        let old_id = self.nodes[value.0].op.weights()[0];
        let old = &self.weights[old_id.0];
        let found = [matrix.rows(), matrix.cols()];
        let wanted = [old.rows(), old.cols()];
        ensure!(found == wanted, "tensor {} has shape {found:?}, but the base's is {wanted:?}", matrix.name());
        let new_id = self.add_weight(matrix, self.weight_infos[old_id.0].clone());
        self.nodes[value.0].op.weights_mut()[0] = new_id;
        Ok(())
    }

    pub(crate) fn add_weight(&mut self, matrix: Matrix, info: WeightInfo) -> WeightId {
        self.weights.push(matrix);
        self.weight_infos.push(info);
        WeightId(self.weights.len() - 1)
    }

    /// The rows of the smallest embedding that is looked up by `index`. This bounds the token ids, or the positions.
    pub fn table_rows(&self, index: Index) -> Option<usize> {
        let rows = self.held_ops().filter_map(|op| match *op {
            Op::Embed { table, index: used_index, .. } if used_index == index => Some(self.weights[table.0].rows()),
            _ => None,
        });
        rows.min()
    }

    /// The states that this device keeps, each with the first value whose op uses it. A shared KV cache comes once.
    pub fn states(&self) -> impl Iterator<Item = (Value, State)> {
        let mut seen_caches = HashSet::new();
        let held = (0..self.nodes.len()).map(Value).filter(|&value| self.holds(value));
        let states = held.filter_map(|value| Some((value, self.nodes[value.0].op.state()?)));
        states.filter(move |(_, state)| match state {
            State::KvCache(cache) => seen_caches.insert(cache.id),
            State::IndexKeys { .. } | State::ConvHistory { .. } | State::LinearAttention { .. } => true,
        })
    }

    /// Whether some layer attends to every position, and so needs full pages.
    pub fn has_full_attention(&self) -> bool {
        self.states().any(|(_, state)| state.kind() == CacheKind::Page)
    }

    /// The widest sliding window, if some layer has one and so needs window pages.
    pub fn window(&self) -> Option<usize> {
        let windows = self.states().filter_map(|(_, state)| match state {
            State::KvCache(cache) => cache.window,
            State::IndexKeys { .. } | State::ConvHistory { .. } | State::LinearAttention { .. } => None,
        });
        windows.max()
    }

    /// Whether some layer attends to later positions, so that a sequence cannot be cut into several steps.
    pub fn is_bidirectional(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Attention { attention, .. } if attention.bidirectional))
    }

    /// The sparsity of attention with this selection, if the value is one.
    pub fn sparsity_of(&self, selection: Value) -> Option<Sparsity> {
        let Op::SelectBlocks { indexer, .. } = &self.nodes[selection.0].op else { return None };
        Some(indexer.sparsity)
    }

    /// Whether a sequence has a recurrent state, which cannot be rolled back to an earlier position.
    pub fn is_recurrent(&self) -> bool {
        self.states().any(|(_, state)| state.kind() == CacheKind::Slot)
    }

    /// Quantises the KV cache to 8 bits: each key and value is rounded to whole 127ths of its greatest magnitude.
    pub fn with_int8_kv_cache(mut self, enabled: bool) -> Self {
        self.options.int8_kv_cache = enabled;
        self
    }

    pub fn has_int8_kv_cache(&self) -> bool {
        self.options.int8_kv_cache
    }

    /// Makes [`fuse`](crate::fuse) give every op a stage of its own. Tests use it to show that back ends need no
    /// fusion.
    pub fn unfused(mut self) -> Self {
        self.options.unfused = true;
        self
    }

    /// Whether this device runs the op that makes the value. See [`holding`](Self::holding).
    pub fn holds(&self, value: Value) -> bool {
        self.options.held_nodes.as_ref().is_none_or(|held| held[value.0])
    }

    /// The ops that this device runs.
    pub(crate) fn held_ops(&self) -> impl Iterator<Item = &Op> {
        self.nodes.iter().enumerate().filter(|&(index, _)| self.holds(Value(index))).map(|(_, node)| &node.op)
    }
}
