//! Random payloads for tests and benchmarks: random code bytes, under scales that give an RMS near `1/sqrt(cols)`.
//!
//! Every row has a generator of its own, so any selection of rows can be made without the others.

mod fill;
mod repacked;
mod writer;

use crate::{
    BLOCK_LEN,
    Codec::{self, *},
    float,
    layout::{
        blr::BlrLayout,
        outliers::{Q1S_ENTRY_LEN, Q1T_ENTRY_LEN},
        vbit,
    },
    row_map::RowMap,
};
use fill::{signed_near, unit_scale_rms};
use half::f16;
use writer::{Writer, row_generator};

/// The recipe for a random payload of any number of rows.
#[derive(Clone)]
pub(crate) struct RandomPayload {
    pub codec: Codec,
    pub cols: usize,
    pub seed: u64,
    /// This is present exactly if the codec is blr.
    pub blr: Option<BlrLayout>,
}

impl RandomPayload {
    /// The bytes that [`generate`](Self::generate) makes for these rows.
    pub fn payload_len(&self, rows: &RowMap) -> usize {
        let Self { codec, cols, .. } = *self;
        let row_count = rows.len();
        if let Some(layout) = self.blr {
            return layout.payload_len(row_count, cols);
        }
        let strips_len = codec.strips_len(row_count, cols);
        let outlier_count = || rows.iter().map(|row| self.outlier_count(row)).sum::<usize>();
        match codec {
            Vbit | VbitRo => {
                let codes_len: usize = rows.iter().map(|row| self.vbit_codes_len(row)).sum();
                strips_len + vbit::offset_table_len(codec, row_count) + codes_len
            }
            Q1s => strips_len + 4 + Q1S_ENTRY_LEN * outlier_count(),
            Q1t => strips_len + 4 * (row_count + 1) + Q1T_ENTRY_LEN * outlier_count(),
            _ => codec.payload_len(&[row_count, cols]).ok().flatten().unwrap_or(strips_len),
        }
    }

    /// Makes the payload of a matrix that has just these rows.
    pub fn generate(&self, rows: &RowMap) -> Vec<u8> {
        let mut payload = vec![0; self.payload_len(rows)];
        let out = &mut Writer::new(&mut payload, self.seed);
        let codec = self.codec;
        let row_lens = codec.strips(self.cols);
        match codec {
            Blr => self.write_blr(rows, out),
            F32 | F16 | Bf16 => {
                let rms = self.rms();
                out.strip(rows, row_lens.main, |_, rng, bytes| fill::floats(codec, rng, rms, bytes));
            }
            Q4Block if codec.straddles_rows(self.cols) => {
                let blocks = RowMap::all((rows.len() * self.cols).div_ceil(BLOCK_LEN));
                out.random_bytes(&blocks, BLOCK_LEN / 2);
                out.f16_scales(&blocks, 2, self.scale());
            }
            Q8Row | Q8TwoField | Q4Block | Q1g | Trellis(_) => {
                out.random_bytes(rows, row_lens.main);
                out.f16_scales(rows, row_lens.scales, self.scale());
                if codec == Q8TwoField {
                    out.f16_scales(&RowMap::all(1), 2 * self.cols, 1.0);
                }
            }
            Mxfp4 => {
                let scale = self.scale();
                out.random_bytes(rows, row_lens.main);
                out.strip(rows, row_lens.scales, |_, rng, bytes| bytes.fill_with(|| fill::exponent(rng, scale)));
            }
            Q4tp | Q2tp | Q2tpAffine => self.write_with_ladders(rows, out),
            Vbit | VbitRo => self.write_vbit(rows, out),
            GgufFp8 => {
                let rms = self.rms();
                out.strip(rows, row_lens.main, |_, rng, bytes| fill::e4m3_near(rng, rms, bytes));
            }
            Int(_) | Fp8 | Fp8Block | Mxfp8 | Nvfp4 => {
                let recipe = repacked::Recipe::new(codec, self.cols, self.rms());
                out.strip(rows, row_lens.main, |_, rng, bytes| recipe.fill_row(rng, bytes));
            }
            // All others are blocks that hold their own scales.
            _ => {
                let scale = self.scale();
                out.strip(rows, row_lens.main, |_, rng, bytes| fill::blocks(codec, rng, scale, bytes));
                if matches!(codec, Q1s | Q1t) {
                    self.write_outliers(rows, out);
                }
            }
        }
        payload
    }

    /// The RMS that the weights are to have.
    fn rms(&self) -> f32 {
        (self.cols as f32).sqrt().recip()
    }

    /// The typical scale that gives random codes that RMS.
    fn scale(&self) -> f32 {
        self.rms() / unit_scale_rms(self.codec, self.codec.scheme().expect("floats and vbit have no one scale"))
    }

    fn write_blr(&self, rows: &RowMap, out: &mut Writer) {
        let layout = self.blr.expect("a random blr payload has a layout");
        let BlrLayout { paths, rank } = layout;
        let once = RowMap::all(1);
        // Each weight is a sum of this many terms of random sign.
        let term_count = (paths * rank) as f32;
        out.append(layout.header(rows.len(), self.cols));
        for _ in 0..paths {
            // These are `h`, `g`, `l`, `U` and `V`.
            out.f16_scales(rows, 2, 1.0);
            out.f16_scales(&once, 2 * self.cols, 1.0);
            out.f16_scales(&once, 2 * rank, self.rms() / term_count.sqrt());
            out.random_bytes(rows, rank / 8);
            out.random_bytes(&RowMap::all(rank), self.cols / 8);
        }
    }

    fn write_with_ladders(&self, rows: &RowMap, out: &mut Writer) {
        let row_lens = self.codec.strips(self.cols);
        out.strip(rows, row_lens.main, |_, rng, bytes| {
            rng.fill(bytes);
            if self.codec == Q4tp {
                // Ladders are positive, so level −8 would pull the mean down. Only a row's first codes keep it.
                fill::replace_lowest_4_bit_level(&mut bytes[4..]);
            }
            if self.codec == Q2tpAffine {
                // Likewise its highest level would pull the mean up.
                fill::replace_highest_2_bit_level(&mut bytes[1..]);
            }
        });
        // A q2tp ladder holds twice the scales of its integer levels.
        let log_middle = libm::log2f(if self.codec == Q4tp { self.scale() } else { 2.0 * self.scale() });
        out.strip(rows, row_lens.scales, |_, rng, bytes| {
            let log_step = 0.02 + 0.04 * rng.f32();
            float::encode(F16, &[log_middle - 16.0 * log_step, log_step], bytes);
        });
        out.random_bytes(rows, row_lens.tail);
    }

    fn write_vbit(&self, rows: &RowMap, out: &mut Writer) {
        out.append(rows.iter().map(|row| self.vbit_width(row)));
        out.strip(rows, self.codec.strips(self.cols).scales, |row, rng, bytes| {
            let scale = self.rms() / unit_scale_rms(self.codec, vbit::scheme(self.vbit_width(row)));
            fill::f16_scales(rng, scale, bytes);
        });
        if self.codec == VbitRo {
            out.append_running_totals(rows.iter().map(|row| self.vbit_codes_len(row)));
        }
        out.ragged_strip(rows, |row| self.vbit_codes_len(row), |_, rng, bytes| rng.fill(bytes));
    }

    /// The rows take the widths in turn.
    fn vbit_width(&self, row: usize) -> u8 {
        let count = vbit::WIDTHS.len();
        vbit::WIDTHS[(row + (self.seed % count as u64) as usize) % count]
    }

    fn vbit_codes_len(&self, row: usize) -> usize {
        vbit::codes_len(self.cols, self.vbit_width(row))
    }

    /// About one weight in 256 is an outlier, and none in every third row.
    fn outlier_count(&self, row: usize) -> usize {
        (row + 1) % 3 * self.cols.div_ceil(256)
    }

    fn write_outliers(&self, rows: &RowMap, out: &mut Writer) {
        let counts = rows.iter().map(|row| self.outlier_count(row));
        if self.codec == Q1s {
            out.append((counts.sum::<usize>() as u32).to_le_bytes());
        } else {
            out.append_running_totals(counts);
        }
        for (payload_row, row) in rows.iter().enumerate() {
            let mut rng = row_generator(!self.seed, row);
            for _ in 0..self.outlier_count(row) {
                let col = rng.u32(..self.cols as u32) as usize;
                if self.codec == Q1s {
                    out.append(((payload_row * self.cols + col) as u32).to_le_bytes());
                } else {
                    out.append((col as u16).to_le_bytes());
                }
                out.append(f16::from_f32(signed_near(&mut rng, 3.0 * self.rms())).to_le_bytes());
            }
        }
    }
}
