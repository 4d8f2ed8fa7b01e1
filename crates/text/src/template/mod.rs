//! Chat templates, rendered as transformers' `apply_chat_template` renders them.
//!
//! There are two ways in. [`ChatTemplate::render`] gives the template the messages as they are.
//! [`ChatTemplate::converse`] first adapts them to what the template can show. Either way, a control token that a
//! message spells is encoded as plain text (see `taint`).

mod capabilities;
mod conversation;
mod families;
mod fold;
mod history;
mod images;
mod inputs;
mod jinja;
mod markers;
mod messages;
mod supplements;
mod taint;
mod tool_support;
mod variables;

use std::{collections::BTreeMap, sync::OnceLock};

use lowbeam_error::ensure;
use lowbeam_format::TextAssets;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value as Json};

use crate::{
    Deadline, Error, Result, Tokenizer, excerpt,
    syntax::{ReasoningMarkers, Syntax},
};
use capabilities::Capabilities;
pub use conversation::Opening;
pub use families::FamilyTemplate;
pub use images::ImageSlots;
use taint::{Coverage, TaintedOffsets, Tainter};
use tool_support::Recognized;

/// The longest template in llama.cpp's collection has 152 KiB.
const MAX_TEMPLATE_BYTES: usize = 1 << 20;
/// How deep messages, tools and a template's values may nest. It is also the depth that `serde_json` parses.
const MAX_DEPTH: usize = 128;

// The budget of one rendering, in MiniJinja's fuel. One unit is an instruction, or 64 bytes of text.
const BASE_FUEL: u64 = 4_000_000;
const FUEL_PER_INPUT_BYTE: u64 = 32;
const MAX_FUEL: u64 = 32_000_000;

// The names that transformers gives to a model's templates.
const DEFAULT_TEMPLATE: &str = "default";
const TOOL_USE_TEMPLATE: &str = "tool_use";

/// The arguments of transformers' `apply_chat_template`.
#[derive(Clone, Debug, Default)]
pub struct RenderOptions {
    /// Whether the prompt ends with the generation prompt, which opens the assistant's turn.
    pub add_generation_prompt: bool,
    /// Whether it ends within the last message instead, so that the answer continues that message.
    pub continue_final_message: bool,
    /// The tools' definitions, in OpenAI's shape.
    pub tools: Option<Vec<Json>>,
    /// Further variables of the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
    pub images: ImageSlots,
    pub deadline: Deadline,
}

/// A rendered conversation. Encoding `text` again need not give `ids`, since only the ids tell the template's control
/// tokens from those that a message spells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    pub text: String,
    pub ids: Vec<u32>,
}

/// A model's compiled chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
    /// The template's global variables, such as `bos_token`.
    special_tokens: BTreeMap<String, String>,
    has_tool_use_template: bool,
    /// Whether it shows a message's content only if that is a list of parts.
    needs_parts: bool,
    reasoning_markers: Option<ReasoningMarkers>,
    /// `None` if lowbeam does not know the template's syntax, or it has none.
    recognized: Option<Recognized>,
    /// These are probed when the first conversation needs them.
    capabilities: OnceLock<Capabilities>,
    opening: Opening,
}

impl ChatTemplate {
    /// `None` if the model has no template. A broken one is an error: no other is ever used in its place.
    ///
    /// The tokenizer learns the template's markers, and the token that ends its turns.
    pub fn new(assets: &TextAssets, tokenizer: &mut Tokenizer) -> Result<Option<Self>> {
        let own_source = assets.chat_template.as_ref().or(assets.named_templates.get(DEFAULT_TEMPLATE));
        let family_source = FamilyTemplate::in_place_of_python(assets).map(|template| template.source);
        let Some(default_source) = own_source.map(String::as_str).or(family_source) else {
            let names = excerpt(assets.named_templates.keys().cloned().collect::<Vec<_>>().join(", "));
            ensure!(names.is_empty(), "the model has the chat templates {names}, but no default; use a raw prompt");
            return Ok(None);
        };
        let tool_use_source = assets.named_templates.get(TOOL_USE_TEMPLATE);

        let mut environment = jinja::environment().map_err(explain_error)?;
        add_template(&mut environment, DEFAULT_TEMPLATE, default_source)?;
        let mut sources = vec![default_source];
        if let Some(source) = tool_use_source {
            add_template(&mut environment, TOOL_USE_TEMPLATE, source)?;
            sources.push(source);
        }
        let mut template = Self {
            environment,
            special_tokens: special_tokens(assets, tokenizer),
            has_tool_use_template: tool_use_source.is_some(),
            needs_parts: false,
            reasoning_markers: ReasoningMarkers::find_in_template(default_source),
            recognized: None,
            capabilities: OnceLock::new(),
            opening: Opening::default(),
        };
        template.needs_parts = template.probe_needs_parts();
        template.recognized = template.recognize_syntax(default_source, tokenizer);
        template.register_markers(tokenizer, &sources)?;
        Ok(Some(template))
    }

    /// The prompt for a conversation. Its only control tokens, BOS included, are those that the template writes.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Json], options: &RenderOptions) -> Result<Prompt> {
        self.render_adapted(tokenizer, messages, options, &|inputs| inputs)
    }

    /// Whether its model may reason before it answers.
    pub fn can_reason(&self) -> bool {
        self.reasoning_markers.is_some() || self.syntax().is_some_and(|syntax| syntax.channels.is_some())
    }

    fn syntax(&self) -> Option<&'static Syntax> {
        self.recognized.map(|recognized| recognized.syntax)
    }

    /// Renders and encodes. `adapt` rewrites the template's inputs after users' text has been tainted, so what it adds
    /// is trusted like the template's own text, and may hold markers.
    fn render_adapted(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Json],
        options: &RenderOptions,
        adapt: &dyn Fn(Json) -> Json,
    ) -> Result<Prompt> {
        let inputs = inputs::build(messages, options)?;
        inputs::check_depth(&inputs)?;
        let adapted = adapt(inputs.clone());
        let renderer = self.renderer(&adapted, &options.deadline)?;
        let mut text = renderer.render(&adapted)?;

        let find_taint = |coverage| {
            let tainted_inputs = Tainter::new(tokenizer, &self.teachable_markers(), coverage).taint_inputs(&inputs);
            if tainted_inputs == inputs {
                return Some(TaintedOffsets::default());
            }
            let tainted_text = renderer.render(&adapt(tainted_inputs)).ok()?;
            TaintedOffsets::find(&tainted_text, &text)
        };
        let Some(taint) = find_taint(Coverage::AnyStart).or_else(|| find_taint(Coverage::LikelyStart)) else {
            options.deadline.check()?;
            return Err(Error::new(
                "a message spells a control token that this chat template cannot keep as text; remove it",
            ));
        };
        if options.continue_final_message {
            let Some(message_end) = text.rfind(inputs::CONTINUE_HERE) else {
                return Err(Error::new("the chat template leaves out the message that is to be continued"));
            };
            text.truncate(message_end);
        }
        let (text, taint) = options.images.expand(text, taint)?;
        let ids = tokenizer.encode(&text, |range| !taint.touches(range))?;
        Ok(Prompt { text, ids })
    }

    /// Prepares to render `inputs`, or a tainted copy of them. They decide the template and the fuel.
    fn renderer<'a>(&self, inputs: &Json, deadline: &'a Deadline) -> Result<Renderer<'a>> {
        let mut environment = self.environment.clone();
        let fuel = BASE_FUEL + FUEL_PER_INPUT_BYTE * inputs::approximate_bytes(inputs)? as u64;
        environment.set_fuel(Some(fuel.min(MAX_FUEL)));
        jinja::add_clock(&mut environment);
        jinja::set_formatter(&mut environment, deadline.clone());
        for (name, text) in &self.special_tokens {
            environment.add_global(name.clone(), text.clone());
        }
        let wants_tool_use = self.has_tool_use_template && !inputs["tools"].is_null();
        let template_name = if wants_tool_use { TOOL_USE_TEMPLATE } else { DEFAULT_TEMPLATE };
        Ok(Renderer { environment, template_name, needs_parts: self.needs_parts, deadline })
    }
}

/// Renders one conversation. Its clock is stopped, so that renderings can be compared.
struct Renderer<'a> {
    environment: Environment<'static>,
    template_name: &'static str,
    needs_parts: bool,
    deadline: &'a Deadline,
}

impl Renderer<'_> {
    fn render(&self, inputs: &Json) -> Result<String> {
        let with_parts = self.needs_parts.then(|| images::with_parts(inputs.clone()));
        let inputs = with_parts.as_ref().unwrap_or(inputs);
        let template = self.environment.get_template(self.template_name);
        let rendered = template.and_then(|template| template.render(jinja::to_value(inputs)));
        // If the deadline stopped the template, that is the error to report.
        self.deadline.check()?;
        rendered.map_err(explain_error)
    }
}

fn add_template(environment: &mut Environment<'static>, name: &'static str, source: &str) -> Result<()> {
    ensure!(source.len() <= MAX_TEMPLATE_BYTES, "the chat template is over {} KiB", MAX_TEMPLATE_BYTES >> 10);
    let source = jinja::prepare_source(source).map_err(explain_error)?;
    environment.add_template_owned(name, source).map_err(explain_error)
}

/// The special tokens' texts by their names. Some files, such as GGUF, give only their ids.
fn special_tokens(assets: &TextAssets, tokenizer: &Tokenizer) -> BTreeMap<String, String> {
    let mut texts = assets.special_tokens.clone();
    let eos_id = assets.eos_ids.first().copied();
    for (name, id) in [("bos_token", assets.bos_id), ("eos_token", eos_id), ("pad_token", assets.pad_id)] {
        if let Some(id) = id {
            texts.entry(name.into()).or_insert_with(|| String::from_utf8_lossy(&tokenizer.bytes(id)).into());
        }
    }
    texts
}

/// Words MiniJinja's error for the user.
fn explain_error(error: minijinja::Error) -> Error {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = excerpt(error.detail().map_or_else(|| error.kind().to_string(), str::to_owned));
    Error::new(match error.kind() {
        _ if jinja::is_raised(&error) => format!("the chat template refuses the conversation: {detail}"),
        ErrorKind::SyntaxError => format!("the model's chat template is broken{line}: {detail}; use a raw prompt"),
        ErrorKind::OutOfFuel => "the chat template ran past its limit of work; shorten the conversation".into(),
        _ => format!("the chat template failed{line}: {detail}; check the messages' roles and fields"),
    })
}
