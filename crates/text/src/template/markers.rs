//! What a template reveals about the vocabulary: which tokens are markers, and which one ends a turn.
//!
//! Fine-tunes and converters often get both wrong in the tokenizer's own files.

use std::{collections::HashSet, sync::LazyLock};

use fancy_regex::Regex;

use super::{ChatTemplate, RenderOptions, capabilities::probe_messages};
use crate::{Result, Tokenizer, syntax::MARKERS};

/// Matches texts such as `<|im_end|>`, `</think>`, `<｜User｜>` and `[/INST]`.
static MARKER_SHAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"<[^<>\s]{1,64}>|\[/?[A-Za-z_]{2,64}\]").expect("the pattern is valid"));

impl ChatTemplate {
    /// Tells the tokenizer the markers and the end of a turn. `sources` are the texts of the model's templates.
    pub(super) fn register_markers(&self, tokenizer: &mut Tokenizer, sources: &[&str]) -> Result<()> {
        // Some markers are only put together when the template runs, as in `'<|' + role + '|>'`.
        let messages = probe_messages(&["system", "user", "assistant", "user"]);
        let with_system = self.probe(&messages, RenderOptions::default());
        let without_system = self.probe(&messages[1..], RenderOptions::default());

        let mut markers = HashSet::from(MARKERS);
        for text in sources.iter().copied().chain([with_system.as_str(), without_system.as_str()]) {
            markers.extend(MARKER_SHAPE.find_iter(text).flatten().map(|found| found.as_str()));
        }
        tokenizer.add_markers(markers)?;

        // The marker straight after the assistant's text ends a turn.
        let assistant_text = messages[2]["content"].as_str().unwrap_or_default();
        if let Some((_, after_text)) = without_system.split_once(assistant_text)
            && let Ok(Some(marker)) = MARKER_SHAPE.find(after_text.trim_start())
            && marker.start() == 0
        {
            tokenizer.add_end_of_turn(marker.as_str());
        }
        Ok(())
    }
}
