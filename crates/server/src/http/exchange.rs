//! Handles one request, from its body to its response.

use super::{
    guard::Owner,
    intake::{self, Intake},
    response::{IGNORED_HEADER, error_response, json_response, typed_response},
    stream::EventStream,
};
use crate::{
    error::{Error, Result},
    generation::StartingJob,
    protocol::{AnswerFn, Findings, ParseFn, Reply, RequestContext, fields::Object},
    served::ServedModel,
    telemetry::{ReportedFields, RequestLog},
};
use axum::{
    body::Body,
    extract::FromRequestParts,
    http::{HeaderValue, request::Parts},
    response::Response,
};
use lowbeam::Cancel;
use serde_json::Value;
use std::{future, sync::Arc};

/// The state that all handlers share.
pub struct App {
    pub served: ServedModel,
    pub intake: Intake,
    pub reported_fields: ReportedFields,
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

impl Exchange {
    /// Handles a route that runs the model.
    pub async fn generate(self, parse: ParseFn, body: Body) -> Response {
        self.finish(self.try_generate(parse, body).await)
    }

    /// Handles a route that has its answer as soon as it has read the request.
    pub async fn answer(self, answer: AnswerFn, body: Body) -> Response {
        self.finish(self.try_answer(answer, body).await)
    }

    /// Handles a route that gets or deletes a stored reply. It runs on a blocking thread, as the store may be remote.
    pub async fn access_store(self, access: fn(&str, &RequestContext) -> Result<Value>, id: String) -> Response {
        let exchange = self.clone();
        let json = intake::run_blocking(move || Ok(access(&id, &exchange.context())?.to_string())).await;
        self.finish(json.flatten().map(json_response))
    }

    fn context(&self) -> RequestContext<'_> {
        RequestContext { served: &self.app.served, owner: &self.owner.0 }
    }

    async fn try_answer(&self, answer: AnswerFn, body: Body) -> Result<Response> {
        let (bytes, lane) = self.app.intake.read_body(body).await?;
        let exchange = self.clone();
        let parse_and_answer = move || {
            let request = Object::parse(&bytes, &exchange.findings)?;
            Ok(answer(request, &exchange.context())?.to_string())
        };
        Ok(json_response(lane.run(parse_and_answer).await?))
    }

    /// A hang-up drops this future or the stream that it made, and the run with it.
    async fn try_generate(&self, parse: ParseFn, body: Body) -> Result<Response> {
        let (started, reply) = self.start_job(parse, body).await?;
        for keyword in started.unenforced_keywords() {
            self.findings.ignore(&keyword);
        }
        let is_streamed = started.is_streamed();
        let mut run = started.into_run(self.log.clone());
        if is_streamed {
            let mut response = typed_response(reply.stream_content_type(), Body::new(EventStream::new(run, reply)));
            // Without this, nginx gathers events before it passes them on.
            response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
            return Ok(response);
        }
        future::poll_fn(|context| run.poll_unstreamed(context)).await?;
        intake::run_blocking(move || json_response(reply.whole_body(&run))).await
    }

    /// Reads and parses the request, and starts all of its generations.
    async fn start_job(&self, parse: ParseFn, body: Body) -> Result<(StartingJob, Box<dyn Reply>)> {
        let (bytes, mut lane) = self.app.intake.read_body(body).await?;
        let exchange = self.clone();
        let prepare = move || exchange.context().prepare(parse, Object::parse(&bytes, &exchange.findings)?);
        let (mut starting, reply) = lane.run(prepare).await?;
        if starting.has_large_grammar() {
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
