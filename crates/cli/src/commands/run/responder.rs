//! A loaded model that answers messages on the terminal. It keeps no conversation.

use super::answer::{self, Answer};
use crate::{
    args::{LoadArgs, Think},
    model::{AnnouncedModel, load_skill},
    terminal::output::tell,
};
use anyhow::{Result, ensure};
use lowbeam::{Conversation, GenerateOptions, Message, Model, Task};
use std::path::{Path, PathBuf};

/// How a prompt reaches the model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PromptStyle {
    /// It is a user's message in a conversation, which goes through the chat template.
    Chat,
    /// It is continued as it is.
    Raw,
}

impl PromptStyle {
    /// Prompts are raw if the user asks for that, or if the model has no chat template.
    pub fn choose(model: &Model, wants_raw: bool) -> Result<Self> {
        model.task().require(Task::Generate)?;
        let has_template = model.tokenizer()?.has_chat_template();
        if wants_raw {
            return Ok(Self::Raw);
        }
        if !has_template {
            tell("note: the model has no chat template, so it continues the prompt as raw text");
            return Ok(Self::Raw);
        }
        Ok(Self::Chat)
    }
}

/// All that it takes to load a model, or to load it again.
#[derive(Clone)]
pub struct ModelChoice {
    pub source: PathBuf,
    pub skill: Option<PathBuf>,
    pub load: LoadArgs,
    pub wants_raw: bool,
}

/// What shapes one answer, besides the messages.
pub struct AnswerOptions {
    pub generate: GenerateOptions,
    pub think: Option<Think>,
    /// Whether to report tokens and speeds after it.
    pub show_stats: bool,
}

pub struct Responder {
    /// The model under its present skill.
    model: Model,
    /// This reports the compiled kernels when the model goes.
    announced: AnnouncedModel,
    style: PromptStyle,
}

impl Responder {
    pub fn load(choice: &ModelChoice) -> Result<Self> {
        let mut announced = choice.load.load(&choice.source)?.with_skill(choice.skill.as_deref())?;
        announced.always_report_kernels = false;
        let style = PromptStyle::choose(&announced, choice.wants_raw)?;
        if style == PromptStyle::Chat {
            // A template that is broken shows now, and not at the first message.
            announced.chat()?;
        }
        Ok(Self { model: announced.clone(), announced, style })
    }

    pub fn always_report_kernels(&mut self, wanted: bool) {
        self.announced.always_report_kernels = wanted;
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn style(&self) -> PromptStyle {
        self.style
    }

    pub fn check_takes_images(&self) -> Result<()> {
        self.model.check_takes_images()?;
        ensure!(self.style == PromptStyle::Chat, "a raw prompt can have no images, since they need a chat template");
        Ok(())
    }

    /// Goes on with the skill of this name or path, or with none.
    pub fn switch_skill(&mut self, source: Option<&Path>) -> Result<()> {
        self.model = match source {
            Some(source) => load_skill(&self.model, source)?,
            None => self.model.base(),
        };
        Ok(())
    }

    /// Streams the answer to the last message. A raw prompt is that message alone.
    pub fn answer(&self, messages: Vec<Message>, options: &AnswerOptions) -> Result<Answer> {
        if messages.last().is_some_and(|last| !last.images().is_empty()) {
            self.check_takes_images()?;
        }
        answer::show(&self.model, options.show_stats, || match self.style {
            PromptStyle::Chat => self.model.reply(&conversation(messages, options.think), &options.generate),
            PromptStyle::Raw => self.model.complete(last_text(&messages), &options.generate),
        })
    }

    /// The length of the prompt that [`answer`](Self::answer) would make of these messages.
    pub fn prompt_tokens(&self, messages: Vec<Message>, think: Option<Think>) -> Result<usize> {
        let tokenizer = self.model.tokenizer()?;
        Ok(match self.style {
            PromptStyle::Chat => tokenizer.render_conversation(&conversation(messages, think))?.ids.len(),
            PromptStyle::Raw => tokenizer.encode(last_text(&messages))?.len(),
        })
    }

    /// Tells the user if the setting makes no difference to this model's prompts.
    pub fn note_if_unheeded(&self, think: Think) {
        let prompt = |think| {
            let probe = conversation(vec![Message::user("Hello")], Some(think));
            self.model.tokenizer().ok()?.render_conversation(&probe).ok()
        };
        if self.style == PromptStyle::Raw || prompt(think) == prompt(think.opposite()) {
            let what = if matches!(think, Think::On | Think::Off) { "switch for" } else { "levels of" };
            tell(format!("note: the model's chat template has no {what} reasoning"));
        }
    }
}

fn conversation(messages: Vec<Message>, think: Option<Think>) -> Conversation {
    let conversation = Conversation::new(messages);
    match think {
        Some(think) => think.apply(conversation),
        None => conversation,
    }
}

fn last_text(messages: &[Message]) -> &str {
    messages.last().and_then(Message::text).unwrap_or_default()
}
