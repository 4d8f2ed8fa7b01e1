//! Large allocations, scratch buffers, and slices that several tasks write side by side.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use lowbeam_plan::{Error, Result};
use memmap2::{MmapMut, MmapRaw};
use std::{marker::PhantomData, ops::Range};

pub const CACHE_LINE_BYTES: usize = 64;

/// The smallest page of virtual memory that any system has.
const SYSTEM_PAGE_BYTES: usize = 4096;

/// Zeroed, page-aligned memory, which costs nothing until it is touched.
pub struct Region(MmapMut);

impl Region {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes.max(1)).map_err(|cause| {
            let megabytes = bytes.div_ceil(1_000_000);
            Error::new(format!("cannot allocate {megabytes} MB ({cause}): use a smaller model, codec or context"))
        })?;
        // Huge pages spare a TLB miss every 4 KiB of streamed weights. It is only advice, so a refusal changes nothing.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map))
    }

    /// Some items of the region, seen as an array of `T`.
    pub fn get<T: Pod>(&self, items: Range<usize>) -> &[T] {
        cast_slice(&self.0[byte_range::<T>(items)])
    }

    pub fn get_mut<T: Pod>(&mut self, items: Range<usize>) -> &mut [T] {
        cast_slice_mut(&mut self.0[byte_range::<T>(items)])
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// The memory, for tasks to write through a [`SharedSlice`].
    pub fn into_raw(self) -> MmapRaw {
        self.0.into()
    }

    /// Writes to every page, since the system counts memory as used only once it is touched.
    fn touch(&mut self) {
        for byte in self.0.iter_mut().step_by(SYSTEM_PAGE_BYTES) {
            *std::hint::black_box(byte) = 0;
        }
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[inline(always)]
fn byte_range<T>(items: Range<usize>) -> Range<usize> {
    items.start * size_of::<T>()..items.end * size_of::<T>()
}

/// Numbered regions of one size, each allocated when it is first needed: pages of the KV cache, or recurrent states.
pub struct Slabs {
    pub slab_bytes: usize,
    slabs: Vec<Option<MmapRaw>>,
}

impl Slabs {
    pub fn new(slab_bytes: usize) -> Self {
        Self { slab_bytes, slabs: Vec::new() }
    }

    /// Gives a slab its memory, unless it has it already.
    pub fn allocate(&mut self, number: u32) -> Result<()> {
        let index = number as usize;
        if index >= self.slabs.len() {
            self.slabs.resize_with(index + 1, || None);
        }
        if self.slabs[index].is_none() {
            let mut region = Region::new(self.slab_bytes)?;
            // The next check of the host's free memory must see this slab.
            region.touch();
            self.slabs[index] = Some(region.into_raw());
        }
        Ok(())
    }

    /// Copies one allocated slab to another.
    pub fn copy(&mut self, from: u32, to: u32) {
        assert_ne!(from, to);
        let bytes = self.slab_bytes;
        // SAFETY: the slabs differ, and `&mut self` excludes every other view.
        unsafe { self.share::<u8>(to).slice_mut(0, bytes).copy_from_slice(self.share(from).slice(0, bytes)) };
    }

    /// An allocated slab, as an array of `T`.
    #[inline(always)]
    pub fn share<T: Pod>(&self, number: u32) -> SharedSlice<'_, T> {
        let slab = self.slabs[number as usize].as_ref().expect("slabs are allocated before the step");
        SharedSlice { start: slab.as_mut_ptr().cast(), len: self.slab_bytes / size_of::<T>(), borrow: PhantomData }
    }
}

/// A mutable slice whose parts go to different tasks. It checks bounds, and its users keep the parts apart.
pub struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the items are reached only through `slice_mut` and `slice`, whose callers keep threads apart.
unsafe impl<T: Send + Sync> Sync for SharedSlice<'_, T> {}

impl<'a> SharedSlice<'a, u8> {
    /// Some bytes of a [raw region](Region::into_raw).
    pub fn of_map(map: &'a MmapRaw, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= map.len());
        Self { start: map.as_mut_ptr().wrapping_add(bytes.start), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other reference to these items may be in use while the result is.
    #[inline(always)]
    pub unsafe fn slice_mut(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the items are in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// # Safety
    /// Nothing may write these items while the result is in use.
    #[inline(always)]
    pub unsafe fn slice(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the items are in bounds by the assertion, and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

/// The first `len` items of a scratch list. The list grows if it must and never shrinks, so steps soon stop allocating.
#[inline(always)]
pub fn grow_to<T: Pod>(list: &mut Vec<T>, len: usize) -> &mut [T] {
    if list.len() < len {
        list.resize(len, T::zeroed());
    }
    &mut list[..len]
}

/// Reserves `count` items of a list of which `used` are taken, and returns the index of the first.
#[inline(always)]
pub fn reserve(used: &mut usize, count: usize) -> usize {
    let start = *used;
    *used += count;
    start
}

/// Untyped scratch memory that starts on a cache line, so that no vector straddles two.
#[derive(Default)]
pub struct AlignedBuffer(Vec<CacheLine>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; CACHE_LINE_BYTES]);

impl AlignedBuffer {
    /// Room for `len` items, which holds whatever was last left there.
    #[inline(always)]
    pub fn take<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        let lines = grow_to(&mut self.0, bytes.div_ceil(CACHE_LINE_BYTES));
        cast_slice_mut(&mut cast_slice_mut::<_, u8>(lines)[..bytes])
    }

    /// Reads some of the items that were last [taken](Self::take).
    pub fn get<T: Pod>(&self, items: Range<usize>) -> &[T] {
        cast_slice(&cast_slice::<_, u8>(&self.0)[byte_range::<T>(items)])
    }
}
