//! The workings of `lowbeam check` and `lowbeam kernel`, which reach below the public API. Internal to lowbeam.

pub mod check;
pub mod kernel;
