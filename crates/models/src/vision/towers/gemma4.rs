//! Gemma 4's tower: Gemma's layers with 2-D RoPE, for images of any shape, and the mean of neighbouring patches. The
//! E2B and the E4B clamp the input and the result of each projection.
//!
//! The 12B, which is called unified, has no layers. It projects a token's pixels straight into the text model.

use super::{HfConfigs, TowerKind};
use crate::Result;
use crate::blocks::attention::{K_NORM, K_PROJ, O_PROJ, Q_NORM, Q_PROJ, V_PROJ};
use crate::blocks::layer::{LayerArgs, LayerNorms, decoder_layer};
use crate::blocks::mlp::{DOWN_PROJ, GATE_PROJ, UP_PROJ};
use crate::blocks::norm::{NormArgs, NormWeight, norm};
use crate::builder::ModelBuilder;
use crate::limits::{EPSILON, MAX_HEADS, MAX_IMAGE_TOKENS, MAX_MERGE_SIZE, MAX_WIDTH, ROPE_BASE};
use crate::rope::RopeArgs;
use crate::vision::builder::{INPUT_PROJECTION, POSITION_TABLE, PRE_NORMS, ProcessorArgs, TowerBuilder, misshapen};
use crate::vision::decoder::{BidirectionalLayers, IS_BIDIRECTIONAL};
use crate::vision::{
    Filter, ImageInput, ImageLayout, ImageTokens, Merge, POSITIONS_INPUT, PositionEmbedding, Size, Tower, part_name,
};
use crate::weights::{MatrixSpec, Name, TensorKey};
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Attention, Norm, NormKind, Plan, Value};
use serde_json::json;
use std::collections::BTreeMap;

pub const GEMMA4: TowerKind = TowerKind {
    projector_type: "gemma4v",
    families: &["gemma4"],
    hf_names: &[
        ("embed_vision.embedding_projection.", "mm.input_projection."),
        ("vision_tower.", "v."),
        (".patch_embedder.input_proj.", ".patch_embd."),
        (".patch_embedder.position_embedding_table", ".position_embd.weight"),
        (".encoder.layers.", ".blk."),
        (".input_layernorm.", ".ln1."),
        (".post_attention_layernorm.", ".attn_post_norm."),
        (".pre_feedforward_layernorm.", ".ln2."),
        (".post_feedforward_layernorm.", ".ffn_post_norm."),
        (".self_attn.o_proj.", ".attn_out."),
        (".self_attn.", ".attn_"),
        (".mlp.", ".ffn_"),
        ("_proj.", "."),
        (".linear.", "."),
    ],
    ollama_names: &[],
    hf_zero_centered_norms: &[],
    keys_from_hf,
    build,
};

/// llama.cpp's converter calls its text model `gemma4`.
pub const GEMMA4_UNIFIED: TowerKind = TowerKind {
    projector_type: "gemma4uv",
    families: &["gemma4_unified", "gemma4"],
    hf_names: &[
        (".multimodal_embedder.", "."),
        ("embed_vision.embedding_projection.", "mm.input_projection."),
        ("embed_vision.", "v."),
        ("vision_embedder.", "v."),
        (".patch_dense.", ".patch_embd."),
        (".patch_ln", ".patch_norm."),
        (".pos_norm.", ".patch_norm.3."),
        (".pos_embedding", ".position_embd.weight"),
    ],
    keys_from_hf: unified_keys_from_hf,
    build: build_unified,
    ..GEMMA4
};

const TOKENS: ImageTokens = ImageTokens {
    placeholder: "<|image|>",
    image: "<|image|>",
    stand_in: Some("<pad>"),
    frame: &["<|image>", "<image|>"],
};
const TEXT: &str = "<|image><|image|><image|>";

const NORMS: LayerNorms = LayerNorms {
    after_mixer: Some(Name::gguf_only("{layer}.attn_post_norm.weight")),
    after_ffn: Some(Name::gguf_only("{layer}.ffn_post_norm.weight")),
    ..PRE_NORMS
};
const MERGE_SIZE: &str = "projector.scale_factor";
const DEFAULT_TOKENS: usize = 280;

fn keys_from_hf(hf: &HfConfigs) -> Result<serde_json::Value> {
    let vision = hf.vision.with_defaults(json!({
        "hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "head_dim": 64, "patch_size": 16,
    }));
    vision.expect("hidden_activation", "gelu_pytorch_tanh")?;
    let rope = vision.section("rope_parameters")?.unwrap_or_default();
    hf.processor.refuse(&["do_normalize"])?;
    Ok(json!({
        "embedding_length": vision.get("hidden_size"),
        "block_count": vision.get("num_hidden_layers"),
        "attention.head_count": vision.get("num_attention_heads"),
        "attention.key_length": vision.get("head_dim"),
        "attention.layer_norm_epsilon": vision.get("rms_norm_eps"),
        "rope.freq_base": rope.get("rope_theta"),
        "patch_size": vision.get("patch_size"),
        MERGE_SIZE: vision.get("pooling_kernel_size"),
        "tokens_per_image": hf.processor.get("max_soft_tokens"),
        "channels_last": true,
    }))
}

fn unified_keys_from_hf(hf: &HfConfigs) -> Result<serde_json::Value> {
    let mut keys = keys_from_hf(hf)?;
    keys["embedding_length"] = hf.vision.optional_size("mm_embed_dim", MAX_WIDTH)?.unwrap_or(3840).into();
    keys["block_count"] = 0.into();
    Ok(keys)
}

fn build(tower: &mut TowerBuilder) -> Result<Tower> {
    let patch_embedding = tower.patch_embedding()?;
    let layer = Gemma4Layer::new(tower)?;
    let encoder = tower.plan(|model| {
        let mut x = patch_embedding.with_positions(model)?;
        for index in 0..model.dimensions.layers {
            model.begin_layer(index)?;
            let attention = |model: &mut ModelBuilder, x| layer.attention(model, x);
            x = decoder_layer(model, x, &layer.args, attention, |model, x| layer.mlp(model, x))?;
        }
        Ok(x)
    })?;

    // The mean is multiplied by the root of the hidden size, and then standardised: `(x − bias) · scale`.
    let hidden = tower.hidden;
    let bias = tower.optional_vector("v.std_bias")?.unwrap_or(vec![0.0; hidden].into());
    let scale = tower.optional_vector("v.std_scale")?.unwrap_or(vec![1.0; hidden].into());
    let merge = Merge::Average {
        shift: bias.iter().zip(scale.iter()).map(|(bias, scale)| -bias * scale).collect(),
        scale: scale.iter().map(|scale| scale * (hidden as f32).sqrt()).collect(),
    };
    let merge_size = merge_size(tower)?;
    let mut built = with_encoder(tower, encoder, patch_embedding.channels_last, merge_size)?;
    // This tower takes colours from −1 to 1.
    built.processor.mean = [0.5; 3];
    built.processor.deviation = [0.5; 3];
    Ok(Tower { merge, ..built })
}

fn build_unified(tower: &mut TowerBuilder) -> Result<Tower> {
    const PIXELS_NORM: Name = Name::gguf_only("v.patch_norm.1.weight");
    const PROJECTION_NORM: Name = Name::gguf_only("v.patch_norm.2.weight");
    const POSITIONS_NORM: Name = Name::gguf_only("v.patch_norm.3.weight");
    // The config counts in the small patches of the other towers. This one has one patch for each token.
    tower.patch_size *= merge_size(tower)?;
    let patch_embedding = tower.patch_embedding()?;
    let norm_args = NormArgs::layer(1e-5);
    let encoder = tower.plan(|model| {
        let hidden = model.dimensions.hidden;
        let pixels = patch_embedding.input(model)?;
        let positions = model.plan.input(POSITIONS_INPUT, hidden)?;
        let x = norm(model, pixels, PIXELS_NORM, model.plan.shape(pixels).width, norm_args)?;
        let x = patch_embedding.project(model, x)?;
        let x = norm(model, x, PROJECTION_NORM, hidden, norm_args)?;
        let x = model.plan.add(x, positions)?;
        norm(model, x, POSITIONS_NORM, hidden, norm_args)
    })?;
    let mut built = with_encoder(tower, encoder, patch_embedding.channels_last, 1)?;
    built.processor.mean = [0.0; 3];
    built.processor.deviation = [1.0; 3];
    Ok(built)
}

/// Adds what both kinds share: the positions, the projector and the processor.
fn with_encoder(tower: &mut TowerBuilder, encoder: Plan, channels_last: bool, merge_size: usize) -> Result<Tower> {
    let hidden = tower.hidden;
    let norm_args = NormArgs { weight: NormWeight::Ones, ..rms_norm(tower)? };
    let projector = tower.plan(|model| {
        let x = model.plan.input(&part_name(0), hidden)?;
        let x = norm(model, x, INPUT_PROJECTION, hidden, norm_args)?;
        let width = model.weights.given_or_rows(None, INPUT_PROJECTION, MAX_WIDTH)?;
        let projection = model.weights.projection(MatrixSpec::new(INPUT_PROJECTION, width, hidden))?;
        model.linear(x, &projection)
    })?;

    let stated_tokens = tower.keys.optional_size("tokens_per_image", MAX_IMAGE_TOKENS)?;
    let max_tile_tokens = tower.max_tokens.or(stated_tokens).unwrap_or(DEFAULT_TOKENS);
    let token_side = tower.patch_size * merge_size;
    let args = ProcessorArgs { tokens: &TOKENS, merge_size, max_tile_tokens, filter: Filter::Bicubic };
    let processor = tower.processor(args, move |image| {
        ImageLayout::whole(token_grid(image, token_side, max_tile_tokens).map(|tokens| tokens * token_side), TEXT)
    })?;
    let is_bidirectional = tower.keys.flag(IS_BIDIRECTIONAL)?;
    let bidirectional = if is_bidirectional { BidirectionalLayers::Sliding } else { BidirectionalLayers::None };
    Ok(Tower {
        processor,
        encoder,
        channels_last,
        positions: positions(tower)?,
        merge: Merge::Concatenate,
        projector,
        input: ImageInput { bidirectional, ..ImageInput::default() },
        source: tower.source.clone(),
    })
}

fn merge_size(tower: &TowerBuilder) -> Result<usize> {
    Ok(tower.keys.optional_size(MERGE_SIZE, MAX_MERGE_SIZE)?.unwrap_or(3))
}

fn rms_norm(tower: &TowerBuilder) -> Result<NormArgs> {
    Ok(NormArgs::rms(tower.keys.optional_number("attention.layer_norm_epsilon", EPSILON)?.unwrap_or(1e-6)))
}

/// The table has the columns' vectors and then the rows'. The 12B's on Hugging Face has them by turns.
fn positions(tower: &mut TowerBuilder) -> Result<PositionEmbedding> {
    let tensor = tower.tensor(POSITION_TABLE)?;
    let table = tensor.matrix()?;
    ensure!(table.cols() == tower.hidden, misshapen(tensor));
    let [columns, rows] = match *tensor.shape() {
        [2, len, _] => [0, len].map(|start| table.slice_rows(start..start + len)),
        [len, 2, _] => [0, 1].map(|start| table.select_rows((start..2 * len).step_by(2))),
        _ => return Err(misshapen(tensor)),
    };
    Ok(PositionEmbedding::ByAxis { rows: rows?, columns: columns? })
}

/// The largest grid with the image's aspect ratio that has at most so many tokens. A small image is scaled up to it.
fn token_grid(image: Size, token_side: usize, max_tokens: usize) -> Size {
    let factor = ((max_tokens * token_side.pow(2)) as f64 / image.area() as f64).sqrt();
    image.map(|side| ((factor * side as f64 / token_side as f64) as usize).clamp(1, max_tokens))
}

struct Gemma4Layer {
    args: LayerArgs,
    heads: usize,
    head_dim: usize,
    rope: RopeArgs,
    /// The bounds of the clamps, by their tensors' names.
    bounds: BTreeMap<String, f32>,
}

impl Gemma4Layer {
    fn new(tower: &mut TowerBuilder) -> Result<Self> {
        let mut bounds = BTreeMap::new();
        for name in tower.source.tensors.keys().filter(|name| name.ends_with("put_min") || name.ends_with("put_max")) {
            let tensor = tower.tensor(name)?;
            let [bound] = tensor.to_f32()?[..] else { return Err(misshapen(tensor)) };
            bounds.insert(name.clone(), bound);
        }
        let heads = tower.keys.size("attention.head_count", MAX_HEADS)?;
        let head_dim = tower.keys.head_dim("attention.key_length", tower.hidden, heads)?;
        let rope_base = tower.keys.optional_number("rope.freq_base", ROPE_BASE)?.unwrap_or(100.0);
        let args = LayerArgs { norm: rms_norm(tower)?, norms: NORMS, post_norm: None };
        Ok(Self { args, heads, head_dim, rope: RopeArgs::axial(head_dim, rope_base), bounds })
    }

    fn attention(&self, model: &mut ModelBuilder, x: Value) -> Result<Value> {
        let Self { heads, head_dim, .. } = *self;
        let width = heads * head_dim;
        let q = self.rotated(model, x, Q_PROJ, Q_NORM)?;
        let k = self.rotated(model, x, K_PROJ, K_NORM)?;
        let v = self.linear(model, x, V_PROJ, width, None)?;
        let v = norm(model, v, V_PROJ, head_dim, NormArgs { weight: NormWeight::Ones, ..self.args.norm })?;
        let attention = Attention {
            heads,
            kv_heads: heads,
            head_dim,
            value_dim: head_dim,
            scale: 1.0,
            window: None,
            softcap: None,
            values_are_keys: false,
            bidirectional: true,
            sees_whole_images: false,
        };
        let y = model.plan.attention(q, k, v, attention)?;
        self.linear(model, y, O_PROJ, model.dimensions.hidden, None)
    }

    /// The queries or the keys.
    ///
    /// Gemma 4 rotates a head's first half by the column and its second by the row, each by itself. The plan's RoPE
    /// pairs numbers that lie half a head apart, with the row's pairs first. So each head's quarters are reordered.
    fn rotated(&self, model: &mut ModelBuilder, x: Value, projection: Name, norm_name: Name) -> Result<Value> {
        const QUARTERS: [usize; 4] = [2, 0, 3, 1];
        let head_dim = self.head_dim;
        ensure!(head_dim.is_multiple_of(4), "2-D RoPE cannot rotate a head of {head_dim} numbers");
        let quarter = head_dim / 4;
        let stored =
            |index: usize| index / head_dim * head_dim + QUARTERS[index / quarter % 4] * quarter + index % quarter;
        let x = self.linear(model, x, projection, self.heads * head_dim, Some(&stored))?;
        let weight = model.weights.norm_weight(norm_name, head_dim)?;
        let weight = (0..head_dim).map(|index| weight[stored(index)]).collect();
        let x =
            model.plan.norm(x, Norm { kind: NormKind::Rms, weight, bias: None, epsilon: self.args.norm.epsilon })?;
        model.rope(x, &self.rope, head_dim)
    }

    fn mlp(&self, model: &mut ModelBuilder, x: Value) -> Result<Value> {
        let width = model.weights.given_or_columns(None, DOWN_PROJ, MAX_WIDTH)?;
        let gate = self.linear(model, x, GATE_PROJ, width, None)?;
        let up = self.linear(model, x, UP_PROJ, width, None)?;
        let gate = model.plan.activate(gate, Activation::GeluTanh)?;
        let y = model.plan.mul(gate, up)?;
        self.linear(model, y, DOWN_PROJ, model.dimensions.hidden, None)
    }

    /// A projection to `width` numbers, between any clamps. `stored_row` gives the matrix's row for each of them.
    fn linear(
        &self,
        model: &mut ModelBuilder,
        x: Value,
        name: Name,
        width: usize,
        stored_row: Option<&dyn Fn(usize) -> usize>,
    ) -> Result<Value> {
        let tensor_name = model.weights.layout.describe(TensorKey::new(name, model.weights.layer));
        let clamp = |model: &mut ModelBuilder, x, side: &str| {
            let bound = |end| self.bounds.get(&tensor_name.replace("weight", &format!("{side}_{end}"))).copied();
            model.plan.clamp(x, bound("min").unwrap_or(f32::NEG_INFINITY), bound("max").unwrap_or(f32::INFINITY))
        };
        let mut projection = model.weights.projection(MatrixSpec::new(name, width, model.plan.shape(x).width))?;
        if let Some(stored_row) = stored_row {
            projection = projection.select_rows((0..width).map(stored_row))?;
        }
        let x = clamp(model, x, "input")?;
        let y = model.linear(x, &projection)?;
        clamp(model, y, "output")
    }
}
