//! Writes a completion, or its chunks. A stream has an event for each token, whether or not the token releases text.

use crate::{
    error::Error,
    generation::{BlockKind, Change, Input, Run},
    protocol::{
        openai::{Envelope, EnvelopeKind, StreamOptions, finite_logprob},
        reply::{Events, Reply, to_json},
    },
};
use lowbeam::Token;
use serde::Serialize;
use std::collections::BTreeMap;

pub struct CompletionReply {
    pub wants_logprobs: bool,
    pub wants_token_ids: bool,
    pub stream_options: StreamOptions,
    /// The prompts, if each answer is to begin with its own.
    pub echoed_prompts: Option<Vec<Input>>,
    pub answers_per_prompt: usize,
    /// One for each answer of a stream.
    pub cursors: Vec<Cursor>,
}

/// How much of an answer has been written.
#[derive(Clone, Default)]
pub struct Cursor {
    has_begun: bool,
    tokens: usize,
    /// The `text_offset` of the next token.
    characters: usize,
}

#[derive(Serialize)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_detail: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

/// Four lists with an entry for each token. The first token of a prompt has no log-probabilities.
#[derive(Default, Serialize)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
    /// Where each token begins in the choice's text, in characters.
    text_offset: Vec<usize>,
}

impl CompletionReply {
    /// A choice with this text, and with the tokens from the cursor up to `token_end`, where it leaves the cursor.
    fn choice(
        &self,
        run: &Run,
        index: usize,
        mut text: String,
        cursor: &mut Cursor,
        token_end: usize,
    ) -> CompletionChoice {
        let answer = &run.answers[index];
        let mut logprobs = CompletionLogprobs::default();
        if !cursor.has_begun
            && let Some(prompt) = self.echoed_prompt(run, index)
        {
            cursor.characters = prompt.chars().count();
            logprobs = CompletionLogprobs::of_prompt(run, &answer.scored_prompt, cursor.characters);
            text.insert_str(0, &prompt);
        }
        cursor.has_begun = true;

        let tokens = &answer.tokens[cursor.tokens..token_end];
        cursor.tokens = token_end;
        if self.wants_logprobs {
            cursor.characters = logprobs.append(run, tokens, cursor.characters);
        }
        CompletionChoice {
            index,
            text,
            logprobs: self.wants_logprobs.then_some(logprobs),
            finish_reason: answer.finish_reason(),
            finish_detail: answer.finish_detail(),
            token_ids: self.wants_token_ids.then(|| tokens.iter().map(|token| token.id).collect()),
        }
    }

    /// The text of an answer's prompt, if it is to be echoed.
    fn echoed_prompt(&self, run: &Run, index: usize) -> Option<String> {
        run.prompt_text(&self.echoed_prompts.as_ref()?[index / self.answers_per_prompt])
    }
}

impl Reply for CompletionReply {
    fn whole_body(&self, run: &Run) -> Vec<u8> {
        let mut choices = Vec::new();
        for (index, answer) in run.answers.iter().enumerate() {
            let text = answer.text_of(&BlockKind::Text);
            choices.push(self.choice(run, index, text, &mut Cursor::default(), answer.tokens.len()));
        }
        to_json(&Envelope::new(run, EnvelopeKind::TextCompletion, &choices).with_usage(run))
    }

    fn on_change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events) {
        let mut cursor = self.cursors[index].clone();
        let token_count = run.answers[index].tokens.len();
        let unsent_tokens = token_count - cursor.tokens;
        // The newest token waits for the text that it releases. It goes out without any if another token comes first,
        // or if nothing more is ready.
        let (text, token_end) = match change {
            Change::TextAdded(_, text) => (text, token_count),
            Change::Ended => ("", token_count),
            Change::Token if unsent_tokens > 1 => ("", token_count - 1),
            Change::Idle if unsent_tokens > 0 => ("", token_count),
            _ => return,
        };
        let choice = self.choice(run, index, text.to_owned(), &mut cursor, token_end);
        events.push_data(&Envelope::new(run, EnvelopeKind::TextCompletion, &[choice]));
        self.cursors[index] = cursor;
    }

    fn on_end(&mut self, run: &Run, events: &mut Events) {
        self.stream_options.end_stream(run, EnvelopeKind::TextCompletion, events);
    }

    fn on_error(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.push_data(&error.openai_json());
    }
}

impl CompletionLogprobs {
    /// The entries of a prompt whose text has `text_characters` characters.
    fn of_prompt(run: &Run, tokens: &[Token], text_characters: usize) -> Self {
        let mut logprobs = Self::default();
        let token_characters = logprobs.append(run, tokens, 0);
        // The tokens may begin with more than the text does: a BOS, or SentencePiece's space.
        let extra_characters = token_characters.saturating_sub(text_characters);
        for offset in &mut logprobs.text_offset {
            *offset = offset.saturating_sub(extra_characters);
        }
        logprobs
    }

    /// Adds entries for tokens that begin at the character `offset`. Returns the offset after them.
    fn append(&mut self, run: &Run, tokens: &[Token], mut offset: usize) -> usize {
        for token in tokens {
            let bytes = run.token_bytes(token.id);
            self.text_offset.push(offset);
            offset += bytes.iter().filter(|&&byte| !is_utf8_continuation(byte)).count();
            self.tokens.push(spell_token(bytes));
            self.token_logprobs.push(token.logprob.map(finite_logprob));
            self.top_logprobs.push(top_logprobs(run, token));
        }
        offset
    }
}

/// The likeliest tokens at a token's position, by their spelling. The token itself is always listed.
fn top_logprobs(run: &Run, token: &Token) -> Option<BTreeMap<String, f32>> {
    let spell = |id| spell_token(run.token_bytes(id));
    let logprob = token.logprob?;
    let mut top = BTreeMap::from([(spell(token.id), finite_logprob(logprob))]);
    // The least likely comes first, so that of two tokens with one spelling the likelier stays.
    for &(id, logprob) in token.top.iter().rev() {
        top.insert(spell(id), finite_logprob(logprob));
    }
    Some(top)
}

fn is_utf8_continuation(byte: u8) -> bool {
    byte & 0b1100_0000 == 0b1000_0000
}

/// Tokens are keys here, so one that holds a part of a character must keep its bytes: `bytes:\xe6`.
fn spell_token(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| {
        let escaped: String = error.as_bytes().iter().map(|byte| format!("\\x{byte:02x}")).collect();
        format!("bytes:{escaped}")
    })
}
