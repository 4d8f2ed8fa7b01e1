//! AVX-512 with VNNI: a vector is one register, and a dot product of bytes one instruction. Its bits are AVX2's.

use super::{Avx2, Bytes, Floats, LANES, Lanes, Quads, Simd};
use bytemuck::cast;
use std::arch::x86_64::*;

/// The proof that this CPU has AVX-512 with VNNI. What has no better form in 512 bits is left to AVX2.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| found).map(Self)
    }
}

/// Sixteen floats, with the token that reductions use.
#[derive(Clone, Copy)]
pub struct ZmmFloats(__m512, Avx2);

/// Sixty-four bytes, or the sums of a dot product.
#[derive(Clone, Copy)]
pub struct ZmmInts(__m512i);

/// Uses intrinsics that touch no memory.
macro_rules! avx512 {
    ($body:expr) => {
        // SAFETY: this is a method of `Avx512` or of a vector made through it, so the CPU has the instructions.
        unsafe { $body }
    };
}

/// Implements an arithmetic operator lane by lane.
macro_rules! impl_operator {
    ($trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for ZmmFloats {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(avx512!($intrinsic(self.0, other.0)), self.1)
            }
        }
    };
}
impl_operator!(Add, add, _mm512_add_ps);
impl_operator!(Sub, sub, _mm512_sub_ps);
impl_operator!(Mul, mul, _mm512_mul_ps);
impl_operator!(Div, div, _mm512_div_ps);

impl ZmmFloats {
    /// The same lanes in two 256-bit registers.
    #[inline(always)]
    fn to_avx2(self) -> <Avx2 as Simd>::F {
        self.1.load(&cast(self.0))
    }
}

impl Floats for ZmmFloats {
    #[inline(always)]
    fn mul_add(self, a: Self, b: Self) -> Self {
        Self(avx512!(_mm512_fmadd_ps(self.0, a.0, b.0)), self.1)
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(avx512!(_mm512_max_ps(self.0, other.0)), self.1)
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(avx512!(_mm512_min_ps(self.0, other.0)), self.1)
    }
    #[inline(always)]
    fn max_abs(self, other: Self) -> Self {
        Self(cast(avx512!(_mm512_max_epi32(cast(_mm512_abs_ps(self.0)), cast(_mm512_abs_ps(other.0))))), self.1)
    }
    #[inline(always)]
    fn round(self) -> Self {
        Self(avx512!(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0)), self.1)
    }
    #[inline(always)]
    fn pow2(self) -> Self {
        let biased = avx512!(_mm512_add_epi32(_mm512_cvtps_epi32(self.0), _mm512_set1_epi32(127)));
        Self(cast(avx512!(_mm512_slli_epi32::<23>(biased))), self.1)
    }
    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        self.to_avx2().reduce_sum()
    }
    #[inline(always)]
    fn reduce_max(self) -> f32 {
        self.to_avx2().reduce_max()
    }
    #[inline(always)]
    fn reduce_max_abs(self) -> f32 {
        self.to_avx2().reduce_max_abs()
    }
    #[inline(always)]
    fn to_array(self) -> Lanes {
        cast(self.0)
    }
    #[inline(always)]
    fn to_i16(self) -> [i16; LANES] {
        cast(avx512!(_mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(self.0))))
    }
    #[inline(always)]
    fn to_i8(self, next: Self) -> ([i8; 32], [[i16; 2]; 2]) {
        self.to_avx2().to_i8(next.to_avx2())
    }
}

impl Bytes for ZmmInts {
    #[inline(always)]
    fn shift_and_mask(self, shift: i32, mask: u8) -> Self {
        self.shift_and_mask_u16(shift, u16::from_le_bytes([mask; 2]))
    }
    #[inline(always)]
    fn shift_and_mask_u16(self, shift: i32, mask: u16) -> Self {
        Self(avx512!({
            let count = _mm_cvtsi32_si128(shift.abs());
            let moved = if shift < 0 { _mm512_sll_epi16(self.0, count) } else { _mm512_srl_epi16(self.0, count) };
            _mm512_and_si512(moved, _mm512_set1_epi16(mask as i16))
        }))
    }
    #[inline(always)]
    fn deinterleave_words(self, next: Self) -> [Self; 2] {
        avx512!({
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            [
                Self(_mm512_permutex2var_epi32(self.0, even, next.0)),
                Self(_mm512_permutex2var_epi32(self.0, odd, next.0)),
            ]
        })
    }
    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self(avx512!(_mm512_and_si512(self.0, other.0)))
    }
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(avx512!(_mm512_or_si512(self.0, other.0)))
    }
    #[inline(always)]
    fn wrapping_add(self, other: Self) -> Self {
        Self(avx512!(_mm512_add_epi8(self.0, other.0)))
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        Self(avx512!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), self.0)))
    }
    #[inline(always)]
    fn look_up_each(self, tables: &Quads) -> Self {
        Self(avx512!(_mm512_shuffle_epi8(cast(*tables), self.0)))
    }
    #[inline(always)]
    fn interleave(self) -> Self {
        // The same transposition of 4 × 4, first of words and then of the bytes in each quarter.
        const WORDS: [u32; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        const BYTES: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        Self(avx512!(_mm512_shuffle_epi8(_mm512_permutexvar_epi32(cast(WORDS), self.0), cast([BYTES; 4]))))
    }
    #[inline(always)]
    fn to_array(self) -> Quads {
        cast(self.0)
    }
}

impl Simd for Avx512 {
    type F = ZmmFloats;
    type B = ZmmInts;
    type Sums = ZmmInts;
    const WIDE_SUMS: bool = true;
    const MANY_REGISTERS: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx512!(enabled(kernel))
    }
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address)
    }
    #[inline(always)]
    fn splat(self, x: f32) -> ZmmFloats {
        ZmmFloats(avx512!(_mm512_set1_ps(x)), self.0)
    }
    #[inline(always)]
    fn load(self, x: &Lanes) -> ZmmFloats {
        ZmmFloats(cast(*x), self.0)
    }
    #[inline(always)]
    fn load_f16(self, x: &[half::f16; LANES]) -> ZmmFloats {
        ZmmFloats(avx512!(_mm512_cvtph_ps(cast(*x))), self.0)
    }
    #[inline(always)]
    fn load_bf16(self, x: &[half::bf16; LANES]) -> ZmmFloats {
        ZmmFloats(cast(avx512!(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*x))))), self.0)
    }
    #[inline(always)]
    fn load_i16(self, x: &[i16; LANES]) -> ZmmFloats {
        ZmmFloats(avx512!(_mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(cast(*x)))), self.0)
    }
    #[inline(always)]
    fn load_i8(self, x: &[i8; LANES]) -> ZmmFloats {
        ZmmFloats(avx512!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*x)))), self.0)
    }
    #[inline(always)]
    fn load_bytes(self, x: &Quads) -> ZmmInts {
        ZmmInts(cast(*x))
    }
    #[inline(always)]
    fn start_sums(self, start: &[i16; 2]) -> ZmmInts {
        ZmmInts(avx512!(_mm512_set1_epi32(cast(*start))))
    }
    #[inline(always)]
    fn dot(self, sums: ZmmInts, codes: ZmmInts, x: &[i8; 4]) -> ZmmInts {
        ZmmInts(avx512!(_mm512_dpbusd_epi32(sums.0, codes.0, _mm512_set1_epi32(cast(*x)))))
    }
    #[inline(always)]
    fn dot_i16(self, sums: ZmmInts, codes: ZmmInts, x: &[[i16; 2]; 4]) -> ZmmInts {
        ZmmInts(avx512!(_mm512_dpwssd_epi32(sums.0, codes.0, _mm512_broadcast_i32x4(cast(*x)))))
    }
    #[inline(always)]
    fn finish_sums(self, sums: ZmmInts, factor: i16) -> ZmmFloats {
        ZmmFloats(avx512!(_mm512_cvtepi32_ps(_mm512_mullo_epi32(sums.0, _mm512_set1_epi32(factor.into())))), self.0)
    }
    #[inline(always)]
    fn add_nibble_sums(self, low: ZmmInts, high: ZmmInts, bias: i16) -> ZmmFloats {
        let low = self.0.load_bytes(&cast(low.0));
        let high = self.0.load_bytes(&cast(high.0));
        self.load(&self.0.add_nibble_sums(low, high, bias).to_array())
    }
}
