//! What a trainer gets of a tensor and gives back, against the scalar decode.

use crate::decode;
use lowbeam_codec::{Alphabet, Codec, PlaneValues, Tensor, TrainablePlane};

const ROWS: usize = 24;
const COLS: usize = 256;

fn plane_weights(plane: &TrainablePlane) -> Vec<f32> {
    let PlaneValues { levels, scales, col_factors } = &plane.values;
    let scale = |index: usize| scales.get(index * scales.len() / levels.len()).unwrap_or(&1.0);
    let col_factor = |index: usize| col_factors.get(index % plane.cols).unwrap_or(&1.0);
    let mut weights: Vec<f32> =
        (0..levels.len()).map(|index| levels[index] * scale(index) * col_factor(index)).collect();
    for &(index, value) in &plane.outliers {
        weights[index] = value;
    }
    weights
}

fn term_weights(term: &[TrainablePlane]) -> Vec<f32> {
    let outer = plane_weights(&term[0]);
    let Some(inner) = term.get(1).map(plane_weights) else { return outer };
    let rank = term[0].cols;
    let weight =
        |index: usize| (0..rank).map(|k| outer[index / COLS * rank + k] * inner[k * COLS + index % COLS]).sum();
    (0..ROWS * COLS).map(weight).collect()
}

/// The RMS of the difference between a tensor and the sum of these terms, over that of the tensor.
fn error(tensor: &Tensor, terms: &[Vec<TrainablePlane>]) -> f32 {
    let decoded = decode(&tensor.matrix().unwrap());
    let terms: Vec<Vec<f32>> = terms.iter().map(|term| term_weights(term)).collect();
    let difference = |index: usize| decoded[index] - terms.iter().map(|term| term[index]).sum::<f32>();
    let squared_error: f32 = (0..decoded.len()).map(|index| difference(index).powi(2)).sum();
    (squared_error / decoded.iter().map(|weight| weight * weight).sum::<f32>()).sqrt()
}

fn values_of(terms: &[Vec<TrainablePlane>]) -> Vec<PlaneValues> {
    terms.iter().flatten().map(|plane| plane.values.clone()).collect()
}

#[test]
fn the_planes_make_the_weights_before_and_after_training() {
    let mut frozen = Vec::new();
    for codec in Codec::every() {
        let tensor = Tensor::random("w", codec, ROWS, COLS, 1).unwrap();
        let mut terms = tensor.to_trainable().unwrap();
        assert!(error(&tensor, &terms) < 1e-6, "{codec}");
        let untrained = tensor.with_trained(&values_of(&terms)).unwrap();
        assert_eq!(untrained.to_f32().unwrap(), tensor.to_f32().unwrap(), "{codec}");

        for TrainablePlane { alphabet, values, .. } in terms.iter_mut().flatten() {
            for (index, factor) in values.scales.iter_mut().chain(&mut values.col_factors).enumerate() {
                *factor *= 0.5 + (index % 7) as f32 / 5.0;
            }
            if *alphabet != Alphabet::Fixed {
                values.levels.rotate_left(3);
            }
        }
        let trained = tensor.with_trained(&values_of(&terms)).unwrap();
        assert_eq!((trained.codec(), trained.payload_len()), (codec, tensor.payload_len()));
        assert!(error(&trained, &terms) < 3e-3, "{codec}: {}", error(&trained, &terms));
        if error(&tensor, &terms) < 0.1 {
            frozen.push(codec);
        }
    }
    let trained = [Codec::Blr, Codec::Q1t, Codec::Q1s, Codec::Q4tp, Codec::Q4Tiled, Codec::VbitRo, Codec::TRELLIS];
    assert!(trained.iter().all(|codec| !frozen.contains(codec)), "{frozen:?}");
}

#[test]
fn values_that_the_codec_cannot_hold_are_refused() {
    let tensor = Tensor::random("w", Codec::Q1, ROWS, COLS, 1).unwrap();
    let refusal = |spoil: fn(&mut PlaneValues)| {
        let mut planes = values_of(&tensor.to_trainable().unwrap());
        spoil(&mut planes[0]);
        tensor.with_trained(&planes).unwrap_err().to_string()
    };
    assert!(refusal(|plane| plane.levels[0] = 0.0).contains("not one that the codec has"));
    assert!(refusal(|plane| plane.scales[0] = f32::NAN).contains("beyond the range"));
    assert!(refusal(|plane| plane.scales.truncate(1)).contains("another shape"));
}
