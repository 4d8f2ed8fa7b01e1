//! Which syntax a template has and how much of a tool's use it shows, found by rendering a trial call.

use serde_json::{Value as Json, json};

use super::{ChatTemplate, RenderOptions, history, supplements::ToolRendering};
use crate::{
    Tokenizer, Tool,
    syntax::{SYNTAXES, Supplement, Syntax},
};

const PROBE_TOOL: &str = "trial_tool";
pub(super) const PROBE_RESULT: &str = "trial_result";

/// A template's syntax.
#[derive(Clone, Copy)]
pub(super) struct Recognized {
    pub syntax: &'static Syntax,
    /// Whether the template takes a call's arguments only as a string of JSON.
    pub needs_string_arguments: bool,
}

impl ChatTemplate {
    /// `source` is the template's text.
    pub(super) fn recognize_syntax(&self, source: &str, tokenizer: &Tokenizer) -> Option<Recognized> {
        for needs_string_arguments in [false, true] {
            let prompt = self.probe_call(needs_string_arguments, probe_tools());
            if let Some(syntax) = SYNTAXES.into_iter().find(|syntax| syntax.is_in(&prompt, PROBE_TOOL)) {
                return Some(Recognized { syntax, needs_string_arguments });
            }
        }
        let is_implied = |syntax: &&Syntax| {
            let hints = syntax.source_hints;
            !hints.is_empty() && hints.iter().all(|hint| source.contains(hint)) && has_tokens(tokenizer, syntax)
        };
        SYNTAXES.into_iter().find(is_implied).map(|syntax| Recognized { syntax, needs_string_arguments: false })
    }

    /// How a conversation is rendered in the model's own syntax, with `tools` on offer or with none. `None` if the
    /// template would drop something for which the syntax has no supplement.
    pub(super) fn probe_tool_rendering(
        &self,
        tokenizer: &Tokenizer,
        tools: Option<Vec<Json>>,
    ) -> Option<ToolRendering> {
        let Recognized { syntax, needs_string_arguments } = self.recognized?;
        let question = &probe_tool_conversation(false)[..1];
        let shows_tools = tools.is_none() || self.probe_with_tools(question, tools.clone()).contains(PROBE_TOOL);
        let prompt = self.probe_call(needs_string_arguments, tools);
        let shows_calls = syntax.is_in(&prompt, PROBE_TOOL);

        // A distilled model may have its teacher's template, but neither its tokens nor its training.
        let supplement = |supplement: Option<Supplement>| supplement.filter(|_| has_tokens(tokenizer, syntax));
        let rendering = ToolRendering {
            syntax,
            tools: if shows_tools { None } else { Some(supplement(syntax.tools_supplement)?) },
            calls: if shows_calls { None } else { Some(supplement(syntax.calls_supplement)?) },
            results_as_user: false,
        };
        prompt.contains(PROBE_RESULT).then_some(rendering)
    }

    pub(super) fn probe_with_tools(&self, messages: &[Json], tools: Option<Vec<Json>>) -> String {
        self.probe(messages, RenderOptions { tools, ..Default::default() })
    }

    /// The prompt for a question, a call and its result.
    fn probe_call(&self, has_string_arguments: bool, tools: Option<Vec<Json>>) -> String {
        self.probe_with_tools(&probe_tool_conversation(has_string_arguments)[..3], tools)
    }
}

fn has_tokens(tokenizer: &Tokenizer, syntax: &Syntax) -> bool {
    syntax.markers.first().is_some_and(|marker| tokenizer.id(marker).is_some())
}

pub(super) fn probe_tools() -> Option<Vec<Json>> {
    let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A."}}});
    let tool =
        Tool { name: PROBE_TOOL.into(), description: Some("B.".into()), parameters: Some(parameters), strict: false };
    Some(vec![tool.to_json()])
}

/// A question, a call, its result, and another question.
pub(super) fn probe_tool_conversation(has_string_arguments: bool) -> [Json; 4] {
    // It has the nine letters and digits that Mistral's templates demand.
    let id = "trial0001";
    let call = json!({"id": id, "type": "function", "function": {"name": PROBE_TOOL, "arguments": {"a": "b"}}});
    let mut answer = json!({"role": "assistant", "content": "", "tool_calls": [call]});
    if has_string_arguments {
        history::stringify_arguments(&mut answer);
    }
    [
        json!({"role": "user", "content": "C?"}),
        answer,
        json!({"role": "tool", "content": PROBE_RESULT, "tool_call_id": id, "name": PROBE_TOOL}),
        json!({"role": "user", "content": "trial_question"}),
    ]
}
