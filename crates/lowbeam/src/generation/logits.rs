//! The logits at each position of a given text, with nothing sampled.

use crate::{
    error::{Error, Result},
    model::Model,
    worker::mailbox::{Receiver, Sender, block_on},
};
use lowbeam_engine::{Client, Ending, Interest, Request};
use std::{
    fmt,
    task::{Context, Poll, ready},
};

/// No step is begun for a reader who has this many rows yet to take, which bounds the memory.
const MAX_BACKLOG_ROWS: usize = 32;

/// What the engine sends: the logits of one position, `None` after the last, or an error in place of the rest.
type NextRow = Result<Option<Vec<f32>>>;

/// The rows of [`Model::logits`], in order. Every number is finite; an error ends the rows.
#[must_use = "dropping it stops the work"]
pub struct Logits {
    /// It is `None` once the rows have ended.
    rows: Option<Receiver<NextRow>>,
    model: Model,
}

impl Model {
    /// The logits at each position of `ids` from `first` on. They are computed as they are taken, some rows at a time.
    pub fn logits(&self, ids: &[u32], first: usize) -> Result<Logits> {
        let request = Request {
            prompt: ids.to_vec(),
            logits_from: Some(first),
            transient: true,
            skill: self.request_skill(),
            ..Request::default()
        };
        self.check(&request)?;
        let (sender, rows) = self.worker()?.open_mailbox()?;
        self.worker()?.add(request, LogitsClient { rows: sender });
        Ok(Logits { rows: Some(rows), model: self.clone() })
    }
}

impl Logits {
    /// [`next`](Iterator::next) for any async runtime, as [`Generation::poll_part`](crate::Generation::poll_part).
    pub fn poll_row(&mut self, context: &mut Context) -> Poll<Option<Result<Vec<f32>>>> {
        let Some(rows) = &self.rows else { return Poll::Ready(None) };
        let row = ready!(rows.poll(context)).flatten();
        if !matches!(row, Ok(Some(_))) {
            self.rows = None;
        }
        // The engine may have gone idle on a full backlog.
        self.model.wake();
        Poll::Ready(row.transpose())
    }
}

/// The engine's end of [`Logits`].
struct LogitsClient {
    rows: Sender<NextRow>,
}

impl Client for LogitsClient {
    fn interest(&self) -> Interest {
        match self.rows.backlog() {
            None => Interest::Gone,
            Some(unread) if unread < MAX_BACKLOG_ROWS => Interest::Now,
            Some(_) => Interest::Later,
        }
    }

    fn logits(&mut self, row: &[f32]) {
        self.rows.send([Ok(Some(row.to_vec()))]);
    }

    fn end(self: Box<Self>, outcome: lowbeam_engine::Result<Ending>) {
        self.rows.close([outcome.map(|_| None).map_err(Error::from_engine)]);
    }
}

impl Iterator for Logits {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(|context| self.poll_row(context))
    }
}

impl Drop for Logits {
    /// Wakes an idle engine, so that it notices and frees the request's pages.
    fn drop(&mut self) {
        self.rows = None;
        self.model.wake();
    }
}

impl fmt::Debug for Logits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Logits").finish_non_exhaustive()
    }
}
