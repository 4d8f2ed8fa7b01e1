//! A process that may have little memory runs within it, or says why it cannot.

use crate::support::*;
use std::process::Command;

/// The command under a limit on its address space.
fn within(megabytes: usize, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("ulimit -v {}; exec \"$@\"", megabytes << 10), "sh"]).arg(command.get_program());
    shell.args(command.get_args()).env("RAYON_NUM_THREADS", "1");
    shell
}

#[test]
fn weights_that_do_not_fit_are_refused_before_they_load() {
    let command = lowbeam("bench", "--shape=qwen3-8b", &["--device", "cpu", "-t", "1"]);
    assert_has(&within(1000, &command).fails(1), &["MB of memory are needed", "weights", "can get only"]);
}

#[test]
fn the_cache_is_sized_from_what_the_process_may_still_take() {
    let args = ["Hi", "-n", "2", "--device", "cpu", "-t", "1", "-c", "16000000"];
    let notes = within(1000, &lowbeam("run", fixture("hf/qwen3"), &args)).succeeds().stderr;
    assert_has(&notes, &["the KV cache holds", "not 16000000"]);
}
