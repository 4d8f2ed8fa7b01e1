//! `lowbeam._native`: what `python/lowbeam` builds its interface on. Options arrive, and answers leave, as JSON.

mod generation;
mod model;
mod options;
mod replica;
mod waiting;

use pyo3::prelude::*;
use std::ffi::OsString;

/// Raises the class of `lowbeam.errors` that has the kind's name.
fn raise(kind: lowbeam::ErrorKind, message: impl ToString) -> PyErr {
    Python::attach(|py| {
        let error = py
            .import("lowbeam.errors")
            .and_then(|errors| errors.call_method1("_make", (format!("{kind:?}"), message.to_string())));
        error.map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn raised(error: lowbeam::Error) -> PyErr {
    raise(error.kind(), error)
}

/// Runs the command, and returns its exit code.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| lowbeam_cli::main(arguments))
}

#[pyfunction]
fn environment() -> Vec<(&'static str, &'static str)> {
    lowbeam_cli::environment()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{environment, generation::Generation, main, model::Model, waiting::woken};

    #[pymodule_export]
    use super::replica::{Records, Server, conversation, failure_event, failure_reply, join_metrics, server_settings};

    #[pymodule_export]
    const BODY_BYTES: usize = lowbeam_server::relay::BODY_BYTES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
