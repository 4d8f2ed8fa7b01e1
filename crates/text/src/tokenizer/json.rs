//! `tokenizer.json`. Its vocabulary and merges go from the text straight into their tables, with no tree between.

use std::{borrow::Cow, fmt};

use lowbeam_format::TextAssets;
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use super::{
    Parts, SPACE_MARK,
    added::AddedToken,
    bpe::{Bpe, Merges, Rule},
    split::{GPT2_WORDS, Keep, MAX_STAGES, Pattern, Stage},
    vocab::{Kind, MAX_TOKEN_BYTES, Vocab},
};
use crate::{Error, Result, brief};

#[derive(Deserialize)]
struct File<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedEntry>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedEntry {
    id: u32,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: Option<&'a RawValue>,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
}

pub(super) fn read(text: &str, assets: &TextAssets) -> Result<Parts> {
    let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(damaged)?;
    let model = &file.model;
    let (Some(entries), Some(pairs), None | Some("BPE")) = (model.vocab, model.merges, model.kind.as_deref()) else {
        return Err(unsupported("model", model.kind.as_deref().unwrap_or("without merges")));
    };
    if [&model.continuing_subword_prefix, &model.end_of_word_suffix].into_iter().flatten().any(|it| !it.is_empty()) {
        return Err(unsupported("model", "BPE with word affixes"));
    }
    let (mut vocab, mut merges) = (Vocab::default(), Merges::default());
    entries.deserialize_map(Entries(&mut vocab)).map_err(damaged)?;
    pairs.deserialize_seq(Pairs(&vocab, &mut merges)).map_err(damaged)?;
    let added = added_tokens(file.added_tokens, assets, &mut vocab)?;

    let (stages, byte_level) = stages(&file.normalizer, &file.pre_tokenizer, &assets.tokenizer_config)?;
    let is_lead = |stage: &Stage| matches!(stage, Stage::Prepend(_) | Stage::Lead { with: SPACE_MARK, .. });
    let space_prefix = strips_space(&file.decoder, byte_level)? && stages.iter().any(is_lead);
    let bpe = Bpe {
        rule: Rule::Listed(merges),
        byte_level,
        whole_words: model.ignore_merges,
        byte_ids: if model.byte_fallback { vocab.mark_bytes() } else { Vec::new() },
        unknown: model.unk_token.as_ref().and_then(|text| vocab.id(text)),
        fuse_unknown: model.fuse_unk,
    };
    let mut frame = frame(&file.post_processor)?;
    if assets.add_bos == Some(true) && frame[0].is_empty() {
        frame[0].extend(assets.special_tokens.get("bos_token").and_then(|text| vocab.id(text)).or(assets.bos_id));
    }
    Ok(Parts { vocab, added, stages, bpe, frame, space_prefix })
}

/// Those of the file, then those that only `tokenizer_config.json` lists or names as special.
fn added_tokens(listed: Vec<AddedEntry>, assets: &TextAssets, vocab: &mut Vocab) -> Result<Vec<AddedToken>> {
    let config = &assets.tokenizer_config;
    let configured = config["added_tokens_decoder"].as_object().into_iter().flatten();
    let configured = configured
        .filter_map(|(id, entry)| Some(AddedEntry { id: id.parse().ok()?, ..AddedEntry::deserialize(entry).ok()? }));
    let mut added = Vec::new();
    for AddedEntry { id, content, special, lstrip, rstrip, single_word } in listed.into_iter().chain(configured) {
        if !matches!(vocab.kind(id), Kind::Added | Kind::Control) {
            vocab.insert(id, &content, if special { Kind::Control } else { Kind::Added })?;
            added.push(AddedToken { id, lstrip, rstrip, single_word });
        }
    }
    let extra = ["additional_special_tokens", "extra_special_tokens"].map(|key| config[key].as_array());
    let extra = extra.into_iter().flatten().flatten().filter_map(Value::as_str);
    for text in assets.special_tokens.values().map(String::as_str).chain(extra) {
        if let Some(id) = vocab.id(text) {
            added.extend((vocab.kind(id) == Kind::Normal).then(|| AddedToken { id, ..AddedToken::default() }));
            vocab.set_kind(id, Kind::Control);
        }
    }
    Ok(added)
}

/// The stages before merging, and whether the last of them turns text into bytes.
fn stages(normalizer: &Value, pre_tokenizer: &Value, config: &Value) -> Result<(Vec<Stage>, bool)> {
    let (mut stages, mut byte_level) = (Vec::new(), false);
    for (kind, step) in steps(normalizer, "normalizers")? {
        stages.push(
            match (kind, short(&step["pattern"]["String"]), short(&step["content"]), short(&step["prepend"])) {
                ("NFC", ..) => Stage::Nfc,
                ("NFKC", ..) => Stage::Nfkc,
                ("Replace", Some(from), Some(to), _) if !from.is_empty() => Stage::Replace { from, to },
                ("Prepend", .., Some(prefix)) => Stage::Prepend(prefix),
                _ => return Err(unsupported("normalizer", step)),
            },
        );
    }
    for (kind, step) in steps(pre_tokenizer, "pretokenizers")? {
        match kind {
            _ if byte_level => return Err(unsupported("pre-tokenizer", format_args!("{kind} after ByteLevel"))),
            "ByteLevel" => {
                byte_level = true;
                stages
                    .extend((step["add_prefix_space"] == true).then_some(Stage::Lead { with: ' ', first_only: false }));
                if step["use_regex"] != false {
                    stages.push(Stage::regex(GPT2_WORDS, Keep::Apart)?);
                }
            }
            "Digits" if step["individual_digits"] == true => stages.push(Stage::regex(r"\p{N}", Keep::Apart)?),
            "Digits" => stages.push(Stage::regex(r"\p{N}+", Keep::Apart)?),
            "Split" => stages.push(split(step)?),
            "Metaspace" if step["replacement"] == SPACE_MARK.to_string() => {
                let never = step["prepend_scheme"] == "never" || step["add_prefix_space"] == false;
                stages.extend(metaspace(never, step["prepend_scheme"] == "first"));
                if step["split"] != false {
                    stages.push(Stage::Split(Pattern::Text(SPACE_MARK.into()), Keep::WithNext));
                }
            }
            _ => return Err(unsupported("pre-tokenizer", step)),
        }
    }
    // For this class transformers takes the handling of spaces from the configuration, whatever the file says.
    if !byte_level && matches!(config["tokenizer_class"].as_str(), Some("LlamaTokenizer" | "LlamaTokenizerFast")) {
        stages = metaspace(config["add_prefix_space"] == false, config["legacy"] != true).collect();
    }
    Ok((stages, byte_level))
}

fn metaspace(never: bool, first_only: bool) -> impl Iterator<Item = Stage> {
    [Stage::mark_spaces()].into_iter().chain((!never).then_some(Stage::Lead { with: SPACE_MARK, first_only }))
}

fn split(step: &Value) -> Result<Stage> {
    let keep = match (step["behavior"].as_str(), step["invert"] == true) {
        (Some("Isolated"), _) => Keep::Apart,
        (Some("Removed"), false) => Keep::Nowhere,
        (Some("Removed"), true) => Keep::Alone,
        (Some("MergedWithPrevious"), false) => Keep::WithPrevious,
        (Some("MergedWithNext"), false) => Keep::WithNext,
        _ => return Err(unsupported("pre-tokenizer", step)),
    };
    match (step["pattern"]["Regex"].as_str(), short(&step["pattern"]["String"])) {
        (Some(pattern), _) => Stage::regex(pattern, keep),
        (_, Some(text)) if !text.is_empty() => Ok(Stage::Split(Pattern::Text(text), keep)),
        _ => Err(unsupported("pre-tokenizer", step)),
    }
}

/// Checks that the decoder is the encoder's inverse, which is all we run, and says whether it drops a first space.
fn strips_space(decoder: &Value, byte_level: bool) -> Result<bool> {
    let (mut strips, mark) = (false, SPACE_MARK.to_string());
    for (kind, step) in steps(decoder, "decoders")? {
        match (kind, byte_level) {
            ("ByteLevel", true) | ("ByteFallback" | "Fuse", false) => {}
            ("Replace", false) if step["pattern"]["String"] == mark && step["content"] == " " => {}
            ("Metaspace", false) if step["replacement"] == mark => strips = true,
            ("Strip", false) if step["content"] == " " && step["start"] == 1 && step["stop"] == 0 => strips = true,
            _ => return Err(unsupported("decoder", step)),
        }
    }
    Ok(strips)
}

/// The ids that the post-processor puts before and after a text.
fn frame(post_processor: &Value) -> Result<[Vec<u32>; 2]> {
    let mut frame = [Vec::new(), Vec::new()];
    for (kind, step) in steps(post_processor, "processors")? {
        match (kind, step["single"].as_array()) {
            ("ByteLevel", _) => {}
            ("TemplateProcessing", Some(pieces)) if pieces.len() <= MAX_STAGES => {
                let mut side = 0;
                for piece in pieces {
                    match piece["SpecialToken"]["id"].as_str() {
                        Some(name) => {
                            let ids = Vec::<u32>::deserialize(&step["special_tokens"][name]["ids"]);
                            frame[side].extend(ids.map_err(damaged)?);
                        }
                        None => side = 1,
                    }
                }
            }
            _ => return Err(unsupported("post-processor", step)),
        }
    }
    Ok(frame)
}

/// A component's steps with their types: none for null, and those under `key` for a `Sequence`.
fn steps<'a>(component: &'a Value, key: &str) -> Result<Vec<(&'a str, &'a Value)>> {
    let mut all = Vec::new();
    match component[key].as_array() {
        Some(inner) => {
            for step in inner {
                all.extend(steps(step, key)?);
                ensure!(all.len() <= MAX_STAGES, "tokenizer.json has over {MAX_STAGES} {key}");
            }
        }
        None if component.is_null() => {}
        None => all.push((component["type"].as_str().unwrap_or_default(), component)),
    }
    Ok(all)
}

fn short(text: &Value) -> Option<String> {
    text.as_str().filter(|text| text.len() <= MAX_TOKEN_BYTES).map(str::to_owned)
}

fn damaged(error: serde_json::Error) -> Error {
    Error::new(format!("tokenizer.json is damaged: {}; download the model again", brief(error)))
}

fn unsupported(part: &str, what: impl fmt::Display) -> Error {
    let remedy = "lowbeam reads byte-level and SentencePiece BPE";
    Error::new(format!("tokenizer.json has the {part} {}, which is not supported; {remedy}", brief(what)))
}

/// A string that borrows from the file unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

struct Entries<'a>(&'a mut Vocab);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((Text(text), id)) = map.next_entry()? {
            self.0.insert(id, &text, Kind::Normal).map_err(de::Error::custom)?;
        }
        Ok(())
    }
}

struct Pairs<'a>(&'a Vocab, &'a mut Merges);

impl<'de> Visitor<'de> for Pairs<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(merge) = list.next_element::<&RawValue>()? {
            let pushed = if merge.get().starts_with('"') {
                Text::deserialize(merge).map(|Text(line)| self.1.push_line(self.0, &line))
            } else {
                Deserialize::deserialize(merge).map(|(Text(left), Text(right))| self.1.push(self.0, &left, &right))
            };
            pushed.map_err(de::Error::custom)?.map_err(de::Error::custom)?;
        }
        Ok(())
    }
}
