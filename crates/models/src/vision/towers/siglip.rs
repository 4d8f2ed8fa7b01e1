//! SigLIP, a plain vision transformer for squares of one size.
//!
//! Gemma 3 squeezes an image into one square, and averages neighbouring patches. Idefics3, which SmolVLM is, cuts it
//! into tiles, and lays neighbouring patches side by side.

use super::{HfConfigs, TowerKind};
use crate::Result;
use crate::blocks::norm::{NormArgs, norm};
use crate::limits::{EPSILON, MAX_IMAGE_TOKENS, MAX_MERGE_SIZE, MAX_TILED_SIDE, MAX_WIDTH};
use crate::vision::builder::{FINAL_NORM, ProcessorArgs, TowerBuilder};
use crate::vision::decoder::BidirectionalLayers;
use crate::vision::{Filter, ImageInput, ImageLayout, ImageTokens, Merge, Processor, Size, Tower, part_name};
use crate::weights::{MatrixSpec, Name};
use lowbeam_error::ensure;
use lowbeam_plan::Plan;
use serde_json::{Value, json};

pub const GEMMA3: TowerKind = TowerKind {
    projector_type: "gemma3",
    families: &["gemma3"],
    hf_names: NAMES,
    ollama_names: NAMES,
    hf_zero_centered_norms: &["mm.soft_emb_norm.weight"],
    keys_from_hf: gemma3_keys,
    build: gemma3,
};

pub const IDEFICS3: TowerKind = TowerKind {
    projector_type: "idefics3",
    families: &["llama"],
    hf_names: NAMES,
    ollama_names: &[],
    hf_zero_centered_norms: &[],
    keys_from_hf: idefics3_keys,
    build: idefics3,
};

/// Ollama's names are halfway between those of Hugging Face and of an mmproj file.
const NAMES: &[(&str, &str)] = &[
    ("vision_tower.vision_model.", "v."),
    ("vision_tower.", "v."),
    ("vision_model.", "v."),
    ("multi_modal_projector.", "mm."),
    ("connector.modality_projection.proj.", "mm.model.fc."),
    ("mm_input_projection_weight", "input_projection.weight"),
    ("mm.mm_", "mm."),
    (".embeddings.", "."),
    ("_embedding.", "_embd."),
    (".encoder.layers.", ".blk."),
    (".layer_norm", ".ln"),
    (".post_layernorm.", ".post_ln."),
    (".self_attn.", ".attn_"),
    ("_proj.", "."),
    (".attn_output.", ".attn_out."),
    (".mlp.fc1.", ".ffn_up."),
    (".mlp.fc2.", ".ffn_down."),
];

const GEMMA3_TOKENS: ImageTokens = ImageTokens {
    placeholder: "<start_of_image>",
    image: "<image_soft_token>",
    stand_in: Some("<pad>"),
    frame: &["<start_of_image>", "<end_of_image>"],
};
const GEMMA3_TEXT: &str = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n";

const IDEFICS3_TOKENS: ImageTokens =
    ImageTokens { placeholder: "<image>", image: "<image>", stand_in: None, frame: &["<fake_token_around_image>"] };

const MERGE_SIZE: &str = "projector.scale_factor";
/// The most tiles along a side. The published models have up to 5.
const MAX_TILES: usize = 16;

fn gemma3_keys(hf: &HfConfigs) -> Result<Value> {
    let mut keys = siglip_keys(hf, json!({"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}))?;
    keys["tokens_per_image"] = hf.config.optional_size("mm_tokens_per_image", MAX_IMAGE_TOKENS)?.unwrap_or(256).into();
    Ok(keys)
}

fn idefics3_keys(hf: &HfConfigs) -> Result<Value> {
    let mut keys = siglip_keys(hf, json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}))?;
    let section = |key| hf.processor.required(key, hf.processor.section(key)?);
    section("max_image_size")?.expect("longest_edge", keys["image_size"].clone())?;
    keys["preproc_image_size"] = section("size")?.size("longest_edge", MAX_TILED_SIDE)?.into();
    keys["preproc_splits"] = hf.processor.optional_flag("do_image_splitting")?.into();
    keys[MERGE_SIZE] = hf.config.get("scale_factor").cloned().into();
    Ok(keys)
}

/// `defaults` are those of transformers that differ between the two models.
fn siglip_keys(hf: &HfConfigs, defaults: Value) -> Result<Value> {
    let vision = hf.vision.with_defaults(defaults).with_defaults(json!({"num_hidden_layers": 12, "image_size": 224}));
    vision.expect("hidden_act", "gelu_pytorch_tanh")?;
    Ok(json!({
        "embedding_length": vision.get("hidden_size"),
        "block_count": vision.get("num_hidden_layers"),
        "attention.head_count": vision.get("num_attention_heads"),
        "attention.layer_norm_epsilon": vision.get("layer_norm_eps"),
        "image_size": vision.get("image_size"),
        "patch_size": vision.get("patch_size"),
    }))
}

fn gemma3(tower: &mut TowerBuilder) -> Result<Tower> {
    const NORM: Name = Name::gguf_only("mm.soft_emb_norm.weight");
    let side = tower.keys.size("image_size", MAX_TILED_SIDE)?;
    let merge_size = match tower.keys.optional_size("tokens_per_image", MAX_IMAGE_TOKENS)? {
        Some(tokens) => side / tower.patch_size / tokens.isqrt(),
        None => tower.keys.optional_size(MERGE_SIZE, MAX_MERGE_SIZE)?.unwrap_or(4),
    };
    let max_tile_tokens = tile_tokens(tower, side, merge_size)?;
    let args = ProcessorArgs { tokens: &GEMMA3_TOKENS, merge_size, max_tile_tokens, filter: Filter::Bilinear };
    let processor = tower.processor(args, move |_| ImageLayout::whole(Size::square(side), GEMMA3_TEXT))?;

    let hidden = tower.hidden;
    let norm_args = NormArgs::rms(epsilon(tower)?);
    let projection = tower.tensor("mm.input_projection.weight")?.matrix()?.transposed()?;
    let projector = tower.plan(|model| {
        let x = model.plan.input(&part_name(0), hidden)?;
        let x = norm(model, x, NORM, hidden, norm_args)?;
        let weight = model.plan.weight(projection);
        model.plan.linear(x, weight, None)
    })?;
    let merge = Merge::Average { scale: vec![1.0; hidden].into(), shift: vec![0.0; hidden].into() };
    let input = ImageInput { bidirectional: BidirectionalLayers::All, ..ImageInput::default() };
    Ok(Tower { merge, input, ..siglip(tower, processor, projector)? })
}

fn idefics3(tower: &mut TowerBuilder) -> Result<Tower> {
    const PROJECTION: Name = Name::gguf_only("mm.model.fc.weight");
    let tile = tower.keys.size("image_size", MAX_TILED_SIDE)?;
    let merge_size = tower.keys.optional_size(MERGE_SIZE, MAX_MERGE_SIZE)?.unwrap_or(2);
    let max_tile_tokens = tile_tokens(tower, tile, merge_size)?;
    // The first mmproj files lack this key. Their models have four tiles a side.
    let stated = tower.keys.optional_size("preproc_image_size", MAX_TILED_SIDE.min(MAX_TILES * tile))?;
    let mut longest_side = stated.unwrap_or(MAX_TILED_SIDE.min(4 * tile));
    if let Some(max_tokens) = tower.max_tokens {
        let tiles_a_side = (max_tokens / max_tile_tokens).saturating_sub(1).isqrt().max(1);
        longest_side = longest_side.min(tiles_a_side * tile);
    }
    let splits = tower.keys.optional_flag("preproc_splits")?.unwrap_or(true);
    let args = ProcessorArgs { tokens: &IDEFICS3_TOKENS, merge_size, max_tile_tokens, filter: Filter::Lanczos };
    let processor = tower.processor(args, move |image| tiled_layout(image, longest_side, tile, splits))?;

    let merged_width = tower.hidden * merge_size.pow(2);
    let projector = tower.plan(|model| {
        let x = model.plan.input(&part_name(0), merged_width)?;
        let width = model.weights.given_or_rows(None, PROJECTION, MAX_WIDTH)?;
        let projection = model.weights.projection(MatrixSpec::new(PROJECTION, width, merged_width))?;
        model.linear(x, &projection)
    })?;
    siglip(tower, processor, projector)
}

/// Adds the encoder to a processor and a projector.
fn siglip(tower: &mut TowerBuilder, processor: Processor, projector: Plan) -> Result<Tower> {
    // SigLIP's pooling head makes one vector of a whole image, which no language model reads.
    tower.stored.ignore(|name| name.starts_with("v.head."));
    let patch_embedding = tower.patch_embedding()?;
    let vit = tower.vit_layer(epsilon(tower)?)?;
    let encoder = tower.plan(|model| {
        let mut x = patch_embedding.with_positions(model)?;
        for layer in 0..model.dimensions.layers {
            x = vit.forward(model, x, layer)?;
        }
        norm(model, x, FINAL_NORM, model.dimensions.hidden, vit.layer.norm)
    })?;
    Ok(Tower {
        processor,
        encoder,
        channels_last: patch_embedding.channels_last,
        positions: tower.position_grid()?,
        merge: Merge::Concatenate,
        projector,
        input: ImageInput::default(),
        source: tower.source.clone(),
    })
}

fn epsilon(tower: &TowerBuilder) -> Result<f64> {
    Ok(tower.keys.optional_number("attention.layer_norm_epsilon", EPSILON)?.unwrap_or(1e-6))
}

/// The tokens of a square with a side of so many pixels. Any pixels beyond its last whole patch are not seen.
fn tile_tokens(tower: &TowerBuilder, side: usize, merge_size: usize) -> Result<usize> {
    let patches = side / tower.patch_size;
    let fits = merge_size > 0 && patches > 0 && patches.is_multiple_of(merge_size);
    ensure!(fits, "the vision tower's {patches} patches a side cannot be merged in squares of {merge_size}");
    Ok((patches / merge_size).pow(2))
}

/// Idefics3 scales an image to a fixed longest side, and then stretches it to whole tiles.
fn tiled_layout(image: Size, longest_side: usize, tile: usize, splits: bool) -> ImageLayout {
    let scaled = with_longest_side(image, longest_side).map(|side| side.next_multiple_of(2).clamp(1, longest_side));
    let mut stretched = Size::square(tile);
    if splits {
        let whole_tiles = |side: usize| side.max(1).next_multiple_of(tile);
        stretched = with_longest_side(scaled, whole_tiles(longest_side)).map(whole_tiles);
    }
    let mut layout = ImageLayout { resizes: vec![scaled, stretched], tile: Size::square(tile), text: String::new() };
    if layout.tile_count() > 1 {
        let grid = layout.grid();
        for row in 1..=grid.height {
            for column in 1..=grid.width {
                layout.text += &format!("<fake_token_around_image><row_{row}_col_{column}><image>");
            }
            layout.text += "\n";
        }
        layout.text += "\n";
    }
    layout.text += "<fake_token_around_image><global-img><image><fake_token_around_image>";
    layout
}

/// Keeps the aspect ratio, and rounds the shorter side down by the same steps in floats as transformers does.
fn with_longest_side(size: Size, longest: usize) -> Size {
    let aspect_ratio = size.width as f64 / size.height as f64;
    if size.width >= size.height {
        Size { width: longest, height: (longest as f64 / aspect_ratio) as usize }
    } else {
        Size { width: (longest as f64 * aspect_ratio) as usize, height: longest }
    }
}
