//! What a prompt implies about its answer. The chat template works it out, and the parser and the grammar follow it.

use crate::{
    Deadline, Tools,
    syntax::{CallSyntax, ReasoningMarkers},
};

/// What an answer may hold besides content. The default is nothing, as for a raw prompt.
#[derive(Clone, Debug, Default)]
pub struct Form {
    /// `None` if the answer can have no reasoning.
    pub(crate) reasoning: Option<ReasoningMarkers>,
    /// Whether the prompt has already opened the reasoning, as when its generation prompt ends with `<think>`.
    pub(crate) starts_in_reasoning: bool,
    /// `None` if the conversation offers no tools.
    pub(crate) tool_use: Option<ToolUse>,
    /// The start of the answer's content, if the prompt ends within the assistant's message.
    pub(crate) content_prefix: String,
    /// When to give up compiling the answer's grammar.
    pub(crate) deadline: Deadline,
}

/// The tools on offer, and the syntax in which the model calls them.
#[derive(Clone, Debug)]
pub(crate) struct ToolUse {
    pub syntax: CallSyntax,
    pub tools: Tools,
}

impl Form {
    /// The form of the answer to a raw prompt.
    pub fn raw(deadline: Deadline) -> Self {
        Self { deadline, ..Self::default() }
    }

    /// The tools, if `tool_choice` demands a call.
    pub(crate) fn forced_tool_use(&self) -> Option<&ToolUse> {
        self.tool_use.as_ref().filter(|tool_use| tool_use.tools.is_forced())
    }
}
