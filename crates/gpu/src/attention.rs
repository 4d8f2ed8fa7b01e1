//! Lowers attention: the writing of the cache unless the kernel does that, then the attention itself.

use crate::frame::Bucket;
use crate::kernel::args::{AttentionArgs, HeadSourceArgs, KvCacheArgs, StoreKvArgs};
use crate::kernel::{AttentionSpec, Spec};
use crate::lower::{Lowering, Scratch};
use crate::model::Loaded;
use lowbeam_plan::Result;
use lowbeam_plan::stage::{AttentionInput, FusedAttention};

const SHORT_KEYS: usize = 512;

impl Lowering<'_> {
    pub fn attend(&mut self, attend: &FusedAttention, loaded: &Loaded) -> Result<()> {
        let Self { model, deterministic, bucket: Bucket { rows, spans, decoding, max_kv_len: keys, .. }, .. } = *self;
        let (attention, wgsl) = (&attend.attention, self.target.wgsl_features().is_some());
        let short = (1..=SHORT_KEYS).contains(&keys) && !deterministic;
        let layer = AttentionSpec {
            tokens: rows,
            decoding,
            short_context: short,
            deterministic,
            ..model.attention_spec(attend)
        };
        let source = |heads: &AttentionInput, norm| HeadSourceArgs {
            x: self.address(heads.x),
            cos_sin: heads.rope.as_ref().map_or(0, |rope| self.turns(rope)),
            norm,
        };
        let q = source(&attend.q, loaded.norms[0]);
        let k = source(&attend.k, loaded.norms[1]);
        let v = HeadSourceArgs { x: self.address(attend.v), ..HeadSourceArgs::default() };
        let kv_cache = KvCacheArgs {
            start: loaded.kept.map_or(0, |kept| kept.start as u64),
            page_bytes: loaded.kept.map_or(0, |kept| kept.bytes as u64),
            kv_heads: layer.kv_heads,
            windowed: attention.window.is_some(),
        };
        if !layer.uses_decode_kernel(self.target.profile()) {
            let teams = 2 * rows * layer.kv_heads;
            self.launch(
                "cache",
                Spec::StoreKv(layer),
                StoreKvArgs { batch: self.batch(), sources: [k, v], kv_cache },
                |s| [(teams * s.team).div_ceil(s.threads), 1, 1],
            )?;
        }

        let schedule = self.schedule(&Spec::Attention(layer))?;
        let (queries, segment) = (schedule.queries, schedule.segment_tiles * schedule.tokens);
        let blocks = if layer.uses_decode_kernel(self.target.profile()) {
            rows * layer.gqa_group.div_ceil(queries)
        } else {
            rows * layer.gqa_group / queries + spans
        };
        // A window that is not aligned touches one segment more.
        let most_segments = |keys: usize| {
            keys.div_ceil(segment).min(attention.window.map_or(usize::MAX, |window| window.div_ceil(segment) + 1))
        };
        let segments = match schedule.splits {
            1 => 1,
            _ if wgsl => most_segments(keys),
            _ if deterministic => most_segments(model.context),
            splits => splits,
        };
        let (units, splits) = (blocks * layer.kv_heads, schedule.splits.min(segments));
        let held = if decoding && !wgsl { queries.min(layer.gqa_group) } else { queries };
        let partial_bytes = if splits > 1 { units * segments * held * (4 * layer.padded_dim() + 16) } else { 0 };
        let (partials, counters) =
            (self.scratch(Scratch::Partials, partial_bytes), self.scratch(Scratch::Counters, 4 * units));
        let args = |lowering: &Self| AttentionArgs {
            batch: lowering.batch(),
            sources: [k, v, q],
            kv_cache,
            gate: lowering.optional(attend.gate),
            out: lowering.address(attend.out),
            partials,
            counters,
            window: attention.window.unwrap_or(usize::MAX),
            max_segments: segments,
            scale: attention.scale,
            softcap: attention.softcap.unwrap_or(0.0),
        };
        self.launch("attention", Spec::Attention(layer), args(self), |_| [blocks, layer.kv_heads, splits])?;
        // WGSL has no fence between blocks, so the last of them cannot do this.
        if wgsl && splits > 1 {
            let spec =
                Spec::Merge { head_dim: layer.head_dim, gqa_group: layer.gqa_group, queries, segment_keys: segment };
            self.launch("merge", spec, args(self), |_| [rows, layer.kv_heads * layer.gqa_group, 1])?;
        }
        Ok(())
    }
}
