//! Brings a step's sampled tokens to the host, without making the next step wait for that.

use super::receipts::{CheckedRead, allocate_readback};
use crate::device::{Buffer, Device};
use lowbeam_plan::Result;

/// Holds the tokens of one step.
pub struct SampleBuffer {
    buffer: Buffer,
    /// This is present from the step's submission until its tokens are first asked for.
    pending: Option<CheckedRead>,
    tokens: Vec<u32>,
    /// How the last read ended. Asking again must not turn a failure into stale tokens.
    outcome: Result<()>,
}

impl SampleBuffer {
    pub fn new(device: &Device, max_tokens: usize) -> Result<Self> {
        let buffer = allocate_readback(device, size_of::<u32>() * max_tokens)?;
        Ok(Self { buffer, pending: None, tokens: Vec::new(), outcome: Ok(()) })
    }

    /// Where the device is to copy the tokens. Those of the last step that used it must have been
    /// [waited for](Self::wait), since the device cannot write a buffer that is mapped.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Notes that so many tokens are on their way.
    pub fn expect(&mut self, pending: CheckedRead, count: usize) {
        self.tokens.resize(count, 0);
        self.pending = Some(pending);
    }

    pub fn wait(&mut self, device: &Device) -> Result<&[u32]> {
        if let Some(pending) = self.pending.take() {
            self.outcome = pending.finish(device, bytemuck::cast_slice_mut(&mut self.tokens));
        }
        self.outcome.clone()?;
        Ok(&self.tokens)
    }
}
