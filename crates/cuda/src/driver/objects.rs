//! The driver's objects that must be destroyed: memory, graphs and events. Each keeps its device's context alive.

use super::call::{call, check};
use super::device::Device;
use cudarc::driver::sys::{self, CUresult};
use lowbeam_gpu::HostBytes;
use lowbeam_plan::{Remedy, Result, check_host_memory};
use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::ptr::null_mut;
use std::sync::Arc;

/// An object of the driver's, which is destroyed with this.
pub(super) struct Owned<T: Copy> {
    pub raw: T,
    destroy: unsafe fn(T) -> CUresult,
    pub device: Arc<Device>,
}

// SAFETY: `raw` is a handle or an address of the driver's, whose interface is thread-safe.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Owned<T> {
    /// `raw` must be new from the driver, and `destroy` the driver's function for that kind of object.
    pub fn new(device: &Arc<Device>, raw: T, destroy: unsafe fn(T) -> CUresult) -> Self {
        Self { raw, destroy, device: device.clone() }
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.device.make_current().is_ok() {
            // SAFETY: `destroy` is the driver's function for what `raw` is, and this is its one owner.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}

/// A CUDA graph that is ready to launch.
pub struct Graph(pub(super) Owned<sys::CUgraphExec>);

/// Memory on the device.
pub struct Allocation {
    address: Owned<u64>,
    bytes: usize,
}

impl Allocation {
    /// The memory is not initialised. `purpose` and `remedies` word the error if there is too little.
    pub(super) fn new(device: &Arc<Device>, bytes: usize, purpose: &str, remedies: &[Remedy]) -> Result<Self> {
        // Where the memory is the host's, taking too much does not fail, but gets some process killed.
        if device.is_integrated {
            check_host_memory(bytes, purpose, remedies)?;
        }
        let mut address = 0;
        // SAFETY: an open device implies that the driver is loaded, and the pointer is to a live `u64`.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(device.out_of_memory(bytes, purpose, remedies)),
            status => check("cuMemAlloc", status)?,
        }
        Ok(Self { address: Owned::new(device, address, sys::cuMemFree_v2), bytes })
    }

    pub fn address(&self) -> u64 {
        self.address.raw
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Pinned (page-locked) host memory, which the device reads and writes at the full speed of its link.
pub struct StagingMemory {
    start: Owned<*mut c_void>,
    len: usize,
}

impl StagingMemory {
    pub fn new(device: &Arc<Device>, len: usize) -> Result<Self> {
        let mut start = null_mut();
        call!(cuMemHostAlloc(&mut start, len.max(1), 0))?;
        // SAFETY: the driver has just allocated so many bytes, and does not promise to initialise them.
        unsafe { start.cast::<u8>().write_bytes(0, len) };
        Ok(Self { start: Owned::new(device, start, sys::cuMemFreeHost), len })
    }
}

impl Deref for StagingMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it owns so many initialised bytes, which the device writes only while `download` borrows them.
        unsafe { std::slice::from_raw_parts(self.start.raw.cast(), self.len) }
    }
}

impl DerefMut for StagingMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: it owns so many initialised bytes, which the device uses only while a stream's call borrows them.
        unsafe { std::slice::from_raw_parts_mut(self.start.raw.cast(), self.len) }
    }
}

/// Host memory that was allocated elsewhere, and is pinned for as long as this lives.
pub struct PinnedMemory {
    // The memory must be unpinned before it is freed, and fields are dropped in their order.
    _registration: Owned<*mut c_void>,
    _memory: HostBytes,
}

impl PinnedMemory {
    /// Returns `None` if the system refuses, as Windows does past half of its memory.
    pub fn new(device: &Arc<Device>, memory: HostBytes) -> Option<Self> {
        let bytes: &[u8] = (*memory).as_ref();
        let start = bytes.as_ptr().cast_mut().cast();
        call!(cuMemHostRegister_v2(start, bytes.len(), 0)).ok()?;
        Some(Self { _registration: Owned::new(device, start, sys::cuMemHostUnregister), _memory: memory })
    }
}

/// Words of pinned (page-locked) host memory, which a download fills in the background.
pub struct PinnedBuffer {
    pub(super) words: Owned<*mut c_void>,
    /// It is recorded after each download.
    pub(super) event: Owned<sys::CUevent>,
    pub(super) capacity: usize,
    /// The words of the last download.
    pub(super) len: usize,
}

impl PinnedBuffer {
    /// `capacity` counts words.
    pub fn new(device: &Arc<Device>, capacity: usize) -> Result<Self> {
        let mut words = null_mut();
        call!(cuMemHostAlloc(&mut words, size_of::<u32>() * capacity.max(1), 0))?;
        let words = Owned::new(device, words, sys::cuMemFreeHost);
        let mut event = null_mut();
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Self { words, event: Owned::new(device, event, sys::cuEventDestroy_v2), capacity, len: 0 })
    }

    /// Waits for the last download, and returns its words.
    pub fn wait(&mut self) -> Result<&[u32]> {
        call!(cuEventSynchronize(self.event.raw))?;
        // SAFETY: the download of `len` words has ended, and starting another needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.words.raw.cast(), self.len) })
    }
}
