//! The grammar of an answer that has tools.
//!
//! It allows the ways in which models really write calls, with tags and line breaks missing or out of place, since a mask
//! that corrects a model's spelling can also change its meaning. What it holds firm is that a call names a known tool,
//! and that `answer` can read its arguments.

use std::collections::BTreeMap;

use llguidance::derivre::RegexAst::And;
use serde_json::{Value as Json, json};

use super::{
    Constraint, answer_schema,
    json::{self, Order, Spelling},
    lark::{Lark, not, quote, regex},
    xml,
};
use crate::{
    Error, Result, Tokenizer, Tool, ToolChoice, Tools, schema,
    syntax::{self, ARGS, CALL_ID, FUNCTION_END, SPACE, Syntax, TOOL_CALL_END},
};

const ANY_TEXT: &str = "(?s:.+)";
const CALL_ID_TEXT: &str = "[a-zA-Z0-9]{9}";

/// The expression for a whole answer. With a constraint and no forced call, that is either calls or content.
pub(super) fn answer(
    lark: &mut Lark,
    tokenizer: &Tokenizer,
    syntax: Syntax,
    tools: &Tools,
    constraint: Option<&Constraint>,
) -> Result<String> {
    let opener = regex_syntax::escape(syntax.opener());
    if tools.choice == ToolChoice::None {
        let mut starts = format!("(?s:.*){opener}");
        if syntax == Syntax::Llama {
            starts += &format!("|{}", syntax::llama_head(tools.list.iter().map(|tool| tool.name.as_str())));
        }
        return Ok(lark.terminal(&And(vec![regex(ANY_TEXT), not(regex(format!("({starts})(?s:.*)")))])) + "?");
    }

    let mut writer = Writer { lark, syntax, tools, any_object: None };
    let Calls { after_opener, bare } = writer.calls()?;
    let text = lark.regex(ANY_TEXT);
    let opened = lark.up_to(&opener);
    let opener = quote(syntax.opener());
    // The tags that may be left once a call's arguments have ended.
    let function_end = if matches!(syntax, Syntax::Xml | Syntax::Hermes) { FUNCTION_END } else { r"\}" };
    let closers = format!(r"(\}}|{SPACE}{function_end})?({SPACE}{TOOL_CALL_END}){{0,2}}\n?");
    let trail = lark.regex(&closers);
    // Llama's templates, and our own, have all calls of an answer in one place.
    let reopens = tools.allows_several_calls() && !matches!(syntax, Syntax::Llama | Syntax::Fallback);
    let reopened = lark.regex(&format!("{closers}{SPACE}{}", regex_syntax::escape(syntax.opener())));
    let more = if reopens { format!("({reopened} {after_opener})* {trail}") } else { trail.clone() };
    let only_calls = format!("{opener} {after_opener} {more}");

    let alternatives = match (bare, constraint) {
        (Some(bare), _) if tools.is_forced() => {
            let tagged = tokenizer.id(syntax.opener()).map(|_| only_calls);
            [format!("{bare} {trail}")].into_iter().chain(tagged).collect()
        }
        (None, _) if tools.is_forced() => vec![only_calls],
        (Some(_), Some(_)) => return Err(ambiguous("this model's calls are bare JSON")),
        (None, Some(Constraint::Schema(schema))) => vec![answer_schema(lark, schema)?, only_calls],
        (None, Some(_)) => return Err(ambiguous("a regular expression or a grammar could spell a call")),
        (None, None) if reopens => vec![format!("({opened} {after_opener})* {text}?")],
        (bare, None) => {
            let mut alternatives = vec![format!("{text}?"), format!("{opened} {after_opener} {trail}")];
            alternatives.extend(bare.map(|bare| format!("{bare} {trail}")));
            if syntax == Syntax::Fallback {
                // An empty list is how some models say that they need no tool. The answer is then still to come.
                let empty_list = lark.regex(&format!(r"{SPACE}\[{SPACE}\]{TOOL_CALL_END}"));
                alternatives.push(format!("{opened} {empty_list} {}", lark.regex(r"\s{0,4}[^\s<](?s:.*)")));
            }
            alternatives
        }
    };
    Ok(lark.rule(&alternatives))
}

fn ambiguous(why: &str) -> Error {
    Error::new(format!(
        "a constraint cannot go with optional tools here, since {why}; set tool_choice to none or required"
    ))
}

struct Calls {
    /// The rule for what follows one opening marker.
    after_opener: String,
    /// In Llama's syntax, the rule for a call that has no marker.
    bare: Option<String>,
}

struct Writer<'a> {
    lark: &'a mut Lark,
    syntax: Syntax,
    tools: &'a Tools,
    /// The rule for the arguments of any tool that is not held to its schema.
    any_object: Option<String>,
}

impl<'a> Writer<'a> {
    fn calls(&mut self) -> Result<Calls> {
        let tools = self.tools;
        // A tool that is held to its schema has only the model's own syntax. Others may be called in a kindred one.
        let free: Vec<&Tool> = tools.callable().filter(|tool| !tools.enforces(tool)).collect();
        let all: Vec<&Tool> = tools.callable().collect();
        let mut bare = None;
        let forms = match self.syntax {
            Syntax::Xml => [self.xml_call(&all)?, self.json_calls(&free)?],
            Syntax::Hermes => [self.json_calls(&all)?, self.xml_call(&free)?],
            Syntax::MistralArgs => [Some(self.named_call(&all)?), self.json_calls(&free)?],
            Syntax::MistralList | Syntax::Fallback => [self.json_calls(&all)?, None],
            Syntax::Llama => {
                bare = Some(self.bare_call(&all)?);
                [self.json_calls(&all)?, None]
            }
        };
        let forms: Vec<String> = forms.into_iter().flatten().collect();
        Ok(Calls { after_opener: self.lark.rule(&forms), bare })
    }

    /// The rule for a tool's arguments, as JSON.
    fn arguments(&mut self, tool: &Tool) -> Result<String> {
        let Some(schema) = tool.parameters.as_ref().filter(|_| !tool.takes_nothing()) else {
            return Ok(quote("{}"));
        };
        if self.tools.enforces(tool) {
            let rule = object_schema(schema).and_then(|it| json::compile(self.lark, &it, Order::Any, Spelling::Json));
            return rule.map_err(|error| tool.error(error));
        }
        self.any_object()
    }

    fn any_object(&mut self) -> Result<String> {
        if self.any_object.is_none() {
            let schema = json!({ "type": "object" });
            self.any_object = Some(json::compile(self.lark, &schema, Order::Any, Spelling::LooseJson)?);
        }
        Ok(self.any_object.clone().unwrap_or_default())
    }

    /// One JSON object for each call, in a list or not.
    fn json_calls(&mut self, tools: &[&Tool]) -> Result<Option<String>> {
        if tools.is_empty() {
            return Ok(None);
        }
        let name_key = syntax::name_key(self.syntax);
        let arguments_key = syntax::arguments_key();
        let between = self.lark.regex(&format!(" ?,{arguments_key}{SPACE}"));
        let mut named = Vec::new();
        for tool in tools {
            let optional = if tool.takes_nothing() { "?" } else { "" };
            named.push(format!("{} ({between} {}){optional}", quote(&quote(&tool.name)), self.arguments(tool)?));
        }
        let named = self.lark.rule(&named);
        let mut orders = vec![format!("{} {named}", self.lark.regex(&name_key))];

        // With the arguments first, their tool is not known while they are written.
        let free = tools.iter().filter(|tool| !self.tools.enforces(tool)).map(|tool| tool.name.as_str());
        let free = syntax::any_of(free);
        if !free.is_empty() {
            let key = self.lark.regex(&format!("{arguments_key}{SPACE}"));
            let name = self.lark.regex(&format!(r#" ?,{name_key}"({free})""#));
            orders.push(format!("{key} {} {name}", self.any_object()?));
        }
        let call = self.lark.rule(&orders);

        let first = self.lark.regex(&format!(r"{SPACE}(\[{SPACE})?\{{"));
        let next = self.lark.regex(&format!(r"{}(,{SPACE})?\{{", object_end(self.syntax)));
        let several = self.tools.allows_several_calls() && self.syntax != Syntax::Llama;
        let more = if several { format!("({next} {call})*") } else { String::new() };
        Ok(Some(format!("{first} {call} {more} {}", self.last_object_end())))
    }

    fn last_object_end(&mut self) -> String {
        self.lark.regex(&format!(r"{}\]?|{SPACE}{TOOL_CALL_END}", object_end(self.syntax)))
    }

    /// Llama's call, which has no marker.
    fn bare_call(&mut self, tools: &[&Tool]) -> Result<String> {
        // The tools by the rule of their arguments. Each head is a lexeme that the lexer follows on its own.
        let mut groups = BTreeMap::<String, Vec<&str>>::new();
        for tool in tools {
            groups.entry(self.arguments(tool)?).or_default().push(&tool.name);
        }
        let space = self.lark.regex(SPACE);
        let end = self.last_object_end();
        let start = self.lark.regex(&format!(r"{SPACE}\{{{}", syntax::name_key(self.syntax)));
        let mut calls = Vec::new();
        for (arguments, names) in groups {
            let head = if self.tools.is_forced() {
                // With no content to tell it from, the heads can share their start.
                let names = self.lark.regex(&format!(r#""({})""#, syntax::any_of(names.into_iter())));
                format!("{start} {names} {}", self.lark.regex(&format!(" ?,{}", syntax::arguments_key())))
            } else {
                self.lark.lazy(&syntax::llama_head(names.into_iter()))
            };
            calls.push(format!("{head} {space} {arguments} {end}"));
        }
        Ok(self.lark.rule(&calls))
    }

    /// Mistral's `name[ARGS]{…}`.
    fn named_call(&mut self, tools: &[&Tool]) -> Result<String> {
        let [call_id, args] = [CALL_ID, ARGS].map(regex_syntax::escape);
        let mut calls = Vec::new();
        for tool in tools {
            let name = regex_syntax::escape(&tool.name);
            let head = self.lark.regex(&format!(" ?{name}(({call_id}{CALL_ID_TEXT})?{args})?{SPACE}"));
            calls.push(format!("{head} {}", self.arguments(tool)?));
        }
        Ok(self.lark.rule(&calls))
    }

    fn xml_call(&mut self, tools: &[&Tool]) -> Result<Option<String>> {
        if tools.is_empty() {
            return Ok(None);
        }
        let as_json = format!("{} {}", self.lark.regex(SPACE), self.any_object()?);
        let unchecked = [xml::any_parameters(self.lark), as_json];
        let unchecked = self.lark.rule(&unchecked);
        let mut calls = Vec::new();
        for tool in tools {
            let parameters = match tool.parameters.as_ref().filter(|_| !tool.takes_nothing()) {
                None => xml::function_end(self.lark),
                Some(schema) if self.tools.enforces(tool) => {
                    let rule = object_schema(schema).and_then(|schema| xml::parameters(self.lark, &schema));
                    rule.map_err(|error| tool.error(error))?
                }
                Some(_) => unchecked.clone(),
            };
            let name = regex_syntax::escape(&tool.name);
            calls.push(format!("{} {parameters}", self.lark.regex(&format!(r#"({name}|"{name}")[>\n]"#))));
        }
        let calls = self.lark.rule(&calls);
        Ok(Some(format!("{} {calls}", self.lark.regex(&format!("{SPACE}<function(=| name=)")))))
    }
}

/// What follows a JSON call's arguments: the brace, and before it in Mistral's list perhaps an id.
fn object_end(syntax: Syntax) -> String {
    let id =
        if syntax == Syntax::MistralList { format!(r#"(,{SPACE}"id": ?"{CALL_ID_TEXT}")?"#) } else { String::new() };
    format!(r"{id}{SPACE}\}}{SPACE}")
}

/// A tool's parameters are an object, whether or not their schema says so.
fn object_schema(parameters: &Json) -> Result<Json> {
    schema::check_well_formed(parameters)?;
    let mut schema = parameters.clone();
    schema["type"] = "object".into();
    Ok(schema)
}
