//! Writing a grammar in llguidance's dialect of Lark.
//!
//! Rules, terminals and the expressions made of them are all passed around as their text in Lark.
//!
//! llguidance's lexer is greedy and never backtracks: a lexeme ends only where no allowed lexeme can take the next
//! byte. So what follows a lexeme must not be able to continue it, or a longer one that is allowed in the same place.
//!
//! A *parametric* rule, `name::_`, carries 64 bits. `name::0x0` enters it with none set, `name::set_bit(3)` with one
//! more, and `%if` makes an alternative depend on them. That is how properties come in any order but at most once.

use std::collections::{BTreeSet, HashMap, HashSet};

use llguidance::{
    api::{GrammarWithLexer, TopLevelGrammar},
    derivre::{RegexAst, RegexBuilder},
    regex_to_lark,
};
use lowbeam_error::ensure;
use regex_syntax::hir::ClassUnicode;
use serde_json::Value as Json;

use crate::{Deadline, Result, schema::CountRange};

/// A regular expression that nothing matches.
pub(super) const MATCHES_NOTHING: &str = r"[^\s\S]";
/// The argument that makes [`regex_to_lark`] read `\d` and `\w` as ASCII, as ECMAScript does.
pub(super) const ASCII_CLASSES: &str = "dw";
/// The work that goes into proving that nothing matches an expression, in derivre's units.
pub(super) const EMPTINESS_FUEL: u64 = 20_000;
/// The bits of a parametric rule.
pub(super) const PARAMETER_BITS: usize = 64;
const MAX_LARK_BYTES: usize = 16 << 20;
/// How derivre says that a repetition has no maximum.
const UNBOUNDED: u32 = u32::MAX;

/// A grammar that is being written. Equal definitions share one name.
#[derive(Default)]
pub(super) struct Lark {
    /// Whether JSON's constants, patterns and numbers have only their canonical spellings, with no needless escape or
    /// exponent.
    pub is_canonical: bool,
    /// The keywords of JSON schemas that this grammar does not enforce.
    pub unenforced: BTreeSet<&'static str>,
    deadline: Deadline,
    /// The definitions so far.
    source: String,
    rule_count: usize,
    /// The name of each rule, by its alternatives.
    rules: HashMap<Vec<String>, String>,
    /// The name of each terminal, by its definition.
    terminals: HashMap<String, String>,
    /// The names of the lazy lexemes.
    lazy_lexemes: HashSet<String>,
    /// The schemas that llguidance compiles itself.
    delegated_schemas: Vec<Json>,
}

impl Lark {
    pub fn new(deadline: &Deadline) -> Self {
        Self { deadline: deadline.clone(), ..Self::default() }
    }

    pub fn canonical(deadline: &Deadline) -> Self {
        Self { is_canonical: true, ..Self::new(deadline) }
    }

    /// A name for a rule that is [defined](Self::define) later, so that rules can refer to each other.
    pub fn new_rule_name(&mut self) -> String {
        self.rule_count += 1;
        format!("rule_{}", self.rule_count)
    }

    /// A rule with no alternatives matches nothing.
    pub fn define(&mut self, name: &str, alternatives: &[String]) {
        let body = if alternatives.is_empty() { self.regex(MATCHES_NOTHING) } else { alternatives.join("\n | ") };
        self.source += &format!("{name}: {body}\n");
    }

    /// The name of a rule with these alternatives.
    pub fn rule(&mut self, alternatives: &[String]) -> String {
        if let Some(name) = self.rules.get(alternatives) {
            return name.clone();
        }
        let name = self.new_rule_name();
        self.define(&name, alternatives);
        self.rules.insert(alternatives.into(), name.clone());
        name
    }

    /// The terminal for a regular expression.
    pub fn regex(&mut self, pattern: &str) -> String {
        self.define_terminal(format!("/{}/", regex_to_lark(pattern, "")))
    }

    /// The lexeme for any text up to and including the first match of a regular expression.
    pub fn text_through(&mut self, pattern: &str) -> String {
        self.lazy(&format!("(?s:.*)({pattern})"))
    }

    /// The lexeme for a regular expression that ends as soon as it matches.
    pub fn lazy(&mut self, pattern: &str) -> String {
        let terminal = self.regex(pattern);
        // Only a rule can be lazy, and a rule's name is in lower case.
        let name = terminal.to_lowercase();
        if self.lazy_lexemes.insert(name.clone()) {
            self.source += &format!("{name}[lazy]: {terminal}\n");
        }
        name
    }

    /// The terminal for an expression, which unlike a pattern may have intersections and complements.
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
            RegexAst::Or(parts) if parts.len() == 1 => return self.terminal(&parts[0]),
            RegexAst::Or(parts) if !parts.is_empty() => join(parts, " | "),
            RegexAst::Or(_) | RegexAst::NoMatch => return self.regex(MATCHES_NOTHING),
            RegexAst::Not(inner) => format!("~{}", self.terminal(inner)),
            RegexAst::Repeat(inner, min, max) => {
                let count = CountRange { min: *min, max: (*max != UNBOUNDED).then_some(*max) };
                repeat(&self.terminal(inner), count)
            }
            other => unreachable!("lowbeam builds no {}", other.tag()),
        };
        self.define_terminal(definition)
    }

    /// The terminal for an expression in Lark's own syntax.
    pub fn define_terminal(&mut self, definition: String) -> String {
        if let Some(name) = self.terminals.get(&definition) {
            return name.clone();
        }
        let name = format!("LEXEME_{}", self.terminals.len() + self.lazy_lexemes.len());
        self.source += &format!("{name}: {definition}\n");
        self.terminals.insert(definition, name.clone());
        name
    }

    /// A reference to llguidance's own grammar for a schema.
    pub fn delegate(&mut self, schema: Json) -> String {
        let index = self.delegated_schemas.iter().position(|known| *known == schema).unwrap_or_else(|| {
            self.delegated_schemas.push(schema);
            self.delegated_schemas.len() - 1
        });
        format!("@schema_{index}")
    }

    /// Fails if the grammar has grown too large, or its deadline has passed.
    pub fn check_limits(&self) -> Result<()> {
        ensure!(self.source.len() <= MAX_LARK_BYTES, "the grammar grows to over {} MiB", MAX_LARK_BYTES >> 20);
        self.deadline.check()
    }

    /// The grammar so far, with the expression `start` for a whole text.
    pub fn to_grammar(&self, start: &str) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(format!("{}start: {start}\n", self.source));
        for (index, schema) in self.delegated_schemas.iter().enumerate() {
            let name = Some(format!("schema_{index}"));
            grammar.grammars.push(GrammarWithLexer { name, ..GrammarWithLexer::from_json_schema(schema.clone()) });
        }
        grammar
    }
}

/// A literal, in Lark or in JSON.
pub(super) fn quote(text: &str) -> String {
    Json::from(text).to_string()
}

/// A Lark expression, repeated.
pub(super) fn repeat(expression: &str, CountRange { min, max }: CountRange) -> String {
    match max {
        Some(0) => quote(""),
        Some(max) => format!("({expression}){{{min},{max}}}"),
        None => format!("({expression}){{{min},}}"),
    }
}

pub(super) fn regex(pattern: impl Into<String>) -> RegexAst {
    RegexAst::Regex(pattern.into())
}

/// Matches every text that `expression` does not.
pub(super) fn not(expression: RegexAst) -> RegexAst {
    RegexAst::Not(Box::new(expression))
}

/// Matches every text that does not hold `marker`.
pub(super) fn without(marker: &str) -> RegexAst {
    not(regex(format!("(?s:.*){}(?s:.*)", regex_syntax::escape(marker))))
}

pub(super) fn repeat_regex(expression: RegexAst, count: CountRange) -> RegexAst {
    RegexAst::Repeat(Box::new(expression), count.min, count.max.unwrap_or(UNBOUNDED))
}

/// The pattern for one character of a class.
pub(super) fn class_pattern(class: &ClassUnicode) -> String {
    if class.ranges().is_empty() {
        return MATCHES_NOTHING.into();
    }
    let ranges = class.iter().map(|range| format!(r"\x{{{:x}}}-\x{{{:x}}}", range.start() as u32, range.end() as u32));
    format!("[{}]", ranges.collect::<String>())
}

/// Whether nothing matches, as far as that is quick to prove. A grammar must not lead up to such a lexeme, where the
/// answer would be stuck.
pub(super) fn matches_nothing(expression: &RegexAst) -> bool {
    let mut builder = RegexBuilder::new();
    let regex = builder.mk(expression).and_then(|built| builder.into_regex_limited(built, EMPTINESS_FUEL));
    regex.is_ok_and(|mut regex| regex.always_empty())
}
