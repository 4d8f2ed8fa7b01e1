//! `run` with one prompt.

use crate::support::*;
use serde_json::json;
use std::{
    path::Path,
    process::{Command, Stdio},
};

const GREEDY: &str = "--temperature=0";
const SYSTEM: &str = "Answer in one short line.";
const QUESTION: &str = "The ferry leaves the harbour at 7:45. When does it reach the café on the island?";

/// Asks the fixtures' question, to which `hf/llama` answers with the tokens 32, 122, 19 and so on: `>`, a stray
/// byte, `1`.
fn ask(model: &Path, args: &[&str]) -> Command {
    ask_as_given(model, &[args, &[GREEDY]].concat())
}

/// Asks the same question with no sampling option but those in `args`.
fn ask_as_given(model: &Path, args: &[&str]) -> Command {
    lowbeam("run", model, &[&[QUESTION, "--system", SYSTEM, "--device", "reference"], args].concat())
}

/// A greedy `run` of the Llama fixture.
fn llama(args: &[&str]) -> Command {
    lowbeam("run", fixture("hf/llama"), &[args, &[GREEDY]].concat())
}

#[test]
fn the_answer_goes_to_stdout_and_the_rest_to_stderr() {
    let Printed { stdout: answer, stderr: notes } = ask(&fixture("hf/llama"), &["-n", "3", "--stats"]).succeeds();
    assert_eq!(answer, ">\u{fffd}1\n");
    assert_has(&notes, &["device: reference", "cut by -n 3", "prompt: 77 tokens"]);
    assert_has(
        &llama(&["Hello", "-n", "1", "--threads", "1"]).succeeds().stderr,
        &["device: cpu", "kernels, 1 thread"],
    );
}

#[test]
fn any_listed_eos_or_stop_string_ends_the_answer() {
    for file in ["config.json", "generation_config.json"] {
        let scratch = Scratch::with_checkpoint("llama");
        if file != "config.json" {
            scratch.write(file, "{}");
        }
        scratch.edit_json(file, |config| config["eos_token_id"] = json!([0, 122]));
        let Printed { stdout: answer, stderr: notes } = ask(scratch.path(), &["-n", "8"]).succeeds();
        assert!(answer == ">\n" && !notes.contains("cut"), "{file}: {answer}{notes}");
        let record = read_json(&scratch.path().join("expected.json"));
        let got = logits(scratch.path(), &record, &["-n", "8", "--device", "reference"]).json();
        assert_eq!(got["greedy_ids"], record["greedy_ids"]);
    }
    assert_eq!(ask(&fixture("hf/llama"), &["--stop", "never", "--stop", "1"]).succeeds().stdout, ">\u{fffd}\n");
    assert_eq!(ask(&fixture("hf/llama"), &["--stop", "1x", "-n", "3"]).succeeds().stdout, ">\u{fffd}1\n");
}

#[test]
fn a_token_that_the_model_suppresses_is_never_sampled() {
    let scratch = Scratch::with_checkpoint("llama");
    // Token 122 is the second of the usual answer, and the other id lies outside the vocabulary.
    scratch.write("generation_config.json", r#"{"suppress_tokens": [122, 1000000]}"#);
    let answer = ask(scratch.path(), &["-n", "3"]).succeeds().stdout;
    assert!(answer.starts_with('>') && answer != ">\u{fffd}1\n", "{answer}");
}

#[test]
fn the_context_is_never_exceeded_silently() {
    assert_has(&ask(&fixture("hf/llama"), &["--context", "76"]).fails(1), &["77", "76"]);
    let Printed { stdout: answer, stderr: notes } = ask(&fixture("hf/llama"), &["--context", "79"]).succeeds();
    assert_eq!(answer, ">\u{fffd}1\n");
    assert_has(&notes, &["context of 79 tokens is full"]);
    assert_has(&llama(&["Hello", "-n", "1", "--context", "600"]).succeeds().stderr, &["trained for 512"]);
    assert_has(&lowbeam("run", fixture("hf/gpt2"), &["Hello", "--context", "9999"]).fails(2), &["positions", "9999"]);
    let logits = |args: &[&str]| lowbeam("logits", fixture("hf/llama"), args).fails(1);
    assert_has(&logits(&["--ids", "1,2,3", "-n", "3", "--context", "4"]), &["context of 4"]);
    assert_has(&logits(&["--ids", "1,384"]), &["384", "vocabulary"]);
}

#[test]
fn sampling_follows_the_seed_the_flags_and_the_model() {
    let scratch = Scratch::with_checkpoint("llama");
    let answer = |args: &[&str]| ask_as_given(scratch.path(), args).args(["-n", "40"]).succeeds().stdout;
    let greedy = answer(&[GREEDY]);
    let warm = answer(&["--temperature", "1.5", "--seed", "1"]);
    assert_ne!(warm, greedy);
    assert_eq!(warm, answer(&["--temperature", "1.5", "--seed", "1"]));
    assert_ne!(warm, answer(&["--temperature", "1.5", "--seed", "2"]));
    for filter in [["--top-k", "1"], ["--top-p", "0"], ["--min-p", "1"]] {
        assert_eq!(answer(&[filter, ["--temperature", "1.5"]].concat()), greedy, "{filter:?}");
    }
    for penalty in [["--repetition-penalty", "5"], ["--presence-penalty", "-9"], ["--frequency-penalty", "-9"]] {
        assert_ne!(answer(&[penalty[0], penalty[1], GREEDY]), greedy, "{penalty:?}");
    }
    scratch.write("generation_config.json", r#"{"do_sample": true, "temperature": 1.5, "top_k": 0}"#);
    assert_eq!(answer(&["--seed", "1"]), warm);
    assert_eq!(answer(&["--temperature", "0"]), greedy);
}

#[test]
fn a_model_without_a_template_continues_the_prompt() {
    let scratch = Scratch::with_checkpoint("llama");
    scratch.edit_json("tokenizer_config.json", |config| {
        config.as_object_mut().unwrap().remove("chat_template");
    });
    let Printed { stdout: answer, stderr: notes } =
        lowbeam("run", scratch.path(), &["The ferry", "-n", "12", GREEDY]).succeeds();
    assert_eq!(answer, llama(&["The ferry", "-n", "12", "--raw"]).succeeds().stdout);
    assert_has(&notes, &["no chat template"]);
    assert_has(&ask(scratch.path(), &[]).fails(1), &["--system"]);
}

#[test]
fn piped_input_is_the_prompt_or_goes_before_it() {
    let typed = |prompt| llama(&[prompt, "--raw", "-n", "12"]).succeeds().stdout;
    let piped =
        |args: &[&str], input: &str| text(&llama(args).args(["--raw", "-n", "12"]).with_input(input.as_bytes()).stdout);
    assert_eq!(piped(&[], "\u{feff}One\r\nferry\r\n\r\n"), typed("One\nferry"));
    assert_eq!(piped(&[], "\rOne\rferry\r"), typed("One\nferry"));
    assert_eq!(piped(&["Where?", "--stdin"], "The ferry\n"), typed("The ferry\n\nWhere?"));
    assert_eq!(piped(&["Where?"], ""), typed("Where?"));
    let scratch = Scratch::new();
    let file = std::fs::File::open(scratch.write("input", "The ferry")).unwrap();
    assert_eq!(llama(&["Where?", "--raw", "-n", "12"]).stdin(file).succeeds().stdout, typed("The ferry\n\nWhere?"));

    assert_has(&llama(&[]).fails(2), &["no prompt"]);
    assert_has(&llama(&["", "--raw"]).fails(1), &["no tokens"]);
    assert_has(&text(&llama(&[]).with_input(&vec![b'a'; (16 << 20) + 1]).stderr), &["standard input", "16 MiB"]);
}

#[test]
fn a_pipe_that_is_slow_to_start_is_waited_for_and_read_to_its_end() {
    use std::io::{BufRead, BufReader, Write};
    let mut command = llama(&["Where?", "--raw", "-n", "12"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(notes.any(|line| line.unwrap().contains("waiting for standard input")));
    child.stdin.take().unwrap().write_all(b"The ferry").unwrap();
    let answer = text(&child.wait_with_output().unwrap().stdout);
    assert_eq!(answer, llama(&["The ferry\n\nWhere?", "--raw", "-n", "12"]).succeeds().stdout);
}

#[test]
fn a_model_with_no_settings_samples_as_llama_cpp_does_and_do_sample_as_transformers_does() {
    let scratch = Scratch::with_checkpoint("llama");
    let answer =
        |args: &[&str]| lowbeam("run", scratch.path(), &["Hi", "-n", "40", "--seed", "3"]).args(args).succeeds().stdout;
    let usual = answer(&[]);
    assert_eq!(usual, answer(&["--temperature=0.8", "--top-k=40", "--top-p=0.95", "--min-p=0.05"]));
    let by_transformers = answer(&["--temperature=1", "--top-k=50"]);
    assert!(usual != by_transformers && usual != answer(&["--temperature=0"]));
    scratch.write("generation_config.json", r#"{"do_sample": true}"#);
    assert_eq!(answer(&[]), by_transformers);
}

#[test]
fn a_schema_file_in_the_wrapping_of_openai_is_enforced() {
    let scratch = Scratch::new();
    let file = scratch.write("schema.json", r#"{"name": "count", "strict": true, "schema": {"const": "twelve"}}"#);
    let answer = llama(&["Hi", "--json-schema", &file]).succeeds().stdout;
    assert_eq!(serde_json::from_str::<String>(&answer).unwrap(), "twelve");
}

#[test]
fn a_closed_stdout_ends_it_quietly() {
    for mut command in [llama(&["Hello"]), lowbeam("info", fixture("hf/llama"), &[]), bare("devices")] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && !text(&output.stderr).contains("error"), "{command:?}: {output:?}");
    }
}

#[test]
fn wrong_usage_exits_with_2_before_anything_loads() {
    let wrong: [(&[&str], &str); 9] = [
        (&["--temperature", "-1"], "temperature"),
        (&["--temperature", "nan"], "temperature"),
        (&["--top-p", "1.5"], "top-p"),
        (&["--stop", ""], "stop"),
        (&["--threads", "0"], "threads"),
        (&["--context", "0"], "context"),
        (&["--device", "tpu"], "tpu"),
        (&["--codec", "q9"], "q9"),
        (&["--raw", "--system", "Hello"], "--system"),
    ];
    for (args, named) in wrong {
        assert_has(&lowbeam("run", "gone.gguf", args).fails(2), &[named]);
    }
}

#[test]
fn devices_are_listed_and_absent_ones_refused() {
    let devices = bare("devices").arg("--json").json();
    let names: Vec<_> = devices.as_array().unwrap().iter().map(|device| device["name"].as_str().unwrap()).collect();
    assert!(names.contains(&"cpu") && names.ends_with(&["reference"]), "{names:?}");
    for (device, cause) in
        [("cuda", "cuda:0 cannot be used"), ("cuda:1", "cuda:1 cannot"), ("wgpu:99", "wgpu:99 cannot")]
    {
        assert_has(&llama(&["Hello", "--device", device]).fails(1), &[device, cause, "cpu"]);
    }
}

#[test]
fn an_answer_keeps_to_its_constraint() {
    let scratch = Scratch::new();
    let schema = scratch.write("schema.json", r#"{"enum": ["yes"]}"#);
    assert_eq!(llama(&["Hello", "--json-schema", &schema]).succeeds().stdout, "\"yes\"\n");
    let grammar = scratch.write("answer.lark", "start: \"é\" \"!\"");
    assert_eq!(llama(&["Hello", "--raw", "--grammar", &grammar]).succeeds().stdout, "é!\n");
    assert_eq!(llama(&["Hello", "--regex", "-x{3}"]).succeeds().stdout, "-xxx\n");
    assert_has(&llama(&["Hello", "--json-schema", &grammar]).fails(1), &["answer.lark is not JSON"]);
    assert_has(&llama(&["Hello", "--regex", "a", "--grammar", &grammar]).fails(2), &["--regex", "--grammar"]);
}

#[test]
fn reasoning_goes_to_stderr() {
    let scratch = Scratch::with_checkpoint("llama");
    scratch.write("chat_template.jinja", "{{ messages[0].content }}<think>");
    let Printed { stdout: answer, stderr: notes } =
        lowbeam("run", scratch.path(), &["Hello", "-n", "8", GREEDY]).succeeds();
    let raw = lowbeam("run", scratch.path(), &["Hello<think>", "-n", "8", "--raw", GREEDY]).succeeds().stdout;
    assert_eq!(answer, "\n");
    let letters = |text: &str| text.matches(|c: char| !c.is_ascii()).collect::<String>();
    assert!(!letters(&raw).is_empty() && letters(&notes) == letters(&raw), "{notes}{raw}");
}
