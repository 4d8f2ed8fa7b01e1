//! The grammar of an answer that has tools. It must allow nothing that `answer` reads otherwise.

use serde_json::json;

use super::{Constraint, Lark, quote, xml};
use crate::{
    Error, Result, Tokenizer, Tool, ToolChoice, Tools,
    syntax::{self, ARGS, CALL_ID, MAX_HEAD_SPACES, Syntax, TOOL_CALL_END},
};

/// With a constraint and no forced call, the answer is either calls or content.
pub(super) fn grammar(
    tokenizer: &Tokenizer,
    syntax: Syntax,
    tools: &Tools,
    constraint: Option<&Constraint>,
) -> Result<Lark> {
    let (mut lark, opener) = (Lark::new(), quote(syntax.opener()));
    if tools.choice == ToolChoice::None {
        let mut calls = vec![format!("ANY {opener}")];
        if syntax == Syntax::Llama {
            calls.extend(tools.list.iter().map(|tool| llama_head(&tool.name)));
        }
        lark.text += &format!("start: NO_CALL?\nNO_CALL: TEXT & ~(({}) ANY)\n", calls.join(" | "));
        return Ok(lark);
    }

    let mut calls = Vec::new();
    for tool in tools.callable() {
        let arguments = arguments(&mut lark, syntax, tool, tools.enforces(tool)).map_err(|error| tool.error(error))?;
        let (name, at) = (&tool.name, calls.len());
        let head = quote(&format!(r#"{{"name": "{name}", "arguments": "#));
        calls.push(match syntax {
            Syntax::Hermes => format!("{} {arguments}", lark.terminal(&format!(r"/[ \n]?/ {head}"))),
            Syntax::Xml => format!("{} {arguments}", quote(&format!("\n<function={name}>\n"))),
            Syntax::Llama => {
                lark.text += &format!("head_{at}[lazy]: {}\n", llama_head(name));
                format!(r#"head_{at} " "? {arguments}"#)
            }
            Syntax::MistralList => format!("{head} {arguments}"),
            Syntax::MistralArgs => {
                let head = format!("{} ({} ID)? {}", quote(name), quote(CALL_ID), quote(ARGS));
                format!("{} {arguments}", lark.terminal(&head))
            }
        });
    }
    // `first` is the first call, after its opener.
    let (first, next, end) = match syntax {
        Syntax::Hermes => {
            let call = format!("call {}", lark.terminal(&format!(r#""}}" /[ \n]?/ {}"#, quote(TOOL_CALL_END))));
            (call.clone(), format!(r#""\n"? {opener} {call}"#), "")
        }
        Syntax::Xml => {
            lark.text += &xml::rules();
            let call = format!("call {}", quote(&format!("</function>\n{TOOL_CALL_END}")));
            (call.clone(), format!(r#""\n"? {opener} {call}"#), "")
        }
        Syntax::Llama => (r#"call /\n?\}/"#.into(), String::new(), ""),
        Syntax::MistralList => {
            let call = format!("call {}", lark.terminal(r#"(", \"id\": \"" ID "\"")? "}""#));
            (format!(r"/ ?\[/ {call}"), format!(r#"", " {call}"#), r#""]""#)
        }
        Syntax::MistralArgs => ("call".into(), format!("{opener} call"), ""),
    };
    let is_single = tools.single || syntax == Syntax::Llama || matches!(tools.choice, ToolChoice::Named(_));
    let more = if is_single { String::new() } else { format!("({next})*") };
    let start = match (syntax, constraint) {
        (Syntax::Llama, _) if tools.is_forced() && tokenizer.id(syntax.opener()).is_none() => "calls".into(),
        (Syntax::Llama, _) if tools.is_forced() => format!("{opener}? calls"),
        _ if tools.is_forced() => format!("{opener} calls"),
        (Syntax::Llama, None) => "TEXT? | opened? calls".into(),
        (_, None) => "TEXT? | opened calls".into(),
        (Syntax::Llama, Some(_)) => return Err(ambiguous("this model's calls are bare JSON")),
        (_, Some(Constraint::Schema(schema))) => format!("{} | {opener} calls", lark.schema(schema)?),
        (_, Some(_)) => return Err(ambiguous("a regular expression or a grammar could spell a call")),
    };
    lark.text += &format!(
        "start: {start}\nopened[lazy]: ANY {opener}\ncalls: {first} {more} {end}\ncall: {}\nID: /[a-zA-Z0-9]{{9}}/\n",
        calls.join(" | ")
    );
    Ok(lark)
}

fn ambiguous(why: &str) -> Error {
    Error(format!("a constraint cannot go with optional tools here, since {why}; set tool_choice to none or required"))
}

/// The Lark expression for a tool's arguments.
pub(super) fn arguments(lark: &mut Lark, syntax: Syntax, tool: &Tool, enforce: bool) -> Result<String> {
    if syntax == Syntax::Xml {
        return xml::parameters(lark, tool, enforce);
    }
    match tool.parameters.as_ref().filter(|_| !tool.takes_nothing()) {
        None => Ok(quote("{}")),
        Some(_) if !enforce => lark.schema(&json!({"type": "object"})),
        Some(schema) => {
            let mut schema = schema.clone();
            schema["type"] = "object".into();
            lark.schema(&schema)
        }
    }
}

/// Llama's call has no marker, so only a whole head tells it from content. Models space it in several ways.
fn llama_head(name: &str) -> String {
    let head = |words: Vec<String>| -> String {
        words.iter().map(|word| format!(r"/[ \n]{{0,{MAX_HEAD_SPACES}}}/ {} ", quote(word))).collect()
    };
    syntax::heads(Syntax::Llama, name).into_iter().map(head).collect::<Vec<_>>().join("| ")
}
