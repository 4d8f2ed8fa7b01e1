//! Printing. Results go to stdout, through `print*`, and all else goes to stderr, through `tell*`.
//!
//! Models and their files are untrusted, so a terminal gets no control characters from them.

use anyhow::{Context, Result};
use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

/// The context of an error in writing to stdout.
#[derive(Debug, thiserror::Error)]
#[error("cannot write the output")]
pub struct OutputFailure;

/// Prints text and flushes it. A pipe gets its control characters unchanged.
pub fn print(text: &str) -> Result<()> {
    if io::stdout().is_terminal() {
        print_bytes(escape_controls(text).as_bytes())
    } else {
        print_bytes(text.as_bytes())
    }
}

/// Prints bytes as they are, and flushes them. They must not come from a model.
pub fn print_bytes(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).context(OutputFailure)
}

pub fn print_line(line: impl Display) -> Result<()> {
    print(&format!("{line}\n"))
}

/// Prints a value as one line of JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

/// Writes a line to stderr.
pub fn tell(line: impl Display) {
    tell_inline(&format!("{line}\n"));
}

/// Writes each note to stderr, as a line of its own.
pub fn tell_notes(notes: &[String]) {
    for note in notes {
        tell(format!("note: {note}"));
    }
}

/// Writes text to stderr, with no line end.
pub fn tell_inline(text: &str) {
    // If stderr is closed, there is nobody to tell.
    let _ = io::stderr().write_all(escape_controls(text).as_bytes());
}

/// Shows control characters as JSON writes them, except that newlines and tabs pass and carriage returns go.
pub(super) fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

/// Words the size of some tensors, as in "1.5 MB in 3 tensors".
pub fn size_of_tensors(bytes: u64, count: usize) -> String {
    let noun = if count == 1 { "tensor" } else { "tensors" };
    format!("{} in {count} {noun}", megabytes(bytes))
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_escapes() {
        let shown = super::escape_controls("a\x1b]0;x\x07\u{9b}2J\x08\x7f\r\n\té歪");
        assert_eq!(shown, "a\\u001b]0;x\\u0007\\u009b2J\\u0008\\u007f\n\té歪");
    }
}
