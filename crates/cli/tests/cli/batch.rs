//! `run --batch` and `--resume`.

use crate::support::*;
use serde_json::{Value, json};

/// With these options, an answer is the same alone and in any batch.
const EXACT: [&str; 4] = ["--device", "cpu", "--deterministic", "--temperature=0"];

/// The answer of a plain `run`, without the newline that ends it.
fn alone(args: &[&str]) -> String {
    let mut answer = lowbeam("run", fixture("hf/llama"), &[args, &EXACT].concat()).succeeds().stdout;
    answer.pop();
    answer
}

/// What came of a batch.
struct BatchRun {
    code: Option<i32>,
    /// The lines of stdout.
    results: Vec<Value>,
    /// All of stderr.
    notes: String,
}

/// Runs a batch that is piped in.
fn together(input: &[u8], args: &[&str]) -> BatchRun {
    let output = lowbeam("run", fixture("hf/llama"), &[args, &EXACT, &["--batch", "-"]].concat()).with_input(input);
    let results = text(&output.stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    BatchRun { code: output.status.code(), results, notes: text(&output.stderr) }
}

fn lines(requests: &[Value]) -> String {
    requests.iter().map(|request| format!("{request}\n")).collect()
}

fn choice(result: &Value) -> &Value {
    &result["response"]["body"]["choices"][0]
}

#[test]
fn answers_come_in_order_and_equal_those_of_single_runs() {
    let request =
        |i: usize| json!({ "custom_id": i, "prompt": format!("Question {}", i % 5), "max_tokens": 24 - i % 5 * 5 });
    let input = lines(&(0..300).map(request).collect::<Vec<_>>());
    let BatchRun { code, results, notes } = together(input.as_bytes(), &["--sequences", "3", "-n", "1"]);
    assert_eq!((code, results.len()), (Some(0), 300), "{notes}");
    let expected: Vec<_> =
        (0..5).map(|i| alone(&[&format!("Question {i}"), "-n", &(24 - i * 5).to_string()])).collect();
    for (i, result) in results.iter().enumerate() {
        assert_eq!((&result["custom_id"], &result["error"]), (&json!(i), &Value::Null));
        assert_eq!(choice(result)["message"]["content"], expected[i % 5]);
    }
    assert_has(&notes, &["requests answered: 300", "cut"]);
}

#[test]
fn options_are_defaults_for_each_form_of_request() {
    let user = json!({ "role": "user", "content": "Hi" });
    let system = json!({ "role": "system", "content": "Own" });
    let input = lines(&[
        json!({ "prompt": "Hi" }),
        json!({ "messages": [system, user], "max_completion_tokens": 9 }),
        json!({
            "custom_id": "c",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": { "messages": [user], "n": 128 },
        }),
    ]);
    let BatchRun { code, results, notes } =
        together(input.as_bytes(), &["-n", "6", "--system", "Brief", "--sequences", "1"]);
    assert_eq!(code, Some(0), "{notes}");
    let brief = alone(&["Hi", "-n", "6", "--system", "Brief"]);
    let contents: Vec<_> = results.iter().map(|result| choice(result)["message"]["content"].clone()).collect();
    assert_eq!(contents, [brief.clone(), alone(&["Hi", "-n", "9", "--system", "Own"]), brief]);
    assert_eq!(results[2]["response"]["body"]["choices"].as_array().unwrap().len(), 128);

    let raw = together(br#"{"prompt": "Hi"}"#, &["--raw", "--context", "40"]).results;
    assert_eq!(choice(&raw[0])["text"], alone(&["Hi", "--raw", "--context", "40"]));
    let constrained = together(br#"{"prompt": "Hi"}"#, &["--regex", "yes|no"]).results;
    assert_eq!(choice(&constrained[0])["message"]["content"], alone(&["Hi", "--regex", "yes|no"]));
}

#[test]
fn a_bad_line_fails_alone() {
    let bad = [
        ("{\"prompt\": ", "not valid JSON"),
        ("[1]", "JSON object"),
        (r#"{"question": "Hi"}"#, "`prompt`"),
        (r#"{"prompt": "Hi", "temperature": -1, "temprature": 1}"#, "temperature"),
        (r#"{"prompt": "Hi", "stream": true}"#, "stream"),
        (r#"{"url": "/v1/embeddings", "body": {}}"#, "/v1/embeddings"),
        (&json!({ "prompt": "a long one ".repeat(500) }).to_string(), "512"),
    ];
    let good = r#"{"prompt": "Hi"}"#;
    let input = format!("\u{feff}{good}\r\n\r\n{}\r\n{good}", bad.map(|(line, _)| line).join("\r\n"));
    let BatchRun { code, results, notes } = together(input.as_bytes(), &["-n", "4"]);
    assert_eq!((code, results.len()), (Some(1), 9));
    assert_has(&notes, &["line 3: ", "7 of 9 requests failed", "ignored, from line 6 on: temprature\n"]);
    for (result, (_, cause)) in results[1..].iter().zip(bad) {
        assert_has(result["error"]["message"].as_str().unwrap(), &[cause]);
    }
    assert_eq!(results[8]["id"], "line-10");
    for result in [&results[0], &results[8]] {
        assert_eq!(choice(result)["message"]["content"], alone(&["Hi", "-n", "4"]));
    }
    assert_has(&lowbeam("run", fixture("hf/llama"), &["--batch", "-"]).fails(1), &["no requests"]);
    lowbeam("run", fixture("hf/llama"), &["Hi", "--batch", "-"]).fails(2);
}

#[test]
fn a_json_list_and_whole_numbers_with_a_point_run() {
    let list = json!([{ "prompt": "Hi", "max_tokens": 4.0, "seed": 1.0, "n": 1.0 }, { "prompt": "Ho", "top_k": null }]);
    for input in [list.to_string(), format!("{list:#}\n")] {
        let BatchRun { code, results, notes } = together(input.as_bytes(), &["-n", "2"]);
        assert_eq!((code, &results[1]["id"]), (Some(0), &json!("line-2")), "{notes}");
        assert_eq!(choice(&results[0])["message"]["content"], alone(&["Hi", "-n", "4"]));
    }
    assert_has(&together(b"[\n{\"prompt\": \"Hi\"},\n", &[]).notes, &["no JSON list", "line 3"]);
}

#[test]
fn resuming_answers_only_the_rest_and_keeps_the_order() {
    let scratch = Scratch::new();
    let mut requests = Vec::from_iter(["A", "B", "A", "C", "D"].map(|prompt| json!({ "prompt": prompt })));
    let whole = together(lines(&requests).as_bytes(), &["-n", "3"]).results;
    let failed = json!({ "id": "line-2", "response": { "status_code": 503 } });
    let earlier = lines(&[whole[3].clone(), failed, whole[0].clone()]) + &whole[4].to_string()[..30];
    let output = scratch.write("answers.jsonl", earlier);
    let saved = || -> Vec<Value> {
        std::fs::read_to_string(&output).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };

    let BatchRun { code, results: printed, notes } =
        together(lines(&requests).as_bytes(), &["-n", "3", "--resume", &output]);
    assert_eq!((code, printed.len(), &saved()[0], &saved()[3]), (Some(0), 0, &whole[0], &whole[3]), "{notes}");
    assert!(notes.contains("requests answered: 3") && saved().iter().map(choice).eq(whole.iter().map(choice)));

    requests.insert(0, json!({ "prompt": "New" }));
    let BatchRun { notes, .. } = together(lines(&requests).as_bytes(), &["-n", "3", "--resume", &output]);
    assert!(notes.contains("requests answered: 1") && saved()[1..].iter().map(choice).eq(whole.iter().map(choice)));

    let BatchRun { code, notes, .. } = together(lines(&requests[..5]).as_bytes(), &["--resume", &output]);
    assert_eq!((code, saved().len()), (Some(1), 6));
    assert_has(&notes, &["line 6 answers a request that the batch does not have"]);
}

#[cfg(unix)]
#[test]
fn a_signal_writes_the_answers_that_wait_behind_a_long_one() {
    use std::{io::BufRead, process::Stdio};
    let short = json!({ "prompt": "Short", "max_tokens": 1 });
    let endless = json!({ "prompt": "Long", "ignore_eos": true });
    let longer = json!({ "prompt": "Hi", "max_tokens": 99 });
    let scratch = Scratch::new();
    // By the time that the first answer is written, all short ones have ended.
    let batch = scratch.write("batch", lines(&[vec![longer, endless], vec![short; 20]].concat()));
    for (signal, code) in [("INT", 130), ("TERM", 143)] {
        let args = [&EXACT[..], &["--batch", &batch, "-c", "262144", "--draft", "off"]].concat();
        let mut child = lowbeam("run", fixture("hf/llama"), &args).stdout(Stdio::piped()).spawn().unwrap();
        let mut written = std::io::BufReader::new(child.stdout.take().unwrap()).lines();
        assert_has(&written.next().unwrap().unwrap(), &["line-1"]);
        send_signal(signal, &child);
        assert_eq!(written.filter(|line| line.as_ref().unwrap().contains("choices")).count(), 20);
        assert_eq!(child.wait().unwrap().code(), Some(code));
    }
}
