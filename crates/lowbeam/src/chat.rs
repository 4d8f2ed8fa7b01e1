use crate::{Conversation, GenerateOptions, Generation, Message, Model, Result};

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
    conversation: Conversation,
}

impl Chat {
    pub(crate) fn new(model: Model) -> Self {
        Self { model, conversation: Conversation::default() }
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.conversation.messages
    }

    /// Lets another model answer from now on, such as the same with a [skill](Model::skill).
    pub fn set_model(&mut self, model: &Model) {
        self.model = model.clone();
    }

    /// Adds a message without asking for an answer.
    pub fn push(&mut self, message: Message) {
        self.conversation.messages.push(message);
    }

    /// Forgets all but the first `len` messages.
    pub fn truncate(&mut self, len: usize) {
        self.conversation.messages.truncate(len);
    }

    /// Says `text` as the user. The answer joins the conversation when it ends or is dropped, as far as it came.
    /// If it fails, or is stopped before its first word, the conversation stays as it was.
    pub fn send(&mut self, text: &str, options: &GenerateOptions) -> Result<Generation<'_>> {
        self.conversation.messages.push(Message::user(text));
        let mut generation = self.model.reply(&self.conversation, options).inspect_err(|_| self.end_turn(None))?;
        generation.chat = Some(self);
        Ok(generation)
    }

    pub(crate) fn end_turn(&mut self, answer: Option<&str>) {
        match answer {
            Some(answer) => self.push(Message::assistant(answer)),
            None => drop(self.conversation.messages.pop()),
        }
    }
}
