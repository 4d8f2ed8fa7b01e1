//! The products of matrices that are sums of terms, made before a stack's main pass.

use super::Scratch;
use crate::gemm::Left;
use crate::memory::{Shared, grown};
use crate::pool::Pool;
use crate::simd::{Lanes, Simd};
use crate::weights::{Arena, Rounded, Term};
use std::ops::Range;

#[derive(Default)]
pub struct Sums {
    /// Whole tiles for each row.
    pub products: Vec<Lanes>,
    /// One term's results: for each tile, for each row.
    term: Vec<Lanes>,
    rounded: Rounded,
}

impl Sums {
    pub fn add<S: Simd>(
        &mut self,
        s: S,
        pool: &mut Pool<Scratch>,
        arena: &Arena,
        term: &Term,
        x: Left,
        at: Range<usize>,
    ) {
        let (Self { products, term: results, rounded }, tiles) = (self, &term.tiles);
        rounded.clear();
        let (slot, results) = (rounded.reserve(tiles, x.rows), grown(results, tiles.count() * x.rows));
        let (filling, shared) = (rounded.filling(), Shared::new(results));
        // SAFETY: each task has its own row.
        pool.run(x.rows, |_, row| unsafe { filling.row(s, tiles, slot, row, &x.data[row * x.stride..][..tiles.cols]) });
        let run = arena.tiles_a_task([tiles.count(), tiles.tile_bytes], x.rows, pool.threads());
        pool.run(tiles.count().div_ceil(run), |scratch, task| {
            let own = task * run..tiles.count().min((task + 1) * run);
            // SAFETY: each task has its own tiles.
            let out = unsafe { shared.part(own.start * x.rows, own.len() * x.rows) };
            tiles.multiply(s, arena, own, rounded.input(slot, x), &mut scratch.tile, out);
        });
        let products = products[at].as_flattened_mut();
        for (row, sum) in products.chunks_mut(products.len() / x.rows).enumerate() {
            let y = results[row..].iter().step_by(x.rows).flatten();
            match &term.rows {
                Some(rows) => rows.iter().zip(y).for_each(|(&row, y)| sum[row as usize] += y),
                None => sum.iter_mut().zip(y).for_each(|(sum, y)| *sum += y),
            }
        }
    }
}
