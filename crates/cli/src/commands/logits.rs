//! `lowbeam logits`: prints what a model computes for some token ids, to check a port against its source.

use crate::{
    args::{LoadArgs, MODEL_HELP, SKILL_HELP},
    terminal::output::print_json,
};
use anyhow::{Result, ensure};
use lowbeam::{GenerateOptions, internal::Softmax};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct LogitsArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Token ids, such as 1,2,3
    #[arg(long, required = true, value_parser = parse_ids)]
    ids: TokenIds,
    /// Also generate so many greedy tokens, without stopping at the end of text
    #[arg(short = 'n', long, value_name = "TOKENS", default_value_t = 0)]
    new_tokens: usize,
    /// Changes nothing: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
    #[arg(long, value_name = "NAME_OR_PATH", help = SKILL_HELP)]
    skill: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
}

/// The value of `--ids`. Clap would take a bare `Vec` for a flag that is repeated.
#[derive(Clone)]
struct TokenIds(Vec<u32>);

/// Parses ids with commas or spaces between them, which includes a list as Python or JSON prints it.
fn parse_ids(text: &str) -> Result<TokenIds, String> {
    let is_separator = |character: char| character.is_whitespace() || ",[]".contains(character);
    let mut ids = Vec::new();
    for word in text.split(is_separator).filter(|word| !word.is_empty()) {
        ids.push(word.parse().map_err(|_| format!("{word:?} is not a token id"))?);
    }
    if ids.is_empty() { Err("give at least one token id".into()) } else { Ok(TokenIds(ids)) }
}

/// Its fields are the keys of the JSON output.
#[derive(Default, serde::Serialize)]
struct LogitsReport {
    /// The likeliest next token at each position.
    top1: Vec<usize>,
    /// log Σ exp(logit) at each position.
    logsumexp: Vec<f32>,
    /// All logits of the last position.
    last_logits: Vec<f32>,
    /// The greedy continuation that `-n` asks for.
    greedy_ids: Vec<u32>,
}

pub fn main(args: LogitsArgs) -> Result<()> {
    let model = args.load.load(&args.model)?.with_skill(args.skill.as_deref())?;
    let ids = &args.ids.0;
    let new_tokens = args.new_tokens;
    // This refuses more ids than the context holds, so the subtraction below cannot overflow.
    let rows = model.logits(ids, 0)?;
    let context = model.context();
    // The last new token is not fed back, and so takes no position.
    ensure!(
        new_tokens <= context - ids.len() + 1,
        "{} ids and {new_tokens} new tokens do not fit the context of {context}; lower -n or raise --context",
        ids.len()
    );

    let mut report = LogitsReport::default();
    for row in rows {
        let softmax = Softmax::new(row?);
        report.top1.push(softmax.top_token);
        report.logsumexp.push(softmax.log_sum_exp as f32);
        report.last_logits = softmax.logits;
    }
    if new_tokens > 0 {
        let options = GenerateOptions::greedy().max_tokens(new_tokens).ignore_eos(true);
        let mut continuation = model.complete_ids(ids, &options)?;
        // Only the tokens are wanted, but they are whole only once the text has ended.
        continuation.text()?;
        report.greedy_ids = continuation.tokens().to_vec();
    }
    print_json(&report)
}
