//! Vision towers, which turn an image's pixels into the embeddings of some tokens.
//!
//! A tower is two plans. Its *encoder* has a row for each patch. The host then merges each square of neighbouring
//! patches into one row, and the *projector* makes a token's embedding of that. Patches are ordered square by square,
//! so those that are merged are consecutive rows.
//!
//! Each kind of tower is one file in `towers`, and reads the keys and tensors of llama.cpp's mmproj files. `source`
//! translates the other formats to those.

mod builder;
mod decoder;
mod positions;
mod processor;
mod source;
mod towers;

pub use decoder::ImageInput;
pub use positions::PositionEmbedding;
pub use processor::{Filter, ImageLayout, ImageTokens, Processor, Size};
pub(crate) use source::CMF_KEY;
pub use source::is_in_mmproj;

use crate::{Error, Result};
use builder::TowerBuilder;
use decoder::Decoder;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_error::ensure;
use lowbeam_format::Checkpoint;
use lowbeam_plan::{Plan, Vector};
use source::TowerSource;

/// The encoder's input of each patch's normalised pixels.
pub const PATCHES_INPUT: &str = "patches";
/// The encoder's input of each patch's position embedding.
pub const POSITIONS_INPUT: &str = "positions";

/// The name of one part of an image's features, as an input of the projector and as an output of either plan. Part 0
/// becomes the embedding, and is each plan's ordinary output. The others are DeepStack's.
pub fn part_name(part: usize) -> String {
    format!("part {part}")
}

/// A tower with all that its use needs. Its large matrices are still in their files.
#[derive(Clone)]
pub struct Tower {
    pub processor: Processor,
    pub encoder: Plan,
    /// Whether a patch's numbers go pixel by pixel, and not colour by colour.
    pub channels_last: bool,
    pub positions: PositionEmbedding,
    pub merge: Merge,
    pub projector: Plan,
    /// How the text model takes the result.
    pub input: ImageInput,
    pub(crate) source: TowerSource,
}

/// How the rows of a square of patches become one.
#[derive(Clone)]
pub enum Merge {
    /// They lie side by side, which is also called pixel shuffle.
    Concatenate,
    /// Their mean, times `scale`, plus `shift`.
    Average { scale: Vector, shift: Vector },
}

impl Tower {
    /// Whether a model's own files hold tensors of a tower, of any kind.
    pub fn is_in(model: &Checkpoint) -> bool {
        source::is_in(model)
    }

    /// Builds the tower of an mmproj file, or else the one in the model's own files. `max_tokens` replaces the model's
    /// limit on the tokens of one image.
    pub fn new(model: &Checkpoint, mmproj: Option<&Checkpoint>, max_tokens: Option<usize>) -> Result<Self> {
        let decoder = Decoder::of(model)?;
        let source = match mmproj {
            Some(mmproj) => TowerSource::of_mmproj(mmproj)?,
            None => TowerSource::of_model(model, decoder.family)?,
        };
        let source = source.with_defaults(decoder.keys);
        let kind = source.kind()?;
        ensure!(
            kind.serves(decoder.family),
            "a vision tower of the type {} does not fit a model of the family {}: use the model's own mmproj file",
            kind.projector_type,
            decoder.family
        );

        let mut builder = TowerBuilder::new(&source, max_tokens)?;
        let tower = (kind.build)(&mut builder)?;
        builder.finish()?;
        let width = tower.projector.output_width();
        ensure!(
            width == decoder.hidden,
            "the vision tower makes embeddings of {width} numbers, and the model's have {}: use the model's own mmproj \
             file",
            decoder.hidden
        );
        if tower.input.deepstack_layers > 0 && !decoder.family.starts_with("qwen3_vl") {
            return Err(Error::new("the vision tower has DeepStack, and the model has not: use its own mmproj file"));
        }
        Ok(tower)
    }

    /// Marks its large matrices to be encoded as they load, for a model that is loaded in this codec.
    pub fn encode_beside(&mut self, model_codec: Codec) -> Result<()> {
        for plan in [&mut self.encoder, &mut self.projector] {
            plan.map_weights(|matrix, _| {
                let is_encoded = may_be_quantised(matrix.name()) && matrix.codec().is_float();
                if is_encoded { matrix.encode(Self::codec_beside(model_codec)) } else { Ok(matrix.clone()) }
            })?;
        }
        Ok(())
    }

    /// The codec for a tower's matrices. They are a small part of a model, and suffer more than it does from few bits.
    pub fn codec_beside(model_codec: Codec) -> Codec {
        if model_codec.is_float() { model_codec } else { Codec::Q8TwoField }
    }

    /// Its tensors under their names in an mmproj file, each with whether it is a matrix that may be quantised.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&Tensor, bool)> {
        self.source
            .tensors
            .values()
            .map(|tensor| (tensor, tensor.shape().len() == 2 && may_be_quantised(tensor.name())))
    }
}

/// The first and the last matrix are left as they are, and so are the tables of positions.
fn may_be_quantised(name: &str) -> bool {
    !["v.patch_embd.", "v.position_embd.", "mm.input_projection."].iter().any(|start| name.starts_with(start))
}
