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
fn experts_that_exceed_the_cap_are_read_from_the_file_with_the_same_results() {
    let model = fixture("hf/qwen3_moe");
    let lora = fixture("lora/qwen3_moe-experts");
    let record = read_json(&lora.join("expected.json"));
    let options = ["--device", "cpu", "--deterministic", "-c", "256", "--chunk", "16"];
    let needs = |cap: &str| {
        let report = lowbeam("info", &model, &options).args(["--max-memory", cap, "--json"]).json();
        let bytes = |key: &str| report["needs"]["devices"][0][key].as_u64().unwrap();
        [bytes("weight_bytes"), bytes("file_bytes"), bytes("kv_cache_bytes") + bytes("scratch_bytes")]
    };
    let [weight_bytes, in_file_when_roomy, other_bytes] = needs("1GB");
    let cap = (weight_bytes / 2 + other_bytes).to_string();
    let [in_memory, in_file, _] = needs(&cap);
    assert_eq!((in_file_when_roomy, in_memory + in_file), (0, weight_bytes));
    // The expert cache takes what the other weights leave.
    assert!((weight_bytes * 4 / 10..=weight_bytes / 2).contains(&in_memory), "{in_memory} of {weight_bytes}");

    for skill in [&[][..], &["--skill", lora.to_str().unwrap()]] {
        let run = |cap: &str| logits(&model, &record, &options).args(skill).args(["--max-memory", cap]).succeeds();
        let capped = run(&cap);
        assert_has(&capped.stderr, &["reading the embedding and the experts of layer", "from the file"]);
        assert_eq!(capped.stdout, run("1GB").stdout);
    }
}

#[test]
fn the_hashes_of_experts_that_stay_in_the_file_are_checked() {
    let scratch = Scratch::new();
    let file = scratch.unpack("qwen3_moe-q8_2f");
    // No memory has room for this context, so all experts stay in the file.
    let args = ["--ids", "1", "--device", "cpu", "-c", "16000000", "--max-memory", "1GB"];
    assert_has(&lowbeam("logits", &file, &args).succeeds().stderr, &["the experts of layers 0 to 1 from the file"]);

    // This byte lies in an expert, as the message shows.
    let mut bytes = std::fs::read(&file).unwrap();
    let offset = bytes.len() * 31 / 32;
    bytes[offset] ^= 1;
    std::fs::write(&file, bytes).unwrap();
    assert_has(&lowbeam("logits", &file, &args).fails(1), &["mlp.experts.", "do not match their hash"]);
}

#[test]
fn the_cache_is_sized_from_what_the_process_may_still_take() {
    let args = ["Hi", "-n", "2", "--device", "cpu", "-t", "1", "-c", "16000000"];
    let notes = within(1000, &lowbeam("run", fixture("hf/qwen3"), &args)).succeeds().stderr;
    assert_has(&notes, &["the KV cache holds", "not 16000000"]);
}
