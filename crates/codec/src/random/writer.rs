//! Fills a random payload from front to back, one strip at a time and its rows in parallel.

use super::fill;
use crate::row_map::RowMap;
use fastrand::Rng;
use rayon::prelude::*;

const MIN_ROWS_PER_TASK: usize = 64;

pub(super) struct Writer<'a> {
    unwritten: &'a mut [u8],
    /// This changes with each strip.
    seed: u64,
}

impl<'a> Writer<'a> {
    pub fn new(payload: &'a mut [u8], seed: u64) -> Self {
        Self { unwritten: payload, seed }
    }

    pub fn append(&mut self, bytes: impl IntoIterator<Item = u8>) {
        for byte in bytes {
            self.take(1)[0] = byte;
        }
    }

    /// Appends 0 and then each partial sum, as `u32`.
    pub fn append_running_totals(&mut self, counts: impl Iterator<Item = usize>) {
        let mut total = 0u32;
        self.append(total.to_le_bytes());
        for count in counts {
            total = total.wrapping_add(count as u32);
            self.append(total.to_le_bytes());
        }
    }

    /// Appends `row_len` random bytes for each row.
    pub fn random_bytes(&mut self, rows: &RowMap, row_len: usize) {
        self.strip(rows, row_len, |_, rng, bytes| rng.fill(bytes));
    }

    /// Appends `row_len` bytes for each row, which are f16 of either sign and near `magnitude`.
    pub fn f16_scales(&mut self, rows: &RowMap, row_len: usize, magnitude: f32) {
        self.strip(rows, row_len, |_, rng, bytes| fill::f16_scales(rng, magnitude, bytes));
    }

    /// Appends `row_len` bytes for each row. `fill_row` gets the row, its generator and its bytes.
    pub fn strip(&mut self, rows: &RowMap, row_len: usize, fill_row: impl Fn(usize, &mut Rng, &mut [u8]) + Sync) {
        self.ragged_strip(rows, |_| row_len, fill_row);
    }

    /// Like [`strip`](Self::strip), for rows of different lengths.
    pub fn ragged_strip(
        &mut self,
        rows: &RowMap,
        row_len: impl Fn(usize) -> usize,
        fill_row: impl Fn(usize, &mut Rng, &mut [u8]) + Sync,
    ) {
        self.seed = Rng::with_seed(self.seed).u64(..);
        let seed = self.seed;
        let row_bytes: Vec<_> = rows.iter().map(|row| (row, self.take(row_len(row)))).collect();
        row_bytes.into_par_iter().with_min_len(MIN_ROWS_PER_TASK).for_each(|(row, bytes)| {
            fill_row(row, &mut row_generator(seed, row), bytes);
        });
    }

    fn take(&mut self, len: usize) -> &'a mut [u8] {
        self.unwritten.split_off_mut(..len).expect("the payload was sized for this")
    }
}

pub(super) fn row_generator(seed: u64, row: usize) -> Rng {
    Rng::with_seed(seed ^ Rng::with_seed(row as u64).u64(..))
}
