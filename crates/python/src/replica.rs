//! The server, and the relay's knowledge of it, for `lowbeam.cluster`.

use crate::raise;
use lowbeam::ErrorKind;
use lowbeam_cli::ServeArgs;
use lowbeam_server::{
    Running,
    relay::{self, Failure},
};
use pyo3::prelude::*;
use std::sync::Mutex;

fn parse(arguments: &[String]) -> PyResult<ServeArgs> {
    ServeArgs::for_replica(arguments).map_err(|error| raise(ErrorKind::InvalidOption, format!("{error:#}")))
}

/// Checks the arguments of `lowbeam serve`. Returns the API key, the sequences, the queue and the seconds to drain.
#[pyfunction]
pub fn server_settings(arguments: Vec<String>) -> PyResult<(Option<String>, usize, usize, u64)> {
    let args = parse(&arguments)?;
    let key = args.key().map_err(|error| raise(ErrorKind::InvalidOption, format!("{error:#}")))?;
    Ok((key, args.sequences, args.queue, args.drain))
}

/// Serves until it is dropped.
#[pyclass(frozen, module = "lowbeam._native")]
pub struct Server {
    _running: Mutex<Running>,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python, arguments: Vec<String>, key: Option<String>) -> PyResult<Self> {
        let args = parse(&arguments)?;
        let started = py.detach(|| args.start(key.as_deref()));
        let (running, address, _) = started.map_err(|error| raise(ErrorKind::Model, format!("{error:#}")))?;
        Ok(Self { _running: Mutex::new(running), port: address.port() })
    }
}

#[pyfunction]
pub fn conversation(body: &[u8]) -> Option<String> {
    relay::conversation(body)
}

#[pyfunction]
pub fn failure_reply(path: &str, full: bool) -> (u16, String) {
    if full { Failure::Full } else { Failure::Lost }.reply(path)
}

#[pyfunction]
pub fn failure_event(path: &str) -> Vec<u8> {
    Failure::Lost.event(path)
}

#[pyfunction]
pub fn join_metrics(pages: Vec<(String, String)>) -> String {
    relay::metrics(&pages)
}
