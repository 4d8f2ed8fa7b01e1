//! Weights in a Hadamard basis. The GGUF fixture has llama.cpp's results, and meets them with the other fixtures.

use crate::common::{Fixture, assert_close};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_format::Format;
use lowbeam_models::{check_replacement, export};
use serde_json::{Value, json};

const BLOCK_LEN: usize = 64;
const WIDTHS: [usize; 2] = [128, 256];
const EMBEDDING: &str = "model.embed_tokens.weight";
const DOWN: &str = "model.layers.1.mlp.down_proj.weight";

fn signs(width: usize) -> Vec<f32> {
    (0..width).map(|input| if (input * input + width / 128) % 7 < 3 { -1.0 } else { 1.0 }).collect()
}

/// `W · D · H`, by the definition of Sylvester's matrix.
fn rotate(weights: &[f32], width: usize) -> Vec<f32> {
    let signs = signs(width);
    let rotated = |index: usize| {
        let block_start = index / BLOCK_LEN * BLOCK_LEN;
        let terms = (0..BLOCK_LEN).map(|within| {
            let term = weights[block_start + within] * signs[(block_start + within) % width];
            if (within & index).count_ones().is_multiple_of(2) { term } else { -term }
        });
        terms.sum::<f32>() / (BLOCK_LEN as f32).sqrt()
    };
    (0..weights.len()).map(rotated).collect()
}

/// The header's description, with the names that cortiq's converter leaves in it.
fn description(forward_names: &[&str]) -> Value {
    json!({"arch": {"prism_hadamard": {
        "version": 1, "block_size": BLOCK_LEN, "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension", "sign_mode": "explicit", "widths": WIDTHS, "signs": WIDTHS.map(signs).concat(),
        "forward_weight_names": forward_names.iter().map(|name| format!("language_model.{name}")).collect::<Vec<_>>(),
        "inverse_weight_names": [format!("language_model.{EMBEDDING}")], "gdn_v_grouped": true, "activation_f16": true,
    }}})
}

/// A CMF fixture whose embedding, which is also its LM head, and some other matrices are rotated.
fn rotated_cmf() -> Fixture {
    let names = ["model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight", DOWN];
    let mut fixture = Fixture::open("cmf/qwen3-f16");
    for name in names.into_iter().chain([EMBEDDING]) {
        let shape = fixture.checkpoint.tensors[name].shape().to_vec();
        let rotated = rotate(&fixture.values(name), shape[1]);
        fixture = fixture.insert(name, &shape, &rotated);
    }
    let mut fixture = fixture.set(description(&names));
    fixture.name = "the rotated CMF".into();
    fixture
}

#[test]
fn a_rotated_cmf_gives_the_results_of_the_plain_one_and_exports_as_that() {
    let mut fixture = rotated_cmf();
    fixture.assert_results();

    let exported = export(&fixture.checkpoint).unwrap();
    assert!(exported.arch.get("prism_hadamard").is_none());
    fixture.checkpoint.format = Format::Cmf;
    fixture.checkpoint.config = json!({"arch": exported.arch});
    fixture.checkpoint.tensors =
        exported.tensors.into_iter().map(|(tensor, _)| (tensor.name().into(), tensor)).collect();
    fixture.assert_results();
}

/// q2tp's levels are `code − 1.5`, and the affine ones `code − 1`.
#[test]
fn affine_levels_lie_half_a_step_above_those_of_q2tp() {
    let mut fixture = Fixture::open("cmf/qwen3-q2tp").set(description(&[DOWN]));
    let is_q2tp = |tensor: &&Tensor| tensor.codec() == Codec::Q2tp;
    let tensor = fixture.checkpoint.tensors.values().find(is_q2tp).unwrap().clone();
    let affine = json!({
        "version": 1, "profile": "q2tp_affine", "group_size": 32, "correction_scale": 0.5,
        "target_names": [tensor.name()],
    });
    fixture = fixture.set(json!({"arch": {"prism_hadamard": {"affine": affine}}}));
    let model = fixture.model();
    let matrix = model.plan.weights().iter().find(|matrix| matrix.name() == tensor.name()).unwrap();
    let mut found = vec![0.0; matrix.rows() * matrix.cols()];
    matrix.in_stored_basis().open().unwrap().take_rows(0, &mut found);

    // Every block of the fixture has some weight of level ±0.5, which gives its half step.
    let shift = |block: &[f32]| {
        let half_step = block.iter().map(|weight| weight.abs()).fold(f32::MAX, f32::min);
        block.iter().map(|weight| weight + half_step).collect::<Vec<_>>()
    };
    assert_close("affine", &found, &tensor.to_f32().unwrap().chunks(32).flat_map(shift).collect::<Vec<_>>());
}

#[test]
fn a_description_that_is_damaged_or_unknown_is_refused() {
    for (patch, words) in [
        (json!({"version": 2}), "version"),
        (json!({"block_size": 48}), "power of two"),
        (json!({"block_size": 256}), "whole Hadamard blocks"),
        (json!({"block_size": 4096}), "2048"),
        (json!({"transform": "fourier"}), "fourier"),
        (json!({"axis": "output"}), "axis"),
        (json!({"sign_mode": "seeded"}), "seeded"),
        (json!({"widths": [128]}), "384 entries"),
        (json!({"widths": [128, 128, 128]}), "twice"),
        (json!({"widths": [320, 64]}), "lacks signs"),
        (json!({"signs": vec![0.5; 384]}), "0.5"),
        (json!({"forward_weight_names": []}), "forward_weight_names"),
        (json!({"forward_weight_names": ["nothing"]}), "lacks tensor nothing"),
        (json!({"forward_weight_names": [DOWN, DOWN]}), "transformed twice"),
        (json!({"affine": {"profile": "q2tp_affine", "target_names": [DOWN]}}), "only q2tp"),
        (json!({"outputs_too": true}), "outputs_too"),
    ] {
        rotated_cmf().set(json!({"arch": {"prism_hadamard": patch}})).assert_refused(&[words]);
    }
    let gguf = || Fixture::open("gguf/qwen3_5_moe-hadamard");
    gguf().set(json!({"prism.hadamard.second_block": 4})).assert_refused(&["second_block"]);
    gguf().unset(&["prism.hadamard.sign_values"]).assert_refused(&["sign_values"]);
}

#[test]
fn no_skill_replaces_a_tensor_of_a_rotated_base() {
    let base = rotated_cmf().checkpoint;
    let error = check_replacement(&base, &base.tensors[DOWN]).unwrap_err();
    assert!(error.to_string().contains("Hadamard basis"), "{error}");
}
