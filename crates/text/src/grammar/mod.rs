//! Constraints and tools as grammars, which llguidance turns into a mask for each token.

mod calls;
mod gbnf;
mod guide;
mod json;
mod lark;
mod matcher;
mod xml;

use std::{sync::Arc, thread};

use llguidance::{
    Logger, ParserFactory,
    api::{GrammarInit, ParserLimits, TopLevelGrammar},
    regex_to_lark,
    toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value as Json;

use crate::{Error, Result, Tokenizer, brief, schema, syntax::MARKERS};
pub(crate) use guide::Guide;
use json::{Order, Spelling};
use lark::Lark;
use matcher::Matcher;

/// Of a regular expression or a grammar.
const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// llguidance recurses along references and rules. This holds the longest chain that the limits of size allow; only
/// the pages that are used take memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Longer tokens are never picked under a grammar; the trie cannot hold those of any length.
const MAX_TOKEN_BYTES: usize = 512;

/// Masks are made on the thread that serves every request, and a user's grammar can be ambiguous without bound.
const LIMITS: ParserLimits = ParserLimits {
    max_items_in_row: 2_000,
    initial_lexer_fuel: 1_000_000,
    step_lexer_fuel: 200_000,
    step_max_items: 50_000,
    max_lexer_states: 50_000,
    max_grammar_size: 500_000,
    precompute_large_lexemes: true,
    verbose_errors: false,
};
/// The work for a token under a schema grows with the schema's size alone, which has its own limit. These are above what
/// the largest needs, so that no answer fails halfway.
const SCHEMA_LIMITS: ParserLimits =
    ParserLimits { max_items_in_row: 200_000, step_lexer_fuel: 50_000_000, step_max_items: 20_000_000, ..LIMITS };

/// What an answer's content must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    Schema(Json),
    Regex(String),
    /// In Lark's syntax or in GBNF.
    Grammar(String),
}

impl Constraint {
    /// A schema is written with `lark`.
    fn compile(&self, tokenizer: &Tokenizer, lark: &mut Lark) -> Result<Matcher> {
        if let Self::Regex(text) | Self::Grammar(text) = self {
            ensure!(text.len() <= MAX_GRAMMAR_BYTES, "the constraint is over {} KiB", MAX_GRAMMAR_BYTES >> 10);
            ensure!(!text.is_empty(), "the constraint is empty");
        }
        match self {
            Self::Schema(schema) => {
                let start = answer_schema(lark, schema)?;
                compile_own(tokenizer, "the schema", lark, &start)
            }
            Self::Regex(pattern) => {
                check_regex(pattern)?;
                let grammar = format!("start: /{}/", regex_to_lark(pattern, "dw"));
                compile(tokenizer, "the regex", TopLevelGrammar::from_lark(grammar), LIMITS)
            }
            Self::Grammar(text) if gbnf::is_gbnf(text) => {
                compile(tokenizer, "the grammar", gbnf::translate(text)?, LIMITS)
            }
            Self::Grammar(text) => compile(tokenizer, "the grammar", TopLevelGrammar::from_lark(text.clone()), LIMITS),
        }
    }
}

/// The rule for content that is held to a schema.
fn answer_schema(lark: &mut Lark, schema: &Json) -> Result<String> {
    ensure!(schema.is_object() || schema == true, "the schema must be a JSON object");
    schema::size(schema)?;
    schema::check_well_formed(schema)?;
    json::compile(lark, schema, Order::Listed, Spelling::Json)
}

fn check_regex(pattern: &str) -> Result<()> {
    let why = match regex_syntax::parse(pattern) {
        Ok(_) => return Ok(()),
        Err(regex_syntax::Error::Parse(error)) => error.kind().to_string(),
        Err(regex_syntax::Error::Translate(error)) => error.kind().to_string(),
        Err(other) => brief(other),
    };
    Err(Error::new(format!("the regex is unusable: {why}")))
}

/// Runs `compile` on a stack that is deep enough.
pub(crate) fn with_deep_stack<T: Send>(compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
        let thread =
            thread.map_err(|error| Error::new(format!("no thread could be started to compile a grammar: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(Error::new("the grammar's compiler failed; simplify the grammar")))
    })
}

/// Compiles a grammar that was written here, from schemas and markers.
fn compile_own(tokenizer: &Tokenizer, name: &str, lark: &Lark, start: &str) -> Result<Matcher> {
    lark.check_limits()?;
    let matcher = compile(tokenizer, name, lark.finish(start), SCHEMA_LIMITS)?;
    lark.check_limits().map(|()| matcher)
}

/// Also finds the first mask, so that a grammar that allows nothing, or costs too much at once, is refused here.
fn compile(tokenizer: &Tokenizer, name: &str, grammar: TopLevelGrammar, limits: ParserLimits) -> Result<Matcher> {
    let factory = tokenizer.trie.get_or_init(|| factory(tokenizer)).as_ref().map_err(|why| Error::new(why.clone()))?;
    let (grammar, capabilities) = (GrammarInit::Serialized(grammar), InferenceCapabilities::default());
    let parser = factory.create_parser_from_init_ext(grammar, Logger::new(0, 0), capabilities, limits);
    let mut matcher = llguidance::Matcher::new(parser);
    matcher
        .compute_mask_or_eos()
        .map_err(|error| Error::new(format!("{name} cannot be enforced: {}", reason(error))))?;
    Ok(Matcher::new(matcher))
}

/// An error of llguidance, in one line.
fn reason(error: impl ToString) -> String {
    let text = error.to_string();
    // It asserts this limit, where it checks its others.
    if text.contains("grammar.symbols.len()") {
        return "it has over 65,000 symbols".into();
    }
    let text =
        ["<non-verbose/>", "<backtrace>"].iter().fold(&*text, |text, tail| text.split(tail).next().unwrap_or(text));
    brief(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let ids = 0..tokenizer.vocab_size() as u32;
    let ends: Vec<u32> = ids.clone().filter(|&id| tokenizer.is_eos(id)).collect();
    let first = *ends.first().ok_or("the model has no end-of-text token, which tools and constraints need")?;
    let word = |id| {
        let bytes = tokenizer.bytes(id);
        let is_marker = || MARKERS.iter().any(|marker| marker.as_bytes() == bytes);
        if bytes.len() > MAX_TOKEN_BYTES || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
            Vec::new()
        } else if tokenizer.is_eos(id) || tokenizer.is_control(id) && !is_marker() {
            [&[TokTrie::SPECIAL_TOKEN_MARKER], &*bytes].concat()
        } else {
            bytes
        }
    };
    let trie = TokTrie::from(&TokRxInfo::new(ids.end, first), &ids.map(word).collect::<Vec<_>>());
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
    ParserFactory::new_simple(&environment).map_err(reason)
}
