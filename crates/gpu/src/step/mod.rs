//! What a back end does for each step, around the launches.
//!
//! - `bucket.rs` rounds a step's sizes up, and `graph_key.rs` adds all else that its launches depend on.
//! - `stand_in.rs` lists the keys of all sizes, and lets a step run with a larger one.
//! - `metadata.rs` writes the batch metadata, which has the rest of the step.
//! - `log.rs` knows which steps' results are still on the device, and collects profiles.

mod bucket;
mod graph_key;
mod log;
mod metadata;
mod stand_in;

pub use bucket::Bucket;
pub use graph_key::{GraphKey, Slice};
pub use log::{Profiler, StepLog};
pub use metadata::write_batch_metadata;
