//! Random payloads for tests and benchmarks: random code bytes under scales that give an RMS near `1/sqrt(cols)`.
//!
//! Every row has a generator of its own, so any selection of rows can be made without the others.

use crate::{
    Codec::{self, *},
    Levels, Scales, Scheme, float,
    layout::{blr::Blr, straddles, vbit},
    rows::Rows,
};
use fastrand::Rng;
use half::f16;
use rayon::prelude::*;

#[derive(Clone)]
pub(crate) struct Random {
    pub codec: Codec,
    pub cols: usize,
    pub seed: u64,
    pub blr: Option<Blr>,
}

impl Random {
    pub fn payload_len(&self, rows: &Rows) -> usize {
        let (codec, count, cols) = (self.codec, rows.len(), self.cols);
        let strips = codec.strips_len(count, cols);
        let outliers = || rows.iter().map(|row| self.outlier_count(row)).sum::<usize>();
        match (codec, self.blr) {
            (_, Some(blr)) => blr.payload_len(count, cols),
            (Vbit | VbitRo, _) => {
                strips + vbit::table_len(codec, count) + rows.iter().map(|row| self.vbit_len(row)).sum::<usize>()
            }
            (Q1s, _) => strips + 4 + 6 * outliers(),
            (Q1t, _) => strips + 4 * (count + 1) + 4 * outliers(),
            _ => codec.payload_len(&[count, cols]).ok().flatten().unwrap_or(strips),
        }
    }

    pub fn generate(&self, rows: &Rows) -> Vec<u8> {
        let mut bytes = vec![0; self.payload_len(rows)];
        let mut out = Writer { rest: &mut bytes, seed: self.seed };
        let (codec, cols, strips) = (self.codec, self.cols, self.codec.strips(self.cols));
        let rms = (cols as f32).sqrt().recip();
        let scale = codec.scheme().map_or(0.0, |scheme| rms / gain(codec, scheme));
        let codes = |_, rng: &mut Rng, out: &mut [u8]| rng.fill(out);
        let halves = |size: f32| move |_, rng: &mut Rng, out: &mut [u8]| fill_halves(rng, size, out);
        let once = &Rows::all(1);
        match (codec, self.blr) {
            (_, Some(blr)) => {
                out.put(blr.head(rows.len(), cols));
                for _ in 0..blr.paths {
                    out.strip(rows, 2, halves(1.0));
                    out.strip(once, 2 * cols, halves(1.0));
                    out.strip(once, 2 * blr.rank, halves(rms / ((blr.paths * blr.rank) as f32).sqrt()));
                    out.strip(rows, blr.rank / 8, codes);
                    out.strip(&Rows::all(blr.rank), cols / 8, codes);
                }
            }
            (F32 | F16 | Bf16, _) => out.strip(rows, strips[0], |_, rng, out| fill_floats(codec, rng, rms, out)),
            (Q4Block, _) if straddles(codec, cols) => {
                let groups = &Rows::all((rows.len() * cols).div_ceil(32));
                out.strip(groups, 16, codes);
                out.strip(groups, 2, halves(scale));
            }
            (Q8Row | Q8TwoField | Q4Block | Q1g, _) => {
                out.strip(rows, strips[0], codes);
                out.strip(rows, strips[1], halves(scale));
                if codec == Q8TwoField {
                    out.strip(once, 2 * cols, halves(1.0));
                }
            }
            (Mxfp4, _) => {
                out.strip(rows, strips[0], codes);
                out.strip(rows, strips[1], |_, rng, out| out.fill_with(|| exponent(rng, scale)));
            }
            (Q4tp | Q2tp, _) => {
                out.strip(rows, strips[0], |_, rng, out| {
                    rng.fill(out);
                    // Ladders are positive, so level −8 would pull the mean down. Only a row's first codes keep it.
                    for byte in out.iter_mut().skip(4).filter(|_| codec == Q4tp) {
                        *byte |= if *byte & 15 == 0 { 8 } else { 0 } | if *byte < 16 { 128 } else { 0 };
                    }
                });
                out.strip(rows, 4, |_, rng, out| {
                    let step = 0.02 + 0.04 * rng.f32();
                    let middle = libm::log2f(if codec == Q2tp { 2.0 * scale } else { scale });
                    float::encode(F16, &[middle - 16.0 * step, step], out);
                });
                out.strip(rows, strips[2], codes);
            }
            (Vbit | VbitRo, _) => {
                out.put(rows.iter().map(|row| self.width(row)));
                out.strip(rows, strips[1], |row, rng, out| {
                    fill_halves(rng, rms / gain(codec, vbit::scheme(self.width(row))), out)
                });
                if codec == VbitRo {
                    out.put(running_totals(rows.iter().map(|row| self.vbit_len(row))));
                }
                out.ragged(rows, |row| self.vbit_len(row), codes);
            }
            _ => {
                out.strip(rows, strips[0], |_, rng, out| fill_blocks(codec, rng, scale, out));
                if matches!(codec, Q1s | Q1t) {
                    self.outliers(rows, rms, &mut out);
                }
            }
        }
        bytes
    }

    fn width(&self, row: usize) -> u8 {
        vbit::WIDTHS[(row + (self.seed % 5) as usize) % 5]
    }

    fn vbit_len(&self, row: usize) -> usize {
        self.cols / 8 * usize::from(self.width(row))
    }

    /// About one weight in 256, and none in every third row.
    fn outlier_count(&self, row: usize) -> usize {
        (row + 1) % 3 * self.cols.div_ceil(256)
    }

    fn outliers(&self, rows: &Rows, rms: f32, out: &mut Writer) {
        let counts = rows.iter().map(|row| self.outlier_count(row));
        match self.codec {
            Q1s => out.put((counts.sum::<usize>() as u32).to_le_bytes()),
            _ => out.put(running_totals(counts)),
        }
        let place_len = if self.codec == Q1s { 4 } else { 2 };
        for (i, row) in rows.iter().enumerate() {
            let mut rng = generator(!self.seed, row);
            for _ in 0..self.outlier_count(row) {
                let column = rng.u32(..self.cols as u32) as usize;
                let place = if self.codec == Q1s { i * self.cols + column } else { column };
                out.put((place as u32).to_le_bytes().into_iter().take(place_len));
                out.put(f16::from_f32(signed_near(&mut rng, 3.0 * rms)).to_le_bytes());
            }
        }
    }
}

/// Fills a payload from front to back.
struct Writer<'a> {
    rest: &'a mut [u8],
    /// Changes with each strip.
    seed: u64,
}

impl<'a> Writer<'a> {
    fn take(&mut self, len: usize) -> &'a mut [u8] {
        self.rest.split_off_mut(..len).expect("the payload was sized for this")
    }

    fn put(&mut self, bytes: impl IntoIterator<Item = u8>) {
        bytes.into_iter().for_each(|byte| self.take(1)[0] = byte);
    }

    fn strip(&mut self, rows: &Rows, len: usize, fill: impl Fn(usize, &mut Rng, &mut [u8]) + Sync) {
        self.ragged(rows, |_| len, fill);
    }

    fn ragged(&mut self, rows: &Rows, len: impl Fn(usize) -> usize, fill: impl Fn(usize, &mut Rng, &mut [u8]) + Sync) {
        self.seed = Rng::with_seed(self.seed).u64(..);
        let parts: Vec<_> = rows.iter().map(|row| (row, self.take(len(row)))).collect();
        let seed = self.seed;
        parts.into_par_iter().with_min_len(64).for_each(|(row, out)| fill(row, &mut generator(seed, row), out));
    }
}

fn generator(seed: u64, row: usize) -> Rng {
    Rng::with_seed(seed ^ Rng::with_seed(row as u64).u64(..))
}

/// 0 and then each partial sum, as `u32`.
fn running_totals(counts: impl Iterator<Item = usize>) -> impl Iterator<Item = u8> {
    let mut total = 0;
    [0].into_iter().chain(counts).flat_map(move |count| {
        total += count;
        (total as u32).to_le_bytes()
    })
}

/// The RMS of weights made of random bytes under a scale of 1, with minima that centre them.
fn gain(codec: Codec, scheme: Scheme) -> f32 {
    let count = if matches!(codec, Q1t | Tq1_0) { 3 } else { 1 << scheme.bits };
    let mean_square = (0..count).map(|code| scheme.levels.level(code as u8).pow(2) as f32).sum::<f32>() / count as f32;
    let middle = middle(scheme);
    match scheme.scales {
        Scales::TwoLevel { min: true, group } => {
            (if group == 16 { 15.0 } else { 63.0 }) * (mean_square / 3.0 - middle * middle / 6.0).sqrt()
        }
        Scales::TwoLevel { .. } => (if codec == Q6K { 128.0 } else { 32.0 }) * (mean_square / 3.0).sqrt(),
        _ => (mean_square - middle * middle).sqrt(),
    }
}

/// The mean level of a scheme with minima.
fn middle(scheme: Scheme) -> f32 {
    if scheme.levels == Levels::Offset(0) { ((1 << scheme.bits) - 1) as f32 / 2.0 } else { 0.0 }
}

/// Of either sign, and within half of `size`.
fn signed_near(rng: &mut Rng, size: f32) -> f32 {
    let bits = rng.u32(..);
    let magnitude = (f32::from_bits(0x3f80_0000 | (bits & 0x007f_ffff)) - 0.5) * size;
    f32::from_bits(magnitude.to_bits() | (bits & 0x8000_0000))
}

fn exponent(rng: &mut Rng, size: f32) -> u8 {
    (signed_near(rng, 1.3 * size).to_bits() >> 23) as u8 + 1
}

fn fill_halves(rng: &mut Rng, size: f32, out: &mut [u8]) {
    out.as_chunks_mut().0.fill_with(|| f16::from_f32(signed_near(rng, size)).to_le_bytes());
}

/// Random signs and mantissas under four neighbouring exponents.
fn fill_floats(codec: Codec, rng: &mut Rng, rms: f32, out: &mut [u8]) {
    // Such values have an RMS of 7 times the lowest power of two.
    let lowest = libm::log2f(rms / 7.0).round() as i32;
    let short = |out: &mut [u8], mask: u16, base: u16| {
        for value in out.as_chunks_mut().0 {
            *value = (u16::from_le_bytes(*value) & mask).wrapping_add(base).to_le_bytes();
        }
    };
    rng.fill(out);
    match codec {
        F16 => short(out, 0x8fff, ((lowest + 15).max(0) as u16) << 10),
        Bf16 => short(out, 0x81ff, ((lowest + 127) as u16) << 7),
        _ => {
            for value in out.as_chunks_mut().0 {
                *value = (u32::from_le_bytes(*value) & 0x81ff_ffff)
                    .wrapping_add(((lowest + 127) as u32) << 23)
                    .to_le_bytes();
            }
        }
    }
}

/// A row of blocks that each hold their own scale.
fn fill_blocks(codec: Codec, rng: &mut Rng, size: f32, out: &mut [u8]) {
    let len = codec.strips(codec.col_multiple())[0];
    let middle = codec.scheme().map_or(0.0, middle);
    let (at, min_per_scale) = match codec {
        Q4_1 | Q5_1 => (0, Some(-middle)),
        Q4K | Q5K => (0, Some(middle)),
        Q2K => (len - 4, Some(middle)),
        Q3K | Q6K | Tq1_0 | Tq2_0 => (len - 2, None),
        _ => (0, None),
    };
    rng.fill(out);
    for block in out.chunks_exact_mut(len) {
        if codec == GgufMxfp4 {
            block[0] = exponent(rng, size);
            continue;
        }
        let scale = signed_near(rng, size);
        block[at..at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        if let Some(ratio) = min_per_scale {
            let min = scale * ratio * (0.9 + 0.2 * rng.f32());
            block[at + 2..at + 4].copy_from_slice(&f16::from_f32(min).to_le_bytes());
        }
    }
}
