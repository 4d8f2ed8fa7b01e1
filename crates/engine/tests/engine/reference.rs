//! The engine on the reference back end, which checks every step, with a model that has all three kinds of state.

use crate::{cold, simulated::picking};
use lowbeam_codec::Tensor;
use lowbeam_engine::{Engine, Layout, Limits, Request};
use lowbeam_plan::{Attention, Backend, Builder, Conv, Index, Plan, Result, reference::Reference};

const WIDTH: usize = 16;

fn plan(window: Option<usize>, recurrent: bool) -> Result<Plan> {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut random = |count: usize| (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect::<Vec<f32>>();
    let mut plan = Builder::default();
    let table = plan.weight(Tensor::from_f32("table", vec![32, WIDTH], &random(32 * WIDTH)).matrix()?);
    let mut x = plan.embed(table, Index::Token, 1.0)?;
    if recurrent {
        x = plan.conv(x, Conv { taps: 4, weights: random(4 * WIDTH).into() })?;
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
        };
        let attended = plan.attention(x, x, x, attention)?;
        x = plan.add(x, attended)?;
    }
    let x = plan.gather(x)?;
    let logits = plan.linear(x, table, None)?;
    plan.finish(logits)
}

#[test]
fn chunks_batches_reuse_and_preemption_change_no_bit() {
    let mut rng = fastrand::Rng::with_seed(3);
    let text: Vec<u32> = (0..400).map(|_| rng.u32(..32)).collect();
    let request = |i: usize, turn: usize| {
        let prompt = text[i..70 + 50 * i + turn].to_vec();
        Request { logits_from: (i == 1).then_some(prompt.len() - 2), prompt, max_tokens: 140, ..Request::default() }
    };
    for (window, recurrent) in [(None, false), (Some(20), false), (None, true), (Some(70), true)] {
        let plan = plan(window, recurrent).unwrap();
        let mut alone = Engine::new(&Reference, &plan, Limits::new(400, 1, 512)).unwrap();
        let (layout, limits) = (Layout::of(&plan), Limits { cache_tokens: Some(640), ..Limits::new(400, 3, 37) });
        let (mut engine, _) = picking(Reference.compile(&plan, layout.capacity(limits)).unwrap(), layout, limits);
        for turn in [0, 60] {
            let requests = [0, 1, 2].map(|i| request(i, turn));
            for (found, request) in engine.record(requests.clone()).unwrap().into_iter().zip(&requests) {
                let wanted = cold(&mut alone, request);
                assert_eq!((found.tokens, found.logits), (wanted.tokens, wanted.logits));
            }
        }
        assert!(engine.usage().totals.preemptions > 0);
        engine.record([request(2, 0)]).unwrap();
        assert_eq!(engine.record([request(2, 0)]).unwrap()[0].cached, 128);
    }
}
