//! Whether a LoRA adapter names the model that it is put on.
//!
//! Another fine-tune of the same shape takes the adapter without any error, and answers worse. Names are all there is
//! to go by, so a mismatch gives only a warning.

use crate::{Checkpoint, Format};
use lowbeam_codec::printable;
use std::{collections::BTreeSet, path::Path};

/// The keys under which PEFT and GGUF adapters name their base.
const BASE_KEYS: [&str; 3] = ["base_model_name_or_path", "general.base_model.0.repo_url", "general.base_model.0.name"];
/// The keys under which GGUF and Hugging Face models name themselves.
const NAME_KEYS: [&str; 2] = ["general.name", "_name_or_path"];

/// Runs of letters in a name that tell how a model is stored or who published it, and not which model it is.
#[rustfmt::skip]
const STORAGE_WORDS: &[&str] = &[
    "awq", "bf", "bit", "blr", "bnb", "cmf", "f", "fp", "g", "gguf", "gptq", "hf", "int", "iq", "k", "l", "m", "meta",
    "mlx", "mxfp", "nl", "of", "q", "s", "safetensors", "t", "tp", "ud", "unsloth", "xl", "xs", "xxs",
];

/// A name of only these words could be that of any model.
const PLACEHOLDER_WORDS: &[&str] = &["base", "merged", "model", "models", "out", "output", "weights"];

impl Checkpoint {
    /// What to tell the user if this adapter names another base than the one given.
    pub fn base_warning(&self, base: &Checkpoint) -> Option<String> {
        let trained_on = BASE_KEYS.iter().find_map(|&key| self.config[key].as_str())?;
        let wanted_words = identifying_words(trained_on);
        let base_names = base.model_names();
        if wanted_words.is_empty() || base_names.iter().any(|name| identifying_words(name) == wanted_words) {
            return None;
        }
        Some(format!(
            "the LoRA was trained on {}, and this model is {}; if that is another model, the answers will suffer",
            printable(trained_on),
            printable(base_names.first()?)
        ))
    }

    /// What the model is called by its path and by its metadata, without the names that say nothing.
    fn model_names(&self) -> Vec<String> {
        let Some(file) = self.files.first().and_then(|file| std::path::absolute(file).ok()) else { return Vec::new() };
        // A Hugging Face model is named by its folder, and any other by its file.
        let named_path = if self.format == Format::HuggingFace { file.parent() } else { Some(file.as_path()) };

        let mut names = Vec::new();
        names.extend(hub_repository(&file));
        names.extend(named_path.and_then(Path::file_name).map(|name| name.to_string_lossy().into_owned()));
        names.extend(NAME_KEYS.iter().filter_map(|&key| self.config[key].as_str()).map(String::from));
        names.retain(|name| identifying_words(name).iter().any(|word| !PLACEHOLDER_WORDS.contains(&word.as_str())));
        names
    }
}

/// The repository of a file in a Hugging Face cache, where it lies below a folder `models--OWNER--NAME`.
fn hub_repository(file: &Path) -> Option<String> {
    file.iter().rev().find_map(|part| Some(part.to_string_lossy().strip_prefix("models--")?.replace("--", "/")))
}

/// The words that tell which model is meant, from the last part of a repository's name or of a path.
fn identifying_words(name: &str) -> BTreeSet<String> {
    const SEPARATORS: [char; 2] = ['/', '\\'];
    let last_part = name.trim_end_matches(SEPARATORS).rsplit(SEPARATORS).next().unwrap_or_default().to_lowercase();
    // An underscore joins the parts of a codec's name, such as Q4_0, as well as words. So it splits only what is left.
    last_part
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| !describes_storage(word))
        .flat_map(|word| word.split('_'))
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

/// Whether a word in lower case is like `q4_k_m`, `4bit` or `00001`, and unlike `135m`, `3` or `instruct`.
fn describes_storage(word: &str) -> bool {
    let is_shard_number = word.len() == 5 && word.starts_with("000");
    let is_parameter_count = word.starts_with(|first: char| first.is_ascii_digit()) && word.ends_with('m');
    let letter_runs: Vec<&str> =
        word.split(|character: char| !character.is_alphabetic()).filter(|run| !run.is_empty()).collect();
    let has_only_storage_words = !letter_runs.is_empty() && letter_runs.iter().all(|run| STORAGE_WORDS.contains(run));
    is_shard_number || (has_only_storage_words && !is_parameter_count)
}

#[cfg(test)]
mod tests {
    use super::identifying_words;

    #[test]
    fn a_model_keeps_its_identity_in_every_format_and_no_sibling_has_it() {
        let model = identifying_words("HuggingFaceTB/SmolLM2-135M-Instruct");
        for same in [
            "unsloth/SmolLM2-135M-Instruct-bnb-4bit",
            "smollm2-135m-instruct-q8_0.gguf",
            "SmolLM2-135M-Instruct-Q4_K_M-00001-of-00002.gguf",
            "SmolLM2 135M Instruct",
            "/data/SmolLM2-135M-Instruct/",
            "SmolLM2-135M-Instruct.q4tp.cmf",
        ] {
            assert_eq!(identifying_words(same), model, "{same}");
        }
        for other in ["HuggingFaceTB/SmolLM2-135M", "SmolLM-135M-Instruct", "SmolLM2-360M-Instruct"] {
            assert_ne!(identifying_words(other), model, "{other}");
        }
    }
}
