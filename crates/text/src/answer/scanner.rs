//! Finding calls where no opening marker announces them, or where the model may only be thinking aloud.
//!
//! Such a call could as well be an example in prose, and must then not be run. So its text is held back, and it counts
//! only if nothing but closing tags follows it. No grammar guides these.

use std::{mem, sync::Arc};

use super::{Piece, add, calls::CallReader, search::Search};
use crate::{
    Tools,
    syntax::{FUNCTION_END, PARAMETER_END, Syntax, TOOL_CALL_END, TOOL_RESPONSE},
};

/// What may be left over after a call's arguments.
const RESIDUE: [&str; 6] = [TOOL_CALL_END, FUNCTION_END, PARAMETER_END, "}", "]", ";"];
const FENCE: &str = "```";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Reasoning,
    Content,
}

/// Text that reads as calls.
#[derive(Default)]
struct Draft {
    text: String,
    pieces: Vec<Piece>,
    /// Whether it counts if the answer ends with it. JSON after prose does not: that is how examples look.
    counts_at_end: bool,
}

pub(super) struct Scanner {
    tools: Arc<Tools>,
    place: Place,
    opener: &'static str,
    starts: Search,
    draft: Draft,
    /// The call of the draft that is being read.
    reader: Option<CallReader>,
    /// After a call: the text since then that may still be residue.
    gap: Option<String>,
    has_text: bool,
    /// Whether the model has begun to make up a tool's result, which ends its turn.
    pub is_over: bool,
}

impl Scanner {
    pub fn new(tools: Arc<Tools>, syntax: Syntax, place: Place) -> Self {
        let opener = syntax.opener();
        let starts = match place {
            Place::Reasoning => format!("{}|<function=", regex_syntax::escape(opener)),
            Place::Content => {
                format!(r#"({FENCE}(json|xml)?\s{{1,4}})?(<function=|(\[\s{{0,16}})?\{{\s{{0,16}}"name")"#)
            }
        };
        Self {
            tools,
            place,
            opener,
            starts: Search::new(&format!(r"\s{{0,16}}({starts})")),
            draft: Draft::default(),
            reader: None,
            gap: None,
            has_text: false,
            is_over: false,
        }
    }

    /// Drops the closing tags of a call that has been read elsewhere.
    pub fn follow_call(&mut self) {
        self.gap = Some(String::new());
    }

    pub fn push(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        for c in text.chars() {
            if let Some(reader) = &mut self.reader {
                self.draft.text.push(c);
                if let Some(unread) = reader.push(c, &mut self.draft.pieces) {
                    self.end_reading(&unread, pieces);
                }
                continue;
            }
            let found = self.starts.push(c);
            self.pass(&found.before, pieces);
            if let Some(start) = found.matched {
                self.begin_reading(&start, pieces);
            }
        }
    }

    /// The calls that the answer would have if it ended now.
    pub fn calls_at_end(&self) -> Option<Vec<Piece>> {
        let mut pieces = self.draft.counts_at_end.then(|| self.draft.pieces.clone())?;
        match &self.reader {
            Some(reader) => reader.last_pieces()?.into_iter().for_each(|piece| add(&mut pieces, piece)),
            None => {
                let rest = format!("{}{}", self.gap.as_deref()?, self.starts.held());
                self.after_residue(&rest).is_empty().then_some(())?;
            }
        }
        are_calls(&pieces).then_some(pieces)
    }

    /// Gives out all that is held: as calls if `may_be_calls` and they are whole, and otherwise as text.
    pub fn finish(&mut self, may_be_calls: bool, pieces: &mut Vec<Piece>) {
        if let Some(calls) = self.calls_at_end().filter(|_| may_be_calls) {
            self.starts.finish();
            self.draft = Draft::default();
            pieces.extend(calls);
        } else {
            let held = self.starts.finish();
            self.pass(&held, pieces);
            self.release_draft(pieces);
        }
        self.reader = None;
        self.gap = None;
    }

    fn begin_reading(&mut self, start: &str, pieces: &mut Vec<Piece>) {
        let call = match start.strip_suffix(self.opener) {
            Some(_) => "",
            None => &start[start.find(['<', '[', '{']).unwrap_or(0)..],
        };
        if self.draft.text.is_empty() {
            self.draft.counts_at_end = !self.has_text || !call.ends_with('"');
        }
        self.draft.text += &start[..start.len() - call.len()];
        self.reader = Some(CallReader::new(self.tools.clone(), false));
        self.push(call, pieces);
    }

    fn end_reading(&mut self, unread: &str, pieces: &mut Vec<Piece>) {
        let has_calls = self.reader.take().is_some_and(|reader| reader.calls > 0) && are_calls(&self.draft.pieces);
        // Of a failed attempt, only a tag that has just begun is looked at again.
        let again =
            if has_calls { unread } else { &unread[unread.rfind('<').filter(|&at| at > 0).unwrap_or(unread.len())..] };
        self.draft.text.truncate(self.draft.text.len() - again.len());
        if has_calls {
            self.follow_call();
        } else {
            self.release_draft(pieces);
            self.gap = None;
        }
        self.push(again, pieces);
    }

    /// Takes text that begins no call.
    fn pass(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        let Some(gap) = &self.gap else { return self.release(text, pieces) };
        let gap = format!("{gap}{text}");
        let rest = self.after_residue(&gap).to_owned();
        let residue = &gap[..gap.len() - rest.len()];
        if !self.draft.text.is_empty() {
            self.draft.text += residue;
            // Prose has no closing marker without an opening one.
            if self.place == Place::Content && residue.contains(TOOL_CALL_END) {
                pieces.extend(mem::take(&mut self.draft).pieces);
            }
        }
        if rest.starts_with(TOOL_RESPONSE) && self.place == Place::Content {
            pieces.extend(mem::take(&mut self.draft).pieces);
            self.is_over = true;
        } else if RESIDUE.iter().chain(&[TOOL_RESPONSE, FENCE]).any(|word| word.starts_with(&rest) && *word != rest) {
            self.gap = Some(rest);
        } else {
            self.gap = None;
            self.release_draft(pieces);
            self.release(&rest, pieces);
        }
    }

    fn after_residue<'a>(&self, mut text: &'a str) -> &'a str {
        let fence = self.draft.text.trim_start().starts_with(FENCE).then_some(&FENCE);
        loop {
            text = text.trim_start();
            match RESIDUE.iter().chain(fence).find_map(|word| text.strip_prefix(word)) {
                Some(rest) => text = rest,
                None => return text,
            }
        }
    }

    fn release_draft(&mut self, pieces: &mut Vec<Piece>) {
        let text = mem::take(&mut self.draft).text;
        self.release(&text, pieces);
    }

    fn release(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        self.has_text |= !text.trim().is_empty();
        add(pieces, self.place.piece(text));
    }
}

impl Place {
    pub fn piece(self, text: &str) -> Piece {
        match self {
            Self::Reasoning => Piece::Reasoning(text.into()),
            Self::Content => Piece::Text(text.into()),
        }
    }
}

/// Whether the pieces are one or more calls, each with JSON as its arguments.
fn are_calls(pieces: &[Piece]) -> bool {
    let is_call = |call: &[Piece]| match call {
        [Piece::Call(_), Piece::Arguments(json)] => serde_json::from_str::<serde::de::IgnoredAny>(json).is_ok(),
        _ => false,
    };
    !pieces.is_empty() && pieces.chunks(2).all(is_call)
}
