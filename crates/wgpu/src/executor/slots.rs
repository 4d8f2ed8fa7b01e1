//! Fills the slots of experts that lie in the host's memory.

use super::{RUNNING, WgpuExecutor};
use crate::memory::upload_to_banks;
use lowbeam_gpu::{DeviceCopy, DeviceModel, HostBytes, SlotExecutor, bank_of};
use lowbeam_plan::Result;

impl SlotExecutor for WgpuExecutor {
    fn model(&self) -> &DeviceModel {
        &self.model
    }

    fn pin(&mut self, _: HostBytes) -> Result<()> {
        Ok(())
    }

    fn upload(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        // Banks are numbered from 1, so an address in the heap is in none.
        let buffer = self.store.banks.get(&bank_of(address)).unwrap_or(&self.store.heap);
        let offset = address as u32;
        self.device.guarded(RUNNING, || self.device.queue.write_buffer(buffer, offset.into(), bytes))
    }

    /// There is one queue, so only the host's share of the copying overlaps the steps.
    fn upload_beside(&mut self, copies: &[DeviceCopy]) -> Result<()> {
        upload_to_banks(&self.device, &self.store.banks, copies)
    }

    /// The queue orders every write after the steps before it, so this matters only to one who times them.
    fn synchronize(&mut self) -> Result<()> {
        self.device.flush_writes(RUNNING)
    }
}
