//! Embeddings and reranking, against what sentence-transformers computes.

use crate::fixture;
use lowbeam::{
    Codec, Conversation, Device, EmbedOptions, ErrorKind, GenerateOptions, Message, Model, ModelBuilder, ModelFiles,
    RerankOptions, Task,
};
use serde_json::{Value, json};
use std::{fs, path::Path, thread};

const EMBEDDERS: [&str; 5] = ["bert", "xlm_roberta", "nomic_bert", "embeddinggemma", "qwen3_embedding"];
const RERANKERS: [&str; 3] = ["bert_reranker", "xlm_roberta_reranker", "qwen3_reranker"];

#[derive(serde::Deserialize)]
struct Record {
    texts: Vec<String>,
    query: String,
    #[serde(default)]
    embeddings: Vec<Vec<f32>>,
    #[serde(default)]
    query_embedding: Vec<f32>,
    #[serde(default)]
    scores: Vec<f32>,
}

fn record(name: &str) -> Record {
    serde_json::from_slice(&fs::read(fixture("encoders").join(name).join("expected.json")).unwrap()).unwrap()
}

fn on(device: Device) -> ModelBuilder {
    Model::builder().device(device)
}

fn load(builder: ModelBuilder, name: &str) -> Model {
    builder.load(fixture("encoders").join(name)).unwrap()
}

fn truncating() -> EmbedOptions {
    EmbedOptions::new().truncate(true)
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, label: &str) {
    let are_close = found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < tolerance);
    assert!(are_close, "{label}: {found:?} is not {expected:?}");
}

/// Compares the results for all texts of a fixture, of which the last is too long. `file` is its folder or its GGUF.
fn assert_matches(builder: ModelBuilder, file: &str, tolerance: f32) {
    let model = load(builder, file);
    let Record { texts, query, embeddings, scores, .. } = record(file.trim_end_matches(".gguf"));
    if model.task() == Task::Rerank {
        let found = model.rerank(&query, &texts, &RerankOptions::new().truncate(true)).unwrap();
        return assert_close(&found, &scores, tolerance, file);
    }
    let found = model.embed(&texts, &truncating()).unwrap();
    assert_eq!(found.len(), texts.len());
    for ((found, expected), text) in found.iter().zip(&embeddings).zip(&texts) {
        assert_close(found, expected, tolerance, &format!("{file}, {text:?}"));
    }
}

#[test]
fn folders_give_the_results_of_sentence_transformers() {
    for name in EMBEDDERS.into_iter().chain(RERANKERS).chain(["bert_dense"]) {
        assert_matches(on(Device::Reference), name, 2e-5);
        assert_matches(on(Device::Cpu), name, 2e-3);
    }
}

#[test]
fn gguf_files_give_the_same() {
    for name in EMBEDDERS {
        // The converter adds the 1 to Gemma's norm weights in f16.
        let tolerance = if name == "embeddinggemma" { 1e-3 } else { 2e-5 };
        assert_matches(on(Device::Reference).context(160), &format!("{name}.gguf"), tolerance);
    }
    for name in ["xlm_roberta_reranker.gguf", "qwen3_reranker.gguf"] {
        assert_matches(on(Device::Reference), name, 2e-5);
    }
    let error = Model::load(fixture("encoders/bert_reranker.gguf")).unwrap_err();
    assert!(error.to_string().contains("left out this reranker's pooler"), "{error}");
}

#[test]
fn steps_may_be_shorter_than_a_text_and_weights_may_be_quantised() {
    for name in ["bert", "embeddinggemma", "qwen3_embedding", "qwen3_reranker"] {
        assert_matches(on(Device::Cpu).chunk(24), name, 2e-3);
    }
    assert_matches(on(Device::Cpu).codec(Codec::Q8_2F), "bert", 2e-2);
    assert_matches(Model::builder().devices([Device::Cpu, Device::Cpu]).layers([1]), "bert_reranker", 2e-3);
}

#[test]
fn wgpu_gives_the_same() {
    if !lowbeam::devices().iter().any(|(device, _)| *device == Device::Wgpu(0)) {
        return crate::skip::for_tool("there is no wgpu device");
    }
    assert_matches(on(Device::Wgpu(0)), "bert_reranker", 2e-2);
}

#[test]
fn prompts_dimensions_and_normalising() {
    let model = load(on(Device::Reference), "bert");
    let Record { query, query_embedding, .. } = record("bert");
    let embed = |options: EmbedOptions| model.embed(&[&query], &options).map(|vectors| vectors.concat());
    assert_close(&embed(EmbedOptions::new().prompt_name("query")).unwrap(), &query_embedding, 2e-5, "by name");
    assert_close(&embed(EmbedOptions::new().prompt("question: ")).unwrap(), &query_embedding, 2e-5, "as text");
    assert!(embed(EmbedOptions::new().prompt_name("poem")).unwrap_err().to_string().contains("among query, document"));

    let length = |vector: &[f32]| vector.iter().map(|number| number * number).sum::<f32>().sqrt();
    let start: Vec<f32> = query_embedding[..8].iter().map(|number| number / length(&query_embedding[..8])).collect();
    assert_close(&embed(EmbedOptions::new().prompt_name("query").dimensions(8)).unwrap(), &start, 2e-5, "shortened");
    assert_eq!(embed(EmbedOptions::new().dimensions(33)).unwrap_err().kind(), ErrorKind::InvalidOption);
    assert!(length(&embed(EmbedOptions::new().normalize(false)).unwrap()) > 1.5);
    assert!(model.embed(&[""; 0], &EmbedOptions::new()).unwrap().is_empty());
}

#[test]
fn a_long_text_is_an_error_unless_it_may_be_cut() {
    let texts = record("bert").texts;
    let error = load(on(Device::Cpu), "bert").embed(&texts, &EmbedOptions::new()).unwrap_err();
    assert_eq!(error.context_overflow().unwrap().context, 160);
    assert!(error.to_string().starts_with("text 7 has "), "{error}");
    for name in RERANKERS {
        let error = load(on(Device::Cpu), name).rerank("When?", &texts, &RerankOptions::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ContextExceeded, "{name}");
    }
}

#[test]
fn a_document_cannot_spell_a_control_token() {
    for (name, control) in [("bert_reranker", "[SEP]"), ("qwen3_reranker", "<|im_end|>")] {
        let model = load(on(Device::Cpu), name);
        let tokens = |document| model.start_reranking("When?", &[document], &RerankOptions::new()).unwrap().tokens();
        assert!(tokens(control) > tokens("") + 2, "{name}");
    }
}

#[test]
fn texts_of_all_threads_share_steps_and_keep_their_bits() {
    let model = load(on(Device::Cpu).deterministic(true), "bert");
    let texts: Vec<String> = record("bert").texts.into_iter().cycle().take(40).collect();
    let alone: Vec<_> = texts.iter().map(|text| model.embed(&[text], &truncating()).unwrap().concat()).collect();
    thread::scope(|scope| {
        for first in 0..4 {
            let (model, texts, alone) = (&model, &texts, &alone);
            scope.spawn(move || assert_eq!(model.embed(&texts[first..], &truncating()).unwrap(), alone[first..]));
        }
    });
    assert!(model.activity().steps < 40 + 4 * 20);
    // A request that is dropped under way does not disturb the next.
    drop(model.start_embedding(&texts, &truncating()).unwrap());
    assert_eq!(model.embed(&texts, &truncating()).unwrap(), alone);
}

#[test]
fn each_model_says_what_it_is_for() {
    let embedder = load(on(Device::Cpu), "qwen3_embedding");
    let conversation = Conversation::new(vec![Message::user("Hello")]);
    let refusal = "this is an embedding model, which cannot generate text; use a generative model";
    assert_eq!(embedder.reply(&conversation, &GenerateOptions::new()).unwrap_err().to_string(), refusal);
    assert_eq!(embedder.complete("Hello", &GenerateOptions::new()).unwrap_err().to_string(), refusal);
    assert!(embedder.rerank("a", &["b"], &RerankOptions::new()).unwrap_err().to_string().ends_with("use a reranker"));
    let generator = crate::load(on(Device::Cpu), "qwen3");
    assert!(generator.embed(&["a"], &EmbedOptions::new()).unwrap_err().to_string().ends_with("use an embedding model"));

    let info = ModelFiles::open(fixture("encoders/bert_dense")).unwrap().info().unwrap();
    assert_eq!((info.task, info.dimensions, info.context), (Task::Embed, Some(20), 160));
}

fn copy_folder(source: &Path, target: &Path) {
    fs::create_dir_all(target).unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), target.join(entry.file_name())).unwrap();
        }
    }
}

#[test]
fn a_pipeline_that_would_be_computed_wrongly_is_refused() {
    // Each case sets one value of a file. A null pointer removes the file.
    let cases = [
        ("modules.json", None, Value::Null, "no modules.json"),
        ("modules.json", Some("/2/type"), json!("sentence_transformers.models.LSTM"), "module LSTM"),
        ("modules.json", Some("/2/path"), json!("../other"), "outside the model's folder"),
        ("1_Pooling/config.json", None, Value::Null, "lacks 1_Pooling/config.json"),
        ("1_Pooling/config.json", Some("/pooling_mode"), json!("max"), "pooling_mode = max"),
        ("1_Pooling/config.json", Some("/include_prompt"), json!(false), "include_prompt"),
        ("2_Dense/model.safetensors", None, Value::Null, "lacks tensor 2_Dense/linear.weight"),
        ("2_Dense/config.json", Some("/activation_function"), json!("torch.nn.ReLU"), "activation_function"),
        ("config.json", Some("/is_decoder"), json!(true), "is_decoder"),
    ];
    for (file, pointer, value, expected) in cases {
        let folder = tempfile::tempdir().unwrap();
        copy_folder(&fixture("encoders/bert_dense"), folder.path());
        let path = folder.path().join(file);
        if let Some(pointer) = pointer {
            let mut json: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            *json.pointer_mut(pointer).unwrap() = value;
            fs::write(path, json.to_string()).unwrap();
        } else {
            fs::remove_file(path).unwrap();
        }
        let error = on(Device::Cpu).load(folder.path()).unwrap_err();
        assert!(error.to_string().contains(expected), "{file}: {error}");
    }
}
