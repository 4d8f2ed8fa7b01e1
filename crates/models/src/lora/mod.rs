//! Fits a LoRA adapter to a base model in any format, by the record of the base's weights.
//!
//! Formats fuse matrices and permute their rows in their own ways. So each pair is first cut to its matrix and put in
//! canonical order, and from there in the order of the base's plan.

mod bake;
mod file;
mod pair;

pub use bake::{bake, exact_enough};

use crate::blocks::ends::{LM_HEAD, TOKEN_EMBEDDING};
use crate::model::Model;
use crate::weights::{Channels, Container, Layer, MatrixRecord, Name, TensorKey};
use crate::{Error, Result};
use file::AdapterFile;
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;
use lowbeam_plan::{Adapter, Op, Plan, Section, Skill, Value, WeightRole};
use std::collections::BTreeMap;

/// An adapter that has been fitted to its base. It holds no file open.
pub struct Lora<'a> {
    base: &'a Model,
    /// The adapted matrices of the layers, each with its adapter in canonical order.
    adapters: Vec<(&'a MatrixRecord, Adapter)>,
    embedding: Table,
    lm_head: Table,
    /// What it knowingly leaves out, in words.
    pub skipped: Vec<String>,
}

/// What an adapter does to the token embedding or to the LM head. Changing either unties the two.
struct Table {
    canonical_name: String,
    /// The result of the op that reads the table.
    value: Value,
    /// This is the base's, unless the adapter replaces it.
    matrix: Matrix,
    is_replaced: bool,
    adapter: Option<Adapter>,
}

impl<'a> Lora<'a> {
    pub fn new(base: &'a Model, checkpoint: &Checkpoint) -> Result<Self> {
        let mut file = AdapterFile::new(checkpoint, base.origin.family)?;
        let mut adapters = Vec::new();
        for record in base.origin.weights.matrices().filter(|record| is_of_a_layer(record)) {
            if let Some(adapter) = read_adapter(&mut file, record)? {
                let order = record.channels.stored_order(&file.layout, channel_count(&adapter, record.channels));
                adapters.push((record, permute(adapter, record.channels, order.as_deref())?));
            }
        }
        let embedding_value = find_table_reader(&base.plan, Section::Embedding)?;
        let embedding = Table::new(&base.plan, embedding_value, TOKEN_EMBEDDING, &mut file)?;
        let head_value = find_table_reader(&base.plan, Section::LmHead)?;
        let lm_head = Table::new(&base.plan, head_value, LM_HEAD, &mut file)?;
        let skipped = file.finish()?;
        let adapts_any = !adapters.is_empty() || embedding.is_changed() || lm_head.is_changed();
        ensure!(adapts_any, "it adapts none of the base's matrices");
        Ok(Self { base, adapters, embedding, lm_head, skipped })
    }

    /// The skill that applies the adapter while the base runs.
    pub fn skill(&self) -> Result<Skill> {
        let base_plan = &self.base.plan;
        let base_layout = &self.base.origin.weights.layout;
        let mut adapters = BTreeMap::new();
        for (record, canonical) in &self.adapters {
            let order = record.channels.stored_order(base_layout, channel_count(canonical, record.channels));
            let inverse = order.map(|order| inverse_permutation(&order));
            let in_base_order = permute(canonical.clone(), record.channels, inverse.as_deref())?;
            for weight in &record.uses {
                let mut adapter = in_base_order.clone();
                if let Some(rows) = &weight.rows {
                    adapter.up = adapter.up.select_rows(rows.iter().copied())?;
                }
                adapters.insert(weight.id, adapter);
            }
        }

        // Only matmuls take adapters, and only those with the base's own matrices. Other changes are merged in.
        let mut plan = base_plan.clone();
        match &self.lm_head.adapter {
            Some(adapter) if !self.lm_head.is_replaced => {
                adapters.insert(base_plan.nodes()[self.lm_head.value.0].op.weights()[0], adapter.clone());
            }
            _ => self.lm_head.merge_into(&mut plan)?,
        }
        self.embedding.merge_into(&mut plan)?;
        // Decoding each adapter now finds any NaN before a request does.
        for adapter in adapters.values() {
            adapter.values()?;
        }
        Skill::new(base_plan, &plan, adapters)
    }

    /// For a CMF base, each tensor that the adapter changes, by name, with the matrix and any adapter to [`bake`] it
    /// from.
    pub fn changes(&self, base: &Checkpoint) -> Result<BTreeMap<String, (Matrix, Option<Adapter>)>> {
        let mut changes = BTreeMap::new();
        for (record, adapter) in &self.adapters {
            let name = record.matrix.name();
            ensure!(
                record.whole_tensor.is_some(),
                "the base stacks several matrices in {name}: convert it with `lowbeam convert` first"
            );
            changes.insert(name.into(), (record.matrix.clone(), Some(adapter.clone())));
        }
        for table in [&self.embedding, &self.lm_head] {
            // A tied head must keep the old embedding's values when the embedding changes.
            let is_untied = !base.tensors.contains_key(&table.canonical_name) && self.embedding.is_changed();
            if table.is_changed() || is_untied {
                changes.insert(table.canonical_name.clone(), (table.matrix.clone(), table.adapter.clone()));
            }
        }
        Ok(changes)
    }
}

impl Table {
    fn new(plan: &Plan, value: Value, name: Name, file: &mut AdapterFile) -> Result<Self> {
        let key = TensorKey::new(name, Layer::Model(0));
        let base_matrix = &plan.weights()[plan.nodes()[value.0].op.weights()[0].0];
        let shape = [base_matrix.rows(), base_matrix.cols()];
        let replacement = file.whole_table(key)?;
        let matrix = match &replacement {
            Some(tensor) => {
                let found = tensor.shape();
                ensure!(found == shape, "tensor {} has shape {found:?}, but the base's is {shape:?}", tensor.name());
                tensor.matrix()?
            }
            None => base_matrix.clone(),
        };
        let adapter = match file.pair(key)? {
            Some(pair) if name == TOKEN_EMBEDDING => Some(pair.transposed(file.is_gguf)?.whole(shape)?),
            Some(pair) => Some(pair.whole(shape)?),
            None => None,
        };
        Ok(Self { canonical_name: key.canonical_name(), value, matrix, is_replaced: replacement.is_some(), adapter })
    }

    fn is_changed(&self) -> bool {
        self.is_replaced || self.adapter.is_some()
    }

    /// Gives the op that reads the table a matrix with all changes merged in, if there are any.
    fn merge_into(&self, plan: &mut Plan) -> Result<()> {
        let matrix = match &self.adapter {
            Some(adapter) => {
                bake(self.matrix.name(), &self.matrix, Some(adapter), exact_enough(self.matrix.codec()))?.matrix()?
            }
            None if self.is_replaced => self.matrix.clone(),
            None => return Ok(()),
        };
        plan.replace_weight(self.value, matrix)
    }
}

/// Whether a matrix belongs to one of the model's layers, and not to its ends or to its MTP head.
fn is_of_a_layer(record: &MatrixRecord) -> bool {
    let is_table = record.role.is_vocabulary_table()
        || matches!(record.role, WeightRole::PositionEmbedding | WeightRole::NgramEmbedding);
    !is_table && matches!(record.key.layer, Layer::Model(_))
}

/// The result of the first op of a section that reads the token embedding or the LM head.
fn find_table_reader(plan: &Plan, section: Section) -> Result<Value> {
    let reads_table = |op: &Op| op.weights().iter().any(|&id| plan.role(id).is_vocabulary_table());
    let index = plan.nodes().iter().position(|node| node.section == section && reads_table(&node.op));
    index.map(Value).ok_or_else(|| Error::new("the base has no token embedding or no LM head"))
}

/// The file's adapter for a matrix, in the file's order. Its pair may be that of a tensor which contains the matrix.
fn read_adapter(file: &mut AdapterFile, record: &MatrixRecord) -> Result<Option<Adapter>> {
    let shape = [record.matrix.rows(), record.matrix.cols()];
    if let Some(Container::Fused { key, rows, total_rows }) = &record.container
        && let Some(pair) = file.pair(*key)?
    {
        return pair.slice([*total_rows, shape[1]], rows.clone()).map(Some);
    }
    if let Some(Container::Interleaved { key, rows, total_rows }) = &record.container
        && let Some(pair) = file.pair(*key)?
    {
        return permute(pair.whole([*total_rows, shape[1]])?, Channels::Plain, Some(rows)).map(Some);
    }
    if let Some(Container::Head { key, rows, total_rows, is_transposed }) = &record.container
        && let Some(pair) = file.pair(*key)?
    {
        let columns = if *is_transposed { shape[0] } else { shape[1] };
        let adapter = pair.slice([*total_rows, columns], rows.clone())?;
        return if *is_transposed { transpose(adapter).map(Some) } else { Ok(Some(adapter)) };
    }
    if let (Some(Container::Experts { key }), Some(expert)) = (&record.container, record.key.expert)
        && let Some(pair) = file.pair(*key)?
    {
        return pair.of_expert(expert, shape).map(Some);
    }
    file.pair(record.key)?.map(|pair| pair.whole(shape)).transpose()
}

/// The adapter of a matrix's transpose.
fn transpose(Adapter { down, up, scale }: Adapter) -> Result<Adapter> {
    let transposed = |matrix: Matrix| Tensor::view(matrix.name().to_owned(), matrix, None)?.matrix()?.transposed();
    Ok(Adapter { down: transposed(up)?, up: transposed(down)?, scale })
}

/// The number of the channels that a layout may permute.
fn channel_count(adapter: &Adapter, channels: Channels) -> usize {
    if channels.are_columns() { adapter.down.cols() } else { adapter.up.rows() }
}

/// Makes channel `i` of the result channel `order[i]` of the adapter.
fn permute(mut adapter: Adapter, channels: Channels, order: Option<&[usize]>) -> Result<Adapter> {
    match order {
        Some(order) if channels.are_columns() => {
            let name = adapter.down.name().to_owned();
            adapter.down = Tensor::view(name, adapter.down, Some(order.into()))?.matrix()?;
        }
        Some(order) => adapter.up = adapter.up.select_rows(order.iter().copied())?,
        None => {}
    }
    Ok(adapter)
}

fn inverse_permutation(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (index, &position) in order.iter().enumerate() {
        inverse[position] = index;
    }
    inverse
}
