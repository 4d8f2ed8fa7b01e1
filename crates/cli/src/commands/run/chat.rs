//! `run` on a terminal, with no prompt.

use crate::{output::tell, run::Session};
use anyhow::Result;
use lowbeam::{Cancel, ErrorKind, GenerateOptions};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};
use std::sync::{Arc, Mutex, PoisonError};

const HELP: &str =
    "Ctrl-C stops an answer, /clear starts afresh, /skill NAME switches skills, and Ctrl-D or /exit leaves.";
/// An answer stops only between steps, which can be long; so many presses of Ctrl-C in one end the program.
const PRESSES_TO_QUIT: u32 = 3;

/// The current answer's flag, and the presses of Ctrl-C that it has had.
type Interrupt = Mutex<(Cancel, u32)>;

pub fn main(mut session: Session, options: &GenerateOptions) -> Result<()> {
    let interrupt = Arc::<Interrupt>::default();
    let shared = interrupt.clone();
    ctrlc::set_handler(move || {
        let (cancel, presses) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        cancel.cancel();
        *presses += 1;
        if *presses == PRESSES_TO_QUIT {
            std::process::exit(130);
        }
    })?;
    // Editing goes to the terminal itself, so that a redirected stdout holds the answers alone.
    let mut editor =
        DefaultEditor::with_config(Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build())?;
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
            command if command.split_whitespace().next() == Some("/skill") => {
                session.skill(command["/skill".len()..].trim()).unwrap_or_else(|error| tell(format!("error: {error}")));
            }
            _ => {
                let cancel = Cancel::new();
                *interrupt.lock().unwrap_or_else(PoisonError::into_inner) = (cancel.clone(), 0);
                session.answer(&line, &options.clone().cancel(&cancel)).or_else(survive)?;
            }
        }
    }
}

/// A message that the model cannot take does not end the chat.
fn survive(error: anyhow::Error) -> Result<()> {
    match error.downcast_ref::<lowbeam::Error>().map(lowbeam::Error::kind) {
        Some(ErrorKind::ContextExceeded) => tell(format!("error: {error}, or start afresh with /clear")),
        Some(ErrorKind::InvalidInput) => tell(format!("error: {error}")),
        _ => return Err(error),
    }
    Ok(())
}
