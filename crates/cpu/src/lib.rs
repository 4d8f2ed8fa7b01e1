//! The CPU back end. Internal to lowbeam.
//!
//! Kernels are written once, over the 16-lane vectors of [`simd::Simd`], and compiled for each instruction set. Every
//! sum has one order, whatever the batch and the number of threads; the two exceptions, the chunked delta rule and AMX, are
//! turned off by [`Options::deterministic`].

// Kernels index several register arrays with one counter, which must stay a plain loop to be unrolled.
#![allow(clippy::needless_range_loop)]

mod bandwidth;
mod executor;
mod gemm;
mod isa;
mod math;
mod memory;
mod ops;
mod pool;
mod simd;
mod weights;

pub use isa::Isa;

use executor::Machine;
use lowbeam_plan::{Backend, Capacity, Executor, MatmulPrecision, Plan, Remedy, Result, RowCosts, ensure};
use simd::amx::Amx;

/// More threads than any machine has cores.
pub const MAX_THREADS: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// By default, the cores that affinity and the cgroup's quota allow.
    pub threads: Option<usize>,
    /// A row's bits then depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// By default, the fastest that this CPU runs.
    pub isa: Option<Isa>,
    /// Takes AMX's way with a model of the unit, to test it on any CPU.
    pub emulate_amx: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    threads: usize,
    deterministic: bool,
    isa: Isa,
    amx: Option<Amx>,
}

/// Evaluates `$body` with `$s` bound to the token of an instruction set that `Cpu::new` found available.
macro_rules! with_simd {
    ($isa:expr, $s:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx | Isa::Avx512 => {
                let $s = simd::Avx512::detect().expect("checked by Cpu::new");
                $body
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => {
                let $s = simd::Avx2::detect().expect("checked by Cpu::new");
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Isa::I8mm => {
                let $s = simd::Neon::<true>::detect().expect("checked by Cpu::new");
                $body
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => {
                let $s = simd::Neon::<false>::detect().expect("checked by Cpu::new");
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
        let (deterministic, mut available) = (options.deterministic, Isa::available());
        let refused = deterministic && options.isa == Some(Isa::Amx);
        ensure!(
            !refused,
            [Remedy::Advice("use avx512"), Remedy::AllowNondeterminism],
            "AMX gives prompts other bits than decoding has"
        );
        available.retain(|&isa| isa != Isa::Amx || !deterministic);
        let isa = options.isa.unwrap_or(available[0]);
        ensure!(available.contains(&isa), "this CPU does not run {isa} kernels: use {}", available[0]);
        let amx = if isa == Isa::Amx { Amx::detect() } else { options.emulate_amx.then_some(Amx::EMULATED) };
        Ok(Self { threads, deterministic, isa, amx })
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        format!("cpu ({} kernels, {} thread{})", self.isa, self.threads, if self.threads == 1 { "" } else { "s" })
    }

    fn preferred_rows(&self) -> usize {
        256
    }

    fn interleaved_rows(&self) -> usize {
        6
    }

    fn row_costs(&self) -> RowCosts {
        RowCosts { fixed: 0.0, per_row: if matches!(self.isa, Isa::Amx | Isa::Avx512) { 0.12 } else { 0.2 } }
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        if self.amx.is_some() { MatmulPrecision::Bf16 } else { MatmulPrecision::Exact }
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        with_simd!(self.isa, s => Ok(Box::new(Machine::new(s, self, plan, capacity)?)))
    }
}
