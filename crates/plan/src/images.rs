//! Images in a sequence. Each is a run of tokens, whose rows take the *features* that a vision tower has made.
//!
//! With multimodal RoPE (M-RoPE), an image's tokens lie on a grid, which takes fewer RoPE positions than it has tokens.
//! So from the first image on, a token's RoPE position is not its position in the sequence and the KV cache.

use crate::{Builder, Op, Plan, Result, Section, Value, ensure};
use std::{ops::Range, sync::Arc};

/// A token's coordinates for RoPE: in M-RoPE its time, row and column. A token of text has three equal ones.
pub type RopePosition = [u32; 3];

/// What a vision tower has made of an image, or of one tile of it.
#[derive(Debug, Default)]
pub struct ImageEmbedding {
    /// A hash of all that decides the other fields. The prefix cache tells images apart by it.
    pub hash: [u8; 32],
    pub tokens: usize,
    /// `[tokens, Plan::image_width]`. A row has the token's embedding, and then what DeepStack adds to each layer.
    pub features: Vec<f32>,
    /// Each token's coordinates, counted from the image's start. If there are none, the tokens count on as text does.
    pub positions: Vec<RopePosition>,
}

impl ImageEmbedding {
    /// The number of RoPE positions by which it moves the text after it on.
    fn rope_len(&self) -> usize {
        self.positions.as_flattened().iter().max().map_or(self.tokens, |&last| last as usize + 1)
    }
}

/// An image at its place in a sequence.
#[derive(Debug)]
pub struct PlacedImage {
    /// The positions of its tokens.
    pub positions: Range<usize>,
    /// The RoPE positions that it takes.
    rope_positions: Range<usize>,
    pub embedding: Arc<ImageEmbedding>,
}

/// The images of one sequence, in order. Cloning them allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Images(Arc<[PlacedImage]>);

impl Images {
    /// Takes each image with the position of its first token.
    pub fn new(images: Vec<(usize, Arc<ImageEmbedding>)>) -> Result<Self> {
        let mut placed = Vec::new();
        // The text before the next image begins at this position, and at this RoPE position.
        let mut text_start = 0;
        let mut text_rope_start = 0;
        for (start, embedding) in images {
            let tokens = embedding.tokens;
            ensure!(tokens > 0 && start >= text_start, "a prompt's images must have tokens, and follow one another");
            let coordinates = embedding.positions.len();
            ensure!(coordinates == 0 || coordinates == tokens, "{tokens} image tokens have {coordinates} positions");
            let rope_start = text_rope_start + start - text_start;
            text_start = start + tokens;
            text_rope_start = rope_start + embedding.rope_len();
            placed.push(PlacedImage {
                positions: start..text_start,
                rope_positions: rope_start..text_rope_start,
                embedding,
            });
        }
        Ok(Self(placed.into()))
    }

    /// Gives the rows of a vision tower's span the coordinates of their patches, for 2-D RoPE.
    pub fn of_patches(positions: Vec<RopePosition>) -> Result<Self> {
        let patches = ImageEmbedding { tokens: positions.len(), positions, ..ImageEmbedding::default() };
        Self::new(vec![(0, Arc::new(patches))])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &PlacedImage> {
        self.0.iter()
    }

    /// The images that have a token at any of these positions.
    pub fn within(&self, positions: Range<usize>) -> &[PlacedImage] {
        let first = self.0.partition_point(|image| image.positions.end <= positions.start);
        let later = &self.0[first..];
        &later[..later.partition_point(|image| image.positions.start < positions.end)]
    }

    /// The image that the token at a position belongs to.
    pub fn at(&self, position: usize) -> Option<&PlacedImage> {
        self.within(position..position + 1).first()
    }

    /// The positions of the image, if any, that a span would cut in two by ending before `end`.
    pub fn cut_at(&self, end: usize) -> Option<Range<usize>> {
        self.at(end).map(|image| image.positions.clone()).filter(|positions| positions.start < end)
    }

    /// The last position of the image that a position lies in, or else that position itself.
    pub fn last_of_image(&self, position: usize) -> usize {
        self.at(position).map_or(position, |image| image.positions.end - 1)
    }

    /// The features of the token at a position, if that belongs to an image.
    pub fn features(&self, position: usize) -> Option<&[f32]> {
        let PlacedImage { positions, embedding, .. } = self.at(position)?;
        let width = embedding.features.len() / embedding.tokens;
        Some(&embedding.features[(position - positions.start) * width..][..width])
    }

    /// The RoPE position of the token at a position.
    pub fn rope_position(&self, position: usize) -> RopePosition {
        let Some(image) = self.within(0..position + 1).last() else { return [position as u32; 3] };
        if position >= image.positions.end {
            return [(image.rope_positions.end + position - image.positions.end) as u32; 3];
        }
        let index = position - image.positions.start;
        let coordinates = image.embedding.positions.get(index).copied().unwrap_or([index as u32; 3]);
        coordinates.map(|coordinate| image.rope_positions.start as u32 + coordinate)
    }

    /// Runs an [`Op::ImageFeatures`] on the row of the token at a position.
    pub fn apply_features(&self, position: usize, start: usize, row: &mut [f32]) {
        let Some(features) = self.features(position) else { return };
        for (y, &feature) in row.iter_mut().zip(&features[start..]) {
            *y = if start == 0 { feature } else { *y + feature };
        }
    }
}

impl Builder {
    /// Replaces the rows of images' tokens by their embeddings. Nothing else may read `x`.
    pub fn embed_images(&mut self, x: Value) -> Result<Value> {
        ensure!(self.plan.image_width() == 0, "a plan can embed images only once");
        self.image_features(x)
    }

    /// Adds the images' next features to the rows of their tokens, as DeepStack does. Nothing else may read `x`.
    pub fn add_image_features(&mut self, x: Value) -> Result<Value> {
        ensure!(self.plan.image_width() > 0, "a plan must embed images before it adds their further features");
        self.image_features(x)
    }

    fn image_features(&mut self, x: Value) -> Result<Value> {
        ensure!(self.section < Section::MtpHead, "an MTP head cannot take images' features");
        let shape = self.per_token_shape(x)?;
        self.push(Op::ImageFeatures { x, start: self.plan.image_width() }, shape)
    }
}

impl Plan {
    /// The number of features that it takes for each token of an image. It is 0 if it takes no images.
    pub fn image_width(&self) -> usize {
        let nodes = self.nodes.iter().filter(|node| matches!(node.op, Op::ImageFeatures { .. }));
        nodes.map(|node| node.shape.width).sum()
    }

    /// Whether some layer [sees whole images](crate::Attention::sees_whole_images), so that no span may end within one.
    pub fn needs_whole_images(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Attention { attention, .. } if attention.sees_whole_images))
    }

    /// Checks what back ends rely on in a plan that takes images.
    pub(crate) fn check_image_ops(&self) -> Result<()> {
        ensure!(!(self.is_bidirectional() && self.needs_whole_images()), "an encoder sees more than whole images");
        for node in &self.nodes {
            if let Op::ImageFeatures { x, .. } = node.op {
                let reads = self.nodes.iter().flat_map(|node| node.op.inputs());
                let readers = reads.chain(self.named_outputs().map(|(_, value)| value)).filter(|&read| read == x);
                ensure!(readers.count() == 1, "images' features overwrite a value, so nothing else may read it");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(height: u32, width: u32) -> Arc<ImageEmbedding> {
        let positions: Vec<RopePosition> = (0..height * width).map(|index| [0, index / width, index % width]).collect();
        Arc::new(ImageEmbedding { tokens: positions.len(), positions, ..ImageEmbedding::default() })
    }

    #[test]
    fn text_goes_on_after_the_greatest_coordinate_of_an_image() {
        let images = Images::new(vec![(2, grid(2, 3)), (9, grid(2, 1))]).unwrap();
        let axis = |axis: usize| (0..13).map(|position| images.rope_position(position)[axis]).collect::<Vec<_>>();
        assert_eq!(axis(0), [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 8, 9]);
        assert_eq!(axis(1), [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 9]);
        assert_eq!(axis(2), [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 8, 9]);
        assert_eq!([2, 3, 7, 8].map(|end| images.cut_at(end)), [None, Some(2..8), Some(2..8), None]);
    }

    #[test]
    fn an_image_without_a_grid_counts_as_text_and_none_may_overlap() {
        let plain = Arc::new(ImageEmbedding { tokens: 4, ..ImageEmbedding::default() });
        let images = Images::new(vec![(1, plain.clone()), (5, plain.clone())]).unwrap();
        assert!((0..12).all(|position| images.rope_position(position) == [position as u32; 3]));
        assert!(Images::new(vec![(1, plain.clone()), (4, plain)]).is_err());
    }
}
