//! JSON schemas as documents: their limits, what they resolve to, and whether a finished answer fits one.
//! `grammar::json` turns them into grammars.

mod resolve;
mod validate;

use serde_json::Value as Json;

use crate::Result;
pub(crate) use resolve::{Branch, Resolver, Type};
pub(crate) use validate::{check_well_formed, validate};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// In levels of JSON, of which an object in an object takes two.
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

/// The bytes of a schema that is within the limits.
pub(crate) fn size(schema: &Json) -> Result<usize> {
    fn fits(json: &Json, depth: usize) -> bool {
        match json {
            Json::Array(items) => depth > 0 && items.iter().all(|item| fits(item, depth - 1)),
            Json::Object(fields) => depth > 0 && fields.values().all(|value| fits(value, depth - 1)),
            _ => true,
        }
    }
    ensure!(fits(schema, MAX_DEPTH), "the schema nests over {MAX_DEPTH} levels deep; flatten it with $defs");
    let bytes = schema.to_string().len();
    ensure!(bytes <= MAX_SCHEMA_BYTES, "the schema is over {} KiB; shorten it", MAX_SCHEMA_BYTES >> 10);
    Ok(bytes)
}
