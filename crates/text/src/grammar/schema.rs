//! Checking a JSON schema, and preparing it for llguidance.

use serde_json::{Value as Json, json};

use crate::{Error, Result, brief};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// In levels of JSON, of which an object in an object takes two.
const MAX_DEPTH: usize = 64;
/// What may stand between two of JSON's words. With no bound, a weak model never ends.
const WHITESPACE: &str = r" |\n[ \t]{0,32}";

/// Keywords whose value is a schema or a list of them.
const APPLICATORS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
/// Keywords whose value maps names to schemas.
const MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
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

pub(super) fn unsupported(keyword: &str, place: &str) -> Error {
    Error(format!("the schema's `{}` is not supported {place}; remove it", brief(keyword)))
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

/// Calls `each` on a schema and all in it.
fn visit(schema: &mut Json, each: &mut impl FnMut(&mut Json) -> Result<()>) -> Result<()> {
    each(schema)?;
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        match value {
            Json::Object(map) if MAPS.contains(&key.as_str()) => map.values_mut().try_for_each(|s| visit(s, each))?,
            _ if !APPLICATORS.contains(&key.as_str()) => {}
            Json::Array(list) => list.iter_mut().try_for_each(|schema| visit(schema, each))?,
            schema => visit(schema, each)?,
        }
    }
    Ok(())
}

pub(super) fn check_regex(pattern: &str) -> Result<(), String> {
    regex_syntax::parse(pattern).map(drop).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => error.kind().to_string(),
        regex_syntax::Error::Translate(error) => error.kind().to_string(),
        other => brief(other),
    })
}

/// Refuses what llguidance would not enforce, or would refuse without naming the keyword.
pub(super) fn check(schema: &Json) -> Result<()> {
    visit(&mut schema.clone(), &mut |schema| {
        let names = schema["patternProperties"].as_object().into_iter().flat_map(|map| map.keys());
        let patterns = names.map(|pattern| ("patternProperties", pattern.as_str()));
        for (keyword, pattern) in patterns.chain(schema["pattern"].as_str().map(|pattern| ("pattern", pattern))) {
            check_regex(pattern).map_err(|why| {
                Error(format!(
                    "the schema's `{keyword}` {:?} is not a usable regular expression: {why}",
                    brief(pattern)
                ))
            })?;
        }
        // A name that the schema does not list could come twice, and be counted twice.
        let required = schema["required"].as_array().map_or(0, Vec::len) as u64;
        if schema["minProperties"].as_u64().is_some_and(|least| least > required + 1) {
            return Err(unsupported("minProperties", "above one more than the `required` names"));
        }
        Ok(())
    })
}

/// The schema that is enforced. It accepts nothing that `schema` does not.
pub(super) fn prepare(schema: &Json) -> Result<Json> {
    size(schema)?;
    check(schema)?;
    let mut schema = match schema {
        Json::Object(_) => schema.clone(),
        Json::Bool(true) => json!({}),
        _ => return Err(Error("the schema must be a JSON object".into())),
    };
    let has = |schema: &Json, keys: &[&str]| keys.iter().any(|key| schema.get(key).is_some());
    // An object gets only the properties that are listed, unless schemas are intersected, so that none lists all.
    let mut intersects = false;
    visit(&mut schema, &mut |schema| {
        let is_object = has(schema, &["properties", "required", "minProperties"]);
        let applied = ["$ref", "anyOf", "enum", "const"].iter().filter(|key| schema.get(key).is_some()).count();
        intersects |= has(schema, &["allOf", "oneOf"]) || applied + usize::from(is_object) > 1;
        Ok(())
    })?;
    visit(&mut schema, &mut |schema| {
        let listed = schema["properties"].as_object().filter(|listed| !listed.is_empty() && !intersects);
        let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Json::as_str);
        if listed.is_some_and(|listed| required.all(|name| listed.contains_key(name)))
            && !has(schema, &["additionalProperties", "patternProperties", "minProperties"])
        {
            schema["additionalProperties"] = false.into();
        }
        Ok(())
    })?;
    // This also replaces options that would let llguidance skip keywords.
    schema["x-guidance"] = json!({ "whitespace_pattern": WHITESPACE });
    Ok(schema)
}

/// A part of `root` as a schema of its own, with the definitions that it needs.
pub(super) fn detach(root: &Json, part: &Json) -> Result<Json> {
    let (mut part, mut refers) = (part.clone(), false);
    visit(&mut part, &mut |schema| {
        refers |= schema["$ref"].is_string();
        Ok(())
    })?;
    for key in ["$defs", "definitions"].into_iter().filter(|key| refers && root.get(key).is_some()) {
        part[key] = root[key].clone();
    }
    visit(&mut part, &mut |schema| match schema["$ref"].as_str() {
        Some(path) if !path.starts_with("#/$defs/") && !path.starts_with("#/definitions/") => {
            Err(unsupported("$ref", "outside $defs, in parameters that this model writes as XML"))
        }
        _ => Ok(()),
    })?;
    Ok(part)
}
