//! What becomes of an image before its tower: its size, its tiles and its tokens. All of that follows from its sides.

use std::sync::Arc;

/// The sides of an image or of a grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn square(side: usize) -> Self {
        Self { width: side, height: side }
    }

    pub fn area(self) -> usize {
        self.width * self.height
    }

    pub fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self { width: change(self.width), height: change(self.height) }
    }

    /// The row and the column of each cell, row by row.
    pub fn cells(self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.height).flat_map(move |row| (0..self.width).map(move |column| [row, column]))
    }
}

/// The filter of a resize, which is antialiased as in Pillow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// The texts of the tokens by which a family's prompts hold images.
pub struct ImageTokens {
    /// What the chat template writes for an image.
    pub placeholder: &'static str,
    /// The token whose embedding a tile's embeddings replace.
    pub image: &'static str,
    /// The token that the model reads in its place, for all else than the embedding.
    pub stand_in: Option<&'static str>,
    /// The tokens around an image.
    pub frame: &'static [&'static str],
}

/// A model's image processor, as transformers calls it.
#[derive(Clone)]
pub struct Processor {
    pub tokens: &'static ImageTokens,
    /// The side of a patch, in pixels.
    pub patch_size: usize,
    /// The side of the square of patches that makes one token.
    pub merge_size: usize,
    /// The most tokens that one tile can have.
    pub max_tile_tokens: usize,
    pub filter: Filter,
    /// A colour from 0 to 1 is normalised to `(colour − mean) / deviation`.
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    pub(super) layout: Arc<dyn Fn(Size) -> ImageLayout + Send + Sync>,
}

/// How one image is resized and cut.
pub struct ImageLayout {
    /// The image is resized to each of these in turn. The last is a whole number of tiles.
    pub resizes: Vec<Size>,
    /// The pixels of a tile, which is what the tower sees at a time.
    pub tile: Size,
    /// The text in place of the placeholder. It has the image token once for each tile.
    pub text: String,
}

impl Processor {
    /// The layout for an image of this size, which is not empty.
    pub fn layout(&self, image: Size) -> ImageLayout {
        (self.layout)(image)
    }

    /// The grid of a tile's tokens.
    pub fn token_grid(&self, tile: Size) -> Size {
        tile.map(|side| side / (self.patch_size * self.merge_size))
    }

    /// The row and the column of each of a tile's patches, in the tower's order: token by token.
    pub fn patches(&self, tile: Size) -> Vec<[usize; 2]> {
        let side = self.merge_size;
        let patches_of = |[row, column]: [usize; 2]| {
            Size::square(side).cells().map(move |[down, across]| [row * side + down, column * side + across])
        };
        self.token_grid(tile).cells().flat_map(patches_of).collect()
    }
}

impl ImageLayout {
    /// The layout of an image that is not cut.
    pub(super) fn whole(size: Size, text: &str) -> Self {
        Self { resizes: vec![size], tile: size, text: text.into() }
    }

    /// The tiles across and down. If there are several, the whole image follows them, shrunk to one more.
    pub fn grid(&self) -> Size {
        let resized = self.resizes.last().unwrap_or(&self.tile);
        Size { width: resized.width / self.tile.width, height: resized.height / self.tile.height }
    }

    pub fn tile_count(&self) -> usize {
        match self.grid().area() {
            1 => 1,
            parts => parts + 1,
        }
    }
}
