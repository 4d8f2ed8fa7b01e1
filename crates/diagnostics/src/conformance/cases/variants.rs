//! Some of the other cases again: with an 8-bit KV cache, with long sequences, with skills, and without fusion.

use super::tolerance::{BYTE, HALF, TIES};
use super::{attention, elementwise, feed_forward, models, recurrent};
use crate::conformance::Case;
use crate::conformance::random_plan::RandomPlan;
use crate::conformance::script::LONG;
use crate::conformance::skills::{self, Skills};
use lowbeam_codec::Codec;
use lowbeam_plan::{Activation, Plan, Result, Skill};
use std::collections::BTreeMap;

/// The cases that have variants.
fn originals() -> impl Iterator<Item = Case> {
    let groups = [
        feed_forward::fused_cases(),
        feed_forward::moe_cases(),
        elementwise::cases(),
        attention::layer_cases(),
        attention::latent_cases(),
        recurrent::cases(),
        models::cases(),
    ];
    groups.into_iter().flatten()
}

/// The cases whose names begin with one of the prefixes. A prefix that matches none is a mistake in this file.
fn select(cases: impl Iterator<Item = Case>, prefixes: &[&str]) -> Vec<Case> {
    let chosen: Vec<Case> = cases.filter(|case| prefixes.iter().any(|prefix| case.name.starts_with(prefix))).collect();
    for prefix in prefixes {
        assert!(chosen.iter().any(|case| case.name.starts_with(prefix)), "no case's name begins with {prefix}");
    }
    chosen
}

/// The first case whose name begins with a prefix.
fn original(prefix: &str) -> Case {
    select(originals(), &[prefix]).remove(0)
}

pub fn int8_kv_cache_cases() -> Vec<Case> {
    let quantise_cache = |plan: Plan| plan.with_int8_kv_cache(true);
    let layers = [
        "attention 9/3",
        "attention 8/2",
        "attention 6/1",
        "attention 5/1",
        "attention 2/1",
        "attention 2/2",
        "attention 4/1",
        "attention to latents",
    ];
    let mut cases = Vec::new();
    for case in select(originals(), &layers) {
        let name = format!("8-bit cache, {}", case.name);
        cases.push(Case { tolerance: TIES, ..case.variant(name, quantise_cache) });
    }
    // Gemma 3 has layers of full attention and layers with a sliding window.
    let gemma = original("model gemma3 bf16").variant("8-bit cache, both kinds of page", quantise_cache);
    cases.push(Case { tolerance: BYTE, ..gemma });
    cases
}

/// Attention over so many keys that a back end splits them.
pub fn long_cases() -> Vec<Case> {
    let layers = [
        "attention 8/2",
        "attention 6/1",
        "attention 16/2",
        "attention 4/1",
        "8-bit cache, attention 9/3",
        "attention to latents, 3",
    ];
    let chosen = select(originals().chain(int8_kv_cache_cases()), &layers);
    chosen.into_iter().map(|case| Case { name: format!("long {}", case.name), scripts: &LONG, ..case }).collect()
}

pub fn skill_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let with_loras = [
        "fused f",
        "fused q4",
        "fused blr",
        "fused stack",
        "experts [Bf16]",
        "experts [Q4tp,",
        "model qwen3_5 ",
        "model qwen4_exp bf16",
    ];
    for case in select(originals(), &with_loras) {
        cases.push(Case { name: format!("skills as LoRAs of {}", case.name), skills: skills::loras, ..case });
    }
    let with_both_kinds = [
        "experts [Q4tp]",
        "model llama q4tp",
        "model gemma3 bf16",
        "model qwen3_5 bf16",
        "model gemma4 bf16",
        "model gpt_oss bf16",
        "model deepseek_v3 bf16",
    ];
    for case in select(originals(), &with_both_kinds) {
        cases.push(Case { name: format!("skills of both kinds of {}", case.name), skills: skills::mixed, ..case });
    }
    let wide_base = Case::new("skills that are narrower than the base", HALF, || swiglu_block(160));
    cases.push(Case { skills: narrower_blocks, ..wide_base });
    cases
}

fn swiglu_block(intermediate_size: usize) -> Result<Plan> {
    const HIDDEN_SIZE: usize = 64;
    RandomPlan::build(|plan| {
        let x = plan.input(HIDDEN_SIZE, 1.0)?;
        let gate = plan.linear(x, Codec::F16, intermediate_size)?;
        let up = plan.linear(x, Codec::F16, intermediate_size)?;
        let gate = plan.builder.activate(gate, Activation::Silu)?;
        let gated = plan.builder.mul(gate, up)?;
        let down = plan.linear(gated, Codec::F16, HIDDEN_SIZE)?;
        plan.builder.add(x, down)
    })
}

/// Two skills that replace a [`swiglu_block`] by narrower ones, with the base model between them.
fn narrower_blocks(base: &Plan) -> Result<Skills> {
    let skill = |intermediate_size| Skill::new(base, &swiglu_block(intermediate_size)?, BTreeMap::new());
    Ok([Some(skill(64)?), None, Some(skill(40)?)])
}

/// Fusion is only an optimisation, so a back end must also run each op as a stage of its own.
///
/// Most names do not repeat that of the original, so that a test which chooses the original does not get these too.
pub fn unfused_cases() -> Vec<Case> {
    let names = [
        ("fused f16 bf16 f16", "unfused block with LayerNorm and GELU"),
        ("fused stack", "unfused projections in four codecs"),
        ("experts [Q8TwoField]", "unfused MoE with a sigmoid router"),
        ("rows Rms norm of 24", "unfused norm of each head"),
        ("attention 5/1", "unfused attention with QK-norm, a window and a gate"),
        ("attention 3/1", "unfused attention with sinks and a norm of the values"),
        ("experts with biases", "unfused MoE with biases"),
        ("recurrent convolution of 37", "unfused convolution"),
        ("recurrent delta rule, 1", "unfused delta rule"),
        ("model llama q4tp", "unfused model llama q4tp"),
        ("model qwen3_moe bf16", "unfused model qwen3_moe bf16"),
        ("model qwen3_5 bf16", "unfused model qwen3_5 bf16"),
        ("model gemma3 bf16", "unfused model gemma3 bf16"),
    ];
    let unfused = |prefix: &str, name: &str| original(prefix).variant(name, Plan::unfused);
    let mut cases: Vec<Case> = names.into_iter().map(|(prefix, name)| unfused(prefix, name)).collect();
    cases.push(Case { skills: skills::mixed, ..unfused("fused Q4_0", "unfused block of Q4_0 with skills") });
    cases
}
