//! Encodes one tensor, with whatever is known about its use.

use crate::{
    Result,
    algebra::rows,
    allot::{Offer, allot},
    feedback::Feedback,
    low_rank,
    moments::Moments,
    options::Target,
};
use faer::Mat;
use lowbeam_codec::{Band, BlrPath, Codec, Encoder, OpenMatrix, Rounding, Tensor};
use lowbeam_error::ensure;
use rayon::prelude::*;
use std::{collections::BTreeMap, sync::Arc};

/// A codec with fewer bits a weight is coarse.
const COARSE_BITS: usize = 3;

/// What is known about a matrix's inputs.
#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    Unknown,
    /// A guess at the mean square of each.
    Sizes(&'a [f32]),
    Measured(&'a Moments),
}

pub struct Encoded {
    pub tensor: Tensor,
    /// The RMS of the error over that of the original.
    pub error: f64,
}

/// The matrices that are still to be encoded, by name.
#[derive(Default)]
pub struct Pending {
    pub matrices: BTreeMap<String, (Tensor, Target)>,
    /// The embedding and the head, and how much each of their rows matters if that is known.
    pub tables: Vec<String>,
    pub usage: Vec<f64>,
}

impl Pending {
    pub fn has(&self, name: &str) -> bool {
        self.matrices.contains_key(name)
    }

    /// Whether a matrix will lose so much that the model's activations stray far from the original's.
    pub fn is_coarse(&self, name: &str) -> bool {
        let is_coarse = |(source, target): &(Tensor, Target)| {
            8 * most_bytes(source, *target) < COARSE_BITS * source.shape().iter().product::<usize>()
        };
        self.matrices.get(name).is_some_and(is_coarse)
    }

    pub fn usage(&self, name: &str) -> &[f64] {
        if self.tables.iter().any(|table| table == name) { &self.usage } else { &[] }
    }

    /// Takes a matrix off the list, if it is there.
    pub fn encode(&mut self, name: &str, inputs: Inputs) -> Result<Option<Encoded>> {
        let Some((source, target)) = self.matrices.remove(name) else { return Ok(None) };
        let tensor = encode(&source, target, inputs, self.usage(name))?;
        let error = relative_error(&source.matrix()?.open()?, &tensor.matrix()?.open()?, inputs);
        Ok(Some(Encoded { tensor, error }))
    }

    /// In floats, the values that a matrix would have in q4tp, if that is its target.
    pub fn probe(&self, name: &str, inputs: Inputs) -> Result<Option<(String, Tensor)>> {
        let Some(&(ref source, target)) = self.matrices.get(name).filter(|(_, to)| to.codec == Codec::Q4tp) else {
            return Ok(None);
        };
        Ok(Some((name.into(), Tensor::view(name, encode(source, target, inputs, &[])?.matrix()?, None)?)))
    }
}

fn encode(source: &Tensor, target: Target, inputs: Inputs, usage: &[f64]) -> Result<Tensor> {
    let (codec, matrix) = (target.codec, source.matrix()?.open()?);
    if codec == source.codec() && !codec.is_float() && target.bits == 0.0 {
        return Ok(source.clone());
    }
    let (count, cols) = (matrix.rows(), matrix.cols());
    let (sizes, moments) = match inputs {
        Inputs::Sizes(sizes) => (sizes, None),
        Inputs::Measured(moments) if !codec.is_float() => (&[][..], Some(moments)),
        _ => (&vec![1.0; cols][..], None),
    };
    let read = |first: usize, out: &mut [f32]| {
        matrix.take_rows(first, out);
        moments.inspect(|moments| moments.aim(first, out));
    };
    if codec == Codec::Blr {
        let mut weights = vec![0.0; count * cols];
        read(0, &mut weights);
        check_finite(source, &weights)?;
        let guess = moments.is_none().then(|| Mat::from_fn(cols, cols, |i, j| if i == j { sizes[i] } else { 0.0 }));
        let second = moments.map(|moments| &moments.second).or(guess.as_ref()).expect("one of the two is there");
        let shape = low_rank::shape(count, cols, target.bits, target.paths);
        let rounds = if moments.is_some() { low_rank::MEASURED_ROUNDS } else { low_rank::ROUNDS };
        let paths = low_rank::encode(rows(&weights, cols), second.as_ref(), shape, rounds)?;
        return Ok(Tensor::from_blr(source.name(), &paths)?);
    }

    let widths = if codec == Codec::VbitRo { widths(&row_weights(&matrix, usage), target.bits) } else { Vec::new() };
    let feedback = moments.zip(codec.group()).map(|(moments, size)| Feedback::new(moments.second.as_ref(), size));
    let round = feedback.transpose()?.map(|feedback| move |band: &mut Band| feedback.round(band));
    let rounding = round.as_ref().map_or(Rounding::Weighted(sizes), |round| Rounding::Custom(round));
    let bytes = Encoder { codec, rows: count, cols, widths: &widths, rounding }.encode(&read);
    let bytes = bytes.map_err(|error| crate::Error::model(format!("tensor {}: {error}", source.name())))?;
    Ok(Tensor::new(source.name(), codec, source.shape().to_vec(), Arc::new(bytes))?)
}

/// The payload that a matrix takes at most.
pub fn most_bytes(source: &Tensor, Target { codec, bits, paths }: Target) -> usize {
    let (rows, cols) = (source.shape()[0], source.shape()[1]);
    match codec {
        Codec::Blr => {
            let (paths, rank) = low_rank::shape(rows, cols, bits, paths);
            BlrPath::payload_len(paths, rank, rows, cols)
        }
        Codec::VbitRo => Encoder::new(codec, rows, cols).payload_len() + cols / 8 * total_width(rows, bits) as usize,
        _ if codec == source.codec() => source.payload_len(),
        _ => Encoder::new(codec, rows, cols).payload_len(),
    }
}

fn check_finite(source: &Tensor, values: &[f32]) -> Result<()> {
    ensure!(
        lowbeam_engine::is_finite(values),
        "tensor {} holds a NaN or an infinity: download the model again",
        source.name()
    );
    Ok(())
}

/// A small tensor in the first of f16, bf16 and f32 that changes none of its values.
pub fn exact(source: &Tensor) -> Result<Tensor> {
    let values = source.to_f32()?;
    check_finite(source, &values)?;
    let stored = |codec| {
        let bytes = Encoder::new(codec, 1, values.len()).encode(&|_, out| out.copy_from_slice(&values)).ok()?;
        let tensor = Tensor::new(source.name(), codec, source.shape().to_vec(), Arc::new(bytes)).ok()?;
        (tensor.to_f32().ok()? == values).then_some(tensor)
    };
    let whole = || Tensor::from_f32(source.name(), source.shape().to_vec(), &values);
    Ok(stored(Codec::F16).or_else(|| stored(Codec::Bf16)).unwrap_or_else(whole))
}

/// The widths of vbit's rows that lose least, given what each row's loss weighs, at these mean bits with the scales.
pub fn widths(weights: &[f64], bits: f64) -> Vec<u8> {
    let offer = |weight: f64, width: u8| Offer { bytes: width.into(), cost: weight * 0.25f64.powi(width.into()) };
    let menus: Vec<_> = weights.iter().map(|&weight| Encoder::WIDTHS.map(|width| offer(weight, width))).collect();
    allot(&menus, total_width(weights.len(), bits)).into_iter().map(|i| Encoder::WIDTHS[i]).collect()
}

/// The scales take half a bit.
fn total_width(rows: usize, bits: f64) -> u64 {
    ((bits - 0.5) * rows as f64) as u64
}

/// Each row's sum of squares, times its usage if that is known.
pub fn row_weights(matrix: &OpenMatrix, usage: &[f64]) -> Vec<f64> {
    let energy = |values: &mut Vec<f32>, row| {
        matrix.take_rows(row, values);
        squares(values) * usage.get(row).unwrap_or(&1.0)
    };
    (0..matrix.rows()).into_par_iter().map_init(|| vec![0.0; matrix.cols()], energy).collect()
}

/// Of the weights or, with measured inputs, of the results that they aim at.
fn relative_error(original: &OpenMatrix, encoded: &OpenMatrix, inputs: Inputs) -> f64 {
    const BAND: usize = 128;
    let moments = if let Inputs::Measured(moments) = inputs { Some(moments) } else { None };
    let sums = |first: usize| {
        let count = BAND.min(original.rows() - first);
        let [mut old, mut new] = [original, encoded].map(|matrix| {
            let mut values = vec![0.0; count * matrix.cols()];
            matrix.take_rows(first, &mut values);
            values
        });
        moments.filter(|_| old != new).inspect(|moments| moments.aim(first, &mut old));
        new.iter_mut().zip(&old).for_each(|(new, old)| *new -= old);
        [new, old].map(|values| moments.map_or_else(|| squares(&values), |moments| moments.cost(&values)))
    };
    let bands: Vec<[f64; 2]> = (0..original.rows()).into_par_iter().step_by(BAND).map(sums).collect();
    let [error, whole] = [0, 1].map(|i| bands.iter().map(|band| band[i]).sum::<f64>());
    (error / whole.max(f64::MIN_POSITIVE)).sqrt()
}

/// The sum of squares, in eight interleaved parts that the compiler vectorises.
pub fn squares(values: &[f32]) -> f64 {
    let square = |x: f32| f64::from(x) * f64::from(x);
    let (whole, rest) = values.as_chunks::<8>();
    let parts = whole.iter().fold([0.0; 8], |sums: [f64; 8], x| std::array::from_fn(|i| sums[i] + square(x[i])));
    parts.into_iter().chain(rest.iter().map(|&x| square(x))).sum()
}
