//! Describes a model in GGUF's keys, from its plan.
//!
//! The description may be wrong where the keys cannot say what the model does. The caller finds that out by building
//! the model from it again. So only keys that llama.cpp reads may be written here.

use crate::Result;
use crate::limits::MAX_CONTEXT;
use crate::load::family_and_config;
use crate::model::Model;
use crate::rope::{RopeArgs, Scaling, Yarn};
use lowbeam_format::{
    Checkpoint, GgufMetadata,
    GgufValue::{self, F32, Text, U32},
};
use lowbeam_plan::{Activation, Op, Section};

/// The keys under the architecture's name.
struct Keys {
    architecture: &'static str,
    metadata: GgufMetadata,
}

pub fn describe(checkpoint: &Checkpoint, model: &Model) -> Result<GgufMetadata> {
    let architecture = model.origin.family.gguf_name;
    let mut keys = Keys { architecture, metadata: GgufMetadata::default() };
    keys.metadata.set("general.architecture", Text(architecture));
    keys.metadata.set("general.type", Text("model"));

    // The model's own figure has YaRN's stretch in it.
    let context = family_and_config(checkpoint)?.1.optional_size("max_position_embeddings", MAX_CONTEXT)?;
    keys.size("block_count", model.layers);
    keys.size("context_length", context.unwrap_or(model.context));
    keys.size("embedding_length", model.hidden);
    keys.size("vocab_size", model.plan.output_width());
    let rows_of = |ending: &str| {
        let mut matrices = model.origin.weights.matrices();
        matrices.find(|record| record.key.canonical_name().ends_with(ending)).map(|record| record.matrix.rows())
    };
    let expert_width = rows_of(".experts.0.up_proj.weight");
    keys.size("feed_forward_length", rows_of(".mlp.up_proj.weight").or(expert_width).unwrap_or(0));
    if let Some(width) = expert_width {
        keys.size("expert_feed_forward_length", width);
    }
    keys.describe_ops(model);
    Ok(keys.metadata)
}

impl Keys {
    fn set(&mut self, key: &str, value: GgufValue) {
        self.metadata.set(&format!("{}.{key}", self.architecture), value);
    }

    /// Loading has limited every size to far less than 32 bits hold.
    fn size(&mut self, key: &str, size: usize) {
        self.set(key, U32(size as u32));
    }

    fn describe_ops(&mut self, model: &Model) {
        let is_gemma3 = self.architecture == "gemma3";
        // This is the RoPE of the attention that comes next.
        let mut rope = None;
        for node in model.plan.model_nodes() {
            match &node.op {
                Op::Norm { norm, .. } => self.set("attention.layer_norm_rms_epsilon", F32(norm.epsilon)),
                Op::Rope { rope: used, .. } => rope = model.origin.ropes.iter().find(|known| known.rope == *used),
                Op::Attention { attention, .. } => {
                    self.size("attention.head_count", attention.heads);
                    self.size("attention.head_count_kv", attention.kv_heads);
                    self.size("attention.key_length", attention.head_dim);
                    self.size("attention.value_length", attention.value_dim);
                    if let Some(cap) = attention.softcap {
                        self.set("attn_logit_softcapping", F32(cap));
                    }
                    // llama.cpp gives the other families no window.
                    if let Some(window) = attention.window.filter(|_| self.architecture.starts_with("gemma")) {
                        self.size("attention.sliding_window", window);
                    }
                    match rope {
                        Some(local) if is_gemma3 && attention.window.is_some() => {
                            self.set("rope.freq_base_swa", F32(local.args.base as f32));
                        }
                        Some(global) => self.describe_rope(&global.args),
                        None => {}
                    }
                }
                Op::Route { route, .. } => self.size("expert_used_count", route.top_k),
                Op::Experts { weights, .. } => self.size("expert_count", weights.len()),
                &Op::Activate { activation: Activation::Softcap(cap), .. } if node.section == Section::LmHead => {
                    self.set("final_logit_softcapping", F32(cap));
                }
                _ => {}
            }
        }
    }

    fn describe_rope(&mut self, rope: &RopeArgs) {
        self.size("rope.dimension_count", rope.rotary_dim);
        self.set("rope.freq_base", F32(rope.base as f32));
        match &rope.scaling {
            // Llama 3's scaling becomes a tensor.
            Scaling::None | Scaling::Llama3 { .. } => {}
            Scaling::Linear(factor) => {
                self.set("rope.scaling.type", Text("linear"));
                self.set("rope.scaling.factor", F32(*factor as f32));
            }
            Scaling::Yarn(yarn) => {
                self.set("rope.scaling.type", Text("yarn"));
                self.set("rope.scaling.factor", F32(yarn.factor as f32));
                self.size("rope.scaling.original_context_length", yarn.original_context);
                if yarn.beta_fast != Yarn::BETA_FAST || yarn.beta_slow != Yarn::BETA_SLOW {
                    self.set("rope.scaling.yarn_beta_fast", F32(yarn.beta_fast as f32));
                    self.set("rope.scaling.yarn_beta_slow", F32(yarn.beta_slow as f32));
                }
            }
        }
    }
}
