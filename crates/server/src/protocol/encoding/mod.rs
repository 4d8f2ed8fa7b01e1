//! The routes of encoders: embeddings in OpenAI's and in Ollama's shape, and reranking in Cohere's and Jina's.

pub mod embeddings;
pub mod rerank;

use super::{context::RequestContext, fields::Object};
use crate::error::{Error, Result};
use lowbeam::{Encoding, ErrorKind, Task};

/// A route that runs an encoder.
#[derive(Clone, Copy)]
pub struct EncoderRoute {
    /// What its model must be for.
    pub task: Task,
    /// Whether a request may say how long its model is to stay loaded, as Ollama's do.
    pub takes_keep_alive: bool,
    /// Parses the request, tokenizes its texts, and starts them.
    pub start: fn(Object, &RequestContext) -> Result<EncoderJob>,
}

/// Writes a reply's body from the vectors of all texts.
type WriteReply = Box<dyn FnOnce(Vec<Vec<f32>>) -> serde_json::Result<String> + Send>;

/// A request that is under way. Dropping it stops the work.
pub struct EncoderJob {
    pub encoding: Encoding,
    pub write_reply: WriteReply,
}

/// Whether the request asks for truncation, in any server's words. Of a limit that it gives, only so much is honoured:
/// texts are cut at the model's own, so a lower one is named as ignored.
fn take_truncate(request: &mut Object, context: &RequestContext) -> Option<bool> {
    let flag = request.take_first(&["truncate", "truncation"]).and_then(|field| field.read());
    let Some(limit) = request.take_first(&["truncate_prompt_tokens", "max_tokens_per_doc"]) else { return flag };
    if limit.read::<i64>().is_some_and(|limit| (0..context.served.model.context() as i64).contains(&limit)) {
        limit.ignore();
    }
    flag.or(Some(true))
}

/// The error for texts that the library would not start. `param` is their field.
fn refusal(error: lowbeam::Error, param: &str) -> Error {
    match error.kind() {
        ErrorKind::ContextExceeded => Error::invalid(param, error).code("context_length_exceeded"),
        _ => Error::refused(error),
    }
}
