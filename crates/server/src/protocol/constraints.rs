//! The ways to ask for JSON, a regular expression or a grammar. A request may use one.

use super::fields::{Field, Object};
use crate::{job::Job, limits};
use lowbeam::{Constraint, GenerateOptions};
use serde_json::Value;

type Read = fn(&Field) -> Option<Constraint>;

/// Each kind's key in vLLM's `structured_outputs`, and its names at the top level in vLLM and other servers.
const KINDS: [(&str, &[&str], Read); 5] = [
    ("json", &["guided_json", "json_schema"], |field| schema(field).map(Constraint::json_schema)),
    ("json_object", &[], |field| field.read::<bool>()?.then(Constraint::json)),
    ("regex", &["guided_regex", "regex"], |field| Some(Constraint::regex(&source(field)?))),
    ("grammar", &["guided_grammar", "grammar"], |field| Some(Constraint::grammar(&source(field)?))),
    ("choice", &["guided_choice"], choice),
];

/// Gives the job the constraint in `format`, the route's own field for one, or else that in one of the extra parameters.
pub fn apply(request: &mut Object, format: Option<Field>, job: &mut Job) {
    job.grammar_bytes += format.as_ref().map_or(0, |field| field.value.to_string().len());
    let mut chosen = format.and_then(read_format);
    job.is_json = chosen.is_some();
    let mut structured = request.object("structured_outputs");
    for (key, names, read) in KINDS {
        for field in structured.take(key).into_iter().chain(names.iter().filter_map(|name| request.take(name))) {
            let Some(constraint) = read(&field) else { continue };
            job.grammar_bytes += field.value.to_string().len();
            job.is_json = key.starts_with("json");
            if chosen.replace(constraint).is_some() {
                field.refuse::<()>("the request already has a format or a constraint; give one");
            }
        }
    }
    structured.take("structural_tag").and_then(|tag| tag.unsupported::<()>("is not supported; use a grammar"));
    job.set(chosen, GenerateOptions::constraint);
}

/// OpenAI's `response_format`, or the flat form of it that Responses and Anthropic have.
fn read_format(field: Field) -> Option<Constraint> {
    let mut format = field.object()?;
    match format.need("type")?.one_of(&["text", "json_object", "json_schema"])? {
        "text" => None,
        // llama-server takes a schema here too.
        "json_object" if format.peek("schema").is_none() => Some(Constraint::json()),
        _ => {
            let mut format = format.unwrap("json_schema")?;
            // A schema is enforced whether or not it is called strict.
            format.skip(&["name", "strict"]);
            schema(&format.need("schema")?).map(Constraint::json_schema)
        }
    }
}

pub fn schema(field: &Field) -> Option<Value> {
    if !field.value.is_object() {
        return field.refuse("must be a JSON schema, as an object");
    }
    bounded(field, field.value.to_string()).map(|_| field.value.clone())
}

/// llama-server's clients send an empty one for none.
fn source(field: &Field) -> Option<String> {
    bounded(field, field.read()?).filter(|source| !source.is_empty())
}

fn choice(field: &Field) -> Option<Constraint> {
    let choices: Vec<String> = field.read()?;
    if choices.is_empty() {
        return field.refuse("must not be empty");
    }
    let escape = |c: char| if c.is_ascii_alphanumeric() { c.to_string() } else { format!("\\x{{{:x}}}", c as u32) };
    let choices: Vec<String> = choices.iter().map(|choice| choice.chars().map(escape).collect()).collect();
    Some(Constraint::regex(&bounded(field, format!("({})", choices.join("|")))?))
}

fn bounded(field: &Field, text: String) -> Option<String> {
    if text.len() > limits::SCHEMA_BYTES {
        return field.refuse(format!("has {} bytes, and the limit is {}", text.len(), limits::SCHEMA_BYTES));
    }
    Some(text)
}
