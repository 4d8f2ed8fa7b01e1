//! Packs matrices on all cores while they are uploaded.
//!
//! A matrix gets its address when it is queued, before any of it is read. So a model is complete, and its kernels can
//! be compiled, while its weights are still on their way. Threads pack *pieces* of a few tiles straight from the mapped
//! file into a ring of staging buffers. The thread that runs the queue copies those to the device, and is the only one
//! that calls its driver.

use crate::kernel::TILE_ROWS;
use crate::kernel::pack::{Packer, Sections};
use lowbeam_codec::Matrix;
use lowbeam_plan::{Error, Plan, Result, WeightId};
use rayon::prelude::*;
use std::mem;
use std::ops::{DerefMut, Range};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A piece has about so many bytes, which are enough to make the cost of a call to the driver small.
const PIECE_BYTES: usize = 2 << 20;
const MAX_BUFFERS: usize = 32;
/// Matrices of about so many bytes in all are open at a time. That bounds the memory of those which are made as they
/// are opened, and keeps the reads of a file close together.
const BATCH_BYTES: usize = 256 << 20;

/// A matrix in its stored basis that is yet to be packed.
#[derive(Clone)]
pub struct UnpackedMatrix {
    /// All rows of the weight, or those that fit a bank.
    pub matrix: Matrix,
    pub sections: Sections,
    /// The weight that is [reported as loaded](Plan::report_loaded) with it, if it has that one's last rows.
    pub completes: Option<WeightId>,
}

/// The matrices that have an address on a device, and are not there yet.
#[derive(Default)]
pub struct UploadQueue {
    entries: Vec<Entry>,
}

struct Entry {
    address: u64,
    unpacked: UnpackedMatrix,
    /// The tiles of each piece.
    pieces: Vec<Range<usize>>,
}

/// Bytes, and the address on the device to which they are to be copied.
pub type DeviceCopy<'a> = (u64, &'a [u8]);

impl UploadQueue {
    /// `address` must begin [the matrix's bytes](Sections::bytes) of zeros.
    pub fn push(&mut self, address: u64, unpacked: UnpackedMatrix) {
        let tiles = unpacked.sections.tiles();
        let piece_tiles = tiles.div_ceil(unpacked.sections.bytes().div_ceil(PIECE_BYTES));
        let pieces = (0..tiles).step_by(piece_tiles).map(|first| first..tiles.min(first + piece_tiles)).collect();
        self.entries.push(Entry { address, unpacked, pieces });
    }

    /// Packs and uploads all its matrices, which are those of `plan`.
    ///
    /// `allocate` gives so many bytes of staging memory. `write` makes some copies from there, and must have read their
    /// bytes by the time that it returns.
    pub fn run<Staging: DerefMut<Target = [u8]>>(
        self,
        plan: &Plan,
        allocate: impl FnOnce(usize) -> Result<Staging>,
        write: impl FnMut(&[DeviceCopy]) -> Result<()>,
    ) -> Result<()> {
        let Some(buffer_bytes) = self.entries.iter().map(Entry::largest_piece_bytes).max() else { return Ok(()) };
        let piece_count: usize = self.entries.iter().map(|entry| entry.pieces.len()).sum();
        let threads = rayon::current_num_threads().min(piece_count);
        let buffer_count = (threads + threads / 2 + 1).min(piece_count).min(MAX_BUFFERS);
        let mut staging = allocate(buffer_count * buffer_bytes)?;
        tracing::debug!("packing {} matrices on {threads} threads", self.entries.len());

        // The caller may be one of rayon's own threads, and must not wait for work that only it could do.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(cannot_start_thread)?;
        let ring = Ring::new(staging.chunks_mut(buffer_bytes));
        let (sender, pieces) = mpsc::channel();
        let mut packed = Ok(());
        pool.in_place_scope(|scope| {
            scope.spawn(|_| packed = self.pack(&ring, sender));
            self.upload(plan, pieces, write)
        })?;
        packed
    }

    fn pack<'a>(&self, ring: &Ring<'a>, sender: Sender<Piece<'a>>) -> Result<()> {
        let mut batch = 0..0;
        let mut batch_bytes = 0;
        for entry in &self.entries {
            batch.end += 1;
            batch_bytes += entry.unpacked.sections.bytes();
            if batch_bytes >= BATCH_BYTES || batch.end == self.entries.len() {
                let indices = batch.clone().into_par_iter().with_max_len(1);
                indices.try_for_each(|index| self.pack_matrix(index, ring, &sender))?;
                batch.start = batch.end;
                batch_bytes = 0;
            }
        }
        Ok(())
    }

    fn pack_matrix<'a>(&self, index: usize, ring: &Ring<'a>, sender: &Sender<Piece<'a>>) -> Result<()> {
        let Entry { unpacked: UnpackedMatrix { matrix, sections, .. }, pieces, .. } = &self.entries[index];
        let matrix = matrix.open()?;
        let packer = Packer::new(&matrix, sections);
        pieces.par_iter().with_max_len(1).try_for_each(|tiles| {
            let buffer = ring.take();
            let (headers, rest) = buffer.bytes.split_at_mut(sections.headers(tiles).len());
            packer.pack_tiles(tiles.clone(), headers, &mut rest[..sections.body(tiles).len()]);
            let piece = Piece { entry: index, tiles: tiles.clone(), buffer };
            // The caller returns the upload's own error in place of this one.
            sender.send(piece).map_err(|_| Error::new("the upload has failed"))?;
            matrix.release_rows(tiles.start * TILE_ROWS..tiles.end * TILE_ROWS);
            Ok(())
        })
    }

    /// Writes the pieces as they come. Returning drops the receiver, which stops the packing.
    fn upload(
        &self,
        plan: &Plan,
        pieces: Receiver<Piece>,
        mut write: impl FnMut(&[DeviceCopy]) -> Result<()>,
    ) -> Result<()> {
        let mut missing_pieces: Vec<usize> = self.entries.iter().map(|entry| entry.pieces.len()).collect();
        let mut writing = Duration::ZERO;
        while let Ok(first) = pieces.recv() {
            let ready: Vec<Piece> = [first].into_iter().chain(pieces.try_iter()).collect();
            let copies: Vec<DeviceCopy> = ready.iter().flat_map(|piece| self.copies_of(piece)).collect();
            let start = Instant::now();
            write(&copies)?;
            writing += start.elapsed();
            for piece in ready {
                missing_pieces[piece.entry] -= 1;
                if let (0, Some(weight)) = (missing_pieces[piece.entry], self.entries[piece.entry].unpacked.completes) {
                    plan.report_loaded(weight);
                }
            }
        }
        let bytes: usize = self.entries.iter().map(|entry| entry.unpacked.sections.bytes()).sum();
        tracing::debug!("uploaded {} MB, whose copies took {} ms", bytes / 1_000_000, writing.as_millis());
        Ok(())
    }

    /// A piece's headers and its body, which lie side by side on the device only if it is a whole matrix.
    fn copies_of<'a>(&self, piece: &'a Piece) -> Vec<DeviceCopy<'a>> {
        let Entry { address, unpacked, .. } = &self.entries[piece.entry];
        let headers = unpacked.sections.headers(&piece.tiles);
        let body = unpacked.sections.body(&piece.tiles);
        let bytes = &piece.buffer.bytes[..headers.len() + body.len()];
        if headers.end == body.start {
            return vec![(*address, bytes)];
        }
        let (header_bytes, body_bytes) = bytes.split_at(headers.len());
        vec![(address + headers.start as u64, header_bytes), (address + body.start as u64, body_bytes)]
    }
}

impl Entry {
    /// That is the first, which also has any column factors and grid.
    fn largest_piece_bytes(&self) -> usize {
        let sections = &self.unpacked.sections;
        sections.headers(&self.pieces[0]).len() + sections.body(&self.pieces[0]).len()
    }
}

pub(crate) fn cannot_start_thread(cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot start a thread: {cause}"))
}

/// Some packed tiles: their headers, and then their body.
struct Piece<'a> {
    /// The index of their matrix in the queue.
    entry: usize,
    tiles: Range<usize>,
    buffer: Buffer<'a>,
}

/// The staging buffers that are free.
struct Ring<'a> {
    free: Mutex<Receiver<&'a mut [u8]>>,
    give_back: Sender<&'a mut [u8]>,
}

/// It returns to its ring when it is dropped, so that no error or panic leaves another thread waiting for it.
struct Buffer<'a> {
    bytes: &'a mut [u8],
    give_back: Sender<&'a mut [u8]>,
}

impl<'a> Ring<'a> {
    fn new(buffers: impl Iterator<Item = &'a mut [u8]>) -> Self {
        let (give_back, free) = mpsc::channel();
        for bytes in buffers {
            drop(Buffer { bytes, give_back: give_back.clone() });
        }
        Self { free: Mutex::new(free), give_back }
    }

    /// Waits until a buffer is free.
    fn take(&self) -> Buffer<'a> {
        let free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        Buffer { bytes: free.recv().expect("the ring has a sender of its own"), give_back: self.give_back.clone() }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // This fails only if the ring is gone.
        let _ = self.give_back.send(mem::take(&mut self.bytes));
    }
}
