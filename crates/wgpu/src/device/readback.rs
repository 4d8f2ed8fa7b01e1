//! Brings results from the device to the host. The host can read only a `MAP_READ` buffer, to which they are copied.

use super::{Device, TRY_AGAIN};
use lowbeam_plan::{Error, Result, ensure};
use std::sync::mpsc;
use wgpu::{Buffer, BufferUsages, SubmissionIndex};

const DOING: &str = "returning results";

/// A `MAP_READ` buffer that will be mapped once a submission has written it.
pub struct PendingRead {
    buffer: Buffer,
    submission: Option<SubmissionIndex>,
    /// Gets whether the mapping succeeded, from whichever thread next polls the device.
    is_mapped: mpsc::Receiver<bool>,
}

impl PendingRead {
    /// Asks for the buffer, and does not wait.
    pub fn start(device: &Device, buffer: &Buffer, submission: Option<SubmissionIndex>) -> Result<Self> {
        let (sender, is_mapped) = mpsc::channel();
        let on_mapped = move |result: Result<(), wgpu::BufferAsyncError>| _ = sender.send(result.is_ok());
        device.guarded(DOING, || buffer.map_async(wgpu::MapMode::Read, .., on_mapped))?;
        Ok(Self { buffer: buffer.clone(), submission, is_mapped })
    }

    /// Waits for the submission, lends the buffer's bytes to `read`, and gives the buffer back to the device.
    pub fn finish(self, device: &Device, read: impl FnOnce(&[u8])) -> Result<()> {
        device.wait(self.submission)?;
        let mut is_copied = false;
        if self.is_mapped.recv() == Ok(true)
            && let Ok(view) = self.buffer.get_mapped_range(..)
        {
            read(&view);
            is_copied = true;
        }
        device.guarded(DOING, || self.buffer.unmap())?;
        ensure!(
            is_copied,
            Error::new(format!("{} did not return its results", device.adapter)).with_remedies(TRY_AGAIN)
        );
        Ok(())
    }
}

impl Device {
    /// Waits for the work submitted so far, and fills `destination`, a multiple of 4 bytes, from a `COPY_SRC` buffer.
    pub(crate) fn read(&self, source: &Buffer, offset: u64, destination: &mut [u8]) -> Result<()> {
        let staging = self.allocate(destination.len(), BufferUsages::MAP_READ | BufferUsages::COPY_DST, "results")?;
        let bytes = destination.len() as u64;
        let submission =
            self.submit(DOING, |encoder| encoder.copy_buffer_to_buffer(source, offset, &staging, 0, bytes))?;
        let pending = PendingRead::start(self, &staging, submission)?;
        pending.finish(self, |bytes| destination.copy_from_slice(&bytes[..destination.len()]))
    }
}
