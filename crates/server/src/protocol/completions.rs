//! `/v1/completions`. A stream has an event for each token, whether or not the token releases text.

use super::{
    Events, Reply, constraints,
    fields::{Field, Object},
    openai::{self, Envelope},
    settings, to_json,
};
use crate::{
    error::{Error, Result},
    job::{Input, Job},
    limits,
    run::{Change, Kind, Run},
};
use lowbeam::{GenerateOptions, Token};
use serde::Serialize;
use serde_json::Value;
use std::collections::BTreeMap;

const OBJECT: &str = "text_completion";
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn parse(mut request: Object) -> Result<(Job, Box<dyn Reply>)> {
    let mut job = settings::read(&mut request, "stop")?;
    (job.inputs, job.param) = (prompts(request.need("prompt")?)?, "prompt");
    job.n = request.count("n", 1..=limits::ANSWERS / job.inputs.len())?.unwrap_or(1);
    let max_tokens = settings::max_tokens(&mut request, "max_tokens")?;
    settings::set(&mut job, max_tokens.or(Some(DEFAULT_MAX_TOKENS)), GenerateOptions::max_tokens);
    let logprobs = request.count("logprobs", 0..=limits::TOP_LOGPROBS)?;
    settings::set(&mut job, logprobs, GenerateOptions::logprobs);

    let format = constraints::format(request.take("response_format"))?;
    constraints::apply(&mut request, format, &mut job)?;
    openai::harmless(&mut request)?;
    request.only("best_of", job.n)?;
    request.only("echo", false)?;
    request.only("suffix", "")?;
    let reply = Completions {
        logprobs: logprobs.is_some(),
        ids: request.flag("return_token_ids")?,
        usage: openai::stream_usage(&mut request)?,
        cursors: vec![Cursor::default(); job.n * job.inputs.len()],
    };
    request.finish()?;
    Ok((job, Box::new(reply)))
}

/// A text, token ids, or a list of either.
fn prompts(field: Field) -> Result<Vec<Input>> {
    let one = |field: Field| match field.value {
        Value::String(text) => Ok(Input::Text(text)),
        _ => field.read().map(Input::Ids),
    };
    if field.value.is_string() || field.value[0].is_number() {
        return Ok(vec![one(field)?]);
    }
    field.filled_list(limits::ANSWERS)?.into_iter().map(one).collect()
}

struct Completions {
    logprobs: bool,
    ids: bool,
    usage: bool,
    cursors: Vec<Cursor>,
}

/// How much of an answer has been sent.
#[derive(Clone, Default)]
struct Cursor {
    tokens: usize,
    characters: usize,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<f32>,
    top_logprobs: Vec<BTreeMap<String, f32>>,
    text_offset: Vec<usize>,
}

impl Completions {
    /// The text, with the tokens from the cursor up to `end`.
    fn choice(&self, run: &Run, index: usize, text: String, cursor: &mut Cursor, end: usize) -> Choice {
        let answer = &run.answers[index];
        let tokens = &answer.tokens[std::mem::replace(&mut cursor.tokens, end)..end];
        Choice {
            index,
            text,
            logprobs: self.logprobs.then(|| logprobs(run, tokens, &mut cursor.characters)),
            finish_reason: openai::finish_reason(answer),
            token_ids: self.ids.then(|| tokens.iter().map(|token| token.id).collect()),
        }
    }
}

impl Reply for Completions {
    fn whole(&self, run: &Run) -> Vec<u8> {
        let choices = run.answers.iter().enumerate().map(|(index, answer)| {
            self.choice(run, index, answer.joined(&Kind::Text), &mut Cursor::default(), answer.tokens.len())
        });
        to_json(&Envelope::new(run, OBJECT, &choices.collect::<Vec<_>>()).with_usage(run))
    }

    fn change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events) {
        let (mut cursor, tokens) = (self.cursors[index].clone(), run.answers[index].tokens.len());
        // A token waits for the text that it releases, but only until something else happens.
        let (text, end) = match change {
            Change::More(_, text) => (text, tokens),
            Change::End => ("", tokens),
            Change::Token if cursor.tokens + 1 < tokens => ("", tokens - 1),
            Change::Pause if cursor.tokens < tokens => ("", tokens),
            _ => return,
        };
        events.data(&Envelope::new(run, OBJECT, &[self.choice(run, index, text.to_owned(), &mut cursor, end)]));
        self.cursors[index] = cursor;
    }

    fn end(&mut self, run: &Run, events: &mut Events) {
        openai::end_stream(run, OBJECT, self.usage, events);
    }

    fn fail(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.data(&error.openai());
    }
}

fn logprobs(run: &Run, tokens: &[Token], characters: &mut usize) -> Logprobs {
    let mut list = Logprobs::default();
    for token in tokens {
        let bytes = run.bytes(token.id);
        list.text_offset.push(*characters);
        *characters += bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
        list.tokens.push(spell(bytes));
        list.token_logprobs.push(openai::finite(token.logprob));
        // The token itself is always listed. Of two with one spelling, the likelier comes later and stays.
        let top = token.top.iter().rev().map(|&(id, logprob)| (id, Some(logprob)));
        let top = [(token.id, token.logprob)].into_iter().chain(top);
        list.top_logprobs.push(top.map(|(id, logprob)| (spell(run.bytes(id)), openai::finite(logprob))).collect());
    }
    list
}

/// Tokens are keys here, so a part of a character must keep its bytes.
fn spell(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().iter().fold(String::from("bytes:"), |text, byte| text + &format!("\\x{byte:02x}"))
    })
}
