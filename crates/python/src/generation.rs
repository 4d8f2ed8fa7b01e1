use crate::{raised, waiting};
use lowbeam::{Cancel, Finish, Part};
use pyo3::prelude::*;
use serde_json::{Value, json};
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

/// Any thread may poll or close it. Its lock is never held while waiting.
#[pyclass(frozen, module = "lowbeam._native")]
pub struct Generation(Mutex<lowbeam::Generation<'static>>, Cancel);

impl Generation {
    pub fn new(generation: lowbeam::Generation<'static>, cancel: Cancel) -> Self {
        Self(Mutex::new(generation), cancel)
    }

    /// A JSON list of a kind and its fields. The last is `end`.
    fn poll_event(&self, context: &mut Context) -> Poll<lowbeam::Result<Value>> {
        let mut own = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Poll::Ready(Ok(match ready!(own.poll_part(context)).transpose()? {
            Some(Part::Token(token)) => json!(["token", token.id, token.logprob, token.top]),
            Some(Part::Text(text)) => json!(["text", text]),
            Some(Part::Reasoning(text)) => json!(["reasoning", text]),
            Some(Part::ToolCall(name)) => json!(["call", name]),
            Some(Part::ToolArguments(text)) => json!(["arguments", text]),
            Some(_) => json!(["other"]),
            None => {
                let finish = match own.finish() {
                    Some(Finish::EndOfText) => "end_of_text",
                    Some(Finish::StopString) => "stop_string",
                    Some(Finish::MaxTokens) => "max_tokens",
                    Some(Finish::ContextFull) => "context_full",
                    Some(Finish::Repetition) => "repetition",
                    Some(Finish::Cancelled) => "cancelled",
                    _ => "failed",
                };
                json!(["end", finish, own.prompt_tokens(), own.cached_tokens()])
            }
        }))
    }
}

#[pymethods]
impl Generation {
    fn next(&self, py: Python) -> PyResult<String> {
        waiting::block_on(py, |context| self.poll_event(context))?.map(|event| event.to_string()).map_err(raised)
    }

    /// The next event if there is one; if not, [`waiting::woken`] will give the key.
    fn poll(&self, key: u64) -> PyResult<Option<String>> {
        match self.poll_event(&mut Context::from_waker(&waiting::waker_of(key))) {
            Poll::Ready(event) => event.map(|event| Some(event.to_string())).map_err(raised),
            Poll::Pending => Ok(None),
        }
    }

    fn cancel(&self) {
        self.1.cancel();
    }
}
