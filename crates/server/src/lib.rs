//! OpenAI's and Anthropic's HTTP routes over a [`Model`]. The routes are a public interface; this crate is internal.
//!
//! ```text
//! http: guard → body ─┐                                    ┌→ JSON, or events → http
//!                     protocol: JSON → Job → Run's changes ┘
//! ```

mod batch;
mod error;
mod http;
mod job;
mod limits;
mod log;
mod metrics;
mod protocol;
pub mod relay;
mod run;
mod skills;
mod store;
mod timing;

pub use batch::{Batch, Line, Outcome};
use http::{guard::Guard, listen, routes};
use job::Served;
use lowbeam::Model;
pub use protocol::Defaults;
use std::{io, net, path::Path, sync::Arc, thread, time::Duration};
pub use store::{MemoryStore, Store};
use tokio::{net::TcpListener, runtime::Runtime, sync::watch, task::JoinHandle};

/// Templates and grammars recurse. Only the part of a stack that is used takes memory.
const STACK_BYTES: usize = 16 << 20;

/// Chooses how a model is served.
#[must_use]
pub struct Server {
    served: Served,
    guard: Guard,
    limits: listen::Limits,
}

impl Server {
    pub const CONNECTIONS: usize = 4096;
    pub const TIMEOUT: Duration = Duration::from_secs(30);
    /// TCP reports a client's progress only in steps of up to 64 KiB and more, so one that reads slowly is silent for
    /// minutes.
    pub const READ_TIMEOUT: Duration = Duration::from_secs(600);
    /// Kubernetes kills a pod 30 seconds after its SIGTERM.
    pub const DRAIN: Duration = Duration::from_secs(25);

    /// Serves the model as `name`, whatever model a request asks for.
    pub fn new(model: Model, name: &str) -> Self {
        Self {
            served: Served::new(model, name),
            guard: Guard::default(),
            limits: listen::Limits {
                connections: Self::CONNECTIONS,
                timeout: Self::TIMEOUT,
                read_timeout: Self::READ_TIMEOUT,
                drain: Self::DRAIN,
            },
        }
    }

    /// Serves it under the names given here instead, and refuses requests for any other.
    pub fn name(mut self, name: &str) -> Self {
        if std::mem::take(&mut self.served.any_name) {
            self.served.names.clear();
        }
        self.served.names.push(name.to_owned());
        self
    }

    /// Also serves a skill of the model, after its own names are set. Requests for unknown names are then refused.
    pub fn skill(self, name: &str, skill: Model) -> io::Result<Self> {
        self.served.add_skill(name, skill).map_err(|error| io::Error::other(error.message))?;
        Ok(self)
    }

    /// Lets clients load skills from this folder, and unload any.
    pub fn skill_folder(mut self, folder: &Path) -> io::Result<Self> {
        self.served.skills.folder = Some(folder.read_dir().and_then(|_| folder.canonicalize())?);
        Ok(self)
    }

    /// What requests get for the things that they leave out.
    pub fn defaults(mut self, defaults: Defaults) -> Self {
        self.served.defaults = defaults;
        self
    }

    /// Where stored responses and threads are kept, in place of this process's memory.
    pub fn store(mut self, store: Arc<dyn Store>) -> Self {
        self.served.store = store;
        self
    }

    /// A key that requests may bring. With any, they must bring one. Keys share nothing in the cache or the store.
    pub fn api_key(mut self, key: &str) -> Self {
        self.guard.add_key(key);
        self
    }

    /// A name that `Host` may have, besides `localhost`, `host.docker.internal` and IP addresses; `*` is any.
    pub fn allow_host(mut self, name: &str) -> Self {
        self.guard.hosts.push(name.to_owned());
        self
    }

    /// An origin whose pages may call the server, besides its own; `*` is any.
    pub fn allow_origin(mut self, origin: &str) -> Self {
        self.guard.origins.push(origin.to_owned());
        self
    }

    /// The most connections at once.
    pub fn connections(mut self, connections: usize) -> Self {
        self.limits.connections = connections;
        self
    }

    /// How long a client may take over its headers, or stall in sending its body or reading the answer.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self.limits.read_timeout = timeout;
        self
    }

    /// How long answers under way may go on once the server is stopped.
    pub fn drain(mut self, drain: Duration) -> Self {
        self.limits.drain = drain;
        self
    }

    /// Serves on threads of its own.
    pub fn start(self, listener: net::TcpListener) -> io::Result<Running> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        // One thread streams tens of thousands of events a second, and the model may need the other cores.
        let (streaming, tokenizing) = (if cores > 4 { 2 } else { 1 }, (cores / 2).clamp(2, 8));
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(streaming)
            // One more each for large bodies, for large grammars, for writing whole replies and for storing them.
            .max_blocking_threads(tokenizing + limits::SLOW_TURNS + 4)
            .thread_name("lowbeam-server")
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?;
        listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
        let (closing, stops) = (self.served.closing.clone(), watch::Sender::new(0));
        let router = routes::router(self.served, self.guard, self.limits.timeout, tokenizing);
        let task = runtime.spawn(listen::serve(listener, router, self.limits, closing, stops.subscribe()));
        Ok(Running { runtime, stops, task })
    }
}

/// A server at work. Dropping it closes its connections at once.
pub struct Running {
    runtime: Runtime,
    stops: watch::Sender<u32>,
    task: JoinHandle<()>,
}

impl Running {
    /// From now on SIGTERM or Ctrl-C stops the server, and a second one cuts its drain short.
    pub fn stop_on_signals(&self) -> io::Result<()> {
        self.runtime.block_on(async { listen::count_signals(&self.stops) })
    }

    /// Waits until the server is told to stop.
    pub fn wait(&self) {
        self.runtime.block_on(async { self.stops.subscribe().wait_for(|&stops| stops > 0).await.is_ok() });
    }

    /// Takes no more requests, and returns when those under way have ended or the drain's time is up.
    pub fn stop(self) {
        self.stops.send_modify(|stops| *stops = (*stops).max(1));
        let _ = self.runtime.block_on(self.task);
        self.runtime.shutdown_background();
    }
}

/// All that a route does with a body before the model's first step. `route` picks one of them.
#[cfg(fuzzing)]
pub fn fuzz_request(model: &Model, route: usize, body: &[u8]) -> Option<()> {
    use protocol::*;
    let context = Context { served: &Served::new(model.clone(), "model"), owner: "" };
    let request = fields::Object::parse(body, &Findings::default()).ok()?;
    let generating: [Parse; 4] = [chat::parse, completions::parse, responses::parse, messages::parse];
    let answering = [messages::count_tokens, tokens::tokenize, tokens::detokenize];
    let route = route % (generating.len() + answering.len());
    match generating.get(route) {
        Some(parse) => context.read(*parse, request).ok()?.0.advance().ok().map(drop),
        None => answering[route - generating.len()](request, &context).ok().map(drop),
    }
}
