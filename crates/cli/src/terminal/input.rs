//! Text from files and pipes, however it was saved.

use super::output::tell;
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{
    fs::File,
    io::{self, BufRead, IsTerminal, Read},
    path::Path,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// The most bytes in a text or a piped prompt.
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// The most bytes in a file of requests, of their answers or of messages, all of which may have images.
const MAX_BATCH_BYTES: u64 = 1 << 30;
/// How long a pipe may be silent before the user is told what the command waits for.
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// Reads a file, or stdin for `-`.
pub fn read_file(path: &Path) -> Result<String> {
    read_at_most(path, MAX_TEXT_BYTES)
}

/// Reads as [`read_file`] does, with the higher limit of `run --batch` and of conversations.
pub fn read_batch_file(path: &Path) -> Result<String> {
    read_at_most(path, MAX_BATCH_BYTES)
}

/// Whether two paths lead to one file, which must exist.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    matches!((first.canonicalize(), second.canonicalize()), (Ok(first), Ok(second)) if first == second)
}

fn read_at_most(path: &Path, max_bytes: u64) -> Result<String> {
    if path == Path::new("-") {
        return read_text(io::stdin(), max_bytes).context("standard input");
    }
    read_path(path, max_bytes).with_context(|| path.display().to_string())
}

fn read_path(path: &Path, max_bytes: u64) -> Result<String> {
    let file = File::open(path)?;
    // A plain file that is too large is refused unread.
    check_size(file.metadata()?.len(), max_bytes)?;
    read_text(file, max_bytes)
}

fn check_size(bytes: u64, max_bytes: u64) -> Result<()> {
    ensure!(bytes <= max_bytes, "it is over the limit of {} MiB; use a part", max_bytes >> 20);
    Ok(())
}

/// Takes UTF-8, or UTF-16 with a byte order mark, drops the mark, and makes every line end in LF.
fn read_text(source: impl Read, max_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(max_bytes + 1).read_to_end(&mut bytes)?;
    check_size(bytes.len() as u64, max_bytes)?;
    let text = match bytes[..] {
        [0xFF, 0xFE, ..] => decode_utf16(&bytes, u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] => decode_utf16(&bytes, u16::from_be_bytes)?,
        _ => decode_utf8(bytes)?,
    };
    ensure!(!text.contains('\0'), "it has zero bytes, as binary files and UTF-16 do; save the text as UTF-8");
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn decode_utf16(bytes: &[u8], code_unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    match char::decode_utf16(pairs.iter().copied().map(code_unit)).collect() {
        Ok(text) if odd_byte.is_empty() => Ok(text),
        _ => bail!("its UTF-16 is damaged; save it as UTF-8"),
    }
}

fn decode_utf8(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        let valid_bytes = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid_bytes.split(|&byte| byte == b'\n').count();
        anyhow!("line {line} is not UTF-8; save the text as UTF-8")
    })
}

/// Standard input, read in the background while the model loads.
pub struct Pipe {
    opened: Instant,
    /// Disconnects when the reader ends.
    ended: mpsc::Receiver<()>,
    reader: JoinHandle<Result<String>>,
}

impl Pipe {
    pub fn open() -> Self {
        let (sender, ended) = mpsc::channel();
        let reader = thread::spawn(move || {
            // The thread owns the sender, so the channel disconnects when the thread ends.
            let _sender = sender;
            let mut stdin = io::stdin().lock();
            // Nothing can be read from what `nohup` leaves as stdin, which then counts as empty.
            if stdin.fill_buf().is_err() {
                return Ok(String::new());
            }
            read_text(stdin, MAX_TEXT_BYTES).context("standard input")
        });
        Self { opened: Instant::now(), ended, reader }
    }

    /// Waits for all of it, however long that takes. The newlines at its ends are not part of the text.
    pub fn text(self) -> Result<String> {
        let patience = QUIET_WAIT.saturating_sub(self.opened.elapsed());
        if self.ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
            if io::stdin().is_terminal() {
                tell("note: waiting for standard input; end it with Ctrl-D");
            } else {
                tell("note: waiting for standard input to end; if there is none, add < /dev/null");
            }
        }
        let text = self.reader.join().map_err(|_| anyhow!("standard input could not be read"))??;
        Ok(text.trim_matches('\n').to_owned())
    }
}
