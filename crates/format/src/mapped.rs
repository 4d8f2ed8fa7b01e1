//! Files mapped into memory, and the pieces of them that tensors hold.
//!
//! Bytes that have been read for the last time are *released*: their pages leave the process's resident memory, so that
//! a model is not in memory twice, as its file and as a back end's repacked weights.

use crate::{Fault, Format, ensure, hash::hash64_in_chunks, sniff};
use lowbeam_codec::Storage;
use memmap2::Mmap;
use std::{
    fs::File,
    ops::Range,
    path::Path,
    sync::{Arc, OnceLock},
};
#[cfg(windows)]
use windows_sys::Win32::System::Memory::VirtualUnlock;

/// Linux maps a file's pages in aligned runs of this many bytes (fault-around), so they are released likewise.
const GRANULE_LEN: usize = 64 << 10;
/// A larger payload is released while it is hashed. One up to this size stays resident for the reader that comes next.
const MAX_KEPT_AFTER_HASHING: usize = 8 << 20;

/// Refuses anything but a regular file: opening a pipe could block, and a device has no end.
pub(crate) fn open_regular_file(path: &Path) -> Result<File, Fault> {
    ensure!(path.metadata()?.is_file(), "this is not a regular file; save the model to disk and give its path");
    Ok(File::open(path)?)
}

/// A whole file, mapped read-only. Clones share the mapping.
#[derive(Clone)]
pub(crate) struct MappedFile(Arc<Mmap>);

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self, Fault> {
        let file = open_regular_file(path)?;
        // SAFETY: the map is read-only and every access is bounds-checked. As with any mapped file, this relies on no
        // other process rewriting or truncating the file while it is open; docs/formats.md says so.
        Ok(MappedFile(Arc::new(unsafe { Mmap::map(&file) }?)))
    }

    /// Also checks that the file starts as one of this format does.
    pub fn open_as(path: &Path, format: Format) -> Result<Self, Fault> {
        let file = Self::open(path)?;
        let found = sniff::format(file.bytes())?;
        ensure!(found == format, "this is a {found} file where {format} was expected; download the model again");
        Ok(file)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// A tensor's bytes, with the hash64 that the file records for them. `range` must lie in the file.
    pub fn payload(&self, range: Range<usize>, recorded_hash: Option<u64>) -> MappedPayload {
        MappedPayload { file: self.clone(), range, recorded_hash, matches_hash: OnceLock::new() }
    }

    /// Releases the granules from the one that holds `range.start` up to, but without, the one that holds `range.end`.
    /// Releasing one small range after another therefore costs one system call a granule.
    pub fn release(&self, range: Range<usize>) {
        let start = self.granule_start(range.start);
        let end = self.granule_start(range.end);
        if start < end {
            // SAFETY: the range lies in a shared, read-only mapping of a file, so the next read brings back the same
            // bytes. It is only a hint, and failing to give it does no harm.
            #[cfg(unix)]
            let _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
            // Unlocking pages that are not locked takes them out of the working set, and reports an error.
            // SAFETY: the range lies in the mapping, whose contents the call does not change.
            #[cfg(windows)]
            let _ = unsafe { VirtualUnlock(self.0[start..end].as_ptr().cast(), end - start) };
        }
    }

    /// Where the granule that holds this offset starts, kept within the file. Granules are aligned by their address.
    fn granule_start(&self, offset: usize) -> usize {
        let address = self.0.as_ptr().addr() + offset;
        offset.saturating_sub(address % GRANULE_LEN).min(self.0.len())
    }
}

/// The bytes of one tensor in a mapped file.
pub(crate) struct MappedPayload {
    file: MappedFile,
    range: Range<usize>,
    recorded_hash: Option<u64>,
    /// The result of the first verification.
    matches_hash: OnceLock<bool>,
}

impl MappedPayload {
    fn compute_hash(&self) -> u64 {
        let is_large = self.range.len() > MAX_KEPT_AFTER_HASHING;
        hash64_in_chunks(self.bytes(), |chunk| {
            if is_large {
                self.release(chunk);
            }
        })
    }
}

impl Storage for MappedPayload {
    fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    fn verify(&self) -> Result<(), String> {
        let Some(recorded_hash) = self.recorded_hash else { return Ok(()) };
        // The hash is computed outside `get_or_init`. While rayon waits for the chunks, this thread may take up a job
        // that verifies this same payload, and it would then wait for itself.
        let matches = match self.matches_hash.get() {
            Some(&matches) => matches,
            None => {
                let matches = self.compute_hash() == recorded_hash;
                *self.matches_hash.get_or_init(|| matches)
            }
        };
        if matches { Ok(()) } else { Err(Fault::damage("its bytes do not match their hash").0) }
    }

    #[cfg(unix)]
    fn prefetch(&self, range: Range<usize>) {
        // Linux cuts each such hint to the disk's read-ahead, which by default is this long.
        const PIECE_LEN: usize = 128 << 10;
        for start in range.clone().step_by(PIECE_LEN) {
            let len = PIECE_LEN.min(range.end - start);
            // It is only a hint, and failing to give it does no harm.
            let _ = self.file.0.advise_range(memmap2::Advice::WillNeed, self.range.start + start, len);
        }
    }

    fn release(&self, range: Range<usize>) {
        // No later range of this payload would release its last granule, so a range that reaches the end includes it.
        let payload_len = self.range.len();
        let end = if range.end >= payload_len { payload_len + GRANULE_LEN - 1 } else { range.end };
        self.file.release(self.range.start + range.start..self.range.start + end);
    }
}
