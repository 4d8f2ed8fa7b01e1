//! The workings of `lowbeam kernel`: it prints the runtime's GPU kernels as source, with no GPU.
//!
//! Each entry of the [`CATALOGUE`] is a tiny plan. An [`Order`] lowers that plan as a model would be lowered, for a
//! typical GPU, and so prints the very kernels that the runtime would launch.

mod catalogue;
mod order;
mod plans;
mod target;

pub use catalogue::CATALOGUE;
pub use lowbeam_codec::Codec;
pub use order::Order;

/// The error for options that no kernel fits. The command reports it as a mistake in its usage.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

fn invalid(message: impl std::fmt::Display) -> anyhow::Error {
    Invalid(message.to_string()).into()
}
