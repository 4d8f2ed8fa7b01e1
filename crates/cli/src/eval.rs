//! Perplexity as llama-perplexity defines it, so that the figures compare.

use crate::{
    input::read_file,
    load,
    logits::summarise,
    output::{bar, print_json, print_table},
};
use anyhow::{Result, ensure};
use lowbeam::Model;
use std::path::PathBuf;

const WINDOW: usize = 512;
/// The first position whose prediction is scored. The last has no next token, which leaves 255 a window.
const FIRST_SCORED: usize = WINDOW / 2;

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = load::MODEL_HELP)]
    model: PathBuf,
    /// The text to score; - is standard input
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// The original to compare with. It loads as it is: --codec and --cache-bits do not apply to it
    #[arg(long, value_name = "MODEL")]
    against: Option<PathBuf>,
    /// Score only the first so many windows of 512 tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    windows: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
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

pub fn main(args: Args) -> Result<()> {
    let text = read_file(&args.text)?;
    let model = args.load.load(&args.model)?;
    let plain = load::Options { codec: None, cache_bits: None, ..args.load };
    let against = args.against.map(|source| plain.load(&source)).transpose()?;
    let (ids, bos) = encode(&model, &text)?;
    if let Some(against) = &against {
        let same = encode(against, &text)?.0 == ids;
        ensure!(same, "the two models split the text into different tokens, so their predictions do not compare");
    }
    let (found, file) = (ids.len(), args.text.display());
    ensure!(found >= WINDOW, "{file} has {found} tokens, but one window takes {WINDOW}; give a longer text");

    let windows = ids.chunks_exact(WINDOW).take(args.windows.map_or(usize::MAX, |count| count as usize));
    let bar = bar("scoring", windows.len() as u64, "{pos} of {len} windows");
    bar.tick();
    let mut sums = Sums::default();
    for window in windows {
        let mut window = window.to_vec();
        window[0] = bos.unwrap_or(window[0]);
        sums.add_window(&model, against.as_deref(), &window)?;
        bar.inc(1);
    }
    drop(bar);

    let mean = |sum: f64| sum / sums.tokens as f64;
    let compared = |value: f64| against.is_some().then_some(value);
    let report = Report {
        perplexity: mean(sums.surprise).exp(),
        kl: compared(mean(sums.kl).max(0.0)),
        top1_agreement: compared(mean(sums.agreed as f64)),
        tokens: sums.tokens,
        against_perplexity: compared(mean(sums.against_surprise).exp()),
    };
    if args.json {
        return print_json(&report);
    }
    let lines = [
        ("perplexity", Some(format!("{:.3}", report.perplexity))),
        ("the original's", report.against_perplexity.map(|perplexity| format!("{perplexity:.3}"))),
        ("KL divergence", report.kl.map(|kl| format!("{kl:.5}"))),
        ("same top token", report.top1_agreement.map(|share| format!("{:.1}%", 100.0 * share))),
        ("tokens scored", Some(report.tokens.to_string())),
    ];
    print_table(&lines.into_iter().filter_map(|(name, value)| Some([name.into(), value?])).collect::<Vec<_>>())
}

/// The text's tokens, after BOS if the model wants one, and that BOS. Nothing in the text is a control token.
fn encode(model: &Model, text: &str) -> Result<(Vec<u32>, Option<u32>)> {
    let tokenizer = model.tokenizer()?;
    let plain = tokenizer.encode_plain(text.strip_suffix('\n').unwrap_or(text))?;
    Ok((tokenizer.bos().into_iter().chain(plain).collect(), tokenizer.bos()))
}

impl Sums {
    fn add_window(&mut self, model: &Model, against: Option<&Model>, window: &[u32]) -> Result<()> {
        let mut original = against.map(|against| against.logits(window, FIRST_SCORED)).transpose()?;
        for (&next, row) in window[FIRST_SCORED + 1..].iter().zip(model.logits(window, FIRST_SCORED)?) {
            let (row, next) = (row?, next as usize);
            ensure!(next < row.len(), "the text has token {next}, but the model scores only {}", row.len());
            let (top, log_sum) = summarise(&row);
            self.tokens += 1;
            self.surprise += log_sum - f64::from(row[next]);

            let Some(base) = original.as_mut().and_then(Iterator::next).transpose()? else { continue };
            ensure!(base.len() == row.len(), "the models score {} and {} tokens", row.len(), base.len());
            let (base_top, base_log_sum) = summarise(&base);
            self.against_surprise += base_log_sum - f64::from(base[next]);
            self.agreed += usize::from(top == base_top);
            let term = |(&base, &logit): (&f32, &f32)| {
                let log_p = f64::from(base) - base_log_sum;
                f64::from((log_p as f32).exp()) * (log_p - (f64::from(logit) - log_sum))
            };
            self.kl += base.iter().zip(&row).map(term).sum::<f64>();
        }
        Ok(())
    }
}
