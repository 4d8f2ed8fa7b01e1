//! The encoder of blr: `W ≈ Σ diag(h) · U · diag(l) · V · diag(g)`, with signs in `U` and `V`.
//!
//! A path's signs come from an ADMM factorisation, weighted by the sizes of the inputs (NanoQuant, arXiv 2602.06694).
//! A second path takes what the first left. Then, in the inputs' own metric and in turns, the scales are refitted by
//! least squares and the signs are flipped wherever that lowers the error.

use crate::{
    Result,
    algebra::{damp, inverse, product, solve, symmetric},
};
use faer::{Col, ColMut, Mat, MatRef};
use lowbeam_codec::BlrPath;

pub const ROUNDS: usize = 64;
/// With measured inputs the refinement decides the result, and more rounds only take time.
pub const MEASURED_ROUNDS: usize = 16;
const RIDGE: f32 = 0.03;
const POWER_ITERATIONS: usize = 2;
/// How far the inputs' mean squares are moved towards their mean.
const SHRINK: f32 = 0.4;
const REFINEMENTS: usize = 3;
const SWEEPS: usize = 3;

/// The paths and their rank at so many bits a weight. By default one path, if its rank can be high enough.
pub fn shape(rows: usize, cols: usize, bits: f64, paths: Option<usize>) -> (usize, usize) {
    let (m, n, most) = (rows as f64, cols as f64, rows.min(cols) / 8 * 8);
    let rank = |paths: usize| ((bits * m * n / paths as f64 - 16.0 * (m + n)) / (m + n + 16.0)) as usize / 8 * 8;
    let paths = paths.unwrap_or(if rank(1) <= most { 1 } else { 2 });
    (paths, rank(paths).min(most).max(8))
}

struct Path {
    h: Col<f32>,
    u: Mat<f32>,
    l: Col<f32>,
    v: Mat<f32>,
    g: Col<f32>,
}

/// An error `e` in a row costs `eᵀ · second · e`.
pub fn encode(
    weights: MatRef<f32>,
    second: MatRef<f32>,
    (count, rank): (usize, usize),
    rounds: usize,
) -> Result<Vec<BlrPath>> {
    let width = weights.ncols();
    let mean = (0..width).map(|c| second[(c, c)] / width as f32).sum::<f32>();
    let sizes = Col::from_fn(width, |c| ((1.0 - SHRINK) * second[(c, c)] / mean + SHRINK).sqrt());
    let (mut left, mut paths) = (weights.to_owned(), Vec::new());
    for _ in 0..count {
        let mut path = factorise(scaled(left.as_ref(), None, Some(&sizes)), rank, rounds)?;
        path.g = Col::from_fn(width, |c| path.g[c] / sizes[c]);
        path.refit(product(left.as_ref(), second).as_ref(), second)?;
        left -= path.dense();
        paths.push(path);
    }
    for at in (0..REFINEMENTS * count).map(|turn| turn % count) {
        left += paths[at].dense();
        let wanted = product(left.as_ref(), second);
        paths[at].flip(wanted.as_ref(), second);
        paths[at].refit(wanted.as_ref(), second)?;
        left -= paths[at].dense();
    }
    Ok(paths.into_iter().map(Path::stored).collect())
}

/// `diag(rows) · matrix · diag(cols)`.
fn scaled(matrix: MatRef<f32>, rows: Option<&Col<f32>>, cols: Option<&Col<f32>>) -> Mat<f32> {
    let at = |scales: Option<&Col<f32>>, i: usize| scales.map_or(1.0, |scales| scales[i]);
    Mat::from_fn(matrix.nrows(), matrix.ncols(), |i, j| at(rows, i) * matrix[(i, j)] * at(cols, j))
}

/// One factor, with a row for each rank.
struct Factor {
    /// `signs ∘ (by_rank · by_channelᵀ)`.
    binary: Mat<f32>,
    dual: Mat<f32>,
    by_rank: Col<f32>,
    by_channel: Col<f32>,
}

impl Factor {
    /// The nearest matrix of signs with a scale for each row and each column; the dual is what that misses.
    fn nearest(mut matrix: Mat<f32>) -> Self {
        let (mut binary, mut by_rank) = (matrix.clone(), Col::<f32>::ones(matrix.nrows()));
        (0..binary.ncols()).for_each(|j| binary.col_as_slice_mut(j).iter_mut().for_each(|x| *x = x.abs()));
        let mut by_channel = Col::zeros(0);
        for _ in 0..POWER_ITERATIONS {
            by_channel = binary.transpose() * &by_rank;
            by_channel *= faer::Scale(1.0 / by_channel.norm_l2().max(1e-30));
            by_rank = &binary * &by_channel;
        }
        let ranks: Vec<f32> = by_rank.iter().copied().collect();
        for j in 0..binary.ncols() {
            let size = by_channel[j];
            for ((binary, x), rank) in binary.col_as_slice_mut(j).iter_mut().zip(matrix.col_as_slice_mut(j)).zip(&ranks)
            {
                *binary = (rank * size).copysign(*x);
                *x -= *binary;
            }
        }
        Self { binary, dual: matrix, by_rank, by_channel }
    }

    /// What makes each rank's row a unit vector.
    fn units(&self) -> Col<f32> {
        Col::from_fn(self.by_rank.nrows(), |k| 1.0 / self.by_rank[k].max(1e-30))
    }

    /// The ridge regression of `target` on the other factor, drawn towards this one by `pull`.
    fn next(&self, other: &Factor, target: MatRef<f32>, pull: f32) -> Result<Self> {
        let (x, rank) = (scaled(other.binary.as_ref(), Some(&other.units()), None), self.binary.nrows());
        let mut gram = symmetric(x.as_ref(), x.transpose());
        (0..rank).for_each(|k| gram[(k, k)] += pull + RIDGE);
        let (inverse, mut aim) = rayon::join(|| inverse(gram.as_ref()), || product(x.as_ref(), target));
        faer::zip!(&mut aim, &self.binary, &self.dual).for_each(|faer::unzip!(aim, z, d)| *aim += pull * (*z - *d));
        Ok(Self::nearest(product(inverse?.as_ref(), aim.as_ref()) + &self.dual))
    }

    fn signs(&self) -> Mat<f32> {
        Mat::from_fn(self.binary.nrows(), self.binary.ncols(), |i, j| 1f32.copysign(self.binary[(i, j)]))
    }
}

fn factorise(mut target: Mat<f32>, rank: usize, rounds: usize) -> Result<Path> {
    let (rows, cols, mut rng) = (target.nrows(), target.ncols(), fastrand::Rng::with_seed(0));
    let size = (target.norm_l2() / (rows as f32 * cols as f32).sqrt()).max(1e-30);
    target *= faer::Scale(1.0 / size);
    let mut gaussian = |_, _| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0;
    let [mut outer, mut inner] = [rows, cols].map(|count| Factor::nearest(Mat::from_fn(rank, count, &mut gaussian)));
    for pull in (0..rounds).map(|round| round as f32 / (rounds - 1) as f32) {
        outer = outer.next(&inner, target.transpose(), pull)?;
        inner = inner.next(&outer, target.as_ref(), pull)?;
    }
    // The inner factor was fitted to the outer one's unit rows.
    let (u, v) = (outer.signs().transpose().to_owned(), inner.signs());
    Ok(Path { h: outer.by_channel * faer::Scale(size), u, l: inner.by_rank, v, g: inner.by_channel })
}

impl Path {
    fn dense(&self) -> Mat<f32> {
        product(
            scaled(self.u.as_ref(), Some(&self.h), Some(&self.l)).as_ref(),
            scaled(self.v.as_ref(), None, Some(&self.g)).as_ref(),
        )
    }

    /// The signs of `V`, then those of `U`. `wanted` is the target times `second`.
    fn flip(&mut self, wanted: MatRef<f32>, second: MatRef<f32>) {
        let outer = scaled(self.u.as_ref(), Some(&self.h), Some(&self.l));
        let aim = scaled(product(outer.transpose(), wanted).as_ref(), None, Some(&self.g));
        let ranks = symmetric(outer.transpose(), outer.as_ref());
        descend(&mut self.v, &aim, &ranks, &scaled(second, Some(&self.g), Some(&self.g)));

        let inner = scaled(self.v.as_ref(), Some(&self.l), Some(&self.g));
        let aim = scaled(product(inner.as_ref(), wanted.transpose()).as_ref(), None, Some(&self.h));
        let ranks = symmetric(product(inner.as_ref(), second).as_ref(), inner.transpose());
        let mut signs = self.u.transpose().to_owned();
        let sizes = Col::from_fn(self.h.nrows(), |row| self.h[row] * self.h[row]);
        let mut slopes = aim - scaled(product(ranks.as_ref(), signs.as_ref()).as_ref(), None, Some(&sizes));
        (0..signs.ncols()).for_each(|j| flip_column(signs.col_mut(j), slopes.col_mut(j), &ranks, sizes[j]));
        self.u = signs.transpose().to_owned();
    }

    /// Each kind of scale in turn, given the others. `wanted` is the target times `second`.
    fn refit(&mut self, wanted: MatRef<f32>, second: MatRef<f32>) -> Result<()> {
        let dots = |a: MatRef<f32>, b: MatRef<f32>| Col::from_fn(a.ncols(), |j| a.col(j).transpose() * b.col(j));
        let both = |a: &Mat<f32>, b: MatRef<f32>| Mat::from_fn(a.nrows(), a.ncols(), |i, j| a[(i, j)] * b[(i, j)]);
        // The ridge holds a scale that the data does not settle where it is.
        let settle = |mut gram: Mat<f32>, aim: Col<f32>, old: &Col<f32>| -> Result<Col<f32>> {
            let miss = aim - &gram * old;
            damp(&mut gram, 1e-3, 1e-6);
            Ok(old + solve(gram.as_ref(), miss.as_mat())?.col(0))
        };

        let (outer, inner) =
            (scaled(self.u.as_ref(), Some(&self.h), None), scaled(self.v.as_ref(), None, Some(&self.g)));
        let gram_of = |inner: &Mat<f32>| symmetric(product(inner.as_ref(), second).as_ref(), inner.transpose());
        let (outer_gram, seen) = (symmetric(outer.transpose(), outer.as_ref()), product(outer.transpose(), wanted));
        let gram = both(&outer_gram, gram_of(&inner).as_ref());
        self.l = settle(gram, dots(seen.transpose(), inner.transpose()), &self.l)?;

        let plain = scaled(self.v.as_ref(), Some(&self.l), None);
        let gram = both(&symmetric(plain.transpose(), product(outer_gram.as_ref(), plain.as_ref()).as_ref()), second);
        self.g = settle(gram, dots(plain.as_ref(), seen.as_ref()), &self.g)?;

        let (inner, signs) = (scaled(plain.as_ref(), None, Some(&self.g)), self.u.transpose());
        let along = dots(signs, product(inner.as_ref(), wanted.transpose()).as_ref());
        let norms = dots(signs, product(gram_of(&inner).as_ref(), signs).as_ref());
        self.h = Col::from_fn(norms.nrows(), |row| if norms[row] > 0.0 { along[row] / norms[row] } else { 0.0 });
        Ok(())
    }

    /// With the three kinds of scale at one size, in the middle of f16's range.
    fn stored(self) -> BlrPath {
        let sizes = [&self.h, &self.l, &self.g].map(|scales| scales.norm_max().max(1e-12));
        let common = sizes.iter().map(|size| size.cbrt()).product::<f32>();
        let level = |scales: &Col<f32>, size: f32| scales.iter().map(|scale| scale / size * common).collect();
        let signs = |of: &Mat<f32>| of.row_iter().flat_map(|row| row.iter().map(|&sign| sign > 0.0)).collect();
        let (h, l, g) = (level(&self.h, sizes[0]), level(&self.l, sizes[1]), level(&self.g, sizes[2]));
        BlrPath { h, u: signs(&self.u), l, v: signs(&self.v), g }
    }
}

/// Lowers `⟨ranks · S · channels, S⟩ − 2⟨aim, S⟩`, a column of the signs `S` at a time.
fn descend(signs: &mut Mat<f32>, aim: &Mat<f32>, ranks: &Mat<f32>, channels: &Mat<f32>) {
    // `S · channels`, with a column for each rank.
    let mut mixed = product(channels.as_ref(), signs.transpose());
    for j in 0..signs.ncols() {
        let old = signs.col(j).to_owned();
        let mut slope = aim.col(j) - ranks * mixed.row(j).transpose().to_owned();
        flip_column(signs.col_mut(j), slope.as_mut(), ranks, channels[(j, j)]);
        for k in (0..old.nrows()).filter(|&k| signs[(k, j)] != old[k]) {
            let step = 2.0 * old[k];
            faer::zip!(mixed.col_mut(k), channels.col(j)).for_each(|faer::unzip!(x, channel)| *x -= step * *channel);
        }
    }
}

/// Flips each sign that lowers an error whose curvature is `size · ranks`, and whose gradient is `−2 · slope`.
fn flip_column(mut signs: ColMut<f32>, mut slope: ColMut<f32>, ranks: &Mat<f32>, size: f32) {
    for k in (0..SWEEPS).flat_map(|_| 0..ranks.nrows()) {
        if signs[k] * slope[k] + size * ranks[(k, k)] < 0.0 {
            let step = 2.0 * size * signs[k];
            faer::zip!(slope.as_mut(), ranks.col(k)).for_each(|faer::unzip!(slope, rank)| *slope += step * *rank);
            signs[k] = -signs[k];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use lowbeam_codec::Tensor;

    /// Any code of these bits has an error of at least 0.25, and the signs of a truncated SVD have 0.64.
    #[test]
    fn a_gaussian_matrix_comes_near_the_limit_of_its_bits() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut gaussian = |_, _| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
        let weights = Mat::from_fn(512, 512, &mut gaussian);
        let paths = encode(weights.as_ref(), Mat::identity(512, 512).as_ref(), (1, 256), ROUNDS).unwrap();
        let decoded = Tensor::from_blr("w", &paths).unwrap().to_f32().unwrap();
        let error = (crate::algebra::rows(&decoded, 512) - &weights).squared_norm_l2() / weights.squared_norm_l2();
        println!("{error}");
        assert!((0.25..=0.34).contains(&error), "{error}");
    }
}
