//! JSON schemas as documents: their limits, what they resolve to, and whether a finished answer fits one.
//! `grammar::json` turns them into grammars.

mod branch;
mod resolve;
mod validate;

use lowbeam_error::ensure;
use serde_json::Value as Json;

use crate::Result;
pub(crate) use branch::{Branch, CountRange, Type};
pub(crate) use resolve::Resolver;
pub(crate) use validate::{check_well_formed, validate};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// This counts levels of JSON, of which an object within an object takes two.
const MAX_DEPTH: usize = 64;

/// Keywords that say nothing about what is valid.
const ANNOTATIONS: [&str; 10] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
    "$id",
];

pub(crate) fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.contains(&keyword) || keyword.starts_with("x-")
}

/// Checks a schema's depth and size, and returns its bytes as compact JSON.
pub(crate) fn check_size(schema: &Json) -> Result<usize> {
    ensure!(nests_within(schema, MAX_DEPTH), "the schema nests over {MAX_DEPTH} levels deep; flatten it with $defs");
    let bytes = schema.to_string().len();
    ensure!(bytes <= MAX_SCHEMA_BYTES, "the schema is over {} KiB; shorten it", MAX_SCHEMA_BYTES >> 10);
    Ok(bytes)
}

fn nests_within(json: &Json, levels: usize) -> bool {
    match json {
        Json::Array(items) => levels > 0 && items.iter().all(|item| nests_within(item, levels - 1)),
        Json::Object(fields) => levels > 0 && fields.values().all(|value| nests_within(value, levels - 1)),
        _ => true,
    }
}
