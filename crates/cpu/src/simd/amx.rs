//! Intel's matrix unit, which multiplies 16 × 32 bf16 numbers by 32 × 16 in one instruction; and a model of it for tests.

use super::{Floats, LANES, Lanes, Simd, vectorized};

/// Sixteen pairs of bf16 numbers, the first of each in the low half.
pub type Line = [u32; LANES];

/// 32 columns of 32 rows. Of activations, a line is a row. Of weights, it is two columns of the first 16 rows or, from
/// line 16 on, of the others.
pub type Square = [Line; 32];

/// The products of two squares: by half of the activations' rows, by half of the weights', and by row of activations.
pub type Sums = [[[Lanes; 16]; 2]; 2];

/// One that is not emulated is proof that this process may use the unit.
#[derive(Clone, Copy, Debug)]
pub struct Amx {
    emulated: bool,
}

/// The unit, set up for this thread.
pub struct Unit {
    emulated: bool,
    thread: std::marker::PhantomData<*const ()>,
}

impl Amx {
    pub const EMULATED: Self = Self { emulated: true };

    pub fn detect() -> Option<Self> {
        hardware::is_allowed().then_some(Self { emulated: false })
    }

    /// A thread may have one at a time.
    pub fn unit(self) -> Unit {
        if !self.emulated {
            // SAFETY: `detect` has found the unit.
            unsafe { hardware::configure() };
        }
        Unit { emulated: self.emulated, thread: std::marker::PhantomData }
    }
}

impl Unit {
    /// Adds each square of `x` times that of `weights`. For each, it asks the cache for 512 bytes from `ahead` on.
    pub fn multiply<S: Simd>(&self, s: S, x: &[Square], weights: &[Square], sums: &mut Sums, ahead: *const u8) {
        assert!(x.len() == weights.len() && !x.is_empty());
        if !self.emulated {
            // SAFETY: this thread's unit is configured while `self` lives, and the lengths are checked.
            return unsafe { hardware::multiply(x, weights, sums, ahead) };
        }
        let widen = |pair: u32, second: usize| f32::from_bits(pair >> (16 * second) << 16);
        for (x, weights) in x.iter().zip(weights) {
            for (half, lines) in weights.chunks(16).enumerate() {
                let columns: [Lanes; 32] = std::array::from_fn(|k| lines[k / 2].map(|pair| widen(pair, k % 2)));
                let rows: [[f32; 32]; 32] = x.map(|line| std::array::from_fn(|k| widen(line[k / 2], k % 2)));
                vectorized!(s, {
                    for (row, x) in rows.iter().enumerate() {
                        let mut sum = s.load(&sums[row / 16][half][row % 16]);
                        for k in 0..32 {
                            sum = s.load(&columns[k]).mul_add(s.splat(x[k]), sum);
                        }
                        sums[row / 16][half][row % 16] = sum.to_array();
                    }
                })
            }
        }
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        if !self.emulated {
            // SAFETY: `detect` has found the unit.
            unsafe { hardware::release() };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod hardware {
    use super::{Square, Sums};
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid_count, _xgetbv};

    pub fn is_allowed() -> bool {
        const TILES_AND_BF16: u32 = 1 << 24 | 1 << 22;
        const SAVED_STATE: u64 = 0b11 << 17;
        crate::simd::Avx512::detect().is_some()
            && __cpuid_count(7, 0).edx & TILES_AND_BF16 == TILES_AND_BF16
            // SAFETY: a CPU that runs AVX-512 has this instruction.
            && unsafe { _xgetbv(0) } & SAVED_STATE == SAVED_STATE
            && (!cfg!(target_os = "linux") || ask_linux())
    }

    /// Linux saves the unit's registers only for a process that has asked.
    fn ask_linux() -> bool {
        let (arch_prctl, request_permission, tile_data) = (158i64, 0x1023i64, 18i64);
        let result: i64;
        // SAFETY: on Linux this call reads and writes no memory of the process.
        unsafe {
            asm!("syscall", inout("rax") arch_prctl => result, in("rdi") request_permission, in("rsi") tile_data,
                out("rcx") _, out("r11") _, options(nostack));
        }
        result == 0
    }

    /// # Safety
    /// [`is_allowed`] must have said so.
    pub unsafe fn configure() {
        // The first palette, with eight registers of 16 rows of 64 bytes.
        let mut configuration = [0u8; 64];
        configuration[0] = 1;
        (0..8).for_each(|register| (configuration[16 + 2 * register], configuration[48 + register]) = (64, 16));
        // SAFETY: by the caller's promise; it reads those 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) configuration.as_ptr(), options(nostack, readonly)) };
    }

    /// # Safety
    /// As for [`configure`].
    pub unsafe fn release() {
        // SAFETY: by the caller's promise.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }

    /// # Safety
    /// This thread must have called [`configure`], and the slices must have one length above 0.
    pub unsafe fn multiply(x: &[Square], weights: &[Square], sums: &mut Sums, ahead: *const u8) {
        // The weights pass by the first cache, so that the activations stay in it for the next weights.
        // SAFETY: a register is 1,024 bytes: half a square, or a quarter of the sums. A prefetch never faults.
        unsafe {
            asm!(
                "tileloadd tmm0, [{sums} + {line}]",
                "tileloadd tmm1, [{sums} + {line} + 1024]",
                "tileloadd tmm2, [{sums} + {line} + 2048]",
                "tileloadd tmm3, [{sums} + {line} + 3072]",
                "2:",
                "tileloadd tmm4, [{x} + {line}]",
                "tileloaddt1 tmm6, [{weights} + {line}]",
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloaddt1 tmm7, [{weights} + {line} + 1024]",
                "tdpbf16ps tmm1, tmm4, tmm7",
                "tileloadd tmm5, [{x} + {line} + 1024]",
                "tdpbf16ps tmm2, tmm5, tmm6",
                "tdpbf16ps tmm3, tmm5, tmm7",
                ".irp at, 0, 64, 128, 192, 256, 320, 384, 448",
                "prefetcht1 [{ahead} + \\at]",
                ".endr",
                "add {ahead}, 512",
                "add {x}, 2048",
                "add {weights}, 2048",
                "dec {count}",
                "jnz 2b",
                "tilestored [{sums} + {line}], tmm0",
                "tilestored [{sums} + {line} + 1024], tmm1",
                "tilestored [{sums} + {line} + 2048], tmm2",
                "tilestored [{sums} + {line} + 3072], tmm3",
                sums = in(reg) sums.as_mut_ptr(),
                line = in(reg) 64usize,
                x = inout(reg) x.as_ptr() => _,
                weights = inout(reg) weights.as_ptr() => _,
                ahead = inout(reg) ahead => _,
                count = inout(reg) x.len() => _,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack),
            );
        }
    }
}

/// No other kind of processor has the unit, so only the first of these is ever called.
#[cfg(not(target_arch = "x86_64"))]
mod hardware {
    pub fn is_allowed() -> bool {
        false
    }
    pub unsafe fn configure() {}
    pub unsafe fn release() {}
    pub unsafe fn multiply(_: &[super::Square], _: &[super::Square], _: &mut super::Sums, _: *const u8) {}
}
