//! What one generation has produced so far: its tokens, and its text in blocks.

use super::{job::ToolName, lines::LineLimits};
use lowbeam::Token;
use std::ops::Range;

#[derive(Debug, PartialEq)]
pub enum BlockKind {
    Text,
    Reasoning,
    /// The block's text is the call's arguments.
    ToolCall(ToolName),
}

/// A stretch of an answer that is all of one kind.
pub struct Block {
    pub kind: BlockKind,
    /// A random id, by which a tool's result refers to its call.
    pub id: String,
    pub text: String,
    /// The indices in [`Answer::tokens`] of the tokens that made it.
    pub tokens: Range<usize>,
}

/// Why an answer has ended.
#[derive(Debug, PartialEq)]
pub enum EndReason {
    /// The model ended its turn, and called no tool.
    EndOfText,
    /// The model waits for the results of its tool calls.
    ToolCalls,
    StopString(String),
    /// A stop string came within JSON, which is then unfinished.
    StopStringInJson(String),
    /// It reached the limit of its tokens, of its reasoning or of its lines.
    MaxTokens,
    ContextFull,
    /// It had fallen into a loop.
    Repetition,
}

/// One of a request's answers. OpenAI calls it a choice.
#[derive(Default)]
pub struct Answer {
    pub blocks: Vec<Block>,
    /// The generated tokens.
    pub tokens: Vec<Token>,
    /// The prompt's tokens, if their log-probabilities were asked for.
    pub scored_prompt: Vec<Token>,
    /// How many of the blocks are tool calls.
    pub tool_calls: usize,
    /// It is `None` while the answer goes on.
    pub end: Option<EndReason>,
    pub prompt_tokens: usize,
    /// Those of the prompt's tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    /// How many tokens there were when text was last reported.
    pub(super) reported_tokens: usize,
    pub(super) reasoning_tokens: usize,
    pub(super) line_limits: LineLimits,
}

impl Answer {
    /// The tokens that have come since text was last reported. Several may be needed to release one piece of text.
    pub fn unreported_tokens(&self) -> &[Token] {
        &self.tokens[self.reported_tokens..]
    }

    /// The text of all blocks of a kind, joined.
    pub fn text_of(&self, kind: &BlockKind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    /// Why it has ended, in OpenAI's words.
    pub fn finish_reason(&self) -> Option<&'static str> {
        use EndReason::*;
        self.end.as_ref().map(|end| match end {
            EndOfText | StopString(_) => "stop",
            ToolCalls => "tool_calls",
            MaxTokens | ContextFull | Repetition | StopStringInJson(_) => "length",
        })
    }

    /// A cause that OpenAI's finish reasons have no word for.
    pub fn finish_detail(&self) -> Option<&'static str> {
        self.has_looped().then_some("repetition")
    }

    /// Whether something ended it before it was complete.
    pub fn is_cut_short(&self) -> bool {
        self.finish_reason() == Some("length")
    }

    /// Whether it was ended because it kept repeating itself.
    pub fn has_looped(&self) -> bool {
        self.end == Some(EndReason::Repetition)
    }
}

/// What has just happened to an answer. A block that is named here is always the answer's last.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    /// A token was generated. Any text that it releases follows as a change of its own.
    Token,
    BlockOpened(&'a Block),
    /// This text was appended to the block.
    TextAdded(&'a Block, &'a str),
    BlockClosed(&'a Block),
    Ended,
    /// Nothing else is ready for now.
    Idle,
}
