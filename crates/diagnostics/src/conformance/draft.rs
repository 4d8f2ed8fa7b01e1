//! A plan under construction, with seeded random inputs and parameters.

use lowbeam_codec::{Codec, Form, Matrix, Tensor};
use lowbeam_plan::{Builder, Index, Norm, NormKind, Plan, Result, Value, Vector, WeightId};

const VOCABULARY: usize = 97;

pub struct Draft {
    pub plan: Builder,
    random: fastrand::Rng,
}

impl Draft {
    pub fn build(body: &dyn Fn(&mut Draft) -> Result<Value>) -> Result<Plan> {
        let mut draft = Self { plan: Builder::default(), random: fastrand::Rng::with_seed(7) };
        let result = body(&mut draft)?;
        let logits = draft.plan.gather(result)?;
        draft.plan.finish(logits)
    }

    /// Uniform within `centre ± spread`.
    pub fn vector(&mut self, len: usize, centre: f32, spread: f32) -> Vector {
        (0..len).map(|_| centre + spread * (2.0 * self.random.f32() - 1.0)).collect()
    }

    pub fn norm(&mut self, kind: NormKind, len: usize) -> Norm {
        let bias = (kind == NormKind::Layer).then(|| self.vector(len, 0.0, 0.5));
        Norm { kind, weight: self.vector(len, 1.0, 0.5), bias, epsilon: 1e-5 }
    }

    pub fn matrix(&mut self, codec: Codec, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(Tensor::random("weights", codec, rows, cols, self.random.u64(..))?.matrix()?)
    }

    pub fn weight(&mut self, codec: Codec, rows: usize, cols: usize) -> Result<WeightId> {
        let matrix = self.matrix(codec, rows, cols)?;
        Ok(self.plan.weight(matrix))
    }

    pub fn linear(&mut self, x: Value, codec: Codec, rows: usize) -> Result<Value> {
        let weight = self.weight(codec, rows, self.plan.shape(x).width)?;
        self.plan.linear(x, weight, None)
    }

    /// A value within `±spread`.
    pub fn input(&mut self, width: usize, spread: f32) -> Result<Value> {
        let values = self.vector(VOCABULARY * width, 0.0, spread);
        self.table(width, &values)
    }

    /// A value that rounding to 8 bits leaves as it is, so that a back end and the reference multiply `matrix` by the
    /// same numbers. In some rows every code is ±127, which is where sums overflow.
    pub fn rounded_input(&mut self, matrix: &Matrix) -> Result<Value> {
        let factors = if let Form::Plane(plane) = matrix.open()?.form() { plane.col_factors() } else { None };
        let (width, mut values) = (matrix.cols(), Vec::new());
        for token in 0..VOCABULARY {
            for first in (0..width).step_by(32) {
                let scale = 2f32.powi(self.random.i32(-8..-5));
                for column in first..width.min(first + 32) {
                    let code = match token % 16 {
                        0 => 127,
                        1 => -127,
                        _ if column == first => [127, -127][self.random.usize(..2)],
                        _ => self.random.i8(-127..),
                    };
                    values.push(f32::from(code) * scale / factors.as_ref().map_or(1.0, |factors| factors[column]));
                }
            }
        }
        self.table(width, &values)
    }

    fn table(&mut self, width: usize, values: &[f32]) -> Result<Value> {
        let table = self.plan.weight(Tensor::from_f32("input", vec![VOCABULARY, width], values).matrix()?);
        self.plan.embed(table, Index::Token, 1.0)
    }
}
