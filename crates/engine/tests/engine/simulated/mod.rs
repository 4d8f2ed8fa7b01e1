//! Devices with no model, and the layouts, skills and tokens that go with them.

mod hashing;
mod sampling;

pub use hashing::{DeviceMemory, FAULT, HashingDevice, POISON, UnitCounts};
pub use sampling::{SamplingDevice, SamplingLog};

use lowbeam_codec::Tensor;
use lowbeam_engine::{Engine, Layout, Limits};
use lowbeam_plan::{Builder, Executor, ImageEmbedding, Images, Index, Plan, Result, Skill};
use std::sync::{Arc, Mutex};

/// The number of tokens that have logits. [`POISON`] and [`FAULT`] come after them.
const LOGITS: usize = 8;
/// The size of a [`skill`].
pub const SKILL_BYTES: usize = 16;

/// A model with full attention alone.
pub const FULL_ATTENTION: Layout = Layout {
    full_attention: true,
    window: None,
    recurrent: false,
    vocabulary: LOGITS + 2,
    logits: LOGITS,
    attention_parity: 1024,
    image_width: 1,
    needs_whole_images: false,
};
/// A model with full attention and a recurrent state.
pub const HYBRID: Layout = Layout { recurrent: true, ..FULL_ATTENTION };

/// A model with any mix of states. If it has a sliding window, that has one of the given sizes.
pub fn random_layout(rng: &mut fastrand::Rng, windows: &[usize]) -> Layout {
    let window = rng.bool().then(|| *rng.choice(windows).unwrap());
    let full_attention = window.is_none() || rng.bool();
    Layout { full_attention, window, recurrent: rng.bool(), ..FULL_ATTENTION }
}

/// An engine on a [`HashingDevice`], which samples on the host.
pub fn engine(layout: Layout, limits: Limits) -> Engine {
    Engine::with_executor(HashingDevice::boxed(layout, limits), layout, limits)
}

/// An engine on a device that samples, and that device's log.
pub fn sampling_engine(inner: Box<dyn Executor>, layout: Layout, limits: Limits) -> (Engine, Arc<Mutex<SamplingLog>>) {
    let device = SamplingDevice::boxed(inner, layout);
    let log = device.log();
    (Engine::with_executor(device, layout, limits), log)
}

/// A new skill, which differs from all others only by its id.
pub fn skill() -> Arc<Skill> {
    let base = tiny_plan().unwrap();
    let changed = tiny_plan().unwrap();
    Arc::new(Skill::new(&base, &changed, Default::default()).unwrap())
}

fn tiny_plan() -> Result<Plan> {
    let mut builder = Builder::default();
    let table = builder.weight(Tensor::from_f32("table", vec![2, 2], &[1.0; 4]).matrix()?);
    let embedded = builder.embed(table, Index::Token, 1.0)?;
    let output = builder.gather(embedded)?;
    builder.finish(output)
}

/// Images, each given as its first position, its number of tokens and its content. Each has three columns.
pub fn images(images: &[(usize, usize, u8)]) -> Images {
    let embed = |&(start, tokens, content): &(usize, usize, u8)| {
        let features = (0..tokens).map(|index| (256 * index + usize::from(content)) as f32).collect();
        let positions = (0..tokens as u32).map(|index| [0, index / 3, index % 3]).collect();
        (start, Arc::new(ImageEmbedding { hash: [content; 32], tokens, features, positions }))
    };
    Images::new(images.iter().map(embed).collect()).unwrap()
}

pub fn random_tokens(rng: &mut fastrand::Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..LOGITS as u32)).collect()
}
