//! Decides which of a repository's files make the model that a name asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::{
    Error, Result,
    disk::read_json,
    tower::{self, PREPROCESSOR_FILES},
    variant::{self, Variant},
};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
/// A LoRA adapter, as PEFT saves it.
const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
/// The files that change how a safetensors model reads and writes text, where the repository has them.
pub(crate) const TEXT_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
/// Those text files that transformers always either downloads or marks as absent.
pub(crate) const ALWAYS_RECORDED_TEXT_FILES: [&str; 3] =
    ["generation_config.json", "tokenizer.json", "tokenizer_config.json"];
/// The files in which quantisers keep their settings, if `config.json` does not have them.
const QUANTIZER_FILES: [&str; 3] = ["quantize_config.json", "quant_config.json", "hf_quant_config.json"];
/// The files in which sentence-transformers says how a model embeds, beside the folders of its modules.
const PIPELINE_FILES: [&str; 3] = ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"];
/// The quantisation types that are tried, in order, when the name has no tag.
const DEFAULT_TAGS: &[&[&str]] = &[
    // About four bits are the usual choice, and then more.
    &["Q4_K_M", "q4tp", "Q4_K_S", "Q4_0", "IQ4_XS", "IQ4_NL", "Q4_K_XL", "Q4_1", "MXFP4", "MXFP4_MOE", "NVFP4"],
    &["Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "q8_2f", "F8_E4M3"],
    // Where these are the only quantised files, the model was trained for them, and they lose nothing.
    &["PQ2_0", "Q2_0", "Q2_0_g64", "TQ2_0", "PTQ1_0", "TQ1_0", "Q1_0", "Q1_0_g128"],
    &["BF16", "F16"],
    // Fewer bits cost quality, so the most come first.
    &["Q3_K_L", "Q3_K_XL", "Q3_K_M", "IQ3_M", "IQ3_S", "Q3_K_S", "IQ3_XS", "IQ3_XXS"],
    &["Q2_K_XL", "Q2_K", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"],
];
/// The most tags that an error lists.
const MAX_LISTED_TAGS: usize = 40;

/// Gives the local path of one of the repository's files, and downloads it if need be.
type LocalPath<'a> = dyn FnMut(&str) -> Result<PathBuf> + 'a;

/// The files of one model.
pub(crate) struct ModelFiles {
    pub files: Vec<String>,
    /// A safetensors model is opened by its folder, and the others by their first file.
    is_folder: bool,
}

impl ModelFiles {
    /// Whether one of the files is not among the small ones, which configure the model and its tokenizer.
    pub fn holds_weights(file: &str) -> bool {
        !file.ends_with(".json") && !file.ends_with(".jinja")
    }

    /// The path that opens the model.
    pub fn path_in(&self, snapshot: &Path) -> PathBuf {
        if self.is_folder { snapshot.to_owned() } else { snapshot.join(&self.files[0]) }
    }
}

/// Chooses among a repository's `files`. Without a tag, safetensors come first, then a LoRA adapter, then a GGUF or CMF
/// variant. `local_path` is called only for a file whose content is needed to decide.
pub(crate) fn choose(files: &BTreeSet<String>, tag: Option<&str>, local_path: &mut LocalPath) -> Result<ModelFiles> {
    if tag.is_none() && has_safetensors(files) {
        return safetensors_files(files, local_path);
    }
    if tag.is_none() && ADAPTER_FILES.iter().all(|&file| files.contains(file)) {
        return Ok(ModelFiles { files: ADAPTER_FILES.map(String::from).into(), is_folder: true });
    }
    let variants = variant::all_in(files);
    let matches = match tag {
        Some(tag) => variant::matching(&variants, tag),
        None => default_variants(&variants),
    };
    if let [variant] = matches[..] {
        let mut chosen = variant.part_files(files)?;
        chosen.extend(tower::mmproj_for(&variant.first_file(), files).cloned());
        return Ok(ModelFiles { files: chosen, is_folder: false });
    }
    let problem = match tag {
        Some(tag) if matches.is_empty() => format!("no GGUF or CMF file has the tag {tag}"),
        Some(tag) => format!("{} files have the tag {tag}", matches.len()),
        None if variants.is_empty() => format!("it holds no {CONFIG} with {WEIGHTS}, and no GGUF or CMF file"),
        None => "it holds several models".into(),
    };
    Err(Error::new(format!("{problem}; {}", how_to_choose(files, &variants))))
}

/// The only variant, or else those that match the first of the [`DEFAULT_TAGS`] that any does.
fn default_variants<'a>(variants: &'a [Variant<'a>]) -> Vec<&'a Variant<'a>> {
    if let [only] = variants {
        return vec![only];
    }
    let mut matches_by_tag = DEFAULT_TAGS.iter().copied().flatten().map(|tag| variant::matching(variants, tag));
    matches_by_tag.find(|matches| !matches.is_empty()).unwrap_or_default()
}

/// The remedy for a name that does not select one model.
fn how_to_choose(files: &BTreeSet<String>, variants: &[Variant]) -> String {
    if variants.is_empty() && has_safetensors(files) {
        return "leave the tag out to get its safetensors".into();
    }
    if variants.is_empty() {
        return "choose a repository that has one of those formats".into();
    }
    let listed = variants.iter().take(MAX_LISTED_TAGS);
    let tags: Vec<String> = listed.map(|variant| format!(":{}", variant.shortest_tag(variants))).collect();
    let mut remedy = format!("end the name with one of {}", tags.join(" "));
    if variants.len() > MAX_LISTED_TAGS {
        remedy += &format!(" (and {} more)", variants.len() - MAX_LISTED_TAGS);
    }
    remedy
}

/// The tags that select the models among `files`: `None` for the safetensors, and one for each variant whose first file
/// `is_wanted`.
pub(crate) fn tags(files: &BTreeSet<String>, is_wanted: impl Fn(&str) -> bool) -> Vec<Option<String>> {
    let mut tags = Vec::new();
    if has_safetensors(files) {
        tags.push(None);
    }
    let variants = variant::all_in(files);
    for variant in &variants {
        if is_wanted(&variant.first_file()) {
            tags.push(Some(variant.shortest_tag(&variants)));
        }
    }
    tags
}

fn has_safetensors(files: &BTreeSet<String>) -> bool {
    files.contains(CONFIG) && (files.contains(WEIGHTS) || files.contains(SHARD_INDEX))
}

/// The configuration and text files, and then the weights: one file, or the shards that the index names.
fn safetensors_files(files: &BTreeSet<String>, local_path: &mut LocalPath) -> Result<ModelFiles> {
    #[derive(serde::Deserialize)]
    struct ShardIndex {
        /// The shard of each tensor.
        weight_map: BTreeMap<String, String>,
    }
    let mut chosen: Vec<String> = files.iter().filter(|file| is_config_or_text_file(file)).cloned().collect();
    if files.contains(WEIGHTS) {
        chosen.push(WEIGHTS.into());
    } else {
        let index: ShardIndex = read_json(&local_path(SHARD_INDEX)?)?;
        let shards: BTreeSet<String> = index.weight_map.into_values().collect();
        if let Some(missing) = shards.difference(files).next() {
            return Err(Error::new(format!("{SHARD_INDEX} names the shard {missing:?}, which is missing")));
        }
        chosen.push(SHARD_INDEX.into());
        chosen.extend(shards);
    }
    if files.contains(PIPELINE_FILES[0]) {
        chosen.extend(files.iter().filter(|file| is_pipeline_file(file)).cloned());
    }
    Ok(ModelFiles { files: chosen, is_folder: true })
}

/// The modules of sentence-transformers have folders such as `1_Pooling` and `2_Dense`.
fn is_pipeline_file(file: &str) -> bool {
    let Some((folder, name)) = file.split_once('/') else { return PIPELINE_FILES.contains(&file) };
    let is_module = folder.split_once('_').is_some_and(|(index, _)| index.parse::<u8>().is_ok_and(|index| index > 0));
    is_module && [CONFIG, WEIGHTS].contains(&name)
}

fn is_config_or_text_file(file: &str) -> bool {
    TEXT_FILES.contains(&file)
        || QUANTIZER_FILES.contains(&file)
        || PREPROCESSOR_FILES.contains(&file)
        || [CONFIG, "chat_template.json", "tiktoken.model"].contains(&file)
        || (file.ends_with(".tiktoken") && !file.contains('/'))
        || (file.starts_with("additional_chat_templates/") && file.ends_with(".jinja"))
}
