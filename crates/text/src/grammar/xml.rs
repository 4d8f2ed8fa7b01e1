//! Arguments in the XML syntax, where a string has no quotes, so that only the tool's schema tells `1` from `"1"`.

use serde_json::{Map, Value as Json};

use super::{Lark, quote, schema};
use crate::{Result, Tool, syntax::PARAMETER_END};

const TYPES: [&str; 7] = ["string", "null", "boolean", "integer", "number", "array", "object"];
/// The most references and alternatives that are followed to find a parameter's types.
const MAX_VISITS: usize = 64;

/// How a parameter's value is written.
pub(crate) enum Spelling {
    /// A string, as it stands.
    Text,
    /// JSON if it reads as one of these types, and otherwise a string as it stands.
    Either(Vec<&'static str>),
    /// One of these strings as it stands, or `null` if the flag is set.
    Choice(Vec<String>, bool),
    /// JSON, with quotes around a string: for whatever else a schema must be enforced on.
    Json,
}

impl Spelling {
    pub fn of(tool: &Tool, key: &str, enforce: bool) -> Self {
        let root = tool.parameters.as_ref().unwrap_or(&Json::Null);
        let (mut leaves, mut visits) = (Vec::new(), MAX_VISITS);
        let is_whole = alternatives(root, &root["properties"][key], &mut leaves, &mut visits);
        let types: Vec<_> = TYPES.into_iter().filter(|name| leaves.iter().any(|leaf| allows(leaf, name))).collect();
        let is_plain = |leaf: &&Json| keywords(leaf).all(|key| key == "type") && **leaf != false;
        if !enforce || is_whole && types.contains(&"string") && leaves.iter().all(is_plain) {
            return if types == ["string"] { Self::Text } else { Self::Either(types) };
        }
        let (nulls, others): (Vec<&Json>, Vec<&Json>) =
            leaves.iter().partition(|leaf| is_plain(leaf) && leaf["type"] == "null");
        let choices: Option<Vec<_>> = others.into_iter().map(choices).collect();
        match choices.map(|choices| choices.concat()) {
            Some(choices) if is_whole && !choices.is_empty() => Self::Choice(choices, !nulls.is_empty()),
            _ => Self::Json,
        }
    }

    pub fn to_json(&self, text: &str) -> String {
        // Templates write these three as Python does.
        let word = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => word,
        };
        let is_json = match self {
            Self::Text => false,
            Self::Either(types) => serde_json::from_str::<Json>(word).is_ok_and(|value| {
                !value.is_string() && (!types.contains(&"string") || types.iter().any(|name| is_a(&value, name)))
            }),
            Self::Choice(choices, _) => !choices.iter().any(|choice| choice == text),
            Self::Json => true,
        };
        if is_json { word.into() } else { Json::from(text).to_string() }
    }
}

fn keywords(schema: &Json) -> impl Iterator<Item = &str> {
    schema.as_object().into_iter().flat_map(Map::keys).map(String::as_str).filter(|key| !schema::is_annotation(key))
}

/// Collects what `schema` is the union of. False if that is too much.
fn alternatives<'a>(root: &'a Json, schema: &'a Json, leaves: &mut Vec<&'a Json>, visits: &mut usize) -> bool {
    let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
    let inner = target.map(std::slice::from_ref).or(schema["anyOf"].as_array().map(Vec::as_slice));
    let Some(inner) = inner.filter(|_| keywords(schema).count() == 1) else {
        leaves.push(schema);
        return true;
    };
    inner.iter().all(|schema| {
        *visits = visits.saturating_sub(1);
        *visits > 0 && alternatives(root, schema, leaves, visits)
    })
}

fn allows(leaf: &Json, name: &str) -> bool {
    match (&leaf["type"], leaf["enum"].as_array(), leaf.get("const")) {
        (Json::String(only), ..) => only == name,
        (Json::Array(names), ..) => names.iter().any(|other| other == name),
        (_, Some(values), _) => values.iter().any(|value| is_a(value, name)),
        (.., Some(value)) => is_a(value, name),
        _ => true,
    }
}

fn is_a(value: &Json, name: &str) -> bool {
    match value {
        Json::Null => name == "null",
        Json::Bool(_) => name == "boolean",
        Json::Number(number) => name == "number" || name == "integer" && !number.is_f64(),
        Json::String(_) => name == "string",
        Json::Array(_) => name == "array",
        Json::Object(_) => name == "object",
    }
}

/// The strings of a schema that is nothing but a list of them.
fn choices(leaf: &Json) -> Option<Vec<String>> {
    let values = leaf["enum"].as_array().map(Vec::as_slice).or(leaf.get("const").map(std::slice::from_ref))?;
    let is_list = keywords(leaf).filter(|&key| key != "type").count() == 1 && allows(leaf, "string");
    let choice = |value: &Json| value.as_str().filter(|text| is_list && !text.contains(PARAMETER_END)).map(Into::into);
    values.iter().map(choice).collect()
}

/// The Lark expression for a call's parameters.
pub(super) fn parameters(lark: &mut Lark, tool: &Tool, enforce: bool) -> Result<String> {
    let Some(root) = tool.parameters.as_ref().filter(|_| !tool.takes_nothing()) else { return Ok(String::new()) };
    if !enforce || keywords(root).all(|key| key == "type") {
        return Ok("any_parameter*".into());
    }
    let known = ["type", "properties", "required", "additionalProperties", "$defs", "definitions"];
    let (empty, end) = (Map::new(), quote(PARAMETER_END));
    if let Some(key) = keywords(root).find(|key| !known.contains(key)) {
        return Err(schema::unsupported(key, "at the top of parameters, which this model writes as XML"));
    }
    schema::check(root)?;
    let properties = root["properties"].as_object().unwrap_or(&empty);
    let required: Vec<&str> = root["required"].as_array().into_iter().flatten().filter_map(Json::as_str).collect();
    if required.iter().any(|&key| !properties.contains_key(key)) {
        return Err(schema::unsupported("required", "with a name that `properties` lacks"));
    }
    let mut all = String::new();
    for (key, property) in properties {
        ensure!(!key.contains(['<', '>', '\n']), "the name of a parameter holds <, > or a line break");
        let value = match Spelling::of(tool, key, true) {
            Spelling::Text | Spelling::Either(_) => "any_value".into(),
            Spelling::Choice(choices, nullable) => {
                let choices = choices.iter().map(String::as_str).chain(nullable.then_some("null"));
                lark.terminal(
                    &choices.map(|text| quote(&format!("{text}{PARAMETER_END}"))).collect::<Vec<_>>().join("|"),
                )
            }
            Spelling::Json => format!("{} {end}", lark.schema(&schema::detach(root, property)?)?),
        };
        let optional = if required.contains(&key.as_str()) { "" } else { "?" };
        all += &format!(r#"({} {value} "\n"){optional} "#, quote(&format!("<parameter={key}>\n")));
    }
    Ok(all)
}

/// The rules that [`parameters`] refers to.
pub(super) fn rules() -> String {
    format!(
        "any_parameter: ANY_KEY any_value \"\\n\"\nANY_KEY: \"<parameter=\" /[^<>\\n]{{1,128}}/ \">\\n\"\n\
         any_value[lazy]: ANY {}\n",
        quote(PARAMETER_END)
    )
}
