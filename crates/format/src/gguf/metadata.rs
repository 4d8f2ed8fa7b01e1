//! GGUF's typed keys and values.
//!
//! An entry is a key, a `u32` type and a value. A key or a string is a `u64` length and that many bytes. An array is
//! the `u32` type of its elements, their `u64` number, and the elements.

use crate::{Fault, damaged, reader::Reader};
use lowbeam_codec::printable;
use serde_json::{Map, Value};
use std::collections::BTreeMap;

pub(super) const MAX_KEYS: usize = 1 << 16;
const MAX_KEY_LEN: usize = (1 << 16) - 1;
/// The longest array. Vocabularies reach 260,000 tokens and 520,000 merges.
const MAX_ARRAY_LEN: usize = 1 << 22;
/// The most elements in all arrays together, the tokenizer's aside.
const MAX_CONFIG_ELEMENTS: usize = 1 << 20;
/// The most bytes of metadata. A file may embed a whole `tokenizer.json`.
const MAX_METADATA_LEN: usize = 256 << 20;
/// How deep arrays may lie within arrays.
const MAX_NESTING: usize = 8;

/// The ids of the types of values, as in ggml's `gguf_type`.
pub(super) mod value_type {
    pub const UINT8: u32 = 0;
    pub const INT8: u32 = 1;
    pub const UINT16: u32 = 2;
    pub const INT16: u32 = 3;
    pub const UINT32: u32 = 4;
    pub const INT32: u32 = 5;
    pub const FLOAT32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const UINT64: u32 = 10;
    pub const INT64: u32 = 11;
    pub const FLOAT64: u32 = 12;
}
use value_type::*;

pub(super) struct Metadata<'a> {
    /// An object of everything but the tokenizer's arrays.
    pub config: Value,
    /// Those arrays are too large for JSON values, so they stay in the file until they are asked for.
    tokenizer_arrays: BTreeMap<&'a str, Array<'a>>,
}

/// An array whose elements are known to lie in the file, and have not been parsed.
#[derive(Clone, Copy)]
struct Array<'a> {
    element_type: u32,
    len: usize,
    /// This stands at the first element.
    elements: Reader<'a>,
}

impl<'a> Metadata<'a> {
    /// Each value is first skipped, which checks it against the limits, and only then parsed.
    pub fn read(reader: &mut Reader<'a>, key_count: usize) -> Result<Self, Fault> {
        let mut config = Map::new();
        let mut tokenizer_arrays = BTreeMap::new();
        let mut config_elements = 0;
        let skipper = Skipper { min_unread_len: reader.unread_len().saturating_sub(MAX_METADATA_LEN) };
        for _ in 0..key_count {
            let key = read_name(reader, MAX_KEY_LEN)?;
            if config.contains_key(key) || tokenizer_arrays.contains_key(key) {
                damaged!("the key {} occurs twice", printable(key));
            }
            let value_type = reader.u32()?;
            if value_type != ARRAY {
                config.insert(key.into(), scalar_to_json(value_type, skipper.skip_scalar(reader, value_type)?)?);
                continue;
            }
            let array = skipper.skip_array(reader, 1)?;
            if key.starts_with("tokenizer.") {
                tokenizer_arrays.insert(key, array);
                continue;
            }
            config_elements += array.len;
            if config_elements > MAX_CONFIG_ELEMENTS {
                damaged!("the metadata's arrays exceed the limit of {MAX_CONFIG_ELEMENTS} elements");
            }
            config.insert(key.into(), array.to_json()?);
        }
        Ok(Metadata { config: config.into(), tokenizer_arrays })
    }

    /// One of the tokenizer's arrays of strings. Like the others below, it is empty if the file lacks it.
    pub fn strings(&self, key: &str) -> Result<Vec<String>, Fault> {
        self.tokenizer_array(key, &[STRING], |bytes| String::from_utf8(bytes.into()).ok())
    }

    pub fn floats(&self, key: &str) -> Result<Vec<f32>, Fault> {
        self.tokenizer_array(key, &[FLOAT32], |bytes| bytes.try_into().map(f32::from_le_bytes).ok())
    }

    pub fn bytes(&self, key: &str) -> Result<Vec<u8>, Fault> {
        self.tokenizer_array(key, &[UINT8, INT8], |bytes| bytes.first().copied())
    }

    pub fn integers(&self, key: &str) -> Result<Vec<i32>, Fault> {
        self.tokenizer_array(key, &[UINT32, INT32], |bytes| bytes.try_into().map(i32::from_le_bytes).ok())
    }

    fn tokenizer_array<T>(
        &self,
        key: &str,
        allowed_types: &[u32],
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>, Fault> {
        let mut parsed = Vec::new();
        let Some(&Array { element_type, len, mut elements }) = self.tokenizer_arrays.get(key) else {
            return Ok(parsed);
        };
        for index in 0..len {
            match parse(scalar_bytes(&mut elements, element_type)?) {
                Some(element) if allowed_types.contains(&element_type) => parsed.push(element),
                _ => damaged!("element {index} of {key} has the wrong type or is not UTF-8"),
            }
        }
        Ok(parsed)
    }
}

impl Array<'_> {
    fn to_json(mut self) -> Result<Value, Fault> {
        // No model's key has arrays within an array. So it is enough that no reader of a key takes one for a value.
        if self.element_type == ARRAY {
            return Ok(vec![Value::Object(Map::new()); self.len].into());
        }
        (0..self.len)
            .map(|_| scalar_to_json(self.element_type, scalar_bytes(&mut self.elements, self.element_type)?))
            .collect()
    }
}

/// Passes over values, and keeps them within the limit on the metadata's size.
struct Skipper {
    /// A reader with fewer bytes left has gone past that limit.
    min_unread_len: usize,
}

impl Skipper {
    /// Returns the bytes of the value.
    fn skip_scalar<'a>(&self, reader: &mut Reader<'a>, value_type: u32) -> Result<&'a [u8], Fault> {
        let bytes = scalar_bytes(reader, value_type)?;
        self.check_limit(reader)?;
        Ok(bytes)
    }

    /// `depth` is 1 for an array that is not in another.
    fn skip_array<'a>(&self, reader: &mut Reader<'a>, depth: usize) -> Result<Array<'a>, Fault> {
        if depth > MAX_NESTING {
            damaged!("the metadata's arrays are nested beyond the limit of {MAX_NESTING}");
        }
        let element_type = reader.u32()?;
        let len = reader.count("elements", MAX_ARRAY_LEN)?;
        let array = Array { element_type, len, elements: *reader };
        for _ in 0..len {
            if element_type == ARRAY {
                self.skip_array(reader, depth + 1)?;
            } else {
                self.skip_scalar(reader, element_type)?;
            }
        }
        self.check_limit(reader)?;
        Ok(array)
    }

    fn check_limit(&self, reader: &Reader) -> Result<(), Fault> {
        if reader.unread_len() < self.min_unread_len {
            damaged!("the metadata exceeds the limit of {} MiB", MAX_METADATA_LEN >> 20);
        }
        Ok(())
    }
}

/// Each key, with the bytes of its type and its value.
pub(super) fn raw_entries(mut reader: Reader, key_count: usize) -> Result<Vec<(String, Vec<u8>)>, Fault> {
    let skipper = Skipper { min_unread_len: 0 };
    let mut entries = Vec::new();
    for _ in 0..key_count {
        let key = read_name(&mut reader, MAX_KEY_LEN)?;
        let mut value = reader;
        match reader.u32()? {
            ARRAY => skipper.skip_array(&mut reader, 1).map(drop)?,
            value_type => skipper.skip_scalar(&mut reader, value_type).map(drop)?,
        }
        let len = value.unread_len() - reader.unread_len();
        entries.push((key.into(), value.take(len)?.into()));
    }
    Ok(entries)
}

/// Reads a key or a tensor's name.
pub(super) fn read_name<'a>(reader: &mut Reader<'a>, max_len: usize) -> Result<&'a str, Fault> {
    let len = reader.count("bytes in a name", max_len)?;
    str::from_utf8(reader.take(len)?).map_err(|_| Fault::damage("a name in the header is not UTF-8"))
}

/// Reads the bytes of one value that is no array. A string's come without its length.
fn scalar_bytes<'a>(reader: &mut Reader<'a>, value_type: u32) -> Result<&'a [u8], Fault> {
    let len = match value_type {
        UINT8 | INT8 | BOOL => 1,
        UINT16 | INT16 => 2,
        UINT32 | INT32 | FLOAT32 => 4,
        UINT64 | INT64 | FLOAT64 => 8,
        STRING => reader.size()?,
        _ => damaged!("a metadata value has the unknown type {value_type}"),
    };
    reader.take(len)
}

fn scalar_to_json(value_type: u32, bytes: &[u8]) -> Result<Value, Fault> {
    if value_type == STRING {
        return Ok(String::from_utf8_lossy(bytes).into());
    }
    let mut widened = [0; 8];
    widened[..bytes.len()].copy_from_slice(bytes);
    let bits = u64::from_le_bytes(widened);
    Ok(match value_type {
        BOOL if bits > 1 => damaged!("a truth value in the metadata is {bits}"),
        BOOL => (bits == 1).into(),
        INT8 => (bits as i8).into(),
        INT16 => (bits as i16).into(),
        INT32 => (bits as i32).into(),
        INT64 => (bits as i64).into(),
        // By way of its shortest decimal form, an f32 of 1e-5 stays the 1e-5 that it was converted from.
        FLOAT32 => float_to_json(f32::from_bits(bits as u32).to_string().parse().unwrap_or(f64::NAN)),
        FLOAT64 => float_to_json(f64::from_bits(bits)),
        // The unsigned integers are left.
        _ => bits.into(),
    })
}

/// The numbers that JSON lacks become strings, spelled as Python spells them.
fn float_to_json(number: f64) -> Value {
    match number {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if number.is_nan() => "NaN".into(),
        _ => number.into(),
    }
}
