//! Perplexity as llama-perplexity defines it, so that the figures compare.

use crate::{
    input::read_file,
    load,
    logits::summarise,
    output::{bar, print_json, print_table},
};
use anyhow::{Result, ensure};
use lowbeam::{Draft, Model};
use std::path::PathBuf;

const WINDOW: usize = 512;
/// The first position whose prediction is scored. The last has no next token, which leaves 255 a window.
const FIRST_SCORED: usize = WINDOW / 2;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "MODEL", required = true, help = format!("{}. Several are scored side by side", load::MODEL_HELP))]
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
    #[arg(long, value_name = "NAME_OR_PATH", help = load::SKILL_HELP)]
    skill: Option<PathBuf>,
    #[command(flatten)]
    load: load::Options,
}

#[derive(serde::Serialize)]
struct Report {
    perplexity: f64,
    kl: Option<f64>,
    top1_agreement: Option<f64>,
    tokens: usize,
    against_perplexity: Option<f64>,
}

/// Sums over the scored tokens, in nats.
#[derive(Default)]
struct Sums {
    tokens: usize,
    surprise: f64,
    against_surprise: f64,
    kl: f64,
    agreed: usize,
}

pub fn main(mut args: Args) -> Result<()> {
    args.load.draft = Some(Draft::Off);
    let text = read_file(&args.text)?;
    let models = args
        .models
        .iter()
        .map(|source| args.load.load(source)?.with_skill(args.skill.as_deref()))
        .collect::<Result<Vec<_>>>()?;
    let plain = load::Options { codec: None, cache_bits: None, ..args.load };
    let against = args.against.map(|source| plain.load(&source)).transpose()?;
    let (ids, bos) = encode(&models[0], &text)?;
    for other in models[1..].iter().chain(&against) {
        let same = encode(other, &text)?.0 == ids;
        ensure!(same, "the models split the text into different tokens, so their predictions do not compare");
    }
    let (found, file) = (ids.len(), args.text.display());
    ensure!(found >= WINDOW, "{file} has {found} tokens, but one window takes {WINDOW}; give a longer text");

    let windows = ids.chunks_exact(WINDOW).take(args.windows.map_or(usize::MAX, |count| count as usize));
    let bar = bar("scoring", windows.len() as u64, "{pos} of {len} windows");
    bar.tick();
    let mut sums: Vec<_> = models.iter().map(|_| Sums::default()).collect();
    for window in windows {
        let mut window = window.to_vec();
        window[0] = bos.unwrap_or(window[0]);
        let original = against.as_ref().map(|against| predict(against, &window)?.collect::<Result<Vec<_>>>());
        let original = original.transpose()?.unwrap_or_default();
        models.iter().zip(&mut sums).try_for_each(|(model, sums)| sums.add_window(model, &original, &window))?;
        bar.inc(1);
    }
    drop(bar);

    let reports: Vec<_> = sums.iter().map(|sums| sums.report(against.is_some())).collect();
    if args.json { reports.iter().try_for_each(print_json) } else { print_reports(&args.models, &reports) }
}

fn print_reports(models: &[PathBuf], reports: &[Report]) -> Result<()> {
    let line = |name: &str, cell: fn(&Report) -> Option<String>| -> Option<Vec<String>> {
        [Some(name.into())].into_iter().chain(reports.iter().map(cell)).collect()
    };
    let names = [String::new()].into_iter().chain(models.iter().map(|model| model.display().to_string()));
    let lines = [
        (models.len() > 1).then(|| names.collect()),
        line("perplexity", |report| Some(format!("{:.3}", report.perplexity))),
        line("the original's", |report| Some(format!("{:.3}", report.against_perplexity?))),
        line("KL divergence", |report| Some(format!("{:.5}", report.kl?))),
        line("same top token", |report| Some(format!("{:.1}%", 100.0 * report.top1_agreement?))),
        line("tokens scored", |report| Some(report.tokens.to_string())),
    ];
    print_table(&lines.into_iter().flatten().collect::<Vec<_>>())
}

/// The text's tokens, after BOS if the model wants one, and that BOS. Nothing in the text is a control token.
fn encode(model: &Model, text: &str) -> Result<(Vec<u32>, Option<u32>)> {
    let tokenizer = model.tokenizer()?;
    let plain = tokenizer.encode_plain(text.strip_suffix('\n').unwrap_or(text))?;
    Ok((tokenizer.bos().into_iter().chain(plain).collect(), tokenizer.bos()))
}

/// What a model expects at one position.
struct Prediction {
    logits: Vec<f32>,
    top: usize,
    log_sum: f64,
    /// Of the token that does follow.
    surprise: f64,
}

fn predict<'a>(model: &'a Model, window: &'a [u32]) -> Result<impl Iterator<Item = Result<Prediction>> + 'a> {
    Ok(window[FIRST_SCORED + 1..].iter().zip(model.logits(window, FIRST_SCORED)?).map(|(&next, logits)| {
        let (logits, next) = (logits?, next as usize);
        ensure!(next < logits.len(), "the text has token {next}, but the model scores only {}", logits.len());
        let (top, log_sum) = summarise(&logits);
        Ok(Prediction { top, log_sum, surprise: log_sum - f64::from(logits[next]), logits })
    }))
}

impl Sums {
    fn add_window(&mut self, model: &Model, original: &[Prediction], window: &[u32]) -> Result<()> {
        for (at, own) in predict(model, window)?.enumerate() {
            let own = own?;
            self.tokens += 1;
            self.surprise += own.surprise;

            let Some(base) = original.get(at) else { continue };
            let (ours, theirs) = (own.logits.len(), base.logits.len());
            ensure!(ours == theirs, "the models score {ours} and {theirs} tokens");
            self.against_surprise += base.surprise;
            self.agreed += usize::from(own.top == base.top);
            let term = |(&expected, &logit): (&f32, &f32)| {
                let log_p = f64::from(expected) - base.log_sum;
                f64::from((log_p as f32).exp()) * (log_p - (f64::from(logit) - own.log_sum))
            };
            self.kl += base.logits.iter().zip(&own.logits).map(term).sum::<f64>();
        }
        Ok(())
    }

    fn report(&self, compared: bool) -> Report {
        let mean = |sum: f64| sum / self.tokens as f64;
        Report {
            perplexity: mean(self.surprise).exp(),
            kl: compared.then_some(mean(self.kl).max(0.0)),
            top1_agreement: compared.then_some(mean(self.agreed as f64)),
            tokens: self.tokens,
            against_perplexity: compared.then_some(mean(self.against_surprise).exp()),
        }
    }
}
