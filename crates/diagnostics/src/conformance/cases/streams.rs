//! The ops on several residual streams, and the n-gram embeddings that are added to those.

use super::tolerance::EXACT;
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{NgramHash, NgramTable, Plan, Result, StreamNorm, Value};

pub fn cases() -> Vec<Case> {
    let of_every_op = |streams: usize, width: usize| {
        Case::of_ops(format!("streams {streams}x{width}"), EXACT, move |plan| every_op(plan, streams, width))
    };
    vec![
        of_every_op(4, 2100),
        of_every_op(3, 37),
        of_every_op(3, 37).variant("streams unfused", Plan::unfused),
        ngram_embedding("mapped", |tensor| tensor.owned()),
        ngram_embedding("decoded row by row", Ok),
    ]
}

fn every_op(plan: &mut RandomPlan, streams: usize, width: usize) -> Result<Value> {
    let norm =
        |plan: &mut RandomPlan| StreamNorm { streams, weight: plan.vector(streams * width, 1.0, 0.5), epsilon: 1e-5 };
    let residual = plan.input(streams * width, 2.0)?;
    let keys = plan.input(streams * width, 2.0)?;
    let x = plan.input(width, 1.0)?;
    let query_norm = norm(plan);
    let next_norm = norm(plan);
    let scales = plan.vector(streams, 1.0, 0.9);

    let builder = &mut plan.builder;
    let queries = builder.stream_norm(residual, query_norm)?;
    let gates = builder.stream_gate(keys, queries, streams)?;
    let spread = builder.spread(x, Some(gates), scales.clone())?;
    let sum = builder.add(residual, spread)?;
    let normed = builder.stream_norm(sum, next_norm)?;
    let mixed = builder.mix(normed, Some(keys), scales.clone())?;
    let repeated = builder.spread(mixed, None, scales.clone())?;
    let sum = builder.add(sum, repeated)?;
    builder.mix(sum, None, scales)
}

/// `prepare` gets each shard's random tensor.
fn ngram_embedding(kind: &str, prepare: fn(Tensor) -> Result<Tensor>) -> Case {
    const HEAD_DIM: usize = 32;
    Case::of_ops(format!("streams of n-grams, {kind}"), EXACT, move |plan| {
        let heads = vec![(0, 53), (53, 59), (112, 61), (173, 67)];
        let hash =
            NgramHash { multipliers: vec![(1 << 55) + 1, 0x1234_5678_9ABD, 0x7_7777_7771], heads, separator: 11 };
        let shard =
            |rows: usize, seed: u64| prepare(Tensor::random("table", Codec::Q4tp, rows, HEAD_DIM, seed)?)?.matrix();
        let shards = vec![shard(100, 1)?, shard(100, 2)?, shard(40, 3)?];
        // This value dies before the embedding is read, but after the host has written that.
        let earlier = plan.input(4 * HEAD_DIM, 0.1)?;
        let earlier = plan.builder.add(earlier, earlier)?;
        let embedding = plan.builder.ngram_embed(NgramTable { hash, shards })?;
        plan.builder.add(earlier, embedding)
    })
}
