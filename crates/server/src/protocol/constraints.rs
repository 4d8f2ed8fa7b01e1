//! Structured output: the ways to ask for JSON, a regular expression or a grammar. A request may use one.

use super::fields::{Field, Object};
use crate::{generation::Job, limits};
use lowbeam::{Constraint, GenerateOptions};
use serde_json::Value;

/// A kind of constraint that vLLM and other servers take beyond the protocols' own formats.
struct ConstraintKind {
    /// Its key in vLLM's `structured_outputs`.
    key: &'static str,
    /// Its names at the top level of a request.
    top_level_names: &'static [&'static str],
    is_json: bool,
    read: fn(&Field) -> Option<Constraint>,
}

const KINDS: [ConstraintKind; 5] = [
    ConstraintKind {
        key: "json",
        top_level_names: &["guided_json", "json_schema"],
        is_json: true,
        read: |field| read_schema(field).map(Constraint::json_schema),
    },
    ConstraintKind {
        key: "json_object",
        top_level_names: &[],
        is_json: true,
        read: |field| field.read::<bool>()?.then(Constraint::json),
    },
    ConstraintKind {
        key: "regex",
        top_level_names: &["guided_regex", "regex"],
        is_json: false,
        read: |field| Some(Constraint::regex(&read_source(field)?)),
    },
    ConstraintKind {
        key: "grammar",
        top_level_names: &["guided_grammar", "grammar"],
        is_json: false,
        read: |field| Some(Constraint::grammar(&read_source(field)?)),
    },
    ConstraintKind { key: "choice", top_level_names: &["guided_choice"], is_json: false, read: read_choices },
];

/// Gives the job the request's constraint, if it has one. `format` is the route's own field for it, such as
/// `response_format`.
pub fn apply(request: &mut Object, format: Option<Field>, job: &mut Job) {
    let mut chosen = None;
    if let Some(format) = format {
        job.grammar_bytes += format.value.to_string().len();
        chosen = read_format(format);
    }
    job.is_json = chosen.is_some();

    let mut structured_outputs = request.take_object("structured_outputs");
    for kind in KINDS {
        let mut fields = Vec::from_iter(structured_outputs.take(kind.key));
        fields.extend(kind.top_level_names.iter().filter_map(|name| request.take(name)));
        for field in fields {
            let Some(constraint) = (kind.read)(&field) else { continue };
            if chosen.is_some() {
                field.refuse::<()>("the request already has a format or a constraint; give one");
            }
            chosen = Some(constraint);
            job.grammar_bytes += field.value.to_string().len();
            job.is_json = kind.is_json;
        }
    }
    if let Some(tag) = structured_outputs.take("structural_tag") {
        tag.refuse_unsupported::<()>("is not supported; use a grammar");
    }
    job.set_option(chosen, GenerateOptions::constraint);
}

/// Reads OpenAI's `response_format`, or the flat form of it that Responses and Anthropic have.
fn read_format(field: Field) -> Option<Constraint> {
    let mut format = field.into_object()?;
    match format.require("type")?.one_of(&["text", "json_object", "json_schema"])? {
        "text" => None,
        // llama-server takes a schema with this type too.
        "json_object" if format.peek("schema").is_none() => Some(Constraint::json()),
        _ => {
            let mut format = format.nested_or_self("json_schema")?;
            // A schema is enforced whether or not it is called strict.
            format.accept(&["name", "strict"]);
            read_schema(&format.require("schema")?).map(Constraint::json_schema)
        }
    }
}

/// Checks only that a JSON schema is an object within the limit of size. The library checks the rest.
pub fn read_schema(field: &Field) -> Option<Value> {
    if !field.value.is_object() {
        return field.refuse("must be a JSON schema, as an object");
    }
    check_size(field, &field.value.to_string())?;
    Some(field.value.clone())
}

/// Reads the text of a regular expression or a grammar. llama-server's clients send an empty one for none.
fn read_source(field: &Field) -> Option<String> {
    let source: String = field.read()?;
    check_size(field, &source)?;
    (!source.is_empty()).then_some(source)
}

/// Turns a list of strings into a regular expression that matches exactly those.
fn read_choices(field: &Field) -> Option<Constraint> {
    let choices: Vec<String> = field.read()?;
    if choices.is_empty() {
        return field.refuse("must not be empty");
    }
    let escape = |c: char| if c.is_ascii_alphanumeric() { c.to_string() } else { format!("\\x{{{:x}}}", c as u32) };
    let escaped: Vec<String> = choices.iter().map(|choice| choice.chars().map(escape).collect()).collect();
    let regex = format!("({})", escaped.join("|"));
    check_size(field, &regex)?;
    Some(Constraint::regex(&regex))
}

fn check_size(field: &Field, text: &str) -> Option<()> {
    if text.len() > limits::SCHEMA_BYTES {
        return field.refuse(format!("has {} bytes, and the limit is {}", text.len(), limits::SCHEMA_BYTES));
    }
    Some(())
}
