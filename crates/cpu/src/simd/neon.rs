//! NEON with its dot products of bytes, and optionally with i8mm's matmul of 2 × 8 by 8 × 2 bytes. A vector is four
//! registers. The two variants give the same bits.

use super::{Bytes, Floats, LANES, Lanes, Quads, Simd};
use bytemuck::cast;
use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

/// The proof that this CPU has NEON's dot products and, if `I8MM` is set, that extension too.
#[derive(Clone, Copy)]
pub struct Neon<const I8MM: bool>(());

impl<const I8MM: bool> Neon<I8MM> {
    pub fn detect() -> Option<Self> {
        let found = is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(()))
    }
}

/// Sixteen floats.
#[derive(Clone, Copy)]
pub struct NeonFloats([float32x4_t; 4]);

/// Sixty-four bytes.
#[derive(Clone, Copy)]
pub struct NeonBytes([uint8x16_t; 4]);

/// Uses instructions that touch no memory.
macro_rules! neon {
    ($body:expr) => {
        // SAFETY: this is a method of `Neon` or of a vector made through it, so the CPU has the instructions.
        unsafe { $body }
    };
}

/// Evaluates an expression for each of the four registers.
macro_rules! four {
    ($i:ident => $body:expr) => {
        four!(@ $i, $body, 0 1 2 3)
    };
    (@ $i:ident, $body:expr, $($index:literal)*) => {
        neon!([$({ let $i: usize = $index; $body }),*])
    };
}

/// Implements an arithmetic operator lane by lane.
macro_rules! impl_operator {
    ($trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for NeonFloats {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(four!(i => $intrinsic(self.0[i], other.0[i])))
            }
        }
    };
}
impl_operator!(Add, add, vaddq_f32);
impl_operator!(Sub, sub, vsubq_f32);
impl_operator!(Mul, mul, vmulq_f32);
impl_operator!(Div, div, vdivq_f32);

/// `sums` plus the products of each four codes with the first four bytes of `x`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, codes: uint8x16_t, x: f32) -> int32x4_t {
    // SAFETY: it changes one register.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[0]", inout(vreg) sums, in(vreg) codes, in(vreg) x,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// `sums[2i + j]` plus the product of half `i` of `x` with half `j` of the codes.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, x: int8x16_t, codes: uint8x16_t) -> int32x4_t {
    // SAFETY: it changes one register.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) x, in(vreg) codes,
            options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

/// The low halves of two registers, and their high halves. It is its own inverse.
#[inline(always)]
fn regroup(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    neon!([cast(vzip1q_s64(cast(a), cast(b))), cast(vzip2q_s64(cast(a), cast(b)))])
}

impl Floats for NeonFloats {
    #[inline(always)]
    fn mul_add(self, a: Self, b: Self) -> Self {
        Self(four!(i => vfmaq_f32(b.0[i], self.0[i], a.0[i])))
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(four!(i => vbslq_f32(vcgtq_f32(self.0[i], other.0[i]), self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(four!(i => vbslq_f32(vcltq_f32(self.0[i], other.0[i]), self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn max_abs(self, other: Self) -> Self {
        Self(four!(i => vmaxq_f32(vabsq_f32(self.0[i]), vabsq_f32(other.0[i]))))
    }
    #[inline(always)]
    fn round(self) -> Self {
        Self(four!(i => vrndnq_f32(self.0[i])))
    }
    #[inline(always)]
    fn pow2(self) -> Self {
        Self(four!(i => cast(vshlq_n_s32::<23>(vaddq_s32(vcvtnq_s32_f32(self.0[i]), vdupq_n_s32(127))))))
    }
    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        let x: [f32; 4] = cast(neon!(vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d))));
        (x[0] + x[2]) + (x[1] + x[3])
    }
    #[inline(always)]
    fn reduce_max(self) -> f32 {
        let [a, b, c, d] = self.0;
        neon!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, c), vmaxq_f32(b, d))))
    }
    #[inline(always)]
    fn reduce_max_abs(self) -> f32 {
        self.reduce_max()
    }
    #[inline(always)]
    fn to_array(self) -> Lanes {
        cast(self.0)
    }
    #[inline(always)]
    fn to_i16(self) -> [i16; LANES] {
        cast(four!(i => vqmovn_s32(vcvtnq_s32_f32(self.0[i]))))
    }
    #[inline(always)]
    fn to_i8(self, next: Self) -> ([i8; 32], [[i16; 2]; 2]) {
        let words: [int16x8_t; 4] = cast([self.to_i16(), next.to_i16()]);
        let bytes: [int8x16_t; 2] = cast(four!(i => vqmovn_s16(words[i])));
        neon!({
            // Each quad gives a pair of 16-bit sums. The pairs are moved as 32-bit numbers, and folded twice.
            let first = vpaddlq_s8(bytes[0]);
            let second = vpaddlq_s8(bytes[1]);
            let both =
                vaddq_s16(cast(vuzp1q_s32(cast(first), cast(second))), cast(vuzp2q_s32(cast(first), cast(second))));
            let sums: [[i16; 2]; 4] =
                cast(vaddq_s16(cast(vuzp1q_s32(cast(both), cast(both))), cast(vuzp2q_s32(cast(both), cast(both)))));
            (cast(bytes), [sums[0], sums[1]])
        })
    }
}

impl Bytes for NeonBytes {
    #[inline(always)]
    fn shift_and_mask(self, shift: i32, mask: u8) -> Self {
        Self(four!(i => vandq_u8(vshlq_u8(self.0[i], vdupq_n_s8(-shift as i8)), vdupq_n_u8(mask))))
    }
    #[inline(always)]
    fn shift_and_mask_u16(self, shift: i32, mask: u16) -> Self {
        Self(four!(i => cast(vandq_u16(vshlq_u16(cast(self.0[i]), vdupq_n_s16(-shift as i16)), vdupq_n_u16(mask)))))
    }
    #[inline(always)]
    fn deinterleave_words(self, next: Self) -> [Self; 2] {
        let words: [[uint32x4_t; 2]; 4] = cast([self.0, next.0]);
        [
            Self(four!(i => cast(vuzp1q_u32(words[i][0], words[i][1])))),
            Self(four!(i => cast(vuzp2q_u32(words[i][0], words[i][1])))),
        ]
    }
    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self(four!(i => vandq_u8(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(four!(i => vorrq_u8(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn wrapping_add(self, other: Self) -> Self {
        Self(four!(i => vaddq_u8(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        Self(four!(i => vqtbl1q_u8(cast(*table), self.0[i])))
    }
    #[inline(always)]
    fn look_up_each(self, tables: &Quads) -> Self {
        let tables: [uint8x16_t; 4] = cast(*tables);
        Self(four!(i => vqtbl1q_u8(tables[i], self.0[i])))
    }
    #[inline(always)]
    fn interleave(self) -> Self {
        let [a, b, c, d] = self.0;
        let pairs: [uint16x8_t; 4] = cast(neon!([vzip1q_u8(a, b), vzip1q_u8(c, d), vzip2q_u8(a, b), vzip2q_u8(c, d)]));
        let [a, b, c, d] = pairs;
        Self(cast(neon!([vzip1q_u16(a, b), vzip2q_u16(a, b), vzip1q_u16(c, d), vzip2q_u16(c, d)])))
    }
    #[inline(always)]
    fn to_array(self) -> Quads {
        cast(self.0)
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type F = NeonFloats;
    type B = NeonBytes;
    type Sums = [int32x4_t; 4];
    const WIDE_SUMS: bool = true;
    const SIGNED_CODES: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        neon!(if I8MM { with_i8mm(kernel) } else { with_dotprod(kernel) })
    }
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint that never faults, whatever the address.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) };
    }
    #[inline(always)]
    fn splat(self, x: f32) -> NeonFloats {
        NeonFloats([neon!(vdupq_n_f32(x)); 4])
    }
    #[inline(always)]
    fn load(self, x: &Lanes) -> NeonFloats {
        NeonFloats(cast(*x))
    }
    #[inline(always)]
    fn load_f16(self, x: &[half::f16; LANES]) -> NeonFloats {
        let x: [uint16x4_t; 4] = cast(*x);
        NeonFloats(four!(i => {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) x[i],
                options(pure, nomem, nostack, preserves_flags));
            wide
        }))
    }
    #[inline(always)]
    fn load_bf16(self, x: &[half::bf16; LANES]) -> NeonFloats {
        let x: [uint16x4_t; 4] = cast(*x);
        NeonFloats(four!(i => cast(vshll_n_u16::<16>(x[i]))))
    }
    #[inline(always)]
    fn load_i16(self, x: &[i16; LANES]) -> NeonFloats {
        let x: [int16x4_t; 4] = cast(*x);
        NeonFloats(four!(i => vcvtq_f32_s32(vmovl_s16(x[i]))))
    }
    #[inline(always)]
    fn load_i8(self, x: &[i8; LANES]) -> NeonFloats {
        let [low, high]: [int8x8_t; 2] = cast(*x);
        self.load_i16(&cast(neon!([vmovl_s8(low), vmovl_s8(high)])))
    }
    #[inline(always)]
    fn load_bytes(self, x: &Quads) -> NeonBytes {
        NeonBytes(cast(*x))
    }
    #[inline(always)]
    fn start_sums(self, start: &[i16; 2]) -> Self::Sums {
        [neon!(vdupq_n_s32(cast(*start))); 4]
    }
    #[inline(always)]
    fn dot(self, sums: Self::Sums, codes: NeonBytes, x: &[i8; 4]) -> Self::Sums {
        four!(i => sdot(sums[i], codes.0[i], cast(*x)))
    }
    #[inline(always)]
    fn dot_i16(self, sums: Self::Sums, codes: NeonBytes, x: &[[i16; 2]; 4]) -> Self::Sums {
        let x: int16x8_t = cast(*x);
        four!(i => {
            let codes: int16x8_t = cast(codes.0[i]);
            let first_products = vmull_s16(vget_low_s16(codes), vget_low_s16(x));
            vaddq_s32(sums[i], vpaddq_s32(first_products, vmull_high_s16(codes, x)))
        })
    }
    #[inline(always)]
    fn finish_sums(self, sums: Self::Sums, factor: i16) -> NeonFloats {
        NeonFloats(four!(i => vcvtq_f32_s32(vmulq_n_s32(sums[i], factor.into()))))
    }
    #[inline(always)]
    fn add_nibble_sums(self, low: NeonBytes, high: NeonBytes, bias: i16) -> NeonFloats {
        let parts = four!(i => {
            let first = vaddw_u8(vshll_n_u8::<4>(vget_low_u8(high.0[i])), vget_low_u8(low.0[i]));
            [first, vaddw_high_u8(vshll_high_n_u8::<4>(high.0[i]), low.0[i])]
        });
        let mut sums = [neon!(vdupq_n_u16(-bias as u16)); 2];
        for part in parts {
            sums = neon!([vaddq_u16(sums[0], part[0]), vaddq_u16(sums[1], part[1])]);
        }
        self.load_i16(&cast(sums))
    }

    /// With i8mm, each two vectors become eight registers of two lanes by eight columns.
    #[inline(always)]
    fn reorder_panel(self, panel: &mut [Quads]) {
        if !I8MM {
            return;
        }
        for two in panel.as_chunks_mut::<2>().0 {
            let [a, b]: [[uint32x4_t; 4]; 2] = cast(*two);
            *two = cast(four!(i => [vzip1q_u32(a[i], b[i]), vzip2q_u32(a[i], b[i])]));
        }
    }

    #[inline(always)]
    fn dot_panel<const ROWS: usize>(self, sums: &mut [Self::Sums; ROWS], panel: &[Quads; 4], x: [&[[i8; 4]; 4]; ROWS]) {
        if !I8MM {
            return super::dot_panel_by_rows(self, sums, panel, x);
        }
        let codes: [[[uint8x16_t; 2]; 4]; 2] = cast(*panel);
        // A single row is paired with itself.
        for pair in 0..ROWS.div_ceil(2) {
            let first = 2 * pair;
            let second = (2 * pair + 1).min(ROWS - 1);
            let x: [int8x16_t; 2] = cast(regroup(cast(*x[first]), cast(*x[second])));
            for i in 0..4 {
                let [mut low, mut high] = regroup(sums[first][i], sums[second][i]);
                for k in 0..2 {
                    low = neon!(smmla(low, x[k], codes[k][i][0]));
                    high = neon!(smmla(high, x[k], codes[k][i][1]));
                }
                [sums[first][i], sums[second][i]] = regroup(low, high);
            }
        }
    }
}
