//! AVX2 with FMA and F16C: a vector is two 256-bit registers.

use super::{Bytes, Floats, LANES, Lanes, Pair, Pairs, Quads, Simd};
use bytemuck::cast;
use std::arch::x86_64::*;

/// The proof that this CPU has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

/// Sixteen floats.
#[derive(Clone, Copy)]
pub struct YmmFloats([__m256; 2]);

/// Sixty-four bytes, or the sums of a dot product.
#[derive(Clone, Copy)]
pub struct YmmInts(pub(super) [__m256i; 2]);

/// Uses intrinsics that touch no memory.
macro_rules! avx2 {
    ($body:expr) => {
        // SAFETY: this is a method of `Avx2` or of a vector made through it, so the CPU has the instructions.
        unsafe { $body }
    };
}

/// Evaluates an expression for each of the two registers.
macro_rules! both {
    ($i:ident => $body:expr) => {
        avx2!([
            {
                let $i = 0;
                $body
            },
            {
                let $i = 1;
                $body
            }
        ])
    };
}

/// Implements an arithmetic operator lane by lane.
macro_rules! impl_operator {
    ($trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for YmmFloats {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(both!(i => $intrinsic(self.0[i], other.0[i])))
            }
        }
    };
}
impl_operator!(Add, add, _mm256_add_ps);
impl_operator!(Sub, sub, _mm256_sub_ps);
impl_operator!(Mul, mul, _mm256_mul_ps);
impl_operator!(Div, div, _mm256_div_ps);

/// Folds 16 lanes into one by halves.
macro_rules! fold {
    ($vector:expr, $combine:expr) => {
        avx2!({
            let x = $combine($vector.0[0], $vector.0[1]);
            let x = $combine(x, _mm256_permute2f128_ps::<1>(x, x));
            let x = $combine(x, _mm256_permute_ps::<0b01_00_11_10>(x));
            _mm256_cvtss_f32($combine(x, _mm256_permute_ps::<0b10_11_00_01>(x)))
        })
    };
}

/// The greater of two magnitudes, which order as their bits do, with NaN above infinity.
#[inline]
#[target_feature(enable = "avx2")]
fn max_bits(a: __m256, b: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
}

impl Floats for YmmFloats {
    #[inline(always)]
    fn mul_add(self, a: Self, b: Self) -> Self {
        Self(both!(i => _mm256_fmadd_ps(self.0[i], a.0[i], b.0[i])))
    }
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(both!(i => _mm256_max_ps(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(both!(i => _mm256_min_ps(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn max_abs(self, other: Self) -> Self {
        let sign = avx2!(_mm256_set1_ps(-0.0));
        Self(both!(i => max_bits(_mm256_andnot_ps(sign, self.0[i]), _mm256_andnot_ps(sign, other.0[i]))))
    }
    #[inline(always)]
    fn round(self) -> Self {
        Self(both!(i => _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0[i])))
    }
    #[inline(always)]
    fn pow2(self) -> Self {
        let biased = both!(i => _mm256_add_epi32(_mm256_cvtps_epi32(self.0[i]), _mm256_set1_epi32(127)));
        Self(both!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased[i]))))
    }
    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        fold!(self, _mm256_add_ps)
    }
    #[inline(always)]
    fn reduce_max(self) -> f32 {
        fold!(self, _mm256_max_ps)
    }
    #[inline(always)]
    fn reduce_max_abs(self) -> f32 {
        fold!(self, max_bits)
    }
    #[inline(always)]
    fn to_array(self) -> Lanes {
        cast(self.0)
    }
    #[inline(always)]
    fn to_i16(self) -> [i16; LANES] {
        let [a, b] = both!(i => _mm256_cvtps_epi32(self.0[i]));
        cast(avx2!(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(a, b))))
    }
    #[inline(always)]
    fn to_i8(self, next: Self) -> ([i8; 32], [[i16; 2]; 2]) {
        let [a, b] = both!(i => _mm256_cvtps_epi32(self.0[i]));
        let [c, d] = both!(i => _mm256_cvtps_epi32(next.0[i]));
        avx2!({
            // Packing works within each half of a register, so the quads must be put back in order.
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let bytes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
            let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<0b01_00_11_10>(sums));
            let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<0b10_11_00_01>(sums));
            (cast(bytes), cast([_mm256_extract_epi32::<0>(sums), _mm256_extract_epi32::<4>(sums)]))
        })
    }
}

impl Bytes for YmmInts {
    #[inline(always)]
    fn shift_and_mask(self, shift: i32, mask: u8) -> Self {
        self.shift_and_mask_u16(shift, u16::from_le_bytes([mask; 2]))
    }
    #[inline(always)]
    fn shift_and_mask_u16(self, shift: i32, mask: u16) -> Self {
        let count = avx2!(_mm_cvtsi32_si128(shift.abs()));
        let moved =
            both!(i => if shift < 0 { _mm256_sll_epi16(self.0[i], count) } else { _mm256_srl_epi16(self.0[i], count) });
        Self(both!(i => _mm256_and_si256(moved[i], _mm256_set1_epi16(mask as i16))))
    }
    #[inline(always)]
    fn deinterleave_words(self, next: Self) -> [Self; 2] {
        // A shuffle works within each half of a register, so its result's quarters must be put in order.
        const IN_ORDER: i32 = 0b11_01_10_00;
        let words: [[__m256; 2]; 2] = cast([self.0, next.0]);
        let even = both!(i => _mm256_shuffle_ps::<0b10_00_10_00>(words[i][0], words[i][1]));
        let odd = both!(i => _mm256_shuffle_ps::<0b11_01_11_01>(words[i][0], words[i][1]));
        [
            Self(both!(i => _mm256_permute4x64_epi64::<IN_ORDER>(cast(even[i])))),
            Self(both!(i => _mm256_permute4x64_epi64::<IN_ORDER>(cast(odd[i])))),
        ]
    }
    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self(both!(i => _mm256_and_si256(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(both!(i => _mm256_or_si256(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        Self(both!(i => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), self.0[i])))
    }
    #[inline(always)]
    fn wrapping_add(self, other: Self) -> Self {
        Self(both!(i => _mm256_add_epi8(self.0[i], other.0[i])))
    }
    #[inline(always)]
    fn look_up_each(self, tables: &Quads) -> Self {
        let tables: [__m256i; 2] = cast(*tables);
        Self(both!(i => _mm256_shuffle_epi8(tables[i], self.0[i])))
    }
    #[inline(always)]
    fn interleave(self) -> Self {
        const TRANSPOSE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        // First each half of a register gets the 4 × 4 bytes of its four lanes, which are then transposed.
        let [a, b] = both!(i => _mm256_permutevar8x32_epi32(self.0[i], _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7)));
        let squares = avx2!([_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)]);
        Self(both!(i => _mm256_shuffle_epi8(squares[i], cast([TRANSPOSE; 2]))))
    }
    #[inline(always)]
    fn to_array(self) -> Quads {
        cast(self.0)
    }
}

/// Hides a value from the optimiser, which would otherwise turn a chain of sums into a tree that spills registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut x: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) x, options(nomem, nostack, preserves_flags)) };
    x
}

impl Simd for Avx2 {
    type F = YmmFloats;
    type B = YmmInts;
    type Sums = YmmInts;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx2!(enabled(kernel))
    }
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // This goes to L2, which can wait for more lines at once than L1.
        // SAFETY: a prefetch is a hint that never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
    #[inline(always)]
    fn splat(self, x: f32) -> YmmFloats {
        YmmFloats([avx2!(_mm256_set1_ps(x)); 2])
    }
    #[inline(always)]
    fn load(self, x: &Lanes) -> YmmFloats {
        YmmFloats(cast(*x))
    }
    #[inline(always)]
    fn load_f16(self, x: &[half::f16; LANES]) -> YmmFloats {
        let x: [__m128i; 2] = cast(*x);
        YmmFloats(both!(i => _mm256_cvtph_ps(x[i])))
    }
    #[inline(always)]
    fn load_bf16(self, x: &[half::bf16; LANES]) -> YmmFloats {
        let x: [__m128i; 2] = cast(*x);
        YmmFloats(both!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(x[i])))))
    }
    #[inline(always)]
    fn load_i16(self, x: &[i16; LANES]) -> YmmFloats {
        let x: [__m128i; 2] = cast(*x);
        YmmFloats(both!(i => _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(x[i]))))
    }
    #[inline(always)]
    fn pair_up(self, first: &[i16; LANES], second: &[i16; LANES]) -> Pairs {
        // Unpacking works within each half of a register, so the halves are put back in order.
        cast(avx2!({
            let low = _mm256_unpacklo_epi16(cast(*first), cast(*second));
            let high = _mm256_unpackhi_epi16(cast(*first), cast(*second));
            [_mm256_permute2x128_si256::<0x20>(low, high), _mm256_permute2x128_si256::<0x31>(low, high)]
        }))
    }
    #[inline(always)]
    fn dot_pairs<const ROWS: usize>(self, mut x: [&[Pair]; ROWS], weights: &[Pairs]) -> [YmmFloats; ROWS] {
        for x in &mut x {
            *x = &x[..weights.len()];
        }
        let mut sums = [[avx2!(_mm256_setzero_si256()); 2]; ROWS];
        for (index, pairs) in weights.iter().enumerate() {
            let pairs: [__m256i; 2] = cast(*pairs);
            for row in 0..ROWS {
                // SAFETY: each row has been cut to the length of `weights`.
                let pair: i32 = cast(unsafe { *x[row].get_unchecked(index) });
                let pair = avx2!(_mm256_set1_epi32(pair));
                sums[row] = both!(i => _mm256_add_epi32(sums[row][i], _mm256_madd_epi16(pairs[i], pair)));
            }
        }
        let mut results = [self.splat(0.0); ROWS];
        for row in 0..ROWS {
            results[row] = YmmFloats(both!(i => _mm256_cvtepi32_ps(sums[row][i])));
        }
        results
    }
    #[inline(always)]
    fn load_i8(self, x: &[i8; LANES]) -> YmmFloats {
        let x: [i64; 2] = cast(*x);
        YmmFloats(both!(i => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(x[i])))))
    }
    #[inline(always)]
    fn load_bytes(self, x: &Quads) -> YmmInts {
        YmmInts(cast(*x))
    }
    #[inline(always)]
    fn start_sums(self, start: &[i16; 2]) -> YmmInts {
        YmmInts([avx2!(_mm256_set1_epi32(cast(*start))); 2])
    }
    #[inline(always)]
    fn dot(self, sums: YmmInts, codes: YmmInts, x: &[i8; 4]) -> YmmInts {
        // Codes below 128 keep `maddubs` from saturating.
        let x = avx2!(_mm256_set1_epi32(cast(*x)));
        YmmInts(both!(i => pin(_mm256_add_epi16(sums.0[i], _mm256_maddubs_epi16(codes.0[i], x)))))
    }
    #[inline(always)]
    fn dot_i16(self, sums: YmmInts, codes: YmmInts, x: &[[i16; 2]; 4]) -> YmmInts {
        let x = avx2!(_mm256_broadcastsi128_si256(cast(*x)));
        YmmInts(both!(i => pin(_mm256_add_epi32(sums.0[i], _mm256_madd_epi16(codes.0[i], x)))))
    }
    #[inline(always)]
    fn finish_sums(self, sums: YmmInts, factor: i16) -> YmmFloats {
        YmmFloats(both!(i => _mm256_cvtepi32_ps(_mm256_madd_epi16(sums.0[i], _mm256_set1_epi16(factor)))))
    }
    #[inline(always)]
    fn dot_widened(self, sums: YmmInts, codes: YmmInts, x: &[i8; 4]) -> YmmInts {
        let x = avx2!(_mm256_set1_epi32(cast(*x)));
        let products = both!(i => _mm256_madd_epi16(_mm256_maddubs_epi16(codes.0[i], x), _mm256_set1_epi16(1)));
        YmmInts(both!(i => pin(_mm256_add_epi32(sums.0[i], products[i]))))
    }
    #[inline(always)]
    fn finish_widened_sums(self, sums: YmmInts) -> YmmFloats {
        YmmFloats(both!(i => _mm256_cvtepi32_ps(sums.0[i])))
    }
    #[inline(always)]
    fn add_nibble_sums(self, low: YmmInts, high: YmmInts, bias: i16) -> YmmFloats {
        self.load_i16(&cast(avx2!({
            let low = _mm256_add_epi8(low.0[0], low.0[1]);
            let high = _mm256_add_epi8(high.0[0], high.0[1]);
            let weights = _mm256_set1_epi16(16 << 8 | 1);
            // `a` has two partial sums for each of lanes 0 to 7, and `b` for each of lanes 8 to 15.
            let a = _mm256_maddubs_epi16(_mm256_unpacklo_epi8(low, high), weights);
            let b = _mm256_maddubs_epi16(_mm256_unpackhi_epi8(low, high), weights);
            let sums = _mm256_add_epi16(_mm256_blend_epi32::<0xF0>(a, b), _mm256_permute2x128_si256::<0x21>(a, b));
            _mm256_sub_epi16(sums, _mm256_set1_epi16(bias))
        })))
    }
}
