//! `lowbeam._native`, the extension module that `python/lowbeam` builds its interface on. Options arrive, and answers
//! leave, as JSON. `python/lowbeam/_native.pyi` declares its types, and must follow any change here.

mod cluster;
mod distill;
mod errors;
mod generation;
mod model;
mod options;
mod waiting;

use pyo3::prelude::*;
use std::ffi::OsString;

/// Runs the `lowbeam` command, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| lowbeam_cli::main(arguments))
}

/// The environment variables that the command wants set before it runs, with their values.
#[pyfunction]
fn environment() -> Vec<(&'static str, &'static str)> {
    lowbeam_cli::environment()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{environment, generation::Generation, main, model::Model, waiting::woken_keys};

    #[pymodule_export]
    use super::cluster::{
        Records, Refusal, Server, ServerSettings, affinity_key, join_metrics, queue_full_refusal, replica_lost_event,
        replica_lost_refusal, site_refusal,
    };

    #[pymodule_export]
    use super::distill::{Distillation, Plane, read_text};

    #[pymodule_export]
    const BODY_BYTES: usize = lowbeam_server::relay::BODY_BYTES;
    #[pymodule_export]
    const IMAGE_BYTES: usize = lowbeam::Image::MAX_BYTES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
