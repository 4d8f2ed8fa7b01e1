//! Bounds-checked reading of little-endian fields.

use crate::{Fault, damaged};
use std::ops::Range;

/// The unread bytes of a header.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..len).ok_or_else(|| Fault::damage("the header is cut short"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        self.take(N).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    pub fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Fault> {
        self.array().map(u64::from_le_bytes)
    }

    /// A `u64` size or offset. One beyond `usize` saturates, and so fails whatever check comes next.
    pub fn size(&mut self) -> Result<usize, Fault> {
        self.u64().map(|size| size.try_into().unwrap_or(usize::MAX))
    }

    /// A `u64` number of things, at most `limit`.
    pub fn count(&mut self, things: &str, limit: usize) -> Result<usize, Fault> {
        let count = self.u64()?;
        if count > limit as u64 {
            damaged!("the header claims {count} {things}, and the limit is {limit}");
        }
        Ok(count as usize)
    }
}

/// `len` bytes at `offset` within `outer`, if they fit.
pub(crate) fn within(outer: &Range<usize>, offset: usize, len: usize) -> Option<Range<usize>> {
    let start = outer.start.checked_add(offset)?;
    start.checked_add(len).filter(|&end| end <= outer.end).map(|end| start..end)
}
