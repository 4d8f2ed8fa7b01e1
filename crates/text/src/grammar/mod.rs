//! Constraints and tools as grammars, which llguidance turns into a mask for each token.

mod calls;
mod guide;
pub(crate) mod schema;
pub(crate) mod xml;

use std::{collections::HashMap, sync::Arc, thread};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, ParserLimits, TopLevelGrammar},
    regex_to_lark,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value as Json;

use crate::{Error, Result, Tokenizer, brief, syntax::MARKERS};
pub(crate) use guide::Guide;

/// Of a regular expression or a Lark grammar.
const MAX_GRAMMAR_BYTES: usize = 64 << 10;
/// Of all the schemas in one grammar, where definitions may be repeated.
const MAX_TOTAL_BYTES: usize = 4 << 20;
/// llguidance recurses along references and rules. This holds the longest chain that the limits of size allow; only
/// the pages that are used take memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Longer tokens are never picked under a grammar; the trie cannot hold those of any length.
const MAX_TOKEN_BYTES: usize = 512;

/// What an answer's content must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    Schema(Json),
    Regex(String),
    Lark(String),
}

impl Constraint {
    /// Its name in errors, and its grammar.
    fn grammar(&self) -> Result<(&'static str, TopLevelGrammar)> {
        let fits = |text: &str| {
            ensure!(text.len() <= MAX_GRAMMAR_BYTES, "the constraint is over {} KiB", MAX_GRAMMAR_BYTES >> 10);
            ensure!(!text.is_empty(), "the constraint is empty");
            Ok(())
        };
        Ok(match self {
            Self::Schema(schema) => ("the schema", TopLevelGrammar::from_json_schema(schema::prepare(schema)?)),
            Self::Regex(pattern) => {
                fits(pattern)?;
                schema::check_regex(pattern).map_err(|why| Error(format!("the regex is unusable: {why}")))?;
                ("the regex", TopLevelGrammar::from_lark(format!("start: /{}/", regex_to_lark(pattern, "dw"))))
            }
            Self::Lark(text) => {
                fits(text)?;
                let is_gbnf = |line: &str| line.split_once("::=").is_some_and(|(name, _)| name.trim() == "root");
                ensure!(!text.lines().any(is_gbnf), "the grammar is GBNF; write it in Lark's syntax, as `start: …`");
                ("the grammar", TopLevelGrammar::from_lark(text.clone()))
            }
        })
    }
}

/// A Lark grammar as it is written, with the JSON schemas that it refers to.
#[derive(Default)]
struct Lark {
    text: String,
    schemas: Vec<Json>,
    /// Each schema's index, by its text.
    known: HashMap<String, usize>,
    schema_bytes: usize,
    terminals: usize,
}

impl Lark {
    fn new() -> Self {
        Self { text: "ANY: /(?s:.*)/\nTEXT: /(?s:.+)/\n".into(), ..Self::default() }
    }

    /// The name of a new terminal. The lexer never goes back, so what it cannot cut at once must be one.
    fn terminal(&mut self, expression: &str) -> String {
        self.terminals += 1;
        self.text += &format!("T_{}: {expression}\n", self.terminals);
        format!("T_{}", self.terminals)
    }

    /// A reference to the schema.
    fn schema(&mut self, schema: &Json) -> Result<String> {
        self.schema_bytes += schema::size(schema)?;
        ensure!(self.schema_bytes <= MAX_TOTAL_BYTES, "the schemas expand to over {} MiB", MAX_TOTAL_BYTES >> 20);
        let at = *self.known.entry(schema.to_string()).or_insert(self.schemas.len());
        if at == self.schemas.len() {
            self.schemas.push(schema::prepare(schema)?);
        }
        Ok(format!("@schema_{at}"))
    }

    fn finish(self) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(self.text);
        grammar.grammars.extend(self.schemas.into_iter().enumerate().map(|(at, schema)| GrammarWithLexer {
            name: Some(format!("schema_{at}")),
            ..GrammarWithLexer::from_json_schema(schema)
        }));
        grammar
    }
}

/// A Lark literal.
fn quote(text: &str) -> String {
    Json::from(text).to_string()
}

/// Runs `compile` on a stack that is deep enough.
fn with_deep_stack<T: Send>(compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
        let thread =
            thread.map_err(|error| Error(format!("no thread could be started to compile a grammar: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(Error("the grammar's compiler failed; simplify the grammar".into())))
    })
}

/// Also finds the first mask, so that a grammar that allows nothing, or costs too much at once, is refused here.
fn compile(tokenizer: &Tokenizer, name: &str, grammar: TopLevelGrammar) -> Result<Matcher> {
    let factory = tokenizer.trie.get_or_init(|| factory(tokenizer)).as_ref().map_err(|why| Error(why.clone()))?;
    let mut matcher = Matcher::new(factory.create_parser(grammar));
    matcher.compute_mask_or_eos().map_err(|error| Error(format!("{name} cannot be enforced: {}", reason(error))))?;
    Ok(matcher)
}

/// An error of llguidance, in one line.
fn reason(error: impl ToString) -> String {
    let text = error.to_string();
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
    let mut factory = ParserFactory::new_simple(&environment).map_err(reason)?;
    // Masks are made on the thread that serves every request.
    *factory.quiet().limits_mut() = ParserLimits {
        max_items_in_row: 2_000,
        initial_lexer_fuel: 1_000_000,
        step_lexer_fuel: 200_000,
        step_max_items: 50_000,
        max_lexer_states: 50_000,
        max_grammar_size: 500_000,
        precompute_large_lexemes: true,
        verbose_errors: false,
    };
    Ok(factory)
}
