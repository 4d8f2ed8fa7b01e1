//! Models with random weights.

use crate::common::logits;
use lowbeam_codec::Codec;
use lowbeam_models::{SHAPES, TINY_FAMILIES, random, random_tiny};

#[test]
fn shapes_have_the_published_number_of_weights() {
    // In millions, with the embedding.
    for (shape, expected) in
        SHAPES.iter().zip([596, 8190, 30_532, 26_893, 8190, 25_232, 20_908, 34_659, 35_134, 31_577, 29_943])
    {
        let model = random(shape, Codec::Q4_0).unwrap();
        let weights: usize = model.plan.weights().iter().map(|matrix| matrix.rows() * matrix.cols()).sum();
        assert_eq!((weights as f64 / 1e6).round() as usize, expected, "{shape}");
    }
}

#[test]
fn blr_spares_the_tables_and_the_sensitive_matrices() {
    for matrix in random("qwen3.8-27b", Codec::Blr).unwrap().plan.weights() {
        let expected = match matrix.rows() {
            248_320 => Codec::Q4tp,
            48 => Codec::F16,
            _ => Codec::Blr,
        };
        assert_eq!(matrix.codec(), expected, "{}", matrix.name());
    }
}

#[test]
fn tiny_models_give_lively_logits_in_every_codec() {
    for family in TINY_FAMILIES {
        for &codec in Codec::ALL {
            let model = random_tiny(family, codec).unwrap_or_else(|error| panic!("{family} in {codec:?}: {error}"));
            assert_eq!(model.family, *family);
            let last = logits(&model, &[&[5, 383, 0]]).pop().unwrap();
            let rms = (last.iter().map(|logit| logit * logit).sum::<f32>() / last.len() as f32).sqrt();
            assert!((0.3..4.0).contains(&rms), "{family} in {codec:?} has logits of RMS {rms}");
        }
    }
}

#[test]
fn the_weights_are_the_same_every_time() {
    let run = || logits(&random_tiny("qwen3_5_moe", Codec::Q4tp).unwrap(), &[&[1, 2]]);
    assert_eq!(run(), run());
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    assert!(random("qwen3-7b", Codec::F16).err().unwrap().to_string().contains("qwen3-8b"));
    assert!(random_tiny("bert", Codec::F16).err().unwrap().to_string().contains("gemma3"));
}
