//! AVX-512 VBMI, which looks up 64 bytes in a table of 128 with one instruction. Only the decoder of grids uses it.
//! Intel's processors have it from Ice Lake on, and AMD's from Zen 4.

use super::Avx512;

/// The proof that this CPU has AVX-512 VBMI.
#[derive(Clone, Copy, Debug)]
pub struct Vbmi(Avx512);

impl Vbmi {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vbmi")).map(Self)
    }

    #[inline(always)]
    pub fn avx512(self) -> Avx512 {
        self.0
    }
}
