//! Images as text, which is how JSON carries them.

use crate::{
    error::{Error, ErrorKind, Result},
    image::Image,
};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};

impl Image {
    /// Takes a file as a `data:` URL, or as bare base64. It never fetches another URL, or opens a path.
    pub fn from_base64(text: &str) -> Result<Self> {
        let text = text.trim();
        let is_data_url = text.get(.."data:".len()).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
        // The media type is not read, since clients often give a wrong one.
        let encoded = text.split_once(',').filter(|_| is_data_url).map_or(text, |(_, encoded)| encoded);
        // Some encoders break their lines, and some leave out the padding.
        let digits: String = encoded.split_ascii_whitespace().collect();
        let bytes = BASE64_STANDARD_NO_PAD.decode(digits.trim_end_matches('=')).map_err(|_| {
            let remedy = "no URL is fetched and no path is opened, so give the file as data:image/png;base64,…";
            Error::new(ErrorKind::InvalidInput, format!("the image is not in base64; {remedy}"))
        })?;
        Self::from_bytes(bytes)
    }

    /// Its file as a `data:` URL, unless it was made of pixels.
    pub fn to_data_url(&self) -> Option<String> {
        let (media_type, bytes) = self.file()?;
        Some(format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(bytes)))
    }
}
