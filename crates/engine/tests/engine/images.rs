//! Requests with images. The random traffic has them too.

use crate::probe::Probe;
use crate::simulated::{FULL_ATTENTION, HYBRID, engine, images};
use crate::{request, run, run_cold, take_busy_steps};
use lowbeam_engine::{Layout, Limits, Request};

/// A model like Gemma 3. Its window is too short to go back from the end of an answer to an image.
const WHOLE_IMAGES: Layout = Layout { window: Some(16), needs_whole_images: true, ..FULL_ATTENTION };

/// A prompt of 290 tokens with an image from 70 to 270, and then a question.
fn question_about(content: u8, question: u32) -> Request {
    let prompt = [&[1; 280][..], &[question; 10]].concat();
    Request { images: images(&[(70, 200, content)]), ..request(&prompt, 60) }
}

#[test]
fn the_prefix_cache_tells_images_of_one_size_apart_and_finds_a_repeated_one() {
    for layout in [FULL_ATTENTION, HYBRID, WHOLE_IMAGES] {
        let limits = Limits::new(1024, 2, 256);
        let mut oracle = engine(layout, limits);
        let mut engine = engine(layout, limits);
        let mut ask = |request: Request| {
            let expected = run_cold(&mut oracle, &request);
            let found = run(&mut engine, request);
            assert_eq!(found.tokens, expected.tokens);
            found
        };
        let first = ask(question_about(1, 2));
        let other = ask(question_about(2, 2));
        assert_ne!(other.tokens, first.tokens);
        assert!(other.cached <= 70, "{layout:?}");
        assert!(ask(request(&question_about(1, 2).prompt, 60)).cached <= 70, "{layout:?}");
        assert_eq!(ask(question_about(1, 3)).cached, 256, "{layout:?}");
    }
}

#[test]
fn a_partly_filled_page_passes_on_only_up_to_another_image() {
    let mut engine = engine(FULL_ATTENTION, Limits::new(256, 1, 64));
    let with_image = |content| Request { images: images(&[(20, 6, content)]), ..request(&[1; 40], 1) };
    let cached = [1, 1, 2].map(|content| run(&mut engine, with_image(content)).cached);
    assert_eq!(cached, [0, 39, 20]);
}

#[test]
fn an_image_that_fills_a_step_runs_beside_a_sequence_that_decodes() {
    let mut engine = engine(WHOLE_IMAGES, Limits::new(1024, 2, 200));
    let decoding = Probe::start(&mut engine, request(&[1], 500));
    let asking = Probe::start(&mut engine, question_about(1, 2));
    take_busy_steps(&mut engine, 10);
    assert!(asking.token_count() > 0);
    assert_eq!(decoding.token_count(), 9, "it sits out only the image's step");
}

#[test]
fn images_that_do_not_fit_are_refused() {
    let error = |layout, rows, request| Probe::start(&mut engine(layout, Limits::new(1024, 1, rows)), request).error();
    let sound = question_about(1, 2);
    assert!(error(WHOLE_IMAGES, 199, sound.clone()).contains("has 200 tokens"));
    assert!(error(Layout { image_width: 0, ..HYBRID }, 64, sound.clone()).contains("takes no images"));
    assert!(error(Layout { image_width: 2, ..HYBRID }, 64, sound.clone()).contains("do not fit this model"));
    assert!(error(HYBRID, 64, Request { prompt: vec![1; 269], ..sound.clone() }).contains("past the end"));
    let many_logits = Layout { logits: 262_144, ..WHOLE_IMAGES };
    assert!(error(many_logits, 256, Request { logits_from: Some(0), ..sound }).contains("logits of a whole image"));
}
