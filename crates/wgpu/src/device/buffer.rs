//! Buffers that are counted against their device's memory for as long as they live.

use crate::native::Budget;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What neither a model nor its KV cache may take. The driver needs some memory for kernels and commands.
const DRIVER_BYTES: usize = 128 << 20;
/// wgpu takes memory from the driver in blocks of up to this size, so loading a model may leave one nearly empty.
const ALLOCATOR_BLOCK_BYTES: usize = 256 << 20;

/// The memory of one device, and what all models of the process have taken of it.
pub struct MemoryAccount {
    /// Asks the driver, whose answer changes as other programs come and go. It gives `None` if the size is unknown.
    read_budget: Box<dyn Fn() -> Option<Budget> + Send + Sync>,
    allocated_bytes: Arc<AtomicUsize>,
}

impl MemoryAccount {
    pub(super) fn new(read_budget: impl Fn() -> Option<Budget> + Send + Sync + 'static) -> Self {
        Self { read_budget: Box::new(read_budget), allocated_bytes: Arc::default() }
    }

    /// The bytes in all of the device's buffers.
    pub fn allocated_bytes(&self) -> usize {
        self.allocated_bytes.load(Ordering::Relaxed)
    }

    /// The bytes that the process may have in all, and those of them that are still free.
    pub(crate) fn total_and_free_bytes(&self) -> Option<(usize, usize)> {
        let allocated = self.allocated_bytes();
        Some(match (self.read_budget)()? {
            // A driver may not count a buffer before its first use.
            Budget::Granted { bytes, used_bytes } => (bytes, bytes.saturating_sub(used_bytes.max(allocated))),
            Budget::Free { bytes } => (bytes + allocated, bytes),
        })
    }

    /// The bytes that one more model could take, with its KV cache.
    pub fn free_for_model(&self) -> Option<usize> {
        let (total, free) = self.total_and_free_bytes()?;
        Some(free.saturating_sub(held_back(total) + ALLOCATOR_BLOCK_BYTES))
    }

    /// The bytes that are left for KV caches. Even a full device is said to have some, since a driver may page.
    pub fn free_for_kv_cache(&self) -> Option<usize> {
        let (total, free) = self.total_and_free_bytes()?;
        Some(free.saturating_sub(held_back(total)).max(total / 32))
    }

    pub(super) fn track(&self, raw: wgpu::Buffer) -> Buffer {
        let lease = Arc::new(self.lease(raw.size() as usize));
        Buffer { raw, _lease: lease }
    }

    fn lease(&self, bytes: usize) -> Lease {
        self.allocated_bytes.fetch_add(bytes, Ordering::Relaxed);
        Lease { bytes, allocated_bytes: self.allocated_bytes.clone() }
    }
}

/// Beside the driver's needs, this leaves room for one layer's KV cache to be held twice while it grows.
fn held_back(total_bytes: usize) -> usize {
    DRIVER_BYTES + total_bytes / 32
}

/// Gives its bytes back to the account when it is dropped.
struct Lease {
    bytes: usize,
    allocated_bytes: Arc<AtomicUsize>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.allocated_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A handle to a buffer on the device. Clones share the buffer.
#[derive(Clone)]
pub struct Buffer {
    raw: wgpu::Buffer,
    _lease: Arc<Lease>,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.raw.size() as usize
    }
}

impl Deref for Buffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.raw
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn what_one_model_holds_is_not_offered_to_the_next() {
        let account = MemoryAccount::new(|| Some(Budget::Granted { bytes: 1600 * MIB, used_bytes: 0 }));
        assert_eq!(account.free_for_model(), Some(1166 * MIB));

        let first_model = account.lease(500 * MIB);
        assert_eq!(account.free_for_model(), Some(666 * MIB));
        assert_eq!(account.free_for_kv_cache(), Some(922 * MIB));

        let second_model = account.lease(1200 * MIB);
        assert_eq!(account.free_for_model(), Some(0));
        assert_eq!(account.free_for_kv_cache(), Some(50 * MIB));

        drop([first_model, second_model]);
        assert_eq!(account.free_for_model(), Some(1166 * MIB));
    }

    #[test]
    fn a_buffer_that_the_system_has_counted_is_not_counted_again() {
        let granted = Budget::Granted { bytes: 1600 * MIB, used_bytes: 600 * MIB };
        for (budget, expected) in [(granted, (1600 * MIB, 1000 * MIB)), (Budget::Free { bytes: MIB }, (501 * MIB, MIB))]
        {
            let account = MemoryAccount::new(move || Some(budget));
            let _model = account.lease(500 * MIB);
            assert_eq!(account.total_and_free_bytes(), Some(expected));
        }
    }
}
