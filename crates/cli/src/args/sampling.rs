//! The options that shape an answer.

use crate::{input::read_file, load::set};
use anyhow::{Context, Result};
use lowbeam::{Constraint, GenerateOptions};
use serde_json::{Map, Value, json};
use std::path::PathBuf;

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct Form {
    /// Hold the answer to the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Hold the answer to a regular expression
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Hold the answer to the grammar in this file, in GBNF or Lark
    #[arg(long, value_name = "FILE")]
    grammar: Option<PathBuf>,
}

impl Form {
    /// The constraint, and the same as a parameter of a request.
    fn read(&self) -> Result<Option<(Constraint, &'static str, Value)>> {
        Ok(if let Some(path) = &self.json_schema {
            let schema = serde_json::from_str(&read_file(path)?);
            let schema: Value = schema.with_context(|| format!("{} is not JSON", path.display()))?;
            Some((Constraint::json_schema(schema.clone()), "json_schema", schema))
        } else if let Some(path) = &self.grammar {
            let grammar = read_file(path)?;
            Some((Constraint::grammar(&grammar), "grammar", grammar.into()))
        } else {
            self.regex.as_deref().map(|regex| (Constraint::regex(regex), "regex", regex.into()))
        })
    }
}

#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Sampling (the model's own settings are the defaults)")]
pub struct Sampling {
    /// The most tokens in an answer [default: until the context is full]
    #[arg(short = 'n', long, value_name = "TOKENS")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token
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

impl Sampling {
    /// The checked options, and the same as the parameters of a request.
    pub fn read(self, form: Option<&Form>) -> Result<(GenerateOptions, Map<String, Value>)> {
        let mut parameters: Map<String, Value> = serde_json::from_value(json!(self))?;
        parameters.retain(|_, value| !value.is_null() && *value != json!([]));
        let mut options = self.options();
        if let Some((constraint, name, value)) = form.map(Form::read).transpose()?.flatten() {
            options = options.constraint(constraint);
            parameters.insert(name.into(), value);
        }
        options.check()?;
        Ok((options, parameters))
    }

    fn options(self) -> GenerateOptions {
        let options = self.stop.into_iter().fold(GenerateOptions::new(), GenerateOptions::stop);
        let options = set(options, self.max_tokens, GenerateOptions::max_tokens);
        let options = set(options, self.temperature, GenerateOptions::temperature);
        let options = set(options, self.top_k, GenerateOptions::top_k);
        let options = set(options, self.top_p, GenerateOptions::top_p);
        let options = set(options, self.min_p, GenerateOptions::min_p);
        let options = set(options, self.repetition_penalty, GenerateOptions::repetition_penalty);
        let options = set(options, self.presence_penalty, GenerateOptions::presence_penalty);
        let options = set(options, self.frequency_penalty, GenerateOptions::frequency_penalty);
        set(options, self.seed, GenerateOptions::seed)
    }
}
