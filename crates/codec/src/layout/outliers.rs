//! The tables of f16 values that replace single weights in q1s and q1t. A table follows the blocks of all rows.

use super::bits::{half_at, u32_at};
use crate::{Result, ensure};
use half::f16;

/// The bytes of one outlier in q1s.
pub(crate) const Q1S_ENTRY_LEN: usize = 6;
/// The bytes of one outlier in q1t.
pub(crate) const Q1T_ENTRY_LEN: usize = 4;

pub(crate) struct Outlier {
    row: u32,
    pub col: u32,
    pub value: f16,
}

/// A matrix's outliers. They lie within its shape, are sorted by row and column, and have no place twice.
pub(crate) struct Outliers(Vec<Outlier>);

impl Outliers {
    /// q1s has a `u32` count. Each entry is then a `u32` index into the flattened matrix, and an f16.
    pub fn read_q1s(rows: usize, cols: usize, table: &[u8]) -> Result<Self> {
        const COUNT_LEN: usize = 4;
        ensure!(
            table.len() >= COUNT_LEN && table.len() - COUNT_LEN == u32_at(table, 0).saturating_mul(Q1S_ENTRY_LEN),
            "the outlier table has the wrong length"
        );
        let outliers = table[COUNT_LEN..].chunks_exact(Q1S_ENTRY_LEN).map(|entry| {
            let index = u32_at(entry, 0);
            Outlier { row: (index / cols) as u32, col: (index % cols) as u32, value: half_at(entry, 4) }
        });
        Self::new(rows, cols, outliers.collect())
    }

    /// q1t has the `u32` index of each row's first entry, and the number of all. Each entry is then a `u16` column and
    /// an f16.
    pub fn read_q1t(rows: usize, cols: usize, table: &[u8]) -> Result<Self> {
        let first_entry = |row: usize| u32_at(table, 4 * row);
        let index_len = 4 * (rows + 1);
        ensure!(
            table.len() >= index_len && table.len() - index_len == first_entry(rows).saturating_mul(Q1T_ENTRY_LEN),
            "the outlier table has the wrong length"
        );
        ensure!(
            first_entry(0) == 0 && (0..=rows).map(first_entry).is_sorted(),
            "the outlier table's rows are out of order"
        );
        let entries = table[index_len..].as_chunks::<Q1T_ENTRY_LEN>().0;
        let mut outliers = Vec::new();
        for row in 0..rows {
            for entry in &entries[first_entry(row)..first_entry(row + 1)] {
                let col = u16::from_le_bytes([entry[0], entry[1]]);
                outliers.push(Outlier { row: row as u32, col: col.into(), value: half_at(entry, 2) });
            }
        }
        Self::new(rows, cols, outliers)
    }

    fn new(rows: usize, cols: usize, mut outliers: Vec<Outlier>) -> Result<Self> {
        let are_inside = outliers.iter().all(|outlier| (outlier.row as usize) < rows && (outlier.col as usize) < cols);
        ensure!(are_inside, "an outlier lies outside the shape [{rows}, {cols}]");
        // Of two entries for one place, the later wins. The sort is stable, and `dedup` keeps the first.
        outliers.reverse();
        outliers.sort_by_key(|outlier| (outlier.row, outlier.col));
        outliers.dedup_by_key(|outlier| (outlier.row, outlier.col));
        Ok(Self(outliers))
    }

    pub fn of_row(&self, row: usize) -> impl Iterator<Item = &Outlier> {
        let first = self.0.partition_point(|outlier| (outlier.row as usize) < row);
        self.0[first..].iter().take_while(move |outlier| outlier.row as usize == row)
    }
}
