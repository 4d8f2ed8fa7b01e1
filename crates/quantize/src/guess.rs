//! With no data: how large each matrix's inputs are, from one short run of the model on random tokens.

use crate::{
    Result,
    blocks::{Blocks, Swaps},
    output::Output,
};
use lowbeam_engine::Layout;
use std::collections::HashMap;

pub const TOKENS: usize = 256;
/// Each input counts for at least this share of the median, since so few tokens miss much.
const FLOOR: f32 = 0.3;

/// By the matrices' names, the mean square of each input. An expert that no token reaches has none.
pub fn input_sizes<'a>(blocks: &Blocks<'a>, output: &mut Output) -> Result<HashMap<&'a str, Vec<f32>>> {
    // Vocabularies put their common tokens first, so each doubling of the id gets as many draws.
    let (mut rng, vocabulary) = (fastrand::Rng::with_seed(0), Layout::of(blocks.plan).vocabulary as f32);
    let draw = |_| (vocabulary * (-7.0 * rng.f32()).exp2()).min(vocabulary - 1.0) as u32;
    let (tokens, none): (Vec<u32>, _) = ((0..blocks.window).map(draw).collect(), Swaps::new());
    let ((layers, head), mut stream, mut sizes) = (blocks.list(), blocks.embed(&tokens, &none)?, HashMap::new());
    for (done, &block) in (1..).zip(layers.iter().chain([&head])) {
        let mut routes = Vec::new();
        for site in blocks.sites(block) {
            let (x, width) = (blocks.tap(block, &stream, &site, &mut routes, &none)?, blocks.width(site.x));
            let mut squares = vec![0.0; width];
            x.chunks(width).for_each(|row| squares.iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x));
            let median = *squares.clone().select_nth_unstable_by(width / 2, f32::total_cmp).1;
            if median.is_normal() {
                let own: Vec<f32> = squares.iter().map(|square| square / median + FLOOR).collect();
                sizes.extend(site.names.iter().map(|&(name, _)| (name, own.clone())));
            }
        }
        if block.to != head.to {
            stream = blocks.run(block, &stream, block.to, &none)?;
        }
        output.tell("probing", done, layers.len() as u64 + 1)?;
    }
    Ok(sizes)
}
