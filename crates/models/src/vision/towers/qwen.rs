//! Qwen's tower, from Qwen3-VL to Qwen4: a vision transformer for images of any shape, with 2-D RoPE, and an MLP that
//! merges neighbouring patches.
//!
//! Qwen3-VL also has DeepStack. Further such MLPs merge the results of some inner layers, and the text model adds those
//! to its own first layers.

use super::{HfConfigs, TowerKind};
use crate::Result;
use crate::blocks::norm::{NormArgs, norm};
use crate::builder::ModelBuilder;
use crate::config::Config;
use crate::limits::{MAX_MERGE_SIZE, MAX_WIDTH, ROPE_BASE};
use crate::rope::RopeArgs;
use crate::vision::builder::{FINAL_NORM, ProcessorArgs, TowerBuilder};
use crate::vision::decoder::mrope_sections;
use crate::vision::{Filter, ImageInput, ImageLayout, ImageTokens, Merge, Processor, Size, Tower, part_name};
use crate::weights::{Layer, MatrixSpec, Name};
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Value};
use serde_json::json;

pub const QWEN: TowerKind = TowerKind {
    projector_type: "qwen3vl_merger",
    families: &["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"],
    hf_names: NAMES,
    ollama_names: NAMES,
    hf_zero_centered_norms: &[],
    keys_from_hf,
    build,
};

/// Ollama's names are halfway between those of Hugging Face and of an mmproj file. MLX calls it `vision_tower`.
const NAMES: &[(&str, &str)] = &[
    ("visual.", "v."),
    ("vision_tower.", "v."),
    (".patch_embed.proj.", ".patch_embd."),
    (".patch_embed.", ".patch_embd."),
    (".pos_embed.", ".position_embd."),
    (".blocks.", ".blk."),
    (".norm1.", ".ln1."),
    (".norm2.", ".ln2."),
    (".attn.qkv.", ".attn_qkv."),
    (".attn.proj.", ".attn_out."),
    (".mlp.linear_fc1.", ".ffn_up."),
    (".mlp.linear_fc2.", ".ffn_down."),
    ("v.merger.norm.", "v.post_ln."),
    ("v.merger.linear_fc1.", "mm.0."),
    ("v.merger.linear_fc2.", "mm.2."),
    (".deepstack_merger_list.", ".deepstack."),
    (".deepstack_merger.", ".deepstack."),
    (".linear_fc", ".fc"),
];

const TOKENS: ImageTokens = ImageTokens {
    placeholder: "<|vision_start|><|image_pad|><|vision_end|>",
    image: "<|image_pad|>",
    stand_in: None,
    frame: &["<|vision_start|>", "<|vision_end|>"],
};

const MERGER: [Name; 2] = [Name::gguf_only("mm.0.weight"), Name::gguf_only("mm.2.weight")];
const DEEPSTACK_MERGER: [Name; 2] = [Name::gguf_only("{layer}.fc1.weight"), Name::gguf_only("{layer}.fc2.weight")];
const DEEPSTACK_NORM: Name = Name::gguf_only("{layer}.norm.weight");

/// transformers has this built in. The key of an mmproj file is that of the text model.
const EPSILON: f64 = 1e-6;
/// The published models' least tokens for an image, which mmproj files do not state.
const MIN_TOKENS: usize = 64;
/// The published models allow four times as many, at about ten times the work.
const DEFAULT_MAX_TOKENS: usize = 4096;

fn keys_from_hf(HfConfigs { vision, processor, .. }: &HfConfigs) -> Result<serde_json::Value> {
    let vision = vision.with_defaults(json!({"depth": 27, "hidden_size": 1152, "num_heads": 16, "patch_size": 16}));
    vision.expect("hidden_act", "gelu_pytorch_tanh")?;
    let rope = vision.section("rope_parameters")?.unwrap_or_default();
    rope.expect("rope_type", "axial")?;
    processor.required("image_mean", processor.get("image_mean"))?;
    let size = processor.section("size")?.unwrap_or_default();
    Ok(json!({
        "embedding_length": vision.get("hidden_size"),
        "block_count": vision.get("depth"),
        "attention.head_count": vision.get("num_heads"),
        "patch_size": vision.get("patch_size"),
        "spatial_merge_size": vision.get("spatial_merge_size"),
        "deepstack_visual_indexes": vision.get("deepstack_visual_indexes"),
        "rope.freq_base": rope.get("rope_theta"),
        "image_min_pixels": processor.get("min_pixels").or(size.get("shortest_edge")),
        "image_max_pixels": processor.get("max_pixels").or(size.get("longest_edge")),
    }))
}

/// One of DeepStack's mergers.
struct Tap {
    /// The layer whose result it reads.
    layer: usize,
    /// The number in its tensors' names.
    number: usize,
}

/// An mmproj file numbers the mergers by their layers, and the other formats from 0.
fn deepstack_taps(keys: &Config, layers: usize) -> Result<Vec<Tap>> {
    if let Some(is_tapped) = keys.list("is_deepstack_layers", layers, serde_json::Value::as_bool)? {
        return Ok((0..layers).filter(|&layer| is_tapped[layer]).map(|layer| Tap { layer, number: layer }).collect());
    }
    let as_layer = |value: &serde_json::Value| Some(value.as_u64()? as usize).filter(|&layer| layer < layers);
    let listed = keys.entries("deepstack_visual_indexes", as_layer)?.unwrap_or_default();
    ensure!(listed.is_sorted_by(|a, b| a < b), keys.unsupported("deepstack_visual_indexes", json!(listed)));
    Ok(listed.into_iter().enumerate().map(|(number, layer)| Tap { layer, number }).collect())
}

fn build(tower: &mut TowerBuilder) -> Result<Tower> {
    let merge_size = tower.keys.optional_size("spatial_merge_size", MAX_MERGE_SIZE)?.unwrap_or(2);
    let taps = deepstack_taps(&tower.keys, tower.layers)?;
    let patch_embedding = tower.patch_embedding()?;
    let mut vit = tower.vit_layer(EPSILON)?;
    let rope_base = tower.keys.optional_number("rope.freq_base", ROPE_BASE)?.unwrap_or(1e4);
    vit.attention.rope = Some(RopeArgs::axial(vit.attention.head_dim, rope_base));

    let encoder = tower.plan(|model| {
        let mut x = patch_embedding.with_positions(model)?;
        for layer in 0..model.dimensions.layers {
            x = vit.forward(model, x, layer)?;
            if let Some(index) = taps.iter().position(|tap| tap.layer == layer) {
                model.plan.output(&part_name(1 + index), x)?;
            }
        }
        norm(model, x, FINAL_NORM, model.dimensions.hidden, vit.layer.norm)
    })?;

    let merged_width = tower.hidden * merge_size.pow(2);
    let projector = tower.plan(|model| {
        let inputs = (0..=taps.len()).map(|part| model.plan.input(&part_name(part), merged_width));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let width = model.weights.given_or_rows(None, MERGER[1], MAX_WIDTH)?;
        model.weights.layout.layer_prefix = "v.deepstack";
        for (part, tap) in (1..).zip(&taps) {
            model.weights.layer = Layer::Model(tap.number);
            let x = norm(model, inputs[part], DEEPSTACK_NORM, merged_width, NormArgs::layer(EPSILON))?;
            let features = merger(model, x, DEEPSTACK_MERGER, width)?;
            model.plan.output(&part_name(part), features)?;
        }
        merger(model, inputs[0], MERGER, width)
    })?;

    Ok(Tower {
        processor: processor(tower, merge_size)?,
        encoder,
        channels_last: patch_embedding.channels_last,
        positions: tower.position_grid()?,
        merge: Merge::Concatenate,
        projector,
        input: ImageInput {
            deepstack_layers: taps.len(),
            mrope_sections: Some(mrope_sections(&tower.keys)?),
            ..ImageInput::default()
        },
        source: tower.source.clone(),
    })
}

/// An MLP with the exact GELU, whose result has `width` numbers.
fn merger(model: &mut ModelBuilder, x: Value, [first, second]: [Name; 2], width: usize) -> Result<Value> {
    let merged_width = model.plan.shape(x).width;
    let first = model.weights.projection(MatrixSpec::new(first, merged_width, merged_width).bias(true))?;
    let second = model.weights.projection(MatrixSpec::new(second, width, merged_width).bias(true))?;
    let x = model.linear(x, &first)?;
    let x = model.plan.activate(x, Activation::GeluErf)?;
    model.linear(x, &second)
}

fn processor(tower: &TowerBuilder, merge_size: usize) -> Result<Processor> {
    let token_side = tower.patch_size * merge_size;
    let token_pixels = token_side.pow(2);
    let stated_max = tower.keys.optional_size("image_max_pixels", usize::MAX)?.unwrap_or(usize::MAX);
    let max_pixels = match tower.max_tokens {
        Some(tokens) => tokens * token_pixels,
        None => stated_max.clamp(token_pixels, DEFAULT_MAX_TOKENS * token_pixels),
    };
    let min_pixels = tower.keys.optional_size("image_min_pixels", usize::MAX)?.unwrap_or(MIN_TOKENS * token_pixels);
    let max_tile_tokens = max_pixels / token_pixels;
    let args = ProcessorArgs { tokens: &TOKENS, merge_size, max_tile_tokens, filter: Filter::Bicubic };
    tower.processor(args, move |image| {
        let grid = token_grid(image, token_side, min_pixels.min(max_pixels), max_pixels);
        ImageLayout::whole(grid.map(|tokens| tokens * token_side), TOKENS.placeholder)
    })
}

/// transformers' `smart_resize`: the nearest size in whole tokens, scaled to lie within the bounds on its pixels.
fn token_grid(image: Size, token_side: usize, min_pixels: usize, max_pixels: usize) -> Size {
    let token_pixels = token_side.pow(2);
    let token_side = token_side as f64;
    let mut grid = image.map(|side| (side as f64 / token_side).round_ties_even() as usize);
    if grid.area() * token_pixels < min_pixels {
        let growth = (min_pixels as f64 / image.area() as f64).sqrt();
        grid = image.map(|side| (side as f64 * growth / token_side).ceil() as usize);
    }
    // Unlike in transformers, the upper bound also holds after rounding up, and for an image that is a thin line.
    if grid.area() * token_pixels > max_pixels {
        let shrinkage = (image.area() as f64 / max_pixels as f64).sqrt();
        grid = image.map(|side| ((side as f64 / shrinkage / token_side) as usize).clamp(1, max_pixels / token_pixels));
    }
    grid
}
