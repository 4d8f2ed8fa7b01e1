//! Ollama's store: its names, its folders, and manifests that cannot be used.

use std::{fs, path::Path};

use lowbeam_hub::{OllamaModel, OllamaName, OllamaStore, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refused, mock};

/// Adds a blob, and returns its layer.
fn layer(store: &Path, kind: &str, content: &str) -> Value {
    let hash = mock::hash("blob", content.as_bytes());
    fs::create_dir_all(store.join("blobs")).unwrap();
    fs::write(store.join(format!("blobs/sha256-{hash}")), content).unwrap();
    json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash}")})
}

fn add_manifest(store: &Path, path: &str, manifest: impl ToString) {
    let path = store.join("manifests").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, manifest.to_string()).unwrap();
}

/// Adds a model whose weights are its manifest's path.
fn add_model(store: &Path, path: &str) {
    add_manifest(store, path, json!({"layers": [layer(store, "model", path)]}));
}

fn open(store: &Path, name: &str) -> Result<OllamaModel> {
    OllamaStore::new(vec![store.into()]).open(&OllamaName::parse(name).unwrap())
}

#[test]
fn names_are_completed_as_ollama_completes_them() {
    let store = TempDir::new().unwrap();
    let cases: [(&str, &[&str]); 4] = [
        ("registry.ollama.ai/library/qwen3/latest", &["qwen3", "Qwen3:LATEST ", "https://ollama.com/library/qwen3"]),
        ("registry.ollama.ai/library/qwen3/0.6b-q8_0", &["qwen3:0.6b-q8_0", "library/qwen3:0.6b-q8_0"]),
        ("registry.ollama.ai/keeper/tide/latest", &["keeper/tide", "//keeper/tide:latest"]),
        ("hf.co/Owner/m-GGUF/IQ2_M", &["hf.co/Owner/m-GGUF:IQ2_M", "huggingface.co/owner/m-gguf:iq2_m"]),
    ];
    for (path, names) in cases {
        add_model(store.path(), path);
        for name in names {
            assert_eq!(fs::read_to_string(open(store.path(), name).unwrap().weights).unwrap(), path, "{name}");
        }
    }
    assert_eq!(OllamaName::parse("localhost:5000/a/b").unwrap().to_string(), "ollama:localhost:5000/a/b:latest");
    for name in ["", ":a", "a:", "a/", "../a", "a/../b", "a/b/c/d", "a b", "a:b:c", "a\\b"] {
        assert_eq!(OllamaName::parse(name), None, "{name}");
    }

    add_manifest(store.path(), "registry.ollama.ai/library/qwen3/.DS_Store", "");
    let listed = OllamaStore::new(vec![store.path().into()]).list();
    let names = listed.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(" ");
    let expected =
        "ollama:hf.co/Owner/m-GGUF:IQ2_M ollama:keeper/tide:latest ollama:qwen3:0.6b-q8_0 ollama:qwen3:latest";
    assert_eq!(names, expected);
    assert_refused(open(store.path(), "qwen3:8b"), "one of ollama:qwen3:0.6b-q8_0, ollama:qwen3:latest, ollama:hf.co");
    assert_refused(open(&store.path().join("none"), "qwen3"), "set OLLAMA_MODELS");
}

#[test]
fn the_variable_comes_before_the_home_folder() {
    let home = TempDir::new().unwrap();
    add_model(&home.path().join(".ollama/models"), "host.test/a/usual/latest");
    add_model(&home.path().join("my models"), "host.test/a/moved/latest");
    let has = |variable, model: &str| {
        let name = OllamaName::parse(&format!("host.test/a/{model}")).unwrap();
        OllamaStore::from_variable(variable, Some(home.path())).has(&name)
    };
    assert!(has(None, "usual") && has(Some(" "), "usual") && !has(None, "moved"));
    assert!(has(Some("\"~/my models\" "), "moved") && !has(Some("~/my models"), "usual"));
}

#[test]
fn a_model_that_is_not_a_whole_gguf_is_refused_with_the_cause() {
    let folder = TempDir::new().unwrap();
    let store = folder.path();
    let weights = layer(store, "model", "GGUF");
    let with_digest = |digest: String| json!({"layers": [{"mediaType": weights["mediaType"], "digest": digest}]});
    let cloud = layer(store, "config", r#"{"remote_host": "https://cloud.test"}"#);
    for (manifest, words) in [
        (json!({"config": cloud, "layers": null}), "cloud"),
        (json!({"layers": vec![layer(store, "tensor", "1"); 99]}), "MLX"),
        (json!({"layers": [weights, weights]}), "2 files of weights"),
        (json!({"layers": [weights, layer(store, "params", "{\n")]}), "is damaged"),
        (json!({"layers": [weights, layer(store, "system", &"a".repeat(5 << 20))]}), "4 MiB"),
        (with_digest(format!("sha256:{}", "0".repeat(64))), "pull or create the model again"),
        (with_digest("sha256:../../outside".into()), "no SHA-256"),
        (json!("a\nb"), "is damaged"),
    ] {
        add_manifest(store, "registry.ollama.ai/library/m/latest", manifest);
        assert_refused(open(store, "m"), words);
        assert!(OllamaStore::new(vec![store.into()]).list().is_empty());
    }
}
