//! Command lines as people write them for llama.cpp. The translation's own tests have more.

use crate::support::*;

#[test]
fn llama_cpp_s_options_give_the_answer_that_ours_do() {
    let model = path_text(fixture("hf/llama"));
    let adapter = path_text(fixture("lora/llama-plain/adapter.gguf"));
    let ours = ["Hi", "--temperature", "1.4", "--seed", "3", "-n", "12", "--repetition-penalty", "1.3", "--raw"];
    let expected = lowbeam("run", &model, &ours).args(["--skill", &adapter]).succeeds().stdout;

    let scratch = Scratch::new();
    let prompt = scratch.write("prompt.txt", "\u{feff}Hi\r\n");
    let theirs = "-ngl 99 --temp 1.4 -s 3 --n-predict 12 --repeat-penalty 1.3 -no-cnv -fa on --jinja -c 0 -t -1";
    for prompt in [["-p", "Hi"], ["-f", &prompt]] {
        let got = bare("run").args(prompt).args(theirs.split(' ')).args(["-m", &model, "--lora", &adapter]).succeeds();
        assert_eq!(got.stdout, expected);
        assert_has(&got.stderr, &["ignored -ngl: ", "--layers", "ignored -fa, --jinja: "]);
    }
}

#[test]
fn a_context_may_be_in_thousands_and_an_answer_without_a_limit() {
    let run = |args: &[&str]| lowbeam("run", fixture("hf/llama"), args);
    assert_has(&run(&[&"7".repeat(1100), "-c", "1k"]).fails(1), &["the context holds 1024"]);
    assert_has(&run(&["Hi", "-c", "4kb"]).fails(2), &["4096 or 4k"]);
    let unlimited = run(&["Hi", "-n", "-1", "--ctx-size", "64", "--regex", "x{999}"]).succeeds();
    assert_has(&unlimited.stderr, &["the context of 64 tokens is full"]);
}

#[test]
fn a_wrong_command_or_option_names_the_right_one() {
    assert_has(&text(&bare("lsit").output().unwrap().stderr), &["similar", "list"]);
    assert_has(&bare("quantize").fails(2), &["lowbeam convert"]);
    assert_has(&bare("model.gguf").fails(2), &["lowbeam run model.gguf"]);
    assert_has(&lowbeam("serve", "model.gguf", &["--lora", "a.gguf"]).fails(2), &["--skill NAME=PATH"]);
}
