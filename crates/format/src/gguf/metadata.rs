//! GGUF's typed keys and values.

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

const BOOL: u32 = 7;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) struct Metadata<'a> {
    /// An object of everything but the tokenizer's arrays.
    pub config: Value,
    /// Those arrays, still in the file.
    arrays: BTreeMap<&'a str, Array<'a>>,
}

#[derive(Clone, Copy)]
struct Array<'a> {
    kind: u32,
    len: usize,
    reader: Reader<'a>,
}

impl<'a> Metadata<'a> {
    pub fn read(reader: &mut Reader<'a>, keys: usize) -> Result<Self, Fault> {
        let (mut config, mut arrays) = (Map::new(), BTreeMap::new());
        let (floor, mut elements) = (reader.0.len().saturating_sub(MAX_METADATA_LEN), 0);
        for _ in 0..keys {
            let key = text(reader, MAX_KEY_LEN)?;
            if config.contains_key(key) || arrays.contains_key(key) {
                damaged!("the key {} occurs twice", printable(key));
            }
            let kind = reader.u32()?;
            let mut values = match kind {
                ARRAY => Array { kind: reader.u32()?, len: reader.count("elements", MAX_ARRAY_LEN)?, reader: *reader },
                _ => Array { kind, len: 1, reader: *reader },
            };
            (0..values.len).try_for_each(|_| skip(reader, values.kind, 1, floor))?;
            if kind != ARRAY {
                config.insert(key.into(), value(&mut values.reader, kind)?);
            } else if key.starts_with("tokenizer.") {
                arrays.insert(key, values);
            } else {
                elements += values.len;
                if elements > MAX_CONFIG_ELEMENTS {
                    damaged!("the metadata's arrays exceed the limit of {MAX_CONFIG_ELEMENTS} elements");
                }
                let list = (0..values.len).map(|_| value(&mut values.reader, values.kind));
                config.insert(key.into(), list.collect::<Result<_, _>>()?);
            }
        }
        Ok(Metadata { config: config.into(), arrays })
    }

    /// One of the tokenizer's arrays; empty if the file lacks it.
    pub fn strings(&self, key: &str) -> Result<Vec<String>, Fault> {
        self.array(key, &[STRING], |bytes| String::from_utf8(bytes.into()).ok())
    }

    pub fn floats(&self, key: &str) -> Result<Vec<f32>, Fault> {
        self.array(key, &[6], |bytes| bytes.try_into().map(f32::from_le_bytes).ok())
    }

    pub fn integers(&self, key: &str) -> Result<Vec<i32>, Fault> {
        self.array(key, &[4, 5], |bytes| bytes.try_into().map(i32::from_le_bytes).ok())
    }

    fn array<T>(&self, key: &str, kinds: &[u32], read: impl Fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Fault> {
        let Some(&Array { kind, len, mut reader }) = self.arrays.get(key) else { return Ok(Vec::new()) };
        let element = |i| {
            let element = read(raw(&mut reader, kind)?).filter(|_| kinds.contains(&kind));
            element.ok_or_else(|| Fault::damage(format!("element {i} of {key} has the wrong type or is not UTF-8")))
        };
        (0..len).map(element).collect()
    }
}

/// A key or a tensor's name.
pub(super) fn text<'a>(reader: &mut Reader<'a>, most: usize) -> Result<&'a str, Fault> {
    let len = reader.count("bytes in a name", most)?;
    str::from_utf8(reader.take(len)?).map_err(|_| Fault::damage("a name in the header is not UTF-8"))
}

/// Passes over a value, which must leave `floor` bytes unread.
fn skip(reader: &mut Reader, kind: u32, depth: usize, floor: usize) -> Result<(), Fault> {
    if kind != ARRAY {
        raw(reader, kind)?;
    } else if depth < MAX_NESTING {
        let kind = reader.u32()?;
        (0..reader.count("elements", MAX_ARRAY_LEN)?).try_for_each(|_| skip(reader, kind, depth + 1, floor))?;
    } else {
        damaged!("the metadata's arrays are nested beyond the limit of {MAX_NESTING}");
    }
    if reader.0.len() < floor {
        damaged!("the metadata exceeds the limit of {} MiB", MAX_METADATA_LEN >> 20);
    }
    Ok(())
}

/// The bytes of one value that is no array.
fn raw<'a>(reader: &mut Reader<'a>, kind: u32) -> Result<&'a [u8], Fault> {
    let len = match kind {
        0 | 1 | BOOL => 1,
        2 | 3 => 2,
        4..=6 => 4,
        10..=12 => 8,
        STRING => reader.size()?,
        _ => damaged!("a metadata value has the unknown type {kind}"),
    };
    reader.take(len)
}

fn value(reader: &mut Reader, kind: u32) -> Result<Value, Fault> {
    // No model's key has an array within an array, so it is enough that no reader of a key takes this for a value.
    if kind == ARRAY {
        return skip(reader, kind, 1, 0).map(|()| Value::Object(Map::new()));
    }
    let bytes = raw(reader, kind)?;
    let bits = || bytes.iter().rev().fold(0, |bits, &byte| (bits << 8) | u64::from(byte));
    let float = |x: f64| match x {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if x.is_nan() => "NaN".into(),
        _ => x.into(),
    };
    Ok(match kind {
        STRING => String::from_utf8_lossy(bytes).into(),
        BOOL if bits() > 1 => damaged!("a truth value in the metadata is {}", bits()),
        BOOL => (bits() == 1).into(),
        1 => (bits() as i8).into(),
        3 => (bits() as i16).into(),
        5 => (bits() as i32).into(),
        11 => (bits() as i64).into(),
        // By way of its shortest decimal form, an f32 of 1e-5 stays the 1e-5 that it was converted from.
        6 => float(f32::from_bits(bits() as u32).to_string().parse().unwrap_or(f64::NAN)),
        12 => float(f64::from_bits(bits())),
        _ => bits().into(),
    })
}
