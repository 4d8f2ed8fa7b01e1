//! Brings a step's sampled tokens to the host, without making the next step wait for that.

use crate::device::{Buffer, Device, PendingRead};
use lowbeam_plan::Result;
use wgpu::{BufferUsages, CommandEncoder, SubmissionIndex};

/// Holds the tokens of one step.
pub struct SampleBuffer {
    buffer: Buffer,
    /// This is present from the step's submission until its tokens are first asked for.
    pending: Option<PendingRead>,
    tokens: Vec<u32>,
}

impl SampleBuffer {
    pub fn new(device: &Device, max_tokens: usize) -> Result<Self> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let buffer = device.allocate(size_of::<u32>() * max_tokens, usage, "sampled tokens")?;
        Ok(Self { buffer, pending: None, tokens: Vec::new() })
    }

    /// Records a copy of so many tokens from the heap. Those of the last step that used it must have been
    /// [waited for](Self::wait), since the device cannot write a buffer that is mapped.
    pub fn encode_copy(&self, encoder: &mut CommandEncoder, heap: &Buffer, address: u64, count: usize) {
        encoder.copy_buffer_to_buffer(heap, address, &self.buffer, 0, (size_of::<u32>() * count) as u64);
    }

    /// Asks for the tokens once the copy has been submitted, and does not wait for them.
    pub fn request(&mut self, device: &Device, submission: Option<SubmissionIndex>, count: usize) -> Result<()> {
        self.tokens.resize(count, 0);
        self.pending = Some(PendingRead::start(device, &self.buffer, submission)?);
        Ok(())
    }

    pub fn wait(&mut self, device: &Device) -> Result<&[u32]> {
        if let Some(pending) = self.pending.take() {
            pending.finish(device, bytemuck::cast_slice_mut(&mut self.tokens))?;
        }
        Ok(&self.tokens)
    }
}
