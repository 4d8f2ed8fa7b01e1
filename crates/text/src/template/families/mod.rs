//! Our own chat templates for some model families, for a file that has none in Jinja.
//!
//! Ollama keeps a model's template apart from its GGUF, in Go's template language, or else names a *renderer* in its
//! own code. Neither can be run here, but either tells the family. Each template gives the prompts of its family's real
//! one; the words in them are those that the models were trained on.

use lowbeam_format::TextAssets;
use serde_json::Value as Json;

/// Joins the files of a template. The earlier ones define macros and settings for the last.
macro_rules! parts {
    ($($name:literal),+) => {
        concat!(include_str!("content.jinja"), $(include_str!(concat!($name, ".jinja"))),+)
    };
}

const CHATML: FamilyTemplate = FamilyTemplate::new("ChatML", parts!("chatml"));
const GEMMA3: FamilyTemplate = FamilyTemplate::new("Gemma 3", parts!("gemma3"));
const GEMMA4_SMALL: FamilyTemplate = FamilyTemplate::new("Gemma 4 E2B and E4B", parts!("gemma4_tools", "gemma4"));
const GEMMA4_LARGE: FamilyTemplate = FamilyTemplate::new("Gemma 4", parts!("gemma4_large", "gemma4_tools", "gemma4"));
const GPT_OSS: FamilyTemplate = FamilyTemplate::new("gpt-oss", parts!("gpt_oss"));
const LLAMA2: FamilyTemplate = FamilyTemplate::new("Llama 2", parts!("llama2"));
const LLAMA3: FamilyTemplate = FamilyTemplate::new("Llama 3", parts!("llama3"));
const LLAMA3_1: FamilyTemplate = FamilyTemplate::new("Llama 3.1", parts!("llama3_1"));
const MISTRAL: FamilyTemplate = FamilyTemplate::new("Mistral 7B", parts!("mistral"));
const ZEPHYR: FamilyTemplate = FamilyTemplate::new("Zephyr", parts!("zephyr"));
const QWEN2_5: FamilyTemplate = FamilyTemplate::new("Qwen2.5", parts!("qwen_json_tools", "qwen2_5", "qwen_turns"));
const QWEN3: FamilyTemplate =
    FamilyTemplate::new("Qwen3", parts!("qwen_json_tools", "qwen_reasoning", "qwen3", "qwen_turns"));
const QWEN3_THINKING: FamilyTemplate = FamilyTemplate::new(
    "Qwen3 Thinking",
    parts!("qwen_json_tools", "qwen_reasoning", "qwen3", "qwen3_thinking", "qwen_turns"),
);
const QWEN3_CODER: FamilyTemplate =
    FamilyTemplate::new("Qwen3-Coder", parts!("qwen_xml_calls", "qwen3_coder", "qwen_turns"));
const QWEN3_5: FamilyTemplate =
    FamilyTemplate::new("Qwen3.5", parts!("qwen_xml_calls", "qwen_reasoning", "qwen3_5", "qwen_turns"));
const QWEN3_8: FamilyTemplate =
    FamilyTemplate::new("Qwen3.8", parts!("qwen3_8", "qwen_xml_calls", "qwen_reasoning", "qwen3_5", "qwen_turns"));
const QWEN4: FamilyTemplate = FamilyTemplate::new("Qwen4", parts!("qwen_reasoning", "qwen4"));

/// The texts that a Go template of each family holds. The first family whose texts are all there is the one.
const SIGNS: &[(&[&str], FamilyTemplate)] = &[
    (&["<|start|>", "<|channel|>"], GPT_OSS),
    (&["<|im_start|>assistant\n<think>\n{{"], QWEN3_THINKING),
    (&["<|im_start|>", "<think>"], QWEN3),
    (&["<|im_start|>", "<tool_call>"], QWEN2_5),
    (&["<|im_start|>"], CHATML),
    (&["<start_of_turn>"], GEMMA3),
    (&["<|start_header_id|>", "ipython"], LLAMA3_1),
    (&["<|start_header_id|>"], LLAMA3),
    (&["[INST]", "<<SYS>>"], LLAMA2),
    (&["[INST] "], MISTRAL),
    (&["<|assistant|>", "</s>"], ZEPHYR),
];

/// The chat template of a family of models.
#[derive(Clone, Copy, Debug)]
pub struct FamilyTemplate {
    /// The family's name, for the user.
    pub family: &'static str,
    /// The template in Jinja.
    pub source: &'static str,
}

impl FamilyTemplate {
    const fn new(family: &'static str, source: &'static str) -> Self {
        Self { family, source }
    }

    /// The template for a model that has none, because its family publishes the chat format as Python code.
    pub fn in_place_of_python(assets: &TextAssets) -> Option<Self> {
        let family = assets.model_type.as_deref()?.trim_end_matches("_text");
        let has_own = assets.chat_template.is_some() || !assets.named_templates.is_empty();
        (matches!(family, "qwen4" | "qwen4_moe") && !has_own).then_some(QWEN4)
    }

    /// The template that one of Ollama's renderers stands for, in a GGUF with this `metadata`.
    pub fn of_ollama_renderer(name: &str, metadata: &Json) -> Option<Self> {
        // Ollama's first renderer for Gemma 4 is for every size. Only the small models have per-layer embeddings.
        let is_small_gemma = metadata["gemma4.embedding_length_per_layer_input"].as_u64().is_some_and(|len| len > 0);
        match name {
            "gemma4" if is_small_gemma => Some(GEMMA4_SMALL),
            "gemma4-small" => Some(GEMMA4_SMALL),
            "gemma4" | "gemma4-large" => Some(GEMMA4_LARGE),
            "qwen3-coder" => Some(QWEN3_CODER),
            "qwen3.5" => Some(QWEN3_5),
            "qwen3.8" => Some(QWEN3_8),
            _ => None,
        }
    }

    /// The template that writes the same markers as a Go template. That is surer than going by the architecture, since
    /// a fine-tune often has another family's template.
    pub fn of_go_template(go_template: &str) -> Option<Self> {
        let go_template = go_template.replace("\r\n", "\n");
        // Phi-4 has ChatML's markers and one more.
        if go_template.contains("<|im_sep|>") {
            return None;
        }
        let has_all = |signs: &[&str]| signs.iter().all(|sign| go_template.contains(sign));
        SIGNS.iter().find(|(signs, _)| has_all(signs)).map(|&(_, template)| template)
    }
}
