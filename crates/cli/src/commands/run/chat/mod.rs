//! `run` on a terminal, with no prompt: a chat with line editing and commands.
//!
//! The conversation is kept apart from the model, so that it outlasts a change of model and any failure.

mod ctrl_c;
mod editor;
mod files;
mod input;
mod models;
mod settings;
mod transcript;
mod turn;

pub use settings::Settings;

use super::responder::{ModelChoice, Responder};
use crate::{
    error::one_line,
    terminal::output::{OutputFailure, tell},
};
use anyhow::{Context, Result};
use ctrl_c::CtrlC;
use editor::{Editor, Entered};
use files::Attachment;
use input::{Command, HELP, Input};
use lowbeam::Image;
use std::{ops::ControlFlow, path::PathBuf};
use transcript::Transcript;

const GREETING: &str = "/help lists the commands. Ctrl-C stops an answer, and Ctrl-D or /bye leaves.";

/// What a chat begins with.
pub struct ChatStart {
    pub choice: ModelChoice,
    pub responder: Responder,
    pub system: Option<String>,
    /// These go with the first message.
    pub images: Vec<Image>,
    pub settings: Settings,
    pub keeps_history: bool,
}

/// A chat under way. Its commands are methods, in the modules beside this one.
struct Chat {
    editor: Editor,
    ctrl_c: CtrlC,
    choice: ModelChoice,
    /// There is none only if a model failed to load, and then the one before it too.
    responder: Option<Responder>,
    settings: Settings,
    transcript: Transcript,
    /// The text files that go with the next message.
    attachments: Vec<Attachment>,
    /// The images that go with it.
    images: Vec<Image>,
    /// The last message, if it got no answer and so is not in the transcript.
    unanswered: Option<String>,
    /// The file that this conversation was last saved to or loaded from.
    saved_as: Option<PathBuf>,
}

pub fn main(start: ChatStart) -> Result<()> {
    let mut chat = Chat {
        editor: Editor::new(start.keeps_history)?,
        ctrl_c: CtrlC::install()?,
        choice: start.choice,
        responder: Some(start.responder),
        settings: start.settings,
        transcript: Transcript::with_system(start.system),
        attachments: Vec::new(),
        images: start.images,
        unanswered: None,
        saved_as: None,
    };
    tell(GREETING);
    loop {
        match chat.editor.read()? {
            Entered::CtrlD => return Ok(()),
            Entered::CtrlC => tell(GREETING),
            Entered::Text(text) => match chat.act_on(&text) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => return Ok(()),
                Err(error) if error.is::<OutputFailure>() => return Err(error),
                Err(error) => tell_error(&error),
            },
        }
    }
}

fn tell_error(error: &anyhow::Error) {
    tell(format!("error: {}", one_line(error)));
}

impl Chat {
    fn act_on(&mut self, text: &str) -> Result<ControlFlow<()>> {
        self.ctrl_c.begin_work();
        match Input::parse(text)? {
            Input::Nothing => {}
            Input::Message(message) => self.send(message)?,
            Input::Command(command, argument) => match command {
                Command::Bye => return Ok(ControlFlow::Break(())),
                Command::Clear => self.clear(),
                Command::Help => tell(HELP),
                Command::Image => self.read_image(argument)?,
                Command::Load => self.load(argument)?,
                Command::NoThink => self.set_think("off")?,
                Command::Read => self.read(argument)?,
                Command::Retry => self.retry()?,
                Command::Save => self.save(argument)?,
                Command::Set => self.set(argument)?,
                Command::Skill => self.switch_skill(argument)?,
                Command::System => self.set_system(argument)?,
                Command::Think => self.set_think(argument)?,
            },
        }
        Ok(ControlFlow::Continue(()))
    }

    fn responder(&self) -> Result<&Responder> {
        self.responder.as_ref().context("no model is loaded; use /load MODEL, or /save FILE to keep the conversation")
    }

    /// Starts afresh, with the same system prompt.
    fn clear(&mut self) {
        let system = self.transcript.system.take();
        self.begin_conversation(Transcript::with_system(system), None);
        self.drop_files();
        tell("the conversation is cleared");
    }

    fn begin_conversation(&mut self, transcript: Transcript, saved_as: Option<PathBuf>) {
        self.transcript = transcript;
        self.saved_as = saved_as;
        self.unanswered = None;
    }
}
