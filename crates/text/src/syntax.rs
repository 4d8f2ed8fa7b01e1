//! How the families mark reasoning and tool calls.
//!
//! A marker is text. Where a tokenizer has a control token for one, that token stands for the text.
//! The regular expressions here are shared by the grammar of calls and by their parser, which must agree on them.

use regex_syntax::escape;

pub(crate) const TOOL_CALL: &str = "<tool_call>";
pub(crate) const TOOL_CALL_END: &str = "</tool_call>";
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";
pub(crate) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const CALL_ID: &str = "[CALL_ID]";
pub(crate) const ARGS: &str = "[ARGS]";
pub(crate) const TOOL_RESPONSE: &str = "<tool_response>";
pub(crate) const TOOL_RESPONSE_END: &str = "</tool_response>";
pub(crate) const FUNCTION_END: &str = "</function>";
pub(crate) const PARAMETER_END: &str = "</parameter>";

/// The white space that may stand between the words and tags of a call. A weak model fills whatever room there is.
pub(crate) const SPACE: &str = r"( ?(\r?\n){1,2}( {1,8}|\t{1,2})?| )?";
/// `</parameter>`, and its slips: `</parameter/>`, `</parameter1>`, `</parameter_function>`.
pub(crate) const LOOSE_PARAMETER_END: &str = "</parameter([/0-9]|_?function)?>?";

const THINK: Thinking = Thinking { open: "<think>", close: "</think>", gap: 2 };
const MISTRAL_THINK: Thinking = Thinking { open: "[THINK]", close: "[/THINK]", gap: 0 };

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

/// How much white space may precede reasoning, in characters.
pub(crate) const MAX_SPACES_BEFORE_REASONING: usize = 16;

/// What stands around reasoning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// The line breaks that the family puts between `close` and the answer.
    pub gap: usize,
}

impl Thinking {
    pub fn of_template(source: &str) -> Option<Self> {
        [THINK, MISTRAL_THINK].into_iter().find(|marks| source.contains(marks.open) || source.contains(marks.close))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syntax {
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
    /// `<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>`, once, and then the end: taught to models whose
    /// template has no tools. A list has an end, where a model that knows no end of its own would repeat itself.
    Fallback,
}

impl Syntax {
    /// The syntax in which `prompt` calls the tool `name`.
    pub fn of_call(prompt: &str, name: &str) -> Option<Self> {
        let dense: String = prompt.split_whitespace().collect();
        let forms = [
            (Self::Hermes, format!(r#"{TOOL_CALL}{{"name":"{name}","arguments":"#)),
            (Self::Xml, format!("{TOOL_CALL}<function={name}><parameter=")),
            (Self::Llama, format!(r#"<|end_header_id|>{{"name":"{name}","parameters":"#)),
            (Self::Llama, format!(r#"{PYTHON_TAG}{{"name":"{name}","parameters":"#)),
            (Self::MistralList, format!(r#"{TOOL_CALLS}[{{"name":"{name}","arguments":"#)),
            (Self::MistralArgs, format!("{TOOL_CALLS}{name}{ARGS}")),
            (Self::MistralArgs, format!("{TOOL_CALLS}{name}{CALL_ID}")),
        ];
        forms.into_iter().find(|(_, form)| dense.contains(form)).map(|(syntax, _)| syntax)
    }

    /// What begins a call, wherever it stands in the answer.
    pub fn opener(self) -> &'static str {
        match self {
            Self::Hermes | Self::Xml | Self::Fallback => TOOL_CALL,
            Self::Llama => PYTHON_TAG,
            Self::MistralList | Self::MistralArgs => TOOL_CALLS,
        }
    }
}

/// A JSON call up to its name. Llama may say first that it is a function.
pub(crate) fn name_key(syntax: Syntax) -> String {
    let kind = if syntax == Syntax::Llama { format!(r#"("type" ?: ?"function",{SPACE})?"#) } else { String::new() };
    format!(r#"{SPACE}{kind}"name" ?: ?"#)
}

/// The key of a JSON call's arguments. Models mix up the families' two words for it.
pub(crate) fn arguments_key() -> String {
    format!(r#"{SPACE}"(arguments|parameters)" ?:"#)
}

/// Llama's call has no marker, so only the whole of it up to its arguments tells it from content.
pub(crate) fn llama_head<'a>(names: impl Iterator<Item = &'a str>) -> String {
    format!(r#"{SPACE}\{{{}"({})" ?,{}"#, name_key(Syntax::Llama), any_of(names), arguments_key())
}

/// In XML, what ends a text value and also the call.
///
/// A value may itself hold XML, so one closing tag is not enough: it takes two, or one on a line of its own.
pub(crate) fn xml_call_end() -> String {
    let parameter = LOOSE_PARAMETER_END;
    let closed = format!("{parameter}{SPACE}{FUNCTION_END}{SPACE}({TOOL_CALL_END}|{TOOL_CALL}|<function=)");
    format!(r"\n{PARAMETER_END}{SPACE}{FUNCTION_END}|{closed}|({parameter}|{FUNCTION_END}){SPACE}{TOOL_CALL_END}")
}

/// In XML, the closing tags after which an answer may end although its call has not.
pub(crate) fn xml_loose_ends() -> String {
    format!("(({LOOSE_PARAMETER_END}|{FUNCTION_END}|{TOOL_CALL_END}){SPACE}){{1,3}}")
}

/// In XML, what ends a text value that is held to a schema and begins the next.
pub(crate) fn xml_next_parameter() -> String {
    format!(r"({LOOSE_PARAMETER_END}{SPACE}|\n)<parameter=")
}

pub(crate) fn any_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    texts.map(escape).collect::<Vec<_>>().join("|")
}
