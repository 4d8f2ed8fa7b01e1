//! A model's memory on the device.
//!
//! A kernel can reach only the buffers that are bound to it, and a binding may be as small as 128 MiB. So a model has:
//!
//! - *banks*, which hold its weights;
//! - one *heap*, which holds its activations and constants, and then a step's scratch memory and batch metadata;
//! - a buffer for each layer's share of the KV cache, or of the recurrent states.

mod cache;
mod loader;
mod store;

pub use cache::CacheBuffers;
pub use loader::{load_into, room_after_gaps, upload_to_banks};
pub use store::{Allocations, Store};
