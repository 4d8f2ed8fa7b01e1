//! The regular expressions in which a syntax is written.

use regex_syntax::escape;

/// Matches the white space that may stand between the words and tags of a call. It is bounded, because a weak model
/// fills whatever room there is.
pub(crate) const SPACE: &str = r"( ?(\r?\n){1,2}( {1,8}|\t{1,2})?| )?";
/// The placeholder for a tool's name.
pub(super) const NAME: &str = "{NAME}";

/// A regular expression in which `{SPACE}` stands for [`SPACE`]. In the head of a call, `{NAME}` stands for the tool's
/// name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern(pub(super) &'static str);

impl Pattern {
    /// Matches only the empty text.
    pub(super) const EMPTY: Self = Self("");

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn has_name(self) -> bool {
        self.0.contains(NAME)
    }

    pub fn regex(self) -> String {
        self.0.replace("{SPACE}", SPACE)
    }

    /// `name` is itself a regular expression.
    pub fn regex_with_name(self, name: &str) -> String {
        self.regex().replace(NAME, name)
    }
}

/// Matches any one of these texts.
pub(crate) fn any_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.map(escape).collect::<Vec<_>>().join("|")
}
