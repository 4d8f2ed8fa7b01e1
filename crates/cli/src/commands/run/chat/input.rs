//! What the user has entered: a message, or a command with its argument.

use crate::suggest::nearest;
use anyhow::{Result, bail, ensure};
use std::path::PathBuf;

/// What opens and closes a text of several lines.
const QUOTES: &str = r#"""""#;

pub const HELP: &str = r#"/load MODEL        go on with another model
/save FILE         save the conversation as JSON; /load FILE brings it back
/read FILE         send a text file with the next message; /read off drops it
/image FILE        send a PNG, JPEG or WebP file with it; /image off drops it
/system TEXT       set the system prompt; /system off removes it
/set NAME VALUE    change a setting, such as temperature; /set lists them
/think MODE        reasoning: on, off, low, medium, high or default
/skill NAME        switch to a skill, such as a LoRA adapter, or off
/retry             answer the last message again
/clear             start afresh
/bye               leave, as Ctrl-D does
For several lines, paste them, press Alt-Enter, or put them between """ and """. Ctrl-C stops an answer."#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Bye,
    Clear,
    Help,
    Image,
    Load,
    NoThink,
    Read,
    Retry,
    Save,
    Set,
    Skill,
    System,
    Think,
}

/// The names of the commands, with those that llama.cpp, Ollama and Qwen's models have for them.
const NAMES: [(&str, Command); 19] = [
    ("/bye", Command::Bye),
    ("/exit", Command::Bye),
    ("/quit", Command::Bye),
    ("/clear", Command::Clear),
    ("/help", Command::Help),
    ("/?", Command::Help),
    ("/image", Command::Image),
    ("/load", Command::Load),
    ("/nothink", Command::NoThink),
    ("/no_think", Command::NoThink),
    ("/read", Command::Read),
    ("/retry", Command::Retry),
    ("/regen", Command::Retry),
    ("/save", Command::Save),
    ("/set", Command::Set),
    ("/show", Command::Set),
    ("/skill", Command::Skill),
    ("/system", Command::System),
    ("/think", Command::Think),
];

#[derive(Debug, PartialEq, Eq)]
pub enum Input<'a> {
    Nothing,
    Message(&'a str),
    /// A command, and the rest of the input.
    Command(Command, &'a str),
}

impl<'a> Input<'a> {
    /// Whatever begins with a slash is a command or an error, and so never reaches the model.
    pub fn parse(text: &'a str) -> Result<Self> {
        if !text.trim_start().starts_with('/') {
            let message = unquoted(text);
            return Ok(if message.trim().is_empty() { Self::Nothing } else { Self::Message(message) });
        }
        let (name, argument) = split_word(text);
        let Some(&(_, command)) = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            let hint = match nearest(name, NAMES.map(|(known, _)| known)) {
                Some(known) => format!("did you mean {known}?"),
                None => {
                    format!("/help lists them, and a message that begins with / goes between {QUOTES} and {QUOTES}")
                }
            };
            bail!("there is no command {name}, and nothing was sent; {hint}");
        };
        if name.eq_ignore_ascii_case("/show") {
            // Whichever part Ollama's command is asked for, this shows all the settings.
            return Ok(Self::Command(command, ""));
        }
        let takes_argument = !matches!(command, Command::Bye | Command::Clear | Command::NoThink | Command::Retry);
        ensure!(takes_argument || argument.is_empty(), "nothing may follow {name}, and nothing was done");
        Ok(Self::Command(command, argument))
    }
}

/// The first word, and the rest, each without the white space around it.
pub fn split_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Whether the text opens triple quotes and has not closed them, so that Enter only begins a new line.
pub fn is_unfinished(text: &str) -> bool {
    let text = text.trim_start();
    let may_be_quoted = text.starts_with(QUOTES) || ["/system", "/set"].contains(&split_word(text).0);
    may_be_quoted && text.matches(QUOTES).count() % 2 == 1
}

/// The text within triple quotes, or all of it if it has none around it.
pub fn unquoted(text: &str) -> &str {
    match text.trim().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES)) {
        Some(inner) => inner.trim_matches('\n'),
        None => text,
    }
}

/// A path as it is typed, or as a terminal writes it for a file that is dropped on it. There is no shell here to take
/// off its quotes or to expand `~`.
pub fn typed_path(text: &str) -> PathBuf {
    let mut path = text.to_owned();
    if let Some(inner) = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)) {
        path = inner.to_owned();
    } else if cfg!(unix) {
        path = path.replace("\\ ", " ");
    }
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_stay_as_they_are_but_for_triple_quotes_around_them() {
        let cases = [
            ("  indented / text ", "  indented / text "),
            ("\"\"\"\n/usr/bin\n  two\n\"\"\"", "/usr/bin\n  two"),
            ("\"\"\"A docstring.\"\"\"\nimport os", "\"\"\"A docstring.\"\"\"\nimport os"),
            ("What does \"\"\" mean?", "What does \"\"\" mean?"),
        ];
        for (typed, sent) in cases {
            assert!(!is_unfinished(typed), "{typed}");
            assert_eq!(Input::parse(typed).unwrap(), Input::Message(sent));
        }
        assert!(["\"\"\"", "\"\"\"one\ntwo", "/system \"\"\"one"].into_iter().all(is_unfinished));
    }

    #[test]
    fn a_slash_never_begins_a_message() {
        assert_eq!(Input::parse(" /LOAD  a b ").unwrap(), Input::Command(Command::Load, "a b"));
        for typed in ["/", "/laod x", "/usr/bin/env: no such file", "// a comment\nint x;", "/clear the table"] {
            assert!(Input::parse(typed).is_err(), "{typed}");
        }
    }
}
