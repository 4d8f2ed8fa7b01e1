//! A completion and its chunks. A stream has an event for each token, whether or not the token releases text.

use crate::{
    error::Error,
    job::Input,
    protocol::{
        Events, Reply,
        openai::{self, Envelope},
        to_json,
    },
    run::{Change, Kind, Run},
};
use lowbeam::Token;
use serde::Serialize;
use std::collections::BTreeMap;

const OBJECT: &str = "text_completion";

pub struct Completions {
    pub logprobs: bool,
    pub ids: bool,
    pub usage: bool,
    /// The prompts, if each answer is to begin with its own.
    pub echoes: Vec<Input>,
    pub cursors: Vec<Cursor>,
}

/// How much of an answer has been sent.
#[derive(Clone, Default)]
pub struct Cursor {
    has_begun: bool,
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
    finish_detail: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

/// The first token of a prompt has no log-probabilities.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
    text_offset: Vec<usize>,
}

impl Completions {
    /// The text, with the tokens from the cursor up to `end`.
    fn choice(&self, run: &Run, index: usize, mut text: String, cursor: &mut Cursor, end: usize) -> Choice {
        let answer = &run.answers[index];
        let mut logprobs = Logprobs::default();
        if !std::mem::replace(&mut cursor.has_begun, true)
            && let Some(prompt) = self.echo(run, index)
        {
            let mut spelled = 0;
            logprobs.add(run, &answer.prompt, &mut spelled);
            // The tokens may begin with more than the text does: a BOS, or SentencePiece's space.
            cursor.characters = prompt.chars().count();
            let added = spelled.saturating_sub(cursor.characters);
            logprobs.text_offset.iter_mut().for_each(|offset| *offset = offset.saturating_sub(added));
            text.insert_str(0, &prompt);
        }
        let tokens = &answer.tokens[std::mem::replace(&mut cursor.tokens, end)..end];
        if self.logprobs {
            logprobs.add(run, tokens, &mut cursor.characters);
        }
        Choice {
            index,
            text,
            logprobs: self.logprobs.then_some(logprobs),
            finish_reason: answer.finish_reason(),
            finish_detail: answer.finish_detail(),
            token_ids: self.ids.then(|| tokens.iter().map(|token| token.id).collect()),
        }
    }

    fn echo(&self, run: &Run, index: usize) -> Option<String> {
        match self.echoes.get(index * self.echoes.len() / run.answers.len())? {
            Input::Text(text) => Some(text.clone()),
            Input::Ids(ids) => {
                Some(String::from_utf8_lossy(&Vec::from_iter(ids.iter().flat_map(|&id| run.bytes(id)))).into())
            }
            Input::Conversation(_) => None,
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

impl Logprobs {
    /// `characters` is the offset of the first token, and becomes that of the next.
    fn add(&mut self, run: &Run, tokens: &[Token], characters: &mut usize) {
        for token in tokens {
            let bytes = run.bytes(token.id);
            self.text_offset.push(*characters);
            *characters += bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
            self.tokens.push(spell(bytes));
            self.token_logprobs.push(token.logprob.map(|_| openai::finite(token.logprob)));
            // The token itself is always listed. Of two with one spelling, the likelier comes later and stays.
            let top = token.logprob.map(|own| [(token.id, own)].into_iter().chain(token.top.iter().rev().copied()));
            let entry = |(id, logprob)| (spell(run.bytes(id)), openai::finite(Some(logprob)));
            self.top_logprobs.push(top.map(|top| top.map(entry).collect()));
        }
    }
}

/// Tokens are keys here, so a part of a character must keep its bytes.
fn spell(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        error.as_bytes().iter().fold(String::from("bytes:"), |text, byte| text + &format!("\\x{byte:02x}"))
    })
}
