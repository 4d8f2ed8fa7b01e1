//! A tower under construction, and the parts that several towers share.

use super::source::TowerSource;
use super::{Filter, ImageLayout, ImageTokens, PATCHES_INPUT, POSITIONS_INPUT, PositionEmbedding, Processor, Size};
use crate::blocks::attention::{AttentionArgs, O_PROJ, attention};
use crate::blocks::layer::{LayerArgs, LayerNorms, decoder_layer};
use crate::blocks::mlp::{DOWN_PROJ, MlpArgs, UP_PROJ, mlp};
use crate::blocks::norm::NormArgs;
use crate::builder::{Dimensions, Direction, ModelBuilder, MtpHead};
use crate::config::Config;
use crate::limits::{
    FACTOR, MAX_HEADS, MAX_IMAGE_TOKENS, MAX_LAYERS, MAX_PATCH_SIZE, MAX_TILE_PATCHES, MAX_TILE_PIXELS, MAX_WIDTH,
};
use crate::weights::{Layout, Name, Stored, Weights, missing_tensor};
use crate::{Error, Result};
use lowbeam_codec::{Matrix, Tensor};
use lowbeam_error::ensure;
use lowbeam_plan::{Activation, Plan, Rows, Section, Value, Vector};
use std::sync::Arc;

const LAYOUT: Layout =
    Layout { layer_prefix: "v.blk", renames: &[(O_PROJ, "{layer}.attn_out.weight")], ..Layout::GGUF };

pub const POSITION_TABLE: &str = "v.position_embd.weight";
pub const FINAL_NORM: Name = Name::gguf_only("v.post_ln.weight");
pub const INPUT_PROJECTION: Name = Name::gguf_only("mm.input_projection.weight");
pub const PRE_NORMS: LayerNorms = LayerNorms {
    before_mixer: Name::gguf_only("{layer}.ln1.weight"),
    after_mixer: None,
    before_ffn: Name::gguf_only("{layer}.ln2.weight"),
    after_ffn: None,
};

pub struct TowerBuilder<'a> {
    pub source: &'a TowerSource,
    pub keys: Config,
    pub stored: Stored<'a>,
    pub layers: usize,
    pub hidden: usize,
    pub patch_size: usize,
    /// The user's limit on the tokens of an image.
    pub max_tokens: Option<usize>,
}

/// The projection of a patch's pixels.
pub struct PatchEmbedding {
    matrix: Matrix,
    bias: Option<Vector>,
    pub channels_last: bool,
}

/// What a tower's processor has of its own.
pub struct ProcessorArgs {
    pub tokens: &'static ImageTokens,
    pub merge_size: usize,
    pub max_tile_tokens: usize,
    /// The filter where the files name none.
    pub filter: Filter,
}

impl<'a> TowerBuilder<'a> {
    pub fn new(source: &'a TowerSource, max_tokens: Option<usize>) -> Result<Self> {
        let keys = Config::new(&source.keys.clone().into())?;
        Ok(Self {
            source,
            stored: Stored::of_tensors(&source.tensors),
            layers: keys.count("block_count", MAX_LAYERS)?,
            hidden: keys.size("embedding_length", MAX_WIDTH)?,
            patch_size: keys.size("patch_size", MAX_PATCH_SIZE)?,
            max_tokens,
            keys,
        })
    }

    /// Refuses a tower with tensors that nothing has taken.
    pub fn finish(self) -> Result<()> {
        let explain =
            |tensors| format!("{tensors} would go unused: lowbeam does not support this variant of the tower");
        self.stored.finish(explain).map(drop)
    }

    /// Builds a plan that gives a result for each of its rows.
    pub fn plan(&mut self, forward: impl FnOnce(&mut ModelBuilder) -> Result<Value>) -> Result<Plan> {
        let dimensions = Dimensions { layers: self.layers, hidden: self.hidden, context: MAX_TILE_PATCHES };
        let mut model = ModelBuilder::new(dimensions, Weights::new(&mut self.stored, LAYOUT), MtpHead::Skipped);
        model.encoding = Some(Direction::Bidirectional);
        let mut result = forward(&mut model)?;
        if model.plan.shape(result).rows == Rows::Tokens {
            model.plan.begin(Section::LmHead)?;
            result = model.plan.gather(result)?;
        }
        Ok(model.finish(result)?.0)
    }

    /// Takes a tensor of any shape.
    pub fn tensor(&mut self, name: &str) -> Result<&'a Tensor> {
        self.stored.remove(name).ok_or_else(|| missing_tensor(name))
    }

    /// Takes a vector of the hidden size, if it is there.
    pub fn optional_vector(&mut self, name: &str) -> Result<Option<Vector>> {
        let Some(tensor) = self.stored.remove(name) else { return Ok(None) };
        let values = tensor.to_f32()?;
        ensure!(values.len() == self.hidden, misshapen(tensor));
        Ok(Some(values.into()))
    }

    /// Takes the kernel of the convolution over patches, as a matrix.
    ///
    /// Qwen's is for two frames of a video, in one tensor or in two. An image is both frames, so they are added up.
    pub fn patch_embedding(&mut self) -> Result<PatchEmbedding> {
        const NAME: &str = "v.patch_embd.weight";
        let kernel = self.tensor(NAME)?;
        let bias = self.optional_vector("v.patch_embd.bias")?;
        let columns = 3 * self.patch_size.pow(2);
        if kernel.shape() == [self.hidden, columns] {
            return Ok(PatchEmbedding {
                matrix: kernel.matrix()?,
                bias,
                channels_last: self.keys.flag("channels_last")?,
            });
        }
        // MLX moves the colours to the last dimension, and so behind the frames.
        let channels_last = kernel.shape().last() == Some(&3);
        let run = if channels_last { columns } else { self.patch_size.pow(2) };
        let len = self.hidden * columns;
        let mut sums = Vec::new();
        for tensor in [Some(kernel), self.stored.remove("v.patch_embd.weight.1")].into_iter().flatten() {
            let values = tensor.to_f32()?;
            ensure!(values.len() == len || values.len() == 2 * len, misshapen(tensor));
            let frames = values.len() / len;
            sums.resize(len, 0.0);
            for (index, frame) in values.chunks(run).enumerate() {
                for (sum, value) in sums[index / frames * run..].iter_mut().zip(frame) {
                    *sum += value;
                }
            }
        }
        let matrix = Tensor::from_f32(NAME, vec![self.hidden, columns], &sums).matrix()?;
        Ok(PatchEmbedding { matrix, bias, channels_last })
    }

    /// Takes a table with a vector for each cell of a square grid.
    pub fn position_grid(&mut self) -> Result<PositionEmbedding> {
        let tensor = self.tensor(POSITION_TABLE)?;
        let table = tensor.matrix()?;
        let side = table.rows().isqrt();
        ensure!(side * side == table.rows() && table.cols() == self.hidden, misshapen(tensor));
        Ok(PositionEmbedding::Grid { table, side })
    }

    /// The layer of a plain vision transformer (ViT), with LayerNorm, biases and GELU.
    pub fn vit_layer(&self, epsilon: f64) -> Result<VitLayer> {
        let heads = self.keys.size("attention.head_count", MAX_HEADS)?;
        let head_dim = self.keys.head_dim("attention.key_length", self.hidden, heads)?;
        let mut mlp = MlpArgs { activation: Activation::GeluTanh, bias: true, gate: None, ..MlpArgs::SWIGLU };
        // llama.cpp's converter once gave these two each other's names.
        let down = self.source.tensors.get("v.blk.0.ffn_down.weight");
        if down.is_some_and(|down| down.shape().first() != Some(&self.hidden)) {
            mlp = MlpArgs { up: DOWN_PROJ, down: UP_PROJ, ..mlp };
        }
        Ok(VitLayer {
            layer: LayerArgs { norm: NormArgs::layer(epsilon), norms: PRE_NORMS, post_norm: None },
            attention: AttentionArgs {
                qkv_bias: true,
                output_bias: true,
                ..AttentionArgs::new(heads, heads, head_dim)
            },
            mlp,
        })
    }

    pub fn processor(
        &self,
        args: ProcessorArgs,
        layout: impl Fn(Size) -> ImageLayout + Send + Sync + 'static,
    ) -> Result<Processor> {
        let ProcessorArgs { tokens, merge_size, max_tile_tokens, filter } = args;
        let patches = max_tile_tokens * merge_size.pow(2);
        let pixels = patches * self.patch_size.pow(2);
        ensure!(
            (1..=MAX_IMAGE_TOKENS).contains(&max_tile_tokens)
                && patches <= MAX_TILE_PATCHES
                && pixels <= MAX_TILE_PIXELS,
            "an image would have {max_tile_tokens} tokens of {patches} patches and {pixels} pixels, which is over \
             lowbeam's limits: lower --image-max-tokens"
        );
        // These are Pillow's numbers for its filters.
        let filter = match self.keys.optional_size("resample", usize::MAX)? {
            None => filter,
            Some(1) => Filter::Lanczos,
            Some(2) => Filter::Bilinear,
            Some(3) => Filter::Bicubic,
            Some(other) => return Err(self.keys.unsupported("resample", other)),
        };
        let colours = |key, least: f64| -> Result<[f32; 3]> {
            let in_range = |value: &serde_json::Value| value.as_f64().filter(|number| (least..=1.0).contains(number));
            let listed = self.keys.list(key, 3, in_range)?.unwrap_or(vec![0.5; 3]);
            Ok([0, 1, 2].map(|colour| listed[colour] as f32))
        };
        Ok(Processor {
            tokens,
            patch_size: self.patch_size,
            merge_size,
            max_tile_tokens,
            filter,
            mean: colours("image_mean", 0.0)?,
            deviation: colours("image_std", *FACTOR.start())?,
            layout: Arc::new(layout),
        })
    }
}

impl PatchEmbedding {
    /// The encoder's input of pixels.
    pub fn input(&self, model: &mut ModelBuilder) -> Result<Value> {
        model.plan.input(PATCHES_INPUT, self.matrix.cols())
    }

    pub fn project(&self, model: &mut ModelBuilder, pixels: Value) -> Result<Value> {
        let weight = model.plan.weight(self.matrix.clone());
        model.plan.linear(pixels, weight, self.bias.clone())
    }

    /// The usual start of an encoder: each patch's projection, plus the embedding of its position.
    pub fn with_positions(&self, model: &mut ModelBuilder) -> Result<Value> {
        let pixels = self.input(model)?;
        let positions = model.plan.input(POSITIONS_INPUT, model.dimensions.hidden)?;
        let projected = self.project(model, pixels)?;
        model.plan.add(projected, positions)
    }
}

pub struct VitLayer {
    pub layer: LayerArgs,
    pub attention: AttentionArgs,
    mlp: MlpArgs,
}

impl VitLayer {
    pub fn forward(&self, model: &mut ModelBuilder, x: Value, layer: usize) -> Result<Value> {
        model.begin_layer(layer)?;
        let mixer = |model: &mut ModelBuilder, x| attention(model, x, &self.attention);
        decoder_layer(model, x, &self.layer, mixer, |model, x| mlp(model, x, &self.mlp))
    }
}

pub fn misshapen(tensor: &Tensor) -> Error {
    let shape = tensor.shape();
    Error::new(format!("tensor {} has shape {shape:?}, which does not fit the vision tower's config", tensor.name()))
}
