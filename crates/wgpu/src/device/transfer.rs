//! Uploads and copies outside a step, with proof that they have run.
//!
//! When Metal fails a command buffer, wgpu reports success, and weights or a KV cache would silently stay zeros. So a
//! stamp takes the same way as the data: it is uploaded after the queue's writes, and copied back after the commands.

use super::{Device, PendingRead, TRY_AGAIN};
use lowbeam_plan::{Error, Result, ensure};
use std::sync::atomic::{AtomicU64, Ordering};
use wgpu::{BufferUsages, CommandEncoder};

const STAMP_BYTES: usize = size_of::<u64>();

#[cfg(test)]
thread_local! {
    /// A test may have its thread's transfer after so many more go missing.
    pub static TRANSFERS_BEFORE_LOSS: std::cell::Cell<Option<usize>> = const { std::cell::Cell::new(None) };
}

impl Device {
    /// Runs the writes that are waiting in the queue, and then the copies that `encode` records. It waits for both.
    pub(crate) fn transfer(&self, doing: &str, encode: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
        // Each stamp is new, since the buffers may get memory that holds an old one.
        static NEXT_STAMP: AtomicU64 = AtomicU64::new(1);
        let stamp = NEXT_STAMP.fetch_add(1, Ordering::Relaxed).to_le_bytes();
        let uploaded = self.allocate(STAMP_BYTES, BufferUsages::COPY_SRC | BufferUsages::COPY_DST, "a receipt")?;
        let returned = self.allocate(STAMP_BYTES, BufferUsages::MAP_READ | BufferUsages::COPY_DST, "a receipt")?;
        self.guarded(doing, || self.queue.write_buffer(&uploaded, 0, &stamp))?;
        let submission = self.submit(doing, |encoder| {
            #[cfg(test)]
            if TRANSFERS_BEFORE_LOSS.replace(TRANSFERS_BEFORE_LOSS.get().and_then(|left| left.checked_sub(1)))
                == Some(0)
            {
                return;
            }
            encode(encoder);
            encoder.copy_buffer_to_buffer(&uploaded, 0, &returned, 0, STAMP_BYTES as u64);
        })?;

        let mut has_run = false;
        PendingRead::start(self, &returned, submission)?.finish(self, |bytes| has_run = bytes.starts_with(&stamp))?;
        ensure!(
            has_run,
            Error::new(format!("{} lost a transfer while {doing}, perhaps for lack of memory", self.adapter))
                .with_remedies(TRY_AGAIN)
        );
        Ok(())
    }

    /// The same for the queue's writes alone.
    pub(crate) fn flush_writes(&self, doing: &str) -> Result<()> {
        self.transfer(doing, |_| {})
    }
}
