//! Attention in many layouts of heads, RoPE by itself, and layers that share a KV cache.

use super::tolerance::{EXACT, HALF, TIES};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use crate::conformance::script::{LONG, WHOLE};
use lowbeam_codec::Codec;
use lowbeam_plan::{Attention, Indexer, NormKind, Result, Rope, Sparsity, Temperature, Value};
use std::num::NonZeroU32;

/// The usual RoPE, which rotates the first `rotary_dim` numbers of each head. It has a factor, as YaRN does.
fn rope(head_dim: usize, rotary_dim: usize) -> Rope {
    let frequencies = (0..rotary_dim / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / rotary_dim as f32)).collect();
    Rope { head_dim, frequencies, magnitude: 1.1, temperature: None, axes: None }
}

/// One attention layer, whose queries, keys and values are inputs.
///
/// So that few layers cover much, those with fewer than three KV heads have QK-norm, and those with one have a gate.
#[derive(Clone, Copy)]
pub struct Layer {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many numbers of each head RoPE rotates, if the layer has RoPE.
    pub rotary_dim: Option<usize>,
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    /// The values lie within plus or minus this.
    pub value_spread: f32,
    pub has_value_norm: bool,
    pub has_sinks: bool,
    /// Whether RoPE's pairs take the three axes of M-RoPE in turn.
    pub has_mrope: bool,
}

impl Layer {
    /// Full attention, with RoPE of the whole head.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            rotary_dim: Some(head_dim),
            window: None,
            softcap: None,
            value_spread: 1.0,
            has_value_norm: false,
            has_sinks: false,
            has_mrope: false,
        }
    }

    pub fn attention(&self) -> Attention {
        let Self { heads, kv_heads, head_dim, window, softcap, .. } = *self;
        let scale = (head_dim as f32).powf(-0.5);
        Attention {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale,
            window,
            softcap,
            values_are_keys: false,
            bidirectional: false,
            sees_whole_images: false,
        }
    }

    /// Its kind of RoPE, for heads of any size.
    pub fn rope(&self, head_dim: usize, rotary_dim: usize) -> Rope {
        let axes = self.has_mrope.then(|| (0..rotary_dim / 2).map(|pair| (pair % 3) as u8).collect());
        Rope { axes, ..rope(head_dim, rotary_dim) }
    }

    pub fn queries(&self, plan: &mut RandomPlan) -> Result<Value> {
        self.rotated_heads(plan, self.heads)
    }

    pub fn keys(&self, plan: &mut RandomPlan) -> Result<Value> {
        self.rotated_heads(plan, self.kv_heads)
    }

    pub fn values(&self, plan: &mut RandomPlan) -> Result<Value> {
        let x = plan.input(self.kv_heads * self.head_dim, self.value_spread)?;
        if !self.has_value_norm {
            return Ok(x);
        }
        let norm = plan.norm(NormKind::Rms, self.head_dim);
        plan.builder.norm(x, norm)
    }

    /// An input of so many heads, after the layer's QK-norm and RoPE.
    fn rotated_heads(&self, plan: &mut RandomPlan, heads: usize) -> Result<Value> {
        let mut x = plan.input(heads * self.head_dim, 2.0)?;
        let norm = plan.norm(NormKind::Rms, self.head_dim);
        if self.kv_heads < 3 {
            x = plan.builder.norm(x, norm)?;
        }
        if let Some(rotary_dim) = self.rotary_dim {
            x = plan.builder.rope(x, self.rope(self.head_dim, rotary_dim))?;
        }
        Ok(x)
    }

    fn case(self) -> Case {
        let Self { heads, kv_heads, head_dim, window, value_spread, .. } = self;
        let mut name =
            format!("attention {heads}/{kv_heads} heads of {head_dim}, window {window:?}, values near {value_spread}");
        if self.has_sinks {
            name += ", sinks";
        }
        Case::of_ops(name, HALF, move |plan| {
            let q = self.queries(plan)?;
            let k = self.keys(plan)?;
            let v = self.values(plan)?;
            let gate = plan.input(heads * head_dim, 1.0)?;
            // They range from sinks that hardly count to some that outweigh a hundred keys.
            let sinks = self.has_sinks.then(|| plan.vector(heads, 2.0, 4.0));
            let attended = plan.builder.attention_with_sinks(q, k, v, self.attention(), sinks)?;
            if kv_heads == 1 { plan.builder.mul(attended, gate) } else { Ok(attended) }
        })
    }
}

pub fn layer_cases() -> Vec<Case> {
    let layers = [
        Layer { rotary_dim: None, ..Layer::new(4, 4, 64) },
        Layer::new(9, 3, 64),
        // These values are beyond the range of f16.
        Layer { value_spread: 3e5, ..Layer::new(8, 2, 128) },
        Layer { rotary_dim: Some(64), ..Layer::new(6, 1, 256) },
        Layer { window: Some(100), ..Layer::new(16, 2, 128) },
        Layer { window: Some(64), ..Layer::new(20, 1, 32) },
        Layer { rotary_dim: Some(12), window: Some(16), softcap: Some(3.0), ..Layer::new(5, 1, 24) },
        Layer { window: Some(1), ..Layer::new(2, 1, 80) },
        Layer { rotary_dim: Some(4), softcap: Some(50.0), ..Layer::new(2, 2, 7) },
        Layer { has_sinks: true, ..Layer::new(12, 4, 64) },
        Layer { has_sinks: true, has_value_norm: true, window: Some(40), ..Layer::new(3, 1, 20) },
        Layer { has_sinks: true, has_value_norm: true, value_spread: 30.0, ..Layer::new(4, 1, 512) },
    ];
    layers.into_iter().map(Layer::case).collect()
}

/// RoPE with no attention after it, which therefore is a stage of its own.
pub fn rope_cases() -> Vec<Case> {
    let case = |heads: usize, head_dim: usize, rotary_dim: usize| {
        Case::of_ops(format!("rope of {rotary_dim} numbers in {heads} heads of {head_dim}"), EXACT, move |plan| {
            let x = plan.input(heads * head_dim, 2.0)?;
            plan.builder.rope(x, rope(head_dim, rotary_dim))
        })
    };
    vec![case(5, 64, 64), case(3, 45, 14), case(1, 3, 2)]
}

/// Queries and keys that rotate different numbers of pairs, which one attention kernel cannot do.
pub fn unequal_rope_cases() -> Vec<Case> {
    let case = |query_pairs: usize, key_pairs: usize| {
        let name = format!("attention whose queries rotate {query_pairs} pairs, and its keys {key_pairs}");
        Case::of_ops(name, HALF, move |plan| {
            let rotating = |pairs| Layer { rotary_dim: (pairs > 0).then_some(2 * pairs), ..Layer::new(4, 2, 32) };
            let layer = rotating(query_pairs);
            let q = layer.queries(plan)?;
            let k = rotating(key_pairs).keys(plan)?;
            let v = layer.values(plan)?;
            plan.builder.attention(q, k, v, layer.attention())
        })
    };
    vec![case(16, 5), case(3, 16), case(0, 16)]
}

/// Queries whose RoPE has a temperature, and so a table that is not the keys'.
pub fn temperature_cases() -> Vec<Case> {
    const PERIOD: NonZeroU32 = NonZeroU32::new(23).unwrap();
    vec![Case::of_ops("attention with a temperature", HALF, |plan| {
        let layer = Layer::new(4, 2, 32);
        let temperature = Some(Temperature { beta: 0.4, period: PERIOD });
        let q = plan.input(layer.heads * layer.head_dim, 2.0)?;
        let q = plan.builder.rope(q, Rope { temperature, ..rope(layer.head_dim, layer.head_dim) })?;
        let k = layer.keys(plan)?;
        let v = layer.values(plan)?;
        plan.builder.attention(q, k, v, layer.attention())
    })]
}

/// Attention whose values are its keys. The first case has the sizes of GLM-4.7-Flash.
pub fn latent_cases() -> Vec<Case> {
    let case = |heads: usize, head_dim: usize, rotary_dim: usize| {
        Case::of_ops(format!("attention to latents, {heads} heads of {head_dim}"), HALF, move |plan| {
            let layer = Layer { rotary_dim: Some(rotary_dim), ..Layer::new(heads, 1, head_dim) };
            let q = layer.queries(plan)?;
            let k = layer.keys(plan)?;
            plan.builder.attention(q, k, k, Attention { values_are_keys: true, ..layer.attention() })
        })
    };
    vec![case(20, 576, 64), case(3, 75, 6), joined_latents(5, 32, 288)]
}

/// The same with heads that are joined from a part that RoPE rotates and a latent, which CUDA reads where they are.
fn joined_latents(heads: usize, rotary_dim: usize, latent_dim: usize) -> Case {
    Case::of_ops(format!("attention to latents, {heads} heads of {rotary_dim} and {latent_dim}"), HALF, move |plan| {
        let head_dim = rotary_dim + latent_dim;
        let mut joined = |heads: usize| {
            let front = plan.input(heads * rotary_dim, 2.0)?;
            let latent = plan.input(heads * latent_dim, 1.0)?;
            let x = plan.builder.join_heads(front, Some(latent), heads)?;
            plan.builder.rope(x, rope(head_dim, rotary_dim))
        };
        let q = joined(heads)?;
        let k = joined(1)?;
        let attention = Attention { values_are_keys: true, ..Layer::new(heads, 1, head_dim).attention() };
        plan.builder.attention(q, k, k, attention)
    })
}

/// Heads that are split off, multiplied by a matrix each, and joined with others. The first case has as many heads as
/// DeepSeek V3.
pub fn head_matmul_cases() -> Vec<Case> {
    let case = |heads: usize, start: usize, [rows, cols]: [usize; 2]| {
        Case::of_ops(format!("experts as {heads} heads of {rows}x{cols}"), HALF, move |plan| {
            let x = plan.input(heads * (start + cols), 1.0)?;
            let front = plan.input(heads * 3, 1.0)?;
            let weights = (0..heads).map(|_| plan.weight(Codec::F16, rows, cols)).collect::<Result<_>>()?;
            let route = plan.builder.head_route(heads)?;
            let split = plan.builder.split_heads(x, heads, start)?;
            let multiplied = plan.builder.experts(split, route, weights)?;
            plan.builder.join_heads(front, Some(multiplied), heads)
        })
    };
    vec![case(128, 0, [16, 32]), case(5, 7, [37, 45]), case(3, 8, [20, 64])]
}

pub fn shared_cache_cases() -> Vec<Case> {
    vec![shared_cache(2, None), shared_cache(3, Some(40))]
}

/// The sum of several layers that share one KV cache. A layer with a cache of its own comes after the first of them,
/// so that a back end cannot pass by using whichever cache came last.
fn shared_cache(sharing_layers: usize, window: Option<usize>) -> Case {
    let name = format!("attention of {sharing_layers} layers that share a KV cache, window {window:?}");
    Case::of_ops(name, HALF, move |plan| {
        let layer = Layer { window, ..Layer::new(4, 2, 32) };
        let mut with_new_cache = || {
            let q = layer.queries(plan)?;
            let k = layer.keys(plan)?;
            let v = layer.values(plan)?;
            plan.builder.attention(q, k, v, layer.attention())
        };
        let owner = with_new_cache()?;
        let unrelated = with_new_cache()?;
        let mut sum = plan.builder.add(owner, unrelated)?;
        for _ in 1..sharing_layers {
            let q = layer.queries(plan)?;
            let attended = plan.builder.attention_with_shared_cache(q, owner, layer.attention())?;
            sum = plan.builder.add(sum, attended)?;
        }
        Ok(sum)
    })
}

/// Bidirectional attention. Each case adds up two full layers, which share their scratch memory, and one with a window.
pub fn bidirectional_cases() -> Vec<Case> {
    let case = |layer: Layer, window: usize| {
        let Layer { heads, kv_heads, head_dim, .. } = layer;
        let name = format!("encoder attention, {heads}/{kv_heads} heads of {head_dim}");
        let case = Case::of_ops(name, HALF, move |plan| {
            let mut attend = |layer: Layer| {
                let q = layer.queries(plan)?;
                let k = layer.keys(plan)?;
                let v = layer.values(plan)?;
                plan.builder.attention(q, k, v, Attention { bidirectional: true, ..layer.attention() })
            };
            let first = attend(layer)?;
            let second = attend(layer)?;
            let windowed = attend(Layer { window: Some(window), ..layer })?;
            let sum = plan.builder.add(first, second)?;
            plan.builder.add(sum, windowed)
        });
        Case { scripts: &WHOLE, ..case }
    };
    vec![case(Layer { rotary_dim: None, ..Layer::new(3, 3, 64) }, 20), case(Layer::new(3, 1, 32), 129)]
}

/// Sparse attention, whose sequences begin within their budget and then outgrow it.
pub fn sparse_cases() -> Vec<Case> {
    let partly_rotary = Layer { rotary_dim: Some(64), ..Layer::new(8, 1, 256) };
    let int8 = sparse(Layer::new(4, 2, 32), [3, 32], Sparsity { block_len: 4, kept_blocks: 18 });
    let int8_name = format!("{}, 8-bit cache", int8.name);
    vec![
        sparse(partly_rotary, [4, 256], Sparsity { block_len: 4, kept_blocks: 32 }),
        // With one index head, half of all scores tie at 0.
        sparse(Layer::new(20, 1, 24), [1, 36], Sparsity { block_len: 4, kept_blocks: 11 }),
        sparse(Layer::new(3, 3, 16), [16, 16], Sparsity { block_len: 16, kept_blocks: 2 }),
        Case { tolerance: TIES, ..int8.variant(int8_name, |plan| plan.with_int8_kv_cache(true)) },
        Case { scripts: &LONG, ..sparse(Layer::new(2, 1, 32), [2, 32], Sparsity { block_len: 4, kept_blocks: 150 }) },
    ]
}

pub fn sparse(layer: Layer, [index_heads, index_dim]: [usize; 2], sparsity: Sparsity) -> Case {
    let Layer { heads, kv_heads, head_dim, .. } = layer;
    let Sparsity { block_len, kept_blocks } = sparsity;
    let name = format!("sparse {heads}/{kv_heads} heads of {head_dim}, {kept_blocks} blocks of {block_len}");
    Case::of_ops(name, HALF, move |plan| {
        let index_queries = plan.input(index_heads * index_dim, 2.0)?;
        let index_keys = plan.input(index_dim, 2.0)?;
        let indexer = Indexer {
            heads: index_heads,
            query_norm: plan.norm(NormKind::Rms, index_dim),
            key_norm: plan.norm(NormKind::Rms, index_dim),
            rope: layer.rope(index_dim, layer.rotary_dim.unwrap_or(head_dim)),
            sparsity,
        };
        let selection = plan.builder.select_blocks(index_queries, index_keys, indexer)?;
        let sources = [layer.queries(plan)?, layer.keys(plan)?, layer.values(plan)?];
        let gate = plan.input(heads * head_dim, 1.0)?;
        let attended = plan.builder.sparse_attention(sources, selection, layer.attention())?;
        plan.builder.mul(attended, gate)
    })
}
