//! The weights of the model or of a skill, and matmuls with them.

use super::math::dot;
use crate::{NgramTable, Op, Plan, Result, Skill, Value, WeightId};
use lowbeam_codec::{Form, Matrix, OpenMatrix, Plane};
use rayon::prelude::*;
use std::{collections::HashMap, sync::Arc};

/// Fewer rows of a matrix than this are not worth a thread.
const ROWS_PER_TASK: usize = 64;

/// A plan with its matrices opened. They stay quantised, and a row is decoded each time that it is used.
pub struct LoadedPlan {
    pub plan: Plan,
    pub weights: Vec<Arc<OpenMatrix>>,
    /// The decoded `down` and `up` of each LoRA adapter, by the matrix that it adapts.
    adapters: HashMap<WeightId, [Vec<f32>; 2]>,
    /// The shards of each n-gram table, by the value that is looked up in it.
    ngram_shards: Arc<HashMap<Value, Vec<OpenMatrix>>>,
}

impl LoadedPlan {
    pub fn new(plan: &Plan) -> Result<Self> {
        let mut ngram_shards = HashMap::new();
        for (index, node) in plan.nodes().iter().enumerate() {
            if let Op::NgramEmbed { table } = &node.op {
                ngram_shards.insert(Value(index), table.shards.iter().map(Matrix::open).collect::<Result<_>>()?);
            }
        }
        Ok(Self { ngram_shards: Arc::new(ngram_shards), ..Self::extending(plan, Vec::new())? })
    }

    /// Loads a skill of this plan, which shares the matrices that it does not replace.
    pub fn with_skill(&self, skill: &Skill) -> Result<Self> {
        let mut loaded = Self::extending(skill.plan(), self.weights.clone())?;
        loaded.ngram_shards = self.ngram_shards.clone();
        for (&id, adapter) in skill.adapters() {
            loaded.adapters.insert(id, adapter.values()?);
        }
        Ok(loaded)
    }

    /// Opens those of the plan's matrices that come after `weights`.
    fn extending(plan: &Plan, mut weights: Vec<Arc<OpenMatrix>>) -> Result<Self> {
        for matrix in &plan.weights()[weights.len()..] {
            let id = WeightId(weights.len());
            weights.push(Arc::new(matrix.open()?));
            plan.report_loaded(id);
        }
        Ok(Self { plan: plan.clone(), weights, adapters: HashMap::new(), ngram_shards: Arc::default() })
    }

    /// Decodes a row of the n-gram table in which a value is looked up.
    pub fn ngram_row(&self, value: Value, table: &NgramTable, row: usize) -> Vec<f32> {
        let (shard, row) = table.locate(row);
        let shard = &self.ngram_shards[&value][shard];
        let mut weights = vec![0.0; shard.cols()];
        shard.decode_row(row, &mut weights);
        weights
    }

    /// Multiplies each row of `x` by a matrix, and adds the term of that matrix's LoRA adapter.
    pub fn linear(&self, id: WeightId, x: &[f32]) -> Vec<f32> {
        let matrix = &self.weights[id.0];
        let mut y = matmul(matrix, x);
        if let Some([down, up]) = self.adapters.get(&id) {
            for (x_row, y_row) in x.chunks(matrix.cols()).zip(y.chunks_mut(matrix.rows())) {
                let low_rank: Vec<f32> = down.chunks(x_row.len()).map(|down_row| dot(down_row, x_row)).collect();
                for (y, up_row) in y_row.iter_mut().zip(up.chunks(low_rank.len())) {
                    *y += dot(up_row, &low_rank);
                }
            }
        }
        y
    }
}

/// Multiplies `[tokens, inputs]` by a matrix of `[outputs, inputs]`.
fn matmul(matrix: &OpenMatrix, x: &[f32]) -> Vec<f32> {
    // blr is multiplied factor by factor, since decoding one of its weights takes as many steps as its rank.
    if !matrix.is_transformed()
        && let Form::Sum(terms) = matrix.form()
    {
        let paths = terms.iter().filter_map(|term| {
            let low_rank = matmul_by_plane(term.inner.as_ref()?, x);
            Some(matmul_by_plane(&term.outer, &low_rank))
        });
        if let Some(sum) = paths.reduce(|sum, path| sum.iter().zip(path).map(|(a, b)| a + b).collect()) {
            return sum;
        }
    }
    matmul_by_rows(matrix.rows(), matrix.cols(), &|row, out| matrix.decode_row(row, out), x)
}

fn matmul_by_plane(plane: &Plane, x: &[f32]) -> Vec<f32> {
    matmul_by_rows(plane.rows(), plane.cols(), &|row, out| plane.decode_row(row, out), x)
}

/// Decodes each row of a matrix once, and takes its dot product with every token.
fn matmul_by_rows(
    outputs: usize,
    inputs: usize,
    decode_row: &(dyn Fn(usize, &mut [f32]) + Sync),
    x: &[f32],
) -> Vec<f32> {
    let tokens = x.len() / inputs;
    // The results are first laid out as `[outputs, tokens]`, so that each thread writes a run of its own.
    let mut transposed = vec![0.0; outputs * tokens];
    transposed.par_chunks_mut(tokens.max(1)).enumerate().with_min_len(ROWS_PER_TASK).for_each_init(
        || vec![0.0; inputs],
        |weights, (output, results)| {
            decode_row(output, weights);
            for (result, x_row) in results.iter_mut().zip(x.chunks(inputs)) {
                *result = dot(weights, x_row);
            }
        },
    );
    (0..tokens).flat_map(|token| transposed.iter().skip(token).step_by(tokens).copied()).collect()
}
