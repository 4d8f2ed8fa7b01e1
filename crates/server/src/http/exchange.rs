//! One request, from its body to its response.

use super::{
    IGNORED,
    guard::Owner,
    intake::{self, Intake},
    json, refuse, respond,
    stream::Stream,
};
use crate::{
    error::{Error, Result},
    job::Served,
    log::{RequestLog, Told},
    protocol::{Context, Findings, Parse, fields::Object},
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

pub struct App {
    pub served: Served,
    pub intake: Intake,
    pub told: Told,
}

#[derive(Clone)]
pub struct Exchange {
    app: Arc<App>,
    path: String,
    owner: Owner,
    log: RequestLog,
    findings: Findings,
}

struct CancelOnDrop(Option<Cancel>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.iter().for_each(Cancel::cancel);
    }
}

impl FromRequestParts<Arc<App>> for Exchange {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> std::result::Result<Self, Response> {
        let path = parts.uri.path().to_owned();
        match parts.extensions.remove().zip(parts.extensions.remove()) {
            Some((owner, log)) => Ok(Self { app: app.clone(), path, owner, log, findings: Findings::default() }),
            None => Err(refuse(&path, &Error::new(500, "the route lacks its guard or its log"))),
        }
    }
}

impl Exchange {
    /// For a route that needs the model.
    pub async fn generate(self, parse: Parse, body: Body) -> Response {
        self.finish(self.try_generate(parse, body).await)
    }

    /// For a route that has its answer as soon as it has read the request.
    pub async fn answer(self, answer: fn(Object, &Context) -> Result<Value>, body: Body) -> Response {
        let text = async {
            let (bytes, lane) = self.app.intake.read(body).await?;
            let this = self.clone();
            lane.turn(move || Ok(answer(Object::parse(&bytes, &this.findings)?, &this.context())?.to_string())).await
        };
        self.finish(text.await.map(json))
    }

    /// For a route that is about something stored.
    pub async fn look_up(self, answer: fn(&str, &Context) -> Result<Value>, id: String) -> Response {
        let this = self.clone();
        let text = intake::blocking(move || Ok(answer(&id, &this.context())?.to_string())).await;
        self.finish(text.flatten().map(json))
    }

    fn context(&self) -> Context<'_> {
        Context { served: &self.app.served, owner: &self.owner.0 }
    }

    /// A hang-up drops this future or the stream that it made, and the run with it.
    async fn try_generate(&self, parse: Parse, body: Body) -> Result<Response> {
        let (bytes, lane) = self.app.intake.read(body).await?;
        let this = self.clone();
        let read = move || this.context().read(parse, Object::parse(&bytes, &this.findings)?);
        let (mut starting, reply) = lane.turn(read).await?;
        let lane = if starting.has_large_grammar() { self.app.intake.grammar_lane(lane) } else { lane };
        let mut on_hang_up = CancelOnDrop(Some(starting.cancel_flag()));
        while !starting.is_done() {
            starting = lane.turn(move || starting.advance()).await?;
        }
        on_hang_up.0.take();
        drop(lane);
        starting.unenforced().for_each(|name| self.findings.ignore(&name));
        let is_streamed = starting.is_streamed();
        let mut run = starting.into_run(self.log.clone());
        if is_streamed {
            let mut response = respond("text/event-stream", Body::new(Stream::new(run, reply)));
            // Without this, nginx gathers events before it passes them on.
            response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
            return Ok(response);
        }
        future::poll_fn(|context| run.poll(context, &mut |_, _, _| {})).await?;
        intake::blocking(move || json(reply.whole(&run))).await
    }

    /// Names the ignored fields in the response, and in the log if they are new.
    fn finish(&self, outcome: Result<Response>) -> Response {
        let mut response = outcome.unwrap_or_else(|error| refuse(&self.path, &error));
        let ignored = self.findings.ignored();
        if let Some(names) = HeaderValue::from_str(&ignored.join(", ")).ok().filter(|names| !names.is_empty()) {
            response.headers_mut().insert(IGNORED, names);
        }
        let new = self.app.told.new_among(&ignored);
        if !new.is_empty() {
            tracing::warn!("ignored, in this request to {} and in any later one: {}", self.path, new.join(", "));
        }
        response
    }
}
