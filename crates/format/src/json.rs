//! Text and JSON files, as Python and people's editors write them.

use crate::{Fault, InFile, Result, ensure, mapped::open_regular_file, sniff};
use lowbeam_codec::printable;
use serde_json::Value;
use std::{io::Read, path::Path};

/// The largest configuration, template or CMF header. Gemma 3's `tokenizer_config.json` has 1.2 MB.
pub(crate) const MAX_CONFIG_LEN: usize = 16 << 20;
/// The largest `tokenizer.json`. Gemma 3's has 33 MB.
pub(crate) const MAX_TOKENIZER_LEN: usize = 256 << 20;
/// The most ids under one key, such as `eos_token_id`.
const MAX_TOKEN_IDS: usize = 4096;

/// The text of a file, or `None` if the folder has no such entry. A dangling link is an error.
pub(crate) fn read_text(path: &Path, max_len: usize) -> Result<Option<String>> {
    if path.symlink_metadata().is_err() {
        return Ok(None);
    }
    let bytes = read_bytes(path, max_len).in_file(path)?;
    Ok(Some(utf8_text("the file", bytes).in_file(path)?))
}

fn read_bytes(path: &Path, max_len: usize) -> Result<Vec<u8>, Fault> {
    let file = open_regular_file(path)?;
    let len = file.metadata()?.len();
    check_len("the file", len, max_len)?;
    let mut bytes = Vec::with_capacity(len as usize);
    file.take(len).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The object in a file, or null if there is no such file.
pub(crate) fn read_object(path: &Path) -> Result<Value> {
    let Some(text) = read_text(path, MAX_CONFIG_LEN)? else { return Ok(Value::Null) };
    sniff::refuse_failed_download(text.as_bytes()).in_file(path)?;
    parse_object(&text).in_file(path)
}

/// Refuses a length over the limit. `what` is the subject of the message.
pub(crate) fn check_len(what: &str, len: u64, max_len: usize) -> Result<(), Fault> {
    ensure!(len <= max_len as u64, "{what} has {len} bytes, and the limit is {} MiB", max_len >> 20);
    Ok(())
}

/// Decodes UTF-8, and drops any byte order mark. `what` is the subject of the message.
pub(crate) fn utf8_text(what: &str, bytes: Vec<u8>) -> Result<String, Fault> {
    let mut text = String::from_utf8(bytes)
        .map_err(|_| Fault(format!("{what} is not UTF-8 text; save it as UTF-8, or download it again")))?;
    if text.starts_with(sniff::BYTE_ORDER_MARK) {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn parse_object(text: &str) -> Result<Value, Fault> {
    let value: Value = serde_json::from_str(&quote_non_finite(text)).map_err(invalid)?;
    ensure!(value.is_object(), "the JSON is not an object; correct it, or download the file again");
    Ok(value)
}

/// Words the parser's error for the user.
pub(crate) fn invalid(error: serde_json::Error) -> Fault {
    Fault(format!("invalid JSON: {}; correct it, or download the file again", printable(&error.to_string())))
}

/// Turns `NaN`, `Infinity` and `-Infinity`, which Python writes and JSON lacks, into strings. As such they are harmless
/// under a key that nobody reads, and give an error that names the key wherever a number is needed.
fn quote_non_finite(text: &str) -> String {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    let mut quoted = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(character) = rest.chars().next() {
        if !in_string && let Some(word) = WORDS.into_iter().find(|word| rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
        } else {
            quoted.push(character);
            rest = &rest[character.len_utf8()..];
        }
        if character == '"' && !is_escaped {
            in_string = !in_string;
        }
        is_escaped = character == '\\' && !is_escaped;
    }
    quoted
}

/// Reads `object[key]`, which gives `None` if it is missing or null. A value that `convert` does not accept is an
/// error, whose message says that it must be `expected`.
pub(crate) fn field<'a, T>(
    object: &'a Value,
    key: &str,
    expected: &str,
    convert: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>, Fault> {
    let value = &object[key];
    if value.is_null() {
        return Ok(None);
    }
    match convert(value) {
        Some(converted) => Ok(Some(converted)),
        None => Err(Fault(format!("{} must be {expected}, not {}", printable(key), printable(&value.to_string())))),
    }
}

/// Reads a token id, or a list of them.
pub(crate) fn token_ids(object: &Value, key: &str) -> Result<Vec<u32>, Fault> {
    let expected = format!("a token id or a list of at most {MAX_TOKEN_IDS}");
    Ok(field(object, key, &expected, as_token_ids)?.unwrap_or_default())
}

/// Like [`token_ids`], but keeps only the first.
pub(crate) fn token_id(object: &Value, key: &str) -> Result<Option<u32>, Fault> {
    Ok(token_ids(object, key)?.first().copied())
}

fn as_token_ids(value: &Value) -> Option<Vec<u32>> {
    let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if list.len() > MAX_TOKEN_IDS {
        return None;
    }
    let mut ids = Vec::new();
    for element in list {
        let id = element.as_i64()?;
        // Files write −1, signed or unsigned, for "no token".
        if id >= 0 && id != i64::from(u32::MAX) {
            ids.push(id.try_into().ok()?);
        }
    }
    Some(ids)
}
