//! The bounds on options that several parts of the crate share.

use crate::error::{Error, Result};
use lowbeam_error::ensure;

/// The longest context in tokens. Beyond it, f32 cannot tell one position from the next.
pub(crate) const MAX_CONTEXT: usize = 1 << 24;
/// The most sequence slots.
pub(crate) const MAX_SEQUENCES: usize = 1024;
/// The largest prefill batch size in tokens.
pub(crate) const MAX_CHUNK: usize = 16_384;

/// Refuses a count outside `1..=max`. The message starts with `name`.
pub(crate) fn check_count(name: &str, count: usize, max: usize) -> Result<()> {
    ensure!((1..=max).contains(&count), Error::invalid_option(format!("{name} must be from 1 to {max}, not {count}")));
    Ok(())
}
