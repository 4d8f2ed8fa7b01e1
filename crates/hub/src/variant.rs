//! The GGUF and CMF models of a repository, which are usually quantisations of one model, and the tags that select one.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Error, Result};

/// The digits of each number in a name such as `model-00001-of-00003.gguf`.
const PART_DIGITS: usize = 5;

/// A GGUF or CMF model: `STEM.EXTENSION`, or `STEM-00001-of-00003.EXTENSION` and its siblings.
pub(crate) struct Variant<'a> {
    /// This includes any folders.
    stem: &'a str,
    extension: &'a str,
    /// The number of its files, if their names are numbered.
    part_count: Option<u32>,
}

/// The variants among a repository's files, sorted by name.
pub(crate) fn all_in(files: &BTreeSet<String>) -> Vec<Variant<'_>> {
    let mut by_name = BTreeMap::new();
    for variant in files.iter().filter_map(|file| Variant::parse(file)) {
        let name = (variant.stem, variant.extension);
        // Some repositories hold a model both whole and split. The whole one is preferred.
        if variant.part_count.is_none() || !by_name.contains_key(&name) {
            by_name.insert(name, variant);
        }
    }
    by_name.into_values().collect()
}

/// The variants that a tag selects. The tag is a file's whole name, or a word in it such as `Q4_K_M`.
pub(crate) fn matching<'a>(variants: &'a [Variant<'a>], tag: &str) -> Vec<&'a Variant<'a>> {
    // The name of any one part selects them all.
    let whole_name = Variant::parse(tag).map(|variant| variant.name());
    if let Some(named) = variants.iter().find(|variant| Some(variant.name()) == whole_name) {
        return vec![named];
    }
    let mut matches: Vec<_> = variants.iter().filter(|variant| variant.has_word(tag)).collect();
    // `UD-Q4_K_M` is a quantisation of its own, published beside the plain one.
    let dynamic_tag = format!("UD-{tag}");
    if matches.iter().any(|variant| !variant.has_word(&dynamic_tag)) {
        matches.retain(|variant| !variant.has_word(&dynamic_tag));
    }
    matches
}

impl<'a> Variant<'a> {
    /// The variant that a file belongs to, if any.
    fn parse(file: &'a str) -> Option<Self> {
        let (stem, extension) = file.rsplit_once('.')?;
        if !["gguf", "cmf"].contains(&extension) || is_companion(stem) {
            return None;
        }
        Some(match split_part_suffix(stem) {
            Some((stem, part_count)) => Self { stem, extension, part_count: Some(part_count) },
            None => Self { stem, extension, part_count: None },
        })
    }

    /// Its name as one file.
    fn name(&self) -> String {
        format!("{}.{}", self.stem, self.extension)
    }

    pub fn first_file(&self) -> String {
        self.part_file(1)
    }

    /// Parts are numbered from 1.
    fn part_file(&self, number: u32) -> String {
        match self.part_count {
            Some(count) => format!("{}-{number:0PART_DIGITS$}-of-{count:0PART_DIGITS$}.{}", self.stem, self.extension),
            None => self.name(),
        }
    }

    /// All of its files, which must be among `available`.
    pub fn part_files(&self, available: &BTreeSet<String>) -> Result<Vec<String>> {
        let mut parts = Vec::new();
        for number in 1..=self.part_count.unwrap_or(1) {
            let part = self.part_file(number);
            if !available.contains(&part) {
                return Err(Error::new(format!("{part} is missing")));
            }
            parts.push(part);
        }
        Ok(parts)
    }

    /// Whether the stem holds `word` as a whole word, in any case: `F16` is not in `BF16`, nor `Q2_K` in `Q2_K_L`.
    fn has_word(&self, word: &str) -> bool {
        let stem = self.stem.to_ascii_lowercase();
        let word = word.to_ascii_lowercase();
        stem.match_indices(&word).any(|(start, _)| {
            let before = &stem[..start];
            let after = &stem[start + word.len()..];
            let begins_word = before.is_empty() || before.ends_with(['-', '.', '_', '/']);
            let ends_word = after.is_empty() || after.starts_with(['-', '.', '/']);
            begins_word && ends_word
        })
    }

    /// The shortest ending of its stem that selects it alone, or else its whole name. It must be one of `variants`.
    pub fn shortest_tag(&self, variants: &[Variant]) -> String {
        for (separator, _) in self.stem.rmatch_indices(['-', '.', '/']) {
            let tag = &self.stem[separator + 1..];
            if let [only] = matching(variants, tag)[..]
                && std::ptr::eq(only, self)
            {
                return tag.to_owned();
            }
        }
        self.name()
    }
}

/// Vision towers, MTP heads and importance matrices are GGUF files too, but no models by themselves.
fn is_companion(stem: &str) -> bool {
    let name = stem.rsplit('/').next().unwrap_or(stem).to_ascii_lowercase();
    name.contains("mmproj") || name.starts_with("mtp-") || name.starts_with("imatrix") || name.ends_with(".imatrix")
}

/// Splits `STEM-00001-of-00003` into `STEM` and the number of parts.
fn split_part_suffix(numbered_stem: &str) -> Option<(&str, u32)> {
    let parse_number = |text: &str| text.parse::<u32>().ok().filter(|&number| text.len() == PART_DIGITS && number > 0);
    let (rest, count) = numbered_stem.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    parse_number(part)?;
    Some((stem, parse_number(count)?))
}
