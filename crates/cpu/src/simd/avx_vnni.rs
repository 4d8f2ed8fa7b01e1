//! AVX-VNNI: AVX2 with a dot product of bytes in one instruction, as in Intel's Core processors from the 12th
//! generation on. Its bits are AVX2's.
//!
//! Only the integer matmul kernels gain by it, so only they are compiled for it. See `with_integer_simd`.
//!
//! AVX-512 VNNI has the same 256-bit `vpdpbusd` in another encoding (EVEX, where this has VEX). The crate's unit tests
//! take that one, so that CPUs with AVX-512 can test this file. The integration tests take the real one.

use super::avx2::{YmmFloats, YmmInts};
use super::{Avx2, LANES, Lanes, Quads, Simd};
use bytemuck::cast;
use std::arch::x86_64::*;

#[cfg(not(test))]
use _mm256_dpbusd_avx_epi32 as dpbusd;
#[cfg(test)]
use _mm256_dpbusd_epi32 as dpbusd;

/// The proof that this CPU has AVX-VNNI. All but the dot product is left to AVX2.
#[derive(Clone, Copy, Debug)]
pub struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn detect() -> Option<Self> {
        let found = if cfg!(test) { super::Avx512::detect().is_some() } else { is_x86_feature_detected!("avxvnni") };
        Avx2::detect().filter(|_| found).map(Self)
    }
}

/// Uses intrinsics that touch no memory.
macro_rules! avx_vnni {
    ($body:expr) => {
        // SAFETY: this is a method of `AvxVnni`, so the CPU has the instructions.
        unsafe { $body }
    };
}

impl Simd for AvxVnni {
    type F = YmmFloats;
    type B = YmmInts;
    type Sums = [__m256i; 2];
    const WIDE_SUMS: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[cfg_attr(not(test), target_feature(enable = "avx2,fma,f16c,avxvnni"))]
        #[cfg_attr(test, target_feature(enable = "avx2,fma,f16c,avx512vl,avx512vnni"))]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx_vnni!(enabled(kernel))
    }
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address)
    }
    #[inline(always)]
    fn splat(self, x: f32) -> YmmFloats {
        self.0.splat(x)
    }
    #[inline(always)]
    fn load(self, x: &Lanes) -> YmmFloats {
        self.0.load(x)
    }
    #[inline(always)]
    fn load_f16(self, x: &[half::f16; LANES]) -> YmmFloats {
        self.0.load_f16(x)
    }
    #[inline(always)]
    fn load_bf16(self, x: &[half::bf16; LANES]) -> YmmFloats {
        self.0.load_bf16(x)
    }
    #[inline(always)]
    fn load_i16(self, x: &[i16; LANES]) -> YmmFloats {
        self.0.load_i16(x)
    }
    #[inline(always)]
    fn load_i8(self, x: &[i8; LANES]) -> YmmFloats {
        self.0.load_i8(x)
    }
    #[inline(always)]
    fn load_bytes(self, x: &Quads) -> YmmInts {
        self.0.load_bytes(x)
    }
    #[inline(always)]
    fn start_sums(self, start: &[i16; 2]) -> Self::Sums {
        [avx_vnni!(_mm256_set1_epi32(cast(*start))); 2]
    }
    #[inline(always)]
    fn dot(self, sums: Self::Sums, codes: YmmInts, x: &[i8; 4]) -> Self::Sums {
        avx_vnni!({
            let x = _mm256_set1_epi32(cast(*x));
            [dpbusd(sums[0], codes.0[0], x), dpbusd(sums[1], codes.0[1], x)]
        })
    }
    #[inline(always)]
    fn dot_i16(self, sums: Self::Sums, codes: YmmInts, x: &[[i16; 2]; 4]) -> Self::Sums {
        self.0.dot_i16(YmmInts(sums), codes, x).0
    }
    #[inline(always)]
    fn finish_sums(self, sums: Self::Sums, factor: i16) -> YmmFloats {
        self.load(&cast(avx_vnni!({
            let factor = _mm256_set1_epi32(factor.into());
            let first = _mm256_cvtepi32_ps(_mm256_mullo_epi32(sums[0], factor));
            let second = _mm256_cvtepi32_ps(_mm256_mullo_epi32(sums[1], factor));
            [first, second]
        })))
    }
    #[inline(always)]
    fn add_nibble_sums(self, low: YmmInts, high: YmmInts, bias: i16) -> YmmFloats {
        self.0.add_nibble_sums(low, high, bias)
    }
}
