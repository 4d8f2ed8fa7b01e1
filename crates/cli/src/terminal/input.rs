//! Text from files and pipes, however it was saved.

use crate::output::tell;
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{
    fs::File,
    io::{self, BufRead, IsTerminal, Read},
    path::Path,
    sync::mpsc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// The most bytes in a text, a list of messages or a piped prompt.
const MAX_TEXT_BYTES: u64 = 16 << 20;
const MAX_BATCH_BYTES: u64 = 1 << 30;
/// How long a pipe may be silent before the user is told what the command waits for.
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// Reads a file, or stdin for `-`.
pub fn read_file(path: &Path) -> Result<String> {
    read_at_most(path, MAX_TEXT_BYTES)
}

/// Whether two paths lead to one file.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

pub fn read_batch(path: &Path) -> Result<String> {
    read_at_most(path, MAX_BATCH_BYTES)
}

fn read_at_most(path: &Path, most: u64) -> Result<String> {
    if path == Path::new("-") {
        return read(io::stdin(), most).context("standard input");
    }
    let read = |file: File| check_size(file.metadata()?.len(), most).and_then(|()| read(file, most));
    File::open(path).map_err(anyhow::Error::from).and_then(read).with_context(|| path.display().to_string())
}

fn check_size(bytes: u64, most: u64) -> Result<()> {
    ensure!(bytes <= most, "it is over the limit of {} MiB; use a part", most >> 20);
    Ok(())
}

/// Takes UTF-8, or UTF-16 with a byte order mark, drops the mark, and makes every line end in LF.
fn read(source: impl Read, most: u64) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(most + 1).read_to_end(&mut bytes)?;
    check_size(bytes.len() as u64, most)?;
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| rest.is_empty()).context("its UTF-16 is damaged; save it as UTF-8")
    };
    let text = match bytes[..] {
        [0xFF, 0xFE, ..] => utf16(u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            anyhow!("line {} is not UTF-8; save the text as UTF-8", valid.split(|&byte| byte == b'\n').count())
        })?,
    };
    if text.contains('\0') {
        bail!("it has zero bytes, as binary files and UTF-16 do; save the text as UTF-8");
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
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
            let _sender = sender;
            let mut stdin = io::stdin().lock();
            // Nothing can be read from what `nohup` leaves as stdin.
            let readable = stdin.fill_buf().is_ok();
            if readable { read(stdin, MAX_TEXT_BYTES).context("standard input") } else { Ok(String::new()) }
        });
        Self { opened: Instant::now(), ended, reader }
    }

    /// Waits for all of it, however long that takes. The newlines at its ends are not part of the text.
    pub fn text(self) -> Result<String> {
        let patience = QUIET_WAIT.saturating_sub(self.opened.elapsed());
        if self.ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
            tell(match io::stdin().is_terminal() {
                true => "note: waiting for standard input; end it with Ctrl-D",
                false => "note: waiting for standard input to end; if there is none, add < /dev/null",
            });
        }
        let text = self.reader.join().map_err(|_| anyhow!("standard input could not be read"))??;
        Ok(text.trim_matches('\n').to_owned())
    }
}
