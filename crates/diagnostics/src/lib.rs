//! Tests and inspects back ends. Internal to lowbeam.
//!
//! [`conformance`] has the cases that every back end must pass, in its tests and in `lowbeam check`. [`check`] and
//! [`kernel`] are the workings of the commands of those names, which reach below the public API.

pub mod check;
pub mod conformance;
pub mod kernel;
