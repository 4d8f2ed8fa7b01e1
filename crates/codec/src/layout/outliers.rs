//! The tables of f16 values that replace single weights in q1s and q1t.

use super::bits::{half_at, u32_at};
use crate::{Result, ensure, float::widen};
use half::f16;

/// Row, column and value, in order, each place once.
pub(crate) struct Outliers(Vec<(u32, u32, f16)>);

impl Outliers {
    /// q1s: `u32 count`, then entries of `u32` index into the flattened matrix and value.
    pub fn flat(rows: usize, cols: usize, table: &[u8]) -> Result<Self> {
        ensure!(
            table.len() >= 4 && table.len() - 4 == u32_at(table, 0).saturating_mul(6),
            "the outlier table has the wrong length"
        );
        let entries = table[4..].chunks_exact(6).map(|entry| {
            let index = u32_at(entry, 0);
            ((index / cols) as u32, (index % cols) as u32, half_at(entry, 4))
        });
        Self::checked(rows, cols, entries.collect())
    }

    /// q1t: `u32 start[rows + 1]`, then entries of `u16` column and value.
    pub fn by_row(rows: usize, cols: usize, table: &[u8]) -> Result<Self> {
        let (start, head) = (|row: usize| u32_at(table, 4 * row), 4 * (rows + 1));
        ensure!(
            table.len() >= head && table.len() - head == start(rows).saturating_mul(4),
            "the outlier table has the wrong length"
        );
        ensure!(start(0) == 0 && (0..=rows).map(start).is_sorted(), "the outlier table's rows are out of order");
        let entries = (0..rows).flat_map(|row| {
            let entries = table[head..][4 * start(row)..4 * start(row + 1)].chunks_exact(4);
            entries.map(move |entry| (row as u32, u16::from_le_bytes([entry[0], entry[1]]).into(), half_at(entry, 2)))
        });
        Self::checked(rows, cols, entries.collect())
    }

    fn checked(rows: usize, cols: usize, mut entries: Vec<(u32, u32, f16)>) -> Result<Self> {
        let inside = entries.iter().all(|&(row, column, _)| (row as usize) < rows && (column as usize) < cols);
        ensure!(inside, "an outlier lies outside the shape [{rows}, {cols}]");
        // Of two entries for one place, the later wins.
        entries.reverse();
        entries.sort_by_key(|&(row, column, _)| (row, column));
        entries.dedup_by_key(|&mut (row, column, _)| (row, column));
        Ok(Outliers(entries))
    }

    /// Columns and values.
    pub fn of_row(&self, row: usize) -> impl Iterator<Item = (usize, f32)> {
        let start = self.0.partition_point(|entry| (entry.0 as usize) < row);
        let entries = self.0[start..].iter().take_while(move |entry| entry.0 as usize == row);
        entries.map(|&(_, column, value)| (column as usize, widen(value)))
    }
}
