//! Handles one request, from its body to its response.

use super::{
    guard::Owner,
    intake::{self, Intake, Lane},
    response::{IGNORED_HEADER, error_response, json_response, typed_response},
    stream::EventStream,
};
use crate::{
    error::{Error, Result},
    generation::StartingJob,
    protocol::{
        AnswerFn, Findings, ParseFn, Reply, RequestContext,
        encoding::{EncoderJob, EncoderRoute},
        fields::Object,
        ollama,
    },
    registry::{KeepAlive, Lease, Registry, Target},
    served::NamedModel,
    store::{ScopedStore, Store},
    telemetry::{ReportedFields, RequestLog, unix_seconds},
};
use axum::{
    body::Body,
    extract::FromRequestParts,
    http::{HeaderValue, request::Parts},
    response::Response,
};
use lowbeam::{Cancel, Task};
use serde_json::Value;
use std::{future, sync::Arc, time::Duration};

/// The state that all handlers share.
pub struct App {
    pub registry: Registry,
    /// When serving began, in seconds since 1970.
    pub created: u64,
    store: Arc<dyn Store>,
    intake: Intake,
    reported_fields: ReportedFields,
}

impl App {
    /// `tokenizing_threads` is how many ordinary requests may be parsed and tokenized at once.
    pub fn new(registry: Registry, store: Arc<dyn Store>, body_timeout: Duration, tokenizing_threads: usize) -> Self {
        let intake = Intake::new(body_timeout, tokenizing_threads);
        Self { registry, created: unix_seconds(), store, intake, reported_fields: ReportedFields::default() }
    }
}

/// All that a handler knows of a request besides its body. Clones share the log entry and the findings, so one can go
/// to a blocking thread.
#[derive(Clone)]
pub struct Exchange {
    app: Arc<App>,
    path: String,
    owner: Owner,
    log: RequestLog,
    findings: Findings,
}

impl FromRequestParts<Arc<App>> for Exchange {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> std::result::Result<Self, Response> {
        let path = parts.uri.path().to_owned();
        let owner = parts.extensions.remove::<Owner>();
        let log = parts.extensions.remove::<RequestLog>();
        match (owner, log) {
            (Some(owner), Some(log)) => Ok(Self { app: app.clone(), path, owner, log, findings: Findings::default() }),
            _ => Err(error_response(&path, &Error::new(500, "the route lacks its guard or its log"))),
        }
    }
}

/// A request whose model is loaded, and stays so while the lease has an owner.
struct Admitted {
    request: Object,
    lane: Lane,
    model: LeasedModel,
}

/// The base model or the skill that a request has asked for.
#[derive(Clone)]
struct LeasedModel {
    target: NamedModel,
    /// It comes last, so that the model has no other user by the time that the lease ends.
    lease: Arc<Lease>,
}

impl Exchange {
    pub fn app(&self) -> &Arc<App> {
        &self.app
    }

    /// Handles a route that runs the model.
    pub async fn generate(self, parse: ParseFn, body: Body) -> Response {
        let generate = async {
            let (request, lane) = self.read_request(body).await?;
            self.run_job(parse, self.admit(request, lane, None, Some(Task::Generate)).await?).await
        };
        self.finish(generate.await)
    }

    /// Like [`generate`](Self::generate), where a request also says how long its model is to stay loaded.
    pub async fn generate_for_ollama(self, parse: ParseFn, body: Body) -> Response {
        let generate = async {
            let (mut request, lane) = self.read_request(body).await?;
            let keep_alive = self.take_keep_alive(&mut request);
            if ollama::has_nothing_to_answer(&request) {
                return self.load_or_unload(request, keep_alive).await;
            }
            self.run_job(parse, self.admit(request, lane, keep_alive, Some(Task::Generate)).await?).await
        };
        self.finish(generate.await)
    }

    /// Handles a route that runs an encoder. A hang-up drops this future, and the work with it.
    pub async fn encode(self, route: EncoderRoute, body: Body) -> Response {
        let encode = async {
            let (mut request, lane) = self.read_request(body).await?;
            let keep_alive = if route.takes_keep_alive { self.take_keep_alive(&mut request) } else { None };
            let Admitted { request, lane, model } = self.admit(request, lane, keep_alive, Some(route.task)).await?;
            let exchange = self.clone();
            let lease = model.lease.clone();
            let job = lane.run(move || (route.start)(request, &exchange.context(&model))).await?;
            let EncoderJob { mut encoding, write_reply } = job;
            let mut vectors = Vec::new();
            while let Some(vector) = future::poll_fn(|context| encoding.poll_vector(context)).await {
                if lease.served.shutdown.is_cancelled() {
                    return Err(Error::shutting_down());
                }
                vectors.push(vector.map_err(Error::failed)?);
            }
            let json = intake::run_blocking(move || write_reply(vectors)).await?;
            json.map(json_response).map_err(|error| Error::new(500, error))
        };
        self.finish(encode.await)
    }

    /// Handles a route that needs the model, but has its answer as soon as it has read the request.
    pub async fn answer(self, answer: AnswerFn, body: Body) -> Response {
        let respond = async {
            let (request, lane) = self.read_request(body).await?;
            let Admitted { request, lane, model } = self.admit(request, lane, None, None).await?;
            let exchange = self.clone();
            lane.run(move || Ok(answer(request, &exchange.context(&model))?.to_string())).await
        };
        self.finish(respond.await.map(json_response))
    }

    /// Handles a route that gets or deletes a stored reply. It runs on a blocking thread, as the store may be remote.
    pub async fn access_store(self, access: fn(&str, &ScopedStore) -> Result<Value>, id: String) -> Response {
        let store = ScopedStore { store: self.app.store.clone(), owner: self.owner.0.clone() };
        let json = intake::run_blocking(move || Ok(access(&id, &store)?.to_string())).await;
        self.finish(json.flatten().map(json_response))
    }

    /// Reads the body as a JSON object. The lane is where any further work on it is to run.
    pub async fn read_request(&self, body: Body) -> Result<(Object, Lane)> {
        let (bytes, lane) = self.app.intake.read_body(body).await?;
        let findings = self.findings.clone();
        let request = lane.run(move || Object::parse(&bytes, &findings)).await?;
        Ok((request, lane))
    }

    /// Takes the request's `keep_alive`. One that would unload a model that must stay is named as ignored.
    pub fn take_keep_alive(&self, request: &mut Object) -> Option<KeepAlive> {
        let keep_alive = ollama::take_keep_alive(request);
        if keep_alive == Some(KeepAlive::NONE) && !self.app.registry.can_unload() {
            self.findings.ignore("keep_alive");
        }
        keep_alive
    }

    /// Finds the model of a request that is not parsed any further, unless it has had a problem so far.
    pub async fn find_model(&self, mut request: Object) -> Result<Target> {
        let name = request.take_as::<String>("model");
        request.findings.check()?;
        self.app.registry.find(name.as_deref()).await
    }

    /// Waits until the request's model is loaded. A model that is not for the `task` is refused, and not loaded.
    async fn admit(
        &self,
        mut request: Object,
        lane: Lane,
        keep_alive: Option<KeepAlive>,
        task: Option<Task>,
    ) -> Result<Admitted> {
        let name = request.take_as::<String>("model");
        let lease_model = async {
            self.findings.check()?;
            let target = self.app.registry.find(name.as_deref()).await?;
            if let Some(task) = task {
                target.task.require(task).map_err(Error::wrong_task)?;
            }
            let lease = Arc::new(self.app.registry.lease(&target, keep_alive).await?);
            Ok(LeasedModel { target: lease.served.named(target.name)?, lease })
        };
        let outcome: Result<LeasedModel> = lease_model.await;
        // Fields that were never read because of a refusal have not been ignored.
        let model = outcome.inspect_err(|_| request.accept_all())?;
        Ok(Admitted { request, lane, model })
    }

    async fn load_or_unload(&self, mut request: Object, keep_alive: Option<KeepAlive>) -> Result<Response> {
        request.accept(&["messages", "prompt", "suffix", "stream", "tools", "options"]);
        let target = self.find_model(request).await?;
        let unloads = keep_alive == Some(KeepAlive::NONE);
        if unloads {
            self.app.registry.unload(&target);
        } else {
            self.app.registry.lease(&target, keep_alive).await?;
        }
        Ok(json_response(ollama::empty_reply(&self.path, &target.name, unloads).to_string()))
    }

    fn context<'a>(&'a self, model: &'a LeasedModel) -> RequestContext<'a> {
        RequestContext { served: &model.lease.served, target: &model.target, owner: &self.owner.0 }
    }

    /// A hang-up drops this future or the stream that it made, and the run with it.
    async fn run_job(&self, parse: ParseFn, admitted: Admitted) -> Result<Response> {
        let lease = admitted.model.lease.clone();
        let (started, reply) = self.start_job(parse, admitted).await?;
        for keyword in started.unenforced_keywords() {
            self.findings.ignore(&keyword);
        }
        let is_streamed = started.is_streamed();
        let mut run = started.into_run(self.log.clone());
        if is_streamed {
            let content_type = reply.stream_content_type();
            let mut response = typed_response(content_type, Body::new(EventStream::new(run, reply, lease)));
            // Without this, nginx gathers events before it passes them on.
            response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
            return Ok(response);
        }
        future::poll_fn(|context| run.poll_unstreamed(context)).await?;
        intake::run_blocking(move || json_response(reply.whole_body(&run))).await
    }

    /// Parses the request, and starts all of its generations.
    async fn start_job(&self, parse: ParseFn, admitted: Admitted) -> Result<(StartingJob, Box<dyn Reply>)> {
        let Admitted { request, mut lane, model } = admitted;
        let exchange = self.clone();
        let (mut starting, reply) = lane.run(move || exchange.context(&model).prepare(parse, request)).await?;
        if starting.has_images() {
            lane = self.app.intake.move_to_image_lane(lane)?;
        } else if starting.has_large_grammar() {
            lane = self.app.intake.move_to_grammar_lane(lane);
        }
        // While a blocking thread owns the job, dropping this future does not drop the job.
        let cancel_on_hang_up = CancelOnDrop(Some(starting.cancel_flag()));
        while !starting.all_started() {
            starting = lane.run(move || starting.advance()).await?;
        }
        cancel_on_hang_up.disarm();
        Ok((starting, reply))
    }

    /// Like [`finish`](Self::finish), for a reply that is JSON.
    pub fn finish_json(&self, result: Result<Value>) -> Response {
        self.finish(result.map(|json| json_response(json.to_string())))
    }

    /// Makes the response. It names the ignored fields in a header, and in the log if they are new.
    fn finish(&self, result: Result<Response>) -> Response {
        let mut response = result.unwrap_or_else(|error| error_response(&self.path, &error));
        let ignored = self.findings.ignored();
        if let Ok(names) = HeaderValue::from_str(&ignored.join(", "))
            && !names.is_empty()
        {
            response.headers_mut().insert(IGNORED_HEADER, names);
        }
        let new_names = self.app.reported_fields.add(&ignored);
        if !new_names.is_empty() {
            tracing::warn!("ignored, in this request to {} and in any later one: {}", self.path, new_names.join(", "));
        }
        response
    }
}

/// Sets a flag when it is dropped, unless it has been disarmed.
struct CancelOnDrop(Option<Cancel>);

impl CancelOnDrop {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(flag) = &self.0 {
            flag.cancel();
        }
    }
}
