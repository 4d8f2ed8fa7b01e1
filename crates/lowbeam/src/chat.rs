use crate::{GenerateOptions, Generation, Message, Model, Result, model::Sequence};
use lowbeam_engine::Request;

/// A conversation. It keeps its cache between turns, so that each reads only what is new.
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
    /// The last turn's sequence, parked.
    cache: Option<Sequence>,
}

impl Chat {
    pub(crate) fn new(model: Model) -> Self {
        Self { model, messages: Vec::new(), cache: None }
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.messages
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
        self.messages.push(Message::user(text));
        let mut generation = self.start(options).inspect_err(|_| drop(self.messages.pop()))?;
        generation.chat = Some(self);
        Ok(generation)
    }

    fn start(&self, options: &GenerateOptions) -> Result<Generation<'static>> {
        let tokenizer = self.model.tokenizer()?;
        let prompt = tokenizer.render(&self.messages)?.ids;
        // The next turn may render this answer otherwise than it was prompted and generated, but not what precedes it.
        let history = self.model.0.layout.forgets().then(|| tokenizer.render_with(&self.messages, false));
        let boundary = history.map(|history| match history {
            Ok(history) => history.ids.iter().zip(&prompt).take_while(|(a, b)| a == b).count(),
            Err(_) => prompt.len(),
        });
        let resume = self.cache.as_ref().map(|sequence| sequence.id);
        Generation::start(&self.model, Request { prompt: &prompt, boundary, resume, ..Request::default() }, options)
    }

    pub(crate) fn end_turn(&mut self, sequence: Sequence, answer: Option<&str>) {
        match answer {
            Some(answer) => self.messages.push(Message::assistant(answer)),
            None => drop(self.messages.pop()),
        }
        sequence.park();
        self.cache = Some(sequence);
    }
}
