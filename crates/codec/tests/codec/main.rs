//! The codecs against the `gguf` package and against their own canonical form. The CMF codecs meet cortiq's files in
//! the format crate's tests.

mod damage;
mod encode;
mod forms;
mod gguf;
mod repack;
mod trainable;
mod transform;
mod trellis;
mod views;

use lowbeam_codec::{Codec, Matrix, Tensor};

/// All weights of a matrix, row by row.
fn decode(matrix: &Matrix) -> Vec<f32> {
    let open = matrix.open().unwrap();
    assert_eq!((open.rows(), open.cols()), (matrix.rows(), matrix.cols()));
    let mut values = vec![f32::NAN; open.rows() * open.cols()];
    for (row, out) in values.chunks_mut(open.cols()).enumerate() {
        open.decode_row(row, out);
    }
    values
}

fn rms(values: impl IntoIterator<Item = f32>) -> f64 {
    let squares: Vec<f64> = values.into_iter().map(|value| f64::from(value).powi(2)).collect();
    (squares.iter().sum::<f64>() / squares.len() as f64).sqrt()
}

/// Random tensors in every codec, at widths that leave every kind of remainder.
fn samples() -> Vec<Tensor> {
    let mut tensors = Vec::new();
    for codec in Codec::every() {
        for multiple in [1, 3, 13, 45, 64] {
            let cols = multiple * codec.col_multiple();
            if cols < 4000 {
                tensors.push(Tensor::random("w", codec, 27, cols, 5).unwrap());
            }
        }
    }
    tensors.push(Tensor::random_blr("w", 27, 72, 1, 24, 5).unwrap());
    tensors
}
