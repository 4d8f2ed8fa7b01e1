//! Images, against what transformers computes.

use crate::{all_tokens, fixture};
use lowbeam::{
    Cancel, Codec, Conversation, Converter, Device, ErrorKind, Finish, GenerateOptions, Image, Message, Model,
    ModelBuilder, ModelFiles, Part,
};
use serde_json::{Value, json};
use std::{fs, path::PathBuf};

const MODELS: [&str; 8] =
    ["smolvlm", "gemma3", "qwen3_vl", "qwen3_5", "qwen4", "gemma4", "gemma4_large", "gemma4_unified"];
/// The most by which a log-probability may differ, with float weights on the CPU.
const TOLERANCE: f32 = 0.003;

#[derive(serde::Deserialize)]
struct Record {
    messages: Vec<Value>,
    pictures: Vec<String>,
    input_ids: Vec<u32>,
    greedy_ids: Vec<u32>,
    top_logprobs: Vec<f32>,
}

fn path(model: &str, file: &str) -> PathBuf {
    fixture("images").join(model).join(file)
}

fn picture(name: &str) -> Image {
    Image::open(path("pictures", name)).unwrap()
}

fn on_cpu() -> ModelBuilder {
    Model::builder().device(Device::Cpu).deterministic(true)
}

fn load(model: &str) -> Model {
    on_cpu().load(path(model, "hf")).unwrap()
}

/// For a GGUF, which says neither how many tokens an image has nor, if it is Ollama's, the chat template.
fn as_the_checkpoint(model: &str) -> ModelBuilder {
    let builder = on_cpu().chat_template(fs::read_to_string(path(model, "hf/chat_template.jinja")).unwrap());
    match model {
        "qwen3_vl" | "qwen3_5" => builder.image_tokens(80),
        "gemma4" | "gemma4_large" | "gemma4_unified" => builder.image_tokens(70),
        _ => builder,
    }
}

fn asking_about(image: Image) -> Conversation {
    Conversation::new(vec![Message::user("What is it?").with_image(image)])
}

fn record_and_conversation(model: &str) -> (Record, Conversation) {
    let record: Record = serde_json::from_slice(&fs::read(path(model, "expected.json")).unwrap()).unwrap();
    let mut pictures = record.pictures.iter().map(|name| picture(name));
    let mut messages = Vec::new();
    for message in &record.messages {
        let count = message["content"].as_array().unwrap().iter().filter(|part| part["type"] == "image").count();
        let images = pictures.by_ref().take(count).collect();
        messages.push(Message::from_json_with_images(message.clone(), images).unwrap());
    }
    (record, Conversation::new(messages))
}

/// Compares the prompt's tokens, and the best log-probability at each of its positions. With float weights, the greedy
/// answer and its log-probabilities must be the same too.
#[track_caller]
fn assert_matches(model: &Model, name: &str, tolerance: f32) {
    let (record, conversation) = record_and_conversation(name);
    assert_eq!(model.tokenizer().unwrap().render_conversation(&conversation).unwrap().ids, record.input_ids, "{name}");
    let steps = if tolerance <= TOLERANCE { record.greedy_ids.len() } else { 1 };
    let options = GenerateOptions::greedy().max_tokens(steps).ignore_eos(true).logprobs(1).prompt_logprobs(1);
    let mut answer = model.reply(&conversation, &options).unwrap();
    let mut found = Vec::new();
    while let Some(part) = answer.next_part() {
        if let Part::PromptToken(token) | Part::Token(token) = part.unwrap() {
            found.extend(token.top.first().map(|&(_, logprob)| logprob));
        }
    }
    assert_eq!(found.len(), record.input_ids.len() - 1 + steps);
    let worst = found.iter().zip(&record.top_logprobs).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(worst < tolerance, "{name}: a log-probability is off by {worst}");
    assert!(steps == 1 || answer.tokens() == record.greedy_ids, "{name}");
}

#[test]
fn checkpoints_give_the_results_of_transformers() {
    for name in MODELS {
        let model = load(name);
        assert!(model.notes().iter().all(|note| !note.contains("vision")), "{:?}", model.notes());
        assert_matches(&model, name, TOLERANCE);
    }
    // An image may be cut among steps, unless its tokens must see each other.
    for name in ["qwen3_vl", "gemma3"] {
        assert_matches(&on_cpu().chunk(7).load(path(name, "hf")).unwrap(), name, TOLERANCE);
    }
}

#[test]
fn so_do_the_fastest_kernels() {
    for name in ["smolvlm", "qwen3_vl", "gemma4"] {
        assert_matches(&on_cpu().deterministic(false).load(path(name, "hf")).unwrap(), name, 0.05);
    }
}

#[test]
fn so_do_mmproj_files_and_ollamas() {
    for name in ["smolvlm", "qwen3_vl", "gemma4_unified"] {
        assert_matches(&as_the_checkpoint(name).load(path(name, "gguf/model.gguf")).unwrap(), name, TOLERANCE);
    }
    for name in ["gemma3", "qwen3_5", "gemma4", "gemma4_large"] {
        let model = as_the_checkpoint(name).mmproj(path(name, "gguf/mmproj.gguf")).load(path(name, "hf"));
        assert_matches(&model.unwrap(), name, TOLERANCE);
    }
    for name in ["gemma3", "qwen3_vl", "qwen3_5", "gemma4"] {
        assert_matches(&as_the_checkpoint(name).load(path(name, "ollama.gguf")).unwrap(), name, TOLERANCE);
    }
}

#[test]
fn wgpu_gives_the_same() {
    if lowbeam_wgpu::adapters().is_empty() {
        return crate::skip::for_tool("there is no wgpu device");
    }
    let model = Model::builder().device(Device::Wgpu(0)).load(path("qwen3_vl", "hf")).unwrap();
    assert_matches(&model, "qwen3_vl", 0.02);
}

#[test]
fn a_converted_file_holds_the_tower() {
    let folder = tempfile::tempdir().unwrap();
    let convert = |source: PathBuf, codec: &str, output: &str| {
        let output = folder.path().join(output);
        let conversion = Converter::new().codec(codec.parse().unwrap()).prepare(source, &output).unwrap();
        assert!(conversion.notes().iter().all(|note| !note.contains("vision")), "{:?}", conversion.notes());
        (output, conversion.run(|_, _, _| {}).unwrap())
    };
    let sources = MODELS.map(|name| (name, "hf"));
    for (name, file) in sources.into_iter().chain([("qwen3_vl", "gguf/model.gguf"), ("qwen3_5", "ollama.gguf")]) {
        let (output, _) = convert(path(name, file), "f32", "floats.cmf");
        assert_matches(&as_the_checkpoint(name).load(output).unwrap(), name, TOLERANCE);
    }

    let text_only = folder.path().join("text.cmf");
    Converter::new().images(false).prepare(path("gemma3", "hf"), &text_only).unwrap().run(|_, _, _| {}).unwrap();
    assert!(!ModelFiles::open(text_only).unwrap().info().unwrap().images);

    // Beside a quantised model the tower has 8 bits, in a file and when it is quantised as it loads.
    let (floats, _) = convert(path("gemma3", "hf"), "f32", "floats.cmf");
    let (_, converted) = convert(floats.clone(), "q4tp", "small.cmf");
    let codec_of = |name| &converted.tensors.iter().find(|tensor| tensor.name == name).unwrap().codec;
    assert_eq!([codec_of("v.blk.0.ffn_up.weight"), codec_of("model.embed_tokens.weight")], ["q8_2f", "q4tp"]);
    let (output, _) = convert(floats, "q8_2f", "small.cmf");
    assert_matches(&on_cpu().load(output).unwrap(), "gemma3", 0.4);
    assert_matches(&on_cpu().codec(Codec::Q8_2F).load(path("qwen3_vl", "hf")).unwrap(), "qwen3_vl", 0.4);
}

#[test]
fn the_mmproj_file_that_fits_is_found_beside_a_gguf() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    fs::copy(path("smolvlm", "gguf/model.gguf"), &model).unwrap();
    let refusal = || on_cpu().load(&model).unwrap().check_takes_images().unwrap_err().to_string();
    assert!(refusal().contains("--mmproj"), "{}", refusal());
    fs::copy(path("gemma3", "gguf/mmproj.gguf"), folder.path().join("mmproj-a-f16.gguf")).unwrap();
    assert!(refusal().contains("mmproj-a-f16.gguf: a vision tower of the type gemma3 does not fit"), "{}", refusal());

    // The published files of SmolVLM and Gemma 3 have the names of the MLP's two matrices the wrong way round.
    let mut bytes = fs::read(path("smolvlm", "gguf/mmproj.gguf")).unwrap();
    let spelled = |name: String| [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    for (old, new) in [("ffn_up", "aside"), ("ffn_down", "ffn_up"), ("aside", "ffn_down")] {
        for (layer, kind) in [(0, "weight"), (0, "bias"), (1, "weight"), (1, "bias")] {
            let [old, new] = [old, new].map(|part| spelled(format!("v.blk.{layer}.{part}.{kind}")));
            let start = bytes.windows(old.len()).position(|window| window == old).unwrap();
            bytes.splice(start..start + old.len(), new);
        }
    }
    fs::write(folder.path().join("Smol.MMPROJ-Q8_0.gguf"), bytes).unwrap();
    assert_matches(&on_cpu().load(&model).unwrap(), "smolvlm", TOLERANCE);
    assert!(ModelFiles::open(&model).unwrap().info().unwrap().images);
}

#[test]
fn a_tower_in_the_folder_above_counts_only_in_a_snapshot_and_with_its_tokens() {
    let cache = tempfile::tempdir().unwrap();
    let sees = |folder: &str, model: &[u8]| {
        let folder = cache.path().join(folder);
        fs::create_dir_all(folder.join("Q4")).unwrap();
        fs::write(folder.join("Q4/model.gguf"), model).unwrap();
        fs::copy(path("qwen3_vl", "gguf/mmproj.gguf"), folder.join("mmproj.gguf")).unwrap();
        ModelFiles::open(folder.join("Q4/model.gguf")).unwrap().info().unwrap().images
    };
    let mut model = fs::read(path("qwen3_vl", "gguf/model.gguf")).unwrap();
    assert!(sees("models--a--b/snapshots/1", &model) && !sees("downloads", &model));
    let token = b"<|image_pad|>";
    while let Some(start) = model.windows(token.len()).position(|window| window == token) {
        model[start + 2] = b'X';
    }
    assert!(!sees("models--a--b/snapshots/2", &model));
}

#[test]
fn typed_image_tokens_stay_text() {
    let typed = "<image><start_of_image><image_soft_token><|vision_start|><|image_pad|><|vision_end|><|image|><pad>";
    for name in ["smolvlm", "gemma3", "qwen3_vl", "gemma4"] {
        let tokenizer = ModelFiles::open(path(name, "hf")).unwrap().tokenizer().unwrap();
        let ids_with = |text| {
            let messages = [Message::user(text), Message::assistant(text), Message::user(text)];
            tokenizer.render(&messages.map(|message| message.with_image(picture("wide.png")))).unwrap().ids
        };
        // The fixtures have a token for each byte.
        let plain = "x".repeat(typed.len());
        let with_typed = ids_with(typed);
        let with_plain = ids_with(&plain);
        let x = tokenizer.encode_plain("x").unwrap()[0];
        assert_eq!(with_typed.len(), with_plain.len(), "{name}");
        assert!(with_typed.iter().zip(&with_plain).all(|(typed, plain)| typed == plain || *plain == x), "{name}");
    }
}

#[test]
fn the_prefix_cache_goes_by_an_images_content() {
    let shade = |level| Image::from_rgb(40, 30, vec![level; 3 * 40 * 30]).unwrap();
    let options = GenerateOptions::greedy().max_tokens(1).logprobs(1);
    let ask = |model: &Model, image, options: &GenerateOptions| {
        let mut answer = model.reply(&asking_about(image), options).unwrap();
        let Some(Ok(Part::Token(token))) = answer.next_part() else { panic!("there is no token") };
        answer.text().unwrap();
        (token.logprob, answer.cached_tokens())
    };
    for name in ["smolvlm", "qwen3_5", "gemma4_large"] {
        let model = load(name);
        let (dark, _) = ask(&model, shade(10), &options);
        let (light, cached) = ask(&model, shade(240), &options);
        assert!(dark != light && cached < 16, "{name}");
        assert_eq!(light, ask(&load(name), shade(240), &options).0, "{name}");
        let (again, cached) = ask(&model, shade(10), &options);
        assert!(again == dark && cached >= 64, "{name}: {cached} tokens were cached");
        assert_eq!(ask(&model, shade(10), &options.clone().cache_salt("other")), (dark, 0), "{name}");
    }
}

#[test]
fn a_chat_keeps_its_images_and_a_tool_may_give_one() {
    let model = load("qwen3_vl");
    let options = GenerateOptions::greedy().max_tokens(3).ignore_eos(true);
    let mut chat = model.chat().unwrap();
    all_tokens(chat.send_message(Message::user("Look.").with_image(picture("wide.png")), &options).unwrap());
    let mut second = chat.send("And?", &options).unwrap();
    second.text().unwrap();
    assert!(second.cached_tokens() >= 64);
    drop(second);
    assert_eq!((chat.messages()[0].text(), chat.messages()[0].images()), (Some("Look."), &[picture("wide.png")][..]));

    let call = json!({"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "snap", "arguments": {}}}]});
    let result = Message::from_json(json!({"role": "tool", "tool_call_id": "a", "content": "Done."})).unwrap();
    let prompt_tokens = |result| {
        let messages = vec![Message::user("Snap."), Message::from_json(call.clone()).unwrap(), result];
        model.reply(&Conversation::new(messages), &options).unwrap().prompt_tokens()
    };
    assert!(prompt_tokens(result.clone().with_image(picture("wide.png"))) >= prompt_tokens(result) + 64);
}

#[test]
fn any_shape_keeps_within_the_cap_on_tokens() {
    for name in ["smolvlm", "qwen3_vl", "gemma4"] {
        let model = on_cpu().image_tokens(16).load(path(name, "hf")).unwrap();
        let tokenizer = model.tokenizer().unwrap();
        let text_tokens = tokenizer.render(&[Message::user("What is it?")]).unwrap().ids.len();
        for (width, height) in [(1, 1), (3000, 1), (2, 900), (333, 250)] {
            let image = Image::from_rgb(width, height, vec![7; (3 * width * height) as usize]).unwrap();
            let mut answer = model.reply(&asking_about(image), &GenerateOptions::greedy().max_tokens(1)).unwrap();
            answer.text().unwrap();
            // Two or three tokens frame the image.
            assert!((3..=19).contains(&(answer.prompt_tokens() - text_tokens)), "{name}: {width} × {height}");
        }
    }
}

#[test]
fn a_cancelled_request_ends_without_its_image() {
    let cancel = Cancel::default();
    cancel.cancel();
    let options = GenerateOptions::new().cancel(&cancel);
    let mut answer = load("gemma3").reply(&asking_about(picture("wide.png")), &options).unwrap();
    assert_eq!((answer.text().unwrap(), answer.finish()), (String::new(), Some(Finish::Cancelled)));
}

#[test]
fn bad_images_are_refused_with_the_cause() {
    let file = |name| fs::read(path("pictures", name)).unwrap();
    let jpeg = file("formats/rotated.jpg");
    // These are a JPEG's height and width.
    let mut vast = jpeg.clone();
    let frame = vast.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    vast[frame + 5..frame + 9].fill(0x3f);
    let model = load("gemma3");
    let reply = |conversation: Conversation| model.reply(&conversation, &GenerateOptions::new()).map(drop);
    let many =
        (0..=Image::MAX_PER_PROMPT).fold(Message::user(""), |message, _| message.with_image(picture("tall.webp")));
    let cases = [
        (Image::from_bytes(*b"GIF89a").map(drop), "not a PNG, JPEG or WebP"),
        (Image::from_bytes([]).map(drop), "not a PNG, JPEG or WebP"),
        (Image::from_bytes(vec![0; Image::MAX_BYTES + 1]).map(drop), "over 64 MiB"),
        (Image::from_bytes(vast).map(drop), "16191 × 16191 pixels"),
        (Image::from_bytes(&jpeg[..jpeg.len() - 40]).map(drop), "cut short"),
        (Image::from_rgb(2, 2, [0; 11]).map(drop), "take 12 bytes"),
        (Image::from_rgb(0, 2, []).map(drop), "no pixels"),
        (Image::open("absent.png").map(drop), "absent.png: "),
        (Message::from_json(json!({"role": "user", "content": [{"type": "image"}]})).map(drop), "one image for each"),
        (reply(asking_about(Image::from_bytes(&file("wide.png")[..200]).unwrap())), "cannot be decoded"),
        (reply(Conversation::new(vec![many])), "257 images"),
    ];
    for (outcome, expected) in cases {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(expected), "{error}");
    }
    reply(asking_about(picture("wide.png"))).unwrap();
}

#[test]
fn a_model_without_a_working_tower_says_why() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"] {
        fs::copy(path("qwen3_vl", "hf").join(file), folder.path().join(file)).unwrap();
    }
    let cases = [
        (on_cpu().load(fixture("hf/llama")), "it has no vision tower"),
        (on_cpu().load(fixture("hf/muse_glimmer")), "does not run the vision tower of muse_glimmer"),
        (on_cpu().load(folder.path()), "preprocessor_config.json"),
        (on_cpu().images(false).load(path("gemma3", "hf")), "--no-mmproj"),
    ];
    for (model, expected) in cases {
        let model = model.unwrap();
        let error = model.reply(&asking_about(picture("wide.png")), &GenerateOptions::new()).unwrap_err();
        assert!(!model.takes_images() && error.to_string().contains(expected), "{error}");
    }

    let mmproj = path("qwen3_vl", "gguf/mmproj.gguf");
    let failed_loads = [
        (on_cpu().image_tokens(7282).load(path("gemma4", "hf")), "lower --image-max-tokens"),
        (on_cpu().load(&mmproj), "a vision tower, not a model"),
        (on_cpu().mmproj(&mmproj).load(fixture("hf/qwen3_vl")), "embeddings of 32 numbers, and the model's have 64"),
        (on_cpu().mmproj(&mmproj).load(path("qwen3_5", "hf")), "has DeepStack"),
        (on_cpu().mmproj(path("qwen3_vl", "ollama.gguf")).load(path("qwen3_vl", "hf")), "no mmproj file"),
    ];
    for (outcome, expected) in failed_loads {
        let error = outcome.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn real_smolvlm_matches_transformers() {
    let model = match Model::builder().device(Device::Cpu).image_tokens(64).load("HuggingFaceTB/SmolVLM-256M-Instruct")
    {
        Err(error) if error.kind() == ErrorKind::Download => return crate::skip::for_hardware(error),
        loaded => loaded.unwrap(),
    };
    let record: Value = serde_json::from_slice(&fs::read(fixture("images/real_smolvlm.json")).unwrap()).unwrap();
    let tokenizer = ModelFiles::open("HuggingFaceTB/SmolVLM-256M-Instruct").unwrap().tokenizer().unwrap();
    for (name, expected) in record["prompts"].as_object().unwrap() {
        let ids = tokenizer.render_conversation(&asking_about(picture(name))).unwrap().ids;
        let runs: Vec<_> = ids.chunk_by(u32::eq).map(|run| (run[0], run.len())).collect();
        assert_eq!(json!(runs), *expected, "{name}");
    }
    let answer = model.reply(&asking_about(picture("wide.png")), &GenerateOptions::greedy().max_tokens(12));
    assert_eq!(json!(all_tokens(answer.unwrap())), record["answer_for_one_tile"]);
}
