//! Runs a block: the unit does its matmuls, and the host does its norms, activations and sums in f32.

use super::staging::{DoubleBuffer, StagedBlock};
use super::unit::{MatmulShape, MatmulUnit, cut_side};
use half::{f16, slice::HalfFloatSliceExt};
use lowbeam_plan::reference::normalize;
use lowbeam_plan::stage::{Elementwise, FusedProjections, Stage};
use lowbeam_plan::{Activation, Error, Executor, Norm, Plan, Result, Step, Ticket, Value, WeightId, ensure};
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub struct F16Executor {
    unit: Arc<dyn MatmulUnit>,
    plan: Plan,
    stages: Vec<Stage>,
    /// The ranges of stages that it can run.
    blocks: Vec<Range<usize>>,
    buffers: Arc<DoubleBuffer>,
    /// The values that have been written or made, and not yet read.
    values: HashMap<Value, Vec<f32>>,
    step_count: u64,
}

impl F16Executor {
    pub fn new(
        unit: Arc<dyn MatmulUnit>,
        plan: Plan,
        stages: Vec<Stage>,
        blocks: Vec<Range<usize>>,
        buffers: Arc<DoubleBuffer>,
    ) -> Self {
        Self { unit, plan, stages, blocks, buffers, values: HashMap::new(), step_count: 0 }
    }

    fn numbers(&self, value: Value) -> &[f32] {
        &self.values[&value]
    }

    /// A copy of a value, after the norm if there is one.
    fn normalised(&self, x: Value, norm: Option<&Norm>) -> Vec<f32> {
        let mut numbers = self.numbers(x).to_vec();
        if let Some(norm) = norm {
            numbers.par_chunks_mut(norm.weight.len()).for_each(|run| run.copy_from_slice(&normalize(norm, run)));
        }
        numbers
    }

    fn run_elementwise(&mut self, stage: &Elementwise) {
        let mut result = self.normalised(stage.x, stage.norm.as_ref());
        let epilogue = Epilogue {
            bias: None,
            activation: stage.activation,
            times: stage.times.map(|times| self.numbers(times)),
            plus: stage.plus.map(|plus| self.numbers(plus)),
        };
        epilogue.apply(&mut result, self.plan.shape(stage.out).width);
        if let Some(scale) = stage.scale {
            for y in &mut result {
                *y *= scale;
            }
        }
        self.values.insert(stage.out, result);
    }

    fn run_projections(&mut self, stage: &FusedProjections, weights: &StagedBlock) -> Result<()> {
        let x = self.normalised(stage.x, stage.norm.as_ref());
        let width = self.plan.shape(stage.x).width;
        let panel_columns = cut_side(width, self.unit.longest_side());
        let inputs: Vec<ScaledRows> = panel_columns.map(|columns| ScaledRows::new(&x, width, &columns)).collect();
        for projection in &stage.projections {
            let up = projection.up.as_ref().map(|up| self.matmul(&inputs, weights, up[0])).transpose()?;
            let mut result = self.matmul(&inputs, weights, projection.weights[0])?;
            let epilogue = Epilogue {
                bias: projection.bias.as_deref(),
                activation: projection.activation,
                times: up.as_deref(),
                plus: projection.plus.map(|plus| self.numbers(plus)),
            };
            epilogue.apply(&mut result, self.plan.shape(projection.out).width);
            self.values.insert(projection.out, result);
        }
        Ok(())
    }

    /// Multiplies a staged matrix by an input that is cut into the same columns as its panels. The unit does a piece at
    /// a time, and the host undoes the scales and adds the pieces up.
    fn matmul(&self, inputs: &[ScaledRows], block: &StagedBlock, id: WeightId) -> Result<Vec<f32>> {
        let rows = inputs[0].scales.len();
        let width = self.plan.weights()[id.0].rows();
        let mut result = vec![0.0; rows * width];
        for (panel, input) in block.panels(id).iter().zip(inputs) {
            for outputs in cut_side(width, self.unit.longest_side()) {
                let shape = MatmulShape {
                    rows,
                    outputs: outputs.len(),
                    inputs: panel.columns.len(),
                    weight_format: panel.format,
                };
                let mut sums = vec![f16::ZERO; rows * outputs.len()];
                self.unit.multiply(shape, &input.numbers, block.weights(panel, &outputs), &mut sums)?;

                let weight_scales = &block.scales(panel)[outputs.clone()];
                let result_rows = result.par_chunks_mut(width).zip(sums.par_chunks(outputs.len())).zip(&input.scales);
                result_rows.for_each(|((result_row, sums), input_scale)| {
                    let terms = sums.to_f32_vec().into_iter().zip(weight_scales);
                    for (total, (sum, weight_scale)) in result_row[outputs.clone()].iter_mut().zip(terms) {
                        *total += sum * input_scale * weight_scale;
                    }
                });
            }
        }
        Ok(result)
    }
}

impl Executor for F16Executor {
    fn write(&mut self, value: Value, numbers: &[f32]) -> Result<()> {
        self.values.insert(value, numbers.to_vec());
        Ok(())
    }

    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let block = self.blocks.iter().position(|block| *block == step.stages());
        let block = block.ok_or_else(|| Error::new("this device runs only its own blocks"))?;
        let buffers = self.buffers.clone();
        let weights = buffers.lock(block);
        let stages = self.stages[step.stages()].to_vec();

        // This frees what earlier blocks have left.
        let inputs: Vec<Value> = stages.iter().flat_map(Stage::inputs).collect();
        self.values.retain(|value, _| inputs.contains(value));
        for stage in &stages {
            match stage {
                Stage::Projections(projections) => self.run_projections(projections, &weights)?,
                Stage::Elementwise(elementwise) => self.run_elementwise(elementwise),
                _ => unreachable!("the back end takes no other kind of stage"),
            }
        }
        self.step_count += 1;
        Ok(Ticket(self.step_count))
    }

    fn read(&mut self, value: Value, numbers: &mut [f32]) -> Result<()> {
        let result = self.values.remove(&value).unwrap_or_default();
        ensure!(result.len() == numbers.len(), "the last step has not left that value");
        numbers.copy_from_slice(&result);
        Ok(())
    }

    fn wait(&mut self, _: Ticket) -> Result<&[f32]> {
        Err(Error::new("this device makes no logits"))
    }
}

/// Some columns of the activations in f16, with each row scaled so that no dot product can overflow.
struct ScaledRows {
    numbers: Vec<f16>,
    /// For each row, the power of two by which it was divided.
    scales: Vec<f32>,
}

impl ScaledRows {
    /// Dot products stay below 2 to this power, which is half of the range of f16.
    const MAX_SUM_EXPONENT: f64 = 15.0;
    /// This keeps the scale of a row of zeros from being 0.
    const MIN_SCALE_EXPONENT: f64 = -100.0;

    /// `x` has rows of `width` numbers.
    fn new(x: &[f32], width: usize, columns: &Range<usize>) -> Self {
        let mut numbers = vec![f16::ZERO; x.len() / width * columns.len()];
        let rows = numbers.par_chunks_mut(columns.len()).zip(x.par_chunks(width));
        let scales = rows.map_init(Vec::new, |scaled, (halves, row)| {
            let row = &row[columns.clone()];
            // By the Cauchy–Schwarz inequality, no dot product with weights within ±1 passes this.
            let bound = (row.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>() * row.len() as f64).sqrt();
            let scale = (bound.log2().ceil() - Self::MAX_SUM_EXPONENT).max(Self::MIN_SCALE_EXPONENT).exp2() as f32;
            scaled.clear();
            scaled.extend(row.iter().map(|number| number / scale));
            halves.convert_from_f32_slice(scaled);
            scale
        });
        let scales = scales.collect();
        Self { numbers, scales }
    }
}

/// `activation(x + bias) · times + plus`.
struct Epilogue<'a> {
    /// This is one row, which is added to every row.
    bias: Option<&'a [f32]>,
    activation: Option<Activation>,
    /// This has the shape of `x`, or one number for each row.
    times: Option<&'a [f32]>,
    plus: Option<&'a [f32]>,
}

impl Epilogue<'_> {
    fn apply(&self, x: &mut [f32], width: usize) {
        let row_count = x.len() / width;
        x.par_chunks_mut(width).enumerate().for_each(|(index, row)| {
            if let Some(bias) = self.bias {
                for (number, bias) in row.iter_mut().zip(bias) {
                    *number += bias;
                }
            }
            if let Some(activation) = self.activation {
                for number in row.iter_mut() {
                    *number = activation.apply(*number);
                }
            }
            if let Some(times) = self.times {
                let factors_per_row = times.len() / row_count;
                let factors = &times[index * factors_per_row..][..factors_per_row];
                for (run, factor) in row.chunks_mut(width / factors_per_row).zip(factors) {
                    for number in run {
                        *number *= factor;
                    }
                }
            }
            if let Some(plus) = self.plus {
                for (number, residual) in row.iter_mut().zip(&plus[index * width..]) {
                    *number += residual;
                }
            }
        });
    }
}
