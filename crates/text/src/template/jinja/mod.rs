//! MiniJinja, set up to behave like the Jinja environment of transformers, and to be safe with untrusted templates.

mod dumps;
mod filters;
mod limits;
mod methods;
mod source;

use std::fmt::Write;

use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value, syntax::SyntaxConfig};
use serde_json::Value as Json;

use crate::Deadline;
pub(super) use source::prepare_source;

/// The limit on nested macro calls, loops and blocks. A macro call counts as about five.
const MAX_RECURSION: usize = 500;

/// An environment with no templates yet.
pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax_config()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(MAX_RECURSION);
    set_formatter(&mut environment, Deadline::default());
    environment.set_unknown_method_callback(methods::call);
    environment.remove_global("debug");
    environment.add_function("raise_exception", raise_exception);
    environment.add_function(limits::CHECKED_FUNCTION, limits::checked);
    environment.add_function(limits::COPIED_FUNCTION, limits::copied);
    filters::register(&mut environment);
    Ok(environment)
}

fn syntax_config() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

/// Makes values print as Python prints them, and checks the deadline at each. A template that prints nothing is stopped
/// by its fuel instead.
pub(super) fn set_formatter(environment: &mut Environment, deadline: Deadline) {
    environment.set_formatter(move |out, state, value| {
        deadline.check().map_err(|error| invalid(error.to_string()))?;
        Ok(out.write_str(&dumps::to_str(state, value)?)?)
    });
}

/// Adds `strftime_now`, stopped at the present local time so that every rendering of one prompt agrees.
pub(super) fn add_clock(environment: &mut Environment) {
    let now = chrono::Local::now().naive_local();
    environment.add_function("strftime_now", move |format: &str| -> Result<String, Error> {
        let mut text = String::new();
        write!(text, "{}", now.format(format)).map_err(|_| invalid(format!("strftime_now cannot write {format:?}")))?;
        Ok(text)
    });
}

/// Converts JSON to a template's value, keeping the order of keys.
pub(super) fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(to_value).collect::<Vec<_>>().into(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, value)| (key, to_value(value)))),
    }
}

/// The source of an error that the template raised on purpose.
#[derive(Debug, thiserror::Error)]
#[error("raise_exception")]
struct Raised;

fn raise_exception(message: String) -> Result<(), Error> {
    Err(invalid(message).with_source(Raised))
}

/// Whether the error comes from the template's own call of `raise_exception`.
pub(super) fn is_raised(error: &Error) -> bool {
    std::error::Error::source(error).is_some_and(|source| source.is::<Raised>())
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
