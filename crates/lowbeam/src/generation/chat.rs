//! A conversation with a model over several turns.

use super::{options::GenerateOptions, stream::Generation};
use crate::{
    error::Result,
    model::Model,
    text::{Conversation, Message},
};

/// A conversation that records its answers. Each turn finds the earlier ones in the model's prefix cache.
///
/// ```no_run
/// # use lowbeam::{GenerateOptions, Message, Model};
/// # let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let mut chat = model.chat()?;
/// chat.push(Message::system("Answer in one word."));
/// let options = GenerateOptions::new().max_tokens(20);
/// println!("{}", chat.send("What is the capital of France?", &options)?.text()?);
/// println!("{}", chat.send("And of Italy?", &options)?.text()?);
/// # Ok::<(), lowbeam::Error>(())
/// ```
#[derive(Debug)]
pub struct Chat {
    model: Model,
    messages: Vec<Message>,
}

impl Model {
    /// Starts a conversation. It fails if the model has no working chat template.
    pub fn chat(&self) -> Result<Chat> {
        self.tokenizer()?.template()?;
        Ok(Chat { model: self.clone(), messages: Vec::new() })
    }
}

impl Chat {
    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Lets another model answer from now on, such as the same with a [skill](Model::skill).
    pub fn set_model(&mut self, model: &Model) {
        self.model = model.clone();
    }

    /// Adds a message without asking for an answer.
    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Forgets all but the first `len` messages.
    pub fn truncate(&mut self, len: usize) {
        self.messages.truncate(len);
    }

    /// Says `text` as the user. The answer joins the conversation when it ends or is dropped, as far as it came.
    /// If it fails, or is stopped before its first word, the conversation stays as it was.
    pub fn send(&mut self, text: &str, options: &GenerateOptions) -> Result<Generation<'_>> {
        self.send_message(Message::user(text), options)
    }

    /// Like [`send`](Self::send), for a message that may have [images](Message::with_image).
    pub fn send_message(&mut self, question: Message, options: &GenerateOptions) -> Result<Generation<'_>> {
        let mut messages = self.messages.clone();
        messages.push(question.clone());
        let mut generation = self.model.reply(&Conversation::new(messages), options)?;
        self.messages.push(question);
        generation.chat_history = Some(&mut self.messages);
        Ok(generation)
    }
}
