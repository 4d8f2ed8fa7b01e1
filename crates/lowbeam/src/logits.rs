use crate::{
    Error, Model, Result,
    mailbox::{Receiver, Sender, block_on, mailbox},
};
use lowbeam_engine::{Client, Ending, Interest, Request};
use std::{
    fmt,
    task::{Context, Poll, ready},
};

/// No step is begun for a reader who has this many rows yet to take.
const BACKLOG_ROWS: usize = 32;

/// A row, or `None` after the last.
type Row = Result<Option<Vec<f32>>>;

/// The rows of [`Model::logits`], in order. Every number is finite; an error ends the rows.
#[must_use = "dropping it stops the work"]
pub struct Logits {
    /// Until the rows end.
    rows: Option<Receiver<Row>>,
    model: Model,
}

impl Logits {
    pub(crate) fn start(model: &Model, ids: &[u32], first: usize) -> Result<Self> {
        let request = Request {
            prompt: ids.to_vec(),
            logits_from: Some(first),
            transient: true,
            skill: model.applied(),
            ..Request::default()
        };
        model.check(&request)?;
        let (sender, rows) = mailbox(model.0.worker.permit()?);
        model.0.worker.add(request, sender);
        Ok(Self { rows: Some(rows), model: model.clone() })
    }

    /// [`next`](Iterator::next) for any async runtime, as [`Generation::poll_part`](crate::Generation::poll_part).
    pub fn poll_row(&mut self, context: &mut Context) -> Poll<Option<Result<Vec<f32>>>> {
        let Some(rows) = &self.rows else { return Poll::Ready(None) };
        let row = ready!(rows.poll(context)).flatten();
        self.rows.take_if(|_| !matches!(row, Ok(Some(_))));
        self.model.0.worker.wake();
        Poll::Ready(row.transpose())
    }
}

impl Client for Sender<Row> {
    fn interest(&self) -> Interest {
        self.backlog().map_or(Interest::Gone, |rows| if rows < BACKLOG_ROWS { Interest::Now } else { Interest::Later })
    }

    fn logits(&mut self, row: &[f32]) {
        self.send([Ok(Some(row.to_vec()))]);
    }

    fn end(self: Box<Self>, outcome: lowbeam_engine::Result<Ending>) {
        self.close([outcome.map(|_| None).map_err(Error::engine)]);
    }
}

impl Iterator for Logits {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(|context| self.poll_row(context))
    }
}

impl Drop for Logits {
    fn drop(&mut self) {
        self.rows = None;
        self.model.0.worker.wake();
    }
}

impl fmt::Debug for Logits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Logits").finish_non_exhaustive()
    }
}
