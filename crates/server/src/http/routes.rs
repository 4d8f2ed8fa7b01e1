//! The table of routes. A test reads the paths and methods from this file's source, and compares them with
//! `tests/released/routes.txt`.

use super::{
    exchange::{App, Exchange},
    guard::{self, Guard},
    inventory,
    page::{self, PAGE_FILES},
    response::{error_response, json_response},
};
use crate::{
    error::Error,
    protocol::{
        AnswerFn, ParseFn, chat, completions,
        encoding::{EncoderRoute, embeddings, rerank},
        llama, messages, ollama,
        responses::{self, stored},
        tokens,
    },
    telemetry::RequestLog,
};
use axum::{
    Router,
    body::Body,
    extract::{Path, Request},
    http::{Method, Uri},
    middleware::{self, Next},
    response::Response,
    routing::{MethodRouter, delete, get, post},
};
use std::sync::Arc;

pub fn router(app: App, guard: Guard) -> Router {
    let mut router = Router::new();
    for file in PAGE_FILES {
        router = router.route(file.path, get(async move || file.response()));
    }
    router
        .route("/v1/chat/completions", post_generating(chat::parse))
        .route("/v1/completions", post_generating(completions::parse))
        .route("/v1/responses", post_generating(responses::parse))
        .route("/v1/responses/{id}", get(retrieve_response))
        .route("/v1/responses/{id}", delete(delete_response))
        .route("/v1/messages", post_generating(messages::parse))
        .route("/v1/messages/count_tokens", post_answering(messages::count_tokens))
        .route("/v1/embeddings", post_encoding(embeddings::OPENAI))
        .route("/v1/rerank", post_encoding(rerank::V1))
        .route("/v2/rerank", post_encoding(rerank::V2))
        .route("/api/embed", post_encoding(embeddings::OLLAMA))
        .route("/api/embeddings", post_encoding(embeddings::OLLAMA_SINGLE))
        .route("/api/chat", post_ollama(ollama::parse_chat))
        .route("/api/generate", post_ollama(ollama::parse_generate))
        .route("/api/tags", get(inventory::ollama_tags))
        .route("/api/show", post(inventory::ollama_show))
        .route("/api/ps", get(inventory::ollama_ps))
        .route("/api/version", get(inventory::ollama_version))
        .route("/completion", post_generating(llama::parse_completion))
        .route("/completions", post_generating(llama::parse_completion))
        .route("/infill", post_generating(llama::parse_infill))
        .route("/props", get(llama_props))
        .route("/tokenize", post_answering(tokens::tokenize))
        .route("/detokenize", post_answering(tokens::detokenize))
        .route("/v1/models", get(inventory::list_models))
        .route("/v1/models/{*name}", get(inventory::retrieve_model))
        .route("/models/load", post(inventory::load_model))
        .route("/models/unload", post(inventory::unload_model))
        .route("/v1/skills", post(inventory::load_skill))
        .route("/v1/skills/{*name}", delete(inventory::unload_skill))
        .route("/render", post(page::render_markdown))
        .route("/health", get(async || json_response(r#"{"status":"ok"}"#)))
        .route("/metrics", get(inventory::render_metrics))
        .fallback(unknown_path)
        .method_not_allowed_fallback(unknown_method)
        // The layer that is added last runs first, so the guard's refusals are logged too.
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .layer(middleware::from_fn(log_request))
        .with_state(Arc::new(app))
}

/// A POST route that runs the model.
fn post_generating(parse: ParseFn) -> MethodRouter<Arc<App>> {
    post(async move |exchange: Exchange, body: Body| exchange.generate(parse, body).await)
}

/// A POST route of Ollama's that runs the model, or only loads or unloads it.
fn post_ollama(parse: ParseFn) -> MethodRouter<Arc<App>> {
    post(async move |exchange: Exchange, body: Body| exchange.generate_for_ollama(parse, body).await)
}

/// A POST route that runs an encoder.
fn post_encoding(route: EncoderRoute) -> MethodRouter<Arc<App>> {
    post(async move |exchange: Exchange, body: Body| exchange.encode(route, body).await)
}

/// A POST route that answers without running the model.
fn post_answering(answer: AnswerFn) -> MethodRouter<Arc<App>> {
    post(async move |exchange: Exchange, body: Body| exchange.answer(answer, body).await)
}

async fn retrieve_response(exchange: Exchange, Path(id): Path<String>) -> Response {
    exchange.access_store(stored::retrieve, id).await
}

async fn delete_response(exchange: Exchange, Path(id): Path<String>) -> Response {
    exchange.access_store(stored::delete, id).await
}

/// It is answered as if the query's `model` had come in a body.
async fn llama_props(exchange: Exchange, uri: Uri) -> Response {
    let encoded = uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("model="));
    let model = encoded
        .map(|name| percent_encoding::percent_decode_str(&name.replace('+', " ")).decode_utf8_lossy().into_owned());
    exchange.answer(llama::props, Body::from(serde_json::json!({ "model": model }).to_string())).await
}

async fn unknown_path(uri: Uri) -> Response {
    let path = uri.path();
    error_response(path, &Error::new(404, format!("there is no route {path}")))
}

async fn unknown_method(method: Method, uri: Uri) -> Response {
    let path = uri.path();
    error_response(path, &Error::new(405, format!("{path} does not take {method}")))
}

/// The middleware that gives each request its line in the log. Handlers find the [`RequestLog`] among the extensions.
async fn log_request(mut request: Request, next: Next) -> Response {
    let log = RequestLog::new(&format!("{} {}", request.method(), request.uri().path()));
    request.extensions_mut().insert(log.clone());
    let response = next.run(request).await;
    if let Some(error) = response.extensions().get::<Error>() {
        log.set_error(error);
    }
    log.set_status(response.status().as_u16());
    response
}
