//! An image that a user gives: its file's limits, and its decoding to RGB as transformers does it.

use crate::error::{Error, ErrorKind, Result};
use ::image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage, metadata::Orientation};
use lowbeam_error::ensure;
use sha2::{Digest, Sha256};
use std::{
    fmt,
    fs::File,
    io::{Cursor, Read},
    path::Path,
    sync::Arc,
};

/// The longest side in pixels, which is also JPEG's limit.
const MAX_SIDE: u32 = 65_535;

/// A picture for a [`Message`](crate::Message::with_image). Clones are cheap, and equality is by content.
///
/// Only a file's header is read at first. Its pixels are decoded when a model needs them, so that is when any damage
/// further in shows.
#[derive(Clone)]
pub struct Image(Arc<Content>);

struct Content {
    /// Without a format, the bytes are rows of RGB pixels.
    format: Option<ImageFormat>,
    bytes: Vec<u8>,
    /// The sides are those after any EXIF rotation.
    width: u32,
    height: u32,
    hash: [u8; 32],
}

impl Image {
    /// The most bytes in an image's file.
    pub const MAX_BYTES: usize = 64 << 20;
    /// The most pixels in an image. A side may have 65,535.
    pub const MAX_PIXELS: usize = 1 << 26;
    /// The most images in one conversation.
    pub const MAX_PER_PROMPT: usize = 256;

    /// Takes the contents of a PNG, JPEG or WebP file. Of an animation, the first frame counts.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        ensure!(
            bytes.len() <= Self::MAX_BYTES,
            invalid(format!("the image has over {} MiB; save it smaller", Self::MAX_BYTES >> 20))
        );
        let Some(format) = ::image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled) else {
            return Err(invalid("the image is not a PNG, JPEG or WebP file; save it as one of those"));
        };
        let mut decoder = decoder(format, &bytes)?;
        let (mut width, mut height) = decoder.dimensions();
        check_size(width, height)?;
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        if matches!(orientation(&mut decoder), Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) {
            std::mem::swap(&mut width, &mut height);
        }
        drop(decoder);
        ensure!(format != ImageFormat::Jpeg || has_jpeg_end(&bytes), damaged("it is cut short"));
        Ok(Self::new(Some(format), bytes, width, height))
    }

    /// Reads a PNG, JPEG or WebP file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let in_file = |cause: &dyn fmt::Display| invalid(format!("{}: {cause}", path.display()));
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(Self::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|error| in_file(&error))?;
        Self::from_bytes(bytes).map_err(|error| in_file(&error))
    }

    /// Takes rows of pixels from the top down, with a byte each for red, green and blue.
    pub fn from_rgb(width: u32, height: u32, pixels: impl Into<Vec<u8>>) -> Result<Self> {
        check_size(width, height)?;
        let pixels = pixels.into();
        let needed = 3 * width as usize * height as usize;
        ensure!(
            pixels.len() == needed,
            invalid(format!("{width} × {height} RGB pixels take {needed} bytes, not {}", pixels.len()))
        );
        Ok(Self::new(None, pixels, width, height))
    }

    /// The width in pixels, after any EXIF rotation.
    pub fn width(&self) -> u32 {
        self.0.width
    }

    /// The height in pixels, after any EXIF rotation.
    pub fn height(&self) -> u32 {
        self.0.height
    }

    /// The media type and the contents of its file, unless it was made of pixels.
    pub fn file(&self) -> Option<(&'static str, &[u8])> {
        Some((self.0.format?.to_mime_type(), &self.0.bytes))
    }

    /// The SHA-256 of its content.
    pub(crate) fn hash(&self) -> [u8; 32] {
        self.0.hash
    }

    /// Its pixels, turned upright, and on white where they are transparent.
    pub(crate) fn decode(&self) -> Result<RgbImage> {
        let Content { format, ref bytes, width, height, .. } = *self.0;
        let Some(format) = format else {
            return Ok(RgbImage::from_raw(width, height, bytes.clone()).expect("from_rgb has checked the length"));
        };
        let mut decoder = decoder(format, bytes)?;
        let orientation = orientation(&mut decoder);
        let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        image.apply_orientation(orientation);
        if !image.has_alpha() {
            return Ok(image.into_rgb8());
        }
        let transparent = image.into_rgba8();
        Ok(RgbImage::from_fn(width, height, |x, y| on_white(transparent.get_pixel(x, y).0).into()))
    }

    fn new(format: Option<ImageFormat>, bytes: Vec<u8>, width: u32, height: u32) -> Self {
        let hasher = Sha256::new().chain_update([u8::from(format.is_some())]).chain_update(width.to_le_bytes());
        let hash = hasher.chain_update(&bytes).finalize().into();
        Self(Arc::new(Content { format, bytes, width, height, hash }))
    }
}

/// Reads a file's header. The default limits bound what its compressed metadata may expand to.
fn decoder(format: ImageFormat, bytes: &[u8]) -> Result<impl ImageDecoder> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(Limits::default());
    reader.into_decoder().map_err(damaged)
}

/// EXIF data that cannot be read turns nothing.
fn orientation(decoder: &mut impl ImageDecoder) -> Orientation {
    decoder.orientation().unwrap_or(Orientation::NoTransforms)
}

/// Whether a JPEG has its end marker. Without this check, the decoder would fill the rest of a cut file with grey.
fn has_jpeg_end(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    // The segments before the first scan are skipped, since one may hold a thumbnail with an end of its own.
    let mut rest = &bytes[2..];
    while let [0xff, marker @ ..=0xfe, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END_OF_IMAGE)
}

fn on_white([red, green, blue, alpha]: [u8; 4]) -> [u8; 3] {
    let alpha = u32::from(alpha);
    [red, green, blue].map(|level| ((u32::from(level) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
}

fn check_size(width: u32, height: u32) -> Result<()> {
    ensure!(width > 0 && height > 0, invalid("the image has no pixels"));
    ensure!(
        width.max(height) <= MAX_SIDE && u64::from(width) * u64::from(height) <= Image::MAX_PIXELS as u64,
        invalid(format!(
            "the image has {width} × {height} pixels, and the limit is {} in all and {MAX_SIDE} a side; scale it down",
            Image::MAX_PIXELS
        ))
    );
    Ok(())
}

fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn damaged(cause: impl fmt::Display) -> Error {
    invalid(format!("the image cannot be decoded: {cause}; save it again"))
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.hash() == other.hash()
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Image").field("width", &self.width()).field("height", &self.height()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_give_the_pixels_that_transformers_reads() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/images/pictures/formats");
        // The decoders of lossy formats may round and interpolate colours differently.
        let cases = [
            ("rotated.png", 0.0),
            ("palette.png", 0.0),
            ("grey_alpha.png", 0.0),
            ("alpha.webp", 0.0),
            ("lossy.webp", 1.0),
            ("rotated.jpg", 1.0),
            ("progressive.jpg", 1.0),
            ("cmyk.jpg", 1.0),
            ("grey.jpg", 1.0),
        ];
        for (name, tolerance) in cases {
            let image = Image::open(folder.join(name)).unwrap();
            let expected = ::image::open(folder.join(format!("{name}.rgb.png"))).unwrap().into_rgb8();
            let found = image.decode().unwrap();
            assert_eq!([found.dimensions(), (image.width(), image.height())], [expected.dimensions(); 2], "{name}");
            let total: f64 = found.iter().zip(expected.iter()).map(|(&a, &b)| f64::from(a.abs_diff(b))).sum();
            let mean_difference = total / found.len() as f64;
            assert!(mean_difference <= tolerance, "{name}: {mean_difference}");
        }
    }
}
