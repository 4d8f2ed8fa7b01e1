//! Many generations on one model: threads, the queue, and preemption.

use crate::{load, warm};
use lowbeam::{ErrorKind, Generation, Model, Part};
use std::{iter, thread};

#[test]
fn threads_that_share_a_model_get_what_they_would_alone() {
    let model = load(Model::builder().chunk(5), "qwen3_5");
    let answer = |model: &Model, prompt| model.complete(prompt, &warm(30)).unwrap().text().unwrap();
    let prompts = ["The ferry leaves at seven", "A", "When does it reach the island?", "0123456789"];
    let threads = prompts.map(|prompt| {
        let model = model.clone();
        thread::spawn(move || answer(&model, prompt))
    });
    assert_eq!(threads.map(|thread| thread.join().unwrap()), prompts.map(|prompt| answer(&model, prompt)));

    fn shareable<T: Send + Sync>() {}
    shareable::<(Model, lowbeam::Chat, Generation, lowbeam::Logits, lowbeam::Error, lowbeam::ModelFiles)>();
    shareable::<lowbeam::Conversation>();
}

#[test]
fn generations_wait_their_turn_until_the_queue_is_full() {
    let model = load(Model::builder().sequences(1).queue(1).chunk(16), "gemma3");
    // Rows that nobody takes keep their place in the queue, but not their slot.
    let first_unread = model.logits(&[1; 400], 0).unwrap();
    let second_unread = model.logits(&[1; 400], 0).unwrap();
    let model_is_busy = || model.complete("Hello", &warm(6)).is_err_and(|error| error.kind() == ErrorKind::Busy);
    assert!(model_is_busy());
    drop(second_unread);
    assert!(!model.complete("Hello", &warm(6)).unwrap().text().unwrap().is_empty());
    assert_eq!(first_unread.map(Result::unwrap).count(), 400);
    assert!(!model_is_busy());
}

fn all_parts(mut answer: Generation) -> Vec<Part> {
    iter::from_fn(|| answer.next_part()).map(Result::unwrap).collect()
}

#[test]
fn a_crowd_in_a_small_cache_gets_the_tokens_and_logprobs_of_lone_runs() {
    // The prompts share a little more than one page, and then differ in their tokens and their lengths.
    let start = |model: &Model, number: u32| {
        let prompt: Vec<u32> = (0..70 + number).map(|position| if position < 66 { position } else { number }).collect();
        model.complete_ids(&prompt, &warm(70).logprobs(2)).unwrap()
    };
    for family in ["llama", "gemma3", "gemma4", "deepseek_v3", "qwen3_5", "qwen4_moe"] {
        let roomy = load(Model::builder(), family);
        let small = load(Model::builder().cache_tokens(640), family);
        let crowd: Vec<Generation> = (0..32).map(|number| start(&small, number)).collect();
        let crowd: Vec<Vec<Part>> = crowd.into_iter().map(all_parts).collect();
        for number in [0, 13, 31] {
            assert!(crowd[number as usize] == all_parts(start(&roomy, number)), "{family}, answer {number}");
        }
        let activity = small.activity();
        assert!(activity.preemptions > 0 && activity.cached_tokens > 0 && activity.pages == 10, "{activity:?}");
    }
}
