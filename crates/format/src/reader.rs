//! Bounds-checked reading of little-endian fields.

use crate::{Fault, damaged};
use std::ops::Range;

const CUT_SHORT: &str = "the header is cut short";

/// A cursor in a header. A copy reads on from the same place, without moving the original.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    unread: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { unread: bytes }
    }

    pub fn unread_len(&self) -> usize {
        self.unread.len()
    }

    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.unread.split_off(..len).ok_or_else(|| Fault::damage(CUT_SHORT))
    }

    /// Whether the fault is only that there were no more bytes to take.
    pub fn ran_out(fault: &Fault) -> bool {
        fault.0.starts_with(CUT_SHORT)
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

    /// Reads a `u64` size or offset. One beyond `usize` saturates, and so fails whatever check comes next.
    pub fn size(&mut self) -> Result<usize, Fault> {
        self.u64().map(|size| size.try_into().unwrap_or(usize::MAX))
    }

    /// Reads a `u64` count, and refuses one over `limit`. `things` says in the message what is counted.
    pub fn count(&mut self, things: &str, limit: usize) -> Result<usize, Fault> {
        let count = self.u64()?;
        if count > limit as u64 {
            damaged!("the header claims {count} {things}, and the limit is {limit}");
        }
        Ok(count as usize)
    }
}

/// The `len` bytes that start `offset` bytes into `outer`, if they fit in it.
pub(crate) fn subrange(outer: &Range<usize>, offset: usize, len: usize) -> Option<Range<usize>> {
    let start = outer.start.checked_add(offset)?;
    let end = start.checked_add(len)?;
    (end <= outer.end).then_some(start..end)
}
