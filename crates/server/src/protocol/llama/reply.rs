//! Writes llama-server's completions. A stream has a short event for each piece of text, and then a whole completion
//! without the text.

use crate::{
    error::Error,
    generation::{BlockKind, Change, EndReason, Input, Run},
    protocol::{
        openai::TokenLogprobs,
        reply::{Events, Reply, to_json},
    },
};
use lowbeam::Token;
use serde::Serialize;
use serde_json::{Map, Value, json};
use std::time::Duration;

const LOGPROBS_KEY: &str = "completion_probabilities";

pub struct LlamaReply {
    pub wants_logprobs: bool,
    /// Whether an unstreamed reply lists its tokens. A stream always does.
    pub wants_tokens: bool,
    /// If there are any, a completion has only these keys. Each is a path, such as `timings/prompt_n`.
    pub response_fields: Vec<String>,
    pub prompts: Vec<Input>,
    pub answers_per_prompt: usize,
    pub context_tokens: usize,
}

/// A completion, or an event of a stream.
#[derive(Serialize)]
struct Completion<'a> {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<TokenLogprobs<'a>>,
}

impl LlamaReply {
    /// A piece of an answer, with the tokens that made it.
    fn piece<'a>(&self, run: &'a Run, index: usize, text: &str, tokens: &'a [Token]) -> Completion<'a> {
        let answer = &run.answers[index];
        let fields = json!({
            "index": index,
            "content": text,
            "tokens": tokens.iter().map(|token| token.id).collect::<Value>(),
            "id_slot": -1,
            "stop": false,
            "tokens_predicted": answer.tokens.len(),
            "tokens_evaluated": answer.prompt_tokens,
        });
        let completion_probabilities = self.wants_logprobs.then(|| TokenLogprobs::new(run, tokens).with_ids());
        Completion { fields, completion_probabilities }
    }

    /// Adds to the last piece of an answer all that is said of the whole.
    fn finish<'a>(&self, run: &Run, index: usize, mut last_piece: Completion<'a>) -> Completion<'a> {
        let answer = &run.answers[index];
        let prompt = &self.prompts[index / self.answers_per_prompt];
        let (stop_type, stopping_word) = match &answer.end {
            Some(EndReason::StopString(word) | EndReason::StopStringInJson(word)) => ("word", word.as_str()),
            _ if answer.is_cut_short() => ("limit", ""),
            _ => ("eos", ""),
        };
        let has_omitted_files = matches!(prompt, Input::Infill(infill) if infill.omitted_files > 0);
        let fields = &mut last_piece.fields;
        fields["stop"] = true.into();
        fields["model"] = run.model_name.as_str().into();
        fields["generation_settings"] = json!({ "n_ctx": self.context_tokens });
        fields["prompt"] = run.prompt_text(prompt).into();
        fields["has_new_line"] = answer.blocks.iter().any(|block| block.text.contains('\n')).into();
        fields["truncated"] = (has_omitted_files || answer.end == Some(EndReason::ContextFull)).into();
        fields["stop_type"] = stop_type.into();
        fields["stopping_word"] = stopping_word.into();
        // The last token is never fed to the model.
        fields["tokens_cached"] = (answer.prompt_tokens + answer.tokens.len().saturating_sub(1)).into();
        fields["timings"] = timings_json(run, index);
        if self.response_fields.is_empty() { last_piece } else { self.select_fields(last_piece) }
    }

    fn select_fields<'a>(&self, completion: Completion<'a>) -> Completion<'a> {
        let mut fields = Map::new();
        for path in &self.response_fields {
            if let Some(value) = completion.fields.pointer(&format!("/{path}")) {
                fields.insert(path.clone(), value.clone());
            }
        }
        let keeps_logprobs = self.response_fields.iter().any(|path| path == LOGPROBS_KEY);
        let completion_probabilities = completion.completion_probabilities.filter(|_| keeps_logprobs);
        Completion { fields: fields.into(), completion_probabilities }
    }
}

impl Reply for LlamaReply {
    /// Several answers are a list, and one is not.
    fn whole_body(&self, run: &Run) -> Vec<u8> {
        let mut completions = Vec::new();
        for (index, answer) in run.answers.iter().enumerate() {
            let mut whole = self.piece(run, index, &answer.text_of(&BlockKind::Text), &answer.tokens);
            if !self.wants_tokens {
                whole.fields["tokens"] = json!([]);
            }
            completions.push(self.finish(run, index, whole));
        }
        match completions.as_slice() {
            [only] => to_json(only),
            _ => to_json(&completions),
        }
    }

    fn on_change(&mut self, run: &Run, index: usize, change: Change, events: &mut Events) {
        let tokens = run.answers[index].unreported_tokens();
        match change {
            Change::TextAdded(_, text) => events.push_data(&self.piece(run, index, text, tokens)),
            Change::Ended => events.push_data(&self.finish(run, index, self.piece(run, index, "", tokens))),
            _ => {}
        }
    }

    fn on_end(&mut self, _: &Run, _: &mut Events) {}

    fn on_error(&mut self, _: &Run, error: &Error, events: &mut Events) {
        events.push_data(&error.llama_json());
    }
}

fn timings_json(run: &Run, index: usize) -> Value {
    let answer = &run.answers[index];
    let timing = run.timing(index);
    let prefilled_tokens = answer.prompt_tokens - answer.cached_tokens;
    let prefill = Speed::new(prefilled_tokens, timing.prefill());
    // The first token comes from the prefill.
    let decode = Speed::new(answer.tokens.len().saturating_sub(1), timing.decode());
    json!({
        "cache_n": answer.cached_tokens,
        "prompt_n": prefilled_tokens,
        "prompt_ms": prefill.milliseconds,
        "prompt_per_token_ms": prefill.milliseconds_per_token,
        "prompt_per_second": prefill.tokens_per_second,
        "predicted_n": answer.tokens.len(),
        "predicted_ms": decode.milliseconds,
        "predicted_per_token_ms": decode.milliseconds_per_token,
        "predicted_per_second": decode.tokens_per_second,
    })
}

/// The rates are 0 where there is nothing to divide by.
struct Speed {
    milliseconds: f64,
    milliseconds_per_token: f64,
    tokens_per_second: f64,
}

impl Speed {
    fn new(tokens: usize, time: Duration) -> Self {
        let ratio = |dividend: f64, divisor: f64| if divisor > 0.0 { dividend / divisor } else { 0.0 };
        let milliseconds = time.as_secs_f64() * 1000.0;
        Self {
            milliseconds,
            milliseconds_per_token: ratio(milliseconds, tokens as f64),
            tokens_per_second: ratio(tokens as f64, time.as_secs_f64()),
        }
    }
}
