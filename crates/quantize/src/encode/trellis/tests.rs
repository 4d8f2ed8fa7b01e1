use super::*;
use crate::linalg::{difference, gram, row_major};
use faer::Mat;
use lowbeam_codec::{Codec, Tensor};
use std::sync::Arc;

fn gaussian(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos()).collect()
}

fn errors(bits: f64, hessian: &Mat<f32>, weights: &[f32]) -> Vec<f32> {
    let trellis = Trellis::with_bits(bits).unwrap();
    let width = hessian.nrows();
    let rows = weights.len() / width;
    let read_rows = |first_row: usize, out: &mut [f32]| {
        out.copy_from_slice(&weights[first_row * width..][..out.len()]);
        Ok(())
    };
    let payload = encode("weights", trellis, &Ldlq::new(hessian.as_ref()).unwrap(), rows, &read_rows).unwrap();
    let tensor = Tensor::new("weights", Codec::Trellis(trellis), vec![rows, width], Arc::new(payload)).unwrap();
    difference(&tensor.to_f32().unwrap(), weights)
}

/// No code has less than `4^−bits` (Shannon). Max's best scalar levels have 0.117, 0.0345, 0.0095 and 0.0025 at 2 to 5
/// bits, which is 1.9 to 2.6 times that.
#[test]
fn gaussian_weights_lose_little_more_than_any_code_must() {
    let weights = gaussian(1, 64 * 576);
    for trellis in Trellis::all() {
        let error = sum_of_squares(&errors(trellis.bits(), &Mat::identity(576, 576), &weights));
        let over_limit = error / sum_of_squares(&weights) * 4f64.powf(trellis.bits());
        assert!((1.0..1.2 + 0.1 * trellis.bits()).contains(&over_limit), "{over_limit} at {} bits", trellis.bits());
    }
}

#[test]
fn errors_move_to_where_the_inputs_are_small() {
    const WIDTH: usize = 192;
    // The inputs are noise, and a much larger part that lies in 16 directions.
    let large = row_major(&gaussian(1, 1024 * 16), 16) * row_major(&gaussian(2, 16 * WIDTH), WIDTH);
    let inputs = large + row_major(&gaussian(3, 1024 * WIDTH), WIDTH);
    let weights = gaussian(4, 70 * WIDTH);
    let loss = |hessian| (row_major(&errors(3.0, &hessian, &weights), WIDTH) * inputs.transpose()).squared_norm_l2();
    let gain = loss(Mat::identity(WIDTH, WIDTH)) / loss(gram(inputs.as_ref()));
    assert!(gain > 3.0, "{gain}");
}

#[test]
fn a_huge_weight_is_not_clipped_and_a_row_of_zeros_stays() {
    const WIDTH: usize = 15 * 256;
    let mut weights = gaussian(1, 4 * WIDTH);
    weights[..WIDTH].fill(0.0);
    // One Hadamard block then has most of this row's energy.
    weights[WIDTH + 7] = 150.0;
    let errors = errors(4.0, &Mat::identity(WIDTH, WIDTH), &weights);
    assert_eq!(sum_of_squares(&errors[..WIDTH]), 0.0);
    assert!(errors[WIDTH + 7].abs() < 3.0, "{}", errors[WIDTH + 7]);
}
