//! Answers requests from the lines of a file, with no HTTP. Input and output are those of OpenAI's Batch API.

mod line;
mod request;

pub use line::BatchLine;
pub use request::Outcome;

use crate::{
    limits,
    served::{Defaults, ServedModel},
    telemetry::ReportedFields,
};
use lowbeam::{Cancel, Model};
use request::ActiveRequest;
use std::{collections::BTreeMap, future, io, task::Poll};

/// How a file's requests are answered.
pub struct Batch {
    pub model: Model,
    /// The model's name in the replies.
    pub name: String,
    /// The skills that a request may name as its `model`.
    pub skills: Vec<(String, Model)>,
    /// How many answers to keep under way. The model's queue must hold [`Batch::queue`] of that.
    pub window: usize,
    pub defaults: Defaults,
    /// Whether a bare `prompt` is continued as it is. Otherwise it is a user's message.
    pub raw: bool,
}

impl Batch {
    /// The length of queue that a window needs. The last request to enter the window may reach past it.
    pub fn queue(window: usize) -> usize {
        window + limits::ANSWERS
    }

    /// The requests of a text: one a line, or a JSON list of them.
    pub fn requests(text: &str) -> serde_json::Result<Vec<BatchLine<'_>>> {
        line::split(text)
    }

    /// Calls `on_ended` as each request ends, and gives `write` the outcomes in the order of the lines. Once `stop` is
    /// set, it writes those that have ended, and leaves out the rest.
    pub fn run<E: From<io::Error>>(
        &self,
        requests: &[BatchLine],
        stop: &Cancel,
        mut on_ended: impl FnMut(),
        mut write: impl FnMut(Outcome) -> Result<(), E>,
    ) -> Result<(), E> {
        let served = self.served_model(stop);
        let reported = ReportedFields::default();
        let mut waiting = requests.iter().copied().enumerate();
        let mut active: Vec<ActiveRequest> = Vec::new();
        // An outcome waits here, by its request's index, until all earlier ones have been written.
        let mut unwritten = BTreeMap::new();
        let mut next_to_write = 0;

        let all_requests = future::poll_fn(|context| {
            loop {
                let mut active_answers: usize = active.iter().map(ActiveRequest::answer_count).sum();
                while active_answers < self.window
                    && !stop.is_cancelled()
                    && let Some((index, line)) = waiting.next()
                {
                    let request = ActiveRequest::start(self, &served, &reported, index, line);
                    active_answers += request.answer_count();
                    active.push(request);
                }
                if active.is_empty() {
                    // After a stop, outcomes may remain behind the gaps.
                    for outcome in std::mem::take(&mut unwritten).into_values() {
                        write(outcome)?;
                    }
                    return Poll::Ready(Ok(()));
                }

                let active_before = active.len();
                active.retain_mut(|request| {
                    let Poll::Ready(outcome) = request.poll(context) else { return true };
                    let was_interrupted = outcome.error.is_some() && stop.is_cancelled();
                    if !was_interrupted {
                        unwritten.insert(request.index, outcome);
                        on_ended();
                    }
                    false
                });
                while let Some(outcome) = unwritten.remove(&next_to_write) {
                    write(outcome)?;
                    next_to_write += 1;
                }
                if active.len() == active_before {
                    return Poll::Pending;
                }
            }
        });
        tokio::runtime::Builder::new_current_thread().build()?.block_on(all_requests)
    }

    fn served_model(&self, stop: &Cancel) -> ServedModel {
        let mut served = ServedModel::new(self.model.clone(), &self.name);
        served.defaults = self.defaults.clone();
        served.shutdown = stop.clone();
        served.skills().extend(self.skills.iter().cloned());
        served
    }
}
