//! The text models of Qwen2.5-VL and Qwen3-VL. They are Qwen2 and Qwen3, since their M-RoPE and their DeepStack bear
//! only on images, and come with the vision tower.

use super::prelude::*;
use super::qwen2::QWEN2;
use super::qwen3::{QWEN3, QWEN3_MOE};

pub const QWEN2_5_VL: Family = Family {
    name: "qwen2_5_vl",
    class: "Qwen2_5_VL",
    gguf_name: "qwen2vl",
    from_hf: |config| {
        let defaults = json!({
            "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80,
        });
        (QWEN2.from_hf)(&config.with_defaults(defaults))
    },
    ..QWEN2
};

pub const QWEN3_VL: Family = Family {
    name: "qwen3_vl",
    class: "Qwen3VL",
    gguf_name: "qwen3vl",
    from_hf: |config| (QWEN3.from_hf)(&qwen3_hf_config(config)?),
    from_gguf: |config, weights| (QWEN3.from_gguf)(without_deepstack(config), weights),
    ..QWEN3
};

pub const QWEN3_VL_MOE: Family = Family {
    name: "qwen3_vl_moe",
    class: "Qwen3VLMoe",
    gguf_name: "qwen3vlmoe",
    // The published checkpoints have their experts transposed, and those that transformers 5 saves may not.
    hf_layout: Layout { transposable_experts: true, ..Layout::HF },
    from_hf: |config| (QWEN3_MOE.from_hf)(&qwen3_hf_config(config)?),
    from_gguf: |config, weights| (QWEN3_MOE.from_gguf)(without_deepstack(config), weights),
    ..QWEN3_MOE
};

/// Gives Qwen3-VL's defaults, and refuses what Qwen3 has and it lacks.
fn qwen3_hf_config(config: &Config) -> Result<Config> {
    config.refuse(&["use_sliding_window"])?;
    config.expect("norm_topk_prob", true)?;
    let mut config = config.with_defaults(json!({"max_position_embeddings": 128_000, "rope_theta": 5e5}));
    config.set("norm_topk_prob", true);
    Ok(config)
}

/// Marks as read the number of layers to which an image's features are added.
fn without_deepstack(config: &Config) -> &Config {
    config.get("n_deepstack_layers");
    config
}
