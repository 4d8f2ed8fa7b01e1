//! A second engine made of a unit that only multiplies matrices in f16, such as a neural engine.
//!
//! Each row of weights is staged with a scale that takes it within ±1, and each row of activations is scaled so that no
//! sum of products can pass 2¹⁵. The host undoes both scales, and does all else in f32.

use crate::layers::weights_of;
use half::{f16, slice::HalfFloatSliceExt};
use lowbeam_codec::{Codec, OpenMatrix};
use lowbeam_plan::reference::normalize;
use lowbeam_plan::stage::{Elementwise, FusedProjections, Stage};
use lowbeam_plan::{
    Assistant, Backend, Capacity, Error, Executor, MatmulPrecision, Norm, Plan, Remedy, Result, Step, Ticket, Value,
    WeightId, ensure, fuse,
};
use rayon::prelude::*;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// How weights reach a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// In 128ths.
    Int8,
    F16,
}

impl Form {
    pub fn bytes(self) -> usize {
        if self == Self::Int8 { 1 } else { 2 }
    }
}

/// The sides and the form of `x · weightsᵀ`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sides {
    pub rows: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// Of the weights.
    pub form: Form,
}

pub trait Unit: Send + Sync {
    fn describe(&self) -> String;
    /// The narrowest that it takes.
    fn form(&self) -> Form;
    /// The most outputs, and inputs, of one product.
    fn longest_side(&self) -> usize;
    /// All three matrices lie row after row.
    fn multiply(&self, sides: Sides, x: &[f16], weights: &[u8], out: &mut [f16]) -> Result<()>;
}

pub struct HalfEngine(pub Arc<dyn Unit>);

impl Backend for HalfEngine {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn preferred_rows(&self) -> usize {
        crate::chunks::MOST_ROWS
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        match self.0.form() {
            Form::Int8 => MatmulPrecision::Int8,
            Form::F16 => MatmulPrecision::F16WithResult,
        }
    }

    fn compile(&self, _: &Plan, _: Capacity) -> Result<Box<dyn Executor>> {
        Err(Error::new(format!("{} cannot run a whole model", self.describe()))
            .with_remedies(&[Remedy::UseAsPrefillDevice]))
    }

    /// Experts get too few rows each for a bucket, and `blr` would have to be multiplied out.
    fn takes(&self, plan: &Plan, stage: &Stage) -> bool {
        let dense = weights_of(stage).all(|id| plan.weights()[id.0].codec() != Codec::Blr);
        dense && matches!(stage, Stage::Projections(FusedProjections { route: None, .. }) | Stage::Elementwise(_))
    }

    fn assist(&self, plan: &Plan, _: Capacity, blocks: &[Range<usize>]) -> Result<Assistant> {
        let (stages, unit, buffers) = (fuse(plan), self.0.clone(), Arc::<[Mutex<Buffer>; 2]>::default());
        let delicate = delicate(plan);
        // Only what is quantised already is rounded to int8.
        let form = |id: WeightId| {
            if delicate.contains(&id) || plan.weights()[id.0].codec().is_float() { Form::F16 } else { unit.form() }
        };
        let open = |block: &Range<usize>| -> Result<Vec<_>> {
            stages[block.clone()]
                .iter()
                .flat_map(weights_of)
                .map(|id| Ok((id, form(id), plan.weights()[id.0].open()?)))
                .collect()
        };
        let matrices = blocks.iter().map(open).collect::<Result<Vec<_>>>()?;
        let bytes = |(_, form, matrix): &(WeightId, Form, OpenMatrix)| form.bytes() * matrix.rows() * matrix.cols();
        plan.memory_left_after(2 * matrices.iter().map(|block| block.iter().map(bytes).sum()).max().unwrap_or(0))?;
        let machine = Machine {
            unit: unit.clone(),
            plan: plan.clone(),
            stages,
            blocks: blocks.into(),
            buffers: buffers.clone(),
            values: HashMap::new(),
        };
        let stage = move |block: usize| {
            lock(&buffers[block % 2]).stage(unit.as_ref(), &matrices[block]);
            Ok(())
        };
        Ok(Assistant { executor: Box::new(machine), stage: Box::new(stage) })
    }
}

/// The matrices whose errors are magnified, by a choice of experts or by a recurrent state. They are never int8.
fn delicate(plan: &Plan) -> HashSet<WeightId> {
    (0..plan.weights().len()).map(WeightId).filter(|&id| plan.role(id).needs_precise_matmul()).collect()
}

fn lock(buffer: &Mutex<Buffer>) -> MutexGuard<'_, Buffer> {
    buffer.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Cuts a side into equal pieces that the unit takes.
fn pieces(side: usize, unit: &dyn Unit) -> impl Iterator<Item = Range<usize>> + use<> {
    let size = side.div_ceil(side.div_ceil(unit.longest_side()));
    (0..side).step_by(size).map(move |first| first..side.min(first + size))
}

/// One block's weights.
#[derive(Default)]
struct Buffer {
    /// In lines, for their alignment.
    numbers: Vec<[u64; 8]>,
    scales: Vec<f32>,
    pieces: HashMap<WeightId, Vec<Piece>>,
}

/// All rows of some columns of a matrix.
struct Piece {
    form: Form,
    columns: Range<usize>,
    bytes: Range<usize>,
    scales: Range<usize>,
}

impl Buffer {
    fn stage(&mut self, unit: &dyn Unit, matrices: &[(WeightId, Form, OpenMatrix)]) {
        let (mut bytes, mut scales) = (0..0usize, 0..0);
        self.pieces.clear();
        for &(id, form, ref matrix) in matrices {
            let mut own = Vec::new();
            for columns in pieces(matrix.cols(), unit) {
                let (start, row_bytes) = (bytes.end.next_multiple_of(64), columns.len() * form.bytes());
                (bytes, scales) = (start..start + matrix.rows() * row_bytes, scales.end..scales.end + matrix.rows());
                self.numbers.resize(self.numbers.len().max(bytes.end.div_ceil(64)), [0; 8]);
                self.scales.resize(self.scales.len().max(scales.end), 0.0);
                let rows =
                    bytemuck::cast_slice_mut::<_, u8>(&mut self.numbers)[bytes.clone()].par_chunks_mut(row_bytes);
                rows.zip(&mut self.scales[scales.clone()]).enumerate().for_each_init(
                    || vec![0.0; matrix.cols()],
                    |row, (number, (out, scale))| {
                        matrix.decode_row(number, row);
                        *scale = narrow(form, &mut row[columns.clone()], out);
                    },
                );
                own.push(Piece { form, columns, bytes: bytes.clone(), scales: scales.clone() });
            }
            self.pieces.insert(id, own);
        }
    }
}

/// Stores a row of weights, and returns its scale, which is not finite if a weight is not.
fn narrow(form: Form, row: &mut [f32], out: &mut [u8]) -> f32 {
    let peak = f32::from_bits(row.iter().map(|x| x.abs().to_bits()).fold(f32::MIN_POSITIVE.to_bits(), u32::max));
    if form == Form::Int8 {
        // Adding 1.5 · 2²³ leaves the nearest whole number in the low bits.
        out.iter_mut().zip(row).for_each(|(out, x)| *out = (*x / peak * 127.0 + 12_582_912.0).to_bits() as u8);
        return peak * (128.0 / 127.0);
    }
    let scale = peak.log2().ceil().exp2();
    row.iter_mut().for_each(|x| *x /= scale);
    bytemuck::cast_slice_mut::<_, f16>(out).convert_from_f32_slice(row);
    scale
}

/// The rows of `x · scale` in f16, and for each what undoes its scale.
fn rescale(x: &[f32], width: usize, columns: &Range<usize>) -> (Vec<f16>, Vec<f32>) {
    let mut halves = vec![f16::ZERO; x.len() / width * columns.len()];
    let undo =
        halves.par_chunks_mut(columns.len()).zip(x.par_chunks(width)).map_init(Vec::new, |scaled, (out, row)| {
            // By Cauchy and Schwarz, no sum of products with weights within ±1 passes this.
            let bound =
                (row[columns.clone()].iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() * columns.len() as f64).sqrt();
            let undo = (bound.log2().ceil() - 15.0).max(-100.0).exp2() as f32;
            scaled.clear();
            scaled.extend(row[columns.clone()].iter().map(|x| x / undo));
            out.convert_from_f32_slice(scaled);
            undo
        });
    let undo = undo.collect();
    (halves, undo)
}

struct Machine {
    unit: Arc<dyn Unit>,
    plan: Plan,
    stages: Vec<Stage>,
    blocks: Vec<Range<usize>>,
    buffers: Arc<[Mutex<Buffer>; 2]>,
    values: HashMap<Value, Vec<f32>>,
}

impl Machine {
    fn normalised(&self, x: Value, norm: &Option<Norm>) -> Vec<f32> {
        let mut y = self.values[&x].clone();
        if let Some(norm) = norm {
            y.par_chunks_mut(norm.weight.len()).for_each(|run| run.copy_from_slice(&normalize(norm, run)));
        }
        y
    }

    /// `activation(y + bias) · times + plus`, with one number of `times` for a row or for each column.
    fn finish(&mut self, mut y: Vec<f32>, bias: Option<&[f32]>, times: Option<&[f32]>, map: &Elementwise) {
        let (width, plus) = (self.plan.shape(map.out).width, map.plus.map(|plus| &self.values[&plus]));
        let (times, rows) = (times.or(map.times.map(|times| &self.values[&times][..])), y.len() / width);
        y.par_chunks_mut(width).enumerate().for_each(|(row, y)| {
            y.iter_mut().zip(bias.unwrap_or_default()).for_each(|(y, bias)| *y += bias);
            map.activation.into_iter().for_each(|own| y.iter_mut().for_each(|y| *y = own.apply(*y)));
            let factors = times.map_or(&[][..], |times| &times[row * (times.len() / rows)..][..times.len() / rows]);
            y.iter_mut().zip(factors.iter().cycle()).for_each(|(y, factor)| *y *= factor);
            y.iter_mut().zip(plus.map_or(&[][..], |plus| &plus[row * width..])).for_each(|(y, plus)| *y += plus);
        });
        self.values.insert(map.out, y);
    }

    fn stack(&mut self, stack: &FusedProjections, buffer: &Buffer) -> Result<()> {
        let (x, width, unit) =
            (self.normalised(stack.x, &stack.norm), self.plan.shape(stack.x).width, self.unit.clone());
        let inputs: Vec<_> = pieces(width, unit.as_ref()).map(|columns| rescale(&x, width, &columns)).collect();
        let product = |id: WeightId| -> Result<Vec<f32>> {
            let (rows, outputs) = (x.len() / width, buffer.pieces[&id][0].scales.len());
            let mut y = vec![0.0; rows * outputs];
            for (piece, (x, undo)) in buffer.pieces[&id].iter().zip(&inputs) {
                let weights = &bytemuck::cast_slice::<_, u8>(&buffer.numbers)[piece.bytes.clone()];
                for own in pieces(outputs, unit.as_ref()) {
                    let (sides, each) = (
                        Sides { rows, outputs: own.len(), inputs: piece.columns.len(), form: piece.form },
                        weights.len() / outputs,
                    );
                    let (mut out, scales) =
                        (vec![f16::ZERO; rows * own.len()], &buffer.scales[piece.scales.clone()][own.clone()]);
                    unit.multiply(sides, x, &weights[own.start * each..own.end * each], &mut out)?;
                    y.par_chunks_mut(outputs).zip(out.par_chunks(own.len())).zip(undo).for_each(|((y, out), undo)| {
                        let terms = out.to_f32_vec().into_iter().zip(scales).map(|(sum, scale)| sum * undo * scale);
                        y[own.clone()].iter_mut().zip(terms).for_each(|(y, term)| *y += term);
                    });
                }
            }
            Ok(y)
        };
        for own in &stack.projections {
            let up = own.up.as_ref().map(|up| product(up[0])).transpose()?;
            let map = Elementwise {
                x: stack.x,
                norm: None,
                activation: own.activation,
                times: None,
                plus: own.plus,
                out: own.out,
            };
            self.finish(product(own.weights[0])?, own.bias.as_deref(), up.as_deref(), &map);
        }
        Ok(())
    }
}

impl Executor for Machine {
    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.values.insert(value, numbers.to_vec());
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let block = self.blocks.iter().position(|block| *block == step.stages());
        let (block, buffers) = (block.ok_or(Error::new("this device runs only its own blocks"))?, self.buffers.clone());
        let (buffer, stages) = (lock(&buffers[block % 2]), self.stages[step.stages()].to_vec());
        let inputs: Vec<_> = stages.iter().flat_map(Stage::inputs).collect();
        self.values.retain(|value, _| inputs.contains(value));
        for stage in &stages {
            match stage {
                Stage::Projections(stack) => self.stack(stack, &buffer)?,
                Stage::Elementwise(map) => self.finish(self.normalised(map.x, &map.norm), None, None, map),
                _ => unreachable!("it takes no other"),
            }
        }
        Ok(Ticket(0))
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let own = self.values.remove(&value).unwrap_or_default();
        ensure!(own.len() == numbers.len(), "the last part has not left that value");
        numbers.copy_from_slice(&own);
        Ok(())
    }

    fn wait(&mut self, _: Ticket) -> Result<&[f32]> {
        Err(Error::new("this device makes no logits"))
    }
}
