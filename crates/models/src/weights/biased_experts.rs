//! Experts that have biases, and the way in which gpt-oss's checkpoints pack them.

use super::{Channels, ExpertNames, Name, Projection, Purpose, Taken, TensorKey, VectorKind, Weights};
use super::{same_but_for_ones, source::missing_tensor, transposed_part};
use crate::Result;
use lowbeam_codec::{Codec, Matrix};
use lowbeam_error::ensure;
use lowbeam_plan::{Vector, WeightRole};

/// One matrix of every expert in a layer.
pub struct BiasedExperts {
    pub projections: Vec<Projection>,
    /// All their biases, as `[experts, rows]`.
    pub bias: Vector,
}

impl Weights<'_> {
    /// Like [`experts`](Self::experts), with the biases, which are packed if the matrices are.
    pub fn biased_experts(&mut self, names: ExpertNames, count: usize, shape: [usize; 2]) -> Result<BiasedExperts> {
        let rows = shape[0];
        let packed = self.stored_packing(names);
        let projections = self.experts(names, count, shape)?;
        let mut bias = Vec::new();
        if let Some(packed) = packed {
            bias.extend_from_slice(&self.decode(self.key(packed).bias(), VectorKind::Bias, &[count, rows])?);
        } else {
            for expert in 0..count {
                bias.extend_from_slice(&self.decode(self.bias_key(names, expert), VectorKind::Bias, &[rows])?);
            }
        }
        Ok(self.with_biases(names, projections, bias.into()))
    }

    /// `N` matrices of `[rows, columns]` for each of `count` experts, from the one tensor `packed`, in which the `N`
    /// take turns row by row. So do their biases.
    pub fn interleaved_experts<const N: usize>(
        &mut self,
        packed: Name,
        names: [ExpertNames; N],
        count: usize,
        [rows, columns]: [usize; 2],
    ) -> Result<[BiasedExperts; N]> {
        let matrices = self.unpack_experts(packed, count, [N * rows, columns])?;
        let all_biases = self.decode(self.key(packed).bias(), VectorKind::Bias, &[count, N * rows])?;
        let mut sides = Vec::new();
        for (side, names) in names.into_iter().enumerate() {
            let own_rows = |matrix: &Matrix| Ok(Taken::part(matrix.select_rows((side..N * rows).step_by(N))?));
            let projections = self.record_experts(names, matrices.iter().map(own_rows).collect::<Result<_>>()?)?;
            let bias = all_biases[side..].iter().step_by(N).copied().collect();
            sides.push(self.with_biases(names, projections, bias));
        }
        Ok(sides.try_into().unwrap_or_else(|_| unreachable!("there is a side for each name")))
    }

    /// Each expert's matrix of `[rows, columns]`. MXFP4 stores it so, and floats are stored transposed.
    fn unpack_experts(&mut self, packed: Name, count: usize, [rows, columns]: [usize; 2]) -> Result<Vec<Matrix>> {
        let name = self.layout.describe(self.key(packed));
        let shape = self.source.shape(&name).ok_or_else(|| missing_tensor(&name))?.to_vec();
        let tensor = self.source.take(&name, Purpose::Matrix(WeightRole::Projection), &shape)?;
        let codec = tensor.codec();
        ensure!(
            codec.is_float() || codec == Codec::Mxfp4,
            "tensor {name} is {codec}, in which the order of these experts is not known: use MXFP4 or floats"
        );
        let [stored_rows, stored_columns] = if codec.is_float() { [columns, rows] } else { [rows, columns] };
        let wanted = [count, stored_rows, stored_columns];
        ensure!(
            same_but_for_ones(&shape, &wanted) && shape.last() == wanted.last(),
            "tensor {name} has shape {shape:?}, but the config needs {wanted:?}: they are not of one model"
        );

        let all = tensor.matrix()?;
        let matrix_of = |expert: usize| {
            let stored = all.slice_rows(expert * stored_rows..(expert + 1) * stored_rows)?;
            if codec.is_float() { transposed_part(&stored) } else { Ok(stored) }
        };
        (0..count).map(matrix_of).collect()
    }

    fn bias_key(&self, names: ExpertNames, expert: usize) -> TensorKey {
        TensorKey { expert: Some(expert), ..self.key(names.single) }.bias()
    }

    /// Records each expert's bias in canonical form, which is a tensor of its own.
    fn with_biases(&mut self, names: ExpertNames, projections: Vec<Projection>, bias: Vector) -> BiasedExperts {
        for (expert, values) in bias.chunks(bias.len() / projections.len()).enumerate() {
            self.record_bias(self.bias_key(names, expert), Channels::Plain, values.into());
        }
        BiasedExperts { projections, bias }
    }
}
