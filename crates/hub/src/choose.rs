//! Which of a repository's files make the model that a name asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::{Error, Result, cache::read_json};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A LoRA, as PEFT saves it.
const ADAPTER: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
/// The files that change how a safetensors model reads and writes text, where the repository has them.
/// transformers leaves a record of each of the first three that a repository lacks, but not always of the others.
pub(crate) const TEXT_FILES: [&str; 5] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
/// Tried in order when the name has no tag: about four bits first, then ever larger.
const DEFAULT_TAGS: [&str; 11] =
    ["Q4_K_M", "q4tp", "Q4_K_S", "Q4_0", "IQ4_XS", "Q5_K_M", "Q6_K", "Q8_0", "q8_2f", "BF16", "F16"];
/// The most tags that an error lists.
const MAX_LISTED: usize = 40;

pub(crate) struct Choice {
    pub files: Vec<String>,
    /// A safetensors model is opened by its folder, the others by their first file.
    pub is_folder: bool,
}

impl Choice {
    pub fn path_in(&self, snapshot: &Path) -> PathBuf {
        if self.is_folder { snapshot.to_owned() } else { snapshot.join(&self.files[0]) }
    }
}

/// `get` gives the local path of a file whose content is needed to decide.
pub(crate) fn choose(
    files: &BTreeSet<String>,
    tag: Option<&str>,
    get: &mut dyn FnMut(&str) -> Result<PathBuf>,
) -> Result<Choice> {
    if tag.is_none() && has_folder(files) {
        return folder(files, get);
    }
    if tag.is_none() && ADAPTER.iter().all(|&file| files.contains(file)) {
        return Ok(Choice { files: ADAPTER.map(String::from).into(), is_folder: true });
    }
    let packs = packs(files);
    let found = match tag {
        Some(tag) => tagged(&packs, tag),
        None if packs.len() == 1 => packs.iter().collect(),
        None => DEFAULT_TAGS.iter().map(|tag| tagged(&packs, tag)).find(|found| !found.is_empty()).unwrap_or_default(),
    };
    if let [pack] = found[..] {
        return Ok(Choice { files: pack.parts(files)?, is_folder: false });
    }
    let problem = match tag {
        Some(tag) if found.is_empty() => format!("no GGUF or CMF file has the tag {tag}"),
        Some(tag) => format!("{} files have the tag {tag}", found.len()),
        None if packs.is_empty() => format!("it holds no {CONFIG} with {WEIGHTS}, and no GGUF or CMF file"),
        None => "it holds several models".into(),
    };
    let listed: Vec<_> = packs.iter().take(MAX_LISTED).map(|pack| format!(":{}", pack.tag(&packs))).collect();
    let remedy = match (packs.len(), has_folder(files)) {
        (0, true) => "leave the tag out to get its safetensors".into(),
        (0, false) => "choose a repository that has one of those formats".into(),
        (..=MAX_LISTED, _) => format!("end the name with one of {}", listed.join(" ")),
        (all, _) => format!("end the name with one of {} (and {} more)", listed.join(" "), all - MAX_LISTED),
    };
    Err(Error(format!("{problem}; {remedy}")))
}

/// A tag for each model among `files` that `wanted` accepts the first file of; `None` for the safetensors.
pub(crate) fn tags(files: &BTreeSet<String>, wanted: impl Fn(&str) -> bool) -> Vec<Option<String>> {
    let packs = packs(files);
    let tags = packs.iter().filter(|pack| wanted(&pack.part(1))).map(|pack| Some(pack.tag(&packs)));
    has_folder(files).then_some(None).into_iter().chain(tags).collect()
}

fn has_folder(files: &BTreeSet<String>) -> bool {
    files.contains(CONFIG) && (files.contains(WEIGHTS) || files.contains(INDEX))
}

fn folder(files: &BTreeSet<String>, get: &mut dyn FnMut(&str) -> Result<PathBuf>) -> Result<Choice> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let is_small = |file: &str| {
        TEXT_FILES.contains(&file)
            || [CONFIG, "chat_template.json"].contains(&file)
            || file.starts_with("additional_chat_templates/") && file.ends_with(".jinja")
    };
    let mut chosen: Vec<String> = files.iter().filter(|file| is_small(file)).cloned().collect();
    if files.contains(WEIGHTS) {
        chosen.push(WEIGHTS.into());
    } else {
        let index: Index = read_json(&get(INDEX)?)?;
        let shards: BTreeSet<String> = index.weight_map.into_values().collect();
        if let Some(missing) = shards.difference(files).next() {
            return Err(Error(format!("{INDEX} names the shard {missing:?}, which is missing")));
        }
        chosen.push(INDEX.into());
        chosen.extend(shards);
    }
    Ok(Choice { files: chosen, is_folder: true })
}

/// A GGUF or CMF model: `STEM.EXTENSION`, or `STEM-00001-of-00003.EXTENSION` and its siblings.
struct Pack<'a> {
    stem: &'a str,
    extension: &'a str,
    split: Option<u32>,
}

fn packs(files: &BTreeSet<String>) -> Vec<Pack<'_>> {
    let mut packs = BTreeMap::new();
    for pack in files.iter().filter_map(|file| Pack::parse(file)) {
        // Some repositories hold a model both whole and split.
        if pack.split.is_none() || !packs.contains_key(&(pack.stem, pack.extension)) {
            packs.insert((pack.stem, pack.extension), pack);
        }
    }
    packs.into_values().collect()
}

fn tagged<'a>(packs: &'a [Pack<'a>], tag: &str) -> Vec<&'a Pack<'a>> {
    let is_named = |pack: &&Pack| pack.name() == tag || pack.part(1) == tag;
    if let Some(pack) = packs.iter().find(is_named) {
        return vec![pack];
    }
    let mut found: Vec<_> = packs.iter().filter(|pack| pack.has_tag(tag)).collect();
    // `UD-Q4_K_M` is a quantisation of its own, published beside the plain one.
    let dynamic = format!("UD-{tag}");
    if found.iter().any(|pack| !pack.has_tag(&dynamic)) {
        found.retain(|pack| !pack.has_tag(&dynamic));
    }
    found
}

impl<'a> Pack<'a> {
    fn parse(file: &'a str) -> Option<Self> {
        let (stem, extension) = file.rsplit_once('.').filter(|(_, extension)| ["gguf", "cmf"].contains(extension))?;
        // Vision towers, prediction heads and importance matrices are GGUF files too.
        let base = stem.rsplit('/').next()?.to_ascii_lowercase();
        if base.contains("mmproj")
            || base.starts_with("mtp-")
            || base.starts_with("imatrix")
            || base.ends_with(".imatrix")
        {
            return None;
        }
        let number = |text: &str| text.parse::<u32>().ok().filter(|&number| text.len() == 5 && number > 0);
        let split = || {
            let (rest, count) = stem.rsplit_once("-of-")?;
            let (stem, part) = rest.rsplit_once('-')?;
            number(part)?;
            Some(Self { stem, extension, split: Some(number(count)?) })
        };
        split().or(Some(Self { stem, extension, split: None }))
    }

    fn name(&self) -> String {
        format!("{}.{}", self.stem, self.extension)
    }

    fn part(&self, number: u32) -> String {
        match self.split {
            Some(count) => format!("{}-{number:05}-of-{count:05}.{}", self.stem, self.extension),
            None => self.name(),
        }
    }

    fn parts(&self, files: &BTreeSet<String>) -> Result<Vec<String>> {
        let present = |part| if files.contains(&part) { Ok(part) } else { Err(Error(format!("{part} is missing"))) };
        (1..=self.split.unwrap_or(1)).map(|number| present(self.part(number))).collect()
    }

    /// Whether the stem holds `tag` as a whole word, in any case: `F16` is not in `BF16`, nor `Q2_K` in `Q2_K_L`.
    fn has_tag(&self, tag: &str) -> bool {
        let (stem, tag) = (self.stem.to_ascii_lowercase(), tag.to_ascii_lowercase());
        stem.match_indices(&tag).any(|(at, _)| {
            stem[..at].chars().next_back().is_none_or(|c| "-._/".contains(c))
                && stem[at + tag.len()..].chars().next().is_none_or(|c| "-./".contains(c))
        })
    }

    /// The shortest ending that picks this pack alone.
    fn tag(&self, packs: &[Pack]) -> String {
        let mut endings = self.stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &self.stem[at + 1..]);
        let unique = endings.find(|tag| matches!(tagged(packs, tag)[..], [only] if std::ptr::eq(only, self)));
        unique.map_or_else(|| self.name(), str::to_owned)
    }
}
