//! How the families mark reasoning and tool calls.
//!
//! A marker is text. Where a tokenizer has a control token for one, that token stands for the text.

pub(crate) const TOOL_CALL: &str = "<tool_call>";
pub(crate) const TOOL_CALL_END: &str = "</tool_call>";
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";
pub(crate) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const CALL_ID: &str = "[CALL_ID]";
pub(crate) const ARGS: &str = "[ARGS]";
pub(crate) const PARAMETER_END: &str = "\n</parameter>";

const THINK: Thinking = Thinking { open: "<think>", close: "</think>", gap: "\n\n" };
const MISTRAL_THINK: Thinking = Thinking { open: "[THINK]", close: "[/THINK]", gap: "" };

pub(crate) const MARKERS: [&str; 10] = [
    THINK.open,
    THINK.close,
    MISTRAL_THINK.open,
    MISTRAL_THINK.close,
    TOOL_CALL,
    TOOL_CALL_END,
    PYTHON_TAG,
    TOOL_CALLS,
    CALL_ID,
    ARGS,
];

/// What stands around reasoning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
    /// What the family puts between `close` and the answer.
    pub gap: &'static str,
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
            Self::Hermes | Self::Xml => TOOL_CALL,
            Self::Llama => PYTHON_TAG,
            Self::MistralList | Self::MistralArgs => TOOL_CALLS,
        }
    }
}

/// The most white space before each word of a JSON call's head.
pub(crate) const MAX_HEAD_SPACES: usize = 8;

/// The ways to write a JSON call up to its arguments, as words.
pub(crate) fn heads(syntax: Syntax, name: &str) -> Vec<Vec<String>> {
    let (name, key) = (format!("\"{name}\""), if syntax == Syntax::Llama { "\"parameters\"" } else { "\"arguments\"" });
    let rest = ["\"name\"", ":", &name, ",", key, ":"];
    let starts: &[&[&str]] =
        if syntax == Syntax::Llama { &[&["{"], &["{", "\"type\"", ":", "\"function\"", ","]] } else { &[&["{"]] };
    starts.iter().map(|start| start.iter().chain(&rest).map(|&word| word.into()).collect()).collect()
}
