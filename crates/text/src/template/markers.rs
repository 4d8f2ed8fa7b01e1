//! What a template reveals about the vocabulary: which tokens are markers, and which ones end a turn.
//!
//! Fine-tunes and converters often get both wrong in the tokenizer's own files.

use std::{collections::HashSet, sync::LazyLock};

use fancy_regex::Regex;

use super::{ChatTemplate, RenderOptions, capabilities::probe_messages};
use crate::{
    Result, Tokenizer,
    syntax::{SYNTAXES, common_markers},
};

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

        let mut markers = HashSet::from_iter(common_markers());
        markers.extend(SYNTAXES.into_iter().flat_map(|syntax| syntax.markers));
        markers.extend(self.syntax().into_iter().flat_map(|syntax| syntax.ends_of_turn));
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

        tokenizer.answer_markers = common_markers().collect();
        let Some(syntax) = self.syntax() else { return Ok(()) };
        tokenizer.answer_markers.extend(syntax.markers);
        for end in syntax.ends_of_turn {
            tokenizer.add_end_of_turn(end);
        }
        // The history may close a turn with what, in an answer, only closes one of its messages.
        if syntax.channels.is_some() {
            tokenizer.remove_end_of_turn(syntax.closer);
        }
        Ok(())
    }

    /// The markers that a system prompt may teach and an earlier answer may hold. Those of channels are not among them,
    /// since they also begin and end the turns of every role.
    pub(super) fn teachable_markers(&self) -> Vec<&'static str> {
        let own = self.syntax().filter(|syntax| syntax.channels.is_none()).map_or(&[][..], |syntax| syntax.markers);
        common_markers().chain(own.iter().copied()).collect()
    }
}
