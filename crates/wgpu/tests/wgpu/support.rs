//! What the tests share.

use crate::skip;
use lowbeam_codec::Codec;
use lowbeam_plan::{Capacity, Executor, Plan, Result, Step};
use lowbeam_wgpu::{Options, Wgpu, adapters};
use std::sync::atomic::{AtomicUsize, Ordering};

/// Room for one short sequence.
pub const SMALL_CAPACITY: Capacity = Capacity { rows: 4, outputs: 4, context: 64, pages: 1, window_pages: 1, slots: 1 };

/// Opens the first adapter. If there is none, the test is reported as skipped.
pub fn open(options: Options) -> Option<Wgpu> {
    if adapters().is_empty() {
        skip::for_tool("there is no Vulkan, Metal or DirectX 12 adapter, not even lavapipe");
        return None;
    }
    Some(Wgpu::new(options).unwrap())
}

/// Options that no other test uses, and so those of a device that no other test shares.
pub fn private_options() -> Options {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    Options { bank_bytes: Some((64 << 20) + 256 * CALLS.fetch_add(1, Ordering::Relaxed)), ..Options::default() }
}

pub fn tiny_plan() -> Plan {
    lowbeam_models::random_tiny("qwen3", Codec::Q4_0).unwrap().plan
}

/// Runs one token of a sequence that lies in page 0, and returns its logits.
pub fn decode(executor: &mut dyn Executor, token: u32, position: usize) -> Result<Vec<f32>> {
    let mut step = Step::default();
    step.push(&[token], position, [&[0], &[0]], 0, 1);
    let ticket = executor.submit(&step)?;
    Ok(executor.wait(ticket)?.to_vec())
}
