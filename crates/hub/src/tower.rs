//! The files that a model needs only for images: a GGUF's vision tower (`mmproj`), or the settings of a preprocessor.
//!
//! They are downloaded with the model. A cached copy that lacks them is still complete, since it runs on text.

use std::{cmp::Reverse, collections::BTreeSet};

/// The files in which transformers says how images become a tower's input.
pub(crate) const PREPROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// The types of a tower, best first.
const PREFERRED_TYPES: [&str; 3] = ["f16", "bf16", "f32"];

pub(crate) fn is_only_for_images(file: &str) -> bool {
    PREPROCESSOR_FILES.contains(&file) || is_mmproj(file)
}

fn is_mmproj(file: &str) -> bool {
    file.ends_with(".gguf") && split_folder(file).1.to_ascii_lowercase().contains("mmproj")
}

/// The tower of the model whose first file is `model`: one in its folder, or else in the folder above. A repository may
/// hold several models, so the name that is most like the model's wins, and then the best type.
pub(crate) fn mmproj_for<'a>(model: &str, files: &'a BTreeSet<String>) -> Option<&'a String> {
    if !model.ends_with(".gguf") {
        return None;
    }
    let (folder, model_name) = split_folder(model);
    let model_words = words(model_name);
    let rank = |file: &&String| {
        let name = split_folder(file).1;
        let mut words = words(name);
        words.pop();
        let shared_words = words.iter().filter(|word| model_words.contains(word)).count();
        (Reverse(shared_words), mmproj_type_rank(name))
    };
    let best_in =
        |folder| files.iter().filter(|file| is_mmproj(file) && split_folder(file).0 == folder).min_by_key(rank);
    best_in(folder).or_else(|| best_in(split_folder(folder).0))
}

/// Of several mmproj files, downloading and loading both take the one whose name has the lowest rank.
pub fn mmproj_type_rank(name: &str) -> usize {
    let words = words(&name.replace('_', "-"));
    let is_named = |preferred: &&str| words.iter().any(|word| word == preferred);
    PREFERRED_TYPES.iter().position(is_named).unwrap_or(PREFERRED_TYPES.len())
}

/// A path's folder, which is empty at the top of the repository, and its last part.
fn split_folder(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// The words of a GGUF's name in lower case. The last is usually its type.
fn words(name: &str) -> Vec<String> {
    name.trim_end_matches(".gguf").split(['-', '.']).map(str::to_ascii_lowercase).collect()
}
