//! Serves the chat page: its files, which are compiled into the binary, and the HTML of its answers.

use super::{exchange::Exchange, response::typed_response};
use crate::render;
use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use serde_json::json;

/// The page may load and call nothing but this server, and no other page may frame it.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                                       img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Clone, Copy)]
pub struct PageFile {
    /// The path in its URL.
    pub path: &'static str,
    text: &'static str,
}

/// Lists `index.html`, and these other files of the folder `page`.
macro_rules! page_files {
    ($($name:literal),* $(,)?) => {
        &[
            PageFile { path: "/", text: include_str!("../page/index.html") },
            $(PageFile { path: concat!("/page/", $name), text: include_str!(concat!("../page/", $name)) }),*
        ]
    };
}

pub const PAGE_FILES: &[PageFile] = page_files![
    "answering.js",
    "api.js",
    "app.js",
    "attachments.js",
    "composer.js",
    "conversation.js",
    "dom.js",
    "editing.js",
    "images.js",
    "markdown.css",
    "markdown.js",
    "markup.js",
    "models.js",
    "navigation.js",
    "notices.js",
    "preferences.js",
    "prompt.js",
    "reasoning.js",
    "scrolling.js",
    "settings.js",
    "sidebar.js",
    "store.js",
    "style.css",
    "transcript.js",
    "transfer.js",
    "turn.js",
];

impl PageFile {
    pub fn response(self) -> Response {
        let content_type = match self.path.rsplit_once('.') {
            Some((_, "js")) => "text/javascript; charset=utf-8",
            Some((_, "css")) => "text/css; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        let headers =
            [(header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY), (header::REFERRER_POLICY, "no-referrer")];
        (headers, typed_response(content_type, self.text)).into_response()
    }
}

/// Answers `{"text": MARKDOWN}` with `{"html": HTML}`. It needs no model.
pub async fn render_markdown(exchange: Exchange, body: Body) -> Response {
    let respond = async {
        let (mut request, lane) = exchange.read_request(body).await?;
        let text = request.require_string("text").unwrap_or_default();
        request.findings.check()?;
        lane.run(move || Ok(json!({ "html": render::to_html(&text)? }))).await
    };
    exchange.finish_json(respond.await)
}
