//! Writing a grammar in llguidance's dialect of Lark.
//!
//! Its lexer is greedy and never goes back: a lexeme ends only where no allowed lexeme can take the next byte. So what
//! follows a lexeme must not be able to continue it, or a longer one that is allowed in the same place.

use std::collections::{BTreeSet, HashMap};

use llguidance::{
    api::{GrammarWithLexer, TopLevelGrammar},
    derivre::{RegexAst, RegexBuilder},
    regex_to_lark,
};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use serde_json::Value as Json;

use crate::{Deadline, Result};

/// A regular expression that nothing matches.
pub(super) const NOTHING: &str = r"[^\s\S]";
const MAX_LARK_BYTES: usize = 16 << 20;
/// The work that goes into proving that nothing matches an expression, in derivre's units.
pub(super) const EMPTINESS_FUEL: u64 = 20_000;
/// The most things whose use a parametric rule can remember.
pub(super) const PARAMETER_BITS: usize = 64;

#[derive(Default)]
pub(super) struct Lark {
    /// Whether JSON's constants, patterns and numbers have only their plain spellings, with no needless escape or exponent.
    pub is_plain: bool,
    pub deadline: Deadline,
    text: String,
    names: usize,
    /// The name of each terminal and lazy lexeme, by its definition.
    lexemes: HashMap<String, String>,
    rules: HashMap<Vec<String>, String>,
    /// Schemas that llguidance compiles itself.
    schemas: Vec<Json>,
    /// The keywords of JSON schemas that this grammar does not enforce.
    pub unenforced: BTreeSet<&'static str>,
}

impl Lark {
    pub fn new(deadline: &Deadline) -> Self {
        Self { deadline: deadline.clone(), ..Self::default() }
    }

    pub fn plain(deadline: &Deadline) -> Self {
        Self { is_plain: true, ..Self::new(deadline) }
    }

    /// The name for a rule that is defined later.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("rule_{}", self.names)
    }

    pub fn define(&mut self, name: &str, alternatives: &[String]) {
        let body = if alternatives.is_empty() { self.terminal(&RegexAst::NoMatch) } else { alternatives.join("\n | ") };
        self.text += &format!("{name}: {body}\n");
    }

    /// The name of a rule with these alternatives.
    pub fn rule(&mut self, alternatives: &[String]) -> String {
        if let Some(name) = self.rules.get(alternatives) {
            return name.clone();
        }
        let name = self.name();
        self.define(&name, alternatives);
        self.rules.insert(alternatives.into(), name.clone());
        name
    }

    /// The terminal for a regular expression.
    pub fn regex(&mut self, pattern: &str) -> String {
        self.terminal_of(format!("/{}/", regex_to_lark(pattern, "")))
    }

    /// A lexeme that is any text up to the first match of a regular expression, and that match.
    pub fn up_to(&mut self, pattern: &str) -> String {
        self.lazy(&format!("(?s:.*)({pattern})"))
    }

    /// A lexeme that ends as soon as it matches.
    pub fn lazy(&mut self, pattern: &str) -> String {
        let terminal = self.regex(pattern);
        let name = terminal.to_lowercase();
        if self.lexemes.insert(name.clone(), name.clone()).is_none() {
            self.text += &format!("{name}[lazy]: {terminal}\n");
        }
        name
    }

    pub fn terminal(&mut self, expression: &RegexAst) -> String {
        let mut join = |parts: &[RegexAst], separator| {
            parts.iter().map(|part| self.terminal(part)).collect::<Vec<_>>().join(separator)
        };
        let definition = match expression {
            RegexAst::Regex(pattern) => return self.regex(pattern),
            RegexAst::Literal(text) => quote(text),
            RegexAst::Concat(parts) if parts.is_empty() => quote(""),
            RegexAst::Concat(parts) => join(parts, " "),
            RegexAst::And(parts) => join(parts, " & "),
            RegexAst::Or(parts) if !parts.is_empty() => join(parts, " | "),
            RegexAst::Or(_) | RegexAst::NoMatch => return self.regex(NOTHING),
            RegexAst::Not(inner) => format!("~{}", self.terminal(inner)),
            RegexAst::Repeat(inner, least, most) => {
                repeat(&self.terminal(inner), *least, (*most != u32::MAX).then_some(*most))
            }
            other => unreachable!("lowbeam builds no {}", other.tag()),
        };
        self.terminal_of(definition)
    }

    /// The terminal for an expression in Lark's own syntax.
    pub fn terminal_of(&mut self, definition: String) -> String {
        let name = format!("LEXEME_{}", self.lexemes.len());
        let define = |definition: &String| {
            self.text += &format!("{name}: {definition}\n");
            name
        };
        self.lexemes.entry(definition).or_insert_with_key(define).clone()
    }

    /// A reference to llguidance's own grammar for a schema.
    pub fn delegate(&mut self, schema: Json) -> String {
        let at = self.schemas.iter().position(|known| *known == schema).unwrap_or(self.schemas.len());
        if at == self.schemas.len() {
            self.schemas.push(schema);
        }
        format!("@schema_{at}")
    }

    pub fn check_limits(&self) -> Result<()> {
        ensure!(self.text.len() <= MAX_LARK_BYTES, "the grammar grows to over {} MiB", MAX_LARK_BYTES >> 20);
        self.deadline.check()
    }

    /// The grammar so far, with this as its start.
    pub fn finish(&self, start: &str) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(format!("{}start: {start}\n", self.text));
        grammar.grammars.extend(self.schemas.iter().enumerate().map(|(at, schema)| GrammarWithLexer {
            name: Some(format!("schema_{at}")),
            ..GrammarWithLexer::from_json_schema(schema.clone())
        }));
        grammar
    }
}

/// A Lark literal.
pub(super) fn quote(text: &str) -> String {
    Json::from(text).to_string()
}

/// A Lark expression, repeated.
pub(super) fn repeat(expression: &str, least: u32, most: Option<u32>) -> String {
    match most {
        Some(0) => quote(""),
        Some(most) => format!("({expression}){{{least},{most}}}"),
        None => format!("({expression}){{{least},}}"),
    }
}

pub(super) fn regex(pattern: impl Into<String>) -> RegexAst {
    RegexAst::Regex(pattern.into())
}

/// The regular expression for one character of a class.
pub(super) fn class_pattern(class: &ClassUnicode) -> String {
    let range = |range: &ClassUnicodeRange| format!(r"\x{{{:x}}}-\x{{{:x}}}", range.start() as u32, range.end() as u32);
    if class.ranges().is_empty() { NOTHING.into() } else { format!("[{}]", String::from_iter(class.iter().map(range))) }
}

pub(super) fn not(expression: RegexAst) -> RegexAst {
    RegexAst::Not(Box::new(expression))
}

/// Whether nothing matches, as far as that is quick to prove. A grammar must not lead up to such a lexeme.
pub(super) fn is_empty(expression: &RegexAst) -> bool {
    let mut builder = RegexBuilder::new();
    let regex = builder.mk(expression).and_then(|built| builder.into_regex_limited(built, EMPTINESS_FUEL));
    regex.is_ok_and(|mut regex| regex.always_empty())
}
