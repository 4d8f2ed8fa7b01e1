use crate::{Result, model::Sequence};
use lowbeam_engine::{Event, Status};
use std::collections::VecDeque;

/// The rows of [`Model::logits`](crate::Model::logits), in order. Every number is finite; an error ends the rows.
#[derive(Debug)]
#[must_use = "nothing is computed until rows are taken"]
pub struct Logits {
    sequence: Option<Sequence>,
    rows: VecDeque<Vec<f32>>,
}

impl Logits {
    pub(crate) fn new(sequence: Sequence) -> Self {
        Self { sequence: Some(sequence), rows: VecDeque::new() }
    }
}

impl Iterator for Logits {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.rows.is_empty() {
            let sequence = self.sequence.take()?;
            let status = sequence.step(|event| {
                if let Event::Logits(row) = event {
                    self.rows.push_back(row.to_vec());
                }
            });
            match status {
                Ok(status) => self.sequence = (status == Status::Running).then_some(sequence),
                Err(error) => return Some(Err(error)),
            }
        }
        self.rows.pop_front().map(Ok)
    }
}
