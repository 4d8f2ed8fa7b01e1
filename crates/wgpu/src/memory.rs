//! Device memory, in buffers that each fit a binding: banks of weights, one heap for activations and constants, and a
//! buffer for each stage's share of the cache.

use crate::device::Device;
use lowbeam_gpu::{BlockWeights, DeviceMemory, DeviceModel};
use lowbeam_plan::{Error, Remedy, Result, available_memory, check_host_memory, ensure};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use wgpu::{Buffer, BufferUsages, DeviceType};

/// Smaller matrices share banks of about this size, so that the projections of a stack can share a launch.
const SHARED_BANK_BYTES: usize = 512 << 20;
/// Uploads pass through staging memory, which is freed after about this much.
const STAGED_BYTES: usize = 256 << 20;
/// The room for the cache on a discrete GPU that does not tell its memory.
const GUESSED_ROOM: usize = 2 << 30;

const READ_WRITE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// The weights, constants and buffers of a model and of its skills.
pub struct Store {
    /// Numbered from 1. Those of a skill that has gone leave gaps.
    pub banks: Vec<Option<Buffer>>,
    /// What the model and each skill have of the heap. A step's scratch memory and its frame follow the last.
    taken: BTreeMap<usize, Range<usize>>,
    pub heap: Buffer,
}

/// What one loading took.
#[derive(Default)]
pub struct Holding {
    banks: Vec<usize>,
    starts: Vec<usize>,
}

impl Store {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { banks: Vec::new(), taken: BTreeMap::from([(0, 0..256)]), heap: heap_buffer(device, 256)? })
    }

    pub fn bank(&self, number: usize) -> Option<&Buffer> {
        self.banks.get(number.checked_sub(1)?)?.as_ref()
    }

    /// The end of all that stays in the heap.
    pub fn fixed(&self) -> usize {
        self.taken.last_key_value().map_or(0, |(_, last)| last.end)
    }

    pub fn bytes(&self) -> usize {
        self.banks.iter().flatten().chain([&self.heap]).map(Buffer::size).sum::<u64>() as usize
    }

    /// Returns whether the heap is a new buffer.
    pub fn reserve(&mut self, device: &Device, bytes: usize) -> Result<bool> {
        let grows = bytes as u64 > self.heap.size();
        if grows {
            let roomy = (bytes + (1 << 20)).min(device.binding_bytes).max(bytes);
            self.heap =
                moved(device, &self.heap, self.fixed().min(self.heap.size() as usize), heap_buffer(device, roomy)?)?;
        }
        Ok(grows)
    }

    /// Lends its memory for about `expected` bytes of weights. After a failure, nothing stays taken.
    pub fn load<T>(
        &mut self,
        device: &Device,
        expected: usize,
        load: impl FnOnce(&mut dyn DeviceMemory) -> Result<T>,
    ) -> Result<(T, Holding)> {
        let (holding, constants) = Default::default();
        let mut loader = Loader { device, store: self, holding, open: None, expected, staged: 0, constants, from: 0 };
        let loaded = load(&mut loader).and_then(|loaded| loader.finish().map(|()| loaded));
        let holding = loader.holding;
        loaded.inspect_err(|_| self.free(&holding)).map(|loaded| (loaded, holding))
    }

    pub fn free(&mut self, holding: &Holding) {
        holding.banks.iter().for_each(|&index| self.banks[index] = None);
        holding.starts.iter().for_each(|start| _ = self.taken.remove(start));
    }
}

struct Loader<'a> {
    device: &'a Device,
    store: &'a mut Store,
    holding: Holding,
    /// The bank that is being shared, and the bytes taken of it.
    open: Option<(usize, usize)>,
    /// About the bytes of weights still to come.
    expected: usize,
    staged: usize,
    constants: Vec<(u64, Vec<u8>)>,
    /// Where the search for room in the heap goes on.
    from: usize,
}

impl Loader<'_> {
    fn finish(&mut self) -> Result<()> {
        let device = self.device;
        self.store.reserve(device, self.store.fixed())?;
        device.guarded("loading weights", || {
            self.holding.banks.iter().filter(|_| device.unified).for_each(|&index| self.bank(index).unmap());
            self.constants.iter().for_each(|(at, bytes)| device.queue.write_buffer(&self.store.heap, *at, bytes));
            device.queue.submit([]);
        })
    }

    fn bank(&self, index: usize) -> &Buffer {
        self.store.bank(index + 1).expect("the loader has added it")
    }

    fn add_bank(&mut self, bytes: usize) -> Result<usize> {
        let mapped = if self.device.unified { BufferUsages::MAP_WRITE } else { BufferUsages::empty() };
        let banks = &mut self.store.banks;
        let index = banks.iter().position(Option::is_none).unwrap_or(banks.len());
        banks.resize(banks.len().max(index + 1), None);
        banks[index] =
            Some(self.device.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_DST | mapped, "weights")?);
        self.holding.banks.push(index);
        Ok(index)
    }
}

impl DeviceMemory for Loader<'_> {
    fn zeroed(&mut self, bytes: usize) -> Result<u64> {
        // Only a skill can find a gap, which is not zeroed; but it writes all that it takes.
        let (size, taken) = (bytes.max(1).next_multiple_of(256), &mut self.store.taken);
        let mut ends = taken.range(self.from..).map(|(_, range)| range.end);
        let start = ends.find(|&end| taken.range(end..end + size).next().is_none()).expect("nothing follows the last");
        taken.insert(start, start..start + size);
        self.holding.starts.push(start);
        self.from = start;
        Ok(start as u64)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.zeroed(bytes.len())?;
        self.constants.push((address, bytes.to_vec()));
        Ok(address)
    }

    fn upload_matrix(&mut self, bytes: &[u8]) -> Result<u64> {
        let (device, size) = (self.device, bytes.len().next_multiple_of(256));
        let limit = device.bank_bytes;
        ensure!(
            bytes.len() <= limit,
            [Remedy::UseCpu],
            "16 rows of a matrix take {size} bytes, but {} binds at most {limit}",
            device.adapter
        );
        let shared = SHARED_BANK_BYTES.min(limit);
        let (bank, start) = match self.open {
            Some((bank, used)) if (used + size) as u64 <= self.bank(bank).size() => (bank, used),
            // A bank of its own wastes nothing of the shared one.
            _ if size > shared / 16 && self.open.is_some() => (self.add_bank(bytes.len())?, 0),
            _ => (self.add_bank((self.expected + self.expected / 8 + (1 << 20)).min(shared).max(bytes.len()))?, 0),
        };
        if (start + size) as u64 <= self.bank(bank).size() && (start > 0 || size as u64 + 256 < self.bank(bank).size())
        {
            self.open = Some((bank, start + size));
        }
        self.expected = self.expected.saturating_sub(size);
        if device.unified {
            let view = self.bank(bank).get_mapped_range_mut(start as u64..(start + bytes.len()) as u64);
            view.map_err(|cause| Error::new(format!("cannot write weights to {} ({cause})", device.adapter)))?
                .copy_from_slice(bytes);
        } else {
            device.guarded("loading weights", || device.queue.write_buffer(self.bank(bank), start as u64, bytes))?;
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

/// Copies a block's matrices into the banks of a [`Store`].
pub fn stage(device: &Device, banks: &[Option<Buffer>], image: &BlockWeights) -> Result<()> {
    device.wait(device.guarded("staging weights", || {
        for (address, bytes) in image {
            let bank = banks[(address >> 32) as usize - 1].as_ref().expect("the loader has added it");
            device.queue.write_buffer(bank, address & u64::from(u32::MAX), bytes);
        }
        device.queue.submit([])
    })?)
}

fn heap_buffer(device: &Device, bytes: usize) -> Result<Buffer> {
    let [needed, limit] = [bytes, device.binding_bytes].map(|bytes| bytes.div_ceil(1_000_000));
    ensure!(
        bytes <= device.binding_bytes,
        [Remedy::SmallerPrefillBatch],
        "a step needs {needed} MB of activations and LoRAs, but {} binds at most {limit} MB",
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

/// The pages or states of a kind that one binding holds.
fn most_bound(device: &Device, model: &DeviceModel, kind: usize) -> usize {
    device.binding_bytes
        / model.cache_regions().filter(|kept| kept.kind as usize == kind).map(|kept| kept.bytes).max().unwrap_or(1)
}

/// What the cache may grow to beside `loaded` bytes: half of what is left, since its buffers grow by halves.
pub fn room(device: &Device, model: &DeviceModel, loaded: usize) -> usize {
    let half_left = match shares_memory(device) {
        true => available_memory().map(|bytes| bytes / 2),
        false => own_bytes(device).map(|bytes| bytes.saturating_sub(loaded).max(bytes / 16) / 2),
    };
    let kinds = model.cache_bytes.iter().enumerate().filter(|&(_, &bytes)| bytes > 0);
    let bound = kinds.map(|(kind, bytes)| most_bound(device, model, kind).saturating_mul(*bytes));
    bound.fold(half_left.unwrap_or(GUESSED_ROOM), usize::min).min(model.plan.memory_left_after(loaded).unwrap_or(0) / 2)
}

pub fn shares_memory(device: &Device) -> bool {
    matches!(device.adapter.info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu)
}

/// The device's own memory, which wgpu does not tell but Vulkan does.
#[cfg(any(windows, target_os = "linux"))]
pub fn own_bytes(device: &Device) -> Option<usize> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles live as long as `device`, and are only asked for their properties.
    let memory = unsafe {
        let vulkan = device.device.as_hal::<wgpu::hal::api::Vulkan>()?;
        vulkan.shared_instance().raw_instance().get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter().filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    heaps.map(|heap| usize::try_from(heap.size).unwrap_or(usize::MAX)).max().filter(|_| !shares_memory(device))
}

#[cfg(not(any(windows, target_os = "linux")))]
pub fn own_bytes(_: &Device) -> Option<usize> {
    None
}

/// Pages and states take places in the order in which they are first named, and the buffers grow to hold them.
#[derive(Default)]
pub struct Caches {
    places: [HashMap<u32, usize>; 3],
    capacities: [usize; 3],
    pub buffers: HashMap<lowbeam_plan::CacheRegion, Buffer>,
}

impl Caches {
    pub fn place(&mut self, kind: usize, number: u32) -> usize {
        let next = self.places[kind].len();
        *self.places[kind].entry(number).or_insert(next)
    }

    /// Gives a page or a state its place and the room for it. Returns whether any buffer is a new one, as some may also
    /// be after a failure.
    pub fn allocate(&mut self, kind: usize, number: u32, device: &Device, model: &DeviceModel) -> Result<bool> {
        if model.cache_bytes[kind] == 0 || self.places[kind].contains_key(&number) {
            return Ok(false);
        }
        self.place(kind, number);
        self.reserve(device, model).inspect_err(|_| _ = self.places[kind].remove(&number))
    }

    /// Returns whether any buffer is a new one.
    pub fn reserve(&mut self, device: &Device, model: &DeviceModel) -> Result<bool> {
        let mut grown = false;
        for kind in 0..self.places.len() {
            let (needed, had) = (self.places[kind].len(), self.capacities[kind]);
            if needed <= had {
                continue;
            }
            let most = most_bound(device, model, kind);
            ensure!(
                needed <= most,
                [Remedy::SmallerContext, Remedy::FewerSequences],
                "a layer's cache needs {needed} pages or states, but {} binds at most {most}",
                device.adapter
            );
            let capacity = (needed + needed / 2).max((64 << 20) / model.cache_bytes[kind]).min(16 * needed).min(most);
            if shares_memory(device) {
                check_host_memory(
                    (capacity - had) * model.cache_bytes[kind],
                    "more of the KV cache",
                    &[Remedy::SmallerContext],
                )?;
            }
            for kept in model.cache_regions().filter(|kept| kept.kind as usize == kind) {
                let mut buffer = device.buffer(capacity * kept.bytes, READ_WRITE, "the cache")?;
                if let Some(old) = self.buffers.get(&kept) {
                    buffer = moved(device, old, had * kept.bytes, buffer)?;
                    // Large buffers must be freed one by one, or the whole cache would be held twice.
                    if had * model.cache_bytes[kind] > STAGED_BYTES {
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
