//! `run` on a terminal, with no prompt: a chat with line editing and a few commands.

use super::session::Session;
use crate::{error::kind_of, process::signals, terminal::output::tell};
use anyhow::Result;
use lowbeam::{Cancel, ErrorKind, GenerateOptions};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use std::sync::{Arc, Mutex, PoisonError};

const HELP: &str =
    "Ctrl-C stops an answer, /clear starts afresh, /skill NAME switches skills, and Ctrl-D or /exit leaves.";
/// An answer stops only between steps, which can be long. So many presses of Ctrl-C in one answer end the program.
const PRESSES_TO_QUIT: u32 = 3;

/// What Ctrl-C acts on while an answer is being made. At the prompt, the line editor takes that key itself.
#[derive(Clone, Default)]
struct CtrlC(Arc<Mutex<CurrentAnswer>>);

#[derive(Default)]
struct CurrentAnswer {
    cancel: Cancel,
    presses: u32,
}

impl CtrlC {
    fn install() -> Result<Self> {
        let ctrl_c = Self::default();
        let for_handler = ctrl_c.clone();
        ctrlc::set_handler(move || for_handler.press())?;
        Ok(ctrl_c)
    }

    fn press(&self) {
        let mut answer = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        answer.cancel.cancel();
        answer.presses += 1;
        if answer.presses == PRESSES_TO_QUIT {
            signals::exit(signals::INTERRUPT);
        }
    }

    /// Returns the flag for a new answer, which Ctrl-C sets from now on.
    fn begin_answer(&self) -> Cancel {
        let cancel = Cancel::new();
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = CurrentAnswer { cancel: cancel.clone(), presses: 0 };
        cancel
    }
}

pub fn main(mut session: Session, options: &GenerateOptions) -> Result<()> {
    let ctrl_c = CtrlC::install()?;
    // Editing goes to the terminal itself, so that a redirected stdout holds the answers alone.
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let mut editor = DefaultEditor::with_config(config)?;
    tell(HELP);
    loop {
        let line = match editor.readline("> ") {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                tell(HELP);
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        };
        match line.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(()),
            "/clear" => session.clear(),
            "/help" => tell(HELP),
            "/skill" => list_skills(&session),
            command if command.split_whitespace().next() == Some("/skill") => {
                let source = command["/skill".len()..].trim();
                if let Err(error) = session.switch_skill(source) {
                    tell(format!("error: {error}"));
                }
            }
            _ => answer(&mut session, &line, &options.clone().cancel(&ctrl_c.begin_answer()))?,
        }
    }
}

fn list_skills(session: &Session) {
    let skills = session.embedded_skills();
    let names = if skills.is_empty() { "none".to_owned() } else { skills.join(", ") };
    tell(format!("/skill takes a name, a path or off; the model's own skills: {names}"));
}

/// Answers one message. One that the model cannot take does not end the chat.
fn answer(session: &mut Session, message: &str, options: &GenerateOptions) -> Result<()> {
    let Err(error) = session.answer(message, options) else { return Ok(()) };
    match kind_of(&error) {
        Some(ErrorKind::ContextExceeded) => tell(format!("error: {error}, or start afresh with /clear")),
        Some(ErrorKind::InvalidInput) => tell(format!("error: {error}")),
        _ => return Err(error),
    }
    Ok(())
}
