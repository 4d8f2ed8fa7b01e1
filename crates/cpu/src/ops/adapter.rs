//! What the LoRAs of a step's rows add to the products of a stack, made in two passes before its main one.

use super::Scratch;
use crate::gemm::{Left, Right, gemm};
use crate::memory::{Shared, grown};
use crate::pool::Pool;
use crate::simd::{LANES, Lanes, Simd};
use std::ops::Range;

/// The rows, and the tiles of results, that a task takes.
const TASK_ROWS: usize = 12;
const TASK_TILES: usize = 32;

/// Both matrices in tiles of 16 rows, as [`Right`] has them.
pub struct Adapter {
    rank: usize,
    cols: usize,
    down: Vec<Lanes>,
    up: Vec<Lanes>,
}

impl Adapter {
    pub fn new(adapter: &lowbeam_plan::Adapter) -> lowbeam_plan::Result<Self> {
        let (rank, cols, [down, up]) = (adapter.rank(), adapter.down.cols(), adapter.values()?);
        let tiled = |values: Vec<f32>, cols: usize| {
            let column = |tile: &[f32], k: usize| std::array::from_fn(|row| *tile.get(row * cols + k).unwrap_or(&0.0));
            values.chunks(LANES * cols).flat_map(|tile| (0..cols).map(|k| column(tile, k))).collect()
        };
        Ok(Self { rank, cols, down: tiled(down, cols), up: tiled(up, rank) })
    }
}

/// One adapter, for a few sorted rows that share it.
pub struct Job<'a> {
    pub adapter: &'a Adapter,
    /// Of the stack: see [`FusedProjections::sides`](lowbeam_plan::stage::FusedProjections::sides).
    pub side: usize,
    pub rows: Range<usize>,
}

impl Job<'_> {
    pub fn split(self) -> impl Iterator<Item = Self> {
        let firsts = self.rows.clone().step_by(TASK_ROWS);
        firsts.map(move |first| Job { rows: first..self.rows.end.min(first + TASK_ROWS), ..self })
    }
}

#[derive(Default)]
pub struct Addends {
    middles: Vec<Lanes>,
    /// For each job, for each task: its rows' tiles.
    results: Vec<Lanes>,
    /// For each side, for each sorted row: where its first tile is, and the rows of its job. Empty with no jobs.
    places: Vec<Option<(usize, usize)>>,
    rows: usize,
}

impl Addends {
    pub fn make<S: Simd>(&mut self, s: S, pool: &mut Pool<Scratch>, jobs: &[Job], sides: usize, x: Left) {
        self.places.clear();
        if jobs.is_empty() {
            return;
        }
        self.rows = x.rows;
        self.places.resize(sides * x.rows, None);
        // The first of each job's middles, results and tasks, and then the totals.
        let mut starts = vec![[0; 3]];
        for Job { adapter, side, rows } in jobs {
            let ([middle, result, task], tasks) =
                (starts[starts.len() - 1], (adapter.up.len() / adapter.rank).div_ceil(TASK_TILES));
            for (i, row) in rows.clone().enumerate() {
                self.places[side * x.rows + row] = Some((result + i * TASK_TILES, rows.len()));
            }
            let (middles, results) = (adapter.rank.div_ceil(LANES), tasks * TASK_TILES);
            starts.push([middle + rows.len() * middles, result + rows.len() * results, task + tasks]);
        }
        let [middles, results, tasks] = starts[jobs.len()];
        let shared = Shared::new(grown(&mut self.middles, middles));
        pool.run(jobs.len(), |_, job| {
            let (Job { adapter, rows, .. }, tiles) = (&jobs[job], jobs[job].adapter.rank.div_ceil(LANES));
            // SAFETY: each job has its own middles.
            let out = unsafe { shared.part(starts[job][0], rows.len() * tiles) };
            gemm(
                s,
                x.slice(rows),
                Right { data: &adapter.down, stride: adapter.cols, tiles },
                adapter.cols,
                out,
                tiles,
            );
        });
        let (middles, shared) = (&self.middles, Shared::new(grown(&mut self.results, results)));
        pool.run(tasks, |_, task| {
            let job = starts.partition_point(|start| start[2] <= task) - 1;
            let (Job { adapter: Adapter { rank, up, .. }, rows, .. }, [middle, result, first]) =
                (&jobs[job], starts[job]);
            let left =
                Left { data: middles[middle..].as_flattened(), stride: rank.next_multiple_of(LANES), rows: rows.len() };
            let (up, len) = (&up[(task - first) * TASK_TILES * rank..], rows.len() * TASK_TILES);
            // SAFETY: each task has its own results.
            let out = unsafe { shared.part(result + (task - first) * len, len) };
            gemm(
                s,
                left,
                Right { data: up, stride: *rank, tiles: TASK_TILES.min(up.len() / rank) },
                *rank,
                out,
                TASK_TILES,
            );
        });
    }

    /// Adds to products that lie tile after tile, each with these sorted rows.
    pub fn add(&self, side: usize, rows: &Range<usize>, tiles: Range<usize>, products: &mut [Lanes]) {
        let Some(places) = self.places.get(side * self.rows + rows.start..side * self.rows + rows.end) else { return };
        for (tile, products) in tiles.zip(products.chunks_mut(rows.len())) {
            for (product, place) in products.iter_mut().zip(places) {
                let Some((first, count)) = place else { continue };
                let addend = self.results[first + tile / TASK_TILES * count * TASK_TILES + tile % TASK_TILES];
                product.iter_mut().zip(addend).for_each(|(y, addend)| *y += addend);
            }
        }
    }
}
