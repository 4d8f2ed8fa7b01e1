//! The metadata of a GGUF file that is to be written.

use super::{
    Header,
    metadata::{Metadata, raw_entries, value_type::*},
    text,
};
use crate::{
    Checkpoint, Error, Fault, Format, InFile, Result, TextAssets, Vocabulary, mapped::MappedFile, reader::Reader,
};
use std::path::Path;

/// A value in the type that llama.cpp reads its key with.
#[derive(Clone, Copy)]
pub enum GgufValue<'a> {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(&'a str),
    I32s(&'a [i32]),
    F32s(&'a [f32]),
    Texts(&'a [String]),
}

/// Keys in their order, each with the bytes of its type and its value.
#[derive(Clone, Default)]
pub struct GgufMetadata(Vec<(String, Vec<u8>)>);

impl GgufMetadata {
    /// The metadata of a file, or of the first shard of a set, byte for byte.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self, Fault> {
            let file = MappedFile::open_as(path, Format::Gguf)?;
            let header = Header::read(file.bytes())?;
            Ok(Self(raw_entries(header.entries, header.key_count)?))
        };
        read().in_file(path)
    }

    /// Adds a key, or gives it another value in its place.
    pub fn set(&mut self, key: &str, value: GgufValue) {
        let bytes = value.to_bytes();
        match self.0.iter_mut().find(|(known, _)| known == key) {
            Some((_, old)) => *old = bytes,
            None => self.0.push((key.into(), bytes)),
        }
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.iter().any(|(known, _)| known == key)
    }

    /// Removes the keys that begin so.
    pub fn remove_under(&mut self, prefix: &str) {
        self.0.retain(|(key, _)| !key.starts_with(prefix));
    }

    /// Adds the tokenizer, which must be in GGUF's form, the chat templates and the sampling defaults.
    pub fn set_text(&mut self, text: &TextAssets) {
        use GgufValue::*;
        let mut set_tokenizer = |name: &str, value: Option<GgufValue>| {
            if let Some(value) = value {
                self.set(&format!("tokenizer.ggml.{name}"), value);
            }
        };
        let signed = |ids: &[u32]| -> Vec<i32> { ids.iter().map(|&id| id as i32).collect() };
        if let Some(Vocabulary::Gguf(vocabulary)) = &text.vocabulary {
            set_tokenizer("model", Some(Text(&vocabulary.model)));
            set_tokenizer("pre", vocabulary.pre.as_deref().map(Text));
            set_tokenizer("tokens", Some(Texts(&vocabulary.tokens)));
            set_tokenizer("token_type", Some(I32s(&vocabulary.token_types)));
            set_tokenizer("scores", (!vocabulary.scores.is_empty()).then_some(F32s(&vocabulary.scores)));
            set_tokenizer("merges", (!vocabulary.merges.is_empty()).then_some(Texts(&vocabulary.merges)));
            set_tokenizer("bos_token_id", text.bos_id.map(U32));
            set_tokenizer("eos_token_id", text.eos_ids.first().copied().map(U32));
            // llama.cpp knows the other ends by their text. Ollama and lowbeam read this list.
            set_tokenizer("eos_token_ids", (text.eos_ids.len() > 1).then_some(I32s(&signed(&text.eos_ids))));
            set_tokenizer("unknown_token_id", vocabulary.unknown_id.map(U32));
            set_tokenizer("padding_token_id", text.pad_id.map(U32));
            set_tokenizer("add_bos_token", text.add_bos.map(Bool));
            set_tokenizer("add_space_prefix", vocabulary.add_space_prefix.map(Bool));
            let suppressed = signed(&text.sampling.suppress_tokens);
            set_tokenizer("suppress_tokens", (!suppressed.is_empty()).then_some(I32s(&suppressed)));
        } else {
            set_tokenizer("model", Some(Text("none")));
        }

        self.add_template_if_missing(text);
        for (name, template) in &text.named_templates {
            self.set(&format!("tokenizer.chat_template.{name}"), Text(template));
        }
        let names: Vec<String> = text.named_templates.keys().cloned().collect();
        if !names.is_empty() {
            self.set("tokenizer.chat_templates", Texts(&names));
        }

        let sampling = &text.sampling;
        for (name, value) in [
            ("temperature", sampling.temperature.map(F32)),
            ("top_k", sampling.top_k.map(|count| I32(count.try_into().unwrap_or(i32::MAX)))),
            ("top_p", sampling.top_p.map(F32)),
            ("min_p", sampling.min_p.map(F32)),
            ("repetition_penalty", sampling.repetition_penalty.map(F32)),
            ("presence_penalty", sampling.presence_penalty.map(F32)),
            ("frequency_penalty", sampling.frequency_penalty.map(F32)),
        ] {
            if let Some(value) = value {
                self.set(&text::sampling_key(name), value);
            }
        }
    }

    /// Adds the ordinary chat template, unless there is one already.
    pub fn add_template_if_missing(&mut self, text: &TextAssets) {
        const KEY: &str = "tokenizer.chat_template";
        if let Some(template) = text.chat_template.as_deref().filter(|_| !self.contains(KEY)) {
            self.set(KEY, GgufValue::Text(template));
        }
    }

    /// What opening a file with this metadata and no tensors would give.
    pub fn to_checkpoint(&self) -> Result<Checkpoint> {
        let bytes = self.to_bytes();
        let read = || -> Result<Checkpoint, Fault> {
            let metadata = Metadata::read(&mut Reader::new(&bytes), self.key_count())?;
            let text = text::read(&metadata)?;
            Ok(Checkpoint { text, config: metadata.config, ..Checkpoint::empty(Format::Gguf, Vec::new()) })
        };
        read().map_err(|fault| Error::new(fault.0))
    }

    pub(super) fn key_count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flat_map(|(key, value)| [string_bytes(key), value.clone()]).flatten().collect()
    }
}

impl GgufValue<'_> {
    /// The id of its type, and then the value.
    fn to_bytes(self) -> Vec<u8> {
        let array = |element_type: u32, len: usize, elements: Vec<u8>| {
            (ARRAY, [&element_type.to_le_bytes()[..], &(len as u64).to_le_bytes(), &elements].concat())
        };
        let (value_type, bytes) = match self {
            Self::U32(number) => (UINT32, number.to_le_bytes().into()),
            Self::I32(number) => (INT32, number.to_le_bytes().into()),
            Self::F32(number) => (FLOAT32, number.to_le_bytes().into()),
            Self::Bool(flag) => (BOOL, vec![u8::from(flag)]),
            Self::Text(text) => (STRING, string_bytes(text)),
            Self::I32s(list) => array(INT32, list.len(), list.iter().flat_map(|x| x.to_le_bytes()).collect()),
            Self::F32s(list) => array(FLOAT32, list.len(), list.iter().flat_map(|x| x.to_le_bytes()).collect()),
            Self::Texts(list) => array(STRING, list.len(), list.iter().flat_map(|text| string_bytes(text)).collect()),
        };
        [&value_type.to_le_bytes()[..], &bytes].concat()
    }
}

pub(super) fn string_bytes(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat()
}
