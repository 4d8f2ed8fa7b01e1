//! Answers go to stdout, and all else to stderr.

use anyhow::{Context, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use lowbeam::Progress;
use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
};

/// Prints at once. Models and their files are untrusted, so a terminal gets no control characters from them.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = match stdout.is_terminal() {
        true => stdout.write_all(harmless(text).as_bytes()),
        false => stdout.write_all(text.as_bytes()),
    };
    written.and_then(|()| stdout.flush()).context("cannot write the output")
}

pub fn print_line(line: impl Display) -> Result<()> {
    print(&format!("{line}\n"))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

/// Prints rows with their columns aligned.
pub fn print_table(rows: &[impl AsRef<[String]>]) -> Result<()> {
    let width = |column: usize| rows.iter().map(|row| row.as_ref()[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, |row| row.as_ref().len())).map(width).collect();
    rows.iter().try_for_each(|row| {
        let cells: Vec<String> =
            row.as_ref().iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        print_line(cells.join("  ").trim_end())
    })
}

/// A line on stderr. If that is closed, there is nobody to tell.
pub fn tell(line: impl Display) {
    murmur(&format!("{line}\n"));
}

/// Text on stderr, with no line end.
pub fn murmur(text: &str) {
    let _ = io::stderr().write_all(harmless(text).as_bytes());
}

/// Shows control characters as JSON writes them, except that newlines and tabs pass and carriage returns go.
fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars().filter(|&c| c != '\r') {
        match c {
            '\n' | '\t' => shown.push(c),
            _ if c.is_control() => shown += &format!("\\u{:04x}", u32::from(c)),
            _ => shown.push(c),
        }
    }
    shown
}

/// A bar on stderr that shows only on a terminal and leaves no trace. `counts` is an indicatif template.
pub fn bar(label: &str, total: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}, {{eta}} left"));
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_message(harmless(label)).with_finish(ProgressFinish::AndClear)
}

/// A bar for each file that is downloaded, or a line where stderr is no terminal.
pub fn download_bars() -> impl FnMut(Progress) + Send + 'static {
    let mut current: Option<(String, ProgressBar)> = None;
    move |Progress { file, done, total, .. }| {
        current.take_if(|(shown, _)| shown != file);
        let (_, bar) = current.get_or_insert_with(|| {
            let bar = bar(file, total, "{bytes} of {total_bytes}, {bytes_per_sec}").with_position(done);
            if bar.is_hidden() {
                tell(format!("downloading {file} ({})", HumanBytes(total)));
            }
            (file.to_owned(), bar)
        });
        bar.set_position(done);
        if done >= total {
            bar.finish_and_clear();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_no_escapes() {
        let shown = super::harmless("a\x1b]0;x\x07\u{9b}2J\x08\x7f\r\n\té歪");
        assert_eq!(shown, "a\\u001b]0;x\\u0007\\u009b2J\\u0008\\u007f\n\té歪");
    }
}
