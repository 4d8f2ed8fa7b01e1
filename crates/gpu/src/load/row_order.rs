//! Sorts the rows of vbit matrices by the width of their codes, so that they take little more than their files' bytes.
//!
//! A kernel reads matrices of one width. So the sorted rows are cut into *bands*, and each band is packed as a matrix
//! of its own, at the width of its widest row. The `unsort` kernel puts the results back in order. A layer's experts
//! share their cuts, since they share their launches, but each has its own order and its own widths.

use crate::kernel::TILE_ROWS;
use lowbeam_codec::{Codec, Form, Matrix};
use lowbeam_plan::Result;
use rayon::prelude::*;
use std::cmp::Reverse;
use std::ops::Range;

/// The bands' codes and scales may take so many times the bytes that they do in the file.
pub const MAX_GROWTH: f64 = 1.05;
/// The cuts lie at multiples of the largest of these fractions of the rows that will do. Kernels are compiled for their
/// matrices' shapes, and so different layers can share them. With the last, the widths' steps add under 2.3%.
const SLICE_COUNTS: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

/// The order of the rows of a matrix, or of each of a layer's experts.
pub struct RowOrder {
    /// Ranges of the sorted rows, which cover them all. There are at least two.
    pub bands: Vec<Range<usize>>,
    /// For each expert, its rows from the widest to the narrowest.
    pub sorted_rows: Vec<Vec<u32>>,
}

impl RowOrder {
    /// There is none if the matrices are best packed whole, as all are but vbit.
    pub fn of(experts: &[&Matrix]) -> Result<Option<Self>> {
        if !experts.iter().any(|matrix| is_vbit(matrix.codec())) {
            return Ok(None);
        }
        let all_widths = experts.par_iter().map(|matrix| row_widths(matrix)).collect::<Result<Vec<_>>>()?;
        let mut sorted_rows = Vec::new();
        let mut sorted_widths = Vec::new();
        for widths in all_widths {
            let mut rows: Vec<u32> = (0..experts[0].rows() as u32).collect();
            if let Some(widths) = widths {
                rows.sort_by_key(|&row| Reverse(widths[row as usize]));
                sorted_widths.push(rows.iter().map(|&row| widths[row as usize]).collect());
            }
            sorted_rows.push(rows);
        }
        let bands = choose_bands(&sorted_widths);
        Ok((bands.len() > 1).then_some(Self { bands, sorted_rows }))
    }

    /// The place of each row among the sorted ones, as `[expert][row]`.
    pub fn positions(&self) -> Vec<u32> {
        let rows = self.sorted_rows[0].len();
        let mut positions = vec![0; self.sorted_rows.len() * rows];
        for (positions, sorted_rows) in positions.chunks_mut(rows).zip(&self.sorted_rows) {
            for (position, &row) in sorted_rows.iter().enumerate() {
                positions[row as usize] = position as u32;
            }
        }
        positions
    }
}

pub fn is_vbit(codec: Codec) -> bool {
    matches!(codec, Codec::Vbit | Codec::VbitRo)
}

/// The bits of each row's codes, if the matrix is vbit.
fn row_widths(matrix: &Matrix) -> Result<Option<Vec<u8>>> {
    if !is_vbit(matrix.codec()) {
        return Ok(None);
    }
    let open = matrix.in_stored_basis().open()?;
    let Form::Sum(terms) = open.form() else { return Ok(None) };
    // A term that lists no rows is the only one.
    let mut widths = vec![terms[0].outer.scheme().bits; matrix.rows()];
    for term in &terms {
        for &row in term.rows.iter().flatten() {
            widths[row as usize] = term.outer.scheme().bits;
        }
    }
    Ok(Some(widths))
}

/// `experts` has the widths of each one's rows, which descend.
fn choose_bands(experts: &[Vec<u8>]) -> Vec<Range<usize>> {
    // An f16 for each 32 weights adds half a bit to each.
    let weight_bits = |width: u8| f64::from(width) + 0.5;
    let file_bits: f64 = experts.iter().flatten().map(|&width| weight_bits(width)).sum();
    let mut bands = Vec::new();
    for slices in SLICE_COUNTS {
        bands = bands_of_slices(experts, slices);
        let mut packed_bits = 0.0;
        for widths in experts {
            packed_bits += bands.iter().map(|band| band.len() as f64 * weight_bits(widths[band.start])).sum::<f64>();
        }
        if packed_bits <= MAX_GROWTH * file_bits {
            break;
        }
    }
    bands
}

/// Cuts the rows into so many slices of whole tiles, and joins the neighbours that have the same width in every expert.
fn bands_of_slices(experts: &[Vec<u8>], slices: usize) -> Vec<Range<usize>> {
    let rows = experts[0].len();
    let slice_rows = rows.div_ceil(slices).next_multiple_of(TILE_ROWS);
    let mut bands: Vec<Range<usize>> = Vec::new();
    for start in (0..rows).step_by(slice_rows) {
        let end = rows.min(start + slice_rows);
        match bands.last_mut() {
            Some(band) if experts.iter().all(|widths| widths[band.start] == widths[start]) => band.end = end,
            _ => bands.push(start..end),
        }
    }
    bands
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sorted widths of a matrix, from each width and its number of rows.
    fn widths(runs: &[(u8, usize)]) -> Vec<u8> {
        runs.iter().flat_map(|&(width, rows)| vec![width; rows]).collect()
    }

    #[test]
    fn rows_of_nearly_one_width_stay_whole() {
        assert_eq!(choose_bands(&[widths(&[(5, 900), (4, 124)])]).len(), 1);
    }

    #[test]
    fn the_cuts_are_as_coarse_as_the_bytes_allow() {
        assert_eq!(choose_bands(&[widths(&[(5, 500), (4, 524)])]), [0..512, 512..1024]);
        assert_eq!(choose_bands(&[widths(&[(8, 1), (3, 1023)])]), [0..32, 32..1024]);
    }

    #[test]
    fn experts_share_their_cuts() {
        let experts = [widths(&[(8, 256), (3, 768)]), widths(&[(6, 768), (4, 256)])];
        assert_eq!(choose_bands(&experts), [0..256, 256..768, 768..1024]);
    }
}
