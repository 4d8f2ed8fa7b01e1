//! The instruction sets that there are kernels for.

use crate::simd;

/// The instructions that the CPU's kernels use. It parses from `amx`, `avx512`, `avx2`, `i8mm`, `neon` or `portable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// Intel's matrix unit for prompts, in bf16; and AVX-512 for the rest.
    Amx,
    /// With VNNI.
    Avx512,
    /// With FMA and F16C.
    Avx2,
    /// NEON with Arm's 8-bit matrix products.
    I8mm,
    /// With dot products.
    Neon,
    /// Those of any processor.
    Portable,
}

/// Fastest first, each with its name for users and its name in options.
const ALL: [(Isa, &str, &str); 6] = [
    (Isa::Amx, "AMX", "amx"),
    (Isa::Avx512, "AVX-512", "avx512"),
    (Isa::Avx2, "AVX2", "avx2"),
    (Isa::I8mm, "NEON i8mm", "i8mm"),
    (Isa::Neon, "NEON", "neon"),
    (Isa::Portable, "portable", "portable"),
];

impl Isa {
    /// The instruction sets that this CPU runs, fastest first.
    pub fn available() -> Vec<Isa> {
        ALL.into_iter().map(|(isa, ..)| isa).filter(|isa| isa.is_available()).collect()
    }

    fn is_available(self) -> bool {
        match self {
            Isa::Amx => simd::amx::Amx::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => simd::Avx512::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => simd::Avx2::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Isa::I8mm => simd::Neon::<true>::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => simd::Neon::<false>::detect().is_some(),
            _ => self == Isa::Portable,
        }
    }
}

impl std::str::FromStr for Isa {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = ALL.into_iter().find(|(.., name)| text.replace('-', "").eq_ignore_ascii_case(name));
        let names = || ALL.map(|(.., name)| name).join(", ");
        found.map(|(isa, ..)| isa).ok_or_else(|| format!("{text:?} is no instruction set; use one of {}", names()))
    }
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        ALL.iter().filter(|(isa, ..)| isa == self).try_for_each(|(_, name, _)| f.write_str(name))
    }
}
