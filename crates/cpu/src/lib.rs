//! The CPU back end. Internal to lowbeam.
//!
//! Kernels are written once, over the 16-lane vectors of [`simd::Simd`], and compiled for each instruction set. Every
//! sum has one order, whatever the batch and the number of threads; the one exception, the chunked delta rule, is
//! turned off by [`Options::deterministic`].

// Kernels index several register arrays with one counter, which must stay a plain loop to be unrolled.
#![allow(clippy::needless_range_loop)]

mod bandwidth;
mod executor;
mod gemm;
mod math;
mod memory;
mod ops;
mod pool;
mod simd;
mod weights;

use executor::Machine;
use lowbeam_plan::{Backend, Capacity, Executor, Plan, Result, ensure};

/// More threads than any machine has cores.
pub const MAX_THREADS: usize = 1024;

/// The instructions that the CPU's kernels use. It parses from `avx512`, `avx2` or `portable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// With VNNI.
    Avx512,
    /// With FMA and F16C.
    Avx2,
    /// Those of any processor.
    Portable,
}

impl Isa {
    /// The instruction sets that this CPU runs, fastest first.
    pub fn available() -> Vec<Isa> {
        let mut found = vec![Isa::Portable];
        #[cfg(target_arch = "x86_64")]
        found.extend(simd::Avx2::detect().map(|_| Isa::Avx2));
        #[cfg(target_arch = "x86_64")]
        found.extend(simd::Avx512::detect().map(|_| Isa::Avx512));
        found.reverse();
        found
    }
}

impl std::str::FromStr for Isa {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text.to_ascii_lowercase().replace('-', "").as_str() {
            "avx512" => Ok(Self::Avx512),
            "avx2" => Ok(Self::Avx2),
            "portable" => Ok(Self::Portable),
            _ => Err(format!("{text:?} is no instruction set; use avx512, avx2 or portable")),
        }
    }
}

impl std::fmt::Display for Isa {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Isa::Avx512 => "AVX-512",
            Isa::Avx2 => "AVX2",
            Isa::Portable => "portable",
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// By default, the cores that affinity and the cgroup's quota allow.
    pub threads: Option<usize>,
    /// A row's bits then depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// By default, the fastest that this CPU runs.
    pub isa: Option<Isa>,
}

#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    threads: usize,
    deterministic: bool,
    isa: Isa,
}

/// Evaluates `$body` with `$s` bound to the token of an instruction set that `Cpu::new` found available.
macro_rules! with_simd {
    ($isa:expr, $s:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                let $s = simd::Avx512::detect().expect("checked by Cpu::new");
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => {
                let $s = simd::Avx2::detect().expect("checked by Cpu::new");
                $body
            }
            _ => {
                let $s = simd::Portable;
                $body
            }
        }
    };
}

impl Cpu {
    pub fn new(options: Options) -> Result<Self> {
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        let threads = options.threads.unwrap_or_else(cores);
        ensure!((1..=MAX_THREADS).contains(&threads), "cannot use {threads} threads: choose 1 to {MAX_THREADS}");
        let available = Isa::available();
        let isa = options.isa.unwrap_or(available[0]);
        ensure!(available.contains(&isa), "this CPU does not run {isa} kernels: use {}", available[0]);
        Ok(Self { threads, deterministic: options.deterministic, isa })
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        format!("cpu ({} kernels, {} thread{})", self.isa, self.threads, if self.threads == 1 { "" } else { "s" })
    }

    fn preferred_rows(&self) -> usize {
        256
    }

    fn row_costs(&self) -> [f32; 2] {
        [0.0, if self.isa == Isa::Avx512 { 0.12 } else { 0.2 }]
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        with_simd!(self.isa, s => Ok(Box::new(Machine::new(s, self, plan, capacity)?)))
    }
}
