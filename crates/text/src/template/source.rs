//! The changes to a template's text that make MiniJinja read it as Jinja does.

use std::sync::LazyLock;

use fancy_regex::Regex;

/// Drops a BOM, reads every line ending as `\n`, and turns `generation` blocks, which only tell a trainer what to
/// score, into plain scopes.
pub(super) fn prepare(text: &str) -> String {
    static GENERATION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("a valid pattern"));
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    GENERATION.replace_all(&text, "${1}with${2}").into_owned()
}
