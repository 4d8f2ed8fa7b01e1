//! Parsing a call in the XML format, whose parameters become a JSON object.

use std::mem;

use serde_json::Value as Json;

use super::{
    CallContext, FormatParser, MAX_HEAD_BYTES, Piece, Progress,
    json::JsonArguments,
    parameter_type::{ParameterType, parameter_names, required_names},
    xml_value::{PARAMETER_TAG, XmlValue},
};
use crate::{
    Tool,
    syntax::{
        self, SPACE, TOOL_CALL_END,
        xml::{self, FUNCTION_END, LOOSE_PARAMETER_END, PARAMETER_END},
    },
};

const FUNCTION_TAG: &str = "<function";

enum FunctionState {
    /// The text so far of `<function=name>`, with any white space before it.
    Head(String),
    Parameters(Box<XmlCall>),
    /// Some models follow the tag with JSON in place of parameters.
    Json(JsonArguments),
}

/// Parses one call.
pub(super) struct XmlFunction {
    context: CallContext,
    state: FunctionState,
}

impl XmlFunction {
    pub fn new(context: CallContext) -> Self {
        Self { context, state: FunctionState::Head(String::new()) }
    }
}

impl FormatParser for XmlFunction {
    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        match &mut self.state {
            FunctionState::Head(head) if matches!(c, '>' | '\n') && !head.trim_start().is_empty() => {
                let name = head.trim_start().strip_prefix(FUNCTION_TAG).map(tag_name);
                let Some(tool) = name.and_then(|name| self.context.find_tool(name)) else { return Progress::Invalid };
                pieces.push(Piece::Call(tool.name.clone()));
                self.state = FunctionState::Parameters(Box::new(XmlCall::new(tool, self.context.is_enforced(tool))));
                Progress::Incomplete
            }
            FunctionState::Head(head) => {
                head.push(c);
                let tag = head.trim_start();
                let is_plausible = tag.starts_with(FUNCTION_TAG) || FUNCTION_TAG.starts_with(tag);
                if is_plausible && head.len() < MAX_HEAD_BYTES { Progress::Incomplete } else { Progress::Invalid }
            }
            FunctionState::Parameters(call) if c == '{' && call.is_at_start() => {
                self.state = FunctionState::Json(JsonArguments::default());
                self.push(c, pieces)
            }
            FunctionState::Parameters(call) => call.push(c, pieces),
            FunctionState::Json(arguments) => arguments.push(c, pieces),
        }
    }

    fn closing_pieces(&self) -> Option<Vec<Piece>> {
        match &self.state {
            FunctionState::Parameters(call) => call.closing_pieces(),
            _ => None,
        }
    }
}

enum XmlCallState {
    /// Between values. This is the text so far of the next tag.
    Tag(String),
    Value(XmlValue),
}

/// Parses a call's parameters, from just after `<function=name>`.
struct XmlCall {
    /// The schema of the tool's parameters, or null.
    schema: Json,
    /// Whether the grammar constrains the call to its schema. Values must then end exactly where they do in that.
    is_enforced: bool,
    /// The parameters of the schema that have not come yet.
    unseen_names: Vec<String>,
    /// For each alternative of the schema, the parameters that it requires and that have not come yet.
    missing_names: Vec<Vec<String>>,
    state: XmlCallState,
    /// Whether a parameter has begun, and so the object's `{` has been sent.
    has_parameters: bool,
}

/// The name in what follows `<function` or `<parameter`, which is `=a`, `="a"` or ` name="a"`.
fn tag_name(text: &str) -> &str {
    let text = text.strip_prefix(" name").unwrap_or(text);
    text.strip_prefix('=').unwrap_or(text).trim().trim_matches(['"', '\''])
}

impl XmlCall {
    fn new(tool: &Tool, is_enforced: bool) -> Self {
        let schema = tool.parameters.clone().unwrap_or_default();
        let unseen_names = parameter_names(&schema);
        let missing_names = required_names(&schema);
        Self {
            schema,
            is_enforced,
            unseen_names,
            missing_names,
            state: XmlCallState::Tag(String::new()),
            has_parameters: false,
        }
    }

    /// Whether only white space has followed the function's tag.
    fn is_at_start(&self) -> bool {
        !self.has_parameters && matches!(&self.state, XmlCallState::Tag(tag) if tag.is_empty())
    }

    fn push(&mut self, c: char, pieces: &mut Vec<Piece>) -> Progress {
        match &mut self.state {
            XmlCallState::Tag(tag) => {
                let tag = mem::take(tag);
                self.step_tag(tag, c, pieces)
            }
            XmlCallState::Value(value) => match value.push(c, pieces) {
                Some(terminator) => self.end_value(&terminator, pieces),
                None => Progress::Incomplete,
            },
        }
    }

    /// The pieces that complete the call if the answer ends here. That takes at least one closing tag.
    fn closing_pieces(&self) -> Option<Vec<Piece>> {
        let rest_of_value = match &self.state {
            XmlCallState::Tag(tag) if tag.is_empty() && self.has_parameters => String::new(),
            XmlCallState::Tag(_) => return None,
            XmlCallState::Value(value) => value.closing_json()?,
        };
        Some(vec![Piece::Arguments(rest_of_value + "}")])
    }

    fn step_tag(&mut self, mut tag: String, c: char, pieces: &mut Vec<Piece>) -> Progress {
        if let Some(attribute) = tag.strip_prefix(PARAMETER_TAG) {
            let name = tag_name(attribute);
            // Some models write `<parameter=key=value</parameter>`.
            if c == '>' || (c == '=' && self.unseen_names.iter().any(|unseen| unseen == name)) {
                self.begin_value(name, pieces);
                return Progress::Incomplete;
            }
            // Some leave out the `>`.
            if c == '\n' || c == '<' {
                self.begin_value(name, pieces);
                return self.push(c, pieces);
            }
        }
        if !(tag.is_empty() && c.is_whitespace()) {
            tag.push(c);
        }
        let may_become = |known: &&str| known.starts_with(&tag) && *known != tag;
        let is_unfinished = (tag.starts_with(PARAMETER_TAG) && tag.len() < MAX_HEAD_BYTES)
            || [PARAMETER_TAG, FUNCTION_END, TOOL_CALL_END].iter().any(may_become);
        if is_unfinished {
            self.state = XmlCallState::Tag(tag);
            return Progress::Incomplete;
        }
        // After a parameter any other text ends the call. Without one, it takes a closing tag.
        if !self.has_parameters && tag != FUNCTION_END && tag != TOOL_CALL_END {
            return Progress::Invalid;
        }
        pieces.push(Piece::Arguments(if self.has_parameters { "}" } else { "{}" }.into()));
        Progress::Complete { leftover: tag }
    }

    fn begin_value(&mut self, name: &str, pieces: &mut Vec<Piece>) {
        for names in self.missing_names.iter_mut().chain([&mut self.unseen_names]) {
            names.retain(|unseen| unseen != name);
        }
        let parameter_type = ParameterType::new(&self.schema, name);
        pieces.push(Piece::Arguments(parameter_type.member_start(name, self.has_parameters)));
        self.has_parameters = true;

        let terminators = self.value_terminators(&parameter_type);
        self.state = XmlCallState::Value(XmlValue::new(parameter_type, &terminators, self.is_enforced));
    }

    /// The regular expression for whatever ends a value of this type.
    fn value_terminators(&self, parameter_type: &ParameterType) -> String {
        // Until the required parameters have come, the grammar takes the call's end for a part of the value.
        let may_end_call = !self.is_enforced || self.missing_names.iter().any(Vec::is_empty);
        let mut terminators = Vec::from_iter(may_end_call.then(xml::call_end));
        if self.is_enforced {
            terminators.push(format!(r"\n{PARAMETER_END}"));
            terminators.push(xml::next_parameter());
            if !parameter_type.is_free_text() {
                terminators.push(PARAMETER_END.into());
            }
        } else {
            let closed = format!("{LOOSE_PARAMETER_END}{SPACE}");
            terminators.push(format!("{closed}<parameter="));
            // Without the closing tag, or in XML's own form, only a name that is still due tells a tag from the value.
            let names = syntax::any_of(self.unseen_names.iter().map(String::as_str));
            if !names.is_empty() {
                terminators.push(format!(r#"\n<parameter=({names})>|{closed}<parameter name="({names})">"#));
            }
        }
        terminators.join("|")
    }

    /// The last tag of the terminator says what comes next: another parameter, either, or the end of the call.
    fn end_value(&mut self, terminator: &str, pieces: &mut Vec<Piece>) -> Progress {
        self.state = XmlCallState::Tag(String::new());
        let last_tag = &terminator[terminator.rfind('<').unwrap_or(0)..];
        if last_tag.starts_with(PARAMETER_TAG) {
            for c in last_tag.chars() {
                self.push(c, pieces);
            }
            Progress::Incomplete
        } else if last_tag == PARAMETER_END {
            Progress::Incomplete
        } else {
            pieces.push(Piece::Arguments("}".into()));
            Progress::Complete { leftover: last_tag.into() }
        }
    }
}
