//! Reads the keyword arguments of `lowbeam.Model` and of its methods. `python/lowbeam/options.py` declares them.

use crate::errors::exception;
use lowbeam::{
    Constraint, Conversation, Device, EmbedOptions, ErrorKind, GenerateOptions, Message, ModelBuilder, RerankOptions,
    Tool, ToolChoice,
};
use pyo3::{exceptions::PyTypeError, prelude::*};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::{collections::BTreeMap, fmt::Display, str::FromStr};

/// Options by name. Each is taken out as it is used, and any that remains is an error.
pub struct Keywords(Map<String, Value>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one, or a list")]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

/// The value of `max_memory`, in bytes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected bytes, or a dict of bytes by device")]
enum MaxMemory {
    EveryDevice(usize),
    ByDevice(BTreeMap<String, usize>),
}

/// An entry of `tools`: a function, with or without OpenAI's wrapper.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a tool with a \"name\", or with a \"function\" that has one")]
enum ToolEntry {
    Wrapped { function: Function },
    Bare(Function),
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
}

impl ToolEntry {
    fn into_tool(self) -> Tool {
        let (Self::Wrapped { function } | Self::Bare(function)) = self;
        Tool::new(&function.name, function.description.as_deref(), function.parameters)
            .strict(function.strict.unwrap_or(false))
    }
}

fn invalid_option(message: impl ToString) -> PyErr {
    exception(ErrorKind::InvalidOption, message)
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> PyResult<T> {
    text.parse().map_err(invalid_option)
}

/// For each of these names that is among the keywords, calls the builder's method of that name with its value.
macro_rules! pass_on {
    ($keywords:ident, $builder:ident: $($name:ident),*) => {
        $(if let Some(value) = $keywords.take(stringify!($name))? {
            $builder = $builder.$name(value);
        })*
    };
}

impl Keywords {
    pub fn new(json: &str) -> PyResult<Self> {
        serde_json::from_str(json).map(Self).map_err(invalid_option)
    }

    /// Python's `None` counts as left out.
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> PyResult<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| invalid_option(format!("{name}: {cause}")))
    }

    /// Takes a string, and parses it as the command line would.
    fn take_parsed<T: FromStr<Err: Display>>(&mut self, name: &str) -> PyResult<Option<T>> {
        self.take::<String>(name)?.as_deref().map(parse).transpose()
    }

    /// Takes one string or a list of them.
    fn take_strings(&mut self, name: &str) -> PyResult<Vec<String>> {
        Ok(match self.take(name)? {
            Some(OneOrMany::One(string)) => vec![string],
            Some(OneOrMany::Many(strings)) => strings,
            None => Vec::new(),
        })
    }

    /// Raises `TypeError` if any keyword has not been taken. `subject` is what they were given for, such as "a chat".
    pub fn refuse_unknown(self, subject: &str) -> PyResult<()> {
        match self.0.keys().next() {
            Some(name) => Err(PyTypeError::new_err(format!("{name:?} is no option of {subject}"))),
            None => Ok(()),
        }
    }

    pub fn take_embed_options(&mut self) -> PyResult<EmbedOptions> {
        let mut options = EmbedOptions::new();
        pass_on!(self, options: truncate, dimensions, normalize);
        match (self.take::<String>("prompt_name")?, self.take::<String>("prompt")?) {
            (Some(_), Some(_)) => Err(invalid_option("give a prompt or a prompt_name, but not both")),
            (Some(name), None) => Ok(options.prompt_name(name)),
            (None, Some(text)) => Ok(options.prompt(text)),
            (None, None) => Ok(options),
        }
    }

    pub fn take_rerank_options(&mut self) -> PyResult<RerankOptions> {
        let mut options = RerankOptions::new();
        pass_on!(self, options: truncate);
        if let Some(text) = self.take::<String>("prompt")? {
            options = options.prompt(text);
        }
        Ok(options)
    }

    /// Takes the keywords of `LoadOptions`.
    pub fn take_model_builder(&mut self) -> PyResult<ModelBuilder> {
        let mut builder = lowbeam::Model::builder();
        pass_on!(self, builder: threads, context, deterministic, sequences, queue);
        pass_on!(self, builder: cache_tokens, cache_bits, chunk, skill_memory, experts_on_cpu);
        builder = builder.images(self.take("no_mmproj")? != Some(true));
        if let Some(path) = self.take::<String>("mmproj")? {
            builder = builder.mmproj(path);
        }
        if let Some(tokens) = self.take("image_max_tokens")? {
            builder = builder.image_tokens(tokens);
        }
        let device_lists = self.take_strings("device")?;
        let device_names = device_lists.iter().flat_map(|list| list.split(','));
        builder = builder.devices(device_names.map(parse).collect::<PyResult<Vec<Device>>>()?);
        if let Some(layers) = self.take::<Vec<usize>>("layers")? {
            builder = builder.layers(layers);
        }
        if let Some(isa) = self.take_parsed("cpu_isa")? {
            builder = builder.cpu_isa(isa);
        }
        if let Some(profile) = self.take_parsed("wgpu_profile")? {
            builder = builder.wgpu_profile(profile);
        }
        if let Some(codec) = self.take_parsed("codec")? {
            builder = builder.codec(codec);
        }
        if let Some(draft) = self.take_parsed("draft")? {
            builder = builder.draft(draft);
        }
        if let Some(name) = self.take::<String>("prefill_device")? {
            let device = if name.eq_ignore_ascii_case("off") { None } else { Some(parse::<Device>(&name)?) };
            builder = builder.prefill_device(device);
        }
        let bytes_by_device = match self.take("max_memory")? {
            Some(MaxMemory::EveryDevice(bytes)) => BTreeMap::from([("auto".into(), bytes)]),
            Some(MaxMemory::ByDevice(bytes_by_device)) => bytes_by_device,
            None => BTreeMap::new(),
        };
        for (device, bytes) in bytes_by_device {
            builder = builder.max_memory(parse(&device)?, bytes);
        }
        Ok(builder)
    }

    /// Takes the keywords of `Options` that apply to any prompt.
    pub fn take_generate_options(&mut self) -> PyResult<GenerateOptions> {
        let mut options = GenerateOptions::new();
        pass_on!(self, options: max_tokens, temperature, top_k, top_p, min_p, seed, ignore_eos, logprobs);
        pass_on!(self, options: repetition_penalty, presence_penalty, frequency_penalty);
        if let Some(salt) = self.take::<String>("cache_salt")? {
            options = options.cache_salt(salt);
        }
        if let Some(end_user) = self.take::<String>("end_user")? {
            options = options.end_user(end_user);
        }
        for stop in self.take_strings("stop")? {
            options = options.stop(stop);
        }
        for (token, bias) in self.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default() {
            options = options.logit_bias(token, bias);
        }
        if let Some(constraint) = self.take_constraint()? {
            options = options.constraint(constraint);
        }
        Ok(options)
    }

    fn take_constraint(&mut self) -> PyResult<Option<Constraint>> {
        let schema = self.take("schema")?.map(Constraint::json_schema);
        let regex = self.take::<String>("regex")?.as_deref().map(Constraint::regex);
        let grammar = self.take::<String>("grammar")?.as_deref().map(Constraint::grammar);
        let mut given: Vec<Constraint> = [schema, regex, grammar].into_iter().flatten().collect();
        if given.len() > 1 {
            return Err(invalid_option("give only one of schema, regex and grammar"));
        }
        Ok(given.pop())
    }

    /// Takes the keywords of `Options` that apply only to messages.
    pub fn take_conversation(&mut self, messages: Vec<Message>) -> PyResult<Conversation> {
        let entries = self.take::<Vec<ToolEntry>>("tools")?.unwrap_or_default();
        let tools = entries.into_iter().map(ToolEntry::into_tool).collect();
        let choice = match self.take::<String>("tool_choice")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.into()),
        };
        let mut conversation = Conversation::new(messages).tools(tools).tool_choice(choice);
        pass_on!(self, conversation: parallel_tool_calls);
        for (name, value) in self.take::<Map<String, Value>>("template_variables")?.unwrap_or_default() {
            conversation = conversation.variable(&name, value);
        }
        Ok(conversation)
    }
}
