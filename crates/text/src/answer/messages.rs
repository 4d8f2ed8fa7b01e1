//! Splitting an answer that is a row of messages, each with a header that says whom it is for.
//!
//! An answer with no tools and no constraint has no grammar, so its headers may be anything. No text is lost for that.

use std::{mem, sync::Arc};

use fancy_regex::Regex;
use regex_syntax::escape;

use super::{
    AnswerParser, Ending,
    calls::{CallOrigin, ToolCallParser},
    piece::{Channel, Piece, push_piece, push_pieces},
    search::Search,
};
use crate::{
    Constraint, Form,
    form::ToolUse,
    syntax::{Channels, Pattern, Syntax},
};

/// What stands between the texts of two messages of one channel.
const BETWEEN_MESSAGES: &str = "\n\n";

enum MessageState {
    /// Before a message. The search is for its header, after the closer and the opener if those are still due.
    Header(Search),
    Text(Channel),
    /// Content under a constraint, which may spell anything, and which no message follows.
    ConstrainedContent,
    Call(ToolCallParser),
}

pub(super) struct MessageParser {
    syntax: &'static Syntax,
    channels: &'static Channels,
    /// `None` if no call can come.
    tool_use: Option<Arc<ToolUse>>,
    is_constrained: bool,
    state: MessageState,
    /// The search for the end of a message of text.
    closer: Search,
    /// Whether the present message has had any text.
    has_message_text: bool,
    /// The channels that have had any text.
    used_channels: Vec<Channel>,
    /// The pieces that have not been returned yet.
    pieces: Vec<Piece>,
}

impl MessageParser {
    pub fn new(
        syntax: &'static Syntax,
        channels: &'static Channels,
        form: &Form,
        constraint: Option<&Constraint>,
    ) -> Self {
        let mut parser = Self {
            syntax,
            channels,
            tool_use: form.permitted_tool_use().cloned().map(Arc::new),
            is_constrained: constraint.is_some() && form.forced_tool_use().is_none(),
            state: MessageState::ConstrainedContent,
            closer: Search::for_marker(syntax.closer),
            has_message_text: false,
            used_channels: Vec::new(),
            pieces: Vec::new(),
        };
        if form.content_prefix.is_empty() {
            parser.expect_header();
        } else {
            parser.begin_text(Channel::Content);
        }
        parser
    }

    fn expect_header(&mut self) {
        let Syntax { opener, closer, .. } = self.syntax;
        let header = format!("({})?({})?{}", escape(closer), escape(opener), self.channels.any_header.regex());
        self.state = MessageState::Header(Search::anchored(&header));
    }

    fn begin_text(&mut self, channel: Channel) {
        let is_constrained = self.is_constrained && channel == Channel::Content;
        self.state = if is_constrained { MessageState::ConstrainedContent } else { MessageState::Text(channel) };
        self.has_message_text = false;
    }

    /// `text` is the match of the search for a header.
    fn begin_message(&mut self, text: &str) {
        let text = text.strip_prefix(self.syntax.closer).unwrap_or(text);
        let header = text.strip_prefix(self.syntax.opener).unwrap_or(text);
        if is_match(self.channels.reasoning_header, header) {
            self.begin_text(Channel::Reasoning);
        } else if is_match(self.channels.content_header, header) || !header.contains(self.channels.recipient_mark) {
            self.begin_text(Channel::Content);
        } else if let Some(tool_use) = &self.tool_use {
            self.state = MessageState::Call(ToolCallParser::new(tool_use.clone(), CallOrigin::Announced));
            self.read(header);
        } else {
            // The model addresses a tool that is not on offer, such as one that it was trained with.
            self.begin_text(Channel::Reasoning);
        }
    }

    /// Takes text for content that stands where a header should. Its markers are dropped.
    fn begin_without_header(&mut self, text: &str) {
        let mut text = text.replace(self.syntax.opener, "");
        for marker in self.syntax.markers {
            text = text.replace(marker, "");
        }
        self.begin_text(Channel::Content);
        self.read(&text);
    }

    fn emit(&mut self, channel: Channel, text: &str) {
        let is_first = !self.has_message_text;
        let text = if is_first && channel == Channel::Reasoning { text.trim_start() } else { text };
        if text.is_empty() {
            return;
        }
        if !self.used_channels.contains(&channel) {
            self.used_channels.push(channel);
        } else if is_first {
            push_piece(&mut self.pieces, channel.piece(BETWEEN_MESSAGES));
        }
        self.has_message_text = true;
        push_piece(&mut self.pieces, channel.piece(text));
    }

    fn read(&mut self, text: &str) {
        for c in text.chars() {
            self.step(c);
        }
    }

    fn step(&mut self, c: char) {
        match &mut self.state {
            MessageState::Header(search) => {
                let found = search.push(c);
                if let Some(header) = found.matched {
                    self.begin_message(&header);
                } else if let Some(before) = found.released.strip_suffix(c) {
                    // The last character may itself begin a marker.
                    self.begin_without_header(before);
                    self.step(c);
                }
            }
            MessageState::Text(channel) => {
                let channel = *channel;
                let found = self.closer.push(c);
                self.emit(channel, &found.released);
                if found.matched.is_some() {
                    self.expect_header();
                }
            }
            MessageState::ConstrainedContent => push_piece(&mut self.pieces, Piece::Text(c.into())),
            MessageState::Call(parser) => {
                if let Some(leftover) = parser.push(c, &mut self.pieces) {
                    self.expect_header();
                    self.read(&leftover);
                }
            }
        }
    }
}

impl AnswerParser for MessageParser {
    fn push(&mut self, text: &str) -> Vec<Piece> {
        self.read(text);
        mem::take(&mut self.pieces)
    }

    fn finish(&mut self, ending: Ending) -> Vec<Piece> {
        // The start of a header is no text if a limit has cut it short.
        if let MessageState::Header(search) = &mut self.state
            && ending == Ending::ByModel
        {
            let pending = search.finish();
            self.begin_without_header(&pending);
        }
        let pending = self.closer.finish();
        match &self.state {
            MessageState::Text(Channel::Reasoning) => self.emit(Channel::Reasoning, pending.trim_end()),
            MessageState::Text(Channel::Content) => self.emit(Channel::Content, &pending),
            MessageState::Call(parser) if ending == Ending::ByModel => {
                push_pieces(&mut self.pieces, parser.closing_pieces().unwrap_or_default());
            }
            _ => {}
        }
        mem::take(&mut self.pieces)
    }
}

fn is_match(pattern: Pattern, header: &str) -> bool {
    let regex = Regex::new(&format!("^({})$", pattern.regex())).expect("lowbeam's own patterns are valid");
    regex.is_match(header).unwrap_or(false)
}
