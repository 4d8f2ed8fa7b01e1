//! A few rows on their way to levels and scales.

use super::{
    Encoder, Rounding,
    candidates::{Batch, Breadth, Ladder, ScaleRange, nearest_f16},
    pack::{self, RoundedRow},
    search::{Grid, MAX_BLOCK_LEN, Metric, Search},
};
use crate::{Codec, layout::vbit, strips::Strips};

/// Consecutive rows of a matrix that is being encoded. Its methods count rows from the band's first.
///
/// A thread reuses one of these for all its bands.
pub struct Band<'a> {
    encoder: &'a Encoder<'a>,
    /// The matrix's row that is the band's first.
    first_row: usize,
    /// The weights, row by row.
    pub(super) values: Vec<f32>,
    /// Each weight's level on the grid.
    levels: Vec<f32>,
    /// Each block's scale, as the file holds it.
    stored_scales: Vec<u16>,
    /// For each block, where to look for its scale.
    scale_ranges: Vec<ScaleRange>,
    /// Each row's ladder. It is empty unless the codec is q4tp or q2tp.
    ladders: Vec<Ladder>,
    search: Box<Search>,
}

impl<'a> Band<'a> {
    pub(super) fn new(encoder: &'a Encoder) -> Self {
        Self {
            encoder,
            first_row: 0,
            values: Vec::new(),
            levels: Vec::new(),
            stored_scales: Vec::new(),
            scale_ranges: Vec::new(),
            ladders: Vec::new(),
            search: Box::new(Search::new()),
        }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.encoder.cols
    }

    /// The weights, row by row.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Chooses the scale and the levels of one block of a row, and replaces `weights` by what those decode to.
    ///
    /// `columns` lists the block's columns in the order of their rounding, which `weights` and `metric` follow too.
    pub fn round(&mut self, row: usize, columns: &[usize], weights: &mut [f32], metric: Metric) {
        let block = columns[0] / self.block_len();
        // The caller may have changed the weights since their range was estimated.
        let range = ScaleRange::new(self.grid(row), weights, Breadth::Wide);
        self.search_block(row, block, range, weights, metric);
        for ((weight, column), level) in weights.iter_mut().zip(columns).zip(self.search.levels) {
            self.levels[row * self.encoder.cols + column] = level;
            *weight = level * self.search.scale.value;
        }
    }

    /// Rounds all of `values`, which are the matrix's rows from `first_row` on.
    pub(super) fn round_all(&mut self, first_row: usize) {
        self.first_row = first_row;
        self.levels.resize(self.values.len(), 0.0);
        self.stored_scales.resize(self.rows() * self.blocks_per_row(), 0);
        self.estimate_scales();
        match self.encoder.rounding {
            Rounding::Plain => self.round_each_block(None),
            Rounding::Weighted(importance) => self.round_each_block(Some(importance)),
            Rounding::Custom(round) => round(self),
        }
    }

    /// Writes a row's part of each strip.
    pub(super) fn pack_row(&self, row: usize, out: Strips<&mut [u8]>) {
        let cols = self.encoder.cols;
        let blocks = self.blocks_per_row();
        let rounded = RoundedRow {
            levels: &self.levels[row * cols..][..cols],
            stored_scales: &self.stored_scales[row * blocks..][..blocks],
        };
        match self.encoder.codec {
            Codec::VbitRo => pack::vbit_row(rounded, self.vbit_width(row), out),
            codec @ (Codec::Q4tp | Codec::Q2tp) => pack::ladder_row(codec, rounded, &self.ladders[row], out),
            codec => pack::row(codec, rounded, out),
        }
    }

    /// Fills `scale_ranges` and `ladders`.
    fn estimate_scales(&mut self) {
        let Encoder { codec, cols, .. } = *self.encoder;
        let block_len = self.block_len();
        let breadth = self.breadth();
        self.scale_ranges.clear();
        self.ladders.clear();
        for (row, weights) in self.values.chunks_exact(cols).enumerate() {
            let grid = self.grid(row);
            let first_block = self.scale_ranges.len();
            let ranges = weights.chunks_exact(block_len).map(|block| ScaleRange::new(grid, block, breadth));
            self.scale_ranges.extend(ranges);
            if matches!(codec, Codec::Q4tp | Codec::Q2tp) {
                self.ladders.push(Ladder::new(codec, &self.scale_ranges[first_block..]));
            }
        }
    }

    /// Rounds every block by itself, with no error feedback.
    fn round_each_block(&mut self, column_importance: Option<&[f32]>) {
        let block_len = self.block_len();
        let blocks_per_row = self.blocks_per_row();
        // The values are taken out for a while, so that the search can borrow the rest.
        let values = std::mem::take(&mut self.values);
        for (index, weights) in values.chunks_exact(block_len).enumerate() {
            let row = index / blocks_per_row;
            let block = index % blocks_per_row;
            let importance = match column_importance {
                Some(importance) => &importance[block * block_len..][..block_len],
                None => &[1.0; MAX_BLOCK_LEN][..block_len],
            };
            self.search_block(row, block, self.scale_ranges[index], weights, Metric { importance, feedback: &[] });
            self.levels[index * block_len..][..block_len].copy_from_slice(&self.search.levels[..block_len]);
        }
        self.values = values;
    }

    /// Finds and stores a block's best scale, and leaves its levels in `search`.
    fn search_block(&mut self, row: usize, block: usize, range: ScaleRange, weights: &[f32], metric: Metric) {
        let grid = self.grid(row);
        let breadth = self.breadth();
        self.search.restart();
        if let Some(ladder) = self.ladders.get(row) {
            let batch_count = match breadth {
                Breadth::Narrow => 1,
                Breadth::Wide => 2,
            };
            for batch in Batch::all(batch_count) {
                self.search.try_scales(grid, weights, metric, ladder.candidates(range, batch));
            }
        } else if let Grid::Fp4 = grid {
            self.search.try_scales(grid, weights, metric, range.power_of_two_candidates());
        } else {
            search_f16_scale(&mut self.search, grid, range, breadth, weights, metric);
        }
        let index = row * self.blocks_per_row() + block;
        self.stored_scales[index] = self.search.scale.stored;
    }

    fn block_len(&self) -> usize {
        self.encoder.codec.encoded_block_len().expect("only codecs with blocks are rounded in bands")
    }

    fn blocks_per_row(&self) -> usize {
        self.encoder.cols / self.block_len()
    }

    fn vbit_width(&self, row: usize) -> u8 {
        self.encoder.widths[self.first_row + row]
    }

    fn grid(&self, row: usize) -> Grid {
        match self.encoder.codec {
            Codec::Q4Tiled | Codec::Q4tp => Grid::Integers { negative: 8.0, positive: 7.0 },
            Codec::VbitRo => {
                let negative = f32::from(vbit::zero_code(self.vbit_width(row)));
                Grid::Integers { negative, positive: negative + 1.0 }
            }
            Codec::Q1t => Grid::Integers { negative: 1.0, positive: 1.0 },
            Codec::Q2tp => Grid::HalfIntegers,
            Codec::Q1 | Codec::Q1g => Grid::Signs,
            Codec::Mxfp4 => Grid::Fp4,
            codec => unreachable!("{codec} has no blocks to round"),
        }
    }

    fn breadth(&self) -> Breadth {
        match self.encoder.rounding {
            Rounding::Plain => Breadth::Narrow,
            Rounding::Weighted(_) | Rounding::Custom(_) => Breadth::Wide,
        }
    }
}

/// Searches a scale that may be any f16, and then refits it to the chosen levels by least squares.
fn search_f16_scale(
    search: &mut Search,
    grid: Grid,
    range: ScaleRange,
    breadth: Breadth,
    weights: &[f32],
    metric: Metric,
) {
    let mut try_range = |range: ScaleRange, sign: f32, batch_count: usize| {
        for batch in Batch::all(batch_count) {
            search.try_scales(grid, weights, metric, range.f16_candidates(sign, batch));
        }
    };
    match grid {
        // One side of the grid has a level more, and a negative scale gives that level to the other side. The sign that
        // allows the smaller scale is the likelier, and gets more candidates.
        Grid::Integers { negative, positive } if negative != positive => {
            let mirrored = ScaleRange::new(Grid::Integers { negative: positive, positive: negative }, weights, breadth);
            if mirrored.log_estimate < range.log_estimate {
                try_range(range, 1.0, 1);
                try_range(mirrored, -1.0, 2);
            } else {
                try_range(range, 1.0, 2);
                try_range(mirrored, -1.0, 1);
            }
        }
        _ => try_range(range, 1.0, 1),
    }
    if let Some(scale) = metric.best_scale(weights, &search.levels) {
        search.scale = nearest_f16(scale);
    }
}
