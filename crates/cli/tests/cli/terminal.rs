//! The chat, on a pseudo-terminal of its own.

use crate::support::*;
use nix::{libc, pty};
use serde_json::json;
use std::{
    fs::File,
    io::{Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command},
    sync::mpsc,
    thread,
    time::Duration,
};

/// Only keeps a broken build from hanging the tests.
const PATIENCE: Duration = Duration::from_secs(120);

/// A running command, as its user at a terminal has it.
pub struct Terminal {
    pub child: Child,
    keys: File,
    screen: mpsc::Receiver<u8>,
    /// Holds the chat's history, unless the command has a folder for that.
    _state: Scratch,
}

impl Terminal {
    pub fn start(mut command: Command) -> Self {
        let state = Scratch::new();
        if command.get_envs().all(|(name, _)| name != "XDG_STATE_HOME") {
            command.env("XDG_STATE_HOME", state.path());
        }
        let size = pty::Winsize { ws_row: 24, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 };
        let pty::OpenptyResult { master, slave } = pty::openpty(&size, None).unwrap();
        command.env("TERM", "xterm").stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave);
        // SAFETY: `setsid` and `ioctl` may be called between fork and exec, and this `ioctl` takes no pointer.
        unsafe {
            command.pre_exec(|| {
                // The terminal must control the child's own session for Ctrl-C to become a signal.
                if libc::setsid() < 0 || libc::ioctl(0, libc::TIOCSCTTY as _, 0) != 0 {
                    return Err(std::io::Error::last_os_error());
                }
                Ok(())
            });
        }
        let keys = File::from(master);
        let (sender, screen) = mpsc::channel();
        let shown = std::io::BufReader::new(keys.try_clone().unwrap());
        thread::spawn(move || shown.bytes().map_while(Result::ok).try_for_each(|byte| sender.send(byte)));
        Self { child: command.spawn().unwrap(), keys, screen, _state: state }
    }

    /// What is shown up to and including `text`.
    pub fn until(&mut self, text: &str) -> String {
        let mut shown = Vec::new();
        while !shown.ends_with(text.as_bytes()) {
            let byte = self.screen.recv_timeout(PATIENCE);
            shown.push(byte.unwrap_or_else(|_| panic!("no {text:?} in {:?}", String::from_utf8_lossy(&shown))));
        }
        String::from_utf8_lossy(&shown).into_owned()
    }

    pub fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    pub fn at_prompt(&mut self, keys: &str) {
        // The editor turns bracketed paste on just before it shows a prompt, so no echo or answer is taken for one.
        self.until("\x1b[?2004h");
        self.press(keys);
    }

    /// Reads the next line of `--stats`.
    pub fn stats(&mut self) -> PromptStats {
        self.until("prompt: ");
        let counts: Vec<usize> = self.until("cached").split(' ').filter_map(|word| word.parse().ok()).collect();
        PromptStats { tokens: counts[0], cached: counts[1] }
    }
}

#[derive(Debug)]
pub struct PromptStats {
    pub tokens: usize,
    /// Those of them that were found in the prefix cache.
    pub cached: usize,
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn the_chat_edits_lines_keeps_its_cache_and_survives_a_full_context() {
    let mut terminal = Terminal::start(lowbeam("run", fixture("hf/qwen3_5"), &["-n", "4", "--stats", "--seed=1"]));
    // The cache is reused in whole pages.
    let page = "7".repeat(64);
    terminal.at_prompt(&format!("ello {page}\x01H\r"));
    let first = terminal.stats();
    terminal.at_prompt("More\r");
    let second = terminal.stats();
    assert!(first.cached == 0 && second.tokens > first.tokens && second.cached > 0, "{first:?}, {second:?}");
    terminal.at_prompt(&format!("{}\r", "7".repeat(600)));
    terminal.until("shorten it");
    terminal.at_prompt("/clear\r");
    terminal.at_prompt(&format!("Hello {page}\r"));
    assert_eq!(terminal.stats().tokens, first.tokens);
    terminal.at_prompt("\x04");
    assert!(terminal.child.wait().unwrap().success());
}

/// A model that answers every prompt with escape characters, without end.
pub fn escaping_model() -> Scratch {
    let scratch = Scratch::with_checkpoint("llama");
    let escape = lowbeam("tokenize", scratch.path(), &["--raw", "\x1b"]).json()["input_ids"][0].as_u64().unwrap();
    // One large constant in the residual stream, which only that token's row of the head reads.
    let hidden = 128;
    scratch.edit_weights("embed_tokens.weight", |index, weight| if index % hidden == 0 { 1e4 } else { weight });
    scratch.edit_weights("model.norm.weight", |_, _| 1.0);
    scratch.edit_weights("lm_head.weight", |index, _| f32::from(index == escape as usize * hidden));
    scratch.edit_json("config.json", |config| config["max_position_embeddings"] = json!(1 << 20));
    scratch
}

#[test]
fn escapes_reach_a_pipe_but_not_a_terminal() {
    let model = escaping_model();
    let run = || lowbeam("run", model.path(), &["Hello", "-n", "3"]);
    assert_eq!(run().succeeds().stdout, "\x1b\x1b\x1b\n");
    let mut terminal = Terminal::start(run());
    // The progress bar before this line has escapes of its own.
    terminal.until("device: ");
    let shown = terminal.until("cut by -n");
    assert!(shown.contains(&"\\u001b".repeat(3)) && !shown.contains('\x1b'), "{shown:?}");
}

#[test]
fn ctrl_c_stops_the_answer_and_not_the_program() {
    let model = escaping_model();
    let mut terminal = Terminal::start(lowbeam("run", model.path(), &["-n", "1000000"]));
    for _ in 0..4 {
        terminal.at_prompt("Hello\r");
        terminal.until("\\u001b");
        terminal.press("\x03");
        terminal.until("the answer was stopped");
    }
    terminal.at_prompt("unsent\x03");
    terminal.until("Ctrl-D");
    terminal.at_prompt("/exit\r");
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn the_chat_switches_skills_and_reads_its_history_again() {
    let scratch = Scratch::new();
    let mut terminal =
        Terminal::start(lowbeam("run", scratch.unpack("qwen3-skills"), &["-n", "4", "--stats", "--seed=1"]));
    terminal.at_prompt(&format!("{}\r", "7".repeat(64)));
    let first = terminal.stats();
    for (command, reply) in [("", "harbour, orchard"), (" pier", "error: "), (" orchard", "skill: orchard")] {
        terminal.at_prompt(&format!("/skill{command}\r"));
        terminal.until(reply);
    }
    terminal.at_prompt("More\r");
    let second = terminal.stats();
    terminal.at_prompt("/skill off\r");
    terminal.until("skill: off");
    terminal.at_prompt("More\r");
    assert!(second.tokens > first.tokens && second.cached == 0 && terminal.stats().cached > 0, "{first:?}, {second:?}");
}

#[test]
fn loading_shows_a_bar_only_on_a_terminal() {
    let command = || lowbeam("logits", fixture("hf/llama"), &["--ids", "1", "--device", "cpu"]);
    assert!(!command().succeeds().stderr.contains("loading"));
    let mut terminal = Terminal::start(command());
    assert_has(&terminal.until("device: cpu"), &["loading", "0 B of"]);
    assert!(terminal.child.wait().unwrap().success());
}
