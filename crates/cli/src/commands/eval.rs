//! `lowbeam eval`: perplexity as llama-perplexity defines it, so that the figures compare, and the KL divergence from
//! an original model.
//!
//! The text is cut into windows that each start from an empty context, and the second half of each is scored.

use crate::{
    args::{LoadArgs, MODEL_HELP, SKILL_HELP},
    terminal::{input::read_file, output::print_json, progress::counting_bar, table::Table},
};
use anyhow::{Result, bail, ensure};
use lowbeam::{Draft, Model, internal::Softmax};
use std::{iter, path::PathBuf};

const WINDOW_TOKENS: usize = 512;
/// The first position whose prediction is scored. The last has no next token, which leaves 255 in each window.
const FIRST_SCORED: usize = WINDOW_TOKENS / 2;

#[derive(clap::Args)]
pub struct EvalArgs {
    #[arg(value_name = "MODEL", required = true, help = format!("{MODEL_HELP}. Several are scored side by side"))]
    models: Vec<PathBuf>,
    /// The text to score; - is standard input
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The original to compare with. It loads as it is: --codec, --cache-bits and --skill do not apply to it
    #[arg(long, value_name = "MODEL")]
    against: Option<PathBuf>,
    /// Score only the first so many windows of 512 tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    windows: Option<u32>,
    /// Print JSON, a line for each model
    #[arg(long)]
    json: bool,
    #[arg(long, value_name = "NAME_OR_PATH", help = SKILL_HELP)]
    skill: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
}

/// One model's result. Its fields are the keys of the JSON output, and the optional ones need `--against`.
#[derive(serde::Serialize)]
struct EvalReport {
    perplexity: f64,
    /// The mean KL(original ‖ model) in nats.
    kl: Option<f64>,
    /// The share of positions at which both have the same top token.
    top1_agreement: Option<f64>,
    /// The number of tokens that were scored.
    tokens: usize,
    against_perplexity: Option<f64>,
}

pub fn main(mut args: EvalArgs) -> Result<()> {
    args.load.draft = Some(Draft::Off);
    let text = read_file(&args.text)?;
    let mut models = Vec::new();
    for source in &args.models {
        models.push(args.load.load(source)?.with_skill(args.skill.as_deref())?);
    }
    let unquantised = LoadArgs { codec: None, cache_bits: None, ..args.load };
    let original = args.against.map(|source| unquantised.load(&source)).transpose()?;

    let ids = encode(&models[0], &text)?;
    for other in models[1..].iter().chain(&original) {
        let is_same = encode(other, &text)? == ids;
        ensure!(is_same, "the models split the text into different tokens, so their predictions do not compare");
    }
    ensure!(
        ids.len() >= WINDOW_TOKENS,
        "{} has {} tokens, but one window takes {WINDOW_TOKENS}; give a longer text",
        args.text.display(),
        ids.len()
    );
    let mut windows = cut_into_windows(&ids, models[0].tokenizer()?.bos());
    if let Some(count) = args.windows {
        windows.truncate(count as usize);
    }

    let scored: Vec<&Model> = models.iter().map(|model| &**model).collect();
    let reports = score(&scored, original.as_deref(), &windows)?;
    if !args.json {
        return print_table(&args.models, &reports);
    }
    for report in &reports {
        print_json(report)?;
    }
    Ok(())
}

/// The text's tokens, after BOS if the model wants one. Nothing in the text is a control token.
fn encode(model: &Model, text: &str) -> Result<Vec<u32>> {
    let tokenizer = model.tokenizer()?;
    let plain = tokenizer.encode_plain(text.strip_suffix('\n').unwrap_or(text))?;
    Ok(tokenizer.bos().into_iter().chain(plain).collect())
}

/// Cuts the tokens into whole windows. If the model uses BOS, that replaces the first token of each.
fn cut_into_windows(ids: &[u32], bos: Option<u32>) -> Vec<[u32; WINDOW_TOKENS]> {
    let (windows, _rest) = ids.as_chunks();
    let mut windows = windows.to_vec();
    if let Some(bos) = bos {
        for window in &mut windows {
            window[0] = bos;
        }
    }
    windows
}

/// Scores each model on the windows. The original runs once on each window, for all of them.
fn score(models: &[&Model], original: Option<&Model>, windows: &[[u32; WINDOW_TOKENS]]) -> Result<Vec<EvalReport>> {
    let bar = counting_bar("scoring", windows.len(), "windows");
    let mut totals: Vec<Totals> = models.iter().map(|_| Totals::default()).collect();
    for window in windows {
        let expected: Option<Vec<Prediction>> = match original {
            Some(original) => Some(predict(original, window)?.collect::<Result<_>>()?),
            None => None,
        };
        for (model, totals) in models.iter().zip(&mut totals) {
            for (position, prediction) in predict(model, window)?.enumerate() {
                totals.add(&prediction?, expected.as_ref().map(|expected| &expected[position]))?;
            }
        }
        bar.inc(1);
    }
    Ok(totals.iter().map(Totals::report).collect())
}

/// What a model expects at one position.
struct Prediction {
    softmax: Softmax,
    /// The negative log-likelihood (NLL) of the token that does follow, in nats.
    nll: f64,
}

/// The model's predictions at the scored positions of a window.
fn predict<'a>(model: &'a Model, window: &'a [u32]) -> Result<impl Iterator<Item = Result<Prediction>> + 'a> {
    let next_tokens = &window[FIRST_SCORED + 1..];
    let rows = model.logits(window, FIRST_SCORED)?;
    Ok(next_tokens.iter().zip(rows).map(|(&next_token, logits)| Prediction::new(logits?, next_token)))
}

impl Prediction {
    fn new(logits: Vec<f32>, next_token: u32) -> Result<Self> {
        let Some(&logit) = logits.get(next_token as usize) else {
            bail!("the text has token {next_token}, but the model scores only {}", logits.len());
        };
        let softmax = Softmax::new(logits);
        Ok(Self { nll: softmax.log_sum_exp - f64::from(logit), softmax })
    }
}

/// One model's sums over the tokens scored so far.
#[derive(Default)]
struct Totals {
    tokens: usize,
    nll: f64,
    /// There is none without `--against`.
    comparison: Option<Comparison>,
}

/// The sums that compare a model with the original.
#[derive(Default)]
struct Comparison {
    original_nll: f64,
    kl: f64,
    same_top_token: usize,
}

impl Totals {
    fn add(&mut self, prediction: &Prediction, original: Option<&Prediction>) -> Result<()> {
        self.tokens += 1;
        self.nll += prediction.nll;

        let Some(original) = original else { return Ok(()) };
        let vocabulary = prediction.softmax.logits.len();
        let original_vocabulary = original.softmax.logits.len();
        ensure!(vocabulary == original_vocabulary, "the models score {vocabulary} and {original_vocabulary} tokens");
        let comparison = self.comparison.get_or_insert_default();
        comparison.original_nll += original.nll;
        comparison.kl += original.softmax.kl_divergence(&prediction.softmax);
        if prediction.softmax.top_token == original.softmax.top_token {
            comparison.same_top_token += 1;
        }
        Ok(())
    }

    fn report(&self) -> EvalReport {
        let mean = |sum: f64| sum / self.tokens as f64;
        let comparison = self.comparison.as_ref();
        EvalReport {
            perplexity: mean(self.nll).exp(),
            // Rounding can take the divergence of nearly equal models just below 0.
            kl: comparison.map(|sums| mean(sums.kl).max(0.0)),
            top1_agreement: comparison.map(|sums| mean(sums.same_top_token as f64)),
            tokens: self.tokens,
            against_perplexity: comparison.map(|sums| mean(sums.original_nll).exp()),
        }
    }
}

/// Prints a column for each model, and a row for each figure that they have.
fn print_table(sources: &[PathBuf], reports: &[EvalReport]) -> Result<()> {
    let mut table = Table::new();
    if sources.len() > 1 {
        let names = sources.iter().map(|source| source.display().to_string());
        table.push(iter::once(String::new()).chain(names));
    }
    let mut add_row = |name: &str, cell: fn(&EvalReport) -> Option<String>| {
        if let Some(cells) = reports.iter().map(cell).collect::<Option<Vec<_>>>() {
            table.push(iter::once(name.to_owned()).chain(cells));
        }
    };
    add_row("perplexity", |report| Some(format!("{:.3}", report.perplexity)));
    add_row("the original's", |report| Some(format!("{:.3}", report.against_perplexity?)));
    add_row("KL divergence", |report| Some(format!("{:.5}", report.kl?)));
    add_row("same top token", |report| Some(format!("{:.1}%", 100.0 * report.top1_agreement?)));
    add_row("tokens scored", |report| Some(report.tokens.to_string()));
    table.print()
}
