//! The engine on the reference back end, which checks every step, with models of all three kinds of state.

use crate::{request, run, run_cold, simulated::sampling_engine};
use lowbeam_codec::Tensor;
use lowbeam_engine::{Engine, Layout, Limits, Request};
use lowbeam_plan::{Attention, Backend, Builder, Conv, Index, Plan, Result, reference::Reference};

const WIDTH: usize = 16;
const VOCABULARY: usize = 32;
const CONV_TAPS: usize = 4;

/// A model with an optional convolution, a layer of attention with this window, and one of full attention.
fn plan(window: Option<usize>, is_recurrent: bool) -> Result<Plan> {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut random = |count: usize| (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect::<Vec<f32>>();
    let mut builder = Builder::default();
    let embeddings = Tensor::from_f32("table", vec![VOCABULARY, WIDTH], &random(VOCABULARY * WIDTH));
    let table = builder.weight(embeddings.matrix()?);
    let mut x = builder.embed(table, Index::Token, 1.0)?;
    if is_recurrent {
        x = builder.conv(x, Conv { taps: CONV_TAPS, weights: random(CONV_TAPS * WIDTH).into(), bias: None })?;
    }
    for window in [window, None] {
        let attention = Attention {
            heads: 2,
            kv_heads: 2,
            head_dim: WIDTH / 2,
            value_dim: WIDTH / 2,
            scale: 0.3,
            window,
            softcap: None,
            values_are_keys: false,
            bidirectional: false,
            sees_whole_images: false,
        };
        let attended = builder.attention(x, x, x, attention)?;
        x = builder.add(x, attended)?;
    }
    let x = builder.gather(x)?;
    let logits = builder.linear(x, table, None)?;
    builder.finish(logits)
}

#[test]
fn chunks_batches_reuse_and_preemption_change_no_bit() {
    let mut rng = fastrand::Rng::with_seed(3);
    let text: Vec<u32> = (0..400).map(|_| rng.u32(..VOCABULARY as u32)).collect();
    // Each of three chats has a prompt of its own, which grows in the second turn. One of them asks for logits.
    let chat_request = |chat: usize, added_tokens: usize| {
        let prompt = &text[chat..70 + 50 * chat + added_tokens];
        Request { logits_from: (chat == 1).then_some(prompt.len() - 2), ..request(prompt, 140) }
    };
    for (window, is_recurrent) in [(None, false), (Some(20), false), (None, true), (Some(70), true)] {
        let plan = plan(window, is_recurrent).unwrap();
        let mut oracle = Engine::new(&Reference, &plan, Limits::new(400, 1, 512)).unwrap();
        let layout = Layout::of(&plan);
        let limits = Limits { cache_tokens: Some(640), ..Limits::new(400, 3, 37) };
        let executor = Reference.compile(&plan, layout.capacity(limits)).unwrap();
        let (mut engine, _) = sampling_engine(executor, layout, limits);
        for added_tokens in [0, 60] {
            let requests = [0, 1, 2].map(|chat| chat_request(chat, added_tokens));
            let records = engine.record(requests.clone()).unwrap();
            for (found, request) in records.into_iter().zip(&requests) {
                let expected = run_cold(&mut oracle, request);
                assert_eq!(found.tokens, expected.tokens);
                assert_eq!(found.logits, expected.logits);
            }
        }
        assert!(engine.usage().totals.preemptions > 0);
        run(&mut engine, chat_request(2, 0));
        assert_eq!(run(&mut engine, chat_request(2, 0)).cached, 128);
    }
}
