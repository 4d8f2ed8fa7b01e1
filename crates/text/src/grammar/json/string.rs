//! Every spelling of the strings that a schema allows: in JSON, `é` may also be `\u00e9`, and `/` may be `\/`.

use std::collections::BTreeSet;

use llguidance::{
    derivre::RegexAst::{self, And, Concat, Or},
    regex_to_lark,
};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};
use serde_json::Value as Json;

use super::{digits, formats};
use crate::{
    grammar::lark::{class_pattern, is_empty, regex},
    schema::Branch,
};

const SHORT_ESCAPES: [(char, &str); 8] =
    [('"', "\""), ('\\', r"\\"), ('/', "/"), ('\x08', "b"), ('\x0c', "f"), ('\n', "n"), ('\r', "r"), ('\t', "t")];

/// How a string's characters are written.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::grammar) enum Spelling {
    Json,
    /// With only the escapes that JSON needs, where a schema says which characters may come.
    PlainJson,
    /// Also with bare line breaks and tabs, as models write them. The parser of calls escapes those.
    LooseJson,
    /// As they are, with no escapes.
    Bare,
}

impl Spelling {
    /// The strings that a branch allows, without their quotes. `None` if there are none.
    pub fn strings(self, branch: &Branch, unenforced: &mut BTreeSet<&'static str>) -> Option<RegexAst> {
        let mut conditions = Vec::new();
        if let Some(values) = branch.constants() {
            let texts: Vec<_> = values.into_iter().filter_map(Json::as_str).map(|text| self.literal(text)).collect();
            conditions.push((!texts.is_empty()).then_some(Or(texts))?);
        }
        let mut add = |keyword, pattern: Option<&str>| match pattern.and_then(|pattern| self.search(pattern)) {
            Some(matching) => conditions.push(matching),
            None => drop(unenforced.insert(keyword)),
        };
        for pattern in branch.keyword("pattern") {
            add("pattern", pattern.as_str());
        }
        for format in branch.keyword("format") {
            add("format", format.as_str().and_then(formats::pattern).as_deref());
        }
        let (least, most) = branch.counts("minLength", "maxLength");
        if most.is_some_and(|most| most < least) {
            return None;
        }
        if conditions.is_empty() || least > 0 || most.is_some() {
            conditions.push(RegexAst::Repeat(Box::new(self.any_character()), least, most.unwrap_or(u32::MAX)));
        }
        if conditions.len() == 1 {
            return conditions.pop();
        }
        Some(And(conditions)).filter(|strings| !is_empty(strings))
    }

    pub fn literal(self, text: &str) -> RegexAst {
        Concat(text.chars().map(|c| self.class(&class_of(&[(c, c)]))).collect())
    }

    pub fn any_text(self) -> RegexAst {
        RegexAst::Repeat(Box::new(self.any_character()), 0, u32::MAX)
    }

    /// The strings in which a schema's `pattern` finds a match. `None` if it is not regular, as with a look-ahead.
    pub fn search(self, pattern: &str) -> Option<RegexAst> {
        // As in ECMAScript, `\d` and `\w` are ASCII.
        self.translate(&regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok()?, Edges { start: true, end: true })
    }

    fn any_character(self) -> RegexAst {
        let spelling = if self == Self::PlainJson { Self::Json } else { self };
        spelling.class(&class_of(&[('\0', char::MAX)]))
    }

    fn translate(self, hir: &Hir, edges: Edges) -> Option<RegexAst> {
        let mut padded = edges;
        let core = match hir.kind() {
            HirKind::Capture(group) => return self.translate(&group.sub, edges),
            HirKind::Alternation(options) => {
                return options.iter().map(|option| self.translate(option, edges)).collect::<Option<_>>().map(Or);
            }
            HirKind::Concat(parts) => {
                let edges_of = |at| Edges { start: edges.start && at == 0, end: edges.end && at + 1 == parts.len() };
                let parts = parts.iter().enumerate().map(|(at, part)| self.translate(part, edges_of(at)));
                return parts.collect::<Option<_>>().map(Concat);
            }
            HirKind::Look(Look::Start) if edges.start => {
                padded.start = false;
                self.literal("")
            }
            HirKind::Look(Look::End) if edges.end => {
                padded.end = false;
                self.literal("")
            }
            HirKind::Look(_) => return None,
            HirKind::Empty => self.literal(""),
            HirKind::Literal(literal) => self.literal(str::from_utf8(&literal.0).ok()?),
            HirKind::Class(Class::Unicode(class)) => self.class(class),
            HirKind::Class(Class::Bytes(class)) => self.class(&class.to_unicode_class()?),
            HirKind::Repetition(repetition) => {
                let inner = self.translate(&repetition.sub, Edges { start: false, end: false })?;
                RegexAst::Repeat(Box::new(inner), repetition.min, repetition.max.unwrap_or(u32::MAX))
            }
        };
        let parts = [padded.start.then(|| self.any_text()), Some(core), padded.end.then(|| self.any_text())];
        Some(Concat(parts.into_iter().flatten().collect()))
    }

    /// One character of the class.
    fn class(self, class: &ClassUnicode) -> RegexAst {
        let mut bare = class.clone();
        let mut terms = Vec::new();
        if self != Self::Bare {
            let mut escaped = class_of(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]);
            if self == Self::LooseJson {
                escaped.difference(&class_of(&[('\t', '\n'), ('\r', '\r')]));
            }
            bare.difference(&escaped);
            let mut class = class.clone();
            if self == Self::PlainJson {
                class.intersect(&escaped);
            }
            let contains = |c: char| class.iter().any(|range| (range.start()..=range.end()).contains(&c));
            terms.extend(SHORT_ESCAPES.iter().filter(|(c, _)| contains(*c)).map(|(_, letter)| format!(r"\\{letter}")));
            for range in class.iter() {
                unicode_escapes(range.start().into(), range.end().into(), &mut terms);
            }
        }
        terms.push(class_pattern(&bare));
        regex(terms.join("|"))
    }
}

/// Which ends of the whole pattern a part of it touches. Any text may stand there, unless an anchor does.
#[derive(Clone, Copy)]
struct Edges {
    start: bool,
    end: bool,
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

/// Adds the `\uXXXX` forms of the code points from `first` to `last`. Past U+FFFF those are surrogate pairs.
fn unicode_escapes(first: u32, last: u32, terms: &mut Vec<String>) {
    let escape = |low, high| format!(r"\\u{}", digits::range(low, high, 4, 16));
    for (low, high) in [(first, last.min(0xD7FF)), (first.max(0xE000), last.min(0xFFFF))] {
        if low <= high {
            terms.push(escape(low, high));
        }
    }
    let Some(last) = last.checked_sub(0x10000) else { return };
    let mut next = first.saturating_sub(0x10000);
    while next <= last {
        // Whole blocks of 1,024 share their range of low surrogates. A part of a block has its own.
        let whole_blocks = if next.is_multiple_of(1024) { (last + 1 - next) / 1024 } else { 0 };
        let end = if whole_blocks > 0 { next + whole_blocks * 1024 - 1 } else { last.min(next | 1023) };
        let high_surrogates = escape(0xD800 + next / 1024, 0xD800 + end / 1024);
        terms.push(high_surrogates + &escape(0xDC00 + next % 1024, 0xDC00 + end % 1024));
        next = end + 1;
    }
}

pub(super) fn quoted(text: RegexAst) -> RegexAst {
    let quote = || RegexAst::Literal("\"".into());
    Concat(vec![quote(), text, quote()])
}
