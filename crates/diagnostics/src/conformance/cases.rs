//! The cases.

use super::{Case, draft::Draft, script::LONG, skills};
use lowbeam_codec::{Codec, Tensor};
use lowbeam_plan::{
    Activation, Attention, Conv, Delta, HeadOrder, Index, NormKind, Plan, Result, Rope, Route, Skill, Value, WeightRole,
};

/// The same numbers, summed in another order.
const EXACT: f32 = 1e-4;
/// Something on the way is held in 16 bits.
const HALF: f32 = 2e-3;
/// Both sides round keys and values to 8 bits, and a number near a tie may go either way.
const TIES: f32 = 4e-3;
/// Something on the way is rounded to 8 bits.
const BYTE: f32 = 3e-2;
/// A whole model whose every product rounds its input to 8 bits.
const MODEL: f32 = 0.15;

#[derive(Default)]
struct List(Vec<Case>);

impl List {
    fn add(
        &mut self,
        name: String,
        tolerance: f32,
        body: impl Fn(&mut Draft) -> Result<Value> + Send + Sync + 'static,
    ) {
        self.0.push(Case::new(name, tolerance, move || Draft::build(&body)));
    }
}

/// A name begins with its kind: `linear`, `embed`, `fused`, `experts`, `rows`, `attention`, `recurrent`,
/// `model`, `8-bit`, `long` or `skills`.
pub fn cases() -> Vec<Case> {
    let mut list = List::default();
    codecs(&mut list);
    fused(&mut list);
    experts(&mut list);
    rows(&mut list);
    attention(&mut list);
    recurrent(&mut list);
    models(&mut list);
    byte_cache(&mut list);
    long(&mut list);
    skills(&mut list);
    list.0
}

fn models(list: &mut List) {
    for &family in lowbeam_models::TINY_FAMILIES {
        for (codec, tolerance) in [(Codec::Bf16, 0.01), (Codec::Q4tp, MODEL)] {
            let plan = move || Ok(lowbeam_models::random_tiny(family, codec)?.plan);
            list.0.push(Case { pooled: true, ..Case::new(format!("model {family} {codec}"), tolerance, plan) });
        }
    }
}

/// Some of the cases again, with an 8-bit cache.
fn byte_cache(list: &mut List) {
    let (mut layers, layouts) = (List::default(), ["9/3", "8/2", "6/1", "5/1", "2/1", "2/2"]);
    attention(&mut layers);
    for Case { name, plan, .. } in layers.0.into_iter().filter(|case| layouts.iter().any(|of| case.name.contains(of))) {
        list.0.push(Case::new(format!("8-bit cache, {name}"), TIES, move || Ok(plan()?.with_int8_kv_cache(true))));
    }
    let plan = || Ok(lowbeam_models::random_tiny("gemma3", Codec::Bf16)?.plan.with_int8_kv_cache(true));
    list.0.push(Case { pooled: true, ..Case::new("8-bit cache, both kinds of page".into(), BYTE, plan) });
}

/// Some of the cases again, with skills.
fn skills(list: &mut List) {
    let again = |wanted: &[&str]| {
        let mut all = List::default();
        [fused, experts, models].iter().for_each(|add| add(&mut all));
        all.0.retain(|case| wanted.iter().any(|start| case.name.starts_with(start)));
        all.0
    };
    let adapted =
        ["fused f", "fused q4", "fused blr", "fused stack", "experts [Bf16]", "experts [Q4tp,", "model qwen3_5 "];
    for case in again(&adapted) {
        list.0.push(Case { name: format!("skills as LoRAs of {}", case.name), skills: skills::loras, ..case });
    }
    for case in again(&["fused q4_0", "experts [Q4tp]", "model llama q4tp", "model gemma3 bf16", "model qwen3_5 bf16"])
    {
        list.0.push(Case { name: format!("skills of both kinds of {}", case.name), skills: skills::mixed, ..case });
    }
    fn block(width: usize) -> Result<Plan> {
        Draft::build(&|d| {
            let x = d.input(64, 1.0)?;
            let (gate, up) = (d.linear(x, Codec::F16, width)?, d.linear(x, Codec::F16, width)?);
            let gate = d.plan.activate(gate, Activation::Silu)?;
            let product = d.plan.mul(gate, up)?;
            let down = d.linear(product, Codec::F16, 64)?;
            d.plan.add(x, down)
        })
    }
    let skills = |plan: &Plan| {
        let narrow = |width| Skill::new(plan, &block(width)?, Default::default()).map(Some);
        Ok([narrow(64)?, None, narrow(40)?])
    };
    list.0.push(Case { skills, ..Case::new("skills that are narrower than the base".into(), HALF, || block(160)) });
}

/// Some of the cases of attention again, over more keys.
fn long(list: &mut List) {
    let mut layers = List::default();
    attention(&mut layers);
    byte_cache(&mut layers);
    let wanted = ["attention 8/2", "attention 6/1", "attention 16/2", "8-bit cache, attention 9/3"];
    for case in layers.0.into_iter().filter(|case| wanted.iter().any(|start| case.name.starts_with(start))) {
        list.0.push(Case { name: format!("long {}", case.name), scripts: &LONG, ..case });
    }
}

fn codecs(list: &mut List) {
    for &codec in Codec::ALL {
        let fit = |cols: usize| cols.next_multiple_of(codec.col_multiple());
        for (rows, cols) in [(64, 512), (37, fit(75)), (9, fit(13)), (130, fit(1300))] {
            list.add(
                format!("linear {codec} {rows}x{cols}"),
                if codec == Codec::Blr { BYTE } else { EXACT },
                move |d| {
                    let matrix = d.matrix(codec, rows, cols)?;
                    let (x, weight) = (d.rounded_input(&matrix)?, d.plan.weight(matrix));
                    d.plan.linear(x, weight, None)
                },
            );
        }
        let cols = fit(75);
        list.add(format!("embed {codec}"), EXACT, move |d| {
            let table = d.weight(codec, 53, cols)?;
            d.plan.embed(table, Index::Token, 1.5)
        });
    }
    // CUDA cuts a wide input into slices.
    for (cols, paths, rank) in [(200, 1, 8), (200, 2, 40), (200, 1, 136), (8704, 2, 24)] {
        list.add(format!("linear blr of {cols} columns, {paths} paths of rank {rank}"), BYTE, move |d| {
            let weight = d.plan.weight(Tensor::random_blr("weights", 150, cols, paths, rank, 3)?.matrix()?);
            let x = d.input(cols, 1.0)?;
            d.plan.linear(x, weight, None)
        });
    }
    // A back end may round this input more finely than others.
    for codec in [Codec::Q1g, Codec::Q1t] {
        list.add(format!("linear {codec} before a convolution"), HALF, move |d| {
            let matrix = d.matrix(codec, 70, 256)?;
            let (x, weight) =
                (d.rounded_input(&matrix)?, d.plan.named_weight(matrix, WeightRole::RecurrentInput, "qkv"));
            let (y, weights) = (d.plan.linear(x, weight, None)?, d.vector(70 * 2, 0.0, 1.0));
            d.plan.conv(y, Conv { taps: 2, weights })
        });
    }
    list.add("linear of chosen rows".into(), EXACT, |d| {
        let matrix = d.matrix(Codec::Q4tp, 90, 96)?.select_rows((0..45).rev().map(|row| 2 * row))?;
        let (x, weight) = (d.rounded_input(&matrix)?, d.plan.weight(matrix));
        d.plan.linear(x, weight, None)
    });
}

fn fused(list: &mut List) {
    use {Activation::*, Codec::*};
    let blocks = [
        ([F32, F32, F32], [72, 100], NormKind::Rms, Silu, 1.0),
        ([F16, Bf16, F16], [96, 48], NormKind::Layer, GeluErf, 1.0),
        ([Q4_0, Q4_0, Q8_0], [96, 160], NormKind::Rms, GeluTanh, 1.0),
        ([Q4K, Q6K, Q5K], [256, 512], NormKind::Layer, Silu, 1.0),
        ([Q8TwoField, Q8TwoField, Q8Row], [72, 100], NormKind::Rms, Silu, 1.0),
        ([Q2tp, F16, Q1t], [64, 96], NormKind::Rms, Sigmoid, 1.0),
        ([Blr, Blr, Blr], [256, 392], NormKind::Rms, Silu, 1.0),
        ([Q1g, Q1g, Blr], [128, 8192], NormKind::Rms, Silu, 1.0),
        ([Q1t, Q1g, Q1], [128, 608], NormKind::Rms, Silu, 1.0),
        ([VbitRo, Q4tp, Q1s], [64, 96], NormKind::Rms, Silu, 1.0),
        ([F16, F16, F16], [64, 96], NormKind::Rms, Silu, 3e5),
        ([Q4tp, Q4tp, Q4tp], [64, 96], NormKind::Rms, Silu, 3e5),
    ];
    for ([gate, up, down], [hidden, width], kind, activation, size) in blocks {
        let tolerance = if gate.is_float() { HALF } else { 2.0 * BYTE };
        list.add(
            format!("fused {gate} {up} {down}, {kind:?} {activation:?}, inputs near {size}"),
            tolerance,
            move |d| {
                let (x, mut norm) = (d.input(hidden, 1.0)?, d.norm(kind, hidden));
                norm.weight = norm.weight.iter().map(|gain| gain * size).collect();
                let (normed, gate, bias) =
                    (d.plan.norm(x, norm)?, d.weight(gate, width, hidden)?, d.vector(width, 0.0, 0.5));
                let (gate, up) = (d.plan.linear(normed, gate, Some(bias))?, d.linear(normed, up, width)?);
                let gate = d.plan.activate(gate, activation)?;
                let product = d.plan.mul(gate, up)?;
                let down = d.linear(product, down, hidden)?;
                d.plan.add(x, down)
            },
        );
    }
    list.add("fused stack of unequal projections".into(), BYTE, |d| {
        let (x, norm) = (d.input(256, 1.0)?, d.norm(NormKind::Rms, 256));
        let x = d.plan.norm(x, norm)?;
        let (a, b, c, gate) =
            (d.linear(x, Q4K, 50)?, d.linear(x, Q6K, 50)?, d.linear(x, Q4_0, 50)?, d.linear(x, F16, 1)?);
        let (sum, gate) = (d.plan.add(a, b)?, d.plan.activate(gate, Sigmoid)?);
        let gated = d.plan.mul(c, gate)?;
        d.plan.add(sum, gated)
    });
}

fn experts(list: &mut List) {
    use Codec::*;
    let mixtures: [(&[Codec], _, _, _, _); 6] = [
        (&[Bf16], [72, 40], 5, 2, false),
        (&[Q4tp], [128, 64], 16, 4, false),
        (&[Q1, Q1t], [64, 96], 5, 2, false),
        (&[Blr], [256, 264], 4, 2, false),
        (&[Q8TwoField], [64, 96], 3, 3, true),
        (&[Q4tp, Q8TwoField, Q2tp, F16, VbitRo], [64, 96], 7, 2, true),
    ];
    for (codecs, [hidden, width], count, top_k, sigmoid) in mixtures {
        let tolerance = if codecs[0].is_float() { HALF } else { 2.0 * BYTE };
        list.add(format!("experts {codecs:?}, {top_k} of {count}"), tolerance, move |d| {
            let (x, scores, bias) =
                (d.input(hidden, 2.0)?, d.input(count, 2.0)?, sigmoid.then(|| d.vector(count, 0.0, 0.2)));
            let route = d.plan.route(scores, Route { top_k, sigmoid, bias, normalize: !sigmoid, scale: 1.5 })?;
            let mut project = |x: Value, rows: usize, cols: usize| {
                let weights = codecs
                    .iter()
                    .cycle()
                    .take(count)
                    .map(|&codec| d.weight(codec, rows, cols))
                    .collect::<Result<_>>()?;
                d.plan.experts(x, route, weights)
            };
            let (gate, up) = (project(x, width, hidden)?, project(x, width, hidden)?);
            let gate = d.plan.activate(gate, Activation::Silu)?;
            let product = d.plan.mul(gate, up)?;
            let downs = codecs
                .iter()
                .cycle()
                .take(count)
                .map(|&codec| d.weight(codec, hidden, width))
                .collect::<Result<_>>()?;
            let down = d.plan.experts(product, route, downs)?;
            let combined = d.plan.combine(down, route)?;
            d.plan.add(x, combined)
        });
    }
}

fn rows(list: &mut List) {
    use Activation::*;
    for activation in [Silu, GeluTanh, GeluErf, Sigmoid, Softcap(5.0), Scale(0.3)] {
        for spread in [4.0, 1e5] {
            list.add(format!("rows {activation:?} within {spread}"), EXACT, move |d| {
                let x = d.input(45, spread)?;
                d.plan.activate(x, activation)
            });
        }
    }
    for (kind, width, run) in [(NormKind::Rms, 1100, 1100), (NormKind::Layer, 75, 75), (NormKind::Rms, 72, 24)] {
        list.add(format!("rows {kind:?} norm of {run} in {width}"), EXACT, move |d| {
            let (plus, times, x, norm) =
                (d.input(width, 1.0)?, d.input(width, 1.0)?, d.input(width, 1e5)?, d.norm(kind, run));
            let normed = d.plan.norm(x, norm)?;
            let product = d.plan.mul(normed, times)?;
            d.plan.add(plus, product)
        });
    }
    list.add("rows by position".into(), EXACT, |d| {
        let (x, table) = (d.input(40, 0.2)?, d.weight(Codec::F32, 256, 40)?);
        let positions = d.plan.embed(table, Index::Position, 1.0)?;
        d.plan.add(x, positions)
    });
}

fn attention(list: &mut List) {
    let layers = [
        // heads, key/value heads, head size, rotated, window, softcap, the values' size
        (4, 4, 64, 0, None, None, 1.0),
        (9, 3, 64, 64, None, None, 1.0),
        (8, 2, 128, 128, None, None, 3e5),
        (6, 1, 256, 64, None, None, 1.0),
        (16, 2, 128, 128, Some(100), None, 1.0),
        (20, 1, 32, 32, Some(64), None, 1.0),
        (5, 1, 24, 12, Some(16), Some(3.0), 1.0),
        (2, 1, 80, 80, Some(1), None, 1.0),
        (2, 2, 7, 4, None, Some(50.0), 1.0),
    ];
    for (heads, kv_heads, head_dim, rotated, window, softcap, size) in layers {
        let attention = Attention {
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            scale: (head_dim as f32).powf(-0.5),
            window,
            softcap,
        };
        let name = format!("attention {heads}/{kv_heads} heads of {head_dim}, window {window:?}, values near {size}");
        list.add(name, HALF, move |d| {
            let frequencies = (0..rotated / 2).map(|i| 1e4f32.powf(-2.0 * i as f32 / rotated as f32)).collect();
            let rope = Rope { head_dim, frequencies, magnitude: 1.1 };
            let mut side = |heads: usize| {
                let (x, norm) = (d.input(heads * head_dim, 2.0)?, d.norm(NormKind::Rms, head_dim));
                let x = if kv_heads < 3 { d.plan.norm(x, norm)? } else { x };
                if rotated > 0 { d.plan.rope(x, rope.clone()) } else { Ok(x) }
            };
            let (q, k, v) = (side(heads)?, side(kv_heads)?, d.input(kv_heads * head_dim, size)?);
            let (gate, mixed) = (d.input(heads * head_dim, 1.0)?, d.plan.attention(q, k, v, attention)?);
            if kv_heads == 1 { d.plan.mul(mixed, gate) } else { Ok(mixed) }
        });
    }
}

fn recurrent(list: &mut List) {
    for (width, taps) in [(1100, 4), (37, 2), (16, 1), (50, 7)] {
        list.add(format!("recurrent convolution of {width} by {taps}"), EXACT, move |d| {
            let (x, weights) = (d.input(width, 2.0)?, d.vector(width * taps, 0.0, 1.0));
            let convolved = d.plan.conv(x, Conv { taps, weights })?;
            d.plan.activate(convolved, Activation::Silu)
        });
    }
    for (codec, taps) in [(Codec::Q4tp, 4), (Codec::F16, 1)] {
        list.add(format!("recurrent convolution by {taps} of a {codec} product"), HALF, move |d| {
            let matrix = d.matrix(codec, 4500, 128)?;
            let (x, weight) =
                (d.rounded_input(&matrix)?, d.plan.named_weight(matrix, WeightRole::RecurrentInput, "qkv"));
            let (y, weights) = (d.plan.linear(x, weight, None)?, d.vector(4500 * taps, 0.0, 1.0));
            let convolved = d.plan.conv(y, Conv { taps, weights })?;
            d.plan.activate(convolved, Activation::Silu)
        });
    }
    let layers = [
        (2, 6, 128, 128, HeadOrder::Grouped, 0.1),
        (2, 4, 32, 32, HeadOrder::Tiled, 30.0),
        (1, 3, 20, 27, HeadOrder::Grouped, 0.01),
    ];
    for (key_heads, value_heads, key_dim, value_dim, order, rate) in layers {
        list.add(
            format!("recurrent delta rule, {key_heads} heads of {key_dim} and {value_heads} of {value_dim}"),
            HALF,
            move |d| {
                let (decay, dt_bias) = (d.vector(value_heads, -rate, rate), d.vector(value_heads, 0.0, 1.0));
                let delta = Delta { key_heads, value_heads, key_dim, value_dim, order, decay, dt_bias };
                let (qkv, gate) = (
                    d.input(2 * key_heads * key_dim + value_heads * value_dim, 2.0)?,
                    d.input(value_heads * value_dim, 1.0)?,
                );
                let (a, b, norm) =
                    (d.input(value_heads, 3.0)?, d.input(value_heads, 3.0)?, d.norm(NormKind::Rms, value_dim));
                let mixed = d.plan.delta(qkv, a, b, delta)?;
                let normed = d.plan.norm(mixed, norm)?;
                d.plan.mul(normed, gate)
            },
        );
    }
}
