//! Text and JSON files, as Python and people's editors write them.

use crate::{Fault, InFile, Result, ensure, mapped::open_regular, sniff};
use lowbeam_codec::printable;
use serde_json::Value;
use std::{io::Read, path::Path};

/// The largest configuration, template or CMF header. Gemma 3's `tokenizer_config.json` has 1.2 MB.
pub(crate) const MAX_CONFIG_LEN: usize = 16 << 20;
/// The largest `tokenizer.json`. Gemma 3's has 33 MB.
pub(crate) const MAX_TOKENIZER_LEN: usize = 256 << 20;
/// The most ids under one key, such as `eos_token_id`.
const MAX_IDS: usize = 4096;

/// The text of a file, or `None` if the folder has no such entry. A dangling link is an error.
pub(crate) fn read_text(path: &Path, limit: usize) -> Result<Option<String>> {
    let read = || {
        let file = open_regular(path)?;
        let len = file.metadata()?.len();
        check_len("the file", len, limit)?;
        let mut bytes = Vec::with_capacity(len as usize);
        file.take(len).read_to_end(&mut bytes)?;
        text("the file", bytes)
    };
    path.symlink_metadata().is_ok().then(read).transpose().in_file(path)
}

/// The object in a file, or null if there is no such file.
pub(crate) fn read_object(path: &Path) -> Result<Value> {
    let Some(text) = read_text(path, MAX_CONFIG_LEN)? else { return Ok(Value::Null) };
    sniff::refuse_placeholder(text.as_bytes()).and_then(|()| object(&text)).in_file(path)
}

pub(crate) fn check_len(what: &str, len: u64, limit: usize) -> Result<(), Fault> {
    ensure!(len <= limit as u64, "{what} has {len} bytes, and the limit is {} MiB", limit >> 20);
    Ok(())
}

/// UTF-8, less any byte order mark.
pub(crate) fn text(what: &str, bytes: Vec<u8>) -> Result<String, Fault> {
    let mut text = String::from_utf8(bytes)
        .map_err(|_| Fault(format!("{what} is not UTF-8 text; save it as UTF-8, or download it again")))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub(crate) fn object(text: &str) -> Result<Value, Fault> {
    let value: Value = serde_json::from_str(&quote_non_finite(text)).map_err(invalid)?;
    ensure!(value.is_object(), "the JSON is not an object; correct it, or download the file again");
    Ok(value)
}

pub(crate) fn invalid(error: serde_json::Error) -> Fault {
    Fault(format!("invalid JSON: {}; correct it, or download the file again", printable(&error.to_string())))
}

/// Python writes `NaN`, `Infinity` and `-Infinity`, which JSON lacks. As strings they are harmless under a key that
/// nobody reads, and an error that names the key wherever a number is needed.
fn quote_non_finite(text: &str) -> String {
    let (mut out, mut rest) = (String::with_capacity(text.len()), text);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(c) = rest.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !in_string && rest.starts_with(word));
        match word {
            Some(word) => out.extend(["\"", word, "\""]),
            None => out.push(c),
        }
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        rest = &rest[word.map_or(c.len_utf8(), str::len)..];
    }
    out
}

/// `object[key]`. Missing and null are `None`; anything that `read` does not take is an error.
pub(crate) fn field<'a, T>(
    object: &'a Value,
    key: &str,
    expected: &str,
    read: impl FnOnce(&'a Value) -> Option<T>,
) -> Result<Option<T>, Fault> {
    let value = &object[key];
    let wrong = || Fault(format!("{} must be {expected}, not {}", printable(key), printable(&value.to_string())));
    (!value.is_null()).then(|| read(value).ok_or_else(wrong)).transpose()
}

/// A token id or a list of them. Files write −1, signed or not, for "none".
pub(crate) fn token_ids(object: &Value, key: &str) -> Result<Vec<u32>, Fault> {
    let ids = field(object, key, &format!("a token id or a list of at most {MAX_IDS}"), |value| {
        let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let id = |value: &Value| value.as_i64().and_then(|id| if id < 0 { Some(u32::MAX) } else { id.try_into().ok() });
        list.iter().map(id).collect::<Option<Vec<u32>>>().filter(|ids| ids.len() <= MAX_IDS)
    })?;
    Ok(ids.into_iter().flatten().filter(|&id| id != u32::MAX).collect())
}

pub(crate) fn token_id(object: &Value, key: &str) -> Result<Option<u32>, Fault> {
    Ok(token_ids(object, key)?.first().copied())
}
