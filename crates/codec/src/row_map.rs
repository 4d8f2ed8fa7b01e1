//! Which rows of a payload a view shows.

use std::{ops::Range, sync::Arc};

/// The payload's row for each row of a view.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RowMap {
    Span(Range<usize>),
    List(Arc<[u32]>),
}

impl RowMap {
    pub fn all(count: usize) -> Self {
        Self::Span(0..count)
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Span(span) => span.len(),
            Self::List(list) => list.len(),
        }
    }

    /// The payload's row for a row of the view.
    pub fn get(&self, row: usize) -> usize {
        assert!(row < self.len(), "row {row} of {}", self.len());
        match self {
            Self::Span(span) => span.start + row,
            Self::List(list) => list[row] as usize,
        }
    }

    /// The payload's rows, in the view's order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).map(|row| self.get(row))
    }

    /// The map of a view of these rows of this view.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Span(span) => Self::Span(span.start + rows.start..span.start + rows.end),
            Self::List(list) => Self::List(list[rows].into()),
        }
    }

    /// Like [`slice`](Self::slice), for any rows in any order.
    pub fn select(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        Self::List(rows.into_iter().map(|row| self.get(row) as u32).collect())
    }

    /// The smallest span of the payload's rows that covers these rows of the view.
    pub fn covering_span(&self, rows: Range<usize>) -> Range<usize> {
        match self {
            Self::Span(span) => span.start + rows.start..span.start + rows.end,
            Self::List(list) => {
                let listed = &list[rows];
                match (listed.iter().min(), listed.iter().max()) {
                    (Some(&first), Some(&last)) => first as usize..last as usize + 1,
                    _ => 0..0,
                }
            }
        }
    }
}
