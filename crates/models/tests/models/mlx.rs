//! The folders that mlx-lm and mlx-vlm write give the results of the checkpoints that they converted.

use crate::common::{Fixture, list};

fn converted(source: &str) -> Fixture {
    Fixture::converted(&format!("mlx/{source}"), &format!("hf/{source}"))
}

#[test]
fn each_family_gives_the_results_of_transformers_and_converts_to_cmf() {
    for folder in list("mlx", "") {
        let fixture = converted(folder.trim_start_matches("mlx/"));
        fixture.assert_results();
        assert_eq!(lowbeam_models::export(&fixture.checkpoint).unwrap().model.layers, fixture.model().layers);
    }
}

/// Some converters add 1 to every norm weight but the delta net's, and do not say so.
#[test]
fn the_norms_of_qwen4_are_told_by_their_mean() {
    let with_added = |offset: f32| {
        let mut fixture = converted("qwen4_exp");
        for (name, tensor) in fixture.checkpoint.tensors.clone() {
            if name.contains("norm") && !name.contains("linear_attn") {
                let values: Vec<f32> = fixture.values(&name).iter().map(|weight| weight + offset).collect();
                fixture = fixture.insert(&name, tensor.shape(), &values);
            }
        }
        fixture
    };
    with_added(1.0).assert_results();
    with_added(0.5).assert_refused(&["MLX", "mean"]);
}
