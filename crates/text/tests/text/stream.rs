use std::sync::Arc;

use lowbeam_text::{Form, Piece, Reader, Tokenizer};

use crate::tokenizer;

/// What each token releases, then what `finish` does, and whether it stopped.
fn run(tokenizer: &Arc<Tokenizer>, prompt: &[u32], ids: &[u32], stops: &[&str]) -> (Vec<String>, bool) {
    let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
    let mut stream = Reader::new(tokenizer.clone(), prompt, &stops, Form::default(), None).unwrap();
    let text = |pieces: Vec<Piece>| match &pieces[..] {
        [] => String::new(),
        [Piece::Text(text)] => text.clone(),
        _ => panic!("{pieces:?} is not one text"),
    };
    let mut pieces: Vec<String> = ids.iter().map(|&id| text(stream.push(id).unwrap())).collect();
    pieces.push(text(stream.cut()));
    (pieces, stream.stopped())
}

fn answer(text: &str, stops: &[&str]) -> (String, bool) {
    let tokenizer = Arc::new(tokenizer("qwen2"));
    let (pieces, stopped) = run(&tokenizer, &[], &tokenizer.encode_raw(text).unwrap(), stops);
    (pieces.concat(), stopped)
}

#[test]
fn characters_split_over_tokens_come_whole() {
    for tokenizer in ["gpt-2", "llama"].map(tokenizer).map(Arc::new) {
        let ids = tokenizer.encode_plain("歪😸é").unwrap();
        assert!(ids.len() > 4);
        let (mut pieces, _) = run(&tokenizer, &[], &ids, &[]);
        pieces.retain(|piece| !piece.is_empty());
        assert_eq!(pieces, ["歪", "😸", "é"]);
        for limit in 0..ids.len() {
            assert_eq!(run(&tokenizer, &[], &ids[..limit], &[]).0.concat(), tokenizer.decode(&ids[..limit]));
        }
    }
}

#[test]
fn the_pieces_of_any_ids_join_to_their_text() {
    let mut random = fastrand::Rng::with_seed(4);
    for tokenizer in ["gpt-2", "llama", "gemma"].map(tokenizer).map(Arc::new) {
        for _ in 0..500 {
            let ids: Vec<u32> = (0..12).map(|_| random.u32(..tokenizer.vocab_size() as u32 + 9)).collect();
            assert_eq!(run(&tokenizer, &[], &ids, &[]).0.concat(), tokenizer.decode(&ids));
        }
    }
}

#[test]
fn a_leading_space_is_kept_after_a_prompt() {
    let tokenizer = Arc::new(tokenizer("llama"));
    let the = tokenizer.encode_plain("the").unwrap();
    assert_eq!(run(&tokenizer, &tokenizer.encode_raw("at").unwrap(), &the, &[]).0.concat(), " the");
    assert_eq!(run(&tokenizer, &tokenizer.encode_raw("").unwrap(), &the, &[]).0.concat(), "the");
}

#[test]
fn none_of_a_stop_string_is_sent() {
    assert_eq!(answer("ABCDEFGHIJKL", &["DEFGHIJ"]), ("ABC".into(), true));
    assert_eq!(answer("a歪😸é", &["😸é", ""]), ("a歪".into(), true));
    assert_eq!(answer("a<|im_start|>b<|im_end|>c", &["bc", "<|im_end|>"]), ("ab".into(), true));
}

#[test]
fn what_is_no_stop_string_is_sent() {
    let tokenizer = Arc::new(tokenizer("qwen2"));
    let ids = tokenizer.encode_plain("?\n").unwrap();
    assert_eq!(run(&tokenizer, &[], &ids, &["\n"]), (vec!["?".into(), String::new()], true));
    assert_eq!(answer("ABCDEF", &["DEFGHIJ"]), ("ABCDEF".into(), false));
    let (pieces, _) = run(&tokenizer, &[], &tokenizer.encode_plain("QJQX").unwrap(), &["QJZ"]);
    assert_eq!(pieces, ["", "", "QJ", "QX", ""]);
}

#[test]
fn the_stop_string_that_ends_first_wins() {
    let mut random = fastrand::Rng::with_seed(5);
    let tokenizer = Arc::new(tokenizer("gpt-2"));
    let mut word =
        |most| (0..random.usize(1..most)).map(|_| random.choice(['a', 'r', 'é']).unwrap()).collect::<String>();
    for _ in 0..1000 {
        let (text, stops) = (word(30), [word(7), word(7)]);
        let first = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at))).min();
        let (pieces, stopped) = run(&tokenizer, &[], &tokenizer.encode_plain(&text).unwrap(), &[&stops[0], &stops[1]]);
        assert_eq!((&*pieces.concat(), stopped), (&text[..first.map_or(text.len(), |(_, at)| at)], first.is_some()));
    }
}
