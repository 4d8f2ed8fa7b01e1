//! A CUDA stream, and the copies, launches and graphs that are queued on it. They run in the order of their calls.

use super::call::call;
use super::device::{Device, Function};
use super::objects::{Allocation, Graph, Owned, PinnedBuffer};
use cudarc::driver::sys;
use lowbeam_gpu::DeviceCopy;
use lowbeam_plan::{Remedy, Result};
use std::ptr::null_mut;
use std::sync::Arc;

pub struct KernelLaunch<'a> {
    pub function: Function,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// The kernel's one argument, in full.
    pub args: &'a [u8],
    /// Whether it is a programmatic dependent launch, which may start before the kernel before it has ended.
    pub uses_pdl: bool,
}

pub struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let mut raw = null_mut();
        call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self(Owned::new(device, raw, sys::cuStreamDestroy_v2)))
    }

    fn raw(&self) -> sys::CUstream {
        self.0.raw
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.0.device
    }

    /// Allocates memory that is zero for all later work on this stream. `purpose` and `remedies` word the error if
    /// there is too little.
    pub fn allocate(&self, bytes: usize, purpose: &str, remedies: &[Remedy]) -> Result<Allocation> {
        let allocation = Allocation::new(self.device(), bytes, purpose, remedies)?;
        call!(cuMemsetD8Async(allocation.address(), 0, bytes, self.raw()))?;
        Ok(allocation)
    }

    /// Unless the bytes are pinned, the driver has taken a copy of them by the time that this returns. Pinned ones must
    /// stay as they are until the stream has caught up.
    pub fn upload(&self, destination: u64, bytes: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(destination, bytes.as_ptr().cast(), bytes.len(), self.raw()))
    }

    /// Copies bytes that may be pinned. The device reads those in its own time, so this waits for it, even after a
    /// failure.
    pub fn upload_all(&self, copies: &[DeviceCopy]) -> Result<()> {
        let started = copies.iter().try_for_each(|&(destination, bytes)| self.upload(destination, bytes));
        started.and(self.synchronize())
    }

    /// Copies to the host, and waits for that.
    pub fn download<T: bytemuck::Pod>(&self, source: u64, destination: &mut [T]) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(destination.as_mut_ptr().cast(), source, size_of_val(destination), self.raw()))?;
        self.synchronize()
    }

    /// Starts copying `len` words to the host, or as many as fit. [`PinnedBuffer::wait`] returns them.
    pub fn start_download(&self, source: u64, len: usize, buffer: &mut PinnedBuffer) -> Result<()> {
        buffer.len = len.min(buffer.capacity);
        call!(cuMemcpyDtoHAsync_v2(buffer.words.raw, source, size_of::<u32>() * buffer.len, self.raw()))?;
        call!(cuEventRecord(buffer.event.raw, self.raw()))
    }

    /// Copies within the device.
    pub fn copy(&self, source: u64, destination: u64, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(destination, source, bytes, self.raw()))
    }

    /// Waits until all that is queued has run.
    pub fn synchronize(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.raw()))
    }

    pub fn launch(&self, launch: &KernelLaunch) -> Result<()> {
        let mut pdl_attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.raw(),
            attrs: &mut pdl_attribute,
            numAttrs: launch.uses_pdl.into(),
        };
        let mut arguments = [launch.args.as_ptr().cast_mut().cast()];
        call!(cuLaunchKernelEx(&config, launch.function.0, arguments.as_mut_ptr(), null_mut()))
    }

    /// Records launches as a CUDA graph, without running them.
    pub fn capture_graph<'a>(&self, mut launches: impl Iterator<Item = KernelLaunch<'a>>) -> Result<Graph> {
        call!(cuStreamBeginCapture_v2(self.raw(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        // The capture must be ended even if a launch fails, or the stream would stay unusable.
        let launched = launches.try_for_each(|launch| self.launch(&launch));
        let captured = self.end_capture();
        launched?;
        let captured = captured?;
        let mut executable = null_mut();
        call!(cuGraphInstantiateWithFlags(&mut executable, captured.raw, 0))?;
        Ok(Graph(Owned::new(self.device(), executable, sys::cuGraphExecDestroy)))
    }

    fn end_capture(&self) -> Result<Owned<sys::CUgraph>> {
        let mut graph = null_mut();
        call!(cuStreamEndCapture(self.raw(), &mut graph))?;
        Ok(Owned::new(self.device(), graph, sys::cuGraphDestroy))
    }

    pub fn launch_graph(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0.raw, self.raw()))
    }
}
