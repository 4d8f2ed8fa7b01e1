//! Reads the images of a request. They come only as base64 within it, so no URL is fetched and no path is opened.
//!
//! Only each image's header is read here, which checks its limits. The library decodes its pixels.

use super::{
    content::Content,
    fields::{Field, Object},
};
use lowbeam::{Image, Model};

/// Reads a part of the type `image_url` (chat), `input_image` (Responses) or `image` (Messages).
pub fn read_part(mut part: Object, model: &Model) -> Option<Image> {
    if let Err(error) = model.check_takes_images() {
        return part.refuse_type(error);
    }
    let mut holder = match part.peek("image_url") {
        Some(url) if url.is_object() => part.take_object("image_url"),
        Some(_) => part,
        None => part.nested_or_self("source")?,
    };
    // The format is told by the content, and the size by the model.
    holder.accept(&["type", "media_type"]);
    holder.accept_if("detail", "auto");
    holder.accept_if("detail", "high");
    let Some(field) = holder.take_first(&["image_url", "url", "data"]) else {
        return holder.refuse_type("the image must come in the request, as base64; this server keeps no files");
    };
    decode(&field)
}

/// Takes Ollama's `images`, which is a list of base64.
pub fn take_list(holder: &mut Object, model: &Model) -> Content {
    holder.accept_if("images", serde_json::json!([]));
    let Some(list) = holder.take("images") else { return Content::default() };
    if let Err(error) = model.check_takes_images() {
        return list.refuse_unsupported(error).unwrap_or_default();
    }
    list.into_list(Image::MAX_PER_PROMPT).iter().filter_map(decode).map(Content::from).collect()
}

fn decode(field: &Field) -> Option<Image> {
    let Some(text) = field.value.as_str() else { return field.refuse("must be a string of base64") };
    Image::from_base64(text).map_or_else(|error| field.refuse(error), Some)
}
