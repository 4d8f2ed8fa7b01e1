//! Encodes the matrices in running order, as GPTQ does. Each is calibrated on the inputs that the already encoded ones
//! give it, and corrected towards what the original model computes.

use super::runner::{Block, BlockRunner, LinearInput, NO_OVERRIDES, Overrides, Routing};
use crate::{
    Result,
    encode::InputInfo,
    input_stats::{InputStats, Observations, Outliers, Paired},
    output::Output,
    pending::Pending,
};
use lowbeam_plan::Op;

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

    for block in runner.layer_blocks() {
        let encoded = encode_block(runner, block, &hidden, pending, output)?;
        hidden.original = runner.advance(block, &hidden.original)?;
        hidden.quantised = runner.run(block, &hidden.quantised, &encoded)?;
    }
    encode_block(runner, runner.head_block(), &hidden, pending, output)?;
    Ok(())
}

/// Encodes and writes the matrices of a block whose input is `hidden`, and returns them.
fn encode_block(
    runner: &BlockRunner,
    block: Block,
    hidden: &Paired,
    pending: &mut Pending,
    output: &mut Output,
) -> Result<Overrides> {
    let mut encoded = Overrides::new();
    let mut routing = Routing::default();
    for input in runner.linear_inputs(block) {
        if !input.readers.iter().any(|reader| pending.contains(reader.name)) {
            continue;
        }
        let quantised = runner.capture(&input, block, &hidden.quantised, &mut routing, &encoded)?;
        if quantised.is_empty() {
            continue;
        }
        let original = runner.capture(&input, block, &hidden.original, &mut routing, NO_OVERRIDES)?;
        let observations = Observations {
            inputs: Paired { original, quantised },
            width: runner.width(input.value),
            window: runner.window,
            residual: is_added_to_residual(runner, block, &input).then_some(hidden),
        };
        let is_coarse = input.readers.iter().any(|reader| pending.is_coarse(reader.name));
        let outliers = if is_coarse { Outliers::Shrink } else { Outliers::Keep };
        let stats = InputStats::with_correction(observations, outliers)?;
        for reader in &input.readers {
            encode_matrix(reader.name, InputInfo::Calibrated(&stats), pending, output, &mut encoded)?;
        }
    }
    Ok(encoded)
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

/// Whether the input has one matrix, whose results go into the residual stream as they are. That matrix can make up for
/// the stream's errors too.
fn is_added_to_residual(runner: &BlockRunner, block: Block, input: &LinearInput) -> bool {
    let [reader] = &input.readers[..] else { return false };
    matches!(runner.plan.nodes()[block.output.0].op, Op::Add { b, .. } if b == reader.output)
}
