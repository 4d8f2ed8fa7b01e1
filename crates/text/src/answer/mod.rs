//! From an answer's tokens to its reasoning, content and tool calls, as they stream.
//!
//! Tokens pass in turn through the `detokenizer`, a parser, the `validator` and the `stop_strings`. The parser is
//! `inline` if reasoning and calls stand between markers in the text, and `messages` if each has a message of its own.
//!
//! With tools or a constraint, a [`Reader`] also has a [`Guide`] for constrained decoding, whose grammar allows only
//! what the parser can read. Both see the same bytes, so they agree however the text is split into tokens.

mod calls;
mod detokenizer;
mod inline;
mod messages;
mod piece;
mod scanner;
mod search;
mod stop_strings;
mod validator;

use std::sync::Arc;

use crate::{Constraint, Form, Result, Tokenizer, grammar::Guide};
use detokenizer::Detokenizer;
use inline::InlineParser;
use messages::MessageParser;
pub use piece::Piece;
use piece::push_piece;
use stop_strings::StopStrings;
use validator::AnswerValidator;

/// Why an answer has no more text.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The model ended its turn.
    ByModel,
    /// A limit or a stop string cut it short.
    Truncated,
}

/// Splits an answer's text into reasoning, content and tool calls. It is a state machine over characters, so it makes
/// no difference how the text is cut into tokens.
trait AnswerParser: Send {
    /// Takes more text, and returns the pieces that it has decided.
    fn push(&mut self, text: &str) -> Vec<Piece>;

    /// Returns what was held back. A call that is cut short gets nothing more.
    fn finish(&mut self, ending: Ending) -> Vec<Piece>;

    /// Whether it is between the markers of reasoning.
    fn is_between_reasoning_markers(&self) -> bool {
        false
    }

    /// Whether the model has gone past the end of its turn, to make up a tool's result.
    fn has_overrun_turn(&self) -> bool {
        false
    }

    /// The calls at the end of the reasoning, which are the answer if it ends now.
    fn calls_in_reasoning(&self) -> Option<Vec<Piece>> {
        None
    }
}

/// Reads one answer, token by token. The work for a token does not grow with the answer.
pub struct Reader {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    parser: Box<dyn AnswerParser>,
    validator: AnswerValidator,
    /// They apply to the content alone, and not to reasoning or calls.
    stop_strings: StopStrings,
    /// `None` if any token may come.
    guide: Option<Guide>,
    /// The markers that the parser must see. Any other control token has no text.
    visible_markers: Vec<&'static str>,
    /// Whether the tokens of fill-in-the-middle end the answer too.
    ends_at_fim_tokens: bool,
}

impl Reader {
    /// A reader for the answer to `prompt`. This compiles the grammar, if there is a constraint or there are tools.
    pub fn new(
        tokenizer: Arc<Tokenizer>,
        prompt: &[u32],
        stops: &[String],
        form: Form,
        constraint: Option<&Constraint>,
    ) -> Result<Self> {
        let guide = Guide::new(&tokenizer, &form, constraint)?;
        let visible_markers = match (form.messages, form.reasoning) {
            _ if guide.is_some() => tokenizer.answer_markers.clone(),
            (Some((syntax, _)), _) => syntax.markers.into(),
            (None, Some(markers)) => markers.tokens.into(),
            (None, None) => Vec::new(),
        };
        let parser: Box<dyn AnswerParser> = match form.messages {
            Some((syntax, channels)) => Box::new(MessageParser::new(syntax, channels, &form, constraint)),
            None => Box::new(InlineParser::new(&form, constraint)),
        };
        // After any text a leading space belongs to the answer. Under a grammar the parser must see every byte.
        let starts_text = !form.is_middle && prompt.iter().all(|&id| tokenizer.is_control(id));
        let strips_space = tokenizer.has_space_prefix() && starts_text && guide.is_none();
        Ok(Self {
            tokenizer,
            detokenizer: Detokenizer::new(strips_space),
            parser,
            validator: AnswerValidator::new(&form, constraint),
            stop_strings: StopStrings::new(stops),
            // A grammar decides by itself where its answer may end.
            ends_at_fim_tokens: form.is_middle && guide.is_none(),
            guide,
            visible_markers,
        })
    }

    /// Whether this token ends the answer. The caller should then [`end`](Self::end) it, and not push the token.
    pub fn is_eos(&self, id: u32) -> bool {
        self.tokenizer.is_eos(id) || (self.ends_at_fim_tokens && self.tokenizer.is_fim_token(id))
    }

    /// Whether each token must be sampled from logits that went through [`Reader::mask`].
    pub fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    /// The keywords of the schemas that the token masks do not enforce.
    pub fn unenforced(&self) -> Vec<&'static str> {
        self.guide.as_ref().map_or_else(Vec::new, Guide::unenforced)
    }

    /// Applies the token mask: sets the logits of the tokens that may not come next to `f32::MIN`. The row may be
    /// longer or shorter than the vocabulary.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let reasoning_ends_with_calls = self.reasoning_ends_with_valid_calls();
        match &mut self.guide {
            Some(guide) => guide.mask(logits, reasoning_ends_with_calls),
            None => Ok(()),
        }
    }

    /// Takes the next token, and returns what is now safe to send, which may be nothing. A control token has no text,
    /// but stops an unguided answer if it is a stop string.
    pub fn push(&mut self, id: u32) -> Result<Vec<Piece>> {
        let bytes = self.tokenizer.bytes(id);
        let is_hidden =
            self.tokenizer.is_control(id) && !self.visible_markers.iter().any(|marker| marker.as_bytes() == bytes);
        let pieces = if is_hidden { Vec::new() } else { self.parser.push(&self.detokenizer.push(&bytes)) };
        if let Some(guide) = &mut self.guide {
            guide.push(id, self.parser.is_between_reasoning_markers())?;
        } else if is_hidden && self.stop_strings.contains(&bytes) {
            let held_back = self.cut();
            self.stop_strings.stop();
            return Ok(held_back);
        }
        let pieces = self.validator.filter(pieces)?;
        Ok(self.apply_stop_strings(pieces))
    }

    /// Whether the grammar lets the answer go on with these tokens, outside any reasoning, and then end. The reader
    /// stays where it is, so many texts can be tried with one compiled grammar.
    pub fn may_end_with(&self, ids: impl IntoIterator<Item = u32>) -> bool {
        let Some(mut guide) = self.guide.clone() else { return true };
        ids.into_iter().all(|id| guide.push(id, false).is_ok()) && guide.check_end().is_ok()
    }

    /// Whether a stop string came. Neither it nor anything after it is sent.
    pub fn stopped(&self) -> bool {
        self.stop_strings.has_stopped()
    }

    /// Whether the model has begun to make up a tool's result. The caller should then [`end`](Self::end) the answer.
    pub fn is_over(&self) -> bool {
        self.parser.has_overrun_turn()
    }

    /// Ends the answer at an EOS token, which is not pushed, and returns what was held back. Fails if the answer breaks
    /// its grammar, its constraint's schema, or that of a strict tool.
    pub fn end(&mut self) -> Result<Vec<Piece>> {
        if !self.reasoning_ends_with_valid_calls()
            && !self.is_over()
            && let Some(guide) = &mut self.guide
        {
            guide.check_end()?;
        }
        let pieces = self.flush(Ending::ByModel)?;
        self.validator.check_end()?;
        Ok(pieces)
    }

    /// Ends an answer that a limit has cut short, and returns what was held back. Half a character becomes U+FFFD.
    pub fn cut(&mut self) -> Vec<Piece> {
        // This fails only if the text follows a broken call, and the limit is already the reason to report.
        self.flush(Ending::Truncated).unwrap_or_default()
    }

    /// Whether the model has written calls at the end of its reasoning that will do as the answer.
    fn reasoning_ends_with_valid_calls(&self) -> bool {
        self.parser.calls_in_reasoning().is_some_and(|calls| self.validator.accepts_calls(&calls))
    }

    fn flush(&mut self, ending: Ending) -> Result<Vec<Piece>> {
        let mut pieces = self.parser.push(&self.detokenizer.finish());
        pieces.extend(self.parser.finish(ending));
        let pieces = self.validator.filter(pieces)?;
        let mut pieces = self.apply_stop_strings(pieces);
        push_piece(&mut pieces, Piece::Text(self.stop_strings.finish()));
        Ok(pieces)
    }

    fn apply_stop_strings(&mut self, pieces: Vec<Piece>) -> Vec<Piece> {
        let mut to_send = Vec::new();
        for piece in pieces {
            if self.stop_strings.has_stopped() {
                break;
            }
            if let Piece::Text(text) = piece {
                push_piece(&mut to_send, Piece::Text(self.stop_strings.push(&text)));
            } else {
                // No stop string spans a call or reasoning, so the content before this one can go.
                push_piece(&mut to_send, Piece::Text(self.stop_strings.finish()));
                to_send.push(piece);
            }
        }
        to_send
    }
}
