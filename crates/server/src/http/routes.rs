//! The table of routes.

use super::{
    exchange::{App, Exchange},
    guard::{self, Guard},
    intake::Intake,
    json, log, refuse, respond,
};
use crate::{
    error::{Error, Result},
    job::Served,
    log::Told,
    metrics,
    protocol::{
        Context, Parse, chat, completions,
        fields::Object,
        messages, models,
        responses::{self, stored},
        tokens,
    },
    skills,
};
use axum::{
    Router,
    body::Body,
    extract::{Path, State},
    http::{Method, Uri, header},
    middleware,
    routing::{MethodRouter, delete, get, post},
};
use serde_json::Value;
use std::{sync::Arc, time::Duration};

const PAGE: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/app.js", "text/javascript; charset=utf-8", include_str!("../page/app.js")),
    ("/markdown.js", "text/javascript; charset=utf-8", include_str!("../page/markdown.js")),
    ("/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

type Shared = State<Arc<App>>;

/// Whether a path needs no API key. Probes and scrapers have none, and the page asks for it.
pub fn is_open(path: &str) -> bool {
    ["/health", "/metrics"].contains(&path) || PAGE.iter().any(|(page, ..)| *page == path)
}

/// `threads` is how many requests may be read and tokenized at once.
pub fn router(served: Served, guard: Guard, timeout: Duration, threads: usize) -> Router {
    let page = PAGE.into_iter().fold(Router::new(), |router, (path, content_type, text)| {
        let headers = [(header::CONTENT_SECURITY_POLICY, POLICY), (header::REFERRER_POLICY, "no-referrer")];
        router.route(path, get(async move || (headers, respond(content_type, text))))
    });
    let metrics = async |State(app): Shared| match metrics::render(&app.served) {
        Ok(text) => respond(prometheus::TEXT_FORMAT, text),
        Err(error) => refuse("", &Error::new(500, error)),
    };
    let retrieve = async |exchange: Exchange, Path(id): Path<String>| exchange.look_up(stored::retrieve, id).await;
    let forget = async |exchange: Exchange, Path(id): Path<String>| exchange.look_up(stored::delete, id).await;
    let model = async |State(app): Shared, Path(name): Path<String>| {
        models::retrieve(&name, &app.served).map_or_else(|error| refuse("", &error), |model| json(model.to_string()))
    };
    let unload = async |State(app): Shared, Path(name): Path<String>| {
        skills::unload(&name, &app.served).map_or_else(|error| refuse("", &error), |gone| json(gone.to_string()))
    };
    page.route("/v1/chat/completions", generating(chat::parse))
        .route("/v1/completions", generating(completions::parse))
        .route("/v1/responses", generating(responses::parse))
        .route("/v1/responses/{id}", get(retrieve))
        .route("/v1/responses/{id}", delete(forget))
        .route("/v1/messages", generating(messages::parse))
        .route("/v1/messages/count_tokens", answering(messages::count_tokens))
        .route("/tokenize", answering(tokens::tokenize))
        .route("/detokenize", answering(tokens::detokenize))
        .route("/v1/models", get(async |State(app): Shared| json(models::list(&app.served).to_string())))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/skills", answering(skills::load))
        .route("/v1/skills/{*name}", delete(unload))
        .route("/health", get(async || json(r#"{"status":"ok"}"#)))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| refuse(uri.path(), &Error::new(404, format!("there is no route {}", uri.path()))))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            refuse(uri.path(), &Error::new(405, format!("{} does not take {method}", uri.path())))
        })
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .layer(middleware::from_fn(log))
        .with_state(Arc::new(App { served, intake: Intake::new(timeout, threads), told: Told::default() }))
}

fn generating(parse: Parse) -> MethodRouter<Arc<App>> {
    post(async move |exchange: Exchange, body: Body| exchange.generate(parse, body).await)
}

fn answering(answer: fn(Object, &Context) -> Result<Value>) -> MethodRouter<Arc<App>> {
    post(async move |exchange: Exchange, body: Body| exchange.answer(answer, body).await)
}
