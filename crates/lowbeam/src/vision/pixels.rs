//! Resizes an image, cuts it into tiles, and lays their pixels out as a tower's patches.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};
use image::{GenericImageView, RgbImage};
use lowbeam_models::vision::{Filter, ImageLayout, Processor, Size};

/// The tiles in the order of their tokens.
pub(super) fn tiles(image: RgbImage, layout: &ImageLayout, filter: Filter) -> Vec<RgbImage> {
    let resized = layout.resizes.iter().fold(image, |image, &size| resize(image, size, filter));
    if layout.tile_count() == 1 {
        return vec![resized];
    }
    let [width, height] = [layout.tile.width as u32, layout.tile.height as u32];
    let cut = |[row, column]: [usize; 2]| resized.view(column as u32 * width, row as u32 * height, width, height);
    let mut tiles: Vec<RgbImage> = layout.grid().cells().map(|cell| cut(cell).to_image()).collect();
    tiles.push(resize(resized, layout.tile, filter));
    tiles
}

/// Pillow and PyTorch change the width first, and round to bytes before they change the height.
fn resize(image: RgbImage, size: Size, filter: Filter) -> RgbImage {
    let filter = match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Lanczos3,
    };
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    let steps = [image.height(), size.height as u32].map(|height| (size.width as u32, height));
    steps.into_iter().fold(image, |source, (width, height)| {
        if source.dimensions() == (width, height) {
            return source;
        }
        const FITS: &str = "the buffers of two RGB images fit their sizes";
        let mut target = RgbImage::new(width, height);
        let from = TypedImageRef::<U8x3>::from_buffer(source.width(), source.height(), &source).expect(FITS);
        let mut to = TypedImage::<U8x3>::from_buffer(width, height, &mut target).expect(FITS);
        Resizer::new().resize_typed(&from, &mut to, &options).expect(FITS);
        target
    })
}

/// A row of normalised numbers for each patch of a tile.
pub(super) fn patches(tile: &RgbImage, processor: &Processor, channels_last: bool) -> Vec<f32> {
    let side = processor.patch_size;
    let patch_len = 3 * side * side;
    let (pixel_stride, colour_stride) = if channels_last { (3, 1) } else { (1, side * side) };
    let patches = processor.patches(Size { width: tile.width() as usize, height: tile.height() as usize });
    let mut numbers = vec![0.0; patches.len() * patch_len];
    for (patch, [row, column]) in numbers.chunks_mut(patch_len).zip(patches) {
        for (index, [down, across]) in Size::square(side).cells().enumerate() {
            let pixel = tile.get_pixel((column * side + across) as u32, (row * side + down) as u32);
            for (colour, level) in pixel.0.into_iter().enumerate() {
                let normalised = (f32::from(level) / 255.0 - processor.mean[colour]) / processor.deviation[colour];
                patch[index * pixel_stride + colour * colour_stride] = normalised;
            }
        }
    }
    numbers
}
