//! Encodes the matrices in running order, as GPTQ does. Each is calibrated on the inputs that the already encoded ones
//! give it, and corrected towards what the original model computes.

use super::{
    block_run::{BlockRun, Routing},
    resume::{Position, Saver, Strengths},
    runner::{Block, BlockRunner, LinearInput, NO_OVERRIDES, Overrides},
};
use crate::{
    Error, Result,
    encode::{Encoded, InputInfo},
    floats,
    input_stats::{InputStats, Observations, Outliers, Paired, SoleReader},
    output::Output,
    pending::Pending,
    saved_work::SavedWork,
};
use lowbeam_plan::Op;

/// The matrices of one block that have been encoded so far.
#[derive(Default)]
struct EncodedBlock {
    in_order: Vec<Encoded>,
    by_name: Overrides,
}

impl EncodedBlock {
    /// If a matrix is pending, encodes it, writes it and adds it here.
    fn encode(&mut self, name: &str, inputs: InputInfo, pending: &mut Pending, output: &mut Output) -> Result<()> {
        if let Some(matrix) = pending.encode(name, inputs)? {
            output.add(&matrix)?;
            self.by_name.insert(name.into(), matrix.tensor.clone());
            self.in_order.push(matrix);
        }
        Ok(())
    }
}

/// Encodes and writes the token embedding, and each matrix that some token reaches. The others stay pending.
///
/// `tied_head` has the inputs of the LM head in the original model, if that matrix is also the token embedding. It must
/// then be encoded before the layers, so its inputs in the quantised model cannot be known.
///
/// With a `resumed` position, the matrices before it come from the saved work.
pub fn encode_in_running_order(
    runner: &BlockRunner,
    resumed: Option<Position>,
    tied_head: Option<InputStats>,
    work: &mut SavedWork,
    pending: &mut Pending,
    output: &mut Output,
) -> Result<()> {
    if let Some(position) = &resumed {
        position.replay(work, pending, output)?;
    }
    let mut saver = Saver::new(work, resumed.is_some());
    let mut position = match resumed {
        Some(position) => position,
        None => {
            let mut encoded = EncodedBlock::default();
            let inputs = tied_head.as_ref().map_or(InputInfo::Unknown, InputInfo::Calibrated);
            encoded.encode(runner.token_embedding_name(), inputs, pending, output)?;
            let original = runner.embed(&runner.tokens, NO_OVERRIDES)?;
            let quantised = runner.embed(&runner.tokens, &encoded.by_name)?;
            let position =
                Position { blocks_done: 0, hidden: Paired { original, quantised }, strengths: Strengths::new() };
            saver.save(&encoded.in_order, &position, runner)?;
            position
        }
    };
    drop(tied_head);

    for block in runner.layer_blocks().into_iter().skip(position.blocks_done) {
        let (runs, encoded) = encode_block(runner, block, &position.hidden, &mut position.strengths, pending, output)?;
        let original = runs.original.advance()?;
        let quantised = runs.quantised.output(&encoded.by_name).map_err(Error::in_new_model)?;
        drop(runs);
        position.hidden = Paired { original, quantised };
        position.blocks_done += 1;
        saver.save(&encoded.in_order, &position, runner)?;
    }
    encode_block(runner, runner.head_block(), &position.hidden, &mut position.strengths, pending, output)?;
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
) -> Result<(Paired<BlockRun<'a>>, EncodedBlock)> {
    let mut runs =
        Paired { original: runner.start(block, &hidden.original), quantised: runner.start(block, &hidden.quantised) };
    let mut encoded = EncodedBlock::default();
    let mut routing = Routing::default();
    for input in runner.linear_inputs(block) {
        if !input.readers.iter().any(|reader| pending.contains(reader.name)) {
            continue;
        }
        let quantised = runs.quantised.capture(&input, &mut routing, &encoded.by_name)?;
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
        let strength = strengths.entry(kind).or_default();
        let stats = InputStats::with_correction(observations, outliers, strength, runner.hardware.multiplier())?;
        for reader in &input.readers {
            encoded.encode(reader.name, InputInfo::Calibrated(&stats), pending, output)?;
        }
    }
    Ok((runs, encoded))
}

/// The one matrix of a pending input, if it is better to fit the errors of its results than those of the input: because
/// they are fewer, or because they go into the residual stream as they are, so that it can make up for the stream's
/// too.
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
    Ok(Some(SoleReader { weights: floats::decode(&source.matrix()?)?, residual: is_added.then_some(hidden) }))
}
