//! The CPU back end. Internal to lowbeam.
//!
//! Kernels are written once, over the 16-lane vectors of `simd::Simd`, and compiled for each instruction set. Every
//! sum has one order, whatever the batch and the number of threads. The two exceptions, the chunked delta rule and AMX,
//! are turned off by [`Options::deterministic`]. So are the 16-bit matmuls of vision towers, which not every CPU has.
//!
//! From the top down: `executor` runs a step stage by stage, `ops` cuts each stage into tasks for the `threads`,
//! `weights`, `gemm` and `int16` have the matmul kernels, and `simd` has the vector instructions. The `offload` crate
//! builds its own kernel from those, `math` and the threads.

// Kernels index several register arrays with one counter, which must stay a plain loop to be unrolled.
#![allow(clippy::needless_range_loop)]

mod bandwidth;
mod executor;
mod gemm;
mod int16;
mod isa;
pub mod math;
mod memory;
mod ops;
mod prefetch;
mod process;
pub mod simd;
mod threads;
mod weights;

pub use isa::Isa;
pub use memory::{Region, SharedSlice};
pub use prefetch::{PREFETCH_BYTES, Prefetcher};
pub use threads::{Pool, SharedPool};

use executor::CpuExecutor;
use isa::MatmulExtensions;
use lowbeam_codec::Matrix;
use lowbeam_plan::{Backend, Capacity, Executor, MatmulPrecision, Op, Plan, Remedy, Result, RowCosts, ensure};
use simd::amx::Amx;

/// More threads than any machine has cores.
pub const MAX_THREADS: usize = 1024;

/// The settings of a [`Cpu`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// By default, there is one for each physical performance core that the affinity mask and the cgroup's quota allow.
    /// All executors of a process that have the same count share their threads, and take turns a step at a time.
    pub threads: Option<usize>,
    /// Makes a row's bits depend on neither its batch nor its chunk.
    pub deterministic: bool,
    /// By default, the fastest that this CPU runs.
    pub isa: Option<Isa>,
    /// Runs the AMX code on a software model of the unit, so that any CPU can test it.
    pub emulate_amx: bool,
}

/// The CPU as a [`Backend`]. It holds only settings: threads start when a plan is compiled.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    threads: usize,
    deterministic: bool,
    isa: Isa,
    extensions: MatmulExtensions,
}

impl Cpu {
    /// Checks the options against this machine, and fills in their defaults.
    pub fn new(options: Options) -> Result<Self> {
        let threads = options.threads.unwrap_or_else(|| threads::default_threads().min(MAX_THREADS));
        ensure!((1..=MAX_THREADS).contains(&threads), "cannot use {threads} threads: choose 1 to {MAX_THREADS}");

        let isa = choose_isa(options)?;
        let mut extensions = MatmulExtensions::of(isa);
        if options.emulate_amx {
            extensions.amx.get_or_insert(Amx::EMULATED);
        }
        Ok(Self { threads, deterministic: options.deterministic, isa, extensions })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.threads
    }
}

/// The instruction set that the options ask for, or else the fastest that they allow.
fn choose_isa(options: Options) -> Result<Isa> {
    let mut available = Isa::available();
    if options.deterministic {
        ensure!(
            options.isa != Some(Isa::Amx),
            [Remedy::Advice("use avx512"), Remedy::AllowNondeterminism],
            "AMX gives prompts other bits than decoding has"
        );
        available.retain(|&isa| isa != Isa::Amx);
    }
    let fastest = available[0];
    let isa = options.isa.unwrap_or(fastest);
    ensure!(available.contains(&isa), "this CPU does not run {isa} kernels: use {fastest}");
    Ok(isa)
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        format!("cpu ({} kernels, {} thread{plural})", self.isa, self.threads)
    }

    fn preferred_rows(&self) -> usize {
        256
    }

    fn interleaved_rows(&self) -> usize {
        6
    }

    fn row_costs(&self) -> RowCosts {
        let per_row = if matches!(self.isa, Isa::Amx | Isa::Avx512) { 0.12 } else { 0.2 };
        RowCosts { fixed: 0.0, per_row }
    }

    fn matmul_precision(&self) -> MatmulPrecision {
        if self.extensions.amx.is_some() { MatmulPrecision::Bf16 } else { MatmulPrecision::Exact }
    }

    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        weights::PackedMatrix::tile_bytes_of(matrix, self.extensions).unwrap_or_else(|| matrix.stored_bytes())
    }

    fn can_leave_in_file(&self, matrix: &Matrix) -> bool {
        matrix.opens_in_place() && matrix.has_plain_rows()
    }

    fn compile(&self, plan: &Plan, capacity: Capacity) -> Result<Box<dyn Executor>> {
        // A vision tower is an encoder without tokens. It spends all its time in large matmuls.
        let is_tower = plan.is_bidirectional() && !plan.nodes().iter().any(|node| matches!(node.op, Op::Embed { .. }));
        let mut cpu = *self;
        cpu.extensions.int16 = is_tower && !self.deterministic && matches!(self.isa, Isa::Avx2 | Isa::AvxVnni);
        with_simd!(self.isa, simd => Ok(Box::new(CpuExecutor::new(simd, &cpu, plan, capacity)?)))
    }
}
