//! Files mapped into memory, and the pieces of them that tensors hold.

use crate::{Fault, Format, ensure, hash::hash64_in_chunks, sniff};
use lowbeam_codec::Storage;
use memmap2::Mmap;
use std::{
    fs::File,
    ops::Range,
    path::Path,
    sync::{Arc, OnceLock},
};

/// The kernel maps a file's pages in aligned runs of this size, so they are released likewise.
const GRANULE: usize = 64 << 10;
/// A payload above this size is released while it is hashed. A smaller one stays for the reader that comes next.
const KEEP_AFTER_HASHING: usize = 8 << 20;

/// Opens a regular file. Opening a pipe could block, and a device has no end.
pub(crate) fn open_regular(path: &Path) -> Result<File, Fault> {
    ensure!(path.metadata()?.is_file(), "this is not a regular file; save the model to disk and give its path");
    Ok(File::open(path)?)
}

#[derive(Clone)]
pub(crate) struct Mapped(Arc<Mmap>);

impl Mapped {
    pub fn open(path: &Path) -> Result<Self, Fault> {
        let file = open_regular(path)?;
        // SAFETY: the map is read-only and every access is bounds-checked. As with any mapped file, this relies on no
        // other process rewriting or truncating the file while it is open; docs/formats.md says so.
        Ok(Mapped(Arc::new(unsafe { Mmap::map(&file) }?)))
    }

    pub fn open_as(path: &Path, format: Format) -> Result<Self, Fault> {
        let file = Self::open(path)?;
        let found = sniff::format(file.bytes())?;
        ensure!(found == format, "this is a {found} file where {format} was expected; download the model again");
        Ok(file)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// `range` must lie in the file. `hash` is the hash64 recorded for it.
    pub fn slice(&self, range: Range<usize>, hash: Option<u64>) -> Slice {
        Slice { file: self.clone(), range, hash, sound: OnceLock::new() }
    }

    /// Releases the granules from the one that holds `range.start` up to, but without, the one that holds `range.end`.
    /// Releasing one small range after another therefore costs one system call a granule.
    pub fn release(&self, range: Range<usize>) {
        let address = self.0.as_ptr().addr();
        let [start, end] =
            [range.start, range.end].map(|at| at.saturating_sub((address + at) % GRANULE).min(self.0.len()));
        if start < end {
            // SAFETY: the range lies in a shared, read-only mapping of a file, so the next read brings back the same
            // bytes. It is only a hint, and failing to give it does no harm.
            #[cfg(unix)]
            let _ = unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

pub(crate) struct Slice {
    file: Mapped,
    range: Range<usize>,
    hash: Option<u64>,
    sound: OnceLock<bool>,
}

impl Storage for Slice {
    fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    fn verify(&self) -> Result<(), String> {
        let Some(recorded) = self.hash else { return Ok(()) };
        // Not `get_or_init`: while rayon waits for the chunks, this thread may take up a job that verifies this same
        // payload, and it would then wait for itself.
        let sound = self.sound.get().copied().unwrap_or_else(|| {
            let large = self.range.len() > KEEP_AFTER_HASHING;
            let sound = recorded
                == hash64_in_chunks(self.bytes(), |chunk| {
                    if large {
                        self.release(chunk)
                    }
                });
            *self.sound.get_or_init(|| sound)
        });
        if sound { Ok(()) } else { Err(Fault::damage("its bytes do not match their hash").0) }
    }

    fn release(&self, range: Range<usize>) {
        let end = if range.end >= self.range.len() { self.range.len() + GRANULE - 1 } else { range.end };
        self.file.release(self.range.start + range.start..self.range.start + end);
    }
}
