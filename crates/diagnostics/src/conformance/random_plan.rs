//! Builds the plans of the cases, with seeded random inputs and parameters.
//!
//! All numbers come from one generator. So changing the order of a case's calls changes its numbers.

use fastrand::Rng;
use lowbeam_codec::{Codec, Form, InputTransform, Matrix, Tensor};
use lowbeam_plan::{Builder, Index, Norm, NormKind, Plan, Result, Value, Vector, WeightId};

const VOCABULARY: usize = 97;

/// Back ends that quantise activations to 8 bits have a scale for each group of so many.
const ACTIVATION_GROUP: usize = 32;

/// A plan under construction. Its inputs are random embedding tables, so a step's tokens decide their rows.
pub struct RandomPlan {
    pub builder: Builder,
    random: Rng,
}

impl RandomPlan {
    /// The plan whose "logits" are the value that `add_ops` returns.
    pub fn build(add_ops: impl Fn(&mut RandomPlan) -> Result<Value>) -> Result<Plan> {
        let mut plan = Self { builder: Builder::default(), random: Rng::with_seed(7) };
        let result = add_ops(&mut plan)?;
        let logits = plan.builder.gather(result)?;
        plan.builder.finish(logits)
    }

    /// Numbers that are uniform within `centre ± spread`.
    pub fn vector(&mut self, len: usize, centre: f32, spread: f32) -> Vector {
        (0..len).map(|_| centre + spread * (2.0 * self.random.f32() - 1.0)).collect()
    }

    pub fn norm(&mut self, kind: NormKind, len: usize) -> Norm {
        let bias = (kind == NormKind::Layer).then(|| self.vector(len, 0.0, 0.5));
        Norm { kind, weight: self.vector(len, 1.0, 0.5), bias, epsilon: 1e-5 }
    }

    pub fn matrix(&mut self, codec: Codec, rows: usize, cols: usize) -> Result<Matrix> {
        Tensor::random("weights", codec, rows, cols, self.random.u64(..))?.matrix()
    }

    pub fn weight(&mut self, codec: Codec, rows: usize, cols: usize) -> Result<WeightId> {
        let matrix = self.matrix(codec, rows, cols)?;
        Ok(self.builder.weight(matrix))
    }

    /// A random order of `width` inputs, with random signs and a Hadamard transform unless `block_len` is 1.
    pub fn transform(&mut self, width: usize, block_len: usize) -> Result<InputTransform> {
        let mut order: Vec<u32> = (0..width as u32).collect();
        self.random.shuffle(&mut order);
        let negated: Vec<bool> = (0..width).map(|_| block_len > 1 && self.random.bool()).collect();
        InputTransform::hadamard(order, Some(&negated), block_len)
    }

    /// Random signs and a Hadamard transform that keep the inputs' order, as in Bonsai 2.
    pub fn ordered_transform(&mut self, width: usize, block_len: usize) -> Result<InputTransform> {
        let negated: Vec<bool> = (0..width).map(|_| self.random.bool()).collect();
        InputTransform::hadamard((0..width as u32).collect(), Some(&negated), block_len)
    }

    pub fn weight_in_basis(
        &mut self,
        codec: Codec,
        rows: usize,
        cols: usize,
        transform: Option<&InputTransform>,
    ) -> Result<WeightId> {
        let mut tensor = Tensor::random("weights", codec, rows, cols, self.random.u64(..))?;
        if let Some(transform) = transform {
            tensor = tensor.with_input_transform(transform.clone())?;
        }
        Ok(self.builder.weight(tensor.matrix()?))
    }

    /// Projects `x` to `width` numbers by a new matrix.
    pub fn linear(&mut self, x: Value, codec: Codec, width: usize) -> Result<Value> {
        let weight = self.weight(codec, width, self.builder.shape(x).width)?;
        self.builder.linear(x, weight, None)
    }

    /// A value whose numbers are uniform within `±spread`.
    pub fn input(&mut self, width: usize, spread: f32) -> Result<Value> {
        let table = self.vector(VOCABULARY * width, 0.0, spread);
        self.embed(width, &table)
    }

    /// A value that quantisation to 8 bits leaves as it is, so that a back end and the reference multiply `matrix` by
    /// the same numbers. In some rows every code is ±127, which is where sums overflow.
    pub fn rounded_input(&mut self, matrix: &Matrix) -> Result<Value> {
        // A back end multiplies the activations by a matrix's column factors before it quantises them.
        let column_factors =
            if let Form::Plane(plane) = matrix.in_stored_basis().open()?.form() { plane.col_factors() } else { None };
        let width = matrix.cols();
        let mut table = Vec::new();
        for token in 0..VOCABULARY {
            for group_start in (0..width).step_by(ACTIVATION_GROUP) {
                let scale = 2f32.powi(self.random.i32(-8..-5));
                for column in group_start..width.min(group_start + ACTIVATION_GROUP) {
                    let code = match token % 16 {
                        0 => 127,
                        1 => -127,
                        // The greatest magnitude sets the group's scale.
                        _ if column == group_start => [127, -127][self.random.usize(..2)],
                        _ => self.random.i8(-127..),
                    };
                    let factor = column_factors.as_ref().map_or(1.0, |factors| factors[column]);
                    table.push(f32::from(code) * scale / factor);
                }
            }
        }
        self.embed(width, &table)
    }

    /// Looks each token up in a table of `[VOCABULARY, width]` numbers.
    fn embed(&mut self, width: usize, table: &[f32]) -> Result<Value> {
        let table = self.builder.weight(Tensor::from_f32("input", vec![VOCABULARY, width], table).matrix()?);
        self.builder.embed(table, Index::Token, 1.0)
    }
}
