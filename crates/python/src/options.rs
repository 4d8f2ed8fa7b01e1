//! The keyword arguments of `lowbeam.Model` and of its methods.

use lowbeam::{Constraint, Conversation, Device, ErrorKind, GenerateOptions, Message, ModelBuilder, Tool, ToolChoice};
use pyo3::{exceptions::PyTypeError, prelude::*};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use std::{collections::BTreeMap, fmt::Display, str::FromStr};

/// Options by name. Each is taken as it is used, and any that is left is an error.
pub struct Keywords(Map<String, Value>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one, or a list")]
enum Several<T> {
    One(T),
    List(Vec<T>),
}

impl<T> Several<T> {
    fn list(self) -> Vec<T> {
        match self {
            Self::One(one) => vec![one],
            Self::List(list) => list,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected bytes, or a dict of bytes by device")]
enum Caps {
    Each(usize),
    Named(BTreeMap<String, usize>),
}

#[derive(Deserialize)]
struct Function {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a tool with a \"name\", or with a \"function\" that has one")]
enum Offered {
    Wrapped { function: Function },
    Bare(Function),
}

fn invalid(message: impl ToString) -> PyErr {
    crate::raise(ErrorKind::InvalidOption, message)
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> PyResult<T> {
    text.parse().map_err(invalid)
}

/// Gives each of these options to the builder's method of its name.
macro_rules! pass {
    ($keywords:ident, $builder:ident: $($name:ident),*) => {
        $(if let Some(value) = $keywords.take(stringify!($name))? {
            $builder = $builder.$name(value);
        })*
    };
}

impl Keywords {
    pub fn new(json: &str) -> PyResult<Self> {
        serde_json::from_str(json).map(Self).map_err(invalid)
    }

    /// `None` counts as left out.
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> PyResult<Option<T>> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default())
            .map_err(|cause| invalid(format!("{name}: {cause}")))
    }

    fn parsed<T: FromStr<Err: Display>>(&mut self, name: &str) -> PyResult<Option<T>> {
        self.take::<String>(name)?.as_deref().map(parse).transpose()
    }

    pub fn finish(self, what: &str) -> PyResult<()> {
        self.0
            .keys()
            .next()
            .map_or(Ok(()), |name| Err(PyTypeError::new_err(format!("{name:?} is no option of {what}"))))
    }

    pub fn builder(&mut self) -> PyResult<ModelBuilder> {
        let mut builder = lowbeam::Model::builder();
        pass!(self, builder: threads, context, deterministic, sequences, queue, cache_tokens, cache_bits, chunk, skill_memory, experts_on_cpu);
        let names = self.take::<Several<String>>("device")?.map(Several::list).unwrap_or_default();
        builder =
            builder.devices(names.iter().flat_map(|names| names.split(',')).map(parse).collect::<PyResult<Vec<_>>>()?);
        builder = self.take::<Vec<usize>>("layers")?.into_iter().fold(builder, ModelBuilder::layers);
        builder = self.parsed("cpu_isa")?.into_iter().fold(builder, ModelBuilder::cpu_isa);
        builder = self.parsed("codec")?.into_iter().fold(builder, ModelBuilder::codec);
        builder = self.parsed("draft")?.into_iter().fold(builder, ModelBuilder::draft);
        if let Some(name) = self.take::<String>("prefill_device")? {
            let device = (!name.eq_ignore_ascii_case("off")).then(|| parse::<Device>(&name));
            builder = builder.prefill_device(device.transpose()?);
        }
        let caps = match self.take("max_memory")? {
            Some(Caps::Each(bytes)) => BTreeMap::from([("auto".into(), bytes)]),
            Some(Caps::Named(caps)) => caps,
            None => BTreeMap::new(),
        };
        caps.into_iter().try_fold(builder, |builder, (name, bytes)| Ok(builder.max_memory(parse(&name)?, bytes)))
    }

    pub fn generate(&mut self) -> PyResult<GenerateOptions> {
        let mut options = GenerateOptions::new();
        pass!(self, options: max_tokens, temperature, top_k, top_p, min_p, seed, ignore_eos, logprobs);
        pass!(self, options: repetition_penalty, presence_penalty, frequency_penalty);
        options = self.take::<String>("cache_salt")?.into_iter().fold(options, GenerateOptions::cache_salt);
        options = self.take::<String>("end_user")?.into_iter().fold(options, GenerateOptions::end_user);
        options = self
            .take::<Several<String>>("stop")?
            .into_iter()
            .flat_map(Several::list)
            .fold(options, GenerateOptions::stop);
        let biases = self.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default();
        options = biases.into_iter().fold(options, |options, (token, bias)| options.logit_bias(token, bias));
        let constraints = [
            self.take("schema")?.map(Constraint::json_schema),
            self.take::<String>("regex")?.as_deref().map(Constraint::regex),
            self.take::<String>("grammar")?.as_deref().map(Constraint::grammar),
        ];
        if constraints.iter().flatten().count() > 1 {
            return Err(invalid("give only one of schema, regex and grammar"));
        }
        Ok(constraints.into_iter().flatten().fold(options, GenerateOptions::constraint))
    }

    pub fn conversation(&mut self, messages: Vec<Message>) -> PyResult<Conversation> {
        let tool = |(Offered::Wrapped { function: own } | Offered::Bare(own))| {
            Tool::new(&own.name, own.description.as_deref(), own.parameters).strict(own.strict.unwrap_or(false))
        };
        let tools = self.take::<Vec<Offered>>("tools")?.into_iter().flatten().map(tool).collect();
        let choice = match self.take::<String>("tool_choice")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.into()),
        };
        let mut conversation = Conversation::new(messages).tools(tools).tool_choice(choice);
        pass!(self, conversation: parallel_tool_calls);
        let variables = self.take::<Map<String, Value>>("template_variables")?.unwrap_or_default();
        Ok(variables.into_iter().fold(conversation, |own, (name, value)| own.variable(&name, value)))
    }
}
