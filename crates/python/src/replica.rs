//! The server, and the relay's knowledge of it, for `lowbeam.cluster`.

use crate::raise;
use lowbeam::ErrorKind;
use lowbeam_cli::{Log, ServeArgs};
use lowbeam_server::{
    MemoryStore, Running, Store,
    relay::{self, Failure},
};
use pyo3::{prelude::*, types::PyBytes};
use std::sync::{Arc, Mutex};

fn parse(arguments: &[String]) -> PyResult<ServeArgs> {
    ServeArgs::for_replica(arguments).map_err(|error| raise(ErrorKind::InvalidOption, format!("{error:#}")))
}

/// Checks the arguments of `lowbeam serve`. Returns the API keys, the sequences, the queue and the seconds to drain.
#[pyfunction]
pub fn server_settings(arguments: Vec<String>) -> PyResult<(Vec<String>, usize, usize, u64)> {
    let args = parse(&arguments)?;
    let keys = args.keys().map_err(|error| raise(ErrorKind::InvalidOption, format!("{error:#}")))?;
    Ok((keys, args.sequences, args.queue, args.drain))
}

/// Serves until it is dropped.
#[pyclass(frozen, module = "lowbeam._native")]
pub struct Server {
    _running: Mutex<Running>,
    _log: Log,
    #[pyo3(get)]
    port: u16,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python, arguments: Vec<String>, keys: Vec<String>, store: Py<PyAny>) -> PyResult<Self> {
        let args = parse(&arguments)?;
        let started = py.detach(|| args.start(&keys, Arc::new(SharedStore(store))));
        let (running, address, _) = started.map_err(|error| raise(ErrorKind::Model, format!("{error:#}")))?;
        Ok(Self { _running: Mutex::new(running), _log: Log::start(), port: address.port() })
    }
}

/// The stored responses of a whole cluster, in one of its actors.
#[pyclass(frozen, module = "lowbeam._native")]
pub struct Records(MemoryStore);

#[pymethods]
impl Records {
    #[new]
    fn new() -> Self {
        Self(MemoryStore::default())
    }

    fn get<'py>(&self, py: Python<'py>, key: &str) -> Option<Bound<'py, PyBytes>> {
        self.0.get(key).map(|record| PyBytes::new(py, &record))
    }

    fn put(&self, key: &str, record: &[u8]) {
        self.0.put(key, record.into());
    }

    fn remove(&self, key: &str) -> bool {
        self.0.remove(key)
    }
}

/// A Python function that calls a method of those [`Records`], by its name. While they cannot be reached, nothing is
/// stored and nothing is found.
struct SharedStore(Py<PyAny>);

impl Store for SharedStore {
    fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        Python::attach(|py| Some(self.0.call1(py, ("get", key)).ok()?.extract::<&[u8]>(py).ok()?.into()))
    }

    fn put(&self, key: &str, record: Arc<[u8]>) {
        Python::attach(|py| drop(self.0.call1(py, ("put", key, PyBytes::new(py, &record)))));
    }

    fn remove(&self, key: &str) -> bool {
        Python::attach(|py| self.0.call1(py, ("remove", key)).is_ok_and(|found| found.is_truthy(py).unwrap_or(false)))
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
