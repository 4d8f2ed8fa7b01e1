//! The instruction sets that there are kernels for.

use crate::simd::{self, AvxVnni, Vbmi, amx::Amx};

/// The instructions that the CPU's kernels use. It parses from `amx`, `avx512`, `avxvnni`, `avx2`, `i8mm`, `neon` or
/// `portable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// Intel's matrix unit for prefill, in bf16, and AVX-512 for the rest.
    Amx,
    /// AVX-512 with VNNI.
    Avx512,
    /// AVX2 with 256-bit VNNI, which Intel's Core processors have from the 12th generation on.
    AvxVnni,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with Arm's 8-bit matmul instructions.
    I8mm,
    /// NEON with dot products.
    Neon,
    /// Plain Rust, which any processor runs.
    Portable,
}

const FASTEST_FIRST: [Isa; 7] = [Isa::Amx, Isa::Avx512, Isa::AvxVnni, Isa::Avx2, Isa::I8mm, Isa::Neon, Isa::Portable];

impl Isa {
    /// The instruction sets that this CPU runs, fastest first.
    pub fn available() -> Vec<Isa> {
        FASTEST_FIRST.into_iter().filter(|isa| isa.is_available()).collect()
    }

    fn is_available(self) -> bool {
        match self {
            Isa::Amx => Amx::detect().is_some(),
            Isa::AvxVnni => AvxVnni::detect().is_some(),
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

    /// The name that it is parsed from.
    fn option_name(self) -> &'static str {
        match self {
            Isa::Amx => "amx",
            Isa::Avx512 => "avx512",
            Isa::AvxVnni => "avxvnni",
            Isa::Avx2 => "avx2",
            Isa::I8mm => "i8mm",
            Isa::Neon => "neon",
            Isa::Portable => "portable",
        }
    }
}

impl std::str::FromStr for Isa {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.replace('-', "");
        let found = FASTEST_FIRST.into_iter().find(|isa| name.eq_ignore_ascii_case(isa.option_name()));
        found.ok_or_else(|| {
            let names = FASTEST_FIRST.map(Isa::option_name).join(", ");
            format!("{text:?} is no instruction set; use one of {names}")
        })
    }
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Isa::Amx => "AMX",
            Isa::Avx512 => "AVX-512",
            Isa::AvxVnni => "AVX-VNNI",
            Isa::Avx2 => "AVX2",
            Isa::I8mm => "NEON i8mm",
            Isa::Neon => "NEON",
            Isa::Portable => "portable",
        })
    }
}

/// The instructions that only matmuls use, beside those of the token that all other kernels are compiled for.
#[derive(Clone, Copy, Debug, Default)]
pub struct MatmulExtensions {
    pub amx: Option<Amx>,
    pub avx_vnni: Option<AvxVnni>,
    pub vbmi: Option<Vbmi>,
    /// Whether float weights and attention go through [16-bit integers](crate::int16).
    pub int16: bool,
}

impl MatmulExtensions {
    pub fn of(isa: Isa) -> Self {
        match isa {
            Isa::Amx => Self { amx: Amx::detect(), vbmi: Vbmi::detect(), ..Self::default() },
            Isa::Avx512 => Self { vbmi: Vbmi::detect(), ..Self::default() },
            Isa::AvxVnni => Self { avx_vnni: AvxVnni::detect(), ..Self::default() },
            _ => Self::default(),
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the token of an instruction set, which must be [available](Isa::available).
#[macro_export]
macro_rules! with_simd {
    ($isa:expr, $simd:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Amx | $crate::Isa::Avx512 => {
                let $simd = $crate::simd::Avx512::detect().expect("the instruction set is available");
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::AvxVnni | $crate::Isa::Avx2 => {
                let $simd = $crate::simd::Avx2::detect().expect("the instruction set is available");
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::I8mm => {
                let $simd = $crate::simd::Neon::<true>::detect().expect("the instruction set is available");
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon => {
                let $simd = $crate::simd::Neon::<false>::detect().expect("the instruction set is available");
                $body
            }
            _ => {
                let $simd = $crate::simd::Portable;
                $body
            }
        }
    };
}

/// Evaluates `$body` with the token in `$avx_vnni` in place of `$simd`, if there is one. That compiles the integer
/// kernels for AVX-VNNI, and spares a further copy of all others. Activations must be quantised and multiplied with the
/// same token, since their sums differ in form.
macro_rules! with_integer_simd {
    ($avx_vnni:expr, $simd:ident => $body:expr) => {
        match $avx_vnni {
            #[cfg(target_arch = "x86_64")]
            Some($simd) => $body,
            _ => $body,
        }
    };
}
pub(crate) use with_integer_simd;
