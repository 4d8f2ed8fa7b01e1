//! From an answer's tokens to its reasoning, content and tool calls.
//!
//! A [`Reader`] decodes tokens to text and parses that. With tools or a constraint it also has a guide, whose grammar
//! allows only what the parser reads. Both see the same bytes, so they agree however the text is split into tokens.

mod calls;
mod parser;
mod promises;
mod scanner;
mod search;

use std::sync::Arc;

use crate::{
    Constraint, Deadline, Result, Tokenizer, Tools,
    grammar::Guide,
    stream::{Decoder, Stops},
    syntax::{MARKERS, Syntax, Thinking},
};
use parser::Parser;
use promises::Promises;

/// What an answer may hold besides content. The default is nothing, as for a raw prompt.
#[derive(Clone, Debug, Default)]
pub struct Form {
    pub(crate) thinking: Option<Thinking>,
    /// Whether the prompt has opened the reasoning.
    pub(crate) is_thinking: bool,
    pub(crate) tools: Option<(Syntax, Tools)>,
    /// The start of the content, if the prompt ends with one.
    pub(crate) prefill: String,
    /// For compiling its grammar.
    pub(crate) deadline: Deadline,
}

impl Form {
    /// For the answer to a raw prompt.
    pub fn raw(deadline: Deadline) -> Self {
        Self { deadline, ..Self::default() }
    }
}

/// Never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Reasoning(String),
    /// A new call, by name.
    Call(String),
    /// More of the last call's arguments.
    Arguments(String),
}

/// Reads one answer. The work for a token does not grow with the answer.
pub struct Reader {
    tokenizer: Arc<Tokenizer>,
    decoder: Decoder,
    parser: Parser,
    /// They apply to the content alone.
    stops: Stops,
    guide: Option<Guide>,
    promises: Promises,
    /// The markers whose control tokens are text here.
    markers: Vec<&'static str>,
}

impl Reader {
    /// The answer continues `prompt`, so a leading space is kept unless that holds no text. Compiles any grammar.
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        prompt: &[u32],
        stops: &[String],
        form: Form,
        constraint: Option<&Constraint>,
    ) -> Result<Self> {
        let guide = Guide::new(&tokenizer, &form, constraint)?;
        let markers = match guide {
            Some(_) => MARKERS.into(),
            None => form.thinking.iter().flat_map(|marks| [marks.open, marks.close]).collect(),
        };
        let strip = guide.is_none() && prompt.iter().all(|&id| tokenizer.is_control(id));
        Ok(Self {
            decoder: Decoder::new(&tokenizer, strip),
            parser: Parser::new(&form, constraint.is_some()),
            promises: Promises::new(&form, constraint),
            stops: Stops::new(stops),
            tokenizer,
            guide,
            markers,
        })
    }

    /// Whether each token must be picked from logits that went through [`Reader::mask`].
    pub fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    /// The keywords of the schemas that the masks do not enforce.
    pub fn unenforced(&self) -> Vec<&'static str> {
        self.guide.iter().flat_map(|guide| &guide.unenforced).copied().collect()
    }

    /// Sets the logits of the tokens that may not come next to `f32::MIN`. The row may have any length.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let has_calls = self.ends_with_usable_calls();
        self.guide.as_mut().map_or(Ok(()), |guide| guide.mask(logits, has_calls))
    }

    /// What is safe to send now, maybe nothing. A control token has no text, but stops if it is a stop string.
    pub fn push(&mut self, id: u32) -> Result<Vec<Piece>> {
        let bytes = self.tokenizer.bytes(id);
        let is_silent = self.tokenizer.is_control(id) && !self.markers.iter().any(|marker| marker.as_bytes() == bytes);
        let pieces = if is_silent { Vec::new() } else { self.parser.push(&self.decoder.push(&bytes)) };
        if let Some(guide) = &mut self.guide {
            guide.push(id, self.parser.is_reasoning())?;
        } else if is_silent && self.stops.contains(&bytes) {
            let rest = self.cut();
            self.stops.stopped = true;
            return Ok(rest);
        }
        let pieces = self.promises.pass(pieces)?;
        Ok(self.pass_stops(pieces))
    }

    /// Whether a stop string came. Neither it nor anything after it is sent.
    pub fn stopped(&self) -> bool {
        self.stops.stopped
    }

    /// Whether the model has begun to make up a tool's result. The answer should then [`end`](Self::end).
    pub fn is_over(&self) -> bool {
        self.parser.is_over()
    }

    /// Whatever was held, for an end-of-text token, which is not pushed. Fails if the answer breaks its grammar or a
    /// schema that was promised.
    pub fn end(&mut self) -> Result<Vec<Piece>> {
        if !self.ends_with_usable_calls() && !self.is_over() {
            self.guide.as_mut().map_or(Ok(()), Guide::check_end)?;
        }
        let pieces = self.flush(true)?;
        self.promises.check_end()?;
        Ok(pieces)
    }

    /// Whatever was held, for an answer that a limit has cut. Half a character becomes U+FFFD.
    pub fn cut(&mut self) -> Vec<Piece> {
        // Held text is only refused for following a broken call, which the limit already stands for.
        self.flush(false).unwrap_or_default()
    }

    fn ends_with_usable_calls(&self) -> bool {
        self.parser.calls_in_reasoning().is_some_and(|calls| self.promises.would_hold(&calls))
    }

    fn flush(&mut self, has_ended: bool) -> Result<Vec<Piece>> {
        let mut pieces = self.parser.push(&self.decoder.finish());
        pieces.extend(self.parser.finish(has_ended));
        let pieces = self.promises.pass(pieces)?;
        let mut pieces = self.pass_stops(pieces);
        add(&mut pieces, Piece::Text(self.stops.finish()));
        Ok(pieces)
    }

    fn pass_stops(&mut self, pieces: Vec<Piece>) -> Vec<Piece> {
        let mut passed = Vec::new();
        for piece in pieces {
            match piece {
                _ if self.stops.stopped => break,
                Piece::Text(text) => add(&mut passed, Piece::Text(self.stops.push(&text))),
                other => {
                    add(&mut passed, Piece::Text(self.stops.finish()));
                    passed.push(other);
                }
            }
        }
        passed
    }
}

/// Drops an empty piece, and joins one to the last if they are of a kind.
fn add(pieces: &mut Vec<Piece>, piece: Piece) {
    use Piece::*;
    match (pieces.last_mut(), piece) {
        (_, Text(text) | Reasoning(text) | Arguments(text)) if text.is_empty() => {}
        (Some(Text(last)), Text(text))
        | (Some(Reasoning(last)), Reasoning(text))
        | (Some(Arguments(last)), Arguments(text)) => last.push_str(&text),
        (_, piece) => pieces.push(piece),
    }
}
