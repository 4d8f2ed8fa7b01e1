//! Intel's matrix unit, AMX, which multiplies 16 × 32 bf16 numbers by 32 × 16 in one instruction. A software model of
//! it lets any CPU test the code around it.

use super::{Floats, LANES, Lanes, Simd, vectorized};

/// The rows and the columns of an [`AmxBlock`].
pub const BLOCK_SIDE: usize = 32;

/// [`AmxUnit::multiply`] prefetches this many bytes with each pair of blocks.
pub const PREFETCH_BYTES_PER_BLOCK: usize = 512;

/// One row of a tile register: 16 pairs of bf16 numbers, with the first of each pair in the low half.
pub type AmxLine = [u32; LANES];

/// 32 rows by 32 columns, which fill two tile registers. For activations, a line is a row. For weights, it is two
/// columns of the first 16 rows or, from line 16 on, of the other 16.
pub type AmxBlock = [AmxLine; BLOCK_SIDE];

/// The f32 result of multiplying blocks, which fills four tile registers. Its indices are the half of the activations'
/// rows, the half of the weights' rows, and the row of activations within its half.
pub type AmxSums = [[[Lanes; 16]; 2]; 2];

/// Unless it is emulated, this is the proof that the process may use the unit.
#[derive(Clone, Copy, Debug)]
pub struct Amx {
    emulated: bool,
}

/// The unit, configured for this thread until it is dropped.
pub struct AmxUnit {
    emulated: bool,
    not_send: std::marker::PhantomData<*const ()>,
}

impl Amx {
    pub const EMULATED: Self = Self { emulated: true };

    pub fn detect() -> Option<Self> {
        hardware::is_allowed().then_some(Self { emulated: false })
    }

    /// Configures the tile registers. A thread may have only one unit at a time.
    pub fn configure(self) -> AmxUnit {
        if !self.emulated {
            // SAFETY: `detect` has found the unit.
            unsafe { hardware::configure() };
        }
        AmxUnit { emulated: self.emulated, not_send: std::marker::PhantomData }
    }
}

impl AmxUnit {
    /// Adds each block of `x` times that of `weights` to `sums`. Meanwhile it prefetches from `ahead` on.
    pub fn multiply<S: Simd>(
        &self,
        simd: S,
        x: &[AmxBlock],
        weights: &[AmxBlock],
        sums: &mut AmxSums,
        ahead: *const u8,
    ) {
        assert!(x.len() == weights.len() && !x.is_empty());
        if self.emulated {
            for (x, weights) in x.iter().zip(weights) {
                emulate_multiply(simd, x, weights, sums);
            }
        } else {
            // SAFETY: this thread's unit is configured while `self` lives, and the lengths are checked.
            unsafe { hardware::multiply(x, weights, sums, ahead) };
        }
    }
}

/// What the hardware does for one pair of blocks, in f32 vectors.
fn emulate_multiply<S: Simd>(simd: S, x: &AmxBlock, weights: &AmxBlock, sums: &mut AmxSums) {
    let widen = |pair: u32, index: usize| f32::from_bits(pair >> (16 * index) << 16);
    let rows: [[f32; BLOCK_SIDE]; BLOCK_SIDE] = x.map(|line| std::array::from_fn(|k| widen(line[k / 2], k % 2)));
    for (half, lines) in weights.chunks(16).enumerate() {
        let columns: [Lanes; BLOCK_SIDE] = std::array::from_fn(|k| lines[k / 2].map(|pair| widen(pair, k % 2)));
        vectorized!(simd, {
            for (row, x) in rows.iter().enumerate() {
                let mut sum = simd.load(&sums[row / 16][half][row % 16]);
                for k in 0..BLOCK_SIDE {
                    sum = simd.load(&columns[k]).mul_add(simd.splat(x[k]), sum);
                }
                sums[row / 16][half][row % 16] = sum.to_array();
            }
        })
    }
}

impl Drop for AmxUnit {
    fn drop(&mut self) {
        if !self.emulated {
            // SAFETY: `detect` has found the unit.
            unsafe { hardware::release() };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod hardware {
    use super::{AmxBlock, AmxSums};
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid_count, _xgetbv};

    /// Whether the CPU has the unit, and the operating system saves its registers.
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
        const SYS_ARCH_PRCTL: i64 = 158;
        const ARCH_REQ_XCOMP_PERM: i64 = 0x1023;
        const XFEATURE_XTILEDATA: i64 = 18;
        let result: i64;
        // SAFETY: on Linux this call reads and writes no memory of the process.
        unsafe {
            asm!("syscall", inout("rax") SYS_ARCH_PRCTL => result, in("rdi") ARCH_REQ_XCOMP_PERM,
                in("rsi") XFEATURE_XTILEDATA, out("rcx") _, out("r11") _, options(nostack));
        }
        result == 0
    }

    /// # Safety
    /// [`is_allowed`] must have returned true.
    pub unsafe fn configure() {
        const ROW_BYTES_OFFSET: usize = 16;
        const ROW_COUNTS_OFFSET: usize = 48;
        // This is palette 1, with eight registers of 16 rows of 64 bytes.
        let mut configuration = [0u8; 64];
        configuration[0] = 1;
        for register in 0..8 {
            configuration[ROW_BYTES_OFFSET + 2 * register] = 64;
            configuration[ROW_COUNTS_OFFSET + register] = 16;
        }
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
    pub unsafe fn multiply(x: &[AmxBlock], weights: &[AmxBlock], sums: &mut AmxSums, ahead: *const u8) {
        // The weights are loaded with a streaming hint, so that the activations stay in L1 for the next weights.
        // SAFETY: a register is 1,024 bytes: half a block, or a quarter of the sums. A prefetch never faults.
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
    pub unsafe fn multiply(_: &[super::AmxBlock], _: &[super::AmxBlock], _: &mut super::AmxSums, _: *const u8) {}
}
