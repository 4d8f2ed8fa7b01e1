//! From an answer's tokens to its reasoning, content and tool calls.
//!
//! A [`Reader`] decodes tokens to text and parses that. With tools or a constraint it also has a guide, whose grammar
//! allows only what the parser reads. Both see the same bytes, so they agree however the text is split into tokens.

mod calls;
mod parser;

use std::sync::Arc;

use crate::{
    Constraint, Result, Tokenizer, Tools,
    grammar::Guide,
    stream::{Decoder, Stops},
    syntax::{MARKERS, Syntax, Thinking},
};
use parser::Parser;

/// What an answer may hold besides content. The default is nothing, as for a raw prompt.
#[derive(Clone, Debug, Default)]
pub struct Form {
    pub(crate) thinking: Option<Thinking>,
    /// Whether the prompt has opened the reasoning.
    pub(crate) is_thinking: bool,
    pub(crate) tools: Option<(Syntax, Tools)>,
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
        let is_harmless = |stop: &String| stop.is_empty() || tokenizer.id(stop).is_some_and(|id| tokenizer.is_eos(id));
        ensure!(
            constraint.is_none() || stops.iter().all(is_harmless),
            "a stop string could cut a constrained answer short; give stop strings or a constraint, not both"
        );
        let guide = Guide::new(&tokenizer, &form, constraint)?;
        let markers = match guide {
            Some(_) => MARKERS.into(),
            None => form.thinking.iter().flat_map(|marks| [marks.open, marks.close]).collect(),
        };
        let strip = guide.is_none() && prompt.iter().all(|&id| tokenizer.is_control(id));
        Ok(Self {
            decoder: Decoder::new(&tokenizer, strip),
            parser: Parser::new(form, constraint.is_some()),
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

    /// Sets the logits of the tokens that may not come next to `f32::MIN`. The row may have any length.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        self.guide.as_mut().map_or(Ok(()), |guide| guide.mask(logits))
    }

    /// What is safe to send now, maybe nothing. A control token has no text, but stops if it is a stop string.
    pub fn push(&mut self, id: u32) -> Result<Vec<Piece>> {
        let bytes = self.tokenizer.bytes(id);
        let is_silent = self.tokenizer.is_control(id) && !self.markers.iter().any(|marker| marker.as_bytes() == bytes);
        let pieces = if is_silent { Vec::new() } else { self.parser.push(&self.decoder.push(&bytes)) };
        if let Some(guide) = &mut self.guide {
            guide.push(id, self.parser.is_reasoning())?;
        } else if is_silent && self.stops.contains(&bytes) {
            let rest = self.finish();
            self.stops.stopped = true;
            return Ok(rest);
        }
        Ok(self.pass_stops(pieces))
    }

    /// For an end-of-text token, which is not pushed: fails if the grammar is not complete.
    pub fn check_end(&mut self) -> Result<()> {
        self.guide.as_mut().map_or(Ok(()), Guide::check_end)
    }

    /// Whether a stop string came. Neither it nor anything after it is sent.
    pub fn stopped(&self) -> bool {
        self.stops.stopped
    }

    /// Whatever was held. Half a character becomes U+FFFD.
    pub fn finish(&mut self) -> Vec<Piece> {
        let mut pieces = self.parser.push(&self.decoder.finish());
        pieces.extend(self.parser.finish());
        let mut pieces = self.pass_stops(pieces);
        add(&mut pieces, Piece::Text(self.stops.finish()));
        pieces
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

/// A search for a marker in text that comes a character at a time.
#[derive(Default)]
struct Search {
    /// White space that is dropped if the marker follows it.
    spaces: String,
    /// The start of the marker.
    partial: String,
}

impl Search {
    /// The text that is now known to precede the marker, and whether the marker is complete.
    fn push(&mut self, c: char, marker: &str, trim: bool) -> (String, bool) {
        let mut before = String::new();
        self.partial.push(c);
        while !marker.starts_with(&self.partial) {
            let first = self.partial.remove(0);
            self.spaces.push(first);
            if !(trim && first.is_whitespace()) {
                before.extend(self.spaces.drain(..));
            }
        }
        let found = self.partial == marker;
        if found {
            *self = Self::default();
        }
        (before, found)
    }

    fn finish(&mut self) -> String {
        let Self { spaces, partial } = std::mem::take(self);
        spaces + &partial
    }
}
