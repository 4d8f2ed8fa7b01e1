//! A call's parameters in the XML syntax, as a JSON object.

use std::{mem, sync::LazyLock};

use fancy_regex::Regex;
use serde_json::Value as Json;

use super::{
    MAX_HEAD_BYTES, Piece, Progress,
    value::{Expected, parameter_names},
};
use crate::{
    Tool,
    answer::search::Search,
    syntax::{self, FUNCTION_END, LOOSE_PARAMETER_END, PARAMETER_END, SPACE, TOOL_CALL_END},
};

const PARAMETER: &str = "<parameter";
/// More than three closing tags take, with the white space that the grammar allows among them.
const MAX_UNDECIDED_BYTES: usize = 128;

/// The closing tags at the end of a text: each of the three at most once, in their order.
static LOOSE_ENDS: LazyLock<Regex> = LazyLock::new(|| {
    let tags = format!(r"(?=</)({LOOSE_PARAMETER_END}\s*)?({FUNCTION_END}\s*)?({TOOL_CALL_END}\s*)?$");
    Regex::new(&tags).expect("the pattern is valid")
});

enum State {
    /// What has come of the next tag.
    Tag(String),
    Value(Value),
}

/// It begins after `<function=name>`.
pub(super) struct XmlCall {
    parameters: Json,
    /// Whether the grammar holds it to its schema. Its values then end where the grammar has them end.
    is_enforced: bool,
    /// The listed parameters that have not come.
    missing: Vec<String>,
    state: State,
    /// Whether the `{` has been sent.
    is_open: bool,
}

/// The name in what follows `<function` or `<parameter`: `=a`, `="a"` or ` name="a"`.
pub(super) fn attribute(text: &str) -> &str {
    let text = text.strip_prefix(" name").unwrap_or(text);
    text.strip_prefix('=').unwrap_or(text).trim().trim_matches(['"', '\''])
}

impl XmlCall {
    pub fn new(tool: Tool, is_enforced: bool) -> Self {
        let parameters = tool.parameters.unwrap_or_default();
        let missing = parameter_names(&parameters);
        Self { parameters, is_enforced, missing, state: State::Tag(String::new()), is_open: false }
    }

    /// Whether only white space has followed the function's tag.
    pub fn is_untouched(&self) -> bool {
        !self.is_open && matches!(&self.state, State::Tag(tag) if tag.is_empty())
    }

    pub fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        let value = match &mut self.state {
            State::Tag(tag) => {
                let tag = mem::take(tag);
                return self.tag(tag, c, pieces);
            }
            State::Value(value) => value,
        };
        let Some(terminator) = value.push(c, pieces) else { return Progress::More };
        self.state = State::Tag(String::new());
        let last_tag = &terminator[terminator.rfind('<').unwrap_or(0)..];
        if last_tag.starts_with(PARAMETER) {
            last_tag.chars().for_each(|c| drop(self.push(c, pieces)));
        } else if last_tag != PARAMETER_END {
            pieces.push(Piece::Arguments("}".into()));
            return Progress::Done(last_tag.into());
        }
        Progress::More
    }

    /// The pieces that complete the call if the answer ends here. That takes at least one closing tag.
    pub fn last_pieces(&self) -> Option<Vec<Piece>> {
        let json = match &self.state {
            State::Tag(tag) if tag.is_empty() && self.is_open => String::new(),
            State::Tag(_) => return None,
            State::Value(value) => value.last_json()?,
        };
        Some(vec![Piece::Arguments(json + "}")])
    }

    fn tag(&mut self, mut tag: String, c: char, pieces: &mut Vec<Piece>) -> Progress {
        if let Some(rest) = tag.strip_prefix(PARAMETER) {
            let name = attribute(rest);
            // Some write `<parameter=key=value</parameter>`, or leave out the `>`.
            if matches!(c, '>' | '\n' | '<') || c == '=' && self.missing.iter().any(|listed| listed == name) {
                self.begin_value(name, pieces);
                return if matches!(c, '\n' | '<') { self.push(c, pieces) } else { Progress::More };
            }
        }
        if !(tag.is_empty() && c.is_whitespace()) {
            tag.push(c);
        }
        let is_plausible = tag.starts_with(PARAMETER) && tag.len() < MAX_HEAD_BYTES
            || [PARAMETER, FUNCTION_END, TOOL_CALL_END].iter().any(|known| known.starts_with(&tag) && *known != tag)
            || tag == PARAMETER;
        if is_plausible {
            self.state = State::Tag(tag);
            return Progress::More;
        }
        if !self.is_open && tag != FUNCTION_END && tag != TOOL_CALL_END {
            return Progress::Invalid;
        }
        pieces.push(Piece::Arguments(if self.is_open { "}" } else { "{}" }.into()));
        Progress::Done(tag)
    }

    fn begin_value(&mut self, name: &str, pieces: &mut Vec<Piece>) {
        self.missing.retain(|listed| listed != name);
        let expected = Expected::of(&self.parameters, name);
        let separator = if mem::replace(&mut self.is_open, true) { ", " } else { "{" };
        let quote = if expected.is_only_text() { "\"" } else { "" };
        pieces.push(Piece::Arguments(format!("{separator}{}: {quote}", Json::from(name))));

        let mut terminators = vec![syntax::xml_call_end()];
        if self.is_enforced {
            terminators.extend([format!(r"\n{PARAMETER_END}"), syntax::xml_next_parameter()]);
            terminators.extend((!expected.may_be_text()).then(|| PARAMETER_END.into()));
        } else {
            terminators.push(format!("{LOOSE_PARAMETER_END}{SPACE}<parameter="));
            // Without the closing tag, or in XML's own form, it takes a name that is due to tell a tag from the value.
            let names = syntax::any_of(self.missing.iter().map(String::as_str));
            if !names.is_empty() {
                let closed = format!("{LOOSE_PARAMETER_END}{SPACE}");
                terminators.push(format!(r#"\n<parameter=({names})>|{closed}<parameter name="({names})">"#));
            }
        }
        self.state = State::Value(Value::new(expected, &terminators.join("|"), self.is_enforced));
    }
}

struct Value {
    expected: Expected,
    /// For what ends the value.
    search: Search,
    is_enforced: bool,
    /// The text that the search has passed and that has not been sent.
    text: String,
    /// Whether the place of the line break that may follow the opening tag has gone by.
    has_begun: bool,
    /// Whether the value opens a `parameter` element of its own, which a closing tag at its end then belongs to.
    holds_xml: bool,
}

impl Value {
    fn new(expected: Expected, terminators: &str, is_enforced: bool) -> Self {
        let search = Search::new(terminators);
        Self { expected, search, is_enforced, text: String::new(), has_begun: false, holds_xml: false }
    }

    /// Gives the terminator, once that has come.
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Option<String> {
        let found = self.search.push(c);
        self.append(&found.before);
        if let Some(terminator) = found.matched {
            if self.is_inside_json() {
                self.append(&terminator);
                return None;
            }
            let text = if terminator.starts_with('\n') { &self.text } else { without_line_break(&self.text) };
            pieces.push(Piece::Arguments(self.to_json(text)));
            return Some(terminator);
        }
        // Only a string can be sent before it is whole. Recent tags wait, since they may be its closing ones.
        if self.expected.is_only_text() {
            let sent: String = self.text.drain(..self.undecided_from()).collect();
            pieces.push(Piece::Arguments(escape(&sent)));
        }
        None
    }

    fn append(&mut self, text: &str) {
        let is_first = !text.is_empty() && !mem::replace(&mut self.has_begun, true);
        self.text += text.strip_prefix('\n').filter(|_| is_first).unwrap_or(text);
        let recent = self.text.floor_char_boundary(self.text.len().saturating_sub(text.len() + PARAMETER.len()));
        self.holds_xml |= self.text[recent..].contains(PARAMETER);
    }

    /// Where the end of `text` begins that may yet turn out to be no part of the value.
    fn undecided_from(&self) -> usize {
        let from = self.text.floor_char_boundary(self.text.len().saturating_sub(MAX_UNDECIDED_BYTES));
        let recent = &self.text[from..];
        let tag = recent.find('<').unwrap_or(recent.len());
        from + without_line_break(&recent[..tag]).len()
    }

    /// Under the grammar, a terminator within one of JSON's strings is a part of that.
    fn is_inside_json(&self) -> bool {
        let is_structure = self.is_enforced && !self.expected.may_be_text() && self.text.starts_with(['[', '{']);
        is_structure && serde_json::from_str::<Json>(&self.text).is_err_and(|error| error.is_eof())
    }

    /// The JSON of the rest of the value, if the answer ends with closing tags that have not ended the value.
    fn last_json(&self) -> Option<String> {
        let held = self.search.held();
        let held = held.strip_prefix('\n').filter(|_| !self.has_begun).unwrap_or(held);
        let text = format!("{}{held}", self.text);
        let tags = LOOSE_ENDS.find(&text).ok()??;
        Some(self.to_json(without_line_break(&text[..tags.start()])))
    }

    fn to_json(&self, text: &str) -> String {
        // Models sometimes close a value twice.
        let once = text.strip_suffix(PARAMETER_END).and_then(|text| text.strip_suffix('\n'));
        let text = once.filter(|_| !self.holds_xml).unwrap_or(text);
        if self.expected.is_only_text() { escape(text) + "\"" } else { self.expected.to_json(text) }
    }
}

fn without_line_break(text: &str) -> &str {
    text.strip_suffix('\n').unwrap_or(text)
}

/// Text as it stands within a JSON string.
fn escape(text: &str) -> String {
    let quoted = Json::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
