//! Plans on several devices: the CPU, the first wgpu adapter, and a mock of a unit that multiplies in f16.

mod arrange;
#[path = "../../../../tests/fixtures.rs"]
mod fixtures;
mod in_file;
mod mock_unit;
mod on_host;
mod prefill;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod split;
mod support;
