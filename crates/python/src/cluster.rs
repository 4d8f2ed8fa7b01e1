//! What `lowbeam.cluster` needs from Rust: a server for each replica, the store that they share, and what the ingress
//! has to know of the protocols.

use crate::errors::exception;
use lowbeam::ErrorKind;
use lowbeam_cli::{Log, ServeArgs};
use lowbeam_server::{
    AllowedSites, MemoryStore, RunningServer, Store,
    relay::{self, Failure},
};
use pyo3::{prelude::*, types::PyBytes};
use std::sync::{Arc, Mutex};

fn parse_arguments(arguments: &[String]) -> PyResult<ServeArgs> {
    ServeArgs::for_replica(arguments).map_err(|error| exception(ErrorKind::InvalidOption, format!("{error:#}")))
}

/// Those options of `lowbeam serve` that the cluster itself needs.
#[pyclass(frozen, get_all, module = "lowbeam._native")]
pub struct ServerSettings {
    api_keys: Vec<String>,
    sequences: usize,
    queue: usize,
    drain_seconds: u64,
}

#[pymethods]
impl ServerSettings {
    /// Checks the arguments of `lowbeam serve`, without loading the model.
    #[new]
    fn new(arguments: Vec<String>) -> PyResult<Self> {
        let args = parse_arguments(&arguments)?;
        let api_keys = args.keys().map_err(|error| exception(ErrorKind::InvalidOption, format!("{error:#}")))?;
        Ok(Self { api_keys, sequences: args.sequences, queue: args.queue, drain_seconds: args.drain })
    }
}

/// One replica's server. It serves until it is dropped.
#[pyclass(frozen, module = "lowbeam._native")]
pub struct Server {
    _running: Mutex<RunningServer>,
    _log: Log,
    #[pyo3(get)]
    port: u16,
    #[pyo3(get)]
    allowed_hosts: Vec<String>,
    #[pyo3(get)]
    allowed_origins: Vec<String>,
}

#[pymethods]
impl Server {
    /// `arguments` are those of `lowbeam serve`, and `store` is the function that a [`SharedStore`] calls.
    #[new]
    fn new(py: Python, arguments: Vec<String>, keys: Vec<String>, store: Py<PyAny>) -> PyResult<Self> {
        let args = parse_arguments(&arguments)?;
        let started = py.detach(|| args.start(&keys, Arc::new(SharedStore(store))));
        let (running, address, _) = started.map_err(|error| exception(ErrorKind::Model, format!("{error:#}")))?;
        let AllowedSites { hosts, origins } = running.allowed_sites().clone();
        Ok(Self {
            _running: Mutex::new(running),
            _log: Log::start(),
            port: address.port(),
            allowed_hosts: hosts,
            allowed_origins: origins,
        })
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

/// A Python function that takes the name and the arguments of a method of [`Records`], and calls it in their actor.
/// While that cannot be reached, nothing is stored and nothing is found.
struct SharedStore(Py<PyAny>);

impl Store for SharedStore {
    fn get(&self, key: &str) -> Option<Arc<[u8]>> {
        Python::attach(|py| {
            let record = self.0.call1(py, ("get", key)).ok()?;
            Some(record.extract::<&[u8]>(py).ok()?.into())
        })
    }

    fn put(&self, key: &str, record: Arc<[u8]>) {
        Python::attach(|py| {
            let _ = self.0.call1(py, ("put", key, PyBytes::new(py, &record)));
        });
    }

    fn remove(&self, key: &str) -> bool {
        Python::attach(|py| self.0.call1(py, ("remove", key)).is_ok_and(|found| found.is_truthy(py).unwrap_or(false)))
    }
}

/// A response that the ingress sends by itself.
#[pyclass(frozen, get_all, module = "lowbeam._native")]
pub struct Refusal {
    status: u16,
    /// The error as JSON.
    body: String,
}

impl From<relay::Refusal> for Refusal {
    fn from(refusal: relay::Refusal) -> Self {
        Self { status: refusal.status, body: refusal.body }
    }
}

/// A key that is the same for every turn of a conversation, or `None` if any replica will do.
#[pyfunction]
pub fn affinity_key(body: &[u8]) -> Option<String> {
    relay::affinity_key(body)
}

/// Checks a request's `Host` and `Origin` headers as a server with these allowed hosts and origins would.
#[pyfunction]
pub fn site_refusal(
    allowed_hosts: Vec<String>,
    allowed_origins: Vec<String>,
    path: &str,
    host: Option<&str>,
    origin: Option<&str>,
) -> Option<Refusal> {
    let allowed = AllowedSites { hosts: allowed_hosts, origins: allowed_origins };
    relay::site_refusal(&allowed, path, host, origin).map(Refusal::from)
}

#[pyfunction]
pub fn queue_full_refusal(path: &str) -> Refusal {
    Failure::QueueFull.refusal(path).into()
}

#[pyfunction]
pub fn replica_lost_refusal(path: &str) -> Refusal {
    Failure::ReplicaLost.refusal(path).into()
}

/// The last event of a stream whose replica is lost.
#[pyfunction]
pub fn replica_lost_event(path: &str) -> Vec<u8> {
    Failure::ReplicaLost.event(path)
}

/// Joins pages of `/metrics`, each of which comes with its replica's name.
#[pyfunction]
pub fn join_metrics(pages: Vec<(String, String)>) -> String {
    relay::metrics(&pages)
}
