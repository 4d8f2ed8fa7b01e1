//! A pass over the original model, on a few windows, before anything is encoded: what a tied head reads, and how much
//! each matrix's errors matter.
//!
//! Each matrix is rounded to q4tp as a probe. A block's probes together change its result, which then runs through the
//! rest of the model; the KL divergence at the end is shared among them by the sizes of their own changes.

use crate::{
    Result,
    blocks::{Block, Blocks, Swaps, difference},
    matrix::{Inputs, Pending, squares},
    moments::Moments,
    output::Output,
};
use lowbeam_plan::Value;
use rayon::prelude::*;
use std::collections::BTreeMap;

const WINDOWS: usize = 8;
/// The share of the weight that is spread over all tokens alike, for the texts that calibration has not seen.
const UNSEEN: f64 = 0.2;

#[derive(Default)]
pub struct Survey {
    pub tied_head: Option<Moments>,
    /// By name: the KL divergence that a matrix causes in q4tp.
    pub harm: BTreeMap<String, f64>,
    /// How much each token's rows in the tables matter, with a mean of 1.
    pub usage: Vec<f64>,
}

/// Each matrix's share of one disturbance.
type Shares = Vec<(String, f64)>;

pub fn survey(blocks: &Blocks, tokens: &[u32], pending: &Pending, probe: bool, output: &mut Output) -> Result<Survey> {
    let ((layers, head), none) = (blocks.list(), Swaps::new());
    let head_site = blocks.sites(head).pop().expect("every model has a head");
    let (head_name, table) = (head_site.names[0].0, blocks.embedding());
    let mut survey = Survey::default();
    if head_name != table && !probe {
        return Ok(survey);
    }
    let tokens = &tokens[..tokens.len().min(WINDOWS * blocks.window)];
    let (mut stream, window) = (blocks.embed(tokens, &none)?, blocks.window * blocks.width(head.from));
    // The first window again for each disturbance so far.
    let (mut disturbed, mut causes) = (Vec::new(), Vec::<Shares>::new());
    if probe {
        disturbed =
            blocks.embed(&tokens[..blocks.window], &Swaps::from_iter(pending.probe(table, Inputs::Unknown)?))?;
        causes.push(vec![(table.into(), 1.0)]);
    }
    for (done, &block) in (1..).zip(&layers) {
        let next = blocks.run(block, &stream, block.to, &none)?;
        if probe {
            disturbed = blocks.run(block, &disturbed, block.to, &none)?;
            let (rows, shares) = disturb(blocks, block, &stream, &next[..window], pending)?;
            disturbed.extend(rows);
            causes.push(shares);
        }
        stream = next;
        output.tell("surveying", done, layers.len() as u64 + 1)?;
    }

    let moments = Moments::new(&blocks.run(head, &stream, head_site.x, &none)?, blocks.width(head_site.x));
    if probe {
        let (width, mut original) = (blocks.width(head.to), Vec::new());
        survey.usage = vec![UNSEEN; width];
        blocks.stream(head, &stream, &none, &mut |logits| {
            let mut logs = logits.to_vec();
            logs.par_chunks_mut(width).for_each(normalise);
            let weight = (1.0 - UNSEEN) * width as f64 / tokens.len() as f64;
            for row in logs.chunks(width) {
                survey.usage.iter_mut().zip(row).for_each(|(usage, log)| *usage += weight * f64::from(log.exp()));
            }
            if original.is_empty() {
                original = logs;
            }
        })?;
        causes.push(vec![(head_name.into(), 1.0)]);
        let mut causes = causes.into_iter();
        let mut blame = |logits: &[f32]| {
            let harm = divergence(&original, logits, width);
            for (name, share) in causes.next().unwrap_or_default() {
                *survey.harm.entry(name).or_default() += harm * share;
            }
        };
        blocks.stream(head, &disturbed, &none, &mut blame)?;
        let probed = Swaps::from_iter(pending.probe(head_name, Inputs::Measured(&moments))?);
        blocks.stream(head, &stream[..window], &probed, &mut blame)?;
    }
    survey.tied_head = (head_name == table).then_some(moments);
    Ok(survey)
}

/// The block's first window of results with all its probes' changes, given that without.
fn disturb(
    blocks: &Blocks,
    block: Block,
    input: &[f32],
    plain: &[f32],
    pending: &Pending,
) -> Result<(Vec<f32>, Shares)> {
    // The experts of one op are probed together.
    let (mut probes, mut routes, none) = (BTreeMap::<Value, Swaps>::new(), Vec::new(), Swaps::new());
    for site in blocks.sites(block) {
        let x = blocks.tap(block, input, &site, &mut routes, &none)?;
        let moments = (!x.is_empty()).then(|| Moments::new(&x, blocks.width(site.x)));
        for (name, op) in site.names {
            let inputs = moments.as_ref().map_or(Inputs::Unknown, Inputs::Measured);
            probes.entry(op).or_default().extend(pending.probe(name, inputs)?);
        }
    }
    // Two ops may read different rows of one tensor.
    let mut seen = std::collections::HashSet::new();
    let (mut rows, mut shares, width) = (plain.to_vec(), Shares::new(), blocks.width(block.to));
    for swaps in probes.values().filter(|swaps| swaps.keys().min().is_some_and(|name| seen.insert(name))) {
        let change = difference(&blocks.run(block, &input[..plain.len()], block.to, swaps)?, plain);
        rows.iter_mut().zip(&change).for_each(|(x, change)| *x += change);
        // The next norm makes a change count by the size of its row.
        let relative = |(change, row)| squares(change) / squares(row).max(f64::MIN_POSITIVE);
        let size: f64 = change.chunks(width).zip(plain.chunks(width)).map(relative).sum();
        let names = std::collections::BTreeSet::from_iter(swaps.keys().cloned());
        shares.extend(names.into_iter().map(|name| (name, size / swaps.len() as f64)));
    }
    let total = shares.iter().map(|(_, size)| size).sum::<f64>().max(f64::MIN_POSITIVE);
    shares.iter_mut().for_each(|(_, size)| *size /= total);
    Ok((rows, shares))
}

/// Logits to the logarithms of their probabilities.
fn normalise(row: &mut [f32]) {
    let peak = row.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = row.iter().map(|logit| f64::from((logit - peak).exp())).sum();
    row.iter_mut().for_each(|logit| *logit -= peak + sum.ln() as f32);
}

/// The mean KL divergence to second order, which no rounding makes negative: half the variance of a row's changes.
fn divergence(original: &[f32], logits: &[f32], width: usize) -> f64 {
    let of_row = |(original, logits): (&[f32], &[f32])| {
        let (mut total, mut mean, mut square) = (0.0, 0.0, 0.0);
        for (&log, &logit) in original.iter().zip(logits) {
            let (chance, change) = (f64::from(log.exp()), f64::from(logit) - f64::from(log));
            (total, mean, square) = (total + chance, mean + chance * change, square + chance * change * change);
        }
        (square / total - (mean / total).powi(2)).max(0.0) / 2.0
    };
    let rows: Vec<f64> = original.par_chunks(width).zip(logits.par_chunks(width)).map(of_row).collect();
    rows.iter().sum::<f64>() / rows.len() as f64
}
