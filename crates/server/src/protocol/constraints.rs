//! The ways to ask for JSON, a regular expression or a grammar. A request may use one.

use super::{
    fields::{Field, Object},
    settings,
};
use crate::{error::Result, job::Job, limits};
use lowbeam::{Constraint, GenerateOptions};
use serde_json::Value;

type Read = fn(&Field) -> Result<Constraint>;

/// Each kind's key in vLLM's `structured_outputs`, and its names at the top level in vLLM and other servers.
const KINDS: [(&str, &[&str], Read); 4] = [
    ("json", &["guided_json", "json_schema"], |field| schema(field).map(Constraint::json_schema)),
    ("regex", &["guided_regex", "regex"], |field| Ok(Constraint::regex(&source(field)?))),
    ("grammar", &["guided_grammar", "grammar"], |field| Ok(Constraint::grammar(&source(field)?))),
    ("choice", &["guided_choice"], choice),
];

/// Gives the job the route's own `format`, or else the constraint in one of the extra parameters.
pub fn apply(request: &mut Object, mut format: Option<Constraint>, job: &mut Job) -> Result<()> {
    let mut structured = request.object("structured_outputs")?;
    for (key, names, read) in KINDS {
        for field in structured.take(key).into_iter().chain(names.iter().filter_map(|name| request.take(name))) {
            if format.replace(read(&field)?).is_some() {
                return Err(field.refuse("the request already has a format or a constraint; give one"));
            }
        }
    }
    settings::set(job, format, GenerateOptions::constraint);
    structured.finish()
}

/// OpenAI's `response_format`, or the flat form of it that Responses and Anthropic have.
pub fn format(field: Option<Field>) -> Result<Option<Constraint>> {
    let Some(mut format) = field.map(Field::object).transpose()? else { return Ok(None) };
    let kind = format.need("type")?.one_of(&["text", "json_object", "json_schema"])?;
    if kind != "json_schema" {
        return format.finish().map(|()| (kind == "json_object").then(Constraint::json));
    }
    if let Some(inner) = format.take("json_schema") {
        std::mem::replace(&mut format, inner.object()?).finish()?;
    }
    // A schema is enforced whether or not it is called strict.
    format.skip(&["name", "description", "strict"]);
    let constraint = Constraint::json_schema(schema(&format.need("schema")?)?);
    format.finish().map(|()| Some(constraint))
}

pub fn schema(field: &Field) -> Result<Value> {
    if !field.value.is_object() {
        return Err(field.refuse("must be a JSON schema, as an object"));
    }
    bounded(field, field.value.to_string()).map(|_| field.value.clone())
}

fn source(field: &Field) -> Result<String> {
    bounded(field, field.read()?)
}

fn choice(field: &Field) -> Result<Constraint> {
    let choices: Vec<String> = field.read()?;
    if choices.is_empty() {
        return Err(field.refuse("must not be empty"));
    }
    let escape = |c: char| if c.is_ascii_alphanumeric() { c.to_string() } else { format!("\\x{{{:x}}}", c as u32) };
    let choices: Vec<String> = choices.iter().map(|choice| choice.chars().map(escape).collect()).collect();
    Ok(Constraint::regex(&bounded(field, format!("({})", choices.join("|")))?))
}

fn bounded(field: &Field, text: String) -> Result<String> {
    if text.len() > limits::SCHEMA_BYTES {
        return Err(field.refuse(format!("has {} bytes, and the limit is {}", text.len(), limits::SCHEMA_BYTES)));
    }
    Ok(text)
}
