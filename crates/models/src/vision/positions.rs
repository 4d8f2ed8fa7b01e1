//! The learned embeddings of the patches' positions. The host looks them up, since they depend on the image's shape.

use super::Size;
use crate::Result;
use lowbeam_codec::{Matrix, OpenMatrix};
use lowbeam_error::ensure;

#[derive(Clone)]
pub enum PositionEmbedding {
    /// A vector for each cell of a square grid, which is stretched over the image by bilinear interpolation.
    Grid { table: Matrix, side: usize },
    /// The sum of a vector for the row and one for the column.
    ByAxis { rows: Matrix, columns: Matrix },
}

impl PositionEmbedding {
    /// The vectors of these patches, each a row and a column in a `grid` of patches, one after another.
    pub fn embed(&self, grid: Size, patches: &[[usize; 2]]) -> Result<Vec<f32>> {
        let mut sums = Vec::new();
        match self {
            Self::Grid { table, side } => {
                let table = table.open()?;
                for &[row, column] in patches {
                    let mut terms = Vec::new();
                    for (table_row, row_weight) in neighbours(row, grid.height, *side) {
                        for (table_column, column_weight) in neighbours(column, grid.width, *side) {
                            terms.push((&table, table_row * side + table_column, row_weight * column_weight));
                        }
                    }
                    sums.extend(weighted_sum(&terms));
                }
            }
            Self::ByAxis { rows, columns } => {
                let limit = rows.rows();
                let fits = grid.width.max(grid.height) <= limit;
                ensure!(fits, "the image is over {limit} patches long, which the model has no positions for: crop it");
                let rows = rows.open()?;
                let columns = columns.open()?;
                for &[row, column] in patches {
                    sums.extend(weighted_sum(&[(&rows, row, 1.0), (&columns, column, 1.0)]));
                }
            }
        }
        Ok(sums)
    }
}

/// The two of a table's `side` cells between which one of `len` patches lies, with their weights. The ends align.
fn neighbours(index: usize, len: usize, side: usize) -> [(usize, f32); 2] {
    let place = (index * (side - 1)) as f32 / (len - 1).max(1) as f32;
    let before = place as usize;
    [(before, 1.0 - place.fract()), ((before + 1).min(side - 1), place.fract())]
}

/// Each term is a table, one of its rows and a weight. There is at least one.
fn weighted_sum(terms: &[(&OpenMatrix, usize, f32)]) -> Vec<f32> {
    let mut sum = vec![0.0; terms[0].0.cols()];
    let mut vector = sum.clone();
    for &(table, row, weight) in terms.iter().filter(|term| term.2 > 0.0) {
        table.decode_row(row, &mut vector);
        for (total, number) in sum.iter_mut().zip(&vector) {
            *total += weight * number;
        }
    }
    sum
}
