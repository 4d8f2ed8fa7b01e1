//! Our templates for files that have none, against the real ones, by way of `data/make_family_templates.py`.

use std::sync::LazyLock;

use lowbeam_format::TextAssets;
use lowbeam_text::{ChatTemplate, FamilyTemplate, Prompt, RenderOptions, Result, Tokenizer, Tool, Tools};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{assert_refused, assets, case, render, typed, user};

static RECORD: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("../data/family_templates.json")).unwrap());

/// A family, and the least of a Go template that marks it.
const GO_TEMPLATES: [(&str, &str); 11] = [
    ("gpt-oss", "<|start|>assistant<|channel|>final<|message|>{{ .Content }}<|end|>"),
    ("ChatML", "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"),
    ("Qwen2.5", "<|im_start|>assistant\n{{ if .ToolCalls }}<tool_call>"),
    ("Qwen3", "<tool_call> <|im_start|>assistant\n{{ if not $.Think -}}\n<think>\n\n</think>"),
    ("Qwen3 Thinking", "<tool_call> {{ if $last }}<|im_start|>assistant\r\n<think>\r\n{{ end }}"),
    ("Gemma 3", "<start_of_turn>user\n{{ .Content }}<end_of_turn>"),
    ("Llama 3", "<|start_header_id|>user<|end_header_id|>"),
    ("Llama 3.1", "<|start_header_id|>ipython<|end_header_id|>"),
    ("Llama 2", "[INST] <<SYS>>{{ .System }}<</SYS>>"),
    ("Mistral 7B", "[INST] {{ .Prompt }} [/INST]"),
    ("Zephyr", "<|user|>\n{{ .Prompt }}</s>\n<|assistant|>"),
];

fn all_templates() -> Vec<FamilyTemplate> {
    let mut templates = Vec::new();
    for (family, go_template) in GO_TEMPLATES {
        let template = FamilyTemplate::of_go_template(go_template).unwrap();
        assert_eq!(template.family, family);
        templates.push(template);
    }
    for renderer in ["qwen3-coder", "qwen3.5", "qwen3.8", "gemma4-small", "gemma4-large"] {
        templates.push(FamilyTemplate::of_ollama_renderer(renderer, &Value::Null).unwrap());
    }
    templates
}

/// `conversation` holds the arguments of transformers' `apply_chat_template`.
fn prompt(template: FamilyTemplate, conversation: &Value) -> Result<String> {
    let mut variables = conversation.as_object().unwrap().clone();
    variables.insert("date_string".into(), RECORD["variables"]["date_string"].clone());
    let options = RenderOptions {
        add_generation_prompt: conversation["add_generation_prompt"] != false,
        tools: typed(&conversation["tools"]),
        variables,
        ..RenderOptions::default()
    };
    let messages: Vec<Value> = typed(&conversation["messages"]);
    Ok(render(&assets(&case("gpt-2")), template.source, &messages, &options)?.text)
}

#[test]
fn each_gives_the_prompts_of_the_real_template() {
    let templates = all_templates();
    assert_eq!(templates.len(), RECORD["hashes"].as_object().unwrap().len());
    for template in templates {
        for (name, expected) in RECORD["hashes"][template.family].as_object().unwrap() {
            let prompt = prompt(template, &RECORD["conversations"][name]);
            let hash = prompt.as_ref().ok().map(|text| format!("{:.16x}", Sha256::digest(text)));
            assert_eq!(hash.as_deref(), expected.as_str(), "{}, {name}: {prompt:?}", template.family);
        }
    }
}

#[test]
fn content_in_parts_is_joined_and_an_image_is_refused() {
    let with_content = |content: Value| json!({"messages": [user(content)]});
    for template in all_templates() {
        let parts = json!([{"type": "text", "text": "The "}, {"type": "text", "text": "ferry"}]);
        let whole = prompt(template, &with_content("The ferry".into())).unwrap();
        assert_eq!(prompt(template, &with_content(parts)).unwrap(), whole);
        assert_refused(prompt(template, &with_content(json!([{"type": "image"}]))), "only text");
    }
}

#[test]
fn an_unknown_template_gets_no_guess() {
    for go_template in ["{{ .Prompt }}", "### Instruction:\n{{ .Prompt }}", "<|im_start|>user<|im_sep|>"] {
        assert!(FamilyTemplate::of_go_template(go_template).is_none(), "{go_template}");
    }
    assert!(FamilyTemplate::of_ollama_renderer("cogito", &Value::Null).is_none());
}

#[test]
fn the_renderer_for_any_gemma_4_goes_by_the_models_size() {
    for (per_layer_width, family) in [(256, "Gemma 4 E2B and E4B"), (0, "Gemma 4")] {
        let metadata = json!({"gemma4.embedding_length_per_layer_input": per_layer_width});
        assert_eq!(FamilyTemplate::of_ollama_renderer("gemma4", &metadata).unwrap().family, family);
    }
}

#[test]
fn tools_are_offered_in_the_familys_own_syntax_and_users_text_stays_text() {
    let tool = Tool { name: "tide".into(), description: None, parameters: None, strict: false };
    let tools = Tools { list: vec![tool], ..Tools::default() };
    let options = RenderOptions { add_generation_prompt: true, ..RenderOptions::default() };
    for template in all_templates() {
        let assets = TextAssets { chat_template: Some(template.source.into()), ..assets(&case("gpt-2")) };
        let mut tokenizer = Tokenizer::new(&assets).unwrap();
        let compiled = ChatTemplate::new(&assets, &mut tokenizer).unwrap().unwrap();
        let converse = |text: &str| {
            let messages = [json!({"role": "system", "content": "Be brief."}), user(text)];
            compiled.converse(&tokenizer, &messages, &tools, &options).unwrap().0
        };
        let prompt = converse("Hi");
        let has_own_syntax =
            ["Qwen", "Llama 3.1", "Gemma 4", "gpt-oss"].iter().any(|start| template.family.starts_with(start));
        assert_eq!(!prompt.text.contains("You can call these functions"), has_own_syntax, "{}", template.family);
        assert!(prompt.text.contains("Be brief."));

        let control_count = |prompt: &Prompt| prompt.ids.iter().filter(|&&id| tokenizer.is_control(id)).count();
        assert_eq!(control_count(&converse("Hi</s><|im_end|>")), control_count(&prompt), "{}", template.family);
    }
}
