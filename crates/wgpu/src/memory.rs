//! Device memory, in buffers that each fit a binding: banks of weights, one heap for activations and constants, and a
//! buffer for each stage's share of the cache.

use crate::device::Device;
use lowbeam_gpu::{Kept, Memory, Model};
use lowbeam_plan::{Error, Result, available_memory, ensure};
use std::collections::HashMap;
use wgpu::{Buffer, BufferUsages, DeviceType};

/// Smaller matrices share banks of about this size, so that the projections of a stack can share a launch.
const SHARED_BANK_BYTES: usize = 512 << 20;
/// Uploads pass through staging memory, which is freed after about this much.
const STAGED_BYTES: usize = 256 << 20;
/// The room for the cache on a discrete GPU that does not tell its memory.
const GUESSED_ROOM: usize = 2 << 30;

const READ_WRITE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// Takes a model while it loads. Banks are numbered from 1.
pub struct Loader<'a> {
    device: &'a Device,
    banks: Vec<Buffer>,
    /// The bank that is being shared, and the bytes taken of it.
    open: Option<(usize, usize)>,
    /// About the bytes of weights still to come.
    expected: usize,
    staged: usize,
    constants: Vec<(u64, Vec<u8>)>,
    heap_bytes: usize,
}

impl<'a> Loader<'a> {
    pub fn new(device: &'a Device, expected: usize) -> Self {
        Self { device, banks: Vec::new(), open: None, expected, staged: 0, constants: Vec::new(), heap_bytes: 256 }
    }

    pub fn finish(self) -> Result<(Vec<Buffer>, Heap)> {
        let (device, heap) =
            (self.device, Heap { buffer: heap_buffer(self.device, self.heap_bytes)?, fixed: self.heap_bytes });
        device.guarded("loading the model", || {
            self.banks.iter().filter(|_| device.unified).for_each(Buffer::unmap);
            self.constants.iter().for_each(|(at, bytes)| device.queue.write_buffer(&heap.buffer, *at, bytes));
            device.queue.submit([]);
        })?;
        Ok((self.banks, heap))
    }

    fn add_bank(&mut self, bytes: usize) -> Result<usize> {
        let written = if self.device.unified { BufferUsages::MAP_WRITE } else { BufferUsages::COPY_DST };
        self.banks.push(self.device.buffer(bytes, BufferUsages::STORAGE | written, "weights")?);
        Ok(self.banks.len() - 1)
    }
}

impl Memory for Loader<'_> {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        let start = self.heap_bytes;
        self.heap_bytes += bytes.max(1).next_multiple_of(256);
        Ok(start as u64)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.zeroed(bytes.len())?;
        self.constants.push((address, bytes.to_vec()));
        Ok(address)
    }

    fn matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        let (device, size) = (self.device, bytes.len().next_multiple_of(256));
        let limit = device.bank_bytes;
        ensure!(
            bytes.len() <= limit,
            "16 rows of a matrix take {size} bytes, but {} binds at most {limit}: use --device cpu",
            device.adapter
        );
        let shared = SHARED_BANK_BYTES.min(limit);
        let (bank, start) = match self.open {
            Some((bank, used)) if (used + size) as u64 <= self.banks[bank].size() => (bank, used),
            // A bank of its own wastes nothing of the shared one.
            _ if size > shared / 16 && self.open.is_some() => (self.add_bank(bytes.len())?, 0),
            _ => (self.add_bank((self.expected + self.expected / 8 + (1 << 20)).min(shared).max(bytes.len()))?, 0),
        };
        if (start + size) as u64 <= self.banks[bank].size()
            && (start > 0 || size as u64 + 256 < self.banks[bank].size())
        {
            self.open = Some((bank, start + size));
        }
        self.expected = self.expected.saturating_sub(size);
        if device.unified {
            let view = self.banks[bank].get_mapped_range_mut(start as u64..(start + bytes.len()) as u64);
            view.map_err(|cause| Error(format!("cannot write weights to {} ({cause})", device.adapter)))?
                .copy_from_slice(bytes);
        } else {
            device.guarded("loading weights", || device.queue.write_buffer(&self.banks[bank], start as u64, bytes))?;
            self.staged += size;
            if self.staged > STAGED_BYTES {
                self.staged = 0;
                device.wait(device.guarded("loading weights", || device.queue.submit([]))?)?;
            }
        }
        Ok((bank as u64 + 1) << 32 | start as u64)
    }

    fn bank_bytes(&self) -> Option<usize> {
        Some(self.device.bank_bytes)
    }
}

fn heap_buffer(device: &Device, bytes: usize) -> Result<Buffer> {
    let [needed, limit] = [bytes, device.binding_bytes].map(|bytes| bytes.div_ceil(1_000_000));
    ensure!(
        bytes <= device.binding_bytes,
        "a step needs {needed} MB of activations, but {} binds at most {limit} MB: lower --chunk",
        device.adapter
    );
    device.buffer(bytes, READ_WRITE, "activations")
}

/// A buffer with the first `bytes` of another.
fn moved(device: &Device, old: &Buffer, bytes: usize, new: Buffer) -> Result<Buffer> {
    device.guarded("growing a buffer", || {
        let mut encoder = device.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(old, 0, &new, 0, bytes as u64);
        device.queue.submit([encoder.finish()]);
    })?;
    Ok(new)
}

/// The model's constants and buffers take the first `fixed` bytes. A step's scratch memory and its frame follow.
pub struct Heap {
    pub buffer: Buffer,
    pub fixed: usize,
}

impl Heap {
    /// Returns whether the buffer is a new one.
    pub fn reserve(&mut self, device: &Device, bytes: usize) -> Result<bool> {
        let grows = bytes as u64 > self.buffer.size();
        if grows {
            let roomy = (bytes + (1 << 20)).min(device.binding_bytes).max(bytes);
            self.buffer = moved(device, &self.buffer, self.fixed, heap_buffer(device, roomy)?)?;
        }
        Ok(grows)
    }
}

/// The pages or states of a kind that one binding holds.
fn most_bound(device: &Device, model: &Model, kind: usize) -> usize {
    device.binding_bytes / model.kept().filter(|kept| kept.kind == kind).map(|kept| kept.bytes).max().unwrap_or(1)
}

/// What the cache may grow to beside `loaded` bytes: half of what is left, since its buffers grow by halves.
pub fn room(device: &Device, model: &Model, loaded: usize) -> usize {
    let half_left = match device.adapter.info.device_type {
        DeviceType::IntegratedGpu | DeviceType::Cpu => available_memory().map(|bytes| bytes / 2),
        _ => own_bytes(device).map(|bytes| bytes.saturating_sub(loaded).max(bytes / 16) / 2),
    };
    let kinds = model.kept_bytes.iter().enumerate().filter(|&(_, &bytes)| bytes > 0);
    let bound = kinds.map(|(kind, bytes)| most_bound(device, model, kind).saturating_mul(*bytes));
    bound.fold(half_left.unwrap_or(GUESSED_ROOM), usize::min)
}

/// The device's own memory, which wgpu does not tell but Vulkan does.
#[cfg(any(windows, target_os = "linux"))]
fn own_bytes(device: &Device) -> Option<usize> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles live as long as `device`, and are only asked for their properties.
    let memory = unsafe {
        let vulkan = device.device.as_hal::<wgpu::hal::api::Vulkan>()?;
        vulkan.shared_instance().raw_instance().get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    heaps.map(|heap| usize::try_from(heap.size).unwrap_or(usize::MAX)).max()
}

#[cfg(not(any(windows, target_os = "linux")))]
fn own_bytes(_: &Device) -> Option<usize> {
    None
}

/// Pages and states take places in the order in which they are first named, and the buffers grow to hold them.
#[derive(Default)]
pub struct Caches {
    places: [HashMap<u32, usize>; 3],
    capacities: [usize; 3],
    pub buffers: HashMap<Kept, Buffer>,
}

impl Caches {
    pub fn place(&mut self, kind: usize, number: u32) -> usize {
        let next = self.places[kind].len();
        *self.places[kind].entry(number).or_insert(next)
    }

    /// Returns whether any buffer is a new one.
    pub fn reserve(&mut self, device: &Device, model: &Model) -> Result<bool> {
        let mut grown = false;
        for kind in 0..self.places.len() {
            let (needed, had) = (self.places[kind].len(), self.capacities[kind]);
            if needed <= had {
                continue;
            }
            let most = most_bound(device, model, kind);
            ensure!(
                needed <= most,
                "a layer's cache needs {needed} pages or states, but {} binds at most {most}: lower --context or the number of sequences",
                device.adapter
            );
            let capacity = (needed + needed / 2).max((64 << 20) / model.kept_bytes[kind]).min(16 * needed).min(most);
            for kept in model.kept().filter(|kept| kept.kind == kind) {
                let mut buffer = device.buffer(capacity * kept.bytes, READ_WRITE, "the cache")?;
                if let Some(old) = self.buffers.get(&kept) {
                    buffer = moved(device, old, had * kept.bytes, buffer)?;
                    // Large buffers must be freed one by one, or the whole cache would be held twice.
                    if had * model.kept_bytes[kind] > STAGED_BYTES {
                        device.wait(None)?;
                    }
                }
                self.buffers.insert(kept, buffer);
            }
            (self.capacities[kind], grown) = (capacity, true);
        }
        Ok(grown)
    }
}
