//! The engine on the reference back end, which checks every step, with a model that has all three kinds of state.

use crate::{cold, finish};
use lowbeam_codec::Tensor;
use lowbeam_engine::{Engine, Limits, Request};
use lowbeam_plan::{Attention, Builder, Conv, Index, Plan, Result, reference::Reference};

const WIDTH: usize = 16;

pub fn plan(window: Option<usize>, recurrent: bool) -> Result<Plan> {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut random = |count: usize| (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect::<Vec<f32>>();
    let mut plan = Builder::default();
    let table = plan.weight(Tensor::from_f32("table", vec![32, WIDTH], &random(32 * WIDTH)).matrix()?);
    let mut x = plan.embed(table, Index::Token, 1.0)?;
    if recurrent {
        x = plan.conv(x, Conv { taps: 4, weights: random(4 * WIDTH).into() })?;
    }
    for window in [window, None] {
        let attention = Attention { heads: 2, kv_heads: 2, head_dim: WIDTH / 2, scale: 0.3, window, softcap: None };
        let attended = plan.attention(x, x, x, attention)?;
        x = plan.add(x, attended)?;
    }
    let x = plan.gather(x)?;
    let logits = plan.linear(x, table, None)?;
    plan.finish(logits)
}

#[test]
fn chunks_batches_and_reuse_change_no_bit() {
    let mut rng = fastrand::Rng::with_seed(3);
    let text: Vec<u32> = (0..400).map(|_| rng.u32(..32)).collect();
    fn request(prompt: &[u32]) -> Request<'_> {
        let (logits_from, boundary) = (Some(prompt.len() - 2), Some(prompt.len() - 3));
        Request { prompt, max_tokens: 70, logits_from, boundary, ..Request::default() }
    }
    for (window, recurrent) in [(None, false), (Some(20), false), (None, true), (Some(70), true)] {
        let plan = plan(window, recurrent).unwrap();
        let engine =
            |sequences, rows| Engine::new(&Reference, &plan, Limits { context: 400, sequences, rows }).unwrap();
        let (mut alone, mut engine) = (engine(1, 512), engine(3, 37));
        let mut resume = [None; 3];
        for turn in [0, 90] {
            let requests: [Request; 3] =
                std::array::from_fn(|i| Request { resume: resume[i], ..request(&text[i..10 + 65 * i + turn]) });
            let ids = requests.map(|request| engine.start(&request).unwrap());
            assert!(ids.iter().all(|&id| (engine.cached(id) > 0) == (turn > 0)));
            assert_eq!(finish(&mut engine, &ids), requests.map(|request| cold(&mut alone, &request)));
            ids.iter().for_each(|&id| engine.park(id));
            resume = ids.map(Some);
        }
    }
}
