//! What a prompt implies about its answer. The chat template works it out, and the parser and the grammar follow it.

use crate::{
    Deadline, ToolChoice, Tools,
    syntax::{CallsPerAnswer, Channels, ReasoningMarkers, Syntax},
};

/// What an answer may hold besides content. The default is nothing, as for a raw prompt.
#[derive(Clone, Debug, Default)]
pub struct Form {
    /// The markers of reasoning that the answer may begin with, or that the prompt has opened.
    pub(crate) reasoning: Option<ReasoningMarkers>,
    pub(crate) start: AnswerStart,
    /// The model's syntax and its channels, if the answer is a row of messages. It then has no `reasoning` markers.
    pub(crate) messages: Option<(&'static Syntax, &'static Channels)>,
    /// `None` if the conversation offers no tools.
    pub(crate) tool_use: Option<ToolUse>,
    /// The start of the answer's content, if the prompt ends within the assistant's message.
    pub(crate) content_prefix: String,
    /// Whether the answer is the middle of a fill-in-the-middle prompt.
    pub(crate) is_middle: bool,
    /// When to give up compiling the answer's grammar.
    pub(crate) deadline: Deadline,
}

/// Where the prompt ends, relative to the markers of reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum AnswerStart {
    #[default]
    Fresh,
    /// The prompt has opened the reasoning, as when its generation prompt ends with `<think>`.
    InReasoning,
    /// The prompt ends with the closing marker, so the model may yet write the white space that follows that.
    AfterReasoning,
}

/// The tools on offer, and the syntax in which the model calls them.
#[derive(Clone, Debug)]
pub(crate) struct ToolUse {
    pub syntax: &'static Syntax,
    pub tools: Tools,
}

impl ToolUse {
    /// Whether another opener may follow a call.
    pub fn may_reopen(&self) -> bool {
        self.tools.allows_several_calls() && self.syntax.calls_per_answer == CallsPerAnswer::Many
    }
}

impl Form {
    /// The form of the answer to a raw prompt.
    pub fn raw(deadline: Deadline) -> Self {
        Self { deadline, ..Self::default() }
    }

    /// The form of the answer to a fill-in-the-middle prompt.
    pub fn middle(deadline: Deadline) -> Self {
        Self { is_middle: true, ..Self::raw(deadline) }
    }

    /// The tools, if `tool_choice` allows a call.
    pub(crate) fn permitted_tool_use(&self) -> Option<&ToolUse> {
        self.tool_use.as_ref().filter(|tool_use| tool_use.tools.choice != ToolChoice::None)
    }

    /// The tools, if `tool_choice` demands a call.
    pub(crate) fn forced_tool_use(&self) -> Option<&ToolUse> {
        self.tool_use.as_ref().filter(|tool_use| tool_use.tools.is_forced())
    }
}
