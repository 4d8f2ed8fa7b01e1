//! What the GPU back ends share: a plan's way from stages to kernel launches. Internal to lowbeam.
//!
//! A plan's weights are uploaded once ([`DeviceModel`]). For each [`Bucket`] of step sizes its stages are lowered to a list of
//! [`Launch`]es ([`lower`]), which a back end records or encodes; all that varies between steps travels in one buffer
//! ([`write_batch_metadata`]).

mod adapters;
mod attention;
mod frame;
pub mod kernel;
mod ledger;
mod lower;
mod memory;
mod model;
mod outline;
mod products;
mod schedules;
mod stack;
mod staged;
pub mod tune;
mod tune_search;
mod tune_steps;

pub use frame::{Bucket, write_batch_metadata};
pub use kernel::args::ARGS_BYTES;
pub use ledger::{Profiler, StepLog};
pub use lower::{Launch, Lowered, Scratch, StepAddresses, lower};
pub use memory::{DeviceMemory, NullMemory, SMALLER_MODEL, weight_bytes};
pub use model::{DeviceModel, RopeTable};
pub use outline::GraphKey;
pub use schedules::Schedules;
pub use staged::BlockWeights;

use crate::kernel::{Source, Target, generate};
use lowbeam_plan::{Capacity, Plan, Result};

/// The kernels that a plan launches in steps of these sizes. It needs no GPU.
pub fn sources(plan: &Plan, target: &Target, deterministic: bool, buckets: &[Bucket]) -> Result<Vec<Source>> {
    let rows = buckets.iter().map(|bucket| bucket.rows).max().unwrap_or(1);
    let capacity = Capacity { rows, outputs: rows, context: 4096, pages: 1, window_pages: 1, slots: 1 };
    let (model, schedules) = (DeviceModel::load(plan, capacity, target, &mut NullMemory)?, Schedules::new(*target));
    let mut sources = Vec::new();
    for &bucket in buckets {
        let launches = lower(&model, &schedules, deterministic, &bucket.into(), StepAddresses::default())?.launches;
        sources.extend(launches.iter().map(|launch| generate(&launch.spec, &launch.schedule, target)));
    }
    Ok(sources)
}
