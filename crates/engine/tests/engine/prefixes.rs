//! How much of a prompt the prefix cache saves, for each kind of state.

use crate::simulated::{FULL_ATTENTION, HYBRID, engine, random_tokens};
use crate::{request, run};
use fastrand::Rng;
use lowbeam_engine::{Layout, Limits, Request, Scope};
use std::sync::Arc;

const WINDOWED: Layout = Layout { window: Some(16), ..FULL_ATTENTION };
/// Expected values that come in threes are in this order.
const LAYOUTS: [Layout; 3] = [FULL_ATTENTION, WINDOWED, HYBRID];

/// 600 tokens, of which the first `shared` are the same for every `variant`. Variant 0 is the same for every `shared`.
fn prompt(shared: usize, variant: u32) -> Vec<u32> {
    let mut prompt = random_tokens(&mut Rng::with_seed(1), 600);
    prompt[shared] ^= variant;
    prompt
}

#[test]
fn a_new_prompt_reuses_as_much_as_the_model_allows() {
    // The first prompt is 200 tokens with a boundary at 100, and the second agrees with it on `shared` tokens.
    for (shared, expected) in [(200, [200; 3]), (199, [192, 192, 64]), (130, [128, 64, 64]), (50, [0; 3])] {
        for (layout, expected) in LAYOUTS.into_iter().zip(expected) {
            let mut engine = engine(layout, Limits::new(1024, 1, 64));
            run(&mut engine, Request { boundaries: vec![100], ..request(&prompt(0, 0)[..200], 0) });
            let second = run(&mut engine, request(&prompt(shared, 1), 1));
            assert_eq!(second.cached, expected, "{layout:?}, {shared}");
        }
    }
}

#[test]
fn a_partly_filled_page_passes_to_a_prompt_that_shares_enough_of_it() {
    let new_engine = || engine(FULL_ATTENTION, Limits::new(1024, 1, 64));
    let first_prompt = &prompt(0, 0)[..240];
    // The first prompt comes again after the second.
    for (shared, in_second, in_third) in [(199, 192, 239), (200, 200, 192), (239, 239, 192)] {
        let mut warm = new_engine();
        let mut cached_tokens = |prompt: &[u32]| {
            let record = run(&mut warm, request(prompt, 1));
            assert_eq!(record.tokens, run(&mut new_engine(), request(prompt, 1)).tokens);
            record.cached
        };
        assert_eq!(cached_tokens(first_prompt), 0);
        assert_eq!(cached_tokens(&prompt(shared, 1)), in_second, "{shared}");
        assert_eq!(cached_tokens(first_prompt), in_third, "{shared}");
    }
}

#[test]
fn a_model_that_needs_checkpoints_learns_where_prompts_part() {
    for (layout, expected) in LAYOUTS.into_iter().zip([[0, 256, 256], [0, 0, 256], [0, 0, 256]]) {
        let mut engine = engine(layout, Limits::new(1024, 2, 64));
        let cached = [0, 1, 2].map(|variant| run(&mut engine, request(&prompt(300, variant), 5)).cached);
        assert_eq!(cached, expected, "{layout:?}");
    }
}

#[test]
fn prompts_that_arrive_together_compute_their_prefix_once() {
    for layout in LAYOUTS {
        let mut engine = engine(layout, Limits::new(1024, 4, 256));
        let records = engine.record((0..4).map(|variant| request(&prompt(590, variant), 5))).unwrap();
        let cached: Vec<usize> = records.iter().map(|record| record.cached).collect();
        assert_eq!(cached, [0, 576, 576, 576], "{layout:?}");
        assert_eq!(engine.usage().pages, 9 + 4, "nine are shared, and each prompt has one of its own");
    }
}

#[test]
fn the_prefix_used_longest_ago_goes_first_and_from_its_end() {
    // The KV cache has ten pages.
    let mut engine = engine(FULL_ATTENTION, Limits { cache_tokens: Some(640), ..Limits::new(640, 2, 64) });
    let mut cached_tokens = |token, len| run(&mut engine, request(&vec![token; len], 1)).cached;
    assert_eq!(cached_tokens(1, 256), 0);
    assert_eq!(cached_tokens(2, 256), 0);
    assert_eq!(cached_tokens(1, 257), 256);
    // This takes the last two pages of the second prompt.
    assert_eq!(cached_tokens(3, 192), 0);
    assert_eq!(cached_tokens(1, 258), 257);
    assert_eq!(cached_tokens(2, 257), 128);
}

/// Requests of three salts and three end users begin with one system prompt, and go on with parts of each other's
/// texts. What each finds must be what it would find if the others had never sent more than the system prompt.
#[test]
fn no_request_finds_what_another_scope_has_sent() {
    const SYSTEM_TOKENS: usize = 150;

    fn random_name(rng: &mut Rng) -> Option<Arc<str>> {
        rng.choice([None, Some("a"), Some("b")]).unwrap().map(Arc::from)
    }

    fn random_request(rng: &mut Rng) -> Request {
        let scope = Scope { salt: random_name(rng), end_user: random_name(rng), public_tokens: SYSTEM_TOKENS };
        let prompt = prompt(rng.usize(SYSTEM_TOKENS..600), rng.u32(..3));
        Request { scope, boundaries: vec![SYSTEM_TOKENS, 600], ..request(&prompt, 3) }
    }

    let mut shared_system_prompts = 0;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let mut engine = engine(LAYOUTS[seed as usize % 3], Limits::new(1024, 4, 256));
        let mut earlier_scopes: Vec<Scope> = Vec::new();
        for _ in 0..5 {
            let together: Vec<Request> = (0..3).map(|_| random_request(rng)).collect();
            let records = engine.record(together.clone()).unwrap();
            for (Request { scope, .. }, record) in together.into_iter().zip(records) {
                let is_known_scope = earlier_scopes.contains(&scope);
                let allowed = if is_known_scope {
                    600
                } else if earlier_scopes.iter().any(|earlier| earlier.salt == scope.salt) {
                    SYSTEM_TOKENS
                } else {
                    0
                };
                assert!(record.cached <= allowed, "seed {seed}: {} of {allowed}", record.cached);
                // These are the system prompt's whole pages.
                if !is_known_scope && record.cached == 128 {
                    shared_system_prompts += 1;
                }
                earlier_scopes.push(scope);
            }
        }
    }
    assert!(shared_system_prompts > 150, "{shared_system_prompts}");
}

/// A chat's request after some turns. All chats share a system prompt of 2,000 tokens. Each turn adds 200 tokens, and
/// renders the last answer otherwise than it was generated.
fn chat_request(chat: u64, turns: usize) -> Request {
    let mut prompt = random_tokens(&mut Rng::with_seed(0), 2000);
    prompt.extend(random_tokens(&mut Rng::with_seed(chat), 200 * turns));
    let boundaries = vec![2000, prompt.len() - 100, prompt.len() - 5];
    Request { boundaries, scope: Scope { public_tokens: 2000, ..Scope::default() }, ..request(&prompt, 10) }
}

#[test]
fn a_system_prompt_keeps_its_checkpoint_through_a_long_run_of_tool_calls() {
    for layout in [WINDOWED, HYBRID] {
        let mut engine = engine(layout, Limits { checkpoints: 6, ..Limits::new(16_384, 1, 512) });
        for turns in 1..=50 {
            let cached = run(&mut engine, chat_request(1, turns)).cached;
            assert!(turns == 1 || cached + 600 > 2000 + 200 * turns, "{cached} in turn {turns}");
        }
        assert!(run(&mut engine, chat_request(2, 1)).cached >= 1984, "{layout:?}");
    }
}

#[test]
fn interleaved_chats_each_keep_their_latest_checkpoint() {
    let total_cached_tokens = |layout| {
        let limits = Limits { checkpoints: 36, cache_tokens: Some(1 << 17), ..Limits::new(8192, 4, 512) };
        let mut engine = engine(layout, limits);
        let mut total = 0;
        for turns in 1..=8 {
            for chat in 1..=24 {
                total += run(&mut engine, chat_request(chat, turns)).cached;
            }
        }
        total
    };
    let possible = total_cached_tokens(FULL_ATTENTION);
    let found = total_cached_tokens(HYBRID);
    assert!(100 * found > 95 * possible, "{found} of {possible}");
}
