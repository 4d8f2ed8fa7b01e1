//! Finds a checkpoint's family, and builds its model. There is a file for each format, which refuses what no family
//! supports and sets aside the tensors that are not the text model's.

mod cmf;
pub mod gguf;
pub mod hadamard;
mod headers;
pub mod hf;
pub mod ollama;

pub use headers::{check_headers, replace_absent_values};

use crate::Result;
use crate::builder::MtpHead;
use crate::config::Config;
use crate::encoder;
use crate::family::{Architecture, Family};
use crate::formats::cmf::decoder::CmfDecoder;
use crate::model::Model;
use crate::vision::ImageInput;
use crate::weights::{Layer, Layout, Stored, Weights};
use lowbeam_error::{Remedy, ensure};
use lowbeam_format::{Checkpoint, Format};

pub const VISION_TOWER: &str = "the vision tower";
const AUDIO_TOWER: &str = "the audio tower";
pub const MTP_HEAD: &str = "the multi-token prediction head";
/// The head uses the model's own, as in vLLM.
const MTP_TABLES: &str = "the multi-token prediction head's copies of the embedding and the LM head";

/// What a format's file has found out about a checkpoint.
struct Identified {
    family: &'static Family,
    layout: Layout,
    description: Description,
    /// The prefixes of the names of the MTP head's tensors.
    mtp_prefixes: Vec<String>,
}

/// A model's config, in one of the three ways to spell it.
enum Description {
    HuggingFace(Config),
    Gguf(Config),
    CmfKeys(Config),
}

/// Builds a checkpoint's model. It reads only the small tensors; the matrices stay unread until a back end compiles
/// the plan.
pub fn build(checkpoint: &Checkpoint) -> Result<Model> {
    build_for(checkpoint, None)
}

/// Builds a model that also takes the images of a vision tower, if there is one.
pub fn build_for(checkpoint: &Checkpoint, images: Option<ImageInput>) -> Result<Model> {
    if encoder::is_encoder(checkpoint) {
        return encoder::build(checkpoint);
    }
    let (identified, mut stored) = identify(checkpoint)?;
    stored.skip(MTP_HEAD, |name| identified.is_in_mtp_head(name));
    identified.build(checkpoint, stored, MtpHead::Skipped, images)
}

/// Builds the model with its multi-token prediction head, if the checkpoint has any tensors of one.
pub fn build_with_head(checkpoint: &Checkpoint) -> Result<Option<Model>> {
    build_with_head_for(checkpoint, None)
}

/// The same, with images as in [`build_for`].
pub fn build_with_head_for(checkpoint: &Checkpoint, images: Option<ImageInput>) -> Result<Option<Model>> {
    let model = build_with_whole_head(checkpoint, images)?;
    let layers = model.as_ref().map_or(0, mtp_layer_count);
    ensure!(layers <= 1, "it has {layers} layers, and lowbeam runs only heads of one");
    Ok(model)
}

/// Builds the model with every layer of its MTP head. That suits a conversion, but nothing says how to draft with it.
pub fn build_with_whole_head(checkpoint: &Checkpoint, images: Option<ImageInput>) -> Result<Option<Model>> {
    if encoder::is_encoder(checkpoint) {
        return Ok(None);
    }
    let (identified, stored) = identify(checkpoint)?;
    if !stored.names().any(|name| identified.is_in_mtp_head(name)) {
        return Ok(None);
    }
    identified.build(checkpoint, stored, MtpHead::Included, images).map(Some)
}

/// The number of layers in a model's MTP head, which is 0 if it was built without one.
pub fn mtp_layer_count(model: &Model) -> usize {
    let counts = model.origin.weights.parameters.iter().map(|parameter| match parameter.key().layer {
        Layer::Mtp { index, .. } => index + 1,
        Layer::Model(_) => 0,
    });
    counts.max().unwrap_or(0)
}

/// A checkpoint's family, and the config of its text model.
pub fn family_and_config(checkpoint: &Checkpoint) -> Result<(&'static Family, Config)> {
    let (Identified { family, description, .. }, _) = identify(checkpoint)?;
    let (Description::HuggingFace(config) | Description::Gguf(config) | Description::CmfKeys(config)) = description;
    Ok((family, config))
}

fn identify(checkpoint: &Checkpoint) -> Result<(Identified, Stored<'_>)> {
    ensure!(!checkpoint.is_skill(), "this file is a skill, not a model: run the base model that it was made for");
    ensure!(!checkpoint.is_adapter(), [Remedy::LoadAsSkill], "this is an adapter, not a model");
    ensure!(!checkpoint.is_mmproj(), "this is a vision tower, not a model: run its model, and give this as --mmproj");
    let config = Config::new(&checkpoint.config)?;
    let mut stored = Stored::new(checkpoint);
    let identified = match checkpoint.format {
        Format::HuggingFace => hf::identify(checkpoint, &config, &mut stored)?,
        Format::Gguf => gguf::identify(&config, &mut stored)?,
        Format::Cmf => cmf::identify(&config, &mut stored)?,
    };
    Ok((identified, stored))
}

impl Identified {
    fn is_in_mtp_head(&self, name: &str) -> bool {
        self.mtp_prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    fn build(
        &self,
        checkpoint: &Checkpoint,
        mut stored: Stored,
        mtp_head: MtpHead,
        images: Option<ImageInput>,
    ) -> Result<Model> {
        let family = self.family;
        let mut weights = Weights::new(&mut stored, self.layout);
        let architecture: Box<dyn Architecture> = match &self.description {
            Description::HuggingFace(config) => hf::read_architecture(family, config)?,
            Description::Gguf(config) => gguf::read_architecture(family, config, &mut weights)?,
            Description::CmfKeys(arch) => Box::new(CmfDecoder::read(arch, &weights)?),
        };
        let model = Model::new(family, architecture.as_ref(), weights, mtp_head, images)?;
        hf::ignore_zero_biases(checkpoint, &mut stored);
        let mut skipped = stored.finish(|tensors| {
            format!(
                "{tensors} would go unused: the file is a variant of {} that lowbeam does not support, or its config \
                 belongs to another model",
                family.name
            )
        })?;
        skipped.retain(|part| images.is_none() || !part.starts_with(VISION_TOWER));
        Ok(Model { skipped, ..model })
    }
}
