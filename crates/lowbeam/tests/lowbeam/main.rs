//! The public interface, on the fixtures.

mod drafts;
mod guided;
mod skills;

use lowbeam::{Benchmark, Cancel, Device, ErrorKind, Finish, GenerateOptions, Message, Model, ModelBuilder, Part};
use std::{
    path::{Path, PathBuf},
    thread,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn load(builder: ModelBuilder, family: &str) -> Model {
    builder.deterministic(true).load(fixture("hf").join(family)).unwrap()
}

/// Sampling shows a changed logit that greedy decoding would hide.
fn warm(tokens: usize) -> GenerateOptions {
    GenerateOptions::new().temperature(1.0).seed(7).max_tokens(tokens).ignore_eos(true)
}

/// The fixtures' answers are noise, whose text encodes to other tokens: each turn has to go back in the cache.
#[test]
fn a_chat_that_reuses_its_cache_equals_cold_runs() {
    for family in ["llama", "gemma3", "mistral", "qwen3_5"] {
        for device in [Device::Cpu, Device::Reference] {
            let model = load(Model::builder().device(device).context(1024), family);
            let mut chat = model.chat().unwrap();
            chat.push(Message::system("Be brief."));
            let mut history = 0;
            for (question, tokens) in
                [("When does the ferry leave?", 90), ("Why?", 5), ("And the café?", 70), ("Well?", 9)]
            {
                let messages = [chat.messages(), &[Message::user(question)]].concat();
                let prompt = model.tokenizer().unwrap().render(&messages).unwrap().ids;
                let fresh = load(Model::builder().device(device).context(1024), family);
                let mut cold = fresh.complete_ids(&prompt, &warm(tokens)).unwrap();
                let mut answer = chat.send(question, &warm(tokens)).unwrap();
                assert_eq!(answer.text().unwrap(), cold.text().unwrap(), "{family} on {device}");
                assert_eq!((answer.tokens(), answer.prompt_tokens()), (cold.tokens(), prompt.len()));
                assert!(answer.cached_tokens() >= history, "{family}: {} of {history}", answer.cached_tokens());
                let opening = model.tokenizer().unwrap().encode("<|im_start|>assistant\n").unwrap();
                history = (prompt.len() - opening.len()) / 64 * 64;
            }
            assert_eq!(chat.messages().len(), 9);
        }
    }
}

#[test]
fn threads_that_share_a_model_get_what_they_would_alone() {
    let model = load(Model::builder().chunk(5), "qwen3_5");
    let answer = |model: Model, prompt| model.complete(prompt, &warm(30)).unwrap().text().unwrap();
    let prompts = ["The ferry leaves at seven", "A", "When does it reach the island?", "0123456789"];
    let threads = prompts
        .map(|prompt| (model.clone(), prompt))
        .map(|(model, prompt)| thread::spawn(move || answer(model, prompt)));
    assert_eq!(threads.map(|thread| thread.join().unwrap()), prompts.map(|prompt| answer(model.clone(), prompt)));

    fn shareable<T: Send + Sync>() {}
    shareable::<(Model, lowbeam::Chat, lowbeam::Generation, lowbeam::Logits, lowbeam::Error, lowbeam::ModelFiles)>();
}

#[test]
fn generations_wait_their_turn_until_the_queue_is_full() {
    let model = load(Model::builder().sequences(1).queue(1).chunk(16), "gemma3");
    // Rows that nobody takes keep their place in the queue, but not in the batch.
    let mut unread = [0, 1].map(|_| model.logits(&[1; 400], 0).unwrap()).map(Some);
    let model_is_busy = || model.complete("Hello", &warm(6)).is_err_and(|error| error.kind() == ErrorKind::Busy);
    assert!(model_is_busy());
    unread[1] = None;
    assert_eq!(model.complete("Hello", &warm(6)).unwrap().text().map(|text| text.is_empty()).ok(), Some(false));
    assert_eq!(unread[0].take().unwrap().map(Result::unwrap).count(), 400);
    assert!(!model_is_busy());
}

#[test]
fn a_crowd_in_a_small_cache_gets_the_tokens_and_logprobs_of_lone_runs() {
    for family in ["llama", "gemma3", "qwen3_5"] {
        let [roomy, small] =
            [Model::builder(), Model::builder().cache_tokens(640)].map(|builder| load(builder, family));
        let start = |model: &Model, i: u32| {
            let prompt: Vec<u32> = (0..70 + i).map(|at| if at < 66 { at } else { i }).collect();
            model.complete_ids(&prompt, &warm(70).logprobs(2)).unwrap()
        };
        let parts =
            |mut answer: lowbeam::Generation| std::iter::from_fn(|| answer.next_part()).map(Result::unwrap).collect();
        let crowd: Vec<_> = (0..32).map(|i| start(&small, i)).collect();
        let crowd: Vec<Vec<Part>> = crowd.into_iter().map(parts).collect();
        assert!([0, 13, 31].into_iter().all(|i| crowd[i] == parts(start(&roomy, i as u32))), "{family}");
        let activity = small.activity();
        assert!(activity.preemptions > 0 && activity.cached_tokens > 0 && activity.pages == 10, "{activity:?}");
    }
}

#[test]
fn a_bias_changes_the_pick_and_not_the_logprobs() {
    let model = load(Model::builder(), "llama");
    let first = |options: GenerateOptions| match model.complete_ids(&[5, 6], &options.logprobs(2))?.next_part() {
        Some(Ok(Part::Token(token))) => Ok::<_, lowbeam::Error>(token),
        other => panic!("{other:?}"),
    };
    let best = first(GenerateOptions::greedy()).unwrap();
    let row = model.logits(&[5, 6], 1).unwrap().next().unwrap().unwrap();
    let expected = row[best.id as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
    assert!((best.logprob.unwrap() - expected).abs() < 1e-4);
    let second = first(GenerateOptions::greedy().logit_bias(best.id, -100.0)).unwrap();
    assert_eq!((second.id, second.logprob.unwrap(), &second.top), (best.top[1].0, best.top[1].1, &best.top));
    assert_eq!(first(warm(1).logit_bias(9, 100.0)).unwrap().id, 9);
    for bad in [warm(1).logit_bias(1 << 30, 1.0), warm(1).logit_bias(1, f32::NAN)] {
        assert_eq!(first(bad).unwrap_err().kind(), ErrorKind::InvalidOption);
    }
}

#[test]
fn a_stopped_or_refused_turn_leaves_the_conversation_whole() {
    let model = load(Model::builder(), "qwen3_5");
    let (mut chat, cancel) = (model.chat().unwrap(), Cancel::new());
    let mut answer = chat.send("Hello", &warm(100).cancel(&cancel)).unwrap();
    let shown = answer.next().unwrap().unwrap();
    let tokens = answer.tokens().len();
    cancel.cancel();
    let text = answer.text().unwrap();
    assert!(text.starts_with(&shown));
    assert_eq!((answer.finish(), answer.tokens().len()), (Some(Finish::Cancelled), tokens));
    drop(answer);
    let kept = [Message::user("Hello"), Message::assistant(&text)];
    assert_eq!(chat.messages(), kept);

    assert_eq!(chat.send("Unheard", &warm(5).cancel(&cancel)).unwrap().count(), 0);
    drop(chat.send("Dropped", &warm(5)).unwrap());
    assert_eq!(chat.send(&"7".repeat(600), &warm(5)).unwrap_err().kind(), ErrorKind::ContextExceeded);
    assert_eq!(chat.send("Hot", &warm(5).top_p(2.0)).unwrap_err().kind(), ErrorKind::InvalidOption);
    assert_eq!(chat.messages(), kept);

    let mut fresh = model.chat().unwrap();
    kept.into_iter().for_each(|message| fresh.push(message));
    let [reused, cold] = [&mut chat, &mut fresh].map(|chat| chat.send("Go on", &warm(20)).unwrap().text().unwrap());
    assert_eq!(reused, cold);
}

#[test]
fn the_pieces_join_to_the_text_of_the_tokens() {
    let model = load(Model::builder(), "llama");
    for tokens in [0, 1, 2, 3, 60] {
        let mut answer = model.complete("The ferry", &warm(tokens)).unwrap();
        let pieces: Vec<String> = answer.by_ref().map(Result::unwrap).collect();
        assert!(pieces.iter().all(|piece| !piece.is_empty()));
        assert_eq!((answer.tokens().len(), answer.finish()), (tokens, Some(Finish::MaxTokens)));
        assert_eq!(pieces.concat(), model.tokenizer().unwrap().decode(answer.tokens()));
    }
}

#[test]
fn a_benchmark_leaves_the_model_as_it_was() {
    let model = load(Model::builder().sequences(2), "qwen3_5");
    let test = Benchmark::decode(3).depth(70).repetitions(2);
    assert_eq!(test.batch(3).run(&model).unwrap_err().kind(), ErrorKind::Busy);
    assert_eq!(test.batch(2).run(&model).unwrap().samples.len(), 2);
    assert_eq!(model.logits(&[1, 2, 3], 1).unwrap().count(), 2);
    assert_eq!(Model::load("no such model").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_gpu_reports_what_is_wrong_with_a_kernel_and_tunes_past_it() {
    use lowbeam::kernels::{ErrorKind::*, Gpu, Kernel, Trial};
    use std::io::Write;

    assert_eq!(Gpu::open(99).unwrap_err().kind(), Device);
    let gpu = match Gpu::open(0) {
        Ok(gpu) => gpu,
        Err(why) => return std::io::stderr().write_all(format!("skipped: {why}\n").as_bytes()).unwrap(),
    };
    // With a step of 2, it is quicker and leaves numbers out.
    let kernel = Kernel::new("count", "y[i] = i", |params| {
        format!(
            "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
            @compute @workgroup_size(1) fn main_kernel() {{ for (var i = 0u; i < arrayLength(&y); i += {}) {{ y[i] = i; }} }}",
            params["step"]
        )
    });
    let kernel = kernel.parameter("step", [2, 1]).cache(concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels"));
    let trial = |blocks| Trial::new(move |_| [blocks, 1, 1]).expect_u32(&Vec::from_iter(0..1001));
    for (trial, kind, words) in [
        (trial(1), Disagrees, "number 1 of output 0"),
        (trial(u32::MAX), Unsupported, "limit"),
        (trial(1).input(&[0u32]), Device, "buffers"),
    ] {
        let error = kernel.check(&kernel.defaults(), &trial, &gpu).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
    assert_eq!(kernel.tune(&trial(1), &gpu).unwrap().params["step"], 1);
    assert!(kernel.tune(&trial(1), &gpu).unwrap().cached);
}
