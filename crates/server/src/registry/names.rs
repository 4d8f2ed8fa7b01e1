//! The ways in which clients spell a model's name, and the errors for names that lead nowhere.

use crate::error::Error;

/// The most model names that an error lists.
const MAX_LISTED_NAMES: usize = 40;
/// The tag that Ollama's clients add to a name, or leave out, as they please.
const DEFAULT_TAG: &str = ":latest";
/// What Ollama puts before the name of a model on the Hugging Face hub.
const HUB_PREFIX: &str = "hf.co/";
/// What lowbeam puts before the name of a model in Ollama's store.
const OLLAMA_PREFIX: &str = "ollama:";

/// The served names that a request's name may stand for, with the likeliest first.
pub fn spellings(requested: &str) -> Vec<String> {
    let untagged = requested.strip_suffix(DEFAULT_TAG).unwrap_or(requested);
    vec![
        requested.to_owned(),
        untagged.to_owned(),
        format!("{untagged}{DEFAULT_TAG}"),
        format!("{OLLAMA_PREFIX}{requested}"),
        format!("{OLLAMA_PREFIX}{untagged}{DEFAULT_TAG}"),
        untagged.strip_prefix(HUB_PREFIX).unwrap_or(untagged).to_owned(),
    ]
}

/// The error for a name that is not among those that are served.
pub fn not_found<'a>(requested: &str, served: impl Iterator<Item = &'a String>) -> Error {
    let message = format!("this server has {}, and no model {requested:?}", list(served));
    Error::new(404, message).param("model").code("model_not_found")
}

/// The error for a request that names no model, where there are several to choose from.
pub fn not_named<'a>(served: impl Iterator<Item = &'a String>) -> Error {
    let names = list(served);
    Error::invalid("model", format!("is required, since this server has {names}; or start it with --default-model"))
}

/// The error for a model that has left the catalog since its name was looked up.
pub fn removed() -> Error {
    Error::new(404, "the model has just been removed or replaced").param("model").code("model_not_found")
}

fn list<'a>(served: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<&str> = served.take(MAX_LISTED_NAMES).map(String::as_str).collect();
    if names.is_empty() { "nothing to serve yet".into() } else { names.join(", ") }
}
