//! The files of the chat page, which are compiled into the binary.

use super::response::typed_response;
use axum::{
    http::header,
    response::{IntoResponse, Response},
};

/// The page may load and call nothing but this server, and no other page may frame it.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                                       img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

#[derive(Clone, Copy)]
pub struct PageFile {
    /// The path in its URL.
    pub path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

pub const PAGE_FILES: [PageFile; 4] = [
    PageFile { path: "/", content_type: "text/html; charset=utf-8", text: include_str!("../page/index.html") },
    PageFile { path: "/app.js", content_type: JAVASCRIPT, text: include_str!("../page/app.js") },
    PageFile { path: "/markdown.js", content_type: JAVASCRIPT, text: include_str!("../page/markdown.js") },
    PageFile { path: "/style.css", content_type: "text/css; charset=utf-8", text: include_str!("../page/style.css") },
];

impl PageFile {
    pub fn response(self) -> Response {
        let headers =
            [(header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY), (header::REFERRER_POLICY, "no-referrer")];
        (headers, typed_response(self.content_type, self.text)).into_response()
    }
}
