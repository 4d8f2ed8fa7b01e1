//! `bench` and `eval`.

use crate::support::*;
use serde_json::{Value, json};

/// Runs `bench`, checks each result, and returns `[test, depth, batch]` for each.
fn bench(family: &str, args: &[&str]) -> Vec<Value> {
    let results = lowbeam("bench", fixture("hf").join(family), args).args(["-r", "3", "--json"]).json();
    let summarise = |result: &Value| {
        let mut samples = numbers(&result["samples"]);
        samples.sort_by(f64::total_cmp);
        assert!(samples.len() == 3 && samples[0] > 0.0 && result["tokens_per_second"] == samples[1], "{result}");
        assert_eq!(result["bus_share"].is_number(), result["test"].as_str().unwrap().starts_with("tg"), "{result}");
        json!([result["test"], result["depth"], result["batch"]])
    };
    results.as_array().unwrap().iter().map(summarise).collect()
}

#[test]
fn bench_runs_the_tests_that_were_asked_for() {
    assert_eq!(bench("llama", &[]), [json!(["pp512", 0, 1]), json!(["tg128", 0, 1])]);
    assert_eq!(bench("llama", &["-p", "8,9", "-n", "0"]), [json!(["pp8", 0, 1]), json!(["pp9", 0, 1])]);
    assert_eq!(bench("gemma3", &["-p", "0", "-n", "90", "--depth", "70"]), [json!(["tg90", 70, 1])]);
    assert_eq!(bench("qwen3_5", &["-n", "4", "--batch", "5"]), [json!(["pp128", 0, 5]), json!(["tg4", 128, 5])]);
    let lists = bench("qwen3_5", &["-p", "3", "-n", "2", "--depth", "0,70", "--batch", "3,1"]);
    let pair = |depth: usize, batch: usize| [json!(["pp3", depth, batch]), json!(["tg2", depth + 128, batch])];
    assert_eq!(lists, [pair(0, 3), pair(70, 3), pair(0, 1), pair(70, 1)].concat());
    assert_has(&lowbeam("bench", fixture("hf/llama"), &["--context", "100"]).fails(1), &["512", "100"]);
    assert_has(&lowbeam("bench", fixture("hf/llama"), &["-r", "0"]).fails(2), &["repetitions"]);
}

#[test]
fn bench_counts_each_expert_that_a_batch_reads_once() {
    let step_bytes = |tokens: &str| {
        let args = ["-p", "0", "-n", "2", "-r", "1", "--verify", tokens, "--json"];
        let result = &lowbeam("bench", fixture("gguf/qwen3_moe-bf16.gguf"), &args).json()[0];
        result["bytes_per_second"].as_f64().unwrap() / result["tokens_per_second"].as_f64().unwrap()
    };
    // Each of 2 layers has 8 experts, with 3 matrices of 64 × 64 in bf16. A token chooses 2, and a second token shares
    // half an expert with it on average.
    let expert_bytes = f64::from(2 * 3 * 64 * 64 * 2);
    let further_experts = (step_bytes("2") - step_bytes("1")) / expert_bytes;
    assert!((further_experts - 1.5).abs() < 1e-6, "{further_experts}");
}

#[test]
fn a_failed_test_leaves_the_results_before_it() {
    let output = lowbeam("bench", fixture("hf/llama"), &["-p", "8,200", "-c", "100"]).output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output.stdout).contains("pp8"));
}

#[test]
fn a_profile_has_every_op_of_exactly_the_tests_steps() {
    let scratch = Scratch::new();
    let model = fixture("hf/llama");
    let layers = read_json(&model.join("config.json"))["num_hidden_layers"].as_f64().unwrap();
    let bench = |args: &[&str]| {
        let mut command = lowbeam("bench", &model, &["-p", "20", "-n", "7", "--depth", "30", "--chunk", "10"]);
        command.args(args).current_dir(scratch.path());
        command
    };
    let results = bench(&["--trace", "trace.json", "--json"]).json();
    assert_eq!(files_in(scratch.path()), [scratch.path().join("trace.json")]);
    let trace = read_json(&scratch.path().join("trace.json"));
    for (test, steps) in [2.0, 7.0].into_iter().enumerate() {
        let ops = results[test]["profile"].as_array().unwrap();
        assert!((ops.iter().map(|op| op["share"].as_f64().unwrap()).sum::<f64>() - 1.0).abs() < 1e-6);
        assert_eq!(ops.iter().find(|op| op["name"] == "attention").unwrap()["calls_per_step"], layers);
        let events = trace["traceEvents"].as_array().unwrap().iter();
        let calls =
            events.filter(|event| event["tid"] == test + 1 && event["name"] == "attention" && event["ph"] == "X");
        assert_eq!(calls.count() as f64, steps * layers);
    }
    assert_has(&bench(&["--profile"]).succeeds().stdout, &["tg7, depth 30, batch 1", "calls a step", "attention"]);
    assert_has(&bench(&["--trace", "gone/trace.json"]).fails(1), &["cannot write gone/trace.json"]);
    assert_has(&bench(&["--trace", "."]).fails(1), &["not a plain file"]);
    assert_has(&bench(&["--profile", "--device", "reference"]).fails(1), &["no profiler"]);
}

#[test]
fn bench_makes_random_weights_of_a_shape() {
    let args = ["--shape", "qwen3-0.6b", "--codec", "Q4_0", "-p", "0", "-n", "2", "-r", "1", "--json"];
    let result = &bare("bench").args(args).json()[0];
    // 596 million weights at 4.5 bits.
    let bytes = result["bytes_per_second"].as_f64().unwrap() / result["tokens_per_second"].as_f64().unwrap();
    assert!((330e6..340e6).contains(&bytes), "{bytes}");
    assert_has(&bare("bench").args(["--shape", "cube"]).fails(2), &["cube"]);
}

/// Two windows and a bit, with a control token's text in it.
fn sample_text() -> String {
    (0..45).map(|i| format!("The ferry {i} leaves at {}:{}. <|im_end|>\n", i * 7 % 24, i * 13 % 60)).collect()
}

/// The figures are transformers' in float32, from `record_eval.py`.
#[test]
fn eval_scores_the_second_half_of_each_window() {
    let expected = read_json(std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/eval.json")));
    let scratch = Scratch::with_checkpoint("llama");
    let file = scratch.write("text", sample_text());
    let against = fixture("hf/qwen2");
    let eval = |file: &str, args: &[&str]| {
        lowbeam("eval", scratch.path(), &["--text", file, "--json", "--device", "reference"]).args(args).json()
    };
    let check = |got: &Value, expected: &Value| {
        for (key, value) in expected.as_object().unwrap() {
            let got = got[key].as_f64().unwrap();
            let value = value.as_f64().unwrap();
            assert!((got - value).abs() <= 1e-4 * value, "{key}: {got}, not {value}");
        }
    };
    check(&eval(&file, &["--against", against.to_str().unwrap(), "--chunk", "100"]), &expected["llama against qwen2"]);
    let alone = eval(&file, &[]);
    assert!(alone["kl"].is_null() && alone["top1_agreement"].is_null());
    assert_eq!(eval(&scratch.write("saved", format!("\u{feff}{}", sample_text().replace('\n', "\r\n"))), &[]), alone);
    assert_eq!(eval(&file, &["--windows", "1"])["tokens"], 255);

    let itself = scratch.path().to_str().unwrap();
    check(&eval(&file, &["--against", itself]), &json!({ "kl": 0.0, "top1_agreement": 1.0 }));
    let both =
        lowbeam("eval", itself, &["--text", &file, "--against", itself, "--json"]).arg(&against).succeeds().stdout;
    let kls: Vec<_> = both.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["kl"].as_f64()).collect();
    assert!(kls.len() == 2 && kls[0] == Some(0.0) && kls[1] > Some(0.1), "{both}");
    assert!(eval(&file, &["--against", itself, "--codec", "q4tp"])["kl"].as_f64().unwrap() > 0.01);
    let rounded = eval(&file, &["--against", itself, "--cache-bits", "8"])["kl"].as_f64().unwrap();
    assert!((1e-6..0.01).contains(&rounded), "{rounded}");
    assert_has(&lowbeam("eval", itself, &["--text", &file, "--cache-bits", "4"]).fails(2), &["8 or 16, not 4"]);

    scratch.edit_json("tokenizer_config.json", |config| config["add_bos_token"] = json!(true));
    check(&eval(&file, &[]), &expected["llama with BOS"]);
}

#[test]
fn eval_refuses_what_it_cannot_score() {
    let scratch = Scratch::with_checkpoint("llama");
    let eval = |args: &[&str]| lowbeam("eval", fixture("hf/llama"), &["--text"]).args(args).fails(1);
    assert_has(&eval(&[&scratch.write("short", "0123")]), &["4 tokens", "512"]);
    assert_has(&eval(&["gone.txt"]), &["gone.txt"]);
    scratch.edit_json("tokenizer.json", |tokenizer| tokenizer["model"]["merges"] = json!([]));
    let other = scratch.path().to_str().unwrap();
    assert_has(&eval(&[&scratch.write("text", sample_text()), "--against", other]), &["different tokens"]);
}
