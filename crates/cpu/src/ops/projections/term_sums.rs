//! The matmuls of matrices that are sums of terms. They are done before a stage's main pass, a term at a time, since
//! a term's rows may add to any of the outputs.

use crate::gemm::Lhs;
use crate::memory::{SharedSlice, grow_to, reserve};
use crate::simd::{LANES, Lanes, Simd};
use crate::threads::{Pool, task_range};
use crate::weights::{Arena, PackedMatrix, QuantizedActivations, SumTerm};
use std::ops::Range;

/// The results of all such matrices in a stage.
#[derive(Default)]
pub struct TermSums {
    /// For each matrix, `[row][tile]`.
    results: Vec<Lanes>,
    /// The vectors of `results` that are in use.
    reserved: usize,
    /// The results of one term, as `[tile][row]`.
    term_results: Vec<Lanes>,
    activations: QuantizedActivations,
}

impl TermSums {
    pub fn clear(&mut self) {
        self.reserved = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.reserved == 0
    }

    /// Reserves vectors for one matrix's results, and returns the index of the first.
    pub fn reserve(&mut self, len: usize) -> usize {
        reserve(&mut self.reserved, len)
    }

    pub fn results_from(&self, start: usize) -> &[Lanes] {
        &self.results[start..]
    }

    /// Multiplies `x` by the sum of some terms, into a range of the results that was reserved for them.
    pub fn multiply<S: Simd>(
        &mut self,
        simd: S,
        pool: &mut Pool,
        arena: &Arena,
        terms: &[SumTerm],
        x: Lhs,
        range: Range<usize>,
    ) {
        grow_to(&mut self.results, self.reserved)[range.clone()].fill([0.0; LANES]);
        for term in terms {
            self.multiply_term(simd, pool, arena, &term.matrix, x);
            let term_results = &self.term_results[..term.matrix.tile_count() * x.rows];
            let sums = self.results[range.clone()].as_flattened_mut();
            for (row, sums) in sums.chunks_mut(sums.len() / x.rows).enumerate() {
                let addends = term_results[row..].iter().step_by(x.rows).flatten();
                if let Some(outputs) = &term.rows {
                    for (&output, addend) in outputs.iter().zip(addends) {
                        sums[output as usize] += addend;
                    }
                } else {
                    for (sum, addend) in sums.iter_mut().zip(addends) {
                        *sum += addend;
                    }
                }
            }
        }
    }

    /// Fills `term_results`.
    fn multiply_term<S: Simd>(&mut self, simd: S, pool: &mut Pool, arena: &Arena, matrix: &PackedMatrix, x: Lhs) {
        self.activations.clear();
        let reservation = self.activations.reserve(matrix, x.rows);
        let writer = self.activations.writer();
        // SAFETY: each task has its own row.
        pool.run(x.rows, |_, row| unsafe { writer.write_row(simd, matrix, reservation, row, x.row(row, matrix.cols)) });

        let input = self.activations.input(reservation, x);
        let tile_count = matrix.tile_count();
        let tiles_per_task = matrix.tiles_per_task(arena, x.rows, pool.threads());
        let results = SharedSlice::new(grow_to(&mut self.term_results, tile_count * x.rows));
        pool.run(tile_count.div_ceil(tiles_per_task), |scratch, task| {
            let tiles = task_range(task, tiles_per_task, tile_count);
            // SAFETY: each task has its own tiles.
            let out = unsafe { results.slice_mut(tiles.start * x.rows, tiles.len() * x.rows) };
            matrix.multiply(simd, arena, tiles, input, &mut scratch.matmul, out);
        });
    }
}
