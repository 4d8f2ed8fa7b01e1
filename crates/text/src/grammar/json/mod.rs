//! A JSON schema as a grammar that lets every spelling of a valid value through.
//!
//! llguidance has such a compiler, but it allows one spelling of most strings and numbers. A model that writes
//! `"Jos\u00e9"` or `5e-05` under it is pushed to another value.

mod array;
mod digits;
mod formats;
mod magnitude;
mod notation;
mod number;
mod object;
mod string;

use std::collections::HashMap;

use llguidance::derivre::RegexAst;
use lowbeam_error::ensure;
use serde_json::Value as Json;

use super::lark::Lark;
use crate::{
    Error, Result,
    schema::{Branch, Resolver, Type},
    syntax::{Literals, Quote},
};
pub(super) use notation::Notation;
use notation::ObjectMarks;
use number::NumberRange;
pub(super) use object::{Properties, PropertyOrder};
pub(super) use string::Spelling;

/// Matches the white space between two of JSON's tokens. With no bound, a weak model never ends.
const JSON_SPACE: &str = r"[ \t]{0,2}((\r?\n){1,2}[ \t]{0,32})?";

/// Writes the rules for the subschemas of one document.
pub(super) struct SchemaCompiler<'a, 'l> {
    pub lark: &'l mut Lark,
    resolver: Resolver<'a>,
    order: PropertyOrder,
    notation: Notation,
    /// The rule for each set of subschemas, by their sorted addresses. It is `None` if no value satisfies them all.
    rules: HashMap<Vec<*const Json>, Option<String>>,
}

/// The rule for the values that a schema allows.
pub(super) fn compile(lark: &mut Lark, schema: &Json, order: PropertyOrder, notation: Notation) -> Result<String> {
    SchemaCompiler::new(lark, schema, order, notation).value(&[schema])?.ok_or_else(unsatisfiable)
}

/// The rule for a call's arguments as literals. `schema` is that of an object.
pub(super) fn compile_literal_arguments(lark: &mut Lark, schema: &Json, literals: &'static Literals) -> Result<String> {
    let notation = Notation::Literals(literals);
    if !literals.are_keyword_arguments {
        return compile(lark, schema, PropertyOrder::Any, notation);
    }
    let mut compiler = SchemaCompiler::new(lark, schema, PropertyOrder::Any, notation);
    let mut alternatives = Vec::new();
    for branch in compiler.branches(&[schema])? {
        compiler.note_unenforced(&branch, &["enum", "const"]);
        alternatives.extend(compiler.object(&branch, ObjectMarks::KEYWORD_ARGUMENTS)?);
    }
    ensure!(!alternatives.is_empty(), unsatisfiable());
    Ok(lark.rule(&alternatives))
}

pub(super) fn unsatisfiable() -> Error {
    Error::new("no value satisfies the schema; check its `type`, `enum`, `minimum` and other bounds")
}

impl<'a, 'l> SchemaCompiler<'a, 'l> {
    pub fn new(lark: &'l mut Lark, root: &'a Json, order: PropertyOrder, notation: Notation) -> Self {
        let notation = match notation {
            Notation::Json if lark.is_canonical => Notation::CanonicalJson,
            other => other,
        };
        Self { lark, resolver: Resolver::new(root), order, notation, rules: HashMap::new() }
    }

    /// Records those of the keywords that the branch has as not enforced.
    pub fn note_unenforced(&mut self, branch: &Branch<'a>, keywords: &[&'static str]) {
        self.lark.unenforced.extend(keywords.iter().copied().filter(|keyword| branch.has(keyword)));
    }

    /// Resolves the subschemas, and records in the grammar the keywords that this loses.
    pub fn branches(&mut self, schemas: &[&'a Json]) -> Result<Vec<Branch<'a>>> {
        let branches = self.resolver.branches(schemas)?;
        self.lark.unenforced.append(&mut self.resolver.unenforced);
        Ok(branches)
    }

    /// The rule for the values that satisfy all of `schemas`, if there are any.
    fn value(&mut self, schemas: &[&'a Json]) -> Result<Option<String>> {
        let mut key: Vec<*const Json> = schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect();
        key.sort_unstable();
        key.dedup();
        if let Some(rule) = self.rules.get(&key) {
            return Ok(rule.clone());
        }
        // The name is known before the rule is written, since a recursive schema refers to it.
        let name = self.lark.new_rule_name();
        self.rules.insert(key.clone(), Some(name.clone()));
        let mut alternatives = Vec::new();
        for branch in self.branches(schemas)? {
            for spelling in self.notation.value_spellings() {
                alternatives.extend(self.string_value(&branch, spelling));
            }
            alternatives.extend(self.non_strings(&branch)?);
        }
        self.lark.define(&name, &alternatives);
        let rule = (!alternatives.is_empty()).then_some(name);
        self.rules.insert(key, rule.clone());
        Ok(rule)
    }

    /// The lexeme for the strings that a branch allows as a value, with their quotes. `None` if there are none.
    fn string_value(&mut self, branch: &Branch<'a>, spelling: Spelling) -> Option<String> {
        match spelling {
            Spelling::Quoted(Quote::Python(quote)) if branch.allows_any_string() => {
                Some(self.lark.regex(&string::any_python_value(quote)))
            }
            _ => self.strings(branch, spelling).map(|strings| self.lark.terminal(&spelling.quoted(strings))),
        }
    }

    /// The strings that a branch allows, without their quotes. `None` if there are none.
    pub fn strings(&mut self, branch: &Branch<'a>, spelling: Spelling) -> Option<RegexAst> {
        if branch.allows(Type::String) { spelling.strings(branch, &mut self.lark.unenforced) } else { None }
    }

    /// The Lark expressions for a branch's values that are not strings.
    pub fn non_strings(&mut self, branch: &Branch<'a>) -> Result<Vec<String>> {
        self.lark.check_limits()?;
        let numbers = NumberRange::new(branch);
        if let Some(constants) = branch.constants() {
            return Ok(self.non_string_constants(&constants, &numbers));
        }
        let mut alternatives = Vec::new();
        if branch.allows(Type::Null) {
            alternatives.push(self.constant(&Json::Null));
        }
        if branch.allows(Type::Boolean) {
            let words = [true, false].map(|flag| self.notation.word_pattern(&flag.into()));
            alternatives.push(self.lark.regex(&words.join("|")));
        }
        // Integers are allowed wherever any numbers are.
        if branch.allows(Type::Integer) {
            if branch.keyword("multipleOf").count() > 1 {
                self.lark.unenforced.insert("multipleOf");
            }
            alternatives.extend(numbers.expression(self.lark));
        }
        if branch.allows(Type::Array) {
            alternatives.extend(self.array(branch)?);
        }
        if branch.allows(Type::Object) {
            alternatives.extend(self.object(branch, ObjectMarks::BRACES)?);
        }
        Ok(alternatives)
    }

    /// The expressions for the values of an `enum` or a `const`, but for strings, and numbers out of `range`.
    fn non_string_constants(&mut self, constants: &[&Json], range: &NumberRange) -> Vec<String> {
        let mut numbers = Vec::new();
        for constant in constants.iter().filter_map(|constant| constant.as_number()) {
            if constant.as_f64().is_none_or(|value| range.contains(value)) {
                numbers.push(number::constant(constant, self.lark));
            }
        }
        // The numbers are one lexeme, since the lexer follows each lexeme on its own.
        let numbers = (!numbers.is_empty()).then(|| self.lark.terminal(&RegexAst::Or(numbers)));
        let others = constants.iter().filter(|constant| !constant.is_string() && !constant.is_number());
        others.map(|constant| self.constant(constant)).chain(numbers).collect()
    }

    /// The expression for one value. An object's keys keep their order.
    fn constant(&mut self, value: &Json) -> String {
        match value {
            Json::Null | Json::Bool(_) => self.lark.regex(&self.notation.word_pattern(value)),
            Json::Number(number) => self.lark.terminal(&number::constant(number, self.lark)),
            Json::String(text) => self.string_constant(text, self.notation.value_spellings()),
            Json::Array(items) => {
                let items: Vec<String> = items.iter().map(|item| self.constant(item)).collect();
                let body = self.comma_separated(&items);
                self.bracketed('[', &body, ']')
            }
            Json::Object(fields) => {
                let colon = self.punctuation(':');
                let mut members = Vec::new();
                for (key, value) in fields {
                    members.push(format!("{} {colon} {}", self.key_constant(key), self.constant(value)));
                }
                let body = self.comma_separated(&members);
                self.bracketed('{', &body, '}')
            }
        }
    }

    /// The terminal for one string in any of the spellings, with its quotes.
    fn string_constant(&mut self, text: &str, spellings: Vec<Spelling>) -> String {
        let spelled = spellings.into_iter().map(|spelling| spelling.quoted(spelling.literal(text)));
        self.lark.terminal(&RegexAst::Or(spelled.collect()))
    }

    fn key_constant(&mut self, name: &str) -> String {
        self.string_constant(name, self.notation.key_spellings())
    }

    fn comma_separated(&mut self, expressions: &[String]) -> String {
        expressions.join(&format!(" {} ", self.punctuation(',')))
    }

    fn bracketed(&mut self, open: char, body: &str, close: char) -> String {
        format!("{} {body} {}", self.punctuation(open), self.punctuation(close))
    }

    /// The terminal for a bracket, a comma or a colon, with the white space that belongs to it.
    fn punctuation(&mut self, mark: char) -> String {
        self.lark.regex(&match mark {
            '[' | '{' | '(' => format!(r"\{mark}{JSON_SPACE}"),
            ']' | '}' | ')' => format!(r"{JSON_SPACE}\{mark}"),
            _ => format!("{JSON_SPACE}{mark}{JSON_SPACE}"),
        })
    }
}
