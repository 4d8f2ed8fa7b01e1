//! Tells what a file is from its first bytes, including the things that get saved in a model's place.

use crate::{Fault, Format};

pub(crate) const PYTORCH_REMEDY: &str = "convert it to safetensors with transformers' `save_pretrained`";
pub(crate) const BYTE_ORDER_MARK: &str = "\u{feff}";
/// How far white space is skipped in search of the start of a text.
const MAX_LEADING_BYTES: usize = 4096;

/// The format of a model file. For any other file, the fault says what it is.
pub(crate) fn format(bytes: &[u8]) -> Result<Format, Fault> {
    let refuse = |message: &str| Err(Fault::new(message));
    match bytes {
        [b'G', b'G', b'U', b'F', ..] => Ok(Format::Gguf),
        [b'C', b'M', b'F', 1, ..] => Ok(Format::Cmf),
        // The length at the start of a safetensors file can look like gzip's magic, but a brace follows it.
        [0x1f, 0x8b, 8, ..] if bytes.get(8) != Some(&b'{') => {
            refuse("this is a gzip file; decompress it with `gunzip`")
        }
        // safetensors has no magic. It starts with a `u64` length, which is under 4 GiB, and then a JSON object.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Format::HuggingFace),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            refuse("this is a compressed file (zstd or xz); decompress it first")
        }
        // PyTorch saves a zip archive, and its old versions a bare pickle.
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, 0x8a, ..] => {
            refuse(&format!("this is a PyTorch checkpoint or a zip archive; {PYTORCH_REMEDY}, or unzip it"))
        }
        // These are "ggml", "ggmf" and "ggjt" as little-endian numbers.
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            refuse("this is a GGML file, the format before GGUF; get the model as GGUF")
        }
        _ => {
            refuse_failed_download(bytes)?;
            match text_start(bytes) {
                [b'{', ..] => refuse("this is JSON, not a model; give the model's folder, or download the model again"),
                _ => refuse("this is not a GGUF, CMF or safetensors file; check the path, or download it again"),
            }
        }
    }
}

/// Refuses what a failed download leaves behind: an empty file, a web page or a Git LFS pointer.
pub(crate) fn refuse_failed_download(bytes: &[u8]) -> Result<(), Fault> {
    let message = match text_start(bytes) {
        _ if bytes.is_empty() => "the file is empty; download it again",
        [b'<', b'!' | b'?' | b'a'..=b'z' | b'A'..=b'Z', ..] => {
            "this is an HTML page, not the file itself; download it from a /resolve/ link, or with `lowbeam pull`"
        }
        start if start.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
        }
        _ => return Ok(()),
    };
    Err(Fault::new(message))
}

/// The first bytes of a file, after any byte order mark and white space.
fn text_start(bytes: &[u8]) -> &[u8] {
    let start = &bytes[..bytes.len().min(MAX_LEADING_BYTES)];
    start.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(start).trim_ascii_start()
}
