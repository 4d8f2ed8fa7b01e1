//! The chat's commands, multi-line input and history, on a pseudo-terminal.

use crate::{
    images::{self, part, picture},
    support::*,
    terminal::{Terminal, escaping_model},
};
use serde_json::{Value, json};
use std::{ffi::OsStr, fs, os::unix::fs::PermissionsExt, process::Command};

const GREEDY: &str = "--temperature=0";

/// A chat in a folder of its own, which is also its home.
struct Chat {
    terminal: Terminal,
    folder: Scratch,
}

impl Chat {
    fn start(model: impl AsRef<OsStr>, args: &[&str]) -> Self {
        Self::start_in(Scratch::new(), lowbeam("run", model, args))
    }

    fn start_in(folder: Scratch, mut command: Command) -> Self {
        command.current_dir(folder.path()).env("HOME", folder.path()).env("XDG_STATE_HOME", folder.path());
        Self { terminal: Terminal::start(command), folder }
    }

    /// Enters a line, and waits for this reply.
    fn enter(&mut self, line: &str, reply: &str) {
        self.terminal.at_prompt(&format!("{line}\r"));
        self.terminal.until(reply);
    }

    /// Sends a message, whose answer must end by `-n`.
    fn ask(&mut self, message: &str) {
        self.enter(message, "cut by -n");
    }

    /// The texts of all messages, as `/save` writes them.
    fn saved(&mut self) -> Vec<String> {
        self.enter("/save saved", "messages to saved.json");
        let messages = read_json(&self.folder.path().join("saved.json"));
        messages.as_array().unwrap().iter().map(|message| message["content"].as_str().unwrap().to_owned()).collect()
    }

    fn leave(mut self) -> Scratch {
        self.terminal.at_prompt("/bye\r");
        assert!(self.terminal.child.wait().unwrap().success());
        self.folder
    }
}

/// What `run --batch` answers to a conversation, with these options. That goes through the server, and not the chat.
fn batch_answer(model: impl AsRef<OsStr>, messages: Value, args: &[&str]) -> String {
    let request = json!({ "messages": messages }).to_string();
    let output = lowbeam("run", model, args).args(["--batch", "-"]).with_input(request.as_bytes());
    let line: Value = serde_json::from_slice(&output.stdout).unwrap();
    line["response"]["body"]["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
}

fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

#[test]
fn several_lines_are_one_message_and_no_command_reaches_the_model() {
    let mut chat = Chat::start(fixture("hf/llama"), &["-n", "2"]);
    chat.enter("/laod x", "did you mean /load?");
    chat.enter("\x1b[200~// a comment\rint x;\x1b[201~", "nothing was sent");
    chat.enter("/clear the table", "nothing was done");
    chat.ask("\"\"\"\r/usr/bin\r\ttabbed\r\r\"\"\"");
    chat.ask("\x1b[200~pasted\r\n/bye\r\n  end\x1b[201~");
    chat.ask("one\x1b\rtwo");
    let questions: Vec<String> = chat.saved().into_iter().step_by(2).collect();
    assert_eq!(questions, ["/usr/bin\n\ttabbed", "pasted\n/bye\n  end", "one\ntwo"]);
}

#[test]
fn settings_a_system_prompt_and_a_file_shape_the_answer() {
    let model = fixture("hf/llama");
    let mut chat = Chat::start(&model, &["-n", "2", "--top-k", "1"]);
    chat.folder.write("my notes.txt", "\u{feff}The ferry\r\nis late.\r\n");
    chat.folder.write("long.txt", "7".repeat(600));
    chat.enter("/set parameter num_predict 9", "max-tokens: 9");
    chat.enter("/set temp 1.5", "temperature: 1.5");
    chat.enter("/set top-k default", "top-k: default");
    chat.enter("/set seed 7", "seed: 7");
    chat.enter("/set temperature -1", "error: ");
    chat.enter("/set temprature 1", "did you mean temperature?");
    chat.enter("/system \"\"\"Be\rbrief.\"\"\"", "system: Be");
    chat.enter("/read gone.txt", "error: gone.txt");
    chat.enter("/read long.txt", "read a part");
    chat.enter("/read '~/my notes.txt' ", "goes with the next message");
    chat.ask("Why?");

    let question = "my notes.txt:\n\nThe ferry\nis late.\n\nWhy?";
    let options = ["-n", "9", "--temperature", "1.5", "--seed", "7", "--system", "Be\nbrief."];
    assert_eq!(chat.saved(), ["Be\nbrief.", question, &batch_answer(&model, json!([user(question)]), &options)]);
    chat.enter("/system off", "system: the model's own");
    chat.ask("More");
    assert_eq!(chat.saved()[2], "More");
}

#[test]
fn think_reaches_the_template_or_says_that_it_cannot() {
    let model = Scratch::with_checkpoint("llama");
    model
        .write("chat_template.jinja", "{{ messages[-1].content }}{% if enable_thinking is false %} quickly{% endif %}");
    let tokens =
        |text| lowbeam("tokenize", model.path(), &["--raw", text]).json()["input_ids"].as_array().unwrap().len();
    let mut chat = Chat::start(model.path(), &["-n", "1", "--stats", "--think", "off"]);
    chat.terminal.at_prompt("Hi\r");
    let without_reasoning = chat.terminal.stats().tokens;
    chat.enter("/think", "think: on");
    chat.terminal.at_prompt("/retry\r");
    assert_eq!(without_reasoning - chat.terminal.stats().tokens, tokens("Hi quickly") - tokens("Hi"));
    chat.enter("/think high", "no levels of reasoning");
    chat.enter("/think hard", "error: /think takes");
}

#[test]
fn a_conversation_outlasts_a_failed_load_and_goes_on_with_another_model() {
    let other = fixture("hf/qwen3");
    let options = ["-n", "6", GREEDY, "-c", "512"];
    let mut chat = Chat::start(fixture("hf/llama"), &options);
    chat.ask("Hello");
    let before = chat.saved();
    chat.folder.write("broken.json", r#"[{"role": "User", "content": "Hello"}]"#);
    chat.enter("/load broken", "message 1 has the role");
    chat.enter(&format!("/load {}x", path_text(&other)), "did you mean");
    chat.enter("/load model.gguf", "no such file");
    // This fails only once the first model has been unloaded.
    chat.enter("/set context 0", "llama, in a context of 512");
    chat.ask("/retry");
    assert_eq!(chat.saved(), before);

    chat.enter(&format!("/load {}", path_text(&other)), "qwen3, in a context of 512");
    chat.ask("More");
    let messages = json!([user("Hello"), { "role": "assistant", "content": before[1] }, user("More")]);
    assert_eq!(chat.saved()[3], batch_answer(&other, messages, &options));
}

#[test]
fn with_no_model_left_the_conversation_can_still_be_saved() {
    let model = Scratch::with_checkpoint("llama");
    let mut chat = Chat::start(model.path(), &["-n", "2"]);
    chat.ask("Hello");
    fs::remove_file(model.path().join("config.json")).unwrap();
    chat.enter("/set context 256", "the conversation is kept");
    chat.enter("More", "no model is loaded");
    assert_eq!(chat.saved().len(), 2);
    chat.enter(&format!("/load {}", path_text(fixture("hf/llama"))), "goes on with");
    chat.ask("/retry");
    assert_eq!(chat.saved()[2], "More");
}

#[test]
fn a_saved_conversation_comes_back_and_replaces_no_file_unasked() {
    let mut chat = Chat::start(fixture("hf/llama"), &["-n", "2", "--system", "Be brief."]);
    chat.enter("/retry", "no message");
    chat.ask("Hello");
    let first = chat.saved();
    chat.enter("/clear", "cleared");
    chat.enter("/save saved.json", "Replace it?");
    chat.enter("", "nothing was saved");
    chat.enter("/system Be long.", "system: Be long.");
    chat.enter("/load saved", "loaded 2 messages");
    chat.enter("/save gone/x", "folder does not exist");
    assert_eq!(chat.saved(), first);
}

#[test]
fn a_retry_that_is_stopped_leaves_the_old_answer() {
    let model = escaping_model();
    let mut chat = Chat::start(model.path(), &["-n", "1"]);
    chat.ask("Hello");
    chat.enter("/set max-tokens 1000000", "max-tokens: ");
    chat.enter("/retry", "\\u001b");
    chat.terminal.press("\x03");
    chat.terminal.until("stays as it was");
    assert_eq!(chat.saved(), ["Hello", "\x1b"]);
}

#[test]
fn a_full_context_offers_to_drop_the_oldest_turns_and_saves_them_still() {
    let model = escaping_model();
    let mut chat = Chat::start(model.path(), &["-n", "1", "-c", "256", "--stats"]);
    let long = "7".repeat(80);
    chat.terminal.at_prompt(&format!("{long}\r"));
    let alone = chat.terminal.stats().tokens;
    chat.ask(&long);
    chat.enter(&long, "Drop the oldest 2 turns");
    chat.enter("n", "the context holds 256");
    assert_eq!(chat.saved().len(), 4);
    chat.enter("/retry", "Drop the oldest 2 turns");
    chat.terminal.at_prompt("y\r");
    assert_eq!(chat.terminal.stats().tokens, alone);

    // An answer that the context cuts short gets the same offer.
    chat.enter("/set max-tokens 200", "max-tokens: ");
    chat.enter("Hi", "Drop the oldest turn");
    chat.ask("y");
    let saved = chat.saved();
    assert_eq!((saved.len(), saved[7].len()), (8, 200));
}

#[test]
fn the_history_is_private_and_outlasts_the_run() {
    let run = |args: &[&str]| lowbeam("run", fixture("hf/llama"), &[&["-n", "1"], args].concat());
    let mut chat = Chat::start_in(Scratch::new(), run(&[]));
    chat.ask("\"\"\"two\rlines\\n\"\"\"");
    chat.ask(" a secret");
    let mut chat = Chat::start_in(chat.leave(), run(&["--no-history"]));
    chat.ask("another secret");
    // The last entry is `/bye`.
    chat.ask("\x10\x10");
    assert_eq!(chat.saved()[2], "two\nlines\\n");

    let folder = chat.leave();
    let history = folder.path().join("lowbeam/history");
    assert!(!fs::read_to_string(&history).unwrap().contains("secret"));
    for path in [&history, history.parent().unwrap()] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    fs::write(&history, b"\xff\n").unwrap();
    let mut chat = Chat::start_in(folder, run(&[]));
    chat.terminal.until("the history is not saved");
    chat.ask("Hello");
}

#[test]
fn images_go_with_the_next_message_and_are_saved_with_it() {
    let mut chat = Chat::start(fixture(images::MODEL), &["-n", "2", GREEDY, "--image", &picture("wide.png")]);
    chat.enter(&format!("/image '{}'", picture("tall.webp")), "23 × 50 pixels");
    chat.enter("/image nothing.png", "error: nothing.png");
    chat.ask("What?");
    chat.enter(&format!("/read {}", picture("clear.png")), "68 × 75 pixels");
    chat.enter("/image off", "no image goes");
    chat.ask("Sure?");
    chat.enter("/save saved", "saved 4 messages");
    chat.enter("/load saved", "loaded 4 messages");
    chat.enter(&format!("/load {}", path_text(fixture("hf/llama"))), "the chat goes on");
    chat.enter("/retry", "image");
    let saved = read_json(&chat.leave().path().join("saved.json"));
    assert_eq!(saved[0]["content"], json!([part("wide.png"), part("tall.webp"), { "type": "text", "text": "What?" }]));
    assert_eq!(saved[2], user("Sure?"));
}
