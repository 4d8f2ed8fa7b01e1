//! Which rows of a payload a view shows.

use std::{ops::Range, sync::Arc};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Rows {
    Span(Range<usize>),
    List(Arc<[u32]>),
}

impl Rows {
    pub fn all(count: usize) -> Self {
        Rows::Span(0..count)
    }

    pub fn len(&self) -> usize {
        match self {
            Rows::Span(span) => span.len(),
            Rows::List(list) => list.len(),
        }
    }

    /// The payload's row for row `i` of the view.
    pub fn get(&self, i: usize) -> usize {
        assert!(i < self.len(), "row {i} of {}", self.len());
        match self {
            Rows::Span(span) => span.start + i,
            Rows::List(list) => list[i] as usize,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).map(|i| self.get(i))
    }

    pub fn slice(&self, part: Range<usize>) -> Self {
        match self {
            Rows::Span(span) => Rows::Span(span.start + part.start..span.start + part.end),
            Rows::List(list) => Rows::List(list[part].into()),
        }
    }

    pub fn select(&self, picks: impl Iterator<Item = usize>) -> Self {
        Rows::List(picks.map(|i| self.get(i) as u32).collect())
    }

    /// The smallest span of the payload's rows that covers this part of the view.
    pub fn hull(&self, part: Range<usize>) -> Range<usize> {
        match self {
            Rows::Span(span) => span.start + part.start..span.start + part.end,
            Rows::List(list) => {
                let rows = list[part].iter().map(|&row| row as usize);
                rows.clone().min().unwrap_or(0)..rows.max().map_or(0, |last| last + 1)
            }
        }
    }
}
