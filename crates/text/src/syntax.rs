//! How each model family spells reasoning and tool calls.
//!
//! A *marker* is a fixed text such as `<tool_call>`. Where a tokenizer has a token for one, that token stands for the
//! text. The regular expressions here are shared by the grammar of tool calls and by the tool-call parser, which must
//! agree on them.

use regex_syntax::escape;

// The markers of Hermes and Qwen.
pub(crate) const TOOL_CALL: &str = "<tool_call>";
pub(crate) const TOOL_CALL_END: &str = "</tool_call>";
pub(crate) const TOOL_RESPONSE: &str = "<tool_response>";
pub(crate) const TOOL_RESPONSE_END: &str = "</tool_response>";
pub(crate) const FUNCTION_END: &str = "</function>";
pub(crate) const PARAMETER_END: &str = "</parameter>";
const THINK: ReasoningMarkers = ReasoningMarkers { open: "<think>", close: "</think>", newlines_after: 2 };

// The marker of Llama 3.
const PYTHON_TAG: &str = "<|python_tag|>";

// The markers of Mistral.
const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const CALL_ID: &str = "[CALL_ID]";
pub(crate) const ARGS: &str = "[ARGS]";
const MISTRAL_THINK: ReasoningMarkers = ReasoningMarkers { open: "[THINK]", close: "[/THINK]", newlines_after: 0 };

/// The markers for which a vocabulary may have a token.
pub(crate) const MARKERS: [&str; 12] = [
    THINK.open,
    THINK.close,
    MISTRAL_THINK.open,
    MISTRAL_THINK.close,
    TOOL_CALL,
    TOOL_CALL_END,
    TOOL_RESPONSE,
    TOOL_RESPONSE_END,
    PYTHON_TAG,
    TOOL_CALLS,
    CALL_ID,
    ARGS,
];

/// Matches the white space that may stand between the words and tags of a call. It is bounded, because a weak model
/// fills whatever room there is.
pub(crate) const SPACE: &str = r"( ?(\r?\n){1,2}( {1,8}|\t{1,2})?| )?";
/// Matches `</parameter>` and the ways that models misspell it: `</parameter/>`, `</parameter1>`,
/// `</parameter_function>`.
pub(crate) const LOOSE_PARAMETER_END: &str = "</parameter([/0-9]|_?function)?>?";

/// How much white space may precede reasoning, in characters.
const MAX_SPACES_BEFORE_REASONING: usize = 16;

/// The markers around a model's reasoning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReasoningMarkers {
    pub open: &'static str,
    pub close: &'static str,
    /// How many line breaks the family puts between `close` and the content.
    pub newlines_after: usize,
}

impl ReasoningMarkers {
    /// The markers that a chat template's source mentions, if any.
    pub fn find_in_template(source: &str) -> Option<Self> {
        let is_mentioned = |markers: &Self| source.contains(markers.open) || source.contains(markers.close);
        [THINK, MISTRAL_THINK].into_iter().find(is_mentioned)
    }

    /// Matches the start of an answer that opens its reasoning.
    pub fn opening_regex(self) -> String {
        format!(r"\s{{0,{MAX_SPACES_BEFORE_REASONING}}}{}", escape(self.open))
    }
}

/// The format in which a model writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallSyntax {
    /// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`, on lines of their own
    Xml,
    /// `{"name": "f", "parameters": {"a": 1}}`, as the whole answer or after `<|python_tag|>`
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{"a": 1}`, maybe with `[CALL_ID]` and an id after the name
    MistralArgs,
    /// `<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>`, once, at the end of the answer. lowbeam teaches
    /// this to models whose template has no tools. It is a list because a list ends: given one marker for each call,
    /// such a model would repeat itself.
    Fallback,
}

impl CallSyntax {
    /// Recognises the syntax in a rendered `prompt` that holds a call of the tool `name`.
    pub fn detect(prompt: &str, name: &str) -> Option<Self> {
        let without_spaces: String = prompt.split_whitespace().collect();
        let call_starts = [
            (Self::Hermes, format!(r#"{TOOL_CALL}{{"name":"{name}","arguments":"#)),
            (Self::Xml, format!("{TOOL_CALL}<function={name}><parameter=")),
            (Self::Llama, format!(r#"<|end_header_id|>{{"name":"{name}","parameters":"#)),
            (Self::Llama, format!(r#"{PYTHON_TAG}{{"name":"{name}","parameters":"#)),
            (Self::MistralList, format!(r#"{TOOL_CALLS}[{{"name":"{name}","arguments":"#)),
            (Self::MistralArgs, format!("{TOOL_CALLS}{name}{ARGS}")),
            (Self::MistralArgs, format!("{TOOL_CALLS}{name}{CALL_ID}")),
        ];
        call_starts.into_iter().find(|(_, start)| without_spaces.contains(start)).map(|(syntax, _)| syntax)
    }

    /// The marker that begins a call, wherever it stands in the answer.
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::Xml | Self::Fallback => TOOL_CALL,
            Self::Llama => PYTHON_TAG,
            Self::MistralList | Self::MistralArgs => TOOL_CALLS,
        }
    }
}

/// Matches a JSON call from after its `{` up to the tool's name. Llama may first write `"type": "function"`.
pub(crate) fn name_key(syntax: CallSyntax) -> String {
    let type_field = match syntax {
        CallSyntax::Llama => format!(r#"("type" ?: ?"function",{SPACE})?"#),
        _ => String::new(),
    };
    format!(r#"{SPACE}{type_field}"name" ?: ?"#)
}

/// Matches the key of a JSON call's arguments. Models mix up the families' two words for it, so either will do.
pub(crate) fn arguments_key() -> String {
    format!(r#"{SPACE}"(arguments|parameters)" ?:"#)
}

/// Matches Llama's call of one of these tools, up to its arguments. The call has no marker, so it takes all of this to
/// tell it from content.
pub(crate) fn llama_head<'a>(tool_names: impl Iterator<Item = &'a str>) -> String {
    format!(r#"{SPACE}\{{{}"({})" ?,{}"#, name_key(CallSyntax::Llama), any_of(tool_names), arguments_key())
}

/// In the XML syntax, matches what ends a text value and also the call.
///
/// A value may itself hold XML, so one closing tag is not enough: it takes two, or one on a line of its own.
pub(crate) fn xml_call_end() -> String {
    let on_its_own_line = format!(r"\n{PARAMETER_END}{SPACE}{FUNCTION_END}");
    let both_closed =
        format!("{LOOSE_PARAMETER_END}{SPACE}{FUNCTION_END}{SPACE}({TOOL_CALL_END}|{TOOL_CALL}|<function=)");
    let one_closed = format!("({LOOSE_PARAMETER_END}|{FUNCTION_END}){SPACE}{TOOL_CALL_END}");
    format!("{on_its_own_line}|{both_closed}|{one_closed}")
}

/// In the XML syntax, matches the closing tags after which an answer may end although its call has not.
pub(crate) fn xml_loose_ends() -> String {
    format!("(({LOOSE_PARAMETER_END}|{FUNCTION_END}|{TOOL_CALL_END}){SPACE}){{1,3}}")
}

/// In the XML syntax, matches what ends a text value of an enforced call and begins the next parameter.
pub(crate) fn xml_next_parameter() -> String {
    format!(r"({LOOSE_PARAMETER_END}{SPACE}|\n)<parameter=")
}

/// Matches any one of these texts.
pub(crate) fn any_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.map(escape).collect::<Vec<_>>().join("|")
}
