//! The handlers of the routes that are about the models themselves: listing, describing, loading and unloading them.

use super::{
    exchange::{App, Exchange},
    intake,
    response::{error_response, json_response, typed_response},
};
use crate::{
    error::{Error, Result},
    protocol::{
        metrics, models,
        ollama::{self, Described},
        skills,
    },
    registry::{ModelStatus, Target},
};
use axum::{
    body::Body,
    extract::{Path, State},
    response::Response,
};
use serde_json::{Value, json};
use std::sync::Arc;

pub async fn list_models(exchange: Exchange) -> Response {
    let app = exchange.app();
    exchange.finish_json(app.registry.list().await.map(|statuses| models::list(&statuses, app.created)))
}

pub async fn retrieve_model(exchange: Exchange, Path(name): Path<String>) -> Response {
    let app = exchange.app();
    exchange.finish_json(app.registry.find(Some(&name)).await.and_then(|target| describe(app, &target)))
}

/// Answers once the model is loaded.
pub async fn load_model(exchange: Exchange, body: Body) -> Response {
    let load = async {
        let (mut request, _) = exchange.read_request(body).await?;
        let keep_alive = exchange.take_keep_alive(&mut request);
        let target = exchange.find_model(request).await?;
        let _lease = exchange.app().registry.lease(&target, keep_alive).await?;
        describe(exchange.app(), &target)
    };
    exchange.finish_json(load.await)
}

/// Answers at once. The model goes when its last request has ended.
pub async fn unload_model(exchange: Exchange, body: Body) -> Response {
    let unload = async {
        let (request, _) = exchange.read_request(body).await?;
        let target = exchange.find_model(request).await?;
        let registry = &exchange.app().registry;
        if !registry.can_unload() {
            let message = "this server keeps its one model loaded; start it with --keep-alive to change that";
            return Err(Error::new(400, message).code("model_is_pinned"));
        }
        registry.unload(&target);
        Ok(json!({ "success": true }))
    };
    exchange.finish_json(unload.await)
}

pub async fn load_skill(exchange: Exchange, body: Body) -> Response {
    let load = async {
        let (request, lane) = exchange.read_request(body).await?;
        let app = exchange.app().clone();
        let name = lane.run(move || skills::load(request, &app.registry)).await?;
        describe(exchange.app(), &exchange.app().registry.find(Some(&name)).await?)
    };
    exchange.finish_json(load.await)
}

pub async fn unload_skill(exchange: Exchange, Path(name): Path<String>) -> Response {
    exchange.finish_json(skills::unload(&name, &exchange.app().registry))
}

pub async fn ollama_tags(exchange: Exchange) -> Response {
    let list = async { with_cards(exchange.app(), exchange.app().registry.list().await?, ollama::tags).await };
    exchange.finish_json(list.await)
}

pub async fn ollama_ps(exchange: Exchange) -> Response {
    exchange.finish_json(with_cards(exchange.app(), exchange.app().registry.statuses(), ollama::ps).await)
}

pub async fn ollama_show(exchange: Exchange, body: Body) -> Response {
    let show = async {
        let (mut request, _) = exchange.read_request(body).await?;
        // Older clients give the model as `name`.
        if let Some(name) = request.take("name").filter(|_| request.peek("model").is_none_or(|model| model == "")) {
            request.set("model", name.value);
        }
        let target = exchange.find_model(request).await?;
        let status = exchange.app().registry.status_of(&target)?;
        with_cards(exchange.app(), vec![status], move |models| ollama::show(&target.name, &models[0])).await
    };
    exchange.finish_json(show.await)
}

pub async fn render_metrics(State(app): State<Arc<App>>) -> Response {
    match metrics::render(&app.registry) {
        Ok(text) => typed_response(prometheus::TEXT_FORMAT, text),
        Err(error) => error_response("/metrics", &Error::new(500, error)),
    }
}

pub async fn ollama_version() -> Response {
    json_response(ollama::version().to_string())
}

fn describe(app: &App, target: &Target) -> Result<Value> {
    Ok(models::describe(&target.name, &app.registry.status_of(target)?, app.created))
}

/// Writes a reply about some models on a blocking thread, since their cards may have yet to be read.
async fn with_cards(
    app: &Arc<App>,
    statuses: Vec<ModelStatus>,
    write: impl FnOnce(&[Described]) -> Value + Send + 'static,
) -> Result<Value> {
    let app = app.clone();
    let describe = move |status: ModelStatus| Described { card: app.registry.card_of(&status), status };
    intake::run_blocking(move || write(&statuses.into_iter().map(describe).collect::<Vec<_>>())).await
}
