//! Incremental detokenization and stop strings.

use std::sync::Arc;

use lowbeam_text::{Form, Piece, Reader, Tokenizer};

use crate::tokenizer;

struct Streamed {
    /// The text that each token released, and last the text that the end of the answer released.
    deltas: Vec<String>,
    /// Whether a stop string was found.
    stopped: bool,
}

impl Streamed {
    fn text(&self) -> String {
        self.deltas.concat()
    }
}

fn stream(tokenizer: &Arc<Tokenizer>, prompt: &[u32], ids: &[u32], stops: &[&str]) -> Streamed {
    let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
    let mut reader = Reader::new(tokenizer.clone(), prompt, &stops, Form::default(), None).unwrap();
    let text_of = |pieces: Vec<Piece>| match &pieces[..] {
        [] => String::new(),
        [Piece::Text(text)] => text.clone(),
        _ => panic!("{pieces:?} is not one text"),
    };
    let mut deltas: Vec<String> = ids.iter().map(|&id| text_of(reader.push(id).unwrap())).collect();
    deltas.push(text_of(reader.cut()));
    Streamed { deltas, stopped: reader.stopped() }
}

/// Streams the tokens of `text`. Returns what was sent, and whether a stop string was found.
fn answer(text: &str, stops: &[&str]) -> (String, bool) {
    let tokenizer = Arc::new(tokenizer("qwen2"));
    let streamed = stream(&tokenizer, &[], &tokenizer.encode_raw(text).unwrap(), stops);
    (streamed.text(), streamed.stopped)
}

#[test]
fn characters_split_over_tokens_come_whole() {
    for tokenizer in ["gpt-2", "llama"].map(tokenizer).map(Arc::new) {
        let ids = tokenizer.encode_plain("歪😸é").unwrap();
        assert!(ids.len() > 4);
        let mut deltas = stream(&tokenizer, &[], &ids, &[]).deltas;
        deltas.retain(|delta| !delta.is_empty());
        assert_eq!(deltas, ["歪", "😸", "é"]);
        for limit in 0..ids.len() {
            assert_eq!(stream(&tokenizer, &[], &ids[..limit], &[]).text(), tokenizer.decode(&ids[..limit]));
        }
    }
}

#[test]
fn the_pieces_of_any_ids_join_to_their_text() {
    let mut random = fastrand::Rng::with_seed(4);
    for tokenizer in ["gpt-2", "llama", "gemma"].map(tokenizer).map(Arc::new) {
        for _ in 0..500 {
            let ids: Vec<u32> = (0..12).map(|_| random.u32(..tokenizer.vocab_size() as u32 + 9)).collect();
            assert_eq!(stream(&tokenizer, &[], &ids, &[]).text(), tokenizer.decode(&ids));
        }
    }
}

#[test]
fn a_leading_space_is_kept_after_a_prompt() {
    let tokenizer = Arc::new(tokenizer("llama"));
    let the = tokenizer.encode_plain("the").unwrap();
    assert_eq!(stream(&tokenizer, &tokenizer.encode_raw("at").unwrap(), &the, &[]).text(), " the");
    assert_eq!(stream(&tokenizer, &tokenizer.encode_raw("").unwrap(), &the, &[]).text(), "the");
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
    let streamed = stream(&tokenizer, &[], &ids, &["\n"]);
    assert_eq!(streamed.deltas, ["?", ""]);
    assert!(streamed.stopped);
    assert_eq!(answer("ABCDEF", &["DEFGHIJ"]), ("ABCDEF".into(), false));
    let streamed = stream(&tokenizer, &[], &tokenizer.encode_plain("QJQX").unwrap(), &["QJZ"]);
    assert_eq!(streamed.deltas, ["", "", "QJ", "QX", ""]);
}

#[test]
fn the_stop_string_that_ends_first_wins() {
    let mut random = fastrand::Rng::with_seed(5);
    let tokenizer = Arc::new(tokenizer("gpt-2"));
    let mut random_word = |length_limit| -> String {
        let length = random.usize(1..length_limit);
        (0..length).map(|_| random.choice(['a', 'r', 'é']).unwrap()).collect()
    };
    for _ in 0..1000 {
        let text = random_word(30);
        let stops = [random_word(7), random_word(7)];
        let matches = stops.iter().filter_map(|stop| text.find(stop).map(|start| start..start + stop.len()));
        let winner = matches.min_by_key(|range| (range.end, range.start));

        let streamed = stream(&tokenizer, &[], &tokenizer.encode_plain(&text).unwrap(), &[&stops[0], &stops[1]]);
        assert_eq!(streamed.stopped, winner.is_some());
        assert_eq!(streamed.text(), text[..winner.map_or(text.len(), |range| range.start)]);
    }
}
