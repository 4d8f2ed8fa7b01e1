//! How much of a prompt the prefix cache saves, for each kind of state.

use crate::request;
use crate::simulated::{engine, layout, tokens};
use lowbeam_engine::{Layout, Limits, Request, Scope};

fn layouts() -> [Layout; 3] {
    [layout(true, None, false), layout(true, Some(16), false), layout(true, None, true)]
}

/// 600 tokens, of which the first `shared` are the same for every `variant`.
fn prompt(shared: usize, variant: u32) -> Vec<u32> {
    let mut prompt = tokens(&mut fastrand::Rng::with_seed(1), 600);
    prompt[shared] ^= variant;
    prompt
}

#[test]
fn a_new_prompt_reuses_as_much_as_the_model_allows() {
    // The first prompt is 200 tokens with a boundary at 100; the second agrees with it on `shared`.
    for (shared, reused) in [(200, [200; 3]), (199, [192, 192, 64]), (130, [128, 64, 64]), (50, [0; 3])] {
        for (layout, reused) in layouts().into_iter().zip(reused) {
            let mut engine = engine(layout, Limits::new(1024, 1, 64));
            engine.record([Request { boundaries: vec![100], ..request(&prompt(0, 0)[..200], 0) }]).unwrap();
            assert_eq!(
                engine.record([request(&prompt(shared, 1), 1)]).unwrap()[0].cached,
                reused,
                "{layout:?}, {shared}"
            );
        }
    }
}

#[test]
fn a_partly_filled_page_passes_to_a_prompt_that_shares_enough_of_it() {
    // The first prompt is 240 tokens, and comes again after the second.
    for (shared, reused) in [(199, [192, 239]), (200, [200, 192]), (239, [239, 192])] {
        let prompts = [&prompt(0, 0)[..240], &prompt(shared, 1), &prompt(0, 0)[..240]];
        let mut warm = engine(layouts()[0], Limits::new(1024, 1, 64));
        let [_, second, third] = prompts.map(|prompt| {
            let record = warm.record([request(prompt, 1)]).unwrap().remove(0);
            let cold = engine(layouts()[0], Limits::new(1024, 1, 64)).record([request(prompt, 1)]).unwrap().remove(0);
            assert_eq!(record.tokens, cold.tokens);
            record.cached
        });
        assert_eq!([second, third], reused, "{shared}");
    }
}

#[test]
fn a_model_that_forgets_learns_where_prompts_part() {
    for (layout, reused) in layouts().into_iter().zip([[0, 256, 256], [0, 0, 256], [0, 0, 256]]) {
        let mut engine = engine(layout, Limits::new(1024, 2, 64));
        assert_eq!([0, 1, 2].map(|i| engine.record([request(&prompt(300, i), 5)]).unwrap()[0].cached), reused);
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_prefix_once() {
    for layout in layouts() {
        let mut engine = engine(layout, Limits::new(1024, 4, 256));
        let records = engine.record([0, 1, 2, 3].map(|i| request(&prompt(590, i), 5))).unwrap();
        assert_eq!(records.iter().map(|record| record.cached).collect::<Vec<_>>(), [0, 576, 576, 576], "{layout:?}");
        assert_eq!(engine.usage().pages, 9 + 4);
    }
}

#[test]
fn the_prefix_used_longest_ago_goes_first_and_from_its_end() {
    let mut engine = engine(layouts()[0], Limits { cache_tokens: Some(640), ..Limits::new(640, 2, 64) });
    let mut ask = |token, len| engine.record([request(&vec![token; len], 1)]).unwrap()[0].cached;
    assert_eq!(
        [ask(1, 256), ask(2, 256), ask(1, 257), ask(3, 192), ask(1, 258), ask(2, 257)],
        [0, 0, 256, 0, 257, 128]
    );
}

/// Requests of three keys and three end users begin with one system prompt, and go on with guesses at each other's texts.
/// What each finds must be what it would find if the others had never sent more than the system prompt.
#[test]
fn no_request_finds_what_another_scope_has_sent() {
    const SYSTEM: usize = 150;
    let mut shared_system_prompts = 0;
    for seed in 0..60 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut engine = engine(layouts()[seed as usize % 3], Limits::new(1024, 4, 256));
        let mut sent: Vec<Request> = Vec::new();
        for _ in 0..5 {
            let ask = |_| {
                let mut name = || rng.choice([None, Some("a"), Some("b")]).unwrap().map(Into::into);
                let scope = Scope { salt: name(), end_user: name(), public_tokens: SYSTEM };
                let prompt = prompt(rng.usize(SYSTEM..600), rng.u32(..3));
                Request { scope, boundaries: vec![SYSTEM, 600], ..request(&prompt, 3) }
            };
            let together: Vec<Request> = (0..3).map(ask).collect();
            for (asked, record) in together.iter().zip(engine.record(together.clone()).unwrap()) {
                let keyed = || sent.iter().filter(|other| other.scope.salt == asked.scope.salt);
                let has_own = keyed().any(|other| other.scope == asked.scope);
                let most = if has_own { 600 } else { SYSTEM * usize::from(keyed().count() > 0) };
                assert!(record.cached <= most, "seed {seed}: {} of {most}", record.cached);
                shared_system_prompts += usize::from(!has_own && record.cached == 128);
                sent.push(asked.clone());
            }
        }
    }
    assert!(shared_system_prompts > 150, "{shared_system_prompts}");
}

/// Each turn of a chat adds 200 tokens to its prompt, and renders the last answer otherwise than it was generated.
fn turn(chat: u64, turns: usize) -> Request {
    let mut prompt = tokens(&mut fastrand::Rng::with_seed(0), 2000);
    prompt.extend(tokens(&mut fastrand::Rng::with_seed(chat), 200 * turns));
    let boundaries = vec![2000, prompt.len() - 100, prompt.len() - 5];
    Request { boundaries, scope: Scope { public_tokens: 2000, ..Scope::default() }, ..request(&prompt, 10) }
}

#[test]
fn a_system_prompt_keeps_its_checkpoint_through_a_long_run_of_tool_calls() {
    for layout in &layouts()[1..] {
        let mut engine = engine(*layout, Limits { checkpoints: 6, ..Limits::new(16_384, 1, 512) });
        for turns in 1..=50 {
            let cached = engine.record([turn(1, turns)]).unwrap()[0].cached;
            assert!(turns == 1 || cached + 600 > 2000 + 200 * turns, "{cached} in turn {turns}");
        }
        assert!(engine.record([turn(2, 1)]).unwrap()[0].cached >= 1984, "{layout:?}");
    }
}

#[test]
fn interleaved_chats_each_keep_their_latest_checkpoint() {
    let reused = |layout| {
        let mut engine =
            engine(layout, Limits { checkpoints: 36, cache_tokens: Some(1 << 17), ..Limits::new(8192, 4, 512) });
        let asked = (1..=8).flat_map(|turns| (1..=24).map(move |chat| turn(chat, turns)));
        asked.map(|asked| engine.record([asked]).unwrap()[0].cached).sum::<usize>()
    };
    let (possible, found) = (reused(layouts()[0]), reused(layouts()[2]));
    assert!(100 * found > 95 * possible, "{found} of {possible}");
}
