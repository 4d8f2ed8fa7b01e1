//! The form that a row of any quantised codec unpacks to, and the scalar decode of that form.

use crate::{
    BLOCK_LEN, SUPER_BLOCK_LEN,
    float::widen,
    fp8::e4m3_to_f32,
    layout::repacked::NVFP4_BLOCK_LEN,
    scheme::{Levels, Scales, Scheme},
};
use half::f16;

/// The number of scales on a row's ladder.
pub(crate) const RUNGS: usize = 32;

/// One row of a plane, unpacked without loss. The plane's [`Scales`] says which fields are filled.
#[derive(Clone, Debug)]
pub struct Row {
    /// A code for each column, padded with any valid code to a multiple of 32.
    pub codes: Vec<u8>,
    /// With a [grid](Scheme::grid), the index of the entry that holds each 8 or 4 of the codes. With a
    /// [trellis](Scheme::trellis), the symbol of each two.
    pub indices: Vec<u16>,
    /// With a grid that has signs, the top bit of each code: a byte for each 8 columns, the first in its lowest bit.
    pub signs: Vec<u8>,
    /// Multiplies all scales and mins of the row. It is 1 unless the scheme [says otherwise](Scheme::row_factor).
    pub factor: f32,
    /// The f16 scales (ggml's `d`) of the row, its blocks or its super-blocks; or the start and the step of its ladder.
    pub halves: Vec<f16>,
    /// The f16 mins (ggml's `m` or `dmin`) of its blocks or super-blocks.
    pub half_mins: Vec<f16>,
    /// A byte for each block: its sub-scale, its rung, its exponent or its 8-bit float.
    pub subs: Vec<u8>,
    /// For each block, the multiple of its super-block's min, or its zero point.
    pub sub_mins: Vec<u8>,
    /// Each outlier's column, and the amount to add there: the outlier less the coded weight under it. The columns
    /// ascend.
    pub outliers: Vec<(u32, f32)>,
}

impl Default for Row {
    fn default() -> Self {
        Self {
            codes: Vec::new(),
            indices: Vec::new(),
            signs: Vec::new(),
            factor: 1.0,
            halves: Vec::new(),
            half_mins: Vec::new(),
            subs: Vec::new(),
            sub_mins: Vec::new(),
            outliers: Vec::new(),
        }
    }
}

/// A weight of one block is `level · scale + min`.
struct BlockScale {
    scale: f32,
    min: f32,
}

impl BlockScale {
    #[inline]
    fn symmetric(scale: f32) -> Self {
        Self { scale, min: 0.0 }
    }
}

impl Row {
    /// Makes it ready to unpack a row of so many columns, keeping its memory. The codes of those columns are stale.
    pub(crate) fn reset(&mut self, cols: usize) {
        self.codes.resize(cols.next_multiple_of(BLOCK_LEN), 0);
        self.codes[cols..].fill(0);
        self.indices.clear();
        self.signs.clear();
        self.factor = 1.0;
        self.halves.clear();
        self.half_mins.clear();
        self.subs.clear();
        self.sub_mins.clear();
        self.outliers.clear();
    }

    /// Writes the weights of the first `out.len()` columns, without column factors and outliers.
    pub(crate) fn decode(&self, scheme: Scheme, out: &mut [f32]) {
        let levels = &scheme.levels;
        match scheme.scales {
            Scales::Row => self.decode_blocks(levels, out.len(), out, |_| BlockScale::symmetric(widen(self.halves[0]))),
            Scales::Half { group, min: has_min } => self.decode_blocks(levels, group.into(), out, |block| BlockScale {
                scale: widen(self.halves[block]),
                min: if has_min { widen(self.half_mins[block]) } else { 0.0 },
            }),
            Scales::TwoLevel { group, min: has_min } => self.decode_blocks(levels, group.into(), out, |block| {
                let super_block = block * usize::from(group) / SUPER_BLOCK_LEN;
                let scale = widen(self.halves[super_block]) * f32::from(self.subs[block] as i8);
                let min =
                    if has_min { -widen(self.half_mins[super_block]) * f32::from(self.sub_mins[block]) } else { 0.0 };
                BlockScale { scale, min }
            }),
            Scales::ZeroPoint { group } => self.decode_blocks(levels, group.into(), out, |block| {
                let scale = widen(self.halves[block]);
                BlockScale { scale, min: -scale * f32::from(self.sub_mins[block]) }
            }),
            Scales::OddSteps { group } => self.decode_blocks(levels, group.into(), out, |block| {
                let super_block = block * usize::from(group) / SUPER_BLOCK_LEN;
                BlockScale::symmetric(widen(self.halves[super_block]) * f32::from(2 * self.subs[block] + 1))
            }),
            Scales::E4m3 => self.decode_blocks(levels, NVFP4_BLOCK_LEN, out, |block| {
                BlockScale::symmetric(e4m3_to_f32(self.subs[block]))
            }),
            Scales::Ladder { zero_rung } => {
                let ladder = ladder_scales(self.halves[0], self.halves[1]);
                self.decode_blocks(levels, BLOCK_LEN, out, |block| {
                    BlockScale::symmetric(match usize::from(self.subs[block]) {
                        rung if !zero_rung => ladder[rung],
                        0 => 0.0,
                        rung => ladder[rung - 1] / 2.0,
                    })
                })
            }
            Scales::Exponent => self.decode_blocks(levels, BLOCK_LEN, out, |block| {
                BlockScale::symmetric(halved_power_of_two(self.subs[block]))
            }),
        }
        if scheme.row_factor {
            for weight in out {
                *weight *= self.factor;
            }
        }
    }

    fn decode_blocks(
        &self,
        levels: &Levels,
        block_len: usize,
        out: &mut [f32],
        scale_of_block: impl Fn(usize) -> BlockScale,
    ) {
        for (block, (weights, codes)) in out.chunks_mut(block_len).zip(self.codes.chunks(block_len)).enumerate() {
            let BlockScale { scale, min } = scale_of_block(block);
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = levels.level(code) as f32 * scale + min;
            }
        }
    }
}

/// `2^(exponent − 128)`, like ggml's `ggml_e8m0_to_fp32_half`.
#[inline]
fn halved_power_of_two(exponent: u8) -> f32 {
    match u32::from(exponent) {
        subnormal @ 0..2 => f32::from_bits(1 << (21 + subnormal)),
        normal => f32::from_bits((normal - 1) << 23),
    }
}

/// The scales of a ladder, from the base-2 logarithms of its first and of the ratio of neighbours.
///
/// `exp2` is taken in f64 and rounded once, so that every machine builds the same ladder.
pub(crate) fn ladder_scales(log_start: f16, log_step: f16) -> [f32; RUNGS] {
    let exp2 = |log: f16| f64::from(widen(log)).exp2() as f32;
    let ratio = exp2(log_step);
    let mut scales = [exp2(log_start); RUNGS];
    for rung in 1..RUNGS {
        scales[rung] = scales[rung - 1] * ratio;
    }
    scales
}
