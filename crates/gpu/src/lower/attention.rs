//! Lowers flash attention over the paged KV cache, and RoPE.
//!
//! An attention stage is up to three launches:
//!
//! 1. `store_kv` normalises and rotates the step's keys, and writes them and the values to the KV cache. When decoding,
//!    the attention kernel does that itself, unless it is sparse.
//! 2. `attention`. With GQA, the query heads of one KV head share a block, so its keys are read once. Where that makes
//!    too few blocks, the keys are cut into segments and split among several, as in Flash-Decoding.
//! 3. `merge` adds up those segments. On a device with a fence between blocks, the last block to finish does that.

use super::context::Lowering;
use super::launch::{Scratch, folded_grid};
use super::views::View;
use crate::kernel::args::{AttentionArgs, HeadSourceArgs, KvCacheArgs, NormArgs, RopeArgs, RopeTableArgs, StoreKvArgs};
use crate::kernel::{AttentionSpec, Schedule, Spec};
use crate::load::LoadedStage;
use lowbeam_plan::stage::{AttentionInput, FusedAttention};
use lowbeam_plan::{Result, Rope, Value};

/// Computes the cos and sin of each RoPE at the step's positions, once for all layers. WGSL's sine is too rough for
/// large angles, so there the back end writes the tables from the host.
pub fn rope_tables(lowering: &mut Lowering) -> Result<()> {
    if !lowering.profile().rope_table_on_device {
        return Ok(());
    }
    let rows = lowering.bucket.rows;
    for (table_index, table) in lowering.model.rope_tables.iter().enumerate() {
        let args = RopeTableArgs {
            batch: lowering.batch(),
            frequencies: table.frequencies,
            axes: table.axes,
            cos_sin: table.cos_sin,
            pairs: table.rope.frequencies.len(),
            lag: table.lag,
            table_index,
            magnitude: table.rope.magnitude,
            temperature_beta: table.rope.temperature.map_or(0.0, |temperature| temperature.beta),
            temperature_period: table.rope.temperature.map_or(0, |temperature| temperature.period.get() as usize),
        };
        lowering.launch("RoPE table", Spec::RopeTable, args, |_| [rows, 1, 1])?;
    }
    Ok(())
}

/// RoPE that no attention stage has taken in.
pub fn rope(lowering: &mut Lowering, x: Value, rope: &Rope, out: Value) -> Result<()> {
    let tokens = lowering.tokens(out);
    let width = lowering.plan.shape(out).width;
    let args = RopeArgs {
        batch: lowering.batch(),
        x: lowering.address(x),
        cos_sin: lowering.cos_sin_address(rope, 0),
        out: lowering.address(out),
        width,
        head_dim: rope.head_dim,
        pairs: rope.frequencies.len(),
    };
    lowering.launch("rope", Spec::Rope, args, |schedule| [tokens, width.div_ceil(schedule.threads), 1])
}

pub fn attention(lowering: &mut Lowering, loaded: &LoadedStage, fused: &FusedAttention) -> Result<()> {
    let layer = attention_spec(lowering, fused);
    let window = fused.attention.window;
    let queries = head_source(lowering, &fused.q, loaded.norm);
    let keys = head_source(lowering, &fused.k, loaded.key_norm);
    let values = if layer.values_are_keys {
        keys
    } else {
        HeadSourceArgs { x: lowering.address(fused.v), norm: loaded.value_norm, ..HeadSourceArgs::default() }
    };
    let (start, page_bytes) = lowering.cache_start_and_bytes();
    let kv_cache = KvCacheArgs { start, page_bytes, kv_heads: layer.kv_heads, windowed: window.is_some() };
    if !layer.stores_kv(lowering.profile()) {
        store_kv(lowering, layer, [keys, values], kv_cache)?;
    }

    let schedule = lowering.schedule(&Spec::Attention(layer))?;
    // Where queries also see ahead, a window does not bound their keys.
    let work = WorkSplit::new(lowering, &layer, window.filter(|_| !layer.bidirectional), &schedule);
    let args = AttentionArgs {
        batch: lowering.batch(),
        sources: [keys, values, queries],
        kv_cache,
        sinks: loaded.sinks,
        selection: lowering.address_or_null(fused.selection.map(|(selection, _)| selection)),
        gate: lowering.address_or_null(fused.gate),
        out: lowering.address(fused.out),
        partials: lowering.scratch(Scratch::Partials, work.partial_bytes),
        counters: lowering.scratch_numbers(Scratch::Counters, work.query_blocks * layer.kv_heads),
        window: window.unwrap_or(usize::MAX),
        max_ahead: window.filter(|_| fused.attention.bidirectional).map_or(usize::MAX, |window| window - 1),
        max_segments: work.max_segments,
        scale: fused.attention.scale,
        softcap: fused.attention.softcap.unwrap_or(0.0),
    };
    lowering.launch("attention", Spec::Attention(layer), args, |_| [work.query_blocks, layer.kv_heads, work.splits])?;

    if work.splits > 1 && !lowering.profile().has_grid_fence {
        let spec = Spec::Merge {
            head_dim: layer.head_dim,
            gqa_group: layer.gqa_group,
            queries: schedule.queries,
            segment_keys: work.segment_keys,
            has_sinks: layer.has_sinks,
            sparsity: layer.sparsity,
        };
        let args = AttentionArgs { batch: lowering.batch(), ..args };
        lowering.launch("merge", spec, args, |_| [layer.tokens, layer.kv_heads * layer.gqa_group, 1])?;
    }
    Ok(())
}

fn attention_spec(lowering: &Lowering, fused: &FusedAttention) -> AttentionSpec {
    let attention = &fused.attention;
    let rope = fused.q.rope.as_ref().or(fused.k.rope.as_ref());
    let sparsity = fused.selection.filter(|_| lowering.is_sparse).map(|(_, sparsity)| sparsity);
    let is_short = (1..=lowering.profile().short_context_keys).contains(&lowering.bucket.max_kv_len);
    // Two kernels might round differently, so deterministic steps take the same one with images and without.
    let sees_images = attention.sees_whole_images && (lowering.has_images || lowering.deterministic);
    AttentionSpec {
        head_dim: attention.head_dim,
        rope_pairs: rope.map_or(0, |rope| rope.frequencies.len()),
        gqa_group: attention.heads / attention.kv_heads,
        kv_heads: attention.kv_heads,
        tokens: lowering.bucket.rows,
        decoding: lowering.bucket.decoding || sparsity.is_some(),
        sparsity,
        short_context: is_short && !lowering.deterministic,
        softcapped: attention.softcap.is_some(),
        has_sinks: fused.sinks.is_some(),
        values_are_keys: attention.values_are_keys,
        bidirectional: attention.bidirectional || sees_images,
        int8_kv_cache: lowering.model.plan.has_int8_kv_cache(),
        deterministic: lowering.deterministic,
    }
}

fn head_source(lowering: &Lowering, input: &AttentionInput, norm: NormArgs) -> HeadSourceArgs {
    let cos_sin = input.rope.as_ref().map_or(0, |rope| lowering.cos_sin_address(rope, 0));
    match lowering.views.get(input.x) {
        Some(View { x, tail, .. }) => {
            HeadSourceArgs { x: lowering.address(x), tail: lowering.address_or_null(tail), cos_sin, norm }
        }
        None => HeadSourceArgs { x: lowering.address(input.x), tail: 0, cos_sin, norm },
    }
}

/// Writes the step's keys and values to the KV cache. A team of threads takes one head of one of them.
fn store_kv(
    lowering: &mut Lowering,
    layer: AttentionSpec,
    sources: [HeadSourceArgs; 2],
    kv_cache: KvCacheArgs,
) -> Result<()> {
    let teams = sources.len() * layer.tokens * layer.kv_heads;
    let args = StoreKvArgs { batch: lowering.batch(), sources, kv_cache };
    lowering.launch("KV cache", Spec::StoreKv(layer), args, |schedule| {
        folded_grid((teams * schedule.team).div_ceil(schedule.threads))
    })
}

/// How the queries and the keys of one KV head are divided among blocks.
struct WorkSplit {
    query_blocks: usize,
    /// The blocks that share the keys of one block of queries.
    splits: usize,
    /// The keys in a segment, or the least number of them where the kernel sizes the segments itself.
    segment_keys: usize,
    /// The most segments that a query has.
    max_segments: usize,
    /// The scratch memory for the results of all segments, of all KV heads.
    partial_bytes: usize,
}

impl WorkSplit {
    fn new(lowering: &Lowering, layer: &AttentionSpec, window: Option<usize>, schedule: &Schedule) -> Self {
        let profile = lowering.profile();
        let query_blocks = if layer.uses_decode_kernel(profile) {
            layer.tokens * layer.gqa_group.div_ceil(schedule.queries)
        } else {
            // A block's queries are of one span, so each span may leave a block partly empty.
            layer.tokens * layer.gqa_group / schedule.queries + lowering.bucket.spans
        };

        let segment_keys = schedule.segment_tiles * schedule.tokens;
        // A sliding window that is not aligned touches one segment more.
        let window_segments = window.map_or(usize::MAX, |window| window.div_ceil(segment_keys) + 1);
        let segments_of = |keys: usize| keys.div_ceil(segment_keys).min(window_segments);
        let max_segments = if schedule.splits == 1 {
            1
        } else if let Some(sparsity) = layer.sparsity {
            segments_of(sparsity.first_sparse_position())
        } else if profile.buckets_by_context {
            segments_of(lowering.bucket.max_kv_len)
        } else if layer.deterministic {
            // The segments then have a fixed size, so a longer context has more of them.
            segments_of(lowering.model.context)
        } else {
            schedule.splits
        };
        let splits = schedule.splits.min(max_segments);

        let block_queries = if layer.decoding && profile.compact_decode_partials {
            schedule.queries.min(layer.gqa_group)
        } else {
            schedule.queries
        };
        // A query's result is followed by the peak and the total of its softmax, padded to four numbers.
        let result_bytes = size_of::<f32>() * (layer.padded_dim() + 4);
        let results = query_blocks * layer.kv_heads * max_segments * block_queries;
        let partial_bytes = if splits > 1 { results * result_bytes } else { 0 };
        Self { query_blocks, splits, segment_keys, max_segments, partial_bytes }
    }
}
