//! The formats of calls, of which the families' syntaxes are made. Each has a grammar in `grammar::calls` and a parser
//! in `answer::calls`.

use regex_syntax::escape;

use super::{Pattern, SPACE, any_of};

/// How the calls after one opener are written.
#[derive(Debug)]
pub(crate) enum CallFormat {
    /// `{"name": "f", "arguments": {"a": 1}}`, alone, in a row or in a list
    Json(JsonCalls),
    /// `<function=f><parameter=a>1</parameter></function>`, on lines of their own
    Xml,
    /// A head that names the tool, and then its arguments
    Named(NamedCalls),
}

/// The fields that a call's object may have beside its name and arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) struct JsonCalls {
    /// What may stand before the name, with its comma.
    pub before_name: Pattern,
    /// What may stand after the arguments, with its comma.
    pub after_arguments: Pattern,
}

impl JsonCalls {
    pub const PLAIN: Self = Self { before_name: Pattern::EMPTY, after_arguments: Pattern::EMPTY };

    /// Matches a call from after its `{` up to the tool's name.
    pub fn name_key(self) -> String {
        format!(r#"{SPACE}{}"name" ?: ?"#, self.before_name.regex())
    }

    /// Matches the key of the arguments. Models mix up the families' two words for it, so either will do.
    pub fn arguments_key() -> String {
        format!(r#"{SPACE}"(arguments|parameters)" ?:"#)
    }

    /// Matches a call of one of these tools, up to its arguments.
    pub fn head<'a>(self, tool_names: impl Iterator<Item = &'a str>) -> String {
        format!(r#"{SPACE}\{{{}"({})" ?,{}"#, self.name_key(), any_of(tool_names), Self::arguments_key())
    }
}

/// Calls that read `start head arguments (separator head arguments)* end`. White space may follow a head.
#[derive(Debug)]
pub(crate) struct NamedCalls {
    pub start: Pattern,
    /// It holds `{NAME}` once. What follows the name, here or in the arguments, cannot be a part of one.
    pub head: Pattern,
    pub arguments: Arguments,
    /// `None` if each call needs an opener of its own.
    pub separator: Option<Pattern>,
    /// It does not match the empty text, unless it is empty and there is no separator.
    pub end: Pattern,
}

impl NamedCalls {
    /// One call, which is all head and arguments.
    pub(super) const fn single(head: Pattern, arguments: Arguments) -> Self {
        Self { start: Pattern::EMPTY, head, arguments, separator: None, end: Pattern::EMPTY }
    }
}

/// How the arguments after a head are written.
#[derive(Debug)]
pub(crate) enum Arguments {
    /// As a JSON object.
    Json,
    Literals(Literals),
    Tags(ParameterTags),
}

/// Values as JSON has them, but with other quotes, and with keys that need none. `None`, `True` and `False` will also
/// do, since templates print them so.
#[derive(Debug)]
pub(crate) struct Literals {
    /// The ways to quote a string.
    pub quotes: &'static [Quote],
    /// Whether the arguments themselves are `(a=1)`, and not `{a:1}`.
    pub are_keyword_arguments: bool,
}

/// What stands at both ends of a string.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Quote {
    /// A marker, which the string cannot hold. There are no escapes.
    Marker(&'static str),
    /// One of Python's two quotes, with Python's escapes.
    Python(char),
}

impl Quote {
    /// Templates do not escape the quotes in a value, so models may not either. A quote therefore ends a Python value
    /// only if, after at most [`MAX_SPACES_AFTER`](Self::MAX_SPACES_AFTER) spaces, white space or one of these follows.
    pub const VALUE_FOLLOWERS: [char; 4] = [',', ')', ']', '}'];
    pub const MAX_SPACES_AFTER: usize = 2;
}

/// Parameters that each read `key_start KEY key_end value_start VALUE value_end`, and then `call_end`. A string has no
/// quotes and no escapes, and any other value is JSON, so only the tool's schema tells `1` from `"1"`.
#[derive(Debug)]
pub(crate) struct ParameterTags {
    pub key_start: &'static str,
    pub key_end: &'static str,
    /// It is empty if the value begins straight after `key_end`.
    pub value_start: &'static str,
    pub value_end: &'static str,
    pub call_end: &'static str,
}

impl ParameterTags {
    /// The characters that a key cannot hold.
    pub const NOT_IN_KEYS: [char; 4] = ['<', '>', '"', '\n'];

    /// Matches one character of a key.
    pub fn key_character() -> String {
        format!("[^{}]", String::from_iter(Self::NOT_IN_KEYS).replace('\n', r"\n"))
    }

    /// Matches what stands between a key and its value.
    pub fn after_key(&self) -> String {
        let space = if self.value_start.is_empty() { "" } else { SPACE };
        format!("{}{space}{}", escape(self.key_end), escape(self.value_start))
    }

    /// Matches the end of a value and the `tag` that follows it. Unless the schema is enforced, it takes both to end a
    /// value, which may therefore hold `value_end` itself.
    pub fn value_end_and(&self, tag: &str) -> String {
        format!("{}{SPACE}{}", escape(self.value_end), escape(tag))
    }
}
