//! Fill-in-the-middle (FIM): the prompt that asks a code model for the text between a prefix and a suffix.
//!
//! ```text
//! BOS  [REPO myproject\n  SEP name\n text  …  SEP filename\n]  PREFIX prefix  SUFFIX suffix  MIDDLE
//! ```
//!
//! The part in brackets is there only if other files are given. It is the repository-level form of Qwen2.5-Coder and
//! StarCoder2.

use lowbeam_format::TextAssets;

use super::{Tokenizer, vocab::Vocab};
use crate::{Error, Result};

/// How the families spell the tokens before the prefix, the suffix and the middle.
const SPELLINGS: [[&str; 3]; 8] = [
    // Qwen, CodeGemma and Granite 4.
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // StarCoder and Granite 3.
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    // SantaCoder.
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    // DeepSeek.
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    // Code Llama, with and without SentencePiece's space.
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
    // GLM.
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    // Falcon-H1.
    ["<|prefix|>", "<|suffix|>", "<|middle|>"],
];
/// Mistral's tokens before the prefix and the suffix. The suffix comes first, and the answer continues the prefix.
const MISTRAL_SPELLING: [&str; 2] = ["[PREFIX]", "[SUFFIX]"];
const REPOSITORY_SPELLINGS: &[&str] = &["<|repo_name|>", "<repo_name>", "<|fim_repo|>"];
const FILE_SEPARATOR_SPELLINGS: &[&str] = &["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
/// The tokens that end a middle, although a chat model's files may name only the end of a turn as EOS.
const END_SPELLINGS: &[&str] = &["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>"];
/// A Unicode noncharacter, which no token has in it.
const UNMERGEABLE: &str = "\u{fdef}";

// Editors do not send these names, so they are the ones that llama-server makes up.
const REPOSITORY_NAME: &str = "myproject";
const EDITED_FILE_NAME: &str = "filename";

/// A gap in a text, with other files that may help to fill it.
#[derive(Clone, Debug, Default)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    /// The name and the text of each, the least important first.
    pub files: Vec<(String, String)>,
    /// The first files are left out while the prompt would be longer than this.
    pub max_tokens: Option<usize>,
}

/// A model's FIM tokens.
pub(super) struct FimTokens {
    prefix: u32,
    suffix: u32,
    /// A model that has none reads the suffix first.
    middle: Option<u32>,
    repository: Option<u32>,
    file_separator: Option<u32>,
    /// All of the above, and the ends of a middle. Users' text never becomes one of them, and each ends an answer.
    all: Vec<u32>,
}

impl FimTokens {
    /// Takes the tokens that the model's files name, and otherwise looks for a known spelling in the vocabulary.
    pub fn find(vocab: &Vocab, assets: &TextAssets) -> Option<Self> {
        let named = |name: &str| vocab.id(assets.special_tokens.get(name)?);
        let spelled = |spellings: &[&str]| spellings.iter().find_map(|text| vocab.id(text));
        let whole = |[prefix, suffix, middle]: [Option<u32>; 3]| Some((prefix?, suffix?, Some(middle?)));
        let (prefix, suffix, middle) = whole(["fim_pre_token", "fim_suf_token", "fim_mid_token"].map(named))
            .or_else(|| SPELLINGS.iter().find_map(|texts| whole(texts.map(|text| vocab.id(text)))))
            .or_else(|| Some((vocab.id(MISTRAL_SPELLING[0])?, vocab.id(MISTRAL_SPELLING[1])?, None)))?;
        let repository = named("fim_rep_token").or(spelled(REPOSITORY_SPELLINGS));
        let file_separator = named("fim_sep_token").or(spelled(FILE_SEPARATOR_SPELLINGS));

        let mut all = vec![prefix, suffix];
        all.extend([middle, repository, file_separator, named("fim_pad_token")].into_iter().flatten());
        all.extend(END_SPELLINGS.iter().filter_map(|text| vocab.id(text)));
        Some(Self { prefix, suffix, middle, repository, file_separator, all })
    }
}

impl Tokenizer {
    /// Whether the model has FIM tokens.
    pub fn can_infill(&self) -> bool {
        self.fim.is_some()
    }

    /// Whether the token has a part in FIM prompts, and so cannot be in a middle.
    pub(crate) fn is_fim_token(&self, id: u32) -> bool {
        self.fim.as_ref().is_some_and(|fim| fim.all.contains(&id))
    }

    /// Returns the prompt, and how many of the files were left out of it.
    pub fn encode_infill(&self, infill: &Infill) -> Result<(Vec<u32>, usize)> {
        let Some(fim) = &self.fim else {
            return Err(Error::new(
                "the model has no fill-in-the-middle tokens; use a code model that has them, such as Qwen2.5-Coder",
            ));
        };
        let prefix = self.encode_section(Some(fim.prefix), &infill.prefix, fim)?;
        let suffix = [vec![fim.suffix], self.encode_mid_text(&infill.suffix, fim)?].concat();
        let gap = match fim.middle {
            Some(middle) => [prefix, suffix, vec![middle]].concat(),
            None => [suffix, prefix].concat(),
        };
        let opening = self.encode_heading(fim.repository, REPOSITORY_NAME, fim)?;
        let gap_heading = self.encode_heading(fim.file_separator, EDITED_FILE_NAME, fim)?;

        let mut ids = self.post_processor.prefix.clone();
        let mut token_count = ids.len() + opening.len() + gap_heading.len() + gap.len();
        let mut files_last_first = Vec::new();
        for (name, text) in infill.files.iter().rev() {
            let file = match fim.file_separator {
                Some(separator) => self.encode_section(Some(separator), &format!("{name}\n{text}"), fim)?,
                None => self.encode_section(None, &format!("{text}\n\n"), fim)?,
            };
            token_count += file.len();
            if infill.max_tokens.is_some_and(|max_tokens| token_count > max_tokens) {
                break;
            }
            files_last_first.push(file);
        }
        let omitted_files = infill.files.len() - files_last_first.len();
        if !files_last_first.is_empty() {
            ids.extend(opening);
            ids.extend(files_last_first.into_iter().rev().flatten());
            ids.extend(gap_heading);
        }
        ids.extend(gap);
        Ok((ids, omitted_files))
    }

    /// A token and a name on one line, or nothing if the model lacks the token.
    fn encode_heading(&self, token: Option<u32>, name: &str, fim: &FimTokens) -> Result<Vec<u32>> {
        if token.is_some() { self.encode_section(token, &format!("{name}\n"), fim) } else { Ok(Vec::new()) }
    }

    /// A token, if there is one, and then users' text. Qwen's files do not mark the FIM tokens as special, so
    /// [`encode_plain`](Self::encode_plain) would find them in a text that spells them.
    fn encode_section(&self, token: Option<u32>, text: &str, fim: &FimTokens) -> Result<Vec<u32>> {
        let mut ids = Vec::from_iter(token);
        ids.extend(self.encode_without(text, &fim.all, |_| false)?);
        Ok(ids)
    }

    /// Users' text without the space that SentencePiece puts at the start of a text. [`UNMERGEABLE`] goes before
    /// it to take that space.
    fn encode_mid_text(&self, text: &str, fim: &FimTokens) -> Result<Vec<u32>> {
        if self.has_space_prefix {
            let start = self.encode_plain(UNMERGEABLE)?;
            let whole = self.encode_section(None, &format!("{UNMERGEABLE}{text}"), fim)?;
            if let Some(ids) = whole.strip_prefix(start.as_slice()) {
                return Ok(ids.to_vec());
            }
        }
        self.encode_section(None, text, fim)
    }
}
