//! Buffers that are counted against their device's memory for as long as they live.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The memory of one device, and what all models of the process have taken of it.
pub struct MemoryAccount {
    /// The size of the device's own memory. It is `None` if that is unknown, or if the device shares the host's.
    total_bytes: Option<usize>,
    allocated_bytes: Arc<AtomicUsize>,
}

impl MemoryAccount {
    pub fn new(total_bytes: Option<usize>) -> Self {
        Self { total_bytes, allocated_bytes: Arc::default() }
    }

    /// The bytes in all of the device's buffers.
    pub fn allocated_bytes(&self) -> usize {
        self.allocated_bytes.load(Ordering::Relaxed)
    }

    /// The bytes that one more model could take. What other programs use is not known, and buffers are made with a
    /// little to spare, so some memory is held back.
    pub fn free_for_model(&self) -> Option<usize> {
        let total = self.total_bytes?;
        let held_back = total / 16 + (768 << 20);
        Some(total.saturating_sub(held_back + self.allocated_bytes()))
    }

    /// The bytes that are left for KV caches. Even a full device is said to have some, since a driver may page.
    pub fn free_for_kv_cache(&self) -> Option<usize> {
        let total = self.total_bytes?;
        Some(total.saturating_sub(self.allocated_bytes()).max(total / 16))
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
    use super::MemoryAccount;

    const MIB: usize = 1 << 20;

    #[test]
    fn what_one_model_holds_is_not_offered_to_the_next() {
        let account = MemoryAccount::new(Some(1600 * MIB));
        assert_eq!(account.free_for_model(), Some(732 * MIB));

        let first_model = account.lease(500 * MIB);
        assert_eq!(account.free_for_model(), Some(232 * MIB));
        assert_eq!(account.free_for_kv_cache(), Some(1100 * MIB));

        let second_model = account.lease(1200 * MIB);
        assert_eq!(account.free_for_model(), Some(0));
        assert_eq!(account.free_for_kv_cache(), Some(100 * MIB));

        drop([first_model, second_model]);
        assert_eq!(account.free_for_model(), Some(732 * MIB));
    }
}
