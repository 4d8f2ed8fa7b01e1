//! One generation at a time: its text, its logit biases, and benchmarks.

use crate::{all_tokens, load, warm};
use lowbeam::{Benchmark, ErrorKind, Finish, GenerateOptions, Model, Part};

#[test]
fn a_bias_changes_the_sampled_token_and_not_the_logprobs() {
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
fn the_context_chooses_the_factors_of_longrope() {
    let sample = |model: &Model| all_tokens(model.complete("The ferry leaves the harbour", &warm(24)).unwrap());
    let default = load(Model::builder(), "phi3");
    let short = load(Model::builder().context(100), "phi3");
    let long = load(Model::builder().context(129), "phi3");
    assert_eq!(default.context(), 128);
    assert_eq!(sample(&default), sample(&short));
    assert_ne!(sample(&default), sample(&long));
    assert!(long.notes().iter().any(|note| note.contains("long factors")));
}
