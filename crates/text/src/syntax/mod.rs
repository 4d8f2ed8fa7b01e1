//! How each model family spells reasoning and tool calls.
//!
//! A [`Syntax`] is data, and each is in a file of `families`. The chat template, the grammar and the parser read that
//! data, and none of them knows a family by name.
//!
//! A *marker* is a fixed text such as `<tool_call>`. Where a tokenizer has a token for one, that token stands for the
//! text. The regular expressions here are shared by the grammar and by the parser, which must agree on them.

mod families;
mod format;
mod pattern;
mod reasoning;
mod supplement;
pub(crate) mod xml;

pub(crate) use families::{FALLBACK, SYNTAXES};
pub(crate) use format::{Arguments, CallFormat, JsonCalls, Literals, NamedCalls, ParameterTags, Quote};
pub(crate) use pattern::{Pattern, SPACE, any_of};
pub(crate) use reasoning::ReasoningMarkers;
pub(crate) use supplement::{Supplement, UNPARSED_ARGUMENTS, arguments_text};

// The markers of Hermes. Many families have them, and a model of any other may be taught them.
pub(crate) const TOOL_CALL: &str = "<tool_call>";
pub(crate) const TOOL_CALL_END: &str = "</tool_call>";
pub(crate) const TOOL_RESPONSE: &str = "<tool_response>";
pub(crate) const TOOL_RESPONSE_END: &str = "</tool_response>";

/// How a family writes its answers.
#[derive(Debug)]
pub(crate) struct Syntax {
    /// A template has this syntax if it renders a call, whose one argument is `a`, with one of these texts. `{NAME}`
    /// stands for the tool's name, and white space is left out.
    pub signatures: &'static [&'static str],
    /// A template that renders no calls has this syntax if its source holds all of these texts, and the vocabulary has
    /// a token for the first of the `markers`. There are none if the family's templates always render calls.
    pub source_hints: &'static [&'static str],
    /// The family's own markers, which an answer may hold.
    pub markers: &'static [&'static str],
    /// The tokens that end an answer, whether or not the model's files say so.
    pub ends_of_turn: &'static [&'static str],

    /// The marker that begins calls, wherever it stands in the content. With `channels`, it begins each message.
    pub opener: &'static str,
    /// The marker that ends what the `opener` began. A family that has none is forgiven that of Hermes.
    pub closer: &'static str,
    /// What follows the `opener`.
    pub format: CallFormat,
    /// Formats that the family's models also fall into. They are allowed for tools whose schema is not enforced.
    pub related_formats: &'static [CallFormat],
    pub calls_per_answer: CallsPerAnswer,
    /// The format of a call that is the whole answer and has no `opener`, if there may be one.
    pub bare_format: Option<JsonCalls>,
    /// Whether content may follow an empty list of calls, by which some models say that they need no tool.
    pub allows_empty_list: bool,
    /// It is set if an answer is a row of messages, and not reasoning followed by content.
    pub channels: Option<Channels>,

    /// Describes the tools in the system prompt, if the template does not.
    pub tools_supplement: Option<Supplement>,
    /// Writes a message's calls after its content, if the template does not.
    pub calls_supplement: Option<Supplement>,
    /// The length of a call's id, if the templates insist on so many letters and digits.
    pub call_id_len: Option<usize>,
    /// The values of `reasoning_effort` that the models know. If there are none, the template is the judge.
    pub efforts: &'static [&'static str],
    /// Pairs of a template variable that clients set, and the name under which the family's templates read it.
    pub variable_names: &'static [(&'static str, &'static str)],
}

/// How many calls an answer may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallsPerAnswer {
    One,
    /// Any number after one opener, and the answer ends with them.
    OneList,
    /// Any number, after any number of openers.
    Many,
}

/// The headers of an answer's messages, each of which says whom its message is for. The prompt has begun the first
/// message. The header of a call is the start of the syntax's format.
#[derive(Debug)]
pub(crate) struct Channels {
    pub reasoning_header: Pattern,
    pub content_header: Pattern,
    /// The header of content that only announces a call, if the family has a separate one.
    pub preamble_header: Option<Pattern>,
    /// Matches every header, even one that a model has garbled, and as little else as it can.
    pub any_header: Pattern,
    /// What every header has whose message is for a tool.
    pub recipient_mark: &'static str,
    /// The recipients that are no tools, and so the names that no tool can have.
    pub reserved_names: &'static [&'static str],
}

impl Syntax {
    /// What most families have in common.
    const COMMON: Self = Self {
        signatures: &[],
        source_hints: &[],
        markers: &[],
        ends_of_turn: &[],
        opener: TOOL_CALL,
        closer: TOOL_CALL_END,
        format: CallFormat::Json(JsonCalls::PLAIN),
        related_formats: &[],
        calls_per_answer: CallsPerAnswer::Many,
        bare_format: None,
        allows_empty_list: false,
        channels: None,
        tools_supplement: None,
        calls_supplement: None,
        call_id_len: None,
        efforts: &[],
        variable_names: &[],
    };

    /// Whether a rendered `prompt` holds a call of the tool `name` in this syntax.
    pub fn is_in(&self, prompt: &str, name: &str) -> bool {
        let without_spaces: String = prompt.split_whitespace().collect();
        self.signatures.iter().any(|signature| without_spaces.contains(&signature.replace(pattern::NAME, name)))
    }

    /// Matches a call of one of these tools that has no opener, up to its arguments. It takes all of this to tell such
    /// a call from content. `None` if the syntax has no such calls.
    pub fn bare_head<'a>(&self, tool_names: impl Iterator<Item = &'a str>) -> Option<String> {
        self.bare_format.map(|format| format.head(tool_names))
    }
}

/// The markers that an answer of any model may hold: those of reasoning, and those of Hermes.
pub(crate) fn common_markers() -> impl Iterator<Item = &'static str> {
    let of_reasoning = reasoning::ALL.into_iter().flat_map(|markers| markers.tokens);
    of_reasoning.chain([TOOL_CALL, TOOL_CALL_END, TOOL_RESPONSE, TOOL_RESPONSE_END])
}
