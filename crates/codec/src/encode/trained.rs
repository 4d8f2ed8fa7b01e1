//! Puts trained levels and scales back into a tensor's payload, which keeps its codec and its size.

use super::pack::{self, RoundedRow};
use crate::{
    BlrPath, Codec, Result, Tensor, ensure,
    float::{self, widen},
    in_tensor,
    layout::bits::half_at,
    strips::Strips,
    trainable::{Alphabet, PlaneValues, TrainablePlane, Training},
};
use half::f16;
use std::sync::Arc;

impl Tensor {
    /// This tensor with new values for the planes of [`to_trainable`](Self::to_trainable), in their order. Fixed levels
    /// are not read, and may be left empty. Scales are rounded to f16.
    pub fn with_trained(&self, planes: &[PlaneValues]) -> Result<Self> {
        let originals: Vec<TrainablePlane> = self.to_trainable()?.into_iter().flatten().collect();
        check(&originals, planes).map_err(|error| in_tensor(error, self.name()))?;
        let mut codec = self.codec();
        let mut payload = self.to_bytes()?;
        let original = &originals[0];
        let trained = &planes[0];
        match Training::of(self) {
            Training::Frozen => return Ok(self.clone()),
            Training::Blr => return Self::from_blr(self.name(), &Vec::from_iter(planes.chunks(2).map(to_blr_path))),
            Training::Vector => {
                // A bf16 would round away most of what was learned, and an f16 takes no more room.
                if codec == Codec::Bf16 && trained.levels.iter().all(|&value| fits_f16(value)) {
                    codec = Codec::F16;
                }
                float::encode(codec, &trained.levels, &mut payload);
            }
            Training::Ladder => {
                let (strips, _) = split_strips(codec, original, &mut payload);
                for (ladder, factor) in
                    strips.scales.chunks_mut(codec.strips(original.cols).scales).zip(&trained.scales)
                {
                    ensure!(*factor > 0.0, "tensor {}: a row's factor is not positive", self.name());
                    let log_start = widen(half_at(ladder, 0)) + factor.log2();
                    float::encode(Codec::F16, &[log_start], ladder);
                }
            }
            Training::Halves => store_halves(codec, original, trained, &mut payload),
        }
        let tensor = Self::new(self.name(), codec, self.shape().to_vec(), Arc::new(payload))?;
        match self.input_transform() {
            Some(transform) if tensor.input_transform().is_none() => tensor.with_input_transform(transform.clone()),
            _ => Ok(tensor),
        }
    }
}

fn check(originals: &[TrainablePlane], planes: &[PlaneValues]) -> Result<()> {
    ensure!(planes.len() == originals.len(), "it has {} planes, not {}", originals.len(), planes.len());
    for (TrainablePlane { alphabet, values, .. }, plane) in originals.iter().zip(planes) {
        ensure!(
            (*alphabet == Alphabet::Fixed || plane.levels.len() == values.levels.len())
                && plane.scales.len() == values.scales.len()
                && plane.col_factors.len() == values.col_factors.len(),
            "a trained plane has another shape than the stored one"
        );
        let is_level = |level: &f32| match alphabet {
            Alphabet::Fixed => true,
            Alphabet::Binary => level.abs() == 1.0,
            Alphabet::Ternary => level.abs() == 1.0 || *level == 0.0,
            Alphabet::Real => level.is_finite(),
        };
        ensure!(plane.levels.iter().all(is_level), "a trained level is not one that the codec has");
        let mut factors = plane.scales.iter().chain(&plane.col_factors);
        ensure!(factors.all(|&factor| fits_f16(factor)), "a trained scale is beyond the range of an f16");
    }
    Ok(())
}

fn fits_f16(value: f32) -> bool {
    f16::from_f32(value).is_finite()
}

/// `factors` has the outer plane and the inner one.
fn to_blr_path(factors: &[PlaneValues]) -> BlrPath {
    let signs = |plane: &PlaneValues| plane.levels.iter().map(|&level| level > 0.0).collect();
    let outer = &factors[0];
    let inner = &factors[1];
    BlrPath {
        h: outer.scales.clone(),
        u: signs(outer),
        l: inner.scales.clone(),
        v: signs(inner),
        g: inner.col_factors.clone(),
    }
}

/// The strips of all rows, and what follows them.
fn split_strips<'a>(
    codec: Codec,
    plane: &TrainablePlane,
    payload: &'a mut [u8],
) -> (Strips<&'a mut [u8]>, &'a mut [u8]) {
    let row_lens = codec.strips(plane.cols);
    let (main, rest) = payload.split_at_mut(plane.rows * row_lens.main);
    let (scales, rest) = rest.split_at_mut(plane.rows * row_lens.scales);
    let (tail, rest) = rest.split_at_mut(plane.rows * row_lens.tail);
    (Strips { main, scales, tail }, rest)
}

fn store_halves(codec: Codec, original: &TrainablePlane, trained: &PlaneValues, payload: &mut [u8]) {
    let (mut strips, after_strips) = split_strips(codec, original, payload);
    float::encode(Codec::F16, &trained.col_factors, after_strips);
    let has_fixed_levels = original.alphabet == Alphabet::Fixed;
    if has_fixed_levels && !strips.scales.is_empty() {
        return float::encode(Codec::F16, &trained.scales, strips.scales);
    }
    // The levels have changed, or lie among the scales, so each row is packed anew. q1s has the blocks of q1.
    let block_codec = if codec == Codec::Q1s { Codec::Q1 } else { codec };
    let levels = if has_fixed_levels { &original.values.levels } else { &trained.levels };
    let stored_scales: Vec<u16> = trained.scales.iter().map(|&scale| f16::from_f32(scale).to_bits()).collect();
    let blocks = stored_scales.len() / original.rows;
    for (levels, stored_scales) in levels.chunks(original.cols).zip(stored_scales.chunks(blocks)) {
        pack::row(block_codec, RoundedRow { levels, stored_scales }, strips.split_off(codec.strips(original.cols)));
    }
}
