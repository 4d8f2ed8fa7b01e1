//! Random rows in the codecs that safetensors are repacked into.

use super::fill::{self, e4m3_of, signed_near, unit_scale_rms};
use crate::{Codec, E4M3_STEP, Zero, e4m3_is_nan, layout::repacked::RowParts};
use fastrand::Rng;
use half::f16;

/// The size of the stored scales. Each row's factor brings them to the size that is wanted.
const SCALE: f32 = 32.0;

pub(super) struct Recipe {
    codec: Codec,
    lens: RowParts<usize>,
    /// The typical factor of a row.
    factor: f32,
}

impl Recipe {
    pub fn new(codec: Codec, cols: usize, rms: f32) -> Self {
        let level_rms = unit_scale_rms(codec, codec.scheme().expect("repacked codecs have schemes"));
        let rms_without_factor = match codec {
            Codec::Fp8 => level_rms * E4M3_STEP,
            Codec::Fp8Block | Codec::Mxfp8 => level_rms * E4M3_STEP * SCALE,
            Codec::Nvfp4 => level_rms / 2.0 * SCALE,
            _ => level_rms * SCALE,
        };
        Self { codec, lens: RowParts::lens(codec, cols), factor: rms / rms_without_factor }
    }

    pub fn fill_row(&self, rng: &mut Rng, row: &mut [u8]) {
        let RowParts { factor, scales, zeros, codes } = self.lens.split_mut(row);
        factor.copy_from_slice(&signed_near(rng, self.factor).abs().to_le_bytes());
        match self.codec {
            Codec::Mxfp8 => scales.fill_with(|| fill::exponent(rng, SCALE / 2.0)),
            Codec::Nvfp4 => scales.fill_with(|| e4m3_of(signed_near(rng, SCALE).abs())),
            _ => fill::f16_scales(rng, SCALE, scales),
        }
        rng.fill(codes);
        match self.codec {
            Codec::Int(int) => fill_zeros(rng, int.zero(), int.bits(), scales, zeros),
            Codec::Nvfp4 => {}
            _ => {
                for code in codes {
                    *code -= u8::from(e4m3_is_nan(*code));
                }
            }
        }
    }
}

/// Puts each group's zero near the middle of its codes.
fn fill_zeros(rng: &mut Rng, zero: Zero, bits: usize, scales: &[u8], out: &mut [u8]) {
    let middle = ((1 << bits) - 1) as f32 / 2.0;
    let mut near_middle = || middle * (0.75 + 0.5 * rng.f32());
    match zero {
        Zero::Symmetric => {}
        Zero::Point => out.fill_with(|| near_middle().round() as u8),
        Zero::Min => {
            for (min, &scale) in out.as_chunks_mut().0.iter_mut().zip(scales.as_chunks().0) {
                *min = f16::from_f32(-f16::from_le_bytes(scale).to_f32() * near_middle()).to_le_bytes();
            }
        }
    }
}
