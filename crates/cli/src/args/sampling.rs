//! The options that shape an answer: sampling, and constrained decoding.

use super::{SetIfGiven, size::parse_tokens};
use crate::terminal::input::read_file;
use anyhow::{Context, Error, Result, bail};
use lowbeam::{Constraint, GenerateOptions};
use serde_json::{Map, Value, json};
use std::{path::PathBuf, str::FromStr};

/// How answers are to be made, in the two forms that commands need.
pub struct AnswerSettings {
    /// The checked options, for the `lowbeam` crate.
    pub options: GenerateOptions,
    /// The same as the parameters of an HTTP request, for the server to use as defaults.
    pub parameters: Map<String, Value>,
    /// The constraint, which `parameters` holds too, and `options` does not.
    pub constraint: Option<Constraint>,
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct ConstraintArgs {
    /// Constrain the answer to the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Constrain the answer to a regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Constrain the answer to the grammar in this file, in GBNF or Lark
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
}

impl ConstraintArgs {
    /// Reads the constraint, if one was given, and adds it to the settings.
    pub fn add_to(&self, settings: &mut AnswerSettings) -> Result<()> {
        if let Some(path) = &self.json_schema {
            let text = read_file(path)?;
            let schema: Value =
                serde_json::from_str(&text).with_context(|| format!("{} is not JSON", path.display()))?;
            settings.constrain(Constraint::json_schema(schema.clone()), "json_schema", schema);
        } else if let Some(path) = &self.grammar {
            let grammar = read_file(path)?;
            settings.constrain(Constraint::grammar(&grammar), "grammar", grammar.into());
        } else if let Some(regex) = &self.regex {
            settings.constrain(Constraint::regex(regex), "regex", regex.as_str().into());
        }
        Ok(())
    }
}

impl AnswerSettings {
    fn constrain(&mut self, constraint: Constraint, parameter: &str, value: Value) {
        self.constraint = Some(constraint);
        self.parameters.insert(parameter.into(), value);
    }
}

// The fields are named as the parameters of a request are, and are serialised to make those.
#[derive(Clone, clap::Args, serde::Serialize)]
#[command(next_help_heading = "Sampling (the model's own settings are the defaults)")]
pub struct SamplingArgs {
    /// The most tokens in an answer [default: -1, which is until the context is full]
    #[arg(short = 'n', long, value_name = "TOKENS", value_parser = parse_tokens)]
    max_tokens: Option<usize>,
    /// 0 is greedy: it always takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens up to a total probability of P; 1 keeps all
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens less than P times as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Scale down the logits of tokens in the prompt or the answer; 1 is none
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logits of tokens already in the answer
    #[arg(long, value_name = "X")]
    presence_penalty: Option<f32>,
    /// Subtract this for each time that a token is in the answer
    #[arg(long, value_name = "X")]
    frequency_penalty: Option<f32>,
    /// Make sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

impl SamplingArgs {
    /// Fails if a setting is out of its range.
    pub fn settings(&self) -> Result<AnswerSettings> {
        let options = self.options();
        options.check()?;
        let mut parameters: Map<String, Value> = serde_json::from_value(json!(self))?;
        // A flag that was not given sets no default.
        parameters.retain(|_, value| !value.is_null() && *value != json!([]));
        Ok(AnswerSettings { options, parameters, constraint: None })
    }

    /// Each setting under the name of its flag, with its value if it has one.
    pub fn values(&self) -> Vec<(String, Option<String>)> {
        let values = [
            ("max-tokens", self.max_tokens.map(|value| value.to_string())),
            ("temperature", self.temperature.map(|value| value.to_string())),
            ("top-k", self.top_k.map(|value| value.to_string())),
            ("top-p", self.top_p.map(|value| value.to_string())),
            ("min-p", self.min_p.map(|value| value.to_string())),
            ("repetition-penalty", self.repetition_penalty.map(|value| value.to_string())),
            ("presence-penalty", self.presence_penalty.map(|value| value.to_string())),
            ("frequency-penalty", self.frequency_penalty.map(|value| value.to_string())),
            ("seed", self.seed.map(|value| value.to_string())),
            ("stop", (!self.stop.is_empty()).then(|| json!(self.stop).to_string())),
        ];
        values.map(|(name, value)| (name.to_owned(), value)).into()
    }

    /// The same with one of the [`values`](Self::values) changed, or with `None` taken back. A stop string is added to
    /// the others. It fails for a value out of range.
    pub fn with(&self, name: &str, value: Option<&str>) -> Result<Self> {
        let mut changed = self.clone();
        // As in llama.cpp and Ollama, -1 stands for no limit and for no seed.
        let count = value.filter(|&value| value != "-1");
        match name {
            "max-tokens" => changed.max_tokens = count.map(parse_tokens).transpose().map_err(Error::msg)?,
            "temperature" => changed.temperature = parse_number(value, "0.7")?,
            "top-k" => changed.top_k = parse_number(value, "40")?,
            "top-p" => changed.top_p = parse_number(value, "0.95")?,
            "min-p" => changed.min_p = parse_number(value, "0.05")?,
            "repetition-penalty" => changed.repetition_penalty = parse_number(value, "1.1")?,
            "presence-penalty" => changed.presence_penalty = parse_number(value, "0.5")?,
            "frequency-penalty" => changed.frequency_penalty = parse_number(value, "0.5")?,
            "seed" => changed.seed = parse_number(count, "42")?,
            "stop" => match value {
                // A JSON string can hold spaces at its ends, and newlines.
                Some(text) => changed.stop.push(serde_json::from_str(text).unwrap_or_else(|_| text.to_owned())),
                None => changed.stop.clear(),
            },
            _ => bail!("{name} is no sampling setting"),
        }
        changed.options().check()?;
        Ok(changed)
    }

    fn options(&self) -> GenerateOptions {
        let mut options = GenerateOptions::new()
            .set_if_given(self.max_tokens, GenerateOptions::max_tokens)
            .set_if_given(self.temperature, GenerateOptions::temperature)
            .set_if_given(self.top_k, GenerateOptions::top_k)
            .set_if_given(self.top_p, GenerateOptions::top_p)
            .set_if_given(self.min_p, GenerateOptions::min_p)
            .set_if_given(self.repetition_penalty, GenerateOptions::repetition_penalty)
            .set_if_given(self.presence_penalty, GenerateOptions::presence_penalty)
            .set_if_given(self.frequency_penalty, GenerateOptions::frequency_penalty)
            .set_if_given(self.seed, GenerateOptions::seed);
        for text in &self.stop {
            options = options.stop(text);
        }
        options
    }
}

fn parse_number<T: FromStr>(value: Option<&str>, example: &str) -> Result<Option<T>> {
    let Some(text) = value else { return Ok(None) };
    Ok(Some(text.parse().ok().with_context(|| format!("{text} is not a number such as {example}"))?))
}
