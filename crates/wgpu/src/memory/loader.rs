//! Uploads the weights and constants of a model or a skill into a [`Store`].

use super::store::{ALIGNMENT, Allocations, Store};
use crate::device::{Buffer, Device, one_line};
use lowbeam_gpu::{DeviceCopy, DeviceMemory, UnpackedMatrix, UploadQueue};
use lowbeam_plan::{Error, Plan, Remedy, Result, ensure};
use rayon::prelude::*;
use std::collections::BTreeMap;
use wgpu::BufferUsages;

/// Smaller matrices share banks of about this size, so that fused projections can share a launch.
const SHARED_BANK_BYTES: usize = 512 << 20;
/// Uploads pass through staging memory, which is freed after about this much.
const MAX_STAGED_BYTES: usize = 256 << 20;

const DOING: &str = "loading weights";

/// Lends the store's memory to `load`, which will upload about `expected_bytes` of the plan's weights. After a
/// failure, nothing stays taken.
pub fn load_into<T>(
    store: &mut Store,
    device: &Device,
    plan: &Plan,
    expected_bytes: usize,
    load: impl FnOnce(&mut dyn DeviceMemory) -> Result<T>,
) -> Result<(T, Allocations)> {
    let mut loader = Loader {
        device,
        store,
        allocations: Allocations::default(),
        shared_bank_end: None,
        expected_bytes,
        staged_bytes: 0,
        constants: Vec::new(),
        queue: UploadQueue::default(),
    };
    let loaded = load(&mut loader).and_then(|loaded| loader.finish(plan).map(|()| loaded));
    let allocations = loader.allocations;
    match loaded {
        Ok(loaded) => Ok((loaded, allocations)),
        Err(error) => {
            store.free(&allocations);
            Err(error)
        }
    }
}

/// How much of `free_bytes` a model can fill. Each shared bank but the last ends in a gap that no matrix fitted, which
/// is on average at most half of the largest matrix that may begin another.
pub fn room_after_gaps(device: &Device, free_bytes: usize) -> usize {
    let shared_bank_bytes = SHARED_BANK_BYTES.min(device.capabilities.bank_bytes);
    free_bytes - free_bytes.saturating_sub(shared_bank_bytes) / 32
}

/// Copies matrices into their banks, and returns when they are there. All cores fill the staging memory.
pub fn upload_to_banks(device: &Device, banks: &BTreeMap<usize, Buffer>, copies: &[DeviceCopy]) -> Result<()> {
    const STAGING: &str = "staging weights";
    let largest_bytes = copies.iter().map(|(_, bytes)| bytes.len()).max().unwrap_or(0);
    for batch in copies.chunks((MAX_STAGED_BYTES / largest_bytes.max(1)).max(1)) {
        batch.par_iter().try_for_each(|&(address, bytes)| {
            let place = BankPlace::from_address(address);
            device
                .guarded(STAGING, || device.queue.write_buffer(&banks[&place.bank_number], place.offset as u64, bytes))
        })?;
        device.flush_writes(STAGING)?;
    }
    Ok(())
}

/// A place in a bank. As an address, the bank's number is the high 32 bits, and the offset the low ones.
#[derive(Clone, Copy)]
struct BankPlace {
    bank_number: usize,
    offset: usize,
}

impl BankPlace {
    fn from_address(address: u64) -> Self {
        Self { bank_number: (address >> 32) as usize, offset: address as u32 as usize }
    }

    fn address(self) -> u64 {
        (self.bank_number as u64) << 32 | self.offset as u64
    }
}

struct Loader<'a> {
    device: &'a Device,
    store: &'a mut Store,
    allocations: Allocations,
    /// The end of the last matrix in the bank that matrices are now sharing.
    shared_bank_end: Option<BankPlace>,
    /// About how many bytes of weights are still to come.
    expected_bytes: usize,
    /// The bytes that have gone to staging memory since that was last freed.
    staged_bytes: usize,
    /// These wait, each with its address, until the size of the heap is known.
    constants: Vec<(u64, Vec<u8>)>,
    queue: UploadQueue,
}

impl Loader<'_> {
    fn bank(&self, number: usize) -> &Buffer {
        &self.store.banks[&number]
    }

    /// Returns the start of a new bank.
    fn add_bank(&mut self, bytes: usize) -> Result<BankPlace> {
        let mut usage = BufferUsages::STORAGE | BufferUsages::COPY_DST;
        usage.set(BufferUsages::MAP_WRITE, self.device.capabilities.maps_weights);
        let bank_number = self.store.add_bank(self.device.allocate(bytes, usage, "weights")?);
        self.allocations.bank_numbers.push(bank_number);
        Ok(BankPlace { bank_number, offset: 0 })
    }

    /// Finds room for a matrix: in the shared bank, in a bank of its own, or in a new shared bank.
    fn place_matrix(&mut self, bytes: usize) -> Result<BankPlace> {
        // A larger matrix has been cut into pieces that fit, unless even one tile of 16 rows does not.
        let limit = self.device.capabilities.bank_bytes;
        ensure!(
            bytes <= limit,
            [Remedy::UseCpu],
            "16 rows of a matrix take {bytes} bytes, but {} binds at most {limit}",
            self.device.adapter
        );
        let padded_bytes = bytes.next_multiple_of(ALIGNMENT);
        let max_shared_bytes = SHARED_BANK_BYTES.min(self.device.capabilities.bank_bytes);
        let place = match self.shared_bank_end {
            Some(end) if end.offset + padded_bytes <= self.bank(end.bank_number).bytes() => end,
            // With a bank of its own, a large matrix does not waste what is left of the shared one.
            Some(_) if padded_bytes > max_shared_bytes / 16 => self.add_bank(bytes)?,
            _ => {
                let bytes_to_come = self.expected_bytes + (1 << 20);
                self.add_bank(bytes_to_come.min(max_shared_bytes).max(bytes))?
            }
        };
        // A new bank becomes the shared one only if another matrix could fit.
        let is_shared = place.offset > 0 || padded_bytes + ALIGNMENT < self.bank(place.bank_number).bytes();
        if is_shared {
            self.shared_bank_end = Some(BankPlace { offset: place.offset + padded_bytes, ..place });
        }
        self.expected_bytes = self.expected_bytes.saturating_sub(padded_bytes);
        Ok(place)
    }

    fn write(&mut self, place: BankPlace, bytes: &[u8]) -> Result<()> {
        if self.device.capabilities.maps_weights {
            self.write_in_place(place, bytes)
        } else {
            self.write_through_staging(place, bytes)
        }
    }

    fn write_in_place(&self, place: BankPlace, bytes: &[u8]) -> Result<()> {
        let range = place.offset as u64..(place.offset + bytes.len()) as u64;
        let view = self.bank(place.bank_number).get_mapped_range_mut(range);
        let mut view = view.map_err(|cause| {
            Error::new(format!("cannot write weights to {} ({})", self.device.adapter, one_line(&cause)))
        })?;
        view.copy_from_slice(bytes);
        Ok(())
    }

    fn write_through_staging(&mut self, place: BankPlace, bytes: &[u8]) -> Result<()> {
        let device = self.device;
        device
            .guarded(DOING, || device.queue.write_buffer(self.bank(place.bank_number), place.offset as u64, bytes))?;
        self.staged_bytes += bytes.len();
        if self.staged_bytes > MAX_STAGED_BYTES {
            self.staged_bytes = 0;
            device.flush_writes(DOING)?;
        }
        Ok(())
    }

    /// Writes the queued matrices, gives the heap its size and its constants, and hands the banks to the device.
    fn finish(&mut self, plan: &Plan) -> Result<()> {
        let queue = std::mem::take(&mut self.queue);
        let write = |copies: &[DeviceCopy]| {
            copies.iter().try_for_each(|&(address, bytes)| self.write(BankPlace::from_address(address), bytes))
        };
        queue.run(plan, |bytes| Ok(vec![0; bytes]), write)?;
        let device = self.device;
        self.store.reserve_heap(device, self.store.persistent_bytes())?;
        device.guarded(DOING, || {
            if device.capabilities.maps_weights {
                for &number in &self.allocations.bank_numbers {
                    self.bank(number).unmap();
                }
            }
            for (address, bytes) in &self.constants {
                device.queue.write_buffer(&self.store.heap, *address, bytes);
            }
        })?;
        device.flush_writes(DOING)
    }
}

impl DeviceMemory for Loader<'_> {
    /// Only a skill can get a gap that another has left. That is not zeroed, but a skill writes all that it takes.
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        // The search goes on from the last range, so that loading does not take quadratic time.
        let search_from = self.allocations.heap_starts.last().copied().unwrap_or(0);
        let start = self.store.take_heap_range(bytes, search_from);
        self.allocations.heap_starts.push(start);
        Ok(start as u64)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.zeroed(bytes.len())?;
        self.constants.push((address, bytes.to_vec()));
        Ok(address)
    }

    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        let place = self.place_matrix(bytes.len())?;
        self.write(place, bytes)?;
        Ok(place.address())
    }

    fn reserve_matrix(&mut self, bytes: usize) -> Result<u64> {
        Ok(self.place_matrix(bytes)?.address())
    }

    fn queue_matrix(&mut self, matrix: UnpackedMatrix) -> Result<Option<u64>> {
        let address = self.place_matrix(matrix.sections.bytes())?.address();
        self.queue.push(address, matrix);
        Ok(Some(address))
    }

    fn bank_bytes(&self) -> Option<usize> {
        Some(self.device.capabilities.bank_bytes)
    }
}
