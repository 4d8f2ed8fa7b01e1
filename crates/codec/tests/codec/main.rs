//! The codecs against the `gguf` package and against their own canonical form. The CMF codecs meet cortiq's files in
//! the format crate's tests.

mod damage;
mod encode;
mod forms;
mod gguf;
mod views;

use lowbeam_codec::{Codec, Matrix, Tensor};

fn decode(matrix: &Matrix) -> Vec<f32> {
    let open = matrix.open().unwrap();
    assert_eq!((open.rows(), open.cols()), (matrix.rows(), matrix.cols()));
    let mut values = vec![f32::NAN; open.rows() * open.cols()];
    values.chunks_mut(open.cols()).enumerate().for_each(|(row, out)| open.decode_row(row, out));
    values
}

fn rms(values: impl IntoIterator<Item = f32>) -> f64 {
    let squares: Vec<f64> = values.into_iter().map(|value| f64::from(value).powi(2)).collect();
    (squares.iter().sum::<f64>() / squares.len() as f64).sqrt()
}

/// Every codec, at widths that leave every kind of remainder.
fn samples() -> impl Iterator<Item = Tensor> {
    let widths = Codec::ALL.iter().flat_map(|&codec| [1, 3, 13, 45, 64].map(|n| (codec, n * codec.col_multiple())));
    let tensors = widths.filter(|&(_, cols)| cols < 4000).map(|(codec, cols)| Tensor::random("w", codec, 27, cols, 5));
    tensors.chain([Tensor::random_blr("w", 27, 72, 1, 24, 5)]).map(Result::unwrap)
}
