//! Whether a LoRA names the model that it is put on. Another fine-tune of the same shape takes it without any error, and
//! answers worse.

use crate::Checkpoint;
use lowbeam_codec::printable;
use std::collections::BTreeSet;

/// Words of a name that tell how a model is stored, and not which one it is.
const STORAGE_WORDS: &[&str] = &[
    "awq",
    "bf",
    "bit",
    "blr",
    "bnb",
    "cmf",
    "f",
    "fp",
    "g",
    "gguf",
    "gptq",
    "hf",
    "int",
    "iq",
    "k",
    "l",
    "m",
    "meta",
    "mlx",
    "mxfp",
    "nl",
    "of",
    "q",
    "s",
    "safetensors",
    "t",
    "tp",
    "ud",
    "unsloth",
    "xl",
    "xs",
    "xxs",
];

/// A name of only these words could be that of any model.
const PLACEHOLDERS: &[&str] = &["base", "merged", "model", "models", "out", "output", "weights"];

impl Checkpoint {
    /// For an adapter: what to tell the user, if it names another base than this one.
    pub fn base_warning(&self, base: &Checkpoint) -> Option<String> {
        let keys = ["base_model_name_or_path", "general.base_model.0.repo_url", "general.base_model.0.name"];
        let named = keys.iter().find_map(|&key| self.config[key].as_str())?;
        let wanted = identity(named);
        let names = base.names();
        let is_known = wanted.is_empty() || names.is_empty() || names.iter().any(|name| identity(name) == wanted);
        (!is_known).then(|| {
            format!(
                "the LoRA was trained on {}, and this model is {}; if that is another model, the answers will suffer",
                printable(named),
                printable(&names[0])
            )
        })
    }

    /// What the model is called by its place and by its metadata.
    fn names(&self) -> Vec<String> {
        let Some(file) = self.files.first().and_then(|file| std::path::absolute(file).ok()) else { return Vec::new() };
        let parts = || file.iter().rev().map(|part| part.to_string_lossy());
        let repository = parts().find_map(|part| Some(part.strip_prefix("models--")?.replace("--", "/")));
        let place = parts().nth(usize::from(self.format == crate::Format::HuggingFace)).map(String::from);
        let stated = ["general.name", "_name_or_path"].map(|key| self.config[key].as_str().map(String::from));
        let names = [repository, place].into_iter().chain(stated).flatten();
        names.filter(|name| identity(name).iter().any(|word| !PLACEHOLDERS.contains(&word.as_str()))).collect()
    }
}

/// The words of a name's last part that tell which model it is.
fn identity(name: &str) -> BTreeSet<String> {
    let last = name.trim_end_matches(['/', '\\']).rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
    // An underscore joins the parts of a codec's name, such as Q4_0, as well as words.
    let is_storage = |word: &&str| {
        let mut letters = word.split(|c: char| !c.is_alphabetic()).filter(|letters| !letters.is_empty()).peekable();
        let is_size = word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with('m');
        let is_shard = word.len() == 5 && word.starts_with("000");
        is_shard || !is_size && letters.peek().is_some() && letters.all(|letters| STORAGE_WORDS.contains(&letters))
    };
    let words = last.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !is_storage(word));
    words.flat_map(|word| word.split('_')).filter(|word| !word.is_empty()).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::identity;

    #[test]
    fn a_model_keeps_its_identity_in_every_format_and_no_sibling_has_it() {
        let model = identity("HuggingFaceTB/SmolLM2-135M-Instruct");
        for same in [
            "unsloth/SmolLM2-135M-Instruct-bnb-4bit",
            "smollm2-135m-instruct-q8_0.gguf",
            "SmolLM2-135M-Instruct-Q4_K_M-00001-of-00002.gguf",
            "SmolLM2 135M Instruct",
            "/data/SmolLM2-135M-Instruct/",
            "SmolLM2-135M-Instruct.q4tp.cmf",
        ] {
            assert_eq!(identity(same), model, "{same}");
        }
        for other in ["HuggingFaceTB/SmolLM2-135M", "SmolLM-135M-Instruct", "SmolLM2-360M-Instruct"] {
            assert_ne!(identity(other), model, "{other}");
        }
    }
}
