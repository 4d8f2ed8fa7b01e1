//! NEON with its dot products of bytes, and with `MATRICES` also i8mm's products of 2 × 8 by 8 × 2. A vector is four
//! registers. The two give the same bits.

use super::{Bytes, Floats, LANES, Lanes, Quads, Simd};
use bytemuck::cast;
use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

#[derive(Clone, Copy)]
pub struct Neon<const MATRICES: bool>(());

impl<const MATRICES: bool> Neon<MATRICES> {
    pub fn detect() -> Option<Self> {
        let found = is_aarch64_feature_detected!("dotprod") && (!MATRICES || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct F([float32x4_t; 4]);

#[derive(Clone, Copy)]
pub struct B([uint8x16_t; 4]);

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
    (@ $i:ident, $body:expr, $($at:literal)*) => {
        neon!([$({ let $i: usize = $at; $body }),*])
    };
}

macro_rules! operator {
    ($trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for F {
            type Output = F;
            #[inline(always)]
            fn $method(self, other: F) -> F {
                F(four!(i => $intrinsic(self.0[i], other.0[i])))
            }
        }
    };
}
operator!(Add, add, vaddq_f32);
operator!(Sub, sub, vsubq_f32);
operator!(Mul, mul, vmulq_f32);
operator!(Div, div, vdivq_f32);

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

/// The low halves of two registers, and their high halves. Twice, it changes nothing.
#[inline(always)]
fn regroup(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    neon!([cast(vzip1q_s64(cast(a), cast(b))), cast(vzip2q_s64(cast(a), cast(b)))])
}

impl Floats for F {
    #[inline(always)]
    fn mul_add(self, a: F, b: F) -> F {
        F(four!(i => vfmaq_f32(b.0[i], self.0[i], a.0[i])))
    }
    #[inline(always)]
    fn max(self, other: F) -> F {
        F(four!(i => vbslq_f32(vcgtq_f32(self.0[i], other.0[i]), self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn min(self, other: F) -> F {
        F(four!(i => vbslq_f32(vcltq_f32(self.0[i], other.0[i]), self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn max_abs(self, other: F) -> F {
        F(four!(i => vmaxq_f32(vabsq_f32(self.0[i]), vabsq_f32(other.0[i]))))
    }
    #[inline(always)]
    fn round(self) -> F {
        F(four!(i => vrndnq_f32(self.0[i])))
    }
    #[inline(always)]
    fn pow2(self) -> F {
        F(four!(i => cast(vshlq_n_s32::<23>(vaddq_s32(vcvtnq_s32_f32(self.0[i]), vdupq_n_s32(127))))))
    }
    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        let x: [f32; 4] = cast(neon!(vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d))));
        (x[0] + x[2]) + (x[1] + x[3])
    }
    #[inline(always)]
    fn greatest(self) -> f32 {
        let [a, b, c, d] = self.0;
        neon!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, c), vmaxq_f32(b, d))))
    }
    #[inline(always)]
    fn greatest_abs(self) -> f32 {
        self.greatest()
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
    fn to_i8(self, next: F) -> ([i8; 32], [[i16; 2]; 2]) {
        let words: [int16x8_t; 4] = cast([self.to_i16(), next.to_i16()]);
        let bytes: [int8x16_t; 2] = cast(four!(i => vqmovn_s16(words[i])));
        neon!({
            // Pairs of 16-bit sums, added as one number each half.
            let (first, second) = (vpaddlq_s8(bytes[0]), vpaddlq_s8(bytes[1]));
            let both =
                vaddq_s16(cast(vuzp1q_s32(cast(first), cast(second))), cast(vuzp2q_s32(cast(first), cast(second))));
            let sums: [[i16; 2]; 4] =
                cast(vaddq_s16(cast(vuzp1q_s32(cast(both), cast(both))), cast(vuzp2q_s32(cast(both), cast(both)))));
            (cast(bytes), [sums[0], sums[1]])
        })
    }
}

impl Bytes for B {
    #[inline(always)]
    fn field(self, by: i32, mask: u8) -> B {
        B(four!(i => vandq_u8(vshlq_u8(self.0[i], vdupq_n_s8(-by as i8)), vdupq_n_u8(mask))))
    }
    #[inline(always)]
    fn or(self, other: B) -> B {
        B(four!(i => vorrq_u8(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn plus(self, other: B) -> B {
        B(four!(i => vaddq_u8(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> B {
        B(four!(i => vqtbl1q_u8(cast(*table), self.0[i])))
    }
    #[inline(always)]
    fn look_up_each(self, tables: &Quads) -> B {
        let tables: [uint8x16_t; 4] = cast(*tables);
        B(four!(i => vqtbl1q_u8(tables[i], self.0[i])))
    }
    #[inline(always)]
    fn interleave(self) -> B {
        let [a, b, c, d] = self.0;
        let pairs: [uint16x8_t; 4] = cast(neon!([vzip1q_u8(a, b), vzip1q_u8(c, d), vzip2q_u8(a, b), vzip2q_u8(c, d)]));
        let [a, b, c, d] = pairs;
        B(cast(neon!([vzip1q_u16(a, b), vzip2q_u16(a, b), vzip1q_u16(c, d), vzip2q_u16(c, d)])))
    }
    #[inline(always)]
    fn to_array(self) -> Quads {
        cast(self.0)
    }
}

impl<const MATRICES: bool> Simd for Neon<MATRICES> {
    type F = F;
    type B = B;
    type Sums = [int32x4_t; 4];
    const WIDE_SUMS: bool = true;
    const SIGNED_CODES: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn with_dots<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_matrices<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        neon!(if MATRICES { with_matrices(kernel) } else { with_dots(kernel) })
    }
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch is a hint that never faults, whatever the address.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) };
    }
    #[inline(always)]
    fn splat(self, x: f32) -> F {
        F([neon!(vdupq_n_f32(x)); 4])
    }
    #[inline(always)]
    fn load(self, x: &Lanes) -> F {
        F(cast(*x))
    }
    #[inline(always)]
    fn load_f16(self, x: &[half::f16; LANES]) -> F {
        let x: [uint16x4_t; 4] = cast(*x);
        F(four!(i => {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) x[i], options(pure, nomem, nostack, preserves_flags));
            wide
        }))
    }
    #[inline(always)]
    fn load_bf16(self, x: &[half::bf16; LANES]) -> F {
        let x: [uint16x4_t; 4] = cast(*x);
        F(four!(i => cast(vshll_n_u16::<16>(x[i]))))
    }
    #[inline(always)]
    fn load_i16(self, x: &[i16; LANES]) -> F {
        let x: [int16x4_t; 4] = cast(*x);
        F(four!(i => vcvtq_f32_s32(vmovl_s16(x[i]))))
    }
    #[inline(always)]
    fn load_i8(self, x: &[i8; LANES]) -> F {
        let [low, high]: [int8x8_t; 2] = cast(*x);
        self.load_i16(&cast(neon!([vmovl_s8(low), vmovl_s8(high)])))
    }
    #[inline(always)]
    fn load_bytes(self, x: &Quads) -> B {
        B(cast(*x))
    }
    #[inline(always)]
    fn start_sums(self, start: &[i16; 2]) -> Self::Sums {
        [neon!(vdupq_n_s32(cast(*start))); 4]
    }
    #[inline(always)]
    fn dot(self, sums: Self::Sums, codes: B, x: &[i8; 4]) -> Self::Sums {
        four!(i => sdot(sums[i], codes.0[i], cast(*x)))
    }
    #[inline(always)]
    fn finish_sums(self, sums: Self::Sums, factor: i16) -> F {
        F(four!(i => vcvtq_f32_s32(vmulq_n_s32(sums[i], factor.into()))))
    }
    #[inline(always)]
    fn add_nibble_sums(self, low: B, high: B, bias: i16) -> F {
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

    /// With matrices, each two vectors become eight registers of two lanes by eight columns.
    #[inline(always)]
    fn arrange(self, panel: &mut [Quads]) {
        for two in panel.as_chunks_mut::<2>().0.iter_mut().filter(|_| MATRICES) {
            let [a, b]: [[uint32x4_t; 4]; 2] = cast(*two);
            *two = cast(four!(i => [vzip1q_u32(a[i], b[i]), vzip2q_u32(a[i], b[i])]));
        }
    }

    #[inline(always)]
    fn dot_panel<const ROWS: usize>(self, sums: &mut [Self::Sums; ROWS], panel: &[Quads; 4], x: [&[[i8; 4]; 4]; ROWS]) {
        if !MATRICES {
            return super::dot_each(self, sums, panel, x);
        }
        let codes: [[[uint8x16_t; 2]; 4]; 2] = cast(*panel);
        // A single row is paired with itself.
        for pair in 0..ROWS.div_ceil(2) {
            let (first, second) = (2 * pair, (2 * pair + 1).min(ROWS - 1));
            let x: [int8x16_t; 2] = cast(regroup(cast(*x[first]), cast(*x[second])));
            for i in 0..4 {
                let [mut low, mut high] = regroup(sums[first][i], sums[second][i]);
                for k in 0..2 {
                    (low, high) = neon!((smmla(low, x[k], codes[k][i][0]), smmla(high, x[k], codes[k][i][1])));
                }
                [sums[first][i], sums[second][i]] = regroup(low, high);
            }
        }
    }
}
