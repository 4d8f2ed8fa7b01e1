//! Any checkpoint can be respelled as CMF, by CMF's own keys where they suffice.

use crate::common::{Fixture, assert_close, list};
use lowbeam_format::{Format, SOURCE_CONFIG_KEY};
use lowbeam_models::{Role, export};
use serde_json::json;

/// The families that other readers of CMF know.
const IN_CMF: &[&str] = &["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma3"];

impl Fixture {
    /// The same fixture with the header and the tensors of its export.
    fn exported(mut self) -> Self {
        let exported = export(&self.checkpoint).unwrap_or_else(|error| panic!("{}: {error}", self.name));
        self.name = format!("the export of {}", self.name);
        self.checkpoint.format = Format::Cmf;
        self.checkpoint.config = json!({"arch": exported.arch});
        self.checkpoint.tables.clear();
        self.checkpoint.tensors =
            exported.tensors.into_iter().map(|(tensor, _)| (tensor.name().into(), tensor)).collect();
        self
    }

    fn keeps_its_source_config(&self) -> bool {
        self.checkpoint.config["arch"].get(SOURCE_CONFIG_KEY).is_some()
    }
}

#[test]
fn every_export_gives_the_results_of_its_source() {
    let gguf_files = list("gguf", ".gguf").into_iter().map(|name| name.trim_end_matches(".gguf").to_owned());
    for name in list("hf", "").into_iter().chain(gguf_files).chain(["cmf/qwen3_5-q4tp".into()]) {
        let once = Fixture::open(&name).exported();
        once.assert_results();
        assert_eq!(once.keeps_its_source_config(), !IN_CMF.contains(&once.model().family.as_str()), "{name}");

        let header = once.checkpoint.config.clone();
        let twice = once.exported();
        twice.assert_results();
        assert_eq!(twice.checkpoint.config["arch"][SOURCE_CONFIG_KEY], header["arch"][SOURCE_CONFIG_KEY], "{name}");
    }
}

/// CMF's keys give local layers a base of their own, but no scaling. Only the export's check can notice that.
#[test]
fn a_model_that_the_keys_would_change_keeps_its_config() {
    let scaled = json!({"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 4}}});
    let source = Fixture::open("hf/gemma3").set(scaled);
    let expected = source.last_logits();
    assert_ne!(expected, Fixture::open("hf/gemma3").last_logits());
    let exported = source.exported();
    assert!(exported.keeps_its_source_config());
    assert_close(&exported.name, &exported.last_logits(), &expected);
}

#[test]
fn a_kept_config_is_as_untrusted_as_any() {
    for (patch, word) in [
        (json!({SOURCE_CONFIG_KEY: {"hf": {"n_layer": 1 << 30}}}), "1024"),
        (json!({SOURCE_CONFIG_KEY: {"hf": {"add_cross_attention": true}}}), "add_cross_attention"),
        (json!({SOURCE_CONFIG_KEY: {"invented": {}}}), "invented"),
        (json!({SOURCE_CONFIG_KEY: null}), "cannot describe gpt2"),
        (json!({"logit_multiplier": 2}), "logit_multiplier"),
    ] {
        Fixture::open("hf/gpt2").exported().set(json!({"arch": patch})).assert_refused(&[word]);
    }
}

#[test]
fn the_roles_come_from_the_blocks() {
    let exported = export(&Fixture::open("gguf/qwen3_5_moe-bf16").checkpoint).unwrap();
    let role_of = |name: &str| exported.tensors.iter().find(|(tensor, _)| tensor.name() == name).map(|entry| entry.1);
    for (name, role) in [
        ("model.embed_tokens.weight", Role::Table),
        ("model.layers.0.linear_attn.in_proj_qkv.weight", Role::Projection),
        ("model.layers.0.linear_attn.in_proj_a.weight", Role::Sensitive),
        ("model.layers.0.linear_attn.conv1d.weight", Role::Vector),
        ("model.layers.1.mlp.gate.weight", Role::Sensitive),
        ("model.layers.1.mlp.shared_expert_gate.weight", Role::Sensitive),
        ("model.layers.1.mlp.experts.3.up_proj.weight", Role::Projection),
    ] {
        assert_eq!(role_of(name), Some(role), "{name}");
    }
}
