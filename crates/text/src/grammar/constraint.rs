//! The constraints that a request may put on an answer's content.

use llguidance::{api::TopLevelGrammar, regex_to_lark};
use lowbeam_error::ensure;
use serde_json::Value as Json;

use super::{
    compile::{compile_generated, compile_user_grammar},
    gbnf,
    json::{self, Notation, PropertyOrder},
    lark::{ASCII_CLASSES, Lark},
    matcher::Matcher,
};
use crate::{Error, Result, Tokenizer, excerpt, schema};

/// The limit on a regular expression or a grammar.
const MAX_GRAMMAR_BYTES: usize = 64 << 10;

/// What an answer's content must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    /// JSON that fits this JSON schema.
    Schema(Json),
    /// Text that this regular expression matches as a whole.
    Regex(String),
    /// Text of this grammar, which is in Lark or in GBNF.
    Grammar(String),
}

impl Constraint {
    /// Only a schema's rules are written into `lark`.
    pub(super) fn compile(&self, tokenizer: &Tokenizer, lark: &mut Lark) -> Result<Matcher> {
        if let Self::Regex(source) | Self::Grammar(source) = self {
            ensure!(source.len() <= MAX_GRAMMAR_BYTES, "the constraint is over {} KiB", MAX_GRAMMAR_BYTES >> 10);
            ensure!(!source.is_empty(), "the constraint is empty");
        }
        match self {
            Self::Schema(schema) => {
                let start = content_schema_rule(lark, schema)?;
                compile_generated(tokenizer, "the schema", lark, &start)
            }
            Self::Regex(pattern) => {
                check_regex(pattern)?;
                let source = format!("start: /{}/", regex_to_lark(pattern, ASCII_CLASSES));
                compile_user_grammar(tokenizer, "the regex", TopLevelGrammar::from_lark(source))
            }
            Self::Grammar(source) => {
                let grammar = if gbnf::is_gbnf(source) {
                    gbnf::translate(source)?
                } else {
                    TopLevelGrammar::from_lark(source.clone())
                };
                compile_user_grammar(tokenizer, "the grammar", grammar)
            }
        }
    }
}

/// The rule for content that is constrained to a schema.
pub(super) fn content_schema_rule(lark: &mut Lark, schema: &Json) -> Result<String> {
    ensure!(schema.is_object() || schema == true, "the schema must be a JSON object");
    schema::check_size(schema)?;
    schema::check_well_formed(schema)?;
    json::compile(lark, schema, PropertyOrder::AsListed, Notation::Json)
}

/// Parses the pattern here, so that an error speaks of it and not of the Lark that it becomes.
fn check_regex(pattern: &str) -> Result<()> {
    let problem = match regex_syntax::parse(pattern) {
        Ok(_) => return Ok(()),
        Err(regex_syntax::Error::Parse(error)) => error.kind().to_string(),
        Err(regex_syntax::Error::Translate(error)) => error.kind().to_string(),
        Err(other) => excerpt(other),
    };
    Err(Error::new(format!("the regex is unusable: {problem}")))
}
