//! A JSON schema as a grammar that lets every spelling of a valid value through.
//!
//! llguidance has such a compiler, but it allows one spelling of most strings and numbers. A model that writes
//! `"Jos\u00e9"` or `5e-05` under it is pushed to another value.

mod digits;
mod formats;
mod number;
mod object;
mod string;

use std::collections::HashMap;

use llguidance::derivre::RegexAst;
use serde_json::Value as Json;

use super::lark::{Lark, repeat};
use crate::{
    Error, Result,
    schema::{Branch, Resolver, Type},
};
use number::Range;
pub(super) use object::{Order, Properties};
pub(super) use string::Spelling;
use string::quoted;

/// What may stand between two of JSON's words. With no bound, a weak model never ends.
const SPACE: &str = r"[ \t]{0,2}((\r?\n){1,2}[ \t]{0,32})?";

pub(super) struct Compiler<'a, 'l> {
    pub lark: &'l mut Lark,
    resolver: Resolver<'a>,
    order: Order,
    spelling: Spelling,
    /// The rule for each set of subschemas, by their addresses; `None` if no value satisfies them all.
    rules: HashMap<Vec<*const Json>, Option<String>>,
}

/// The rule for the values that a schema allows.
pub(super) fn compile(lark: &mut Lark, schema: &Json, order: Order, spelling: Spelling) -> Result<String> {
    Compiler::new(lark, schema, order, spelling).value(&[schema])?.ok_or_else(unsatisfiable)
}

pub(super) fn unsatisfiable() -> Error {
    Error::new("no value satisfies the schema; check its `type`, `enum`, `minimum` and other bounds")
}

impl<'a, 'l> Compiler<'a, 'l> {
    pub fn new(lark: &'l mut Lark, root: &'a Json, order: Order, spelling: Spelling) -> Self {
        let spelling = if lark.is_plain && spelling == Spelling::Json { Spelling::PlainJson } else { spelling };
        Self { lark, resolver: Resolver::new(root), order, spelling, rules: HashMap::new() }
    }

    pub fn branches(&mut self, schemas: &[&'a Json]) -> Result<Vec<Branch<'a>>> {
        let branches = self.resolver.branches(schemas)?;
        self.lark.unenforced.append(&mut self.resolver.unenforced);
        Ok(branches)
    }

    /// The rule for the values that satisfy all of `schemas`, if there are any.
    pub fn value(&mut self, schemas: &[&'a Json]) -> Result<Option<String>> {
        let mut key: Vec<*const Json> = schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect();
        key.sort_unstable();
        key.dedup();
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        // The name is known before the rule is written, since a recursive schema refers to it.
        let name = self.lark.name();
        self.rules.insert(key.clone(), Some(name.clone()));
        let mut alternatives = Vec::new();
        for branch in self.branches(schemas)? {
            let strings = self.strings(&branch, self.spelling);
            alternatives.extend(strings.map(|strings| self.lark.terminal(&quoted(strings))));
            alternatives.extend(self.other_than_strings(&branch)?);
        }
        self.lark.define(&name, &alternatives);
        let rule = (!alternatives.is_empty()).then_some(name);
        self.rules.insert(key, rule.clone());
        Ok(rule)
    }

    /// The strings that a branch allows, without their quotes.
    pub fn strings(&mut self, branch: &Branch<'a>, spelling: Spelling) -> Option<RegexAst> {
        branch.allows(Type::String).then(|| spelling.strings(branch, &mut self.lark.unenforced)).flatten()
    }

    /// The Lark expressions for a branch's other values.
    pub fn other_than_strings(&mut self, branch: &Branch<'a>) -> Result<Vec<String>> {
        self.lark.check_limits()?;
        let range = Range::of(branch, !branch.allows(Type::Number));
        if let Some(values) = branch.constants() {
            let fits = |value: &&Json| !value.is_string() && value.as_f64().is_none_or(|number| range.contains(number));
            let (numbers, others): (Vec<_>, Vec<_>) = values.into_iter().filter(fits).partition(|it| it.is_number());
            // As one lexeme, since the lexer tracks each on its own.
            let numbers: Vec<_> =
                numbers.into_iter().filter_map(Json::as_number).map(|it| number::constant(it, self.lark)).collect();
            let numbers = (!numbers.is_empty()).then(|| self.lark.terminal(&RegexAst::Or(numbers)));
            return Ok(others.into_iter().map(|value| self.constant(value)).chain(numbers).collect());
        }
        let mut alternatives = Vec::new();
        if branch.allows(Type::Null) {
            alternatives.push(self.lark.regex("null"));
        }
        if branch.allows(Type::Boolean) {
            alternatives.push(self.lark.regex("true|false"));
        }
        if branch.allows(Type::Integer) {
            self.lark.unenforced.extend((branch.keyword("multipleOf").count() > 1).then_some("multipleOf"));
            alternatives.extend(range.grammar(self.lark));
        }
        if branch.allows(Type::Array) {
            alternatives.extend(self.array(branch)?);
        }
        if branch.allows(Type::Object) {
            alternatives.extend(self.object(branch)?);
        }
        Ok(alternatives)
    }

    fn constant(&mut self, value: &Json) -> String {
        let (open, parts, close): (_, Vec<String>, _) = match value {
            Json::Null | Json::Bool(_) => return self.lark.regex(&value.to_string()),
            Json::Number(number) => return self.lark.terminal(&number::constant(number, self.lark)),
            Json::String(text) => return self.text(text),
            Json::Array(items) => ('[', items.iter().map(|item| self.constant(item)).collect(), ']'),
            Json::Object(fields) => {
                let colon = self.punctuation(':');
                let member =
                    |(key, value): (&String, _)| format!("{} {colon} {}", self.text(key), self.constant(value));
                ('{', fields.iter().map(member).collect(), '}')
            }
        };
        let parts = parts.join(&format!(" {} ", self.punctuation(',')));
        format!("{} {parts} {}", self.punctuation(open), self.punctuation(close))
    }

    /// The terminal for one string.
    fn text(&mut self, text: &str) -> String {
        self.lark.terminal(&quoted(self.spelling.literal(text)))
    }

    /// The terminal for a bracket, a comma or a colon, with the white space that belongs to it.
    fn punctuation(&mut self, mark: char) -> String {
        self.lark.regex(&match mark {
            '[' | '{' => format!(r"\{mark}{SPACE}"),
            ']' | '}' => format!(r"{SPACE}\{mark}"),
            _ => format!("{SPACE}{mark}{SPACE}"),
        })
    }

    fn array(&mut self, branch: &Branch<'a>) -> Result<Option<String>> {
        let (least, mut most) = branch.counts("minItems", "maxItems");
        // The rules of the first items. The last of them also stands for all further ones.
        let mut items = Vec::new();
        for index in 0..=branch.tuple_length() as u32 {
            if most.is_some_and(|most| index >= most) {
                break;
            }
            match self.value(&branch.item(index as usize))? {
                Some(item) => items.push(item),
                None => most = Some(index),
            }
        }
        if most.is_some_and(|most| most < least) {
            return Ok(None);
        }
        let comma = self.punctuation(',');
        let count = items.len() as u32;
        let mut rest = items.last().map_or(String::new(), |last| {
            repeat(&format!("{comma} {last}"), least.saturating_sub(count), most.map(|most| most - count))
        });
        for (index, item) in items.iter().enumerate().rev() {
            let separator = if index > 0 { comma.as_str() } else { "" };
            let optional = if index as u32 >= least { "?" } else { "" };
            rest = self.lark.rule(&[format!("{separator} {item} {rest}")]) + optional;
        }
        Ok(Some(format!("{} {rest} {}", self.punctuation('['), self.punctuation(']'))))
    }
}
