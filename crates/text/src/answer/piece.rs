//! The pieces in which an answer is streamed.

/// A delta of an answer. Its text is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    /// More of the content.
    Text(String),
    /// More of the reasoning.
    Reasoning(String),
    /// The start of a tool call, with the tool's name.
    Call(String),
    /// More of the last call's arguments, which join to a JSON object.
    Arguments(String),
}

/// The part of an answer that some text is in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Channel {
    Reasoning,
    Content,
}

impl Channel {
    pub fn piece(self, text: &str) -> Piece {
        match self {
            Self::Reasoning => Piece::Reasoning(text.into()),
            Self::Content => Piece::Text(text.into()),
        }
    }
}

/// Appends a piece, unless it is empty. If it continues the last piece, the two are joined.
pub(super) fn push_piece(pieces: &mut Vec<Piece>, piece: Piece) {
    use Piece::{Arguments, Reasoning, Text};
    match (pieces.last_mut(), piece) {
        (_, Text(text) | Reasoning(text) | Arguments(text)) if text.is_empty() => {}
        (Some(Text(last)), Text(text))
        | (Some(Reasoning(last)), Reasoning(text))
        | (Some(Arguments(last)), Arguments(text)) => last.push_str(&text),
        (_, piece) => pieces.push(piece),
    }
}

pub(super) fn push_pieces(pieces: &mut Vec<Piece>, more: Vec<Piece>) {
    for piece in more {
        push_piece(pieces, piece);
    }
}
