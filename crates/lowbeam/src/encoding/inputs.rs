//! Turns texts, and pairs of a query and a document, into an encoder's tokens.

use super::options::PromptChoice;
use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    model::Model,
    task::Task,
    text::Tokenizer,
};
use lowbeam_error::ensure;
use lowbeam_models::{Encoder, PairFormat};
use lowbeam_text::{EncoderInput, RenderOptions};
use serde_json::{Value, json};

/// The names under which models keep the prompt for documents, in the order of sentence-transformers.
const DOCUMENT_PROMPTS: [&str; 3] = ["document", "passage", "corpus"];

/// Makes inputs that are cut to the model's context.
pub(super) struct InputMaker<'a> {
    pub encoder: &'a Encoder,
    tokenizer: &'a Tokenizer,
    context: usize,
    vocabulary: usize,
}

/// What all pairs with one query share.
pub(super) enum Query {
    Tokens(Vec<u32>),
    Template {
        /// The messages before the document.
        messages: Vec<Value>,
        options: Box<RenderOptions>,
        /// The number of tokens that the template writes after the document.
        ending_len: usize,
    },
}

impl<'a> InputMaker<'a> {
    /// Fails unless the model is for this task.
    pub fn new(model: &'a Model, task: Task) -> Result<Self> {
        let encoder = model.shared.base.planned.encoder.as_ref().filter(|_| model.task() == task);
        let encoder = encoder.ok_or_else(|| model.task().refusal(task))?;
        Ok(Self { encoder, tokenizer: model.tokenizer()?, context: model.context(), vocabulary: model.vocabulary() })
    }

    pub fn prompt<'p>(&self, choice: &'p PromptChoice) -> Result<&'p str>
    where
        'a: 'p,
    {
        let prompts = &self.encoder.prompts;
        let find = |name: &str| prompts.get(name).map(String::as_str);
        let name = match (choice, &self.encoder.default_prompt) {
            (PromptChoice::Text(text), _) => return Ok(text),
            (PromptChoice::Named(name), _) | (PromptChoice::Default, Some(name)) => name.as_str(),
            (PromptChoice::Default, None) => return Ok(""),
        };
        match name {
            "query" => Ok(find(name).unwrap_or_default()),
            "document" => {
                Ok(DOCUMENT_PROMPTS.into_iter().filter_map(find).find(|prompt| !prompt.is_empty()).unwrap_or_default())
            }
            _ => find(name).ok_or_else(|| {
                let mut known = vec!["query", "document"];
                known.extend(prompts.keys().map(String::as_str).filter(|&name| name != "query" && name != "document"));
                Error::invalid_option(format!("the model has no prompt {name:?}; choose among {}", known.join(", ")))
            }),
        }
    }

    pub fn text(&self, prompt: &str, text: &str) -> Result<EncoderInput> {
        self.tokenizer.inner.encode_single(&self.joined(prompt, text), self.context).or_kind(ErrorKind::InvalidInput)
    }

    pub fn query(&self, prompt: &str, query: &str) -> Result<Query> {
        let Some(PairFormat::Template { add_generation_prompt }) = self.encoder.pair_format else {
            return Ok(Query::Tokens(self.tokenizer.encode_plain(&self.joined(prompt, query))?));
        };
        let options = RenderOptions { add_generation_prompt, ..RenderOptions::default() };
        let mut messages = vec![json!({"role": "query", "content": query})];
        let without_prompt = self.render(&messages, "a", &options)?;
        if !prompt.is_empty() {
            messages.insert(0, json!({"role": "system", "content": prompt}));
        }

        // Two renderings differ only in their documents, and so show the template's ending.
        let first = self.render(&messages, "a", &options)?;
        let second = self.render(&messages, "b", &options)?;
        ensure!(first != second, Error::new(ErrorKind::Model, "the reranker's template leaves the document out"));
        let takes_prompt = prompt.is_empty() || first != without_prompt || self.is_default_prompt(prompt);
        ensure!(takes_prompt, Error::invalid_option("this file's template has a fixed instruction; give no prompt"));
        let ending_len = first.iter().rev().zip(second.iter().rev()).take_while(|(a, b)| a == b).count();
        ensure!(first.len() <= self.context, self.too_long("the query", first.len(), "shorten it"));
        Ok(Query::Template { messages, options: Box::new(options), ending_len })
    }

    /// The control tokens that a query or a document spells stay text, so that no document can forge its own frame.
    pub fn pair(&self, query: &Query, document: &str) -> Result<EncoderInput> {
        match query {
            Query::Tokens(query) => {
                let document = self.tokenizer.encode_plain(&self.joined("", document))?;
                self.tokenizer.inner.frame_pair(query, &document, self.context).or_kind(ErrorKind::InvalidInput)
            }
            Query::Template { messages, options, ending_len } => {
                let mut ids = self.render(messages, document, options)?;
                let whole_len = ids.len();
                if whole_len > self.context {
                    ids.drain(self.context - ending_len..whole_len - ending_len);
                }
                Ok(EncoderInput { second_type_start: ids.len(), ids, whole_len })
            }
        }
    }

    /// Gathers the inputs, and refuses any that the model cannot run, or that has been cut unasked. `noun` is what
    /// messages call one.
    pub fn require_fit(
        &self,
        inputs: impl Iterator<Item = Result<EncoderInput>>,
        noun: &str,
        may_truncate: bool,
    ) -> Result<Vec<EncoderInput>> {
        let checked = inputs.enumerate().map(|(index, input)| {
            let input = input?;
            let fits = may_truncate || input.whole_len <= self.context;
            let remedy = "shorten it, or ask to truncate it";
            ensure!(fits, self.too_long(&format!("{noun} {index}"), input.whole_len, remedy));
            ensure!(!input.ids.is_empty(), Error::new(ErrorKind::InvalidInput, format!("{noun} {index} is empty")));
            let are_known = input.ids.iter().all(|&id| (id as usize) < self.vocabulary);
            ensure!(
                are_known,
                Error::new(ErrorKind::Model, "the tokenizer has tokens that the model lacks; use its own")
            );
            Ok(input)
        });
        checked.collect()
    }

    fn is_default_prompt(&self, prompt: &str) -> bool {
        self.prompt(&PromptChoice::Default).is_ok_and(|default| default == prompt)
    }

    fn joined(&self, prompt: &str, text: &str) -> String {
        let characters = prompt.chars().chain(text.chars());
        if self.encoder.lowercases { characters.flat_map(char::to_lowercase).collect() } else { characters.collect() }
    }

    fn render(&self, earlier_messages: &[Value], document: &str, options: &RenderOptions) -> Result<Vec<u32>> {
        let mut messages = earlier_messages.to_vec();
        messages.push(json!({"role": "document", "content": document}));
        let rendered = self.tokenizer.template()?.render(&self.tokenizer.inner, &messages, options);
        Ok(rendered.or_kind(ErrorKind::InvalidInput)?.ids)
    }

    fn too_long(&self, subject: &str, tokens: usize, remedy: &str) -> Error {
        let context = self.context;
        let message = format!("{subject} has {tokens} tokens, but the model takes at most {context}; {remedy}");
        Error::context_exceeded(message, tokens, context)
    }
}
