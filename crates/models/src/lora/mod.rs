//! LoRA adapters, fitted to a base in any format.
//!
//! Formats stack and reorder rows in their own ways. So each pair is first put in Hugging Face's order, which is CMF's,
//! and from there in that of the base's plan.

mod file;

use crate::{
    Error, Model, Result,
    spec::Spec,
    weights::{Layout, Part},
};
use file::{File, Pair};
use lowbeam_codec::{Codec, Encoder, Matrix, Tensor};
use lowbeam_format::Checkpoint;
use lowbeam_plan::{Adapter, Index, Op, Skill, Value, WeightId, ensure};
use std::collections::{BTreeMap, HashMap, hash_map::Entry};
use std::sync::Arc;

/// It holds no file open.
pub struct Lora<'a> {
    base: &'a Model,
    /// For whole matrices in Hugging Face's order. A query and its gate have the same one.
    adapters: BTreeMap<WeightId, Adapter>,
    embedding: Table,
    head: Table,
    /// What it knowingly leaves out, in words.
    pub skipped: Vec<String>,
}

/// An embedding or a head. An adapter unties the two.
struct Table {
    at: Value,
    /// The base's, unless the adapter has its own.
    matrix: Matrix,
    is_own: bool,
    adapter: Option<Adapter>,
}

impl<'a> Lora<'a> {
    pub fn new(base: &'a Model, checkpoint: &Checkpoint) -> Result<Self> {
        let (anatomy, plan) = (&base.anatomy, &base.plan);
        let mut file = File::new(checkpoint, anatomy.family)?;
        let (mut pairs, mut adapters) = (HashMap::new(), BTreeMap::new());
        for (id, &(layer, part)) in anatomy.parts.iter().enumerate() {
            let (part, matrix) = (if part == Part::QueryGate { Part::Query } else { part }, &plan.weights()[id]);
            let Some(places) = places(&anatomy.spec, part, matrix.rows()) else { continue };
            for (stored, first, all) in places {
                if let Entry::Vacant(place) = pairs.entry((layer, stored)) {
                    place.insert(file.pair(stored, layer)?);
                }
                let Some(pair) = &pairs[&(layer, stored)] else { continue };
                let rows =
                    if part == Part::Query && anatomy.spec.attention.gated { 2 * matrix.rows() } else { matrix.rows() };
                let adapter = match (stored, part) {
                    (Part::Experts(_), Part::Expert(expert, _)) => pair.of_expert(expert, [rows, matrix.cols()])?,
                    _ => pair.cut([all.unwrap_or(rows), matrix.cols()], first..first + rows)?,
                };
                let layout = if file.is_gguf { anatomy.family.gguf_layout() } else { crate::formats::hf::LAYOUT };
                adapters.insert(WeightId(id), reorder(adapter, &anatomy.spec, layout, part, false)?);
                break;
            }
        }
        let is_embedding = |op: &Op| matches!(op, Op::Embed { index: Index::Token, .. });
        let ops = || plan.nodes()[..=plan.output().0].iter().map(|node| &node.op);
        let ends = ops().position(is_embedding).zip(ops().rposition(|op| matches!(op, Op::Linear { .. })));
        let (embedding, head) = ends.expect("every model has an embedding and a head");
        let embedding = Table::new(base, Value(embedding), Part::Embedding, &mut file)?;
        let head = Table::new(base, Value(head), Part::Head, &mut file)?;
        let skipped = file.stored.finish_with(|tensors| {
            format!("{tensors} fits no matrix of the base: it is for another base, or is more than a LoRA; merge it with PEFT, and use `lowbeam skill create`")
        })?;
        let any =
            !adapters.is_empty() || [&embedding, &head].iter().any(|table| table.is_own || table.adapter.is_some());
        ensure!(any, "it adapts none of the base's matrices");
        Ok(Self { base, adapters, embedding, head, skipped })
    }

    pub fn skill(&self) -> Result<Skill> {
        let (base, anatomy) = (&self.base.plan, &self.base.anatomy);
        let (mut plan, mut adapters) = (base.clone(), BTreeMap::new());
        // The plan has undone any interleaving.
        let (spec, dim) = (&anatomy.spec, anatomy.spec.attention.head_dim);
        let layout = Layout { interleaved: false, ..spec.layout };
        for (&id, adapter) in &self.adapters {
            let (part, mut adapter) = (anatomy.parts[id.0].1, adapter.clone());
            if spec.attention.gated && matches!(part, Part::Query | Part::QueryGate) {
                let row = |i: usize| i / dim * 2 * dim + i % dim + if part == Part::Query { 0 } else { dim };
                adapter.up = adapter.up.select_rows((0..adapter.up.rows() / 2).map(row))?;
            }
            adapters.insert(id, reorder(adapter, spec, layout, part, true)?);
        }
        // Only products take adapters, and only those of the base's own matrices.
        let (head, codec) = (&self.head, |table: &Table| exact_enough(table.matrix.codec()));
        match head.adapter.clone().filter(|_| !head.is_own) {
            Some(adapter) => drop(adapters.insert(base.nodes()[head.at.0].op.weights()[0], adapter)),
            None => head.changed(codec(head))?.map_or(Ok(()), |matrix| plan.replace_weight(head.at, matrix))?,
        }
        let embedding = self.embedding.changed(codec(&self.embedding))?;
        embedding.map_or(Ok(()), |matrix| plan.replace_weight(self.embedding.at, matrix))?;
        adapters.values().try_for_each(|adapter| adapter.values().map(drop))?;
        Skill::new(base, &plan, adapters)
    }

    /// For a CMF base: each tensor that it changes, by name, and the matrix and any adapter to [`bake`] that from.
    pub fn changes(&self, base: &Checkpoint) -> Result<BTreeMap<String, (Matrix, Option<Adapter>)>> {
        let (plan, mut changes) = (&self.base.plan, BTreeMap::new());
        for (id, adapter) in &self.adapters {
            let name = plan.weights()[id.0].name();
            let whole = base.tensors[name].matrix()?;
            let alone = whole.rows() == adapter.up.rows();
            ensure!(alone, "the base stacks several matrices in {name}: convert it with `lowbeam convert` first");
            changes.insert(name.into(), (whole, Some(adapter.clone())));
        }
        let tables = [("model.embed_tokens.weight", &self.embedding), ("lm_head.weight", &self.head)];
        for (name, table) in tables {
            let untied = !base.tensors.contains_key(name) && changes.contains_key(tables[0].0);
            if table.is_own || table.adapter.is_some() || untied {
                changes.insert(name.into(), (table.matrix.clone(), table.adapter.clone()));
            }
        }
        Ok(changes)
    }
}

impl Table {
    fn new(base: &Model, at: Value, part: Part, file: &mut File) -> Result<Self> {
        let old = &base.plan.weights()[base.plan.nodes()[at.0].op.weights()[0].0];
        let (own, shape) = (file.table(part)?, [old.rows(), old.cols()]);
        if let Some(own) = &own {
            ensure!(
                own.shape() == shape,
                "tensor {} has shape {:?}, but the base's is {shape:?}",
                own.name(),
                own.shape()
            );
        }
        let adapter = file.pair(part, 0)?.map(|pair| match part {
            Part::Embedding => pair.turned(file.is_gguf)?.cut(shape, 0..shape[0]),
            _ => pair.cut(shape, 0..shape[0]),
        });
        let matrix = own.as_ref().map_or(Ok(old.clone()), Tensor::matrix)?;
        Ok(Self { at, matrix, is_own: own.is_some(), adapter: adapter.transpose()? })
    }

    fn changed(&self, codec: Codec) -> Result<Option<Matrix>> {
        match &self.adapter {
            Some(adapter) => Ok(Some(bake(self.matrix.name(), &self.matrix, Some(adapter), codec)?.matrix()?)),
            None => Ok(self.is_own.then(|| self.matrix.clone())),
        }
    }
}

impl Pair {
    /// Some rows of the adapter of a matrix of this shape.
    fn cut(&self, [rows, cols]: [usize; 2], own: std::ops::Range<usize>) -> Result<Adapter> {
        self.check(&[], [rows, cols])?;
        Ok(Adapter { down: self.down.matrix()?, up: self.up.matrix()?.slice_rows(own)?, scale: self.scale })
    }

    /// GGUF stacks the pairs of all experts.
    fn of_expert(&self, expert: usize, [rows, cols]: [usize; 2]) -> Result<Adapter> {
        let rank = self.check(&[self.up.shape()[0]], [rows, cols])?;
        let own = |tensor: &Tensor, rows: usize| tensor.matrix()?.slice_rows(expert * rows..(expert + 1) * rows);
        Ok(Adapter { down: own(&self.down, rank)?, up: own(&self.up, rows)?, scale: self.scale })
    }

    /// An embedding's pair adapts its transpose, except that GGUF has turned the first tensor already.
    fn turned(&self, is_gguf: bool) -> Result<Self> {
        let turn = |tensor: &Tensor| Tensor::view(tensor.name(), tensor.matrix()?.transposed()?, None);
        Ok(Self {
            down: turn(&self.up)?,
            up: if is_gguf { self.down.clone() } else { turn(&self.down)? },
            scale: self.scale,
        })
    }

    /// Returns the rank.
    fn check(&self, outer: &[usize], [rows, cols]: [usize; 2]) -> Result<usize> {
        let rank = self.up.shape().last().copied().unwrap_or(0);
        for (tensor, inner) in [(&self.down, [rank, cols]), (&self.up, [rows, rank])] {
            let (name, found, wanted) = (tensor.name(), tensor.shape(), [outer, &inner].concat());
            ensure!(
                found == wanted,
                "tensor {name} has shape {found:?}, but the base needs {wanted:?}: it is for another base"
            );
        }
        Ok(rank)
    }
}

/// Where an adapter may keep a part's pair: under which part, from which row on, and among how many if it is stacked.
fn places(spec: &Spec, part: Part, rows: usize) -> Option<Vec<(Part, usize, Option<usize>)>> {
    use Part::*;
    let attention = &spec.attention;
    let (queries, keys) = (
        (attention.heads * attention.head_dim) << usize::from(attention.gated),
        attention.kv_heads * attention.head_dim,
    );
    let stacked = |first: usize| Some(vec![(QueryKeyValue, first, Some(queries + 2 * keys)), (part, 0, None)]);
    match part {
        Query => stacked(0),
        Key => stacked(queries),
        Value => stacked(queries + rows),
        Expert(_, side) => Some(vec![(Experts(side), 0, None), (part, 0, None)]),
        Embedding | Positions | Head => None,
        _ => Some(vec![(part, 0, None)]),
    }
}

/// From a layout's order to Hugging Face's, or `back`.
fn reorder(mut adapter: Adapter, spec: &Spec, layout: Layout, part: Part, back: bool) -> Result<Adapter> {
    let len = if part == Part::DeltaOut { adapter.down.cols() } else { adapter.up.rows() };
    let Some(mut order) = layout.order(spec, part, len) else { return Ok(adapter) };
    if back {
        let mut inverse: Vec<usize> = (0..len).collect();
        inverse.sort_by_key(|&i| order[i]);
        order = inverse.into();
    }
    match part {
        Part::DeltaOut => {
            adapter.down = Tensor::view(adapter.down.name().to_owned(), adapter.down, Some(order))?.matrix()?
        }
        _ => adapter.up = adapter.up.select_rows(order.iter().copied())?,
    }
    Ok(adapter)
}

/// A codec that keeps a small change to a matrix. The matrix's own would round most of it away.
pub fn exact_enough(codec: Codec) -> Codec {
    if codec.is_float() { Codec::F32 } else { Codec::Q8TwoField }
}

/// A matrix with an adapter's term added in.
pub fn bake(name: &str, matrix: &Matrix, adapter: Option<&Adapter>, codec: Codec) -> Result<Tensor> {
    let (open, [down, up]) = (matrix.open()?, adapter.map(Adapter::values).transpose()?.unwrap_or_default());
    let (rows, cols, rank) = (matrix.rows(), matrix.cols(), adapter.map_or(0, Adapter::rank));
    let read = |first: usize, out: &mut [f32]| {
        open.take_rows(first, out);
        for (row, out) in (first..).zip(out.chunks_mut(cols)) {
            for (weight, down) in up[row * rank..].iter().zip(down.chunks(cols)) {
                out.iter_mut().zip(down).for_each(|(out, x)| *out += weight * x);
            }
        }
    };
    let bytes =
        Encoder::new(codec, rows, cols).encode(&read).map_err(|error| Error::new(format!("tensor {name}: {error}")))?;
    Ok(Tensor::new(name, codec, vec![rows, cols], Arc::new(bytes))?)
}
