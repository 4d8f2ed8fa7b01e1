//! Encodes the matrices in running order, each on the inputs that the already encoded ones give it, and aimed at what
//! the original model computes.

use crate::{
    Result,
    blocks::{Block, Blocks, Swaps},
    matrix::{Inputs, Pending},
    moments::{Moments, Samples},
    output::Output,
    survey::Survey,
};
use lowbeam_plan::{Op, Value};

/// The rows of a joint in the two models.
struct Streams {
    original: Vec<f32>,
    encoded: Vec<f32>,
}

/// Matrices that no token reaches stay pending.
pub fn calibrate(
    blocks: &Blocks,
    tokens: &[u32],
    survey: &Survey,
    pending: &mut Pending,
    output: &mut Output,
) -> Result<()> {
    // A head that is also the embedding must be ready before the layers, so it has only the original's inputs.
    let (name, mut swaps) = (blocks.embedding(), Swaps::new());
    if let Some(table) = pending.encode(name, survey.tied_head.as_ref().map_or(Inputs::Unknown, Inputs::Measured))? {
        output.add(&table)?;
        swaps.insert(name.into(), table.tensor);
    }
    let mut streams =
        Streams { original: blocks.embed(tokens, &Swaps::new())?, encoded: blocks.embed(tokens, &swaps)? };
    drop(swaps);

    let (layers, head) = blocks.list();
    for block in layers {
        let swaps = encode_block(blocks, block, &streams, pending, output)?;
        streams.original = blocks.run(block, &streams.original, block.to, &Swaps::new())?;
        streams.encoded = blocks.run(block, &streams.encoded, block.to, &swaps)?;
    }
    encode_block(blocks, head, &streams, pending, output).map(drop)
}

fn encode_block(
    blocks: &Blocks,
    block: Block,
    streams: &Streams,
    pending: &mut Pending,
    output: &mut Output,
) -> Result<Swaps> {
    let (mut swaps, mut routes) = (Swaps::new(), Vec::new());
    for site in blocks.sites(block) {
        if !site.names.iter().any(|(name, _)| pending.has(name)) {
            continue;
        }
        let x = blocks.tap(block, &streams.encoded, &site, &mut routes, &swaps)?;
        if x.is_empty() {
            continue;
        }
        let original = blocks.tap(block, &streams.original, &site, &mut routes, &Swaps::new())?;
        let ends_block = matches!(site.names[..], [(_, value)] if is_added_last(blocks, block, value));
        let residual = ends_block.then_some((&streams.original[..], &streams.encoded[..]));
        let samples = Samples { width: blocks.width(site.x), window: blocks.window, x, original, residual };
        let moments = Moments::aimed(samples, site.names.iter().any(|(name, _)| pending.is_coarse(name)))?;
        for (name, _) in site.names {
            if let Some(encoded) = pending.encode(name, Inputs::Measured(&moments))? {
                output.add(&encoded)?;
                swaps.insert(name.into(), encoded.tensor);
            }
        }
    }
    Ok(swaps)
}

/// Whether a value goes into the residual as it is, and so can make up for the residual's errors.
fn is_added_last(blocks: &Blocks, block: Block, value: Value) -> bool {
    matches!(blocks.plan.nodes()[block.to.0].op, Op::Add { b, .. } if b == value)
}
