//! The line editor, and its history between runs.

use super::input::is_unfinished;
use crate::terminal::output::tell;
use anyhow::Result;
use rustyline::{
    Behavior, Cmd, Config, Helper, KeyCode, KeyEvent, Modifiers,
    completion::Completer,
    error::ReadlineError,
    highlight::Highlighter,
    hint::Hinter,
    history::FileHistory,
    validate::{ValidationContext, ValidationResult, Validator},
};
use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

const HISTORY_ENTRIES: usize = 1000;
/// A longer input, such as a pasted file, is not kept in the history.
const MAX_ENTRY_BYTES: usize = 16 << 10;

/// What came of waiting at the prompt.
pub enum Entered {
    Text(String),
    CtrlC,
    CtrlD,
}

pub struct Editor {
    editor: rustyline::Editor<TripleQuotes, FileHistory>,
    /// Whether what is entered from now on is kept.
    pub keeps_history: bool,
    /// There is none for a user without a home folder, or once the file has failed.
    history_file: Option<PathBuf>,
}

impl Editor {
    pub fn new(keeps_history: bool) -> Result<Self> {
        // Editing goes to the terminal itself, so that a redirected stdout holds the answers alone.
        let config = Config::builder()
            .behavior(Behavior::PreferTerm)
            .max_history_size(HISTORY_ENTRIES)?
            .history_ignore_space(true)
            .build();
        let mut editor = rustyline::Editor::with_config(config)?;
        editor.set_helper(Some(TripleQuotes));
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        // Where a terminal does not mark a paste, its tabs arrive as keys.
        editor.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".into()));

        let mut this = Self { editor, keeps_history, history_file: history_file() };
        this.use_history_file(|editor, file| if file.exists() { editor.load_history(file) } else { Ok(()) });
        Ok(this)
    }

    /// Reads an input of any number of lines. It goes into the history at once, so that no way of leaving loses it.
    pub fn read(&mut self) -> Result<Entered> {
        let entered = self.read_after("> ")?;
        if let Entered::Text(text) = &entered
            && self.keeps_history
            && text.len() <= MAX_ENTRY_BYTES
            && self.editor.add_history_entry(text)?
        {
            self.use_history_file(|editor, file| {
                create_private_folder(file.parent().unwrap_or(file))?;
                // The editor lets only the file's owner read it.
                editor.append_history(file)
            });
        }
        Ok(entered)
    }

    /// Asks a question, to which any answer but yes is no.
    pub fn confirm(&mut self, question: &str) -> Result<bool> {
        tell(question);
        let Entered::Text(answer) = self.read_after("[y/N] ")? else { return Ok(false) };
        Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    }

    fn read_after(&mut self, prompt: &str) -> Result<Entered> {
        loop {
            match self.editor.readline(prompt) {
                Ok(text) => return Ok(Entered::Text(text)),
                Err(ReadlineError::Interrupted) => return Ok(Entered::CtrlC),
                Err(ReadlineError::Eof) => return Ok(Entered::CtrlD),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    tell("error: the input is not UTF-8, and nothing was sent; set the terminal to UTF-8");
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// If the work fails, the chat goes on without the file.
    fn use_history_file(
        &mut self,
        work: impl FnOnce(&mut rustyline::Editor<TripleQuotes, FileHistory>, &Path) -> rustyline::Result<()>,
    ) {
        if let Some(file) = &self.history_file
            && let Err(error) = work(&mut self.editor, file)
        {
            tell(format!("note: the history is not saved, since {} cannot be used: {error}", file.display()));
            self.history_file = None;
        }
    }
}

/// `lowbeam/history` in the user's folder for the state of programs.
fn history_file() -> Option<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = variable("XDG_STATE_HOME")
        .or_else(|| variable("LOCALAPPDATA"))
        .or_else(|| Some(env::home_dir()?.join(".local").join("state")))?;
    Some(folder.join("lowbeam").join("history"))
}

fn create_private_folder(folder: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(folder)
}

/// Keeps the editor reading until triple quotes are closed.
struct TripleQuotes;

impl Validator for TripleQuotes {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        Ok(if is_unfinished(context.input()) { ValidationResult::Incomplete } else { ValidationResult::Valid(None) })
    }
}

impl Helper for TripleQuotes {}

impl Highlighter for TripleQuotes {}

impl Completer for TripleQuotes {
    type Candidate = String;
}

impl Hinter for TripleQuotes {
    type Hint = String;
}
