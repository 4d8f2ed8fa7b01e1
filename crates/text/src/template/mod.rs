//! Chat templates, rendered as transformers renders them, with users' text kept as text.

mod abilities;
mod conversation;
mod dumps;
mod fallback;
mod fold;
mod marks;
mod python;
mod source;
mod tokens;

use std::{collections::BTreeMap, sync::OnceLock};

use lowbeam_format::TextAssets;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::{Map, Value as Json};

use crate::{Deadline, Error, Result, Tokenizer, brief, syntax::Thinking};
use abilities::Abilities;
use marks::{Marker, Reach};

/// The longest of llama.cpp's collection has 152 KiB.
const MAX_TEMPLATE_BYTES: usize = 1 << 20;
/// How deep messages, tools and variables may nest; also what `serde_json` parses.
const MAX_DEPTH: usize = 128;
/// The budget of one rendering. An instruction, or 64 bytes of text made, costs one unit.
const BASE_FUEL: u64 = 4_000_000;
const FUEL_PER_INPUT_BYTE: u64 = 32;
const MAX_FUEL: u64 = 32_000_000;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Templates need a call's arguments as an object. Those that are none, because a limit cut them short, become the one
/// value of an object with this key, which `tojson` prints as it is.
const UNPARSED_ARGUMENTS: &str = "unparsed_arguments";
/// A noncharacter that stands after a message which is to be continued. It also keeps templates from trimming that.
const CONTINUE_HERE: char = '\u{fdd1}';

#[derive(Clone, Debug, Default)]
pub struct RenderOptions {
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// Whether it ends within the last message instead, so that the answer continues that.
    pub continue_final_message: bool,
    pub tools: Option<Vec<Json>>,
    /// Further variables of the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
    pub deadline: Deadline,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    pub text: String,
    pub ids: Vec<u32>,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    special_tokens: BTreeMap<String, String>,
    has_tool_use: bool,
    thinking: Option<Thinking>,
    /// Found by trial for the first conversation.
    abilities: OnceLock<Abilities>,
}

impl ChatTemplate {
    /// `None` if the model has no template. A broken one is an error: no other is ever used in its place.
    ///
    /// The tokenizer learns the template's markers, and the token that ends its turns.
    pub fn new(assets: &TextAssets, tokenizer: &mut Tokenizer) -> Result<Option<Self>> {
        let Some(default) = assets.chat_template.as_ref().or(assets.named_templates.get(DEFAULT)) else {
            let names = brief(assets.named_templates.keys().cloned().collect::<Vec<_>>().join(", "));
            ensure!(names.is_empty(), "the model has the chat templates {names}, but no default; use a raw prompt");
            return Ok(None);
        };
        let tool_use = assets.named_templates.get(TOOL_USE);
        let mut environment = python::environment().map_err(failed)?;
        for (name, text) in [(DEFAULT, default)].into_iter().chain(tool_use.map(|text| (TOOL_USE, text))) {
            ensure!(text.len() <= MAX_TEMPLATE_BYTES, "the chat template is over {} KiB", MAX_TEMPLATE_BYTES >> 10);
            source::prepare(text).and_then(|text| environment.add_template_owned(name, text)).map_err(failed)?;
        }
        let mut special_tokens = assets.special_tokens.clone();
        let ids = [
            ("bos_token", assets.bos_id),
            ("eos_token", assets.eos_ids.first().copied()),
            ("pad_token", assets.pad_id),
        ];
        for (name, id) in ids {
            if let Some(bytes) = id.map(|id| tokenizer.bytes(id)) {
                special_tokens.entry(name.into()).or_insert_with(|| String::from_utf8_lossy(&bytes).into());
            }
        }
        let (has_tool_use, thinking) = (tool_use.is_some(), Thinking::of_template(default));
        let template = Self { environment, special_tokens, has_tool_use, thinking, abilities: OnceLock::new() };
        template.teach(tokenizer, &[default, tool_use.map_or("", String::as_str)])?;
        Ok(Some(template))
    }

    /// The prompt for a conversation. Its only control tokens, BOS included, are those that the template writes.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Json], options: &RenderOptions) -> Result<Prompt> {
        self.render_fitted(tokenizer, messages, options, &|inputs| inputs)
    }

    /// Renders inputs like these, all at one time of the clock.
    fn renderer(&self, inputs: &Json, deadline: &Deadline) -> Result<impl Fn(&Json) -> Result<String>> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(MAX_FUEL.min(BASE_FUEL + FUEL_PER_INPUT_BYTE * size(inputs, 0)? as u64)));
        python::add_clock(&mut environment);
        python::add_deadline(&mut environment, deadline.clone());
        for (name, text) in &self.special_tokens {
            environment.add_global(name.clone(), text.clone());
        }
        let name = if self.has_tool_use && !inputs["tools"].is_null() { TOOL_USE } else { DEFAULT };
        Ok(move |inputs: &Json| {
            let rendered = environment.get_template(name).and_then(|it| it.render(to_value(inputs)));
            deadline.check().and(rendered.map_err(failed))
        })
    }

    /// `fit` rewrites the template's inputs. What it adds counts as the template's own text, and may be markers.
    fn render_fitted(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Json],
        options: &RenderOptions,
        fit: &dyn Fn(Json) -> Json,
    ) -> Result<Prompt> {
        let inputs = inputs(messages, options)?;
        size(&inputs, 0)?;
        let fitted = fit(inputs.clone());
        let render = self.renderer(&fitted, &options.deadline)?;
        let mut text = render(&fitted)?;
        for reach in [Reach::AnyStart, Reach::LikelyStart] {
            let marked = Marker::new(tokenizer, reach).mark_inputs(&inputs);
            let marks = if marked == inputs {
                Some(Vec::new())
            } else {
                render(&fit(marked)).ok().and_then(|rendered| marks::positions(&rendered, &text))
            };
            if let Some(marks) = marks {
                if options.continue_final_message {
                    let dropped = || Error::new("the chat template leaves out the message that is to be continued");
                    text.truncate(text.rfind(CONTINUE_HERE).ok_or_else(dropped)?);
                }
                let is_unmarked = |range: std::ops::Range<usize>| {
                    marks.get(marks.partition_point(|&at| at < range.start)).is_none_or(|&at| at >= range.end)
                };
                return Ok(Prompt { ids: tokenizer.encode(&text, is_unmarked)?, text });
            }
        }
        options.deadline.check()?;
        Err(Error::new("a message spells a control token that this chat template cannot keep as text; remove it"))
    }
}

/// The template's variables, as transformers prepares them.
fn inputs(messages: &[Json], options: &RenderOptions) -> Result<Json> {
    ensure!(!messages.is_empty(), "the conversation has no messages");
    let mut prepared = Vec::new();
    for (number, message) in (1..).zip(messages) {
        let fields = message.as_object().ok_or_else(|| Error::new(format!("message {number} is not a JSON object")))?;
        let mut message = Map::new();
        // Templates read a message's reasoning under one of two names, and clients send it under one of three.
        let names = ["reasoning_content", "thinking", "reasoning"];
        let reasoning = names.iter().find_map(|&name| fields.get(name).filter(|value| !value.is_null()));
        message.extend(reasoning.map(|text| ("thinking".into(), text.clone())));
        message.extend(fields.iter().filter(|(_, value)| !value.is_null()).map(|(k, v)| (k.clone(), v.clone())));
        message.extend(reasoning.map(|text| ("reasoning_content".into(), text.clone())));
        prepared.push(Json::Object(message));
    }
    if let Some(last) = prepared.last_mut().filter(|_| options.continue_final_message) {
        fold::append(&mut last["content"], "", CONTINUE_HERE.to_string().into());
    }
    let mut inputs = options.variables.clone();
    inputs.entry("documents").or_insert(Json::Null);
    inputs.insert("messages".into(), prepared.into());
    inputs.insert("tools".into(), options.tools.clone().into());
    let opens_turn = options.add_generation_prompt && !options.continue_final_message;
    inputs.insert("add_generation_prompt".into(), opens_turn.into());
    Ok(inputs.into())
}

/// About the bytes of `json` as text.
fn size(json: &Json, depth: usize) -> Result<usize> {
    ensure!(depth <= MAX_DEPTH, "the messages or tools nest over {MAX_DEPTH} levels deep");
    let inner = |json| size(json, depth + 1);
    Ok(4 + match json {
        Json::String(text) => text.len(),
        Json::Array(items) => items.iter().map(inner).sum::<Result<_>>()?,
        Json::Object(fields) => fields.iter().map(|(key, value)| Ok(key.len() + inner(value)?)).sum::<Result<_>>()?,
        _ => 0,
    })
}

fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(to_value).collect::<Vec<_>>().into(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, value)| (key, to_value(value)))),
    }
}

fn failed(error: minijinja::Error) -> Error {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = brief(error.detail().map_or_else(|| error.kind().to_string(), str::to_owned));
    Error::new(match error.kind() {
        _ if python::is_raised(&error) => format!("the chat template refuses the conversation: {detail}"),
        ErrorKind::SyntaxError => format!("the model's chat template is broken{line}: {detail}; use a raw prompt"),
        ErrorKind::OutOfFuel => "the chat template ran past its limit of work; shorten the conversation".into(),
        _ => format!("the chat template failed{line}: {detail}; check the messages' roles and fields"),
    })
}
