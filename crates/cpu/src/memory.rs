//! Large allocations, and views of them that tasks write side by side.

use bytemuck::Pod;
use lowbeam_plan::{Error, Result};
use memmap2::{MmapMut, MmapRaw};
use std::{marker::PhantomData, ops::Range};

/// The smallest that any system has.
const SYSTEM_PAGE_BYTES: usize = 4096;

/// Zeroed, page-aligned memory, which costs nothing until it is touched.
pub struct Region(MmapMut);

impl Region {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes.max(1)).map_err(|cause| {
            Error::new(format!(
                "cannot allocate {} MB ({cause}): use a smaller model, codec or context",
                bytes.div_ceil(1_000_000)
            ))
        })?;
        // Huge pages spare a TLB miss every 4 KiB of streamed weights. It is only advice, so a refusal changes nothing.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map))
    }

    /// Items `range` of the region seen as an array of `T`.
    pub fn get<T: Pod>(&self, range: Range<usize>) -> &[T] {
        bytemuck::cast_slice(&self.0[range.start * size_of::<T>()..range.end * size_of::<T>()])
    }

    pub fn get_mut<T: Pod>(&mut self, range: Range<usize>) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0[range.start * size_of::<T>()..range.end * size_of::<T>()])
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

/// Numbered regions of one size, each allocated when first named: cache pages, or recurrent states.
pub struct Slabs {
    pub bytes: usize,
    slabs: Vec<Option<MmapRaw>>,
}

impl Slabs {
    pub fn new(bytes: usize) -> Self {
        Self { bytes, slabs: Vec::new() }
    }

    pub fn ensure(&mut self, number: u32) -> Result<()> {
        let number = number as usize;
        self.slabs.resize_with(self.slabs.len().max(number + 1), || None);
        if self.slabs[number].is_none() {
            let mut region = Region::new(self.bytes)?;
            // The system counts memory only once it is touched, and the next check of what is free must see this.
            region.0.iter_mut().step_by(SYSTEM_PAGE_BYTES).for_each(|byte| *std::hint::black_box(byte) = 0);
            self.slabs[number] = Some(region.0.into());
        }
        Ok(())
    }

    /// Of ensured slabs.
    pub fn copy(&mut self, from: u32, to: u32) {
        assert_ne!(from, to);
        // SAFETY: the slabs differ, and `&mut self` excludes every other view.
        unsafe { self.share::<u8>(to).part(0, self.bytes).copy_from_slice(self.share(from).view(0, self.bytes)) };
    }

    /// An ensured slab, as an array of `T`.
    #[inline(always)]
    pub fn share<T: Pod>(&self, number: u32) -> Shared<'_, T> {
        let slab = self.slabs[number as usize].as_ref().expect("ensured before the step");
        Shared { start: slab.as_mut_ptr().cast(), len: self.bytes / size_of::<T>(), borrow: PhantomData }
    }
}

/// A mutable slice whose parts go to different tasks.
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the items are reached only through `part` and `view`, whose callers keep threads apart.
unsafe impl<T: Send + Sync> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other reference to these items may be in use while the result is.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// # Safety
    /// Nothing may write these items while the result is in use.
    #[inline(always)]
    pub unsafe fn view(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

/// The first `len` items of a scratch list, which grows to its largest use and then stays.
#[inline(always)]
pub fn grown<T: Pod>(list: &mut Vec<T>, len: usize) -> &mut [T] {
    if list.len() < len {
        list.resize(len, T::zeroed());
    }
    &mut list[..len]
}

/// Scratch memory that starts on a cache line, so that no vector straddles two.
#[derive(Default)]
pub struct Aligned(Vec<Line>);

#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Aligned {
    /// Some of the items that were last taken.
    pub fn get<T: Pod>(&self, range: Range<usize>) -> &[T] {
        bytemuck::cast_slice(
            &bytemuck::cast_slice::<_, u8>(&self.0)[range.start * size_of::<T>()..range.end * size_of::<T>()],
        )
    }

    /// Room for `len` items, holding whatever was last left there.
    #[inline(always)]
    pub fn take<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        bytemuck::cast_slice_mut(
            &mut bytemuck::cast_slice_mut::<_, u8>(grown(&mut self.0, bytes.div_ceil(64)))[..bytes],
        )
    }
}
