//! Proves that every submission of every step has run.
//!
//! When Metal fails a command buffer, wgpu reports success, and the results of an earlier step would be read. So the
//! host uploads a serial number with each step's inputs, and each compute pass ends by adding that to a sum on the
//! device. The sum comes back beside all results, and must equal the one that the host has kept.
//!
//! It takes a dispatch and not a copy, since wgpu gives each compute pass a command buffer of its own. After a loss the
//! sums differ for good, as they should: the KV cache has a hole.

use super::RUNNING;
use crate::device::{Buffer, Device, PendingRead};
use lowbeam_plan::{Remedy, Result, ensure};
use std::ops::Range;
use wgpu::{BufferUsages, CommandBuffer, CommandEncoder, ComputePass, SubmissionIndex};

/// The sum comes first in the device's buffer, where the serial number follows it, and in a readback buffer, where the
/// results do.
const SUM_BYTES: usize = size_of::<u32>();
const SERIAL_BYTES: usize = size_of::<u32>();

const DOING: &str = "returning results";

pub struct Receipts {
    buffer: Buffer,
    /// In a step that begins with copies, the serial number is uploaded here and goes on with those.
    relay: Buffer,
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    /// That of the last step, counted from 1.
    serial: u32,
    /// What the device's sum will be once all submissions so far have run.
    expected_sum: u32,
    /// A test may have the submission after so many more go missing.
    #[cfg(test)]
    pub submissions_before_loss: Option<usize>,
}

impl Receipts {
    pub fn new(device: &Device) -> Result<Self> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = device.allocate(SUM_BYTES + SERIAL_BYTES, usage, "receipts")?;
        let relay = device.allocate(SERIAL_BYTES, usage, "receipts")?;
        let pipeline = device.standalone_pipeline(include_str!("receipts.wgsl"), "receipts")?;
        let bind_group = device.guarded("preparing a model", || {
            let layout = &pipeline.get_bind_group_layout(0);
            let entries = &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }];
            device.raw.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
        })?;
        Ok(Self {
            buffer,
            relay,
            pipeline,
            bind_group,
            serial: 0,
            expected_sum: 0,
            #[cfg(test)]
            submissions_before_loss: None,
        })
    }

    /// `copies` holds any copies that the step begins with. They are a command buffer of their own, and may be lost too.
    pub fn begin_step(&mut self, device: &Device, copies: Option<&mut CommandEncoder>) -> Result<()> {
        self.serial = self.serial.checked_add(1).unwrap_or(1);
        let serial = bytemuck::bytes_of(&self.serial);
        device.guarded(RUNNING, || match copies {
            Some(copies) => {
                device.queue.write_buffer(&self.relay, 0, serial);
                copies.copy_buffer_to_buffer(&self.relay, 0, &self.buffer, SUM_BYTES as u64, SERIAL_BYTES as u64);
            }
            None => device.queue.write_buffer(&self.buffer, SUM_BYTES as u64, serial),
        })
    }

    /// Records the last dispatch of a pass.
    pub fn encode_signature(&self, pass: &mut ComputePass) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Submits commands that have one [signed](Self::encode_signature) pass.
    pub fn submit(&mut self, device: &Device, commands: CommandBuffer) -> Result<Option<SubmissionIndex>> {
        let commands = Some(commands);
        #[cfg(test)]
        let commands = commands.filter(|_| !self.loses_submission());
        let submission = device.guarded(RUNNING, || device.queue.submit(commands))?;
        self.expected_sum = self.expected_sum.wrapping_add(self.serial);
        Ok(submission)
    }

    #[cfg(test)]
    fn loses_submission(&mut self) -> bool {
        let is_lost = self.submissions_before_loss == Some(0);
        self.submissions_before_loss = self.submissions_before_loss.and_then(|count| count.checked_sub(1));
        is_lost
    }

    /// Records a copy of the sum, and of some bytes of the heap, to a buffer from [`allocate_readback`].
    pub fn encode_copy(&self, encoder: &mut CommandEncoder, heap: &Buffer, bytes: Range<u64>, readback: &Buffer) {
        encoder.copy_buffer_to_buffer(heap, bytes.start, readback, SUM_BYTES as u64, bytes.end - bytes.start);
        encoder.copy_buffer_to_buffer(&self.buffer, 0, readback, 0, SUM_BYTES as u64);
    }

    /// Asks for what the last submission has copied, and does not wait.
    pub fn request(
        &self,
        device: &Device,
        readback: &Buffer,
        submission: Option<SubmissionIndex>,
    ) -> Result<CheckedRead> {
        Ok(CheckedRead { pending: PendingRead::start(device, readback, submission)?, expected_sum: self.expected_sum })
    }

    /// Waits for the steps so far, and fills `destination` from the heap.
    pub fn read(&self, device: &Device, heap: &Buffer, address: u64, destination: &mut [u8]) -> Result<()> {
        let readback = allocate_readback(device, destination.len())?;
        let bytes = address..address + destination.len() as u64;
        let submission = device.submit(DOING, |encoder| self.encode_copy(encoder, heap, bytes, &readback))?;
        self.request(device, &readback, submission)?.finish(device, destination)
    }
}

/// Allocates a buffer that the host can read, for the sum and so many bytes of results.
pub fn allocate_readback(device: &Device, result_bytes: usize) -> Result<Buffer> {
    device.allocate(SUM_BYTES + result_bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST, "results")
}

/// Results on their way to the host, with the sum that must come with them.
pub struct CheckedRead {
    pending: PendingRead,
    expected_sum: u32,
}

impl CheckedRead {
    pub fn finish(self, device: &Device, destination: &mut [u8]) -> Result<()> {
        let mut sum = 0_u32;
        self.pending.finish(device, |bytes| {
            let (sum_bytes, results) = bytes.split_at(SUM_BYTES);
            sum = bytemuck::pod_read_unaligned(sum_bytes);
            destination.copy_from_slice(&results[..destination.len()]);
        })?;
        ensure!(
            sum == self.expected_sum,
            [Remedy::Advice("load the model again"), Remedy::SmallerPrefillBatch, Remedy::UseCpu],
            "{} did not run all of a step; the system may have stopped it for taking too long or too much memory",
            device.adapter
        );
        Ok(())
    }
}
