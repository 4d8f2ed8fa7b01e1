//! A few rows on their way to codes and scales.

use super::{
    Encoder, Rounding, pack,
    scales::{Guess, Ladder, half},
    search::{Grid, MAX_GROUP, Metric, Search},
};
use crate::Codec;

/// Consecutive rows of a matrix that is being encoded.
pub struct Band<'a> {
    encoder: &'a Encoder<'a>,
    first: usize,
    pub(super) values: Vec<f32>,
    levels: Vec<f32>,
    /// For each group, in its stored form.
    scales: Vec<u16>,
    guesses: Vec<Guess>,
    ladders: Vec<Ladder>,
    search: Box<Search>,
}

impl<'a> Band<'a> {
    pub(super) fn new(encoder: &'a Encoder) -> Self {
        let (values, levels, scales, guesses, ladders) = Default::default();
        Self { encoder, first: 0, values, levels, scales, guesses, ladders, search: Box::new(Search::new()) }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.encoder.cols
    }

    /// The weights, row by row.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Chooses the scale and the codes of one group of a row, and replaces `weights` by what those decode to.
    /// The weights, and the metric, are for the group's columns in the order of `columns`.
    pub fn round(&mut self, row: usize, columns: &[usize], weights: &mut [f32], metric: Metric) {
        let group = columns[0] / self.group();
        self.choose(row, group, Guess::new(self.grid(row), weights, true), weights, metric);
        for ((weight, column), level) in weights.iter_mut().zip(columns).zip(self.search.levels) {
            self.levels[row * self.encoder.cols + column] = level;
            *weight = level * self.search.scale;
        }
    }

    /// Rounds the values, which are the rows from `first` on.
    pub(super) fn round_all(&mut self, first: usize) {
        let Encoder { codec, cols, rounding, .. } = *self.encoder;
        let (size, groups) = (self.group(), cols / self.group());
        self.first = first;
        self.levels.resize(self.values.len(), 0.0);
        self.scales.resize(self.rows() * groups, 0);
        self.guesses.clear();
        self.ladders.clear();
        for (row, values) in self.values.chunks_exact(cols).enumerate() {
            let (grid, wide) = (self.grid(row), self.is_wide());
            self.guesses.extend(values.chunks_exact(size).map(|weights| Guess::new(grid, weights, wide)));
            if matches!(codec, Codec::Q4tp | Codec::Q2tp) {
                self.ladders.push(Ladder::new(&self.guesses[row * groups..], codec == Codec::Q2tp));
            }
        }

        let importance = match rounding {
            Rounding::Custom(round) => return round(self),
            Rounding::Weighted(importance) => Some(importance),
            Rounding::Plain => None,
        };
        let values = std::mem::take(&mut self.values);
        for (at, weights) in values.chunks_exact(size).enumerate() {
            let (row, group) = (at / groups, at % groups);
            let importance = &importance.map_or(&[1.0; MAX_GROUP][..], |all| &all[group * size..])[..size];
            self.choose(row, group, self.guesses[at], weights, Metric { importance, feedback: &[] });
            self.levels[at * size..][..size].copy_from_slice(&self.search.levels[..size]);
        }
        self.values = values;
    }

    /// Writes a row's share of each strip.
    pub(super) fn pack(&self, row: usize, out: [&mut [u8]; 3]) {
        let Encoder { codec, cols, .. } = *self.encoder;
        let groups = cols / self.group();
        let (levels, scales) = (&self.levels[row * cols..][..cols], &self.scales[row * groups..][..groups]);
        pack::row(codec, self.width(row), levels, scales, self.ladders.get(row), out);
    }

    /// Leaves the best rounding in `search`, and keeps its scale.
    fn choose(&mut self, row: usize, group: usize, guess: Guess, weights: &[f32], metric: Metric) {
        let (grid, wide, groups) = (self.grid(row), self.is_wide(), self.encoder.cols / self.group());
        let search = &mut *self.search;
        search.restart();
        let mut attempt = |candidates| search.attempt(grid, weights, metric, candidates);
        if let Some(ladder) = self.ladders.get(row) {
            let batches = if wide { 2 } else { 1 };
            (0..batches).for_each(|batch| attempt(ladder.rungs(guess, batch, batches)));
        } else if let Grid::Fp4 = grid {
            attempt(guess.exponents());
        } else {
            match grid {
                // One side has a level more, and a negative scale gives it to the other.
                Grid::Whole { below, above } if below != above => {
                    let mirrored = Guess::new(Grid::Whole { below: above, above: below }, weights, wide);
                    let [plus, minus] = if mirrored.is_below(guess) { [1, 2] } else { [2, 1] };
                    (0..plus).for_each(|batch| attempt(guess.halves(1.0, batch, plus)));
                    (0..minus).for_each(|batch| attempt(mirrored.halves(-1.0, batch, minus)));
                }
                _ => attempt(guess.halves(1.0, 0, 1)),
            }
            if let Some(scale) = metric.best_scale(weights, &search.levels) {
                (search.scale, search.stored) = half(scale);
            }
        }
        self.scales[row * groups + group] = search.stored;
    }

    fn group(&self) -> usize {
        self.encoder.codec.group().expect("only codecs with groups are rounded in bands")
    }

    fn width(&self, row: usize) -> u8 {
        if self.encoder.codec == Codec::VbitRo { self.encoder.widths[self.first + row] } else { 0 }
    }

    fn grid(&self, row: usize) -> Grid {
        Grid::of(self.encoder.codec, self.width(row))
    }

    fn is_wide(&self) -> bool {
        !matches!(self.encoder.rounding, Rounding::Plain)
    }
}
