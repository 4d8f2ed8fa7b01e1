//! The CPU back end against the reference, and its use of threads.

mod attention;
mod conformance;
#[path = "../../../../tests/skip.rs"]
mod skip;
mod threads;
mod tiny_attention;

use lowbeam_cpu::{Cpu, Isa, Options};

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu::new(Options { threads: Some(threads), isa: Some(isa), ..Options::default() }).unwrap()
}

fn fastest_isa() -> Isa {
    Isa::available()[0]
}
