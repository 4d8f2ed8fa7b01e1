//! Encodes the matrices in running order, as GPTQ does. Each is calibrated on the inputs that the already encoded ones
//! give it, and corrected towards what the original model computes.

use super::{
    block_run::{BlockRun, Routing},
    runner::{Block, BlockRunner, LinearInput, NO_OVERRIDES, Overrides},
};
use crate::{
    Error, Result,
    encode::InputInfo,
    input_stats::{InputStats, Observations, Outliers, Paired, SoleReader},
    output::Output,
    pending::Pending,
    ridge::Strength,
};
use lowbeam_plan::Op;
use std::collections::BTreeMap;

/// The ridge that each kind of linear input took last, by the name of its first matrix without the digits.
type Strengths = BTreeMap<String, Strength>;

/// Encodes and writes the token embedding, and each matrix that some token reaches. The others stay pending.
///
/// `tied_head` has the inputs of the LM head in the original model, if that matrix is also the token embedding. It must
/// then be encoded before the layers, so its inputs in the quantised model cannot be known.
pub fn encode_in_running_order(
    runner: &BlockRunner,
    tokens: &[u32],
    tied_head: Option<&InputStats>,
    pending: &mut Pending,
    output: &mut Output,
) -> Result<()> {
    let mut encoded = Overrides::new();
    let embedding_inputs = tied_head.map_or(InputInfo::Unknown, InputInfo::Calibrated);
    encode_matrix(runner.token_embedding_name(), embedding_inputs, pending, output, &mut encoded)?;
    let mut hidden =
        Paired { original: runner.embed(tokens, NO_OVERRIDES)?, quantised: runner.embed(tokens, &encoded)? };
    drop(encoded);

    let mut strengths = Strengths::new();
    for block in runner.layer_blocks() {
        let (runs, encoded) = encode_block(runner, block, &hidden, &mut strengths, pending, output)?;
        let original = runs.original.advance()?;
        let quantised = runs.quantised.output(&encoded).map_err(Error::in_new_model)?;
        hidden = Paired { original, quantised };
    }
    encode_block(runner, runner.head_block(), &hidden, &mut strengths, pending, output)?;
    Ok(())
}

/// Encodes and writes the matrices of a block whose input is `hidden`. Returns both models' runs, which have come as
/// far as the last linear input, and the matrices.
fn encode_block<'a>(
    runner: &'a BlockRunner,
    block: Block,
    hidden: &'a Paired,
    strengths: &mut Strengths,
    pending: &mut Pending,
    output: &mut Output,
) -> Result<(Paired<BlockRun<'a>>, Overrides)> {
    let mut runs =
        Paired { original: runner.start(block, &hidden.original), quantised: runner.start(block, &hidden.quantised) };
    let mut encoded = Overrides::new();
    let mut routing = Routing::default();
    for input in runner.linear_inputs(block) {
        if !input.readers.iter().any(|reader| pending.contains(reader.name)) {
            continue;
        }
        let quantised = runs.quantised.capture(&input, &mut routing, &encoded)?;
        if quantised.is_empty() {
            continue;
        }
        let original = runs.original.capture(&input, &mut routing, NO_OVERRIDES)?;
        let observations = Observations {
            inputs: Paired { original: &original, quantised: &quantised },
            width: runner.width(input.value),
            window: runner.window,
            sole_reader: sole_reader(runner, block, &input, hidden, pending)?,
        };
        let is_coarse = input.readers.iter().any(|reader| pending.is_coarse(reader.name));
        let outliers = if is_coarse { Outliers::Shrink } else { Outliers::Keep };
        let kind = input.readers[0].name.replace(|c: char| c.is_ascii_digit(), "");
        let stats = InputStats::with_correction(observations, outliers, strengths.entry(kind).or_default())?;
        for reader in &input.readers {
            encode_matrix(reader.name, InputInfo::Calibrated(&stats), pending, output, &mut encoded)?;
        }
    }
    Ok((runs, encoded))
}

/// If a matrix is pending, encodes it, writes it and adds it to `encoded`.
fn encode_matrix(
    name: &str,
    inputs: InputInfo,
    pending: &mut Pending,
    output: &mut Output,
    encoded: &mut Overrides,
) -> Result<()> {
    if let Some(matrix) = pending.encode(name, inputs)? {
        output.add(&matrix)?;
        encoded.insert(name.into(), matrix.tensor);
    }
    Ok(())
}

/// The one matrix of a pending input, if it is better to fit the errors of its results than those of the input: because
/// they are fewer, or because they go into the residual stream as they are, so that it can make up for the stream's too.
fn sole_reader<'a>(
    runner: &BlockRunner,
    block: Block,
    input: &LinearInput,
    hidden: &'a Paired,
    pending: &Pending,
) -> Result<Option<SoleReader<'a>>> {
    let [reader] = &input.readers[..] else { return Ok(None) };
    let source = &pending.matrices[reader.name].source;
    let is_added = matches!(runner.plan.nodes()[block.output.0].op, Op::Add { b, .. } if b == reader.output);
    if !is_added && source.shape()[0] > source.shape()[1] {
        return Ok(None);
    }
    Ok(Some(SoleReader { weights: source.to_f32()?, residual: is_added.then_some(hidden) }))
}
