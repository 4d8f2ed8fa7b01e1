//! Sets a server up, starts it and stops it.

use crate::{
    http::{
        exchange::App,
        guard::Guard,
        listen::{self, ConnectionLimits, Phase},
        routes,
    },
    limits,
    pinned::Pinned,
    registry::{Catalog, Pool, Registry},
    sites::AllowedSites,
    store::{MemoryStore, Store},
};
use lowbeam::Cancel;
use std::{io, net, sync::Arc, thread, time::Duration};
use tokio::{net::TcpListener, runtime::Runtime, sync::watch, task::JoinHandle};

/// Chat templates and grammars recurse deeply. Only the part of a stack that is used takes memory.
const STACK_BYTES: usize = 16 << 20;
/// The blocking threads beside those of ordinary requests: one each for large bodies, for large grammars, for writing
/// whole replies and for storing them, and those for images.
const EXTRA_BLOCKING_THREADS: usize = 4 + limits::IMAGE_TASKS;

/// A builder that chooses how a server behaves.
#[must_use]
pub struct Server {
    models: Models,
    store: Arc<dyn Store>,
    guard: Guard,
    limits: ConnectionLimits,
}

enum Models {
    Pinned(Box<Pinned>),
    Catalog(Catalog),
}

impl Server {
    /// The default of [`Server::connections`].
    pub const CONNECTIONS: usize = 4096;
    /// How long a client may stall in sending its request, by default.
    pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
    /// How long a client may stall in reading its answer, by default. TCP reports a client's progress only in steps of
    /// up to 64 KiB and more, so one that reads slowly is silent for minutes.
    pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);
    /// The default of [`Server::drain`]. Kubernetes kills a pod 30 seconds after its SIGTERM.
    pub const DRAIN: Duration = Duration::from_secs(25);

    /// Serves one model.
    pub fn new(model: Pinned) -> Self {
        Self::of(Models::Pinned(Box::new(model)))
    }

    /// Serves a catalog's models. Each is loaded when a request needs it, and unloaded when it is idle or in the way.
    pub fn of_catalog(catalog: Catalog) -> Self {
        Self::of(Models::Catalog(catalog))
    }

    fn of(models: Models) -> Self {
        Self {
            models,
            store: Arc::new(MemoryStore::default()),
            guard: Guard::default(),
            limits: ConnectionLimits {
                max_connections: Self::CONNECTIONS,
                request_timeout: Self::REQUEST_TIMEOUT,
                response_timeout: Self::RESPONSE_TIMEOUT,
                drain: Self::DRAIN,
            },
        }
    }

    /// Where stored responses and threads are kept, in place of this process's memory.
    pub fn store(mut self, store: Arc<dyn Store>) -> Self {
        self.store = store;
        self
    }

    /// Adds an API key. Once there is any, a request must bring one. Different keys share nothing in the prefix cache
    /// or in the store.
    pub fn api_key(mut self, key: &str) -> Self {
        self.guard.add_key(key);
        self
    }

    /// A name that `Host` may have, besides `localhost`, `host.docker.internal` and IP addresses; `*` is any.
    pub fn allow_host(mut self, name: &str) -> Self {
        self.guard.sites.hosts.push(name.to_owned());
        self
    }

    /// An origin whose pages may call the server, besides its own; `*` is any.
    pub fn allow_origin(mut self, origin: &str) -> Self {
        self.guard.sites.origins.push(origin.to_owned());
        self
    }

    /// The most connections at once.
    pub fn connections(mut self, connections: usize) -> Self {
        self.limits.max_connections = connections;
        self
    }

    /// How long a client may take over its headers, or stall in sending its body or reading the answer.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.request_timeout = timeout;
        self.limits.response_timeout = timeout;
        self
    }

    /// How long answers under way may go on once the server is stopped.
    pub fn drain(mut self, drain: Duration) -> Self {
        self.limits.drain = drain;
        self
    }

    /// Starts serving on threads of its own, and returns at once.
    pub fn start(self, listener: net::TcpListener) -> io::Result<RunningServer> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // One thread streams tens of thousands of events a second, and the model may need the other cores.
        let streaming_threads = if cores > 4 { 2 } else { 1 };
        let tokenizing_threads = (cores / 2).clamp(2, 8);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(streaming_threads)
            .max_blocking_threads(tokenizing_threads + limits::SLOW_TASKS + EXTRA_BLOCKING_THREADS)
            .thread_name("lowbeam-server")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;

        let allowed_sites = self.guard.sites.clone();
        let shutdown = Cancel::new();
        let registry = self.models.into_registry(&self.store, &shutdown)?;
        let end_requests = EndRequests { shutdown, pool: registry.pool().cloned() };
        let app = App::new(registry, self.store, self.limits.request_timeout, tokenizing_threads);
        let router = routes::router(app, self.guard);
        let phase = watch::Sender::new(Phase::Serving);
        let task =
            runtime.spawn(listen::serve(listener, router, self.limits, || drop(end_requests), phase.subscribe()));
        Ok(RunningServer { runtime, phase, task, allowed_sites })
    }
}

impl Models {
    /// Gives all models the one store, and the one flag that ends their generations.
    fn into_registry(self, store: &Arc<dyn Store>, shutdown: &Cancel) -> io::Result<Registry> {
        match self {
            Self::Pinned(pinned) => {
                let Pinned { mut served, source } = *pinned;
                served.store = store.clone();
                served.shutdown = shutdown.clone();
                Ok(Registry::single(served, source))
            }
            Self::Catalog(catalog) => {
                let pool = Pool::new(catalog);
                pool.start_loader(store.clone(), shutdown.clone())?;
                Ok(Registry::Several(pool))
            }
        }
    }
}

/// Ends the requests that are running or waiting for their model, when it is dropped. So that happens however the
/// server ends.
struct EndRequests {
    shutdown: Cancel,
    pool: Option<Arc<Pool>>,
}

impl Drop for EndRequests {
    fn drop(&mut self) {
        self.shutdown.cancel();
        if let Some(pool) = &self.pool {
            pool.close();
        }
    }
}

/// A server at work. Dropping it closes its connections at once.
pub struct RunningServer {
    runtime: Runtime,
    phase: watch::Sender<Phase>,
    /// The loop that accepts connections. It ends after the drain.
    task: JoinHandle<()>,
    allowed_sites: AllowedSites,
}

impl RunningServer {
    /// The hosts and origins that it was set up to allow.
    pub fn allowed_sites(&self) -> &AllowedSites {
        &self.allowed_sites
    }

    /// From now on SIGTERM or Ctrl-C stops the server, and a second one cuts its drain short.
    pub fn stop_on_signals(&self) -> io::Result<()> {
        self.runtime.block_on(async { listen::advance_on_signals(&self.phase) })
    }

    /// Waits until the server is told to stop.
    pub fn wait(&self) {
        self.runtime.block_on(listen::wait_for(&mut self.phase.subscribe(), Phase::Draining));
    }

    /// Takes no more requests, and returns when those under way have ended or the drain's time is up.
    pub fn stop(self) {
        self.phase.send_modify(|phase| *phase = (*phase).max(Phase::Draining));
        let _ = self.runtime.block_on(self.task);
        self.runtime.shutdown_background();
    }
}
