//! The back end on the first adapter, which in CI is lavapipe.

#[path = "../../../../tests/fixtures.rs"]
mod fixtures;
#[path = "../../../../tests/skip.rs"]
mod skip;

mod conformance;
mod failures;
mod memory;
mod profiles;
mod sharing;
mod support;
