use crate::{load, output::print_json};
use anyhow::{Result, ensure};
use lowbeam::GenerateOptions;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP)]
    model: PathBuf,
    /// Token ids, such as 1,2,3
    #[arg(long, required = true, value_parser = parse_ids)]
    ids: Ids,
    /// Also generate so many greedy tokens, without stopping at the end of text
    #[arg(short = 'n', long, value_name = "TOKENS", default_value_t = 0)]
    new_tokens: usize,
    /// Changes nothing: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
    #[arg(long, value_name = "NAME_OR_PATH", help = load::SKILL_HELP)]
    skill: Option<PathBuf>,
    #[command(flatten)]
    load: load::Options,
}

#[derive(Clone)]
struct Ids(Vec<u32>);

/// Also takes a list as Python or JSON prints it.
fn parse_ids(text: &str) -> Result<Ids, String> {
    let words = text.split(|c: char| c.is_whitespace() || ",[]".contains(c)).filter(|word| !word.is_empty());
    let ids: Vec<u32> =
        words.map(|word| word.parse().map_err(|_| format!("{word:?} is not a token id"))).collect::<Result<_, _>>()?;
    if ids.is_empty() { Err("give at least one token id".into()) } else { Ok(Ids(ids)) }
}

#[derive(Default, serde::Serialize)]
struct Report {
    top1: Vec<usize>,
    logsumexp: Vec<f32>,
    last_logits: Vec<f32>,
    greedy_ids: Vec<u32>,
}

pub fn main(args: Args) -> Result<()> {
    let (model, ids, count) =
        (args.load.load(&args.model)?.with_skill(args.skill.as_deref())?, &args.ids.0, args.new_tokens);
    let rows = model.logits(ids, 0)?;
    let (given, context) = (ids.len(), model.context());
    let fits = count <= context - given + 1;
    ensure!(
        fits,
        "{given} ids and {count} new tokens do not fit the context of {context}; lower -n or raise --context"
    );
    let mut report = Report::default();
    for row in rows {
        report.last_logits = row?;
        let (top, log_sum) = summarise(&report.last_logits);
        report.top1.push(top);
        report.logsumexp.push(log_sum as f32);
    }
    if count > 0 {
        let mut greedy = model.complete_ids(ids, &GenerateOptions::greedy().max_tokens(count).ignore_eos(true))?;
        greedy.text()?;
        report.greedy_ids = greedy.tokens().to_vec();
    }
    print_json(&report)
}

/// The first of the best tokens, and log Σ exp(logits).
pub fn summarise(logits: &[f32]) -> (usize, f64) {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
    (logits.iter().position(|&logit| logit == max).unwrap_or(0), f64::from(max) + sum.ln())
}
