//! An answer under way, which `lowbeam.Stream` reads an event at a time.

use crate::{errors::to_exception, waiting};
use lowbeam::{Cancel, Finish, Part};
use pyo3::prelude::*;
use serde_json::{Value, json};
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

/// Any thread may poll or cancel it.
#[pyclass(frozen, module = "lowbeam._native")]
pub struct Generation {
    /// The lock is never held while waiting.
    generation: Mutex<lowbeam::Generation<'static>>,
    cancel: Cancel,
}

impl Generation {
    /// `cancel` must be the flag in the options that the generation was started with.
    pub fn new(generation: lowbeam::Generation<'static>, cancel: Cancel) -> Self {
        Self { generation: Mutex::new(generation), cancel }
    }

    /// An event is a JSON list of its kind and its fields. The last event is `end`.
    fn poll_event(&self, context: &mut Context) -> Poll<lowbeam::Result<Value>> {
        let mut generation = self.generation.lock().unwrap_or_else(PoisonError::into_inner);
        let event = match ready!(generation.poll_part(context)).transpose()? {
            Some(Part::Token(token)) => json!(["token", token.id, token.logprob, token.top]),
            Some(Part::Text(text)) => json!(["text", text]),
            Some(Part::Reasoning(text)) => json!(["reasoning", text]),
            Some(Part::ToolCall(name)) => json!(["call", name]),
            Some(Part::ToolArguments(text)) => json!(["arguments", text]),
            Some(_) => json!(["other"]),
            None => {
                json!(["end", finish_name(generation.finish()), generation.prompt_tokens(), generation.cached_tokens()])
            }
        };
        Poll::Ready(Ok(event))
    }
}

#[pymethods]
impl Generation {
    /// Waits for the next event, without the GIL.
    fn next(&self, py: Python) -> PyResult<String> {
        let event = waiting::block_on(py, |context| self.poll_event(context))?.map_err(to_exception)?;
        Ok(event.to_string())
    }

    /// The next event if there is one. If not, [`waiting::woken_keys`] will give `key` once there may be.
    fn poll(&self, key: u64) -> PyResult<Option<String>> {
        match self.poll_event(&mut Context::from_waker(&waiting::waker_for_key(key))) {
            Poll::Ready(event) => Ok(Some(event.map_err(to_exception)?.to_string())),
            Poll::Pending => Ok(None),
        }
    }

    fn cancel(&self) {
        self.cancel.cancel();
    }
}

/// The value of `lowbeam.Finish`.
fn finish_name(finish: Option<Finish>) -> &'static str {
    match finish {
        Some(Finish::EndOfText) => "end_of_text",
        Some(Finish::StopString) => "stop_string",
        Some(Finish::MaxTokens) => "max_tokens",
        Some(Finish::ContextFull) => "context_full",
        Some(Finish::Repetition) => "repetition",
        Some(Finish::Cancelled) => "cancelled",
        _ => "failed",
    }
}
