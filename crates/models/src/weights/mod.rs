//! Gives the blocks their weights. It hides how a file names, fuses, transposes and transforms them, checks every
//! shape, and records all that it hands out.

mod biased_experts;
mod head_matrices;
mod layout;
mod projection;
mod record;
mod source;
mod stored;

pub use biased_experts::BiasedExperts;
pub use head_matrices::HeadMatrixSpec;
pub use layout::{Channels, Layer, Layout, Name, TensorKey, ValueHeads};
pub use projection::{MatrixSpec, Projection};
pub use record::{Container, MatrixRecord, Parameter, Record, VectorKind, VectorRecord};
pub use source::{Purpose, Source, missing_tensor, same_but_for_ones};
pub use stored::Stored;

use crate::Result;
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_plan::{Builder, Vector, WeightId, WeightRole};
use record::WeightUse;
use std::sync::Arc;

/// The names of one matrix of every expert in a layer.
#[derive(Clone, Copy)]
pub struct ExpertNames {
    /// The name of one expert's matrix, where each has a tensor of its own.
    pub single: Name,
    /// The names of a tensor of `[experts, rows, columns]`. LoRA adapters use the first.
    pub packed: &'static [Name],
}

pub struct Weights<'a> {
    source: &'a mut dyn Source,
    pub layout: Layout,
    /// The layer whose tensors the names mean.
    pub layer: Layer,
    /// See [`Record::ties_embeddings`].
    pub ties_embeddings: bool,
    parameters: Vec<Parameter>,
}

impl<'a> Weights<'a> {
    pub fn new(source: &'a mut dyn Source, layout: Layout) -> Self {
        Self { source, layout, layer: Layer::Model(0), ties_embeddings: false, parameters: Vec::new() }
    }

    pub fn into_record(self) -> Record {
        let layout = Layout { interleaved_rope: false, ..self.layout };
        Record { layout, parameters: self.parameters, ties_embeddings: self.ties_embeddings }
    }

    /// The shape of a tensor that is stored and has not been taken yet.
    pub fn shape(&self, key: TensorKey) -> Option<&[usize]> {
        self.source.shape(&self.layout.name(key)?)
    }

    /// Whether the present layer stores a tensor.
    pub fn has(&self, name: Name) -> bool {
        self.shape(self.key(name)).is_some()
    }

    /// Whether any of so many layers stores a tensor.
    pub fn any_layer_has(&self, layers: usize, name: Name) -> bool {
        (0..layers).any(|layer| self.shape(TensorKey::new(name, Layer::Model(layer))).is_some())
    }

    /// Whether any of so many layers stores a bias for a tensor.
    pub fn any_layer_has_bias(&self, layers: usize, name: Name) -> bool {
        (0..layers).any(|layer| self.shape(TensorKey::new(name, Layer::Model(layer)).bias()).is_some())
    }

    /// Leaves out a tensor of the present layer that some files store and that the model never reads.
    pub fn discard(&mut self, name: Name) {
        let key = self.key(name);
        for name in [key, key.bias()].into_iter().filter_map(|key| self.layout.name(key)) {
            self.source.discard(&name);
        }
    }

    /// The size that the config gives or, if it gives none, the rows of a stored matrix, which may be at most `max`.
    pub fn given_or_rows(&self, given: Option<usize>, name: Name, max: usize) -> Result<usize> {
        given.map_or_else(|| self.dimension_from_end(self.key(name), 1, max), Ok)
    }

    /// The size that the config gives or, if it gives none, the columns of a stored matrix, which may be at most `max`.
    pub fn given_or_columns(&self, given: Option<usize>, name: Name, max: usize) -> Result<usize> {
        given.map_or_else(|| self.dimension_from_end(self.key(name), 0, max), Ok)
    }

    /// The columns of the experts' matrices, however they are stored. There may be at most `max`.
    pub fn expert_columns(&self, names: ExpertNames, max: usize) -> Result<usize> {
        let first_expert = TensorKey { expert: Some(0), ..self.key(names.single) };
        let key = self.stored_packing(names).map_or(first_expert, |packed| self.key(packed));
        self.dimension_from_end(key, 0, max)
    }

    /// A small tensor, decoded. It has `len` channels, and its values stay as the layout stores them.
    pub fn vector(&mut self, name: Name, kind: VectorKind, len: usize, channels: Channels) -> Result<Vector> {
        let key = self.key(name);
        let values = match kind {
            VectorKind::ConvKernel { taps } => self.decode(key, kind, &[len, taps])?,
            _ => self.decode(key, kind, &[len])?,
        };
        self.parameters.push(Parameter::Vector(VectorRecord { key, kind, channels, values: values.clone() }));
        Ok(values)
    }

    /// The factor of a norm, with the 1 added where the layout stores it less 1.
    pub fn norm_weight(&mut self, name: Name, len: usize) -> Result<Vector> {
        let stored = self.vector(name, VectorKind::NormWeight, len, Channels::Plain)?;
        Ok(if self.layout.zero_centered_norms { stored.iter().map(|weight| 1.0 + weight).collect() } else { stored })
    }

    /// The weight of a norm of so many groups of `len` numbers. Files store it as one row, or as a row for each group.
    pub fn grouped_norm_weight(&mut self, name: Name, groups: usize, len: usize) -> Result<Vector> {
        let key = self.key(name);
        let kind = VectorKind::PlainNormWeight;
        let shape: &[usize] = if self.shape(key) == Some(&[groups, len]) { &[groups, len] } else { &[groups * len] };
        let values = self.decode(key, kind, shape)?;
        let record = VectorRecord { key, kind, channels: Channels::Plain, values: values.clone() };
        self.parameters.push(Parameter::Vector(record));
        Ok(values)
    }

    /// The bias that goes with a norm's weight.
    pub fn norm_bias(&mut self, name: Name, len: usize) -> Result<Vector> {
        let key = self.key(name).bias();
        let values = self.decode(key, VectorKind::Bias, &[len])?;
        self.record_bias(key, Channels::Plain, values.clone());
        Ok(values)
    }

    /// `−exp(A_log)` for each head of a delta net or of Mamba-2.
    pub fn decay(&mut self, name: Name, heads: usize, channels: Channels) -> Result<Vector> {
        let stored = self.vector(name, VectorKind::Decay, heads, channels)?;
        let decay = if self.layout.log_decay { stored.iter().map(|log| -log.exp()).collect() } else { stored };
        ensure!(
            decay.iter().all(|rate| (f32::MIN..=0.0).contains(rate)),
            "tensor {} is not a rate of decay: download the model again",
            self.layout.describe(self.key(name))
        );
        Ok(decay)
    }

    /// A matrix that has a tensor of its own.
    pub fn projection(&mut self, spec: MatrixSpec) -> Result<Projection> {
        let taken = self.take_matrix(spec)?;
        self.record_matrix(spec, self.key(spec.name), taken, None)
    }

    /// One of the tensors into which a table is cut. Its name has its index where an expert's would be.
    pub fn shard(&mut self, spec: MatrixSpec, index: usize) -> Result<Matrix> {
        let key = TensorKey { expert: Some(index), ..self.key(spec.name) };
        let tensor = self.take_tensor(key, spec.role, &[spec.rows, spec.columns])?;
        let taken = Taken { matrix: tensor.matrix()?, bias: None, whole_tensor: Some(tensor) };
        Ok(self.record_matrix(spec, key, taken, None)?.matrix)
    }

    /// Takes a table of integers that follows from the config, if the file stores it, and refuses any other values.
    pub fn expect_integers(&mut self, name: Name, expected: &[u64]) -> Result<()> {
        let Some(name) = self.layout.name(self.key(name)) else { return Ok(()) };
        let is_expected = self.source.take_integers(&name).is_none_or(|stored| stored == expected);
        ensure!(is_expected, "tensor {name} does not hold what the config implies: they are not of one model");
        Ok(())
    }

    /// Projections of one input, whether the file stores them apart or, in this order, as the one tensor `fused`.
    pub fn fusable_projections<const N: usize>(
        &mut self,
        fused: Name,
        specs: [MatrixSpec; N],
    ) -> Result<[Projection; N]> {
        let total_rows = specs.iter().map(|spec| spec.rows).sum();
        let mut whole = None;
        if self.has(fused) {
            whole = Some(self.take_matrix(MatrixSpec { name: fused, rows: total_rows, ..specs[0] })?);
        }
        let mut projections = Vec::new();
        let mut first_row = 0;
        for spec in specs {
            let rows = first_row..first_row + spec.rows;
            first_row = rows.end;
            let taken = match &whole {
                Some(whole) => {
                    let bias = whole.bias.as_ref().map(|bias| bias[rows.clone()].into());
                    Taken { matrix: whole.matrix.slice_rows(rows.clone())?, bias, whole_tensor: None }
                }
                None => self.take_matrix(spec)?,
            };
            let container = Container::Fused { key: self.key(fused), rows, total_rows };
            projections.push(self.record_matrix(spec, self.key(spec.name), taken, Some(container))?);
        }
        Ok(projections.try_into().unwrap_or_else(|_| unreachable!("there is a projection for each spec")))
    }

    /// Two projections of one input with no biases, whether the file stores them apart or as the one tensor `fused`.
    /// Each comes with the rows that it has there.
    pub fn interleaved_projections(
        &mut self,
        fused: Name,
        [first, second]: [(MatrixSpec, Arc<[usize]>); 2],
    ) -> Result<[Projection; 2]> {
        let total_rows = first.0.rows + second.0.rows;
        let mut whole = None;
        if self.has(fused) {
            whole = Some(self.take_matrix(MatrixSpec { name: fused, rows: total_rows, ..first.0 })?.matrix);
        }
        let mut project = |(spec, rows): (MatrixSpec, Arc<[usize]>)| {
            let taken = match &whole {
                Some(whole) => Taken::part(whole.select_rows(rows.iter().copied())?),
                None => self.take_matrix(spec)?,
            };
            let container = Container::Interleaved { key: self.key(fused), rows, total_rows };
            self.record_matrix(spec, self.key(spec.name), taken, Some(container))
        };
        Ok([project(first)?, project(second)?])
    }

    /// One matrix of `[rows, columns]` for each of `count` experts, whether the file stores them apart or packed.
    pub fn experts(&mut self, names: ExpertNames, count: usize, shape: [usize; 2]) -> Result<Vec<Projection>> {
        let taken = self.take_experts(names, count, shape)?;
        self.record_experts(names, taken)
    }

    /// Two matrices of `[rows, columns]` for each of `count` experts. The file may also pack both as the one tensor
    /// `fused`, in which each expert has its first matrix and then its second.
    pub fn fusable_experts(
        &mut self,
        fused: Name,
        [first, second]: [ExpertNames; 2],
        count: usize,
        [rows, columns]: [usize; 2],
    ) -> Result<[Vec<Projection>; 2]> {
        if !self.has(fused) {
            return Ok([self.experts(first, count, [rows, columns])?, self.experts(second, count, [rows, columns])?]);
        }
        let pairs = self.take_packed(fused, count, [2 * rows, columns])?;
        let slices_from = |start: usize| -> Result<Vec<Taken>> {
            pairs.iter().map(|pair| Ok(Taken::part(pair.slice_rows(start..start + rows)?))).collect()
        };
        Ok([self.record_experts(first, slices_from(0)?)?, self.record_experts(second, slices_from(rows)?)?])
    }

    /// Adds a projection's matrix to a plan under its role and its canonical name, and records that use of it.
    pub fn register(&mut self, plan: &mut Builder, projection: &Projection) -> WeightId {
        let Parameter::Matrix(record) = &mut self.parameters[projection.parameter] else {
            unreachable!("a projection is made together with the record of its matrix");
        };
        let id = plan.named_weight(projection.matrix.clone(), record.role, &record.key.canonical_name());
        record.uses.push(WeightUse { id, rows: projection.rows.clone() });
        id
    }

    fn key(&self, name: Name) -> TensorKey {
        TensorKey::new(name, self.layer)
    }

    /// The name under which the present layer packs its experts, if it does.
    fn stored_packing(&self, names: ExpertNames) -> Option<Name> {
        names.packed.iter().copied().find(|&packed| self.has(packed))
    }

    /// A dimension of a stored tensor, where 0 is the last.
    fn dimension_from_end(&self, key: TensorKey, index: usize, max: usize) -> Result<usize> {
        let name = self.layout.describe(key);
        let shape = self.source.shape(&name).ok_or_else(|| missing_tensor(&name))?;
        let size = shape.iter().rev().nth(index).copied().unwrap_or(1);
        ensure!((1..=max).contains(&size), "tensor {name} has a dimension of {size}, which must be from 1 to {max}");
        Ok(size)
    }

    fn take_tensor(&mut self, key: TensorKey, role: WeightRole, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.source.take(&self.layout.describe(key), Purpose::Matrix(role), shape)?;
        let columns = tensor.matrix()?.cols();
        ensure!(Some(&columns) == shape.last(), "tensor {} must have shape {shape:?}", tensor.name());
        Ok(tensor)
    }

    fn take_experts(&mut self, names: ExpertNames, count: usize, [rows, columns]: [usize; 2]) -> Result<Vec<Taken>> {
        let mut taken = Vec::new();
        if let Some(packed) = self.stored_packing(names) {
            taken.extend(self.take_packed(packed, count, [rows, columns])?.into_iter().map(Taken::part));
        } else {
            for expert in 0..count {
                let key = TensorKey { expert: Some(expert), ..self.key(names.single) };
                let tensor = self.take_tensor(key, WeightRole::Projection, &[rows, columns])?;
                taken.push(Taken { matrix: tensor.matrix()?, bias: None, whole_tensor: Some(tensor) });
            }
        }
        Ok(taken)
    }

    /// Takes a tensor that packs a matrix of `[rows, columns]` for each expert, and undoes any transposition.
    fn take_packed(&mut self, name: Name, count: usize, [rows, columns]: [usize; 2]) -> Result<Vec<Matrix>> {
        let key = self.key(name);
        let is_transposed = self.layout.transposable_experts && self.shape(key) == Some(&[count, columns, rows]);
        let [stored_rows, stored_columns] = if is_transposed { [columns, rows] } else { [rows, columns] };
        let all = self.take_tensor(key, WeightRole::Projection, &[count, stored_rows, stored_columns])?.matrix()?;
        let experts = (0..count).map(|expert| all.slice_rows(expert * stored_rows..(expert + 1) * stored_rows));
        if !is_transposed {
            return experts.collect();
        }
        ensure!(
            rows != columns && all.codec().is_float(),
            "tensor {} may hold its experts transposed, and is square or quantised: run a GGUF of the model",
            all.name()
        );
        experts.map(|stored| transposed_part(&stored?)).collect()
    }

    /// Takes a matrix and its bias, and undoes any transposition. No layout transposes an embedding or the LM head.
    fn take_matrix(&mut self, spec: MatrixSpec) -> Result<Taken> {
        let key = self.key(spec.name);
        let is_table = spec.role.is_vocabulary_table() || spec.role == WeightRole::PositionEmbedding;
        let mut taken = if self.layout.transposed && !is_table {
            Taken::part(self.take_tensor(key, spec.role, &[spec.columns, spec.rows])?.matrix()?.transposed()?)
        } else {
            let tensor = self.take_tensor(key, spec.role, &[spec.rows, spec.columns])?;
            Taken { matrix: tensor.matrix()?, bias: None, whole_tensor: Some(tensor) }
        };
        if spec.has_bias {
            taken.bias = Some(self.decode(key.bias(), VectorKind::Bias, &[spec.rows])?);
        }
        Ok(taken)
    }

    fn decode(&mut self, key: TensorKey, kind: VectorKind, shape: &[usize]) -> Result<Vector> {
        let tensor = self.source.take(&self.layout.describe(key), Purpose::Vector(kind), shape)?;
        let values = tensor.to_f32()?;
        let is_finite = values.iter().all(|value| value.is_finite());
        ensure!(is_finite, "tensor {} holds a NaN or an infinity: download or convert the model again", tensor.name());
        Ok(values.into())
    }

    fn record_matrix(
        &mut self,
        spec: MatrixSpec,
        key: TensorKey,
        mut taken: Taken,
        container: Option<Container>,
    ) -> Result<Projection> {
        let MatrixSpec { role, channels, .. } = spec;
        // The plan's RoPE has one order of rows. Its delta rule takes either order of heads, so those stay as they are.
        if let Channels::RotaryRows { .. } = channels
            && let Some(order) = channels.stored_order(&self.layout, spec.rows)
        {
            let matrix = taken.matrix.select_rows(order.iter().copied())?;
            let bias = taken.bias.map(|bias| order.iter().map(|&row| bias[row]).collect());
            taken = Taken { matrix, bias, whole_tensor: None };
        }
        let Taken { matrix, bias, whole_tensor } = taken;
        let parameter = self.parameters.len();
        let record =
            MatrixRecord { key, role, channels, matrix: matrix.clone(), whole_tensor, container, uses: vec![] };
        self.parameters.push(Parameter::Matrix(record));
        if let Some(bias) = &bias {
            let bias_channels = if channels.are_columns() { Channels::Plain } else { channels };
            self.record_bias(key.bias(), bias_channels, bias.clone());
        }
        Ok(Projection { matrix, bias, parameter, rows: None })
    }

    fn record_experts(&mut self, names: ExpertNames, experts: Vec<Taken>) -> Result<Vec<Projection>> {
        let container = names.packed.first().map(|&packed| Container::Experts { key: self.key(packed) });
        let mut projections = Vec::new();
        for (expert, taken) in experts.into_iter().enumerate() {
            let spec = MatrixSpec::new(names.single, taken.matrix.rows(), taken.matrix.cols());
            let key = TensorKey { expert: Some(expert), ..self.key(names.single) };
            projections.push(self.record_matrix(spec, key, taken, container.clone())?);
        }
        Ok(projections)
    }

    fn record_bias(&mut self, key: TensorKey, channels: Channels, values: Vector) {
        self.parameters.push(Parameter::Vector(VectorRecord { key, kind: VectorKind::Bias, channels, values }));
    }
}

/// Only a whole tensor can be transposed. A view is one, in f32, from which the stored floats come back exactly.
fn transposed_part(part: &Matrix) -> Result<Matrix> {
    Tensor::view(part.name(), part.clone(), None)?.matrix()?.transposed()?.encode(part.codec())
}

/// A matrix that has been taken from the source, and is not in the record yet.
struct Taken {
    matrix: Matrix,
    bias: Option<Vector>,
    whole_tensor: Option<Tensor>,
}

impl Taken {
    /// A matrix with no bias that is not simply a tensor of the file.
    fn part(matrix: Matrix) -> Self {
        Self { matrix, bias: None, whole_tensor: None }
    }
}
