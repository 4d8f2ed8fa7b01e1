//! Describing a model from the headers of its files.

use super::model_files::ModelFiles;
use crate::{error::Result, task::Task};
use lowbeam_format::{Checkpoint, Format};
use lowbeam_plan::Index;
use lowbeam_text::FamilyTemplate;
use serde::Serialize;
use std::{cmp::Reverse, collections::BTreeMap};

/// What a model is.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Info {
    /// `cmf`, `gguf` or `safetensors`.
    pub format: &'static str,
    /// The architecture, or `skill` for a standalone CMF skill, whose other figures of shape are 0.
    pub family: String,
    /// What it is for.
    pub task: Task,
    /// The numbers in an embedding, if it makes those.
    pub dimensions: Option<usize>,
    /// The number of layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The size of the vocabulary: the number of logits at each position.
    pub vocabulary: usize,
    /// The longest context that it was trained for. For an encoder it is the most tokens in an input.
    pub context: usize,
    /// The weights in all tensors.
    pub parameters: u64,
    /// The bytes that they take.
    pub bytes: u64,
    /// The tensors by codec (quantisation type), most bytes first.
    pub codecs: Vec<CodecShare>,
    /// Whether it brings a tokenizer.
    pub tokenizer: bool,
    /// Whether it brings a chat template.
    pub chat_template: bool,
    /// Whether it takes images.
    pub images: bool,
    /// The parts that are left out when it runs.
    pub skipped: Vec<String>,
    /// The files of weights.
    pub files: Vec<String>,
}

/// The tensors of a model that are in one codec.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CodecShare {
    /// The codec's name.
    pub codec: String,
    /// How many tensors there are.
    pub tensors: usize,
    /// The bytes that they take.
    pub bytes: u64,
}

impl ModelFiles {
    /// Describes the model. It fails for one that could not run.
    pub fn info(&self) -> Result<Info> {
        let Checkpoint { format, files, tensors, text, .. } = &self.checkpoint;
        let mut info = Info {
            format: match format {
                Format::HuggingFace => "safetensors",
                Format::Gguf => "gguf",
                Format::Cmf => "cmf",
            },
            parameters: tensors.values().map(|tensor| tensor.shape().iter().product::<usize>() as u64).sum(),
            bytes: tensors.values().map(|tensor| tensor.payload_len() as u64).sum(),
            codecs: self.codec_shares(),
            tokenizer: text.vocabulary.is_some(),
            chat_template: text.chat_template.is_some() || FamilyTemplate::in_place_of_python(text).is_some(),
            files: files.iter().map(|file| file.display().to_string()).collect(),
            ..Info::default()
        };
        if self.checkpoint.is_skill() {
            info.family = "skill".into();
            return Ok(info);
        }
        let found = self.find_tower(None).ok();
        let images = found.as_ref().map(|found| found.tower.input);
        info.images = images.is_some();
        info.files.extend(found.and_then(|found| found.mmproj).map(|file| file.display().to_string()));
        // By default a model runs with its MTP head if that is usable, and the head then does not count as skipped.
        let without_head = self.build(images)?;
        let model = self.build_with_mtp_head(images).ok().flatten().unwrap_or(without_head);
        info.family = model.family;
        info.layers = model.layers;
        info.hidden = model.hidden;
        info.vocabulary = model.plan.output_width();
        info.context = model.context;
        info.skipped = model.skipped;
        if let Some(encoder) = &model.encoder {
            info.task = Task::of(Some(encoder));
            info.dimensions = (info.task == Task::Embed).then(|| encoder.output_width(model.hidden));
            info.vocabulary = model.plan.table_rows(Index::Token).unwrap_or_default();
            info.context = encoder.max_tokens;
        }
        Ok(info)
    }

    /// The tensors by codec, most bytes first.
    fn codec_shares(&self) -> Vec<CodecShare> {
        let mut by_codec = BTreeMap::new();
        for tensor in self.checkpoint.tensors.values() {
            let codec = tensor.codec();
            let empty = || CodecShare { codec: codec.to_string(), ..CodecShare::default() };
            let share = by_codec.entry(codec).or_insert_with(empty);
            share.tensors += 1;
            share.bytes += tensor.payload_len() as u64;
        }
        let mut shares: Vec<CodecShare> = by_codec.into_values().collect();
        shares.sort_by_key(|share| Reverse(share.bytes));
        shares
    }
}
