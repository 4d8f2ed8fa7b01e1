//! Compiling a grammar with llguidance, for a tokenizer's vocabulary and within limits of work.

use std::{sync::Arc, thread};

use llguidance::{
    Logger, ParserFactory,
    api::{GrammarInit, ParserLimits, TopLevelGrammar},
    toktrie::{ApproximateTokEnv, InferenceCapabilities, TokEnv, TokRxInfo, TokTrie},
};

use super::{describe_error, lark::Lark, matcher::Matcher};
use crate::{Error, Result, Tokenizer};

/// llguidance recurses along references and rules. This holds the longest chain that the limits of size allow. Only
/// the pages that are used take memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Longer tokens are never sampled under a grammar, since the trie cannot hold tokens of any length.
const MAX_TRIE_TOKEN_BYTES: usize = 512;

/// Masks are made on the thread that serves every request, and a user's grammar can be ambiguous without bound.
const USER_GRAMMAR_LIMITS: ParserLimits = ParserLimits {
    max_items_in_row: 2_000,
    initial_lexer_fuel: 1_000_000,
    step_lexer_fuel: 200_000,
    step_max_items: 50_000,
    max_lexer_states: 50_000,
    max_grammar_size: 500_000,
    precompute_large_lexemes: true,
    verbose_errors: false,
};
/// Under a schema, the work for a token grows only with the schema's size, which has its own limit. These limits are
/// above what the largest schema needs, so that no answer fails halfway.
const GENERATED_GRAMMAR_LIMITS: ParserLimits = ParserLimits {
    max_items_in_row: 200_000,
    step_lexer_fuel: 50_000_000,
    step_max_items: 20_000_000,
    ..USER_GRAMMAR_LIMITS
};

/// Runs `work` on a thread whose stack is deep enough for llguidance and for validation. A panic becomes an error.
pub(crate) fn with_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new()
            .stack_size(COMPILER_STACK_BYTES)
            .spawn_scoped(scope, work)
            .map_err(|error| Error::new(format!("no thread could be started to compile a grammar: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(Error::new("the grammar's compiler failed; simplify the grammar")))
    })
}

/// Compiles a grammar or a regular expression that a user wrote. `subject` names it in errors.
pub(super) fn compile_user_grammar(tokenizer: &Tokenizer, subject: &str, grammar: TopLevelGrammar) -> Result<Matcher> {
    compile(tokenizer, subject, grammar, USER_GRAMMAR_LIMITS)
}

/// Compiles a grammar that lowbeam generated from schemas and markers. `start` is the expression for a whole text.
pub(super) fn compile_generated(tokenizer: &Tokenizer, subject: &str, lark: &Lark, start: &str) -> Result<Matcher> {
    lark.check_limits()?;
    let matcher = compile(tokenizer, subject, lark.to_grammar(start), GENERATED_GRAMMAR_LIMITS)?;
    lark.check_limits()?;
    Ok(matcher)
}

fn compile(tokenizer: &Tokenizer, subject: &str, grammar: TopLevelGrammar, limits: ParserLimits) -> Result<Matcher> {
    let factory = tokenizer.parser_factory.get_or_init(|| build_parser_factory(tokenizer));
    let factory = factory.as_ref().map_err(Error::new)?;
    let silent = Logger::new(0, 0);
    let capabilities = InferenceCapabilities::default();
    let parser = factory.create_parser_from_init_ext(GrammarInit::Serialized(grammar), silent, capabilities, limits);
    let mut matcher = llguidance::Matcher::new(parser);
    // Computing the first mask refuses a grammar that allows nothing, or that costs too much at once.
    if let Err(error) = matcher.compute_mask_or_eos() {
        return Err(Error::new(format!("{subject} cannot be enforced: {}", describe_error(error))));
    }
    Ok(Matcher::new(matcher))
}

/// Builds the trie of the vocabulary.
fn build_parser_factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    let vocab_size = tokenizer.vocab_size() as u32;
    let eos_ids: Vec<u32> = (0..vocab_size).filter(|&id| tokenizer.is_eos(id)).collect();
    let first_eos = *eos_ids.first().ok_or("the model has no end-of-text token, which tools and constraints need")?;
    let tokens: Vec<Vec<u8>> = (0..vocab_size).map(|id| trie_bytes(tokenizer, id)).collect();
    let trie = TokTrie::from(&TokRxInfo::new(vocab_size, first_eos), &tokens).with_eos_tokens(&eos_ids);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    ParserFactory::new_simple(&environment).map_err(describe_error)
}

/// A token as the trie holds it. No mask allows an empty one, and no text of a grammar matches a special one. A marker
/// is ordinary text even if it is a control token, so that a grammar may take it whole or spelled out.
fn trie_bytes(tokenizer: &Tokenizer, id: u32) -> Vec<u8> {
    let bytes = tokenizer.bytes(id);
    if bytes.len() > MAX_TRIE_TOKEN_BYTES || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
        return Vec::new();
    }
    let is_marker = || tokenizer.answer_markers.iter().any(|marker| marker.as_bytes() == bytes);
    let is_special = tokenizer.is_eos(id) || (tokenizer.is_control(id) && !is_marker());
    if is_special { [&[TokTrie::SPECIAL_TOKEN_MARKER], &*bytes].concat() } else { bytes }
}
