//! What a template tells of the vocabulary: which tokens are markers, and which ends a turn.
//!
//! Fine-tunes and converters often get both wrong in the tokenizer's own files.

use std::sync::LazyLock;

use fancy_regex::Regex;

use super::{ChatTemplate, RenderOptions, abilities::trial_messages};
use crate::{Result, Tokenizer, syntax::MARKERS};

/// Such as `<|im_end|>`, `</think>`, `<｜User｜>` and `[/INST]`.
static MARKER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"<[^<>\s]{1,64}>|\[/?[A-Za-z_]{2,64}\]").expect("the pattern is valid"));

impl ChatTemplate {
    pub(super) fn teach(&self, tokenizer: &mut Tokenizer, sources: &[&str]) -> Result<()> {
        // Some markers are only put together when the template runs, as in `'<|' + role + '|>'`.
        let messages = trial_messages(&["system", "user", "assistant", "user"]);
        let prompts = [&messages[..], &messages[1..]].map(|messages| self.trial(messages, RenderOptions::default()));
        let texts = sources.iter().copied().chain(prompts.iter().map(String::as_str));
        let written = texts.flat_map(|text| MARKER.find_iter(text).flatten().map(|found| found.as_str()));
        tokenizer.add_markers(written.chain(MARKERS).collect())?;

        let answer = messages[2]["content"].as_str().unwrap_or_default();
        let after_answer = prompts[1].split_once(answer).map_or("", |(_, after)| after.trim_start());
        if let Some(end) = MARKER.find(after_answer).ok().flatten().filter(|found| found.start() == 0) {
            tokenizer.add_end_of_turn(end.as_str());
        }
        Ok(())
    }
}
