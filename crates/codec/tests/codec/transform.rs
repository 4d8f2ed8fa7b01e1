//! Weights that are stored in another basis, against the definition of that basis.

use crate::decode;
use lowbeam_codec::{Codec, InputTransform, Tensor};

const COLS: usize = 96;

fn assert_near(got: &[f32], want: &[f32]) {
    assert_eq!(got.len(), want.len());
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?} is not {want:?}");
}

/// A transform, and its matrix as `[stored columns][inputs]`. Sylvester's matrix has −1 where the row's and the
/// column's indices share an odd number of bits.
fn transform_and_matrix(block_len: usize) -> (InputTransform, Vec<Vec<f32>>) {
    let mut rng = fastrand::Rng::with_seed(block_len as u64);
    let mut order: Vec<u32> = (0..COLS as u32).collect();
    rng.shuffle(&mut order);
    let negated: Vec<bool> = (0..COLS).map(|_| rng.bool()).collect();
    let mut matrix = vec![vec![0.0; COLS]; COLS];
    for (row, entries) in matrix.iter_mut().enumerate() {
        for col in (0..COLS).filter(|col| col / block_len == row / block_len) {
            let is_negative = (((row & col) % block_len).count_ones() % 2 == 1) != negated[col];
            entries[order[col] as usize] = if is_negative { -1.0 } else { 1.0 } / (block_len as f32).sqrt();
        }
    }
    (InputTransform::hadamard(order, Some(&negated), block_len).unwrap(), matrix)
}

#[test]
fn a_transformed_matrix_is_its_stored_weights_times_the_transform() {
    let plain = Tensor::random("w", Codec::Q4_0, 5, COLS, 1).unwrap();
    let stored = plain.to_f32().unwrap();
    for block_len in [1, 2, 4, 8, 32] {
        let (transform, dense) = transform_and_matrix(block_len);
        let x = &stored[..COLS];
        let mut transformed = [0.0; COLS];
        transform.apply(x, &mut transformed);
        let want: Vec<f32> = dense.iter().map(|row| row.iter().zip(x).map(|(a, b)| a * b).sum()).collect();
        assert_near(&transformed, &want);

        let weight = |row: &[f32], input: usize| row.iter().zip(&dense).map(|(w, t)| w * t[input]).sum();
        let want: Vec<f32> = stored.chunks(COLS).flat_map(|row| (0..COLS).map(|input| weight(row, input))).collect();
        let tensor = plain.with_input_transform(transform.clone()).unwrap();
        let matrix = tensor.renamed("v").owned().unwrap().matrix().unwrap();
        assert_near(&tensor.to_f32().unwrap(), &want);
        assert_near(&decode(&matrix.slice_rows(2..5).unwrap()), &want[2 * COLS..]);
        assert_eq!(matrix.input_transform(), Some(&transform));
        assert_eq!(decode(&matrix.in_stored_basis()), stored);

        // Encoding starts from the weights themselves, and so leaves nothing to transform.
        let encoded = matrix.encode(Codec::F32).unwrap();
        assert_eq!(encoded.input_transform(), None);
        assert_near(&decode(&encoded.in_stored_basis()), &want);
    }
}

#[test]
fn what_is_no_orthogonal_transform_of_the_inputs_is_refused() {
    let in_order = |width: u32| (0..width).collect::<Vec<_>>();
    for (result, words) in [
        (InputTransform::permutation(vec![0, 0]), "each of them once"),
        (InputTransform::permutation(vec![0, 2]), "each of them once"),
        (InputTransform::hadamard(in_order(6), None, 3), "power of two"),
        (InputTransform::hadamard(in_order(6), None, 0), "power of two"),
        (InputTransform::hadamard(in_order(4096), None, 4096), "limit of 2048"),
        (InputTransform::hadamard(in_order(6), None, 4), "whole Hadamard blocks"),
        (InputTransform::hadamard(in_order(4), Some(&[true]), 4), "1 signs"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    let tensor = Tensor::from_f32("w", vec![2, 2], &[0.0; 4]);
    let swap = InputTransform::permutation(vec![1, 0]).unwrap();
    assert!(tensor.with_input_transform(InputTransform::permutation(in_order(3)).unwrap()).is_err());
    let swapped = tensor.with_input_transform(swap.clone()).unwrap();
    assert!(swapped.with_input_transform(swap).is_err() && swapped.matrix().unwrap().transposed().is_err());
}
