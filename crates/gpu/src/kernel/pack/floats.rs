//! Packs any matrix as f16, with a power of two for each row.

use super::chunk::Share;
use super::matrix::{Packer, RowHeader, Scratch, Shape};
use super::range::{lifting_factor, peak};
use crate::kernel::layout::{LANE_COLUMNS, Layout};
use half::{f16, slice::HalfFloatSliceExt};
use lowbeam_codec::OpenMatrix;

pub fn packer(matrix: &OpenMatrix) -> Packer<'_> {
    let cols = matrix.cols();
    let shape = Shape::unpadded(matrix.rows(), cols);
    Packer::of_rows(Layout::FLOATS, shape, &[], move |Scratch { weights, halves, .. }, row_index, chunks| {
        // The row is padded with zeros to whole shares of a lane.
        weights.resize(cols.next_multiple_of(LANE_COLUMNS), 0.0);
        halves.resize(weights.len(), f16::ZERO);
        matrix.decode_row(row_index, &mut weights[..cols]);

        let factor = lifting_factor(peak(weights.iter().copied()), 15);
        weights[..cols].iter_mut().for_each(|weight| *weight *= factor);
        halves.convert_from_f32_slice(weights);
        for (group_index, group) in halves.as_chunks::<LANE_COLUMNS>().0.iter().enumerate() {
            let words: [u32; LANE_COLUMNS / 2] = bytemuck::cast(*group);
            Share::of(row_index, group_index, &Layout::FLOATS).write_words(chunks, words);
        }
        RowHeader { scale_factor: 0.0, ladder_step: 0.0, result_factor: factor.recip() }
    })
}
