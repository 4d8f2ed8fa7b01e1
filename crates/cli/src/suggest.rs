//! Guesses what was meant by a name that is mistyped.

use std::{fs, path::Path};

/// How alike two names must be, from 0 to 1: one less the share of their characters that have to be edited.
const MIN_SIMILARITY: f64 = 0.7;
/// The shortest text that counts as a part of a model's name.
const MIN_PART_BYTES: usize = 3;
const MAX_SUGGESTIONS: usize = 3;

/// The name that is most like the typed one, if any is near.
pub fn nearest<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = names.into_iter().map(|name| (similarity(typed, name), name));
    scored.filter(|&(score, _)| score >= MIN_SIMILARITY).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

fn similarity(first: &str, second: &str) -> f64 {
    strsim::normalized_damerau_levenshtein(&first.to_lowercase(), &second.to_lowercase())
}

/// Adds to an error that a model was not found the names that may have been meant, unless it gives one already.
/// `typed` is what the user gave as models, and the error must quote the one that it is about.
pub fn with_similar_models(error: anyhow::Error, typed: &[String]) -> anyhow::Error {
    use lowbeam::ErrorKind::{Download, NotFound};

    if !matches!(crate::error::kind_of(&error), Some(NotFound | Download)) {
        return error;
    }
    let message = crate::error::one_line(&error);
    let missing = typed.iter().filter(|name| !Path::new(name).exists() && message.contains(name.as_str()));
    let Some(missing) = missing.max_by_key(|name| name.len()) else { return error };
    let similar = similar_models(missing);
    if similar.is_empty() || similar.iter().any(|name| message.contains(name) && !missing.contains(name)) {
        return error;
    }
    anyhow::anyhow!("{message}; did you mean {}?", similar.join(" or "))
}

/// The downloads, Ollama's models and the files beside a path whose names are like it, the nearest first.
fn similar_models(typed: &str) -> Vec<String> {
    let mut scored: Vec<(f64, String)> = similar_files(Path::new(typed));
    let part = typed.to_lowercase();
    for model in [lowbeam::downloads().unwrap_or_default(), lowbeam::ollama_models()].concat() {
        // People often leave out the owner, the tag or `ollama:`.
        let whole = model.name.trim_start_matches("ollama:");
        let without_tag = whole.split([':', '@']).next().unwrap_or(whole);
        let without_owner = without_tag.rsplit('/').next().unwrap_or(without_tag);
        let forms = [&model.name, whole, without_tag, without_owner];
        let score = forms.map(|form| similarity(typed, form)).into_iter().fold(0.0, f64::max);
        let is_part = part.len() >= MIN_PART_BYTES && model.name.to_lowercase().contains(&part);
        if (score >= MIN_SIMILARITY || is_part) && model.name != typed {
            scored.push((score, model.name));
        }
    }
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.cmp(&b.1)));
    scored.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name).collect()
}

/// The models in the folder of a path that does not exist whose names are like its own, each with its similarity.
fn similar_files(typed: &Path) -> Vec<(f64, String)> {
    let typed_name = typed.file_name().unwrap_or_default().to_string_lossy();
    let folder = typed.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut scored = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = typed.with_file_name(entry.file_name());
        let forms = [path.file_name(), path.file_stem()].into_iter().flatten();
        let score = forms.map(|form| similarity(&typed_name, &form.to_string_lossy())).fold(0.0, f64::max);
        let is_model_file = path.extension().is_some_and(|ending| ending == "gguf" || ending == "cmf")
            && !entry.file_name().to_string_lossy().contains("mmproj");
        if score >= MIN_SIMILARITY && (is_model_file || path.join("config.json").exists()) {
            scored.push((score, path.display().to_string()));
        }
    }
    scored
}
