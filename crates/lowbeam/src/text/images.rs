//! The tokens of a conversation's images.
//!
//! The chat template writes a placeholder for each image. That is replaced by the family's text around the image, which
//! has one image token for each tile. Once the prompt is encoded, each of those is repeated for the tile's embeddings.

use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    image::Image,
};
use lowbeam_error::ensure;
use lowbeam_models::vision::{ImageLayout, ImageTokens, Processor, Size};
use lowbeam_text::ImageSlots;
use std::{iter, ops::Range};

/// A model's image processor, with the ids of its tokens.
pub(crate) struct ImageTokenizer {
    processor: Processor,
    /// The image token. A GGUF of Gemma 3 lacks it, and has its stand-in here.
    token: (&'static str, u32),
    /// The id that the model reads at an image's positions.
    pub stand_in: u32,
}

impl ImageTokenizer {
    /// Finds the family's tokens in the vocabulary, and makes them ones that users' text cannot spell.
    pub(super) fn new(processor: &Processor, tokenizer: &mut lowbeam_text::Tokenizer) -> Result<Self> {
        let tokens = processor.tokens;
        let find = |text: &'static str| Some((text, tokenizer.id(text)?));
        check_image_tokens(tokens, |text| tokenizer.id(text).is_some())?;
        let stand_in = find(tokens.stand_in.unwrap_or(tokens.image)).expect("the tokens have been checked");
        let token = find(tokens.image).unwrap_or(stand_in);
        for text in tokens.frame.iter().chain([&token.0]) {
            tokenizer.protect(text).or_kind(ErrorKind::Model)?;
        }
        Ok(Self { processor: processor.clone(), token, stand_in: stand_in.1 })
    }

    pub(super) fn layouts(&self, images: &[&Image]) -> Result<Vec<ImageLayout>> {
        let limit = Image::MAX_PER_PROMPT;
        let too_many =
            format!("the conversation has {} images, and the limit is {limit}; leave some out", images.len());
        ensure!(images.len() <= limit, Error::new(ErrorKind::InvalidInput, too_many));
        Ok(images.iter().map(|image| self.processor.layout(size_of_image(image))).collect())
    }

    /// The placeholder, and the text for each image.
    pub(super) fn slots(&self, layouts: &[ImageLayout]) -> ImageSlots {
        let tokens = self.processor.tokens;
        let expansions = layouts.iter().map(|layout| layout.text.replace(tokens.image, self.token.0)).collect();
        ImageSlots { placeholder: tokens.placeholder.into(), expansions }
    }

    /// Repeats each tile's image token, and returns the positions of each tile.
    pub(super) fn expand(&self, ids: &mut Vec<u32>, layouts: &[ImageLayout]) -> Result<Vec<Range<usize>>> {
        let (text, image_id) = self.token;
        let mismatch = || {
            let message = format!("the chat template does not write {text} once for each image; use the model's own");
            Error::new(ErrorKind::InvalidInput, message)
        };
        let lens_of =
            |layout: &ImageLayout| iter::repeat_n(self.processor.token_grid(layout.tile).area(), layout.tile_count());
        let mut lens = layouts.iter().flat_map(lens_of);
        let mut tiles = Vec::new();
        for id in std::mem::take(ids) {
            let start = ids.len();
            if id == image_id {
                ids.resize(start + lens.next().ok_or_else(mismatch)?, id);
                tiles.push(start..ids.len());
            } else {
                ids.push(id);
            }
        }
        ensure!(lens.next().is_none(), mismatch());
        Ok(tiles)
    }
}

/// Fails unless a vocabulary has the tokens that a tower's images need.
pub(crate) fn check_image_tokens(tokens: &ImageTokens, is_known: impl Fn(&str) -> bool) -> Result<()> {
    for text in [&tokens.stand_in.unwrap_or(tokens.image)].into_iter().chain(tokens.frame) {
        let message = format!("the model's vocabulary lacks {text}; use its own mmproj file");
        ensure!(is_known(text), Error::new(ErrorKind::Model, message));
    }
    Ok(())
}

pub(crate) fn size_of_image(image: &Image) -> Size {
    Size { width: image.width() as usize, height: image.height() as usize }
}
