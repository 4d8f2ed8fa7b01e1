//! A full disk, a full or closed output, and caches that cannot be used.

use crate::support::*;
use std::{fs, process::Command};

/// No file may grow past 8 KiB, and a write that would fails as on a full disk.
fn cramped(command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", "trap '' XFSZ; ulimit -f 16; exec \"$@\"", "sh"]).arg(command.get_program());
    shell.args(command.get_args()).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

#[test]
fn a_full_disk_leaves_every_file_as_it_was() {
    let scratch = Scratch::new();
    let model = path_text(scratch.unpack("qwen3-q4tp"));
    let skilled = path_text(scratch.unpack("qwen3-skills"));
    let skill = path_text(scratch.unpack("qwen3-standalone_skill"));
    let lora = path_text(fixture("lora/qwen3-plain"));
    let embedded = lowbeam("skill", "list", &[&skilled, "--json"]).json()[0]["name"].as_str().unwrap().to_owned();
    let old = scratch.write("old", "an earlier file");
    let before = contents_of(scratch.path());
    for command in [
        lowbeam("convert", &model, &["-o", &old]),
        lowbeam("skill", "create", &[&model, "--from", &lora, "-o", &old]),
        lowbeam("skill", "export", &[&skilled, &embedded, "-o", &old]),
        lowbeam("skill", "add", &[&model, &skill]),
        lowbeam("skill", "remove", &[&skilled, &embedded]),
        lowbeam("kernel", "emit", &["gemm", "--target", "cuda", "-o", &old]),
        lowbeam("bench", &model, &["-p", "0", "-n", "32", "-r", "1", "--trace", &old]),
    ] {
        let output = cramped(&command).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{command:?}");
        assert_has(&text(&output.stderr), &["error: ", scratch.path().to_str().unwrap(), "too large"]);
        assert!(contents_of(scratch.path()) == before, "{command:?}");
    }
}

#[test]
fn a_full_output_is_an_error_and_a_closed_one_is_none() {
    let model = fixture("hf/qwen3");
    let scratch = Scratch::new();
    let batch = scratch.write("batch", r#"{"prompt": "Hello"}"#);
    for mut command in [
        lowbeam("run", &model, &["Hello", "-n", "4"]),
        lowbeam("run", &model, &["--batch", &batch, "-n", "4"]),
        lowbeam("info", &model, &[]),
        lowbeam("logits", &model, &["--ids", "1"]),
        lowbeam("kernel", "emit", &["gemv", "--target", "spirv"]),
        lowbeam("completions", "bash", &[]),
    ] {
        assert_has(&command.stdout(fs::File::create("/dev/full").unwrap()).fails(1), &["output", "No space"]);
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        command.stdout(writer).succeeds();
    }
}

#[test]
fn tuning_says_at_once_that_it_cannot_store() {
    if has_wgpu() {
        let scratch = Scratch::new();
        let mut tune = lowbeam("tune", fixture("hf/qwen3"), &["--device", "wgpu", "--seconds", "3600"]);
        let refusal = tune.env("XDG_CACHE_HOME", scratch.write("file", "")).fails(1);
        assert_has(&refusal, &["cannot store", "XDG_CACHE_HOME"]);
    }
}
