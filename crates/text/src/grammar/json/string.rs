//! Every spelling of the strings that a schema allows: in JSON, `é` may also be `\u00e9`, and `/` may be `\/`.

use std::{collections::BTreeSet, ops::RangeInclusive};

use llguidance::{
    derivre::RegexAst::{self, And, Concat, Literal, Or},
    regex_to_lark,
};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};
use serde_json::Value as Json;

use super::{digits, formats};
use crate::{
    grammar::lark::{ASCII_CLASSES, class_pattern, matches_nothing, regex, repeat_regex, without},
    schema::{Branch, CountRange},
    syntax::Quote,
};

/// Each character that JSON and Python have a short escape for, and the pattern for what follows the backslash.
const SHORT_ESCAPES: [(char, &str); 7] =
    [('"', "\""), ('\\', r"\\"), ('\x08', "b"), ('\x0c', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];
/// Matches a key that needs no quotes: words with single spaces between them, and without the literals' punctuation.
const BARE_KEY: &str = r#"[^\s:=,(){}\[\]<"']+( [^\s:=,(){}\[\]<"']+)*"#;

// UTF-16 writes a code point from `SUPPLEMENTARY_START` on as a high and a low surrogate. There are `SURROGATES` of
// each kind.
const HIGH_SURROGATE_START: u32 = 0xD800;
const LOW_SURROGATE_START: u32 = 0xDC00;
const SURROGATES: u32 = 1024;
const SUPPLEMENTARY_START: u32 = 0x10000;

/// How a string's characters may be written.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::grammar) enum Spelling {
    /// With any escapes that JSON allows.
    Json,
    /// With only the escapes that JSON needs, wherever a schema says which characters may come.
    CanonicalJson,
    /// As JSON, and also with bare line breaks and tabs, as models write them. The tool-call parser escapes those.
    LooseJson,
    /// As they are, with no escapes and no quotes, for a value between tags.
    Raw,
    /// As they are, for a key without quotes.
    BareKey,
    /// As a syntax's literals have them between these quotes.
    Quoted(Quote),
}

impl Spelling {
    /// The strings that a branch allows, without their quotes. `None` if there are none.
    pub fn strings(self, branch: &Branch, unenforced: &mut BTreeSet<&'static str>) -> Option<RegexAst> {
        let mut conditions = Vec::new();
        if let Some(constants) = branch.constants() {
            let texts: Vec<_> = constants.into_iter().filter_map(Json::as_str).map(|text| self.literal(text)).collect();
            if texts.is_empty() {
                return None;
            }
            conditions.push(Or(texts));
        }
        let mut require_match = |keyword, pattern: Option<&str>| {
            if let Some(matching) = pattern.and_then(|pattern| self.strings_matching(pattern)) {
                conditions.push(matching);
            } else {
                unenforced.insert(keyword);
            }
        };
        for pattern in branch.keyword("pattern") {
            require_match("pattern", pattern.as_str());
        }
        for format in branch.keyword("format") {
            require_match("format", format.as_str().and_then(formats::pattern).as_deref());
        }
        let length = branch.count_range("minLength", "maxLength");
        if length.is_empty() {
            return None;
        }
        if conditions.is_empty() || length != CountRange::ANY {
            conditions.push(repeat_regex(self.any_character(), length));
        }
        if conditions.len() == 1 {
            return conditions.pop();
        }
        let strings = And(conditions);
        (!matches_nothing(&strings)).then_some(strings)
    }

    /// Matches each of `strings` that can be spelled so, with its quotes.
    pub fn quoted(self, strings: RegexAst) -> RegexAst {
        let between = |quote: String, strings| Concat(vec![Literal(quote.clone()), strings, Literal(quote)]);
        match self {
            Self::Json | Self::CanonicalJson | Self::LooseJson => between('"'.into(), strings),
            Self::Raw => strings,
            Self::BareKey => And(vec![strings, regex(BARE_KEY)]),
            Self::Quoted(Quote::Python(quote)) => between(quote.into(), strings),
            Self::Quoted(Quote::Marker(marker)) => between(marker.into(), And(vec![strings, without(marker)])),
        }
    }

    /// Every spelling of one text.
    pub fn literal(self, text: &str) -> RegexAst {
        Concat(text.chars().map(|c| self.character_in(&class_of(&[c..=c]))).collect())
    }

    /// The strings in which a schema's `pattern` finds a match. `None` if it is not regular, as with a look-ahead.
    pub fn strings_matching(self, pattern: &str) -> Option<RegexAst> {
        let parsed = regex_syntax::parse(&regex_to_lark(pattern, ASCII_CLASSES)).ok()?;
        self.translate(&parsed, OpenEnds { start: true, end: true })
    }

    fn any_text(self) -> RegexAst {
        repeat_regex(self.any_character(), CountRange::ANY)
    }

    /// Where any character may come, so may any escape, even in the canonical grammar.
    fn any_character(self) -> RegexAst {
        let spelling = if self == Self::CanonicalJson { Self::Json } else { self };
        spelling.character_in(&class_of(&['\0'..=char::MAX]))
    }

    /// Turns a part of a pattern over characters into one over their spellings.
    fn translate(self, part: &Hir, mut open: OpenEnds) -> Option<RegexAst> {
        let core = match part.kind() {
            HirKind::Capture(group) => return self.translate(&group.sub, open),
            HirKind::Alternation(options) => {
                return options.iter().map(|option| self.translate(option, open)).collect::<Option<_>>().map(Or);
            }
            HirKind::Concat(parts) => {
                let mut translated = Vec::new();
                for (index, part) in parts.iter().enumerate() {
                    let ends = OpenEnds { start: open.start && index == 0, end: open.end && index + 1 == parts.len() };
                    translated.push(self.translate(part, ends)?);
                }
                return Some(Concat(translated));
            }
            HirKind::Look(Look::Start) if open.start => {
                open.start = false;
                self.literal("")
            }
            HirKind::Look(Look::End) if open.end => {
                open.end = false;
                self.literal("")
            }
            HirKind::Look(_) => return None,
            HirKind::Empty => self.literal(""),
            HirKind::Literal(literal) => self.literal(str::from_utf8(&literal.0).ok()?),
            HirKind::Class(Class::Unicode(class)) => self.character_in(class),
            HirKind::Class(Class::Bytes(class)) => self.character_in(&class.to_unicode_class()?),
            HirKind::Repetition(repetition) => {
                let inner = self.translate(&repetition.sub, OpenEnds { start: false, end: false })?;
                repeat_regex(inner, CountRange { min: repetition.min, max: repetition.max })
            }
        };
        let mut padded = vec![core];
        if open.start {
            padded.insert(0, self.any_text());
        }
        if open.end {
            padded.push(self.any_text());
        }
        Some(Concat(padded))
    }

    /// Every spelling of one character of the class.
    fn character_in(self, class: &ClassUnicode) -> RegexAst {
        let (quote, own_escape) = match self {
            Self::Json | Self::CanonicalJson | Self::LooseJson => ('"', ('/', "/")),
            Self::Quoted(Quote::Python(quote)) => (quote, ('\'', "'")),
            Self::Raw | Self::BareKey | Self::Quoted(Quote::Marker(_)) => return regex(class_pattern(class)),
        };
        let mut needs_escape = class_of(&['\0'..='\x1f', quote..=quote, '\\'..='\\']);
        if self == Self::LooseJson {
            needs_escape.difference(&class_of(&['\t'..='\n', '\r'..='\r']));
        }
        let mut unescaped = class.clone();
        unescaped.difference(&needs_escape);
        let mut escaped = class.clone();
        if self == Self::CanonicalJson {
            escaped.intersect(&needs_escape);
        }

        let mut patterns = Vec::new();
        for (c, after_backslash) in SHORT_ESCAPES.into_iter().chain([own_escape]) {
            if escaped.iter().any(|range| (range.start()..=range.end()).contains(&c)) {
                patterns.push(format!(r"\\{after_backslash}"));
            }
        }
        for range in escaped.iter() {
            patterns.extend(unicode_escapes(range.start().into(), range.end().into()));
        }
        patterns.push(class_pattern(&unescaped));
        regex(patterns.join("|"))
    }
}

/// Which ends of the whole pattern a part of it touches. A pattern is searched for, so any text may stand there, unless
/// an anchor does.
#[derive(Clone, Copy)]
struct OpenEnds {
    start: bool,
    end: bool,
}

fn class_of(ranges: &[RangeInclusive<char>]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|range| ClassUnicodeRange::new(*range.start(), *range.end())))
}

/// The patterns for the `\uXXXX` forms of the code points from `first` to `last`.
fn unicode_escapes(first: u32, last: u32) -> Vec<String> {
    let escape = |low, high| format!(r"\\u{}", digits::hexadecimal(low, high, 4));
    let mut patterns = Vec::new();
    let below_surrogates = first..=last.min(HIGH_SURROGATE_START - 1);
    let above_surrogates = first.max(LOW_SURROGATE_START + SURROGATES)..=last.min(SUPPLEMENTARY_START - 1);
    for range in [below_surrogates, above_surrogates] {
        if !range.is_empty() {
            patterns.push(escape(*range.start(), *range.end()));
        }
    }

    // The rest are surrogate pairs. From here on, code points count from the first that needs one.
    let Some(last) = last.checked_sub(SUPPLEMENTARY_START) else { return patterns };
    let mut start = first.saturating_sub(SUPPLEMENTARY_START);
    while start <= last {
        // A block is the code points with one high surrogate. Whole blocks share a pattern, and a part has its own.
        let whole_blocks = if start.is_multiple_of(SURROGATES) { (last + 1 - start) / SURROGATES } else { 0 };
        let block_end = start | (SURROGATES - 1);
        let end = if whole_blocks > 0 { start + whole_blocks * SURROGATES - 1 } else { last.min(block_end) };
        let high = escape(HIGH_SURROGATE_START + start / SURROGATES, HIGH_SURROGATE_START + end / SURROGATES);
        let low = escape(LOW_SURROGATE_START + start % SURROGATES, LOW_SURROGATE_START + end % SURROGATES);
        patterns.push(high + &low);
        start = end + 1;
    }
    patterns
}

/// Matches any of Python's strings as a value, with its quotes and the spaces after it. It may hold bare line breaks,
/// unknown escapes, and quotes that [cannot end it](Quote::VALUE_FOLLOWERS).
pub(super) fn any_python_value(quote: char) -> String {
    let followers = regex_syntax::escape(&String::from_iter(Quote::VALUE_FOLLOWERS));
    let quotes = format!("({quote} {{0,{}}})+", Quote::MAX_SPACES_AFTER);
    let character = format!(r"[^{quote}\\]|\\(?s:.)");
    let after_quotes = format!(r"[^{quote}\\{followers}\s]|\\(?s:.)");
    format!("{quote}({character}|{quotes}({after_quotes}))*{quotes}")
}
