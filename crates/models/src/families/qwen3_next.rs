//! Qwen3-Next and Qwen3-Coder-Next. They compute what Qwen3.5's MoE models do, but fuse the delta net's inputs by key
//! head.

use super::prelude::*;
use super::qwen3_5::{QWEN3_5, Qwen35, with_shared_expert};
use lowbeam_plan::HeadOrder;

pub const QWEN3_NEXT: Family = Family {
    name: "qwen3_next",
    class: "Qwen3Next",
    gguf_name: "qwen3next",
    // For this family, llama.cpp's converter leaves the value heads in their order.
    gguf_layout: Layout { head_order: HeadOrder::Grouped, ..QWEN3_5.gguf_layout },
    from_hf,
    from_gguf,
    ..QWEN3_5
};

fn from_hf(config: &Config) -> Result<Box<dyn Architecture>> {
    config.expect("decoder_sparse_step", 1)?;
    config.expect("mlp_only_layers", json!([]))?;
    let moe = hf::moe(config, config.optional_flag("norm_topk_prob")?.unwrap_or(true))?;
    let shared_width = config.optional_size("shared_expert_intermediate_size", MAX_WIDTH)?;
    Ok(complete(Qwen35::read_hf(config)?, with_shared_expert(moe, shared_width)))
}

fn from_gguf(config: &Config, weights: &mut Weights) -> Result<Box<dyn Architecture>> {
    Ok(complete(Qwen35::read_gguf(config, weights)?, with_shared_expert(gguf::moe(config)?, None)))
}

fn complete(mut qwen: Qwen35, moe: MoeArgs) -> Box<dyn Architecture> {
    qwen.delta_net.fused_by_key_head = true;
    qwen.moe = Some(moe);
    Box::new(qwen)
}
