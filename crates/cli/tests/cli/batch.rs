use crate::support::*;
use serde_json::{Value, json};

const EXACT: [&str; 4] = ["--device", "cpu", "--deterministic", "--temperature=0"];

fn alone(args: &[&str]) -> String {
    let mut answer = lowbeam("run", fixture("hf/llama"), &[args, &EXACT].concat()).succeeds().0;
    answer.pop();
    answer
}

/// The exit code, the lines of stdout, and stderr.
fn together(input: &[u8], args: &[&str]) -> (Option<i32>, Vec<Value>, String) {
    let output = lowbeam("run", fixture("hf/llama"), &[args, &EXACT, &["--batch", "-"]].concat()).with_input(input);
    let lines = text(&output.stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (output.status.code(), lines, text(&output.stderr))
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
    let (code, results, notes) = together(input.as_bytes(), &["--sequences", "3", "-n", "1"]);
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
    let (user, system) = (json!({ "role": "user", "content": "Hi" }), json!({ "role": "system", "content": "Own" }));
    let input = lines(&[
        json!({ "prompt": "Hi" }),
        json!({ "messages": [system, user], "max_completion_tokens": 9 }),
        json!({ "custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": { "messages": [user], "n": 128 } }),
    ]);
    let (code, results, notes) = together(input.as_bytes(), &["-n", "6", "--system", "Brief", "--sequences", "1"]);
    assert_eq!(code, Some(0), "{notes}");
    let brief = alone(&["Hi", "-n", "6", "--system", "Brief"]);
    let contents: Vec<_> = results.iter().map(|result| choice(result)["message"]["content"].clone()).collect();
    assert_eq!(contents, [brief.clone(), alone(&["Hi", "-n", "9", "--system", "Own"]), brief]);
    assert_eq!(results[2]["response"]["body"]["choices"].as_array().unwrap().len(), 128);

    let raw = together(br#"{"prompt": "Hi"}"#, &["--raw", "--context", "40"]).1;
    assert_eq!(choice(&raw[0])["text"], alone(&["Hi", "--raw", "--context", "40"]));
    let held = together(br#"{"prompt": "Hi"}"#, &["--regex", "yes|no"]).1;
    assert_eq!(choice(&held[0])["message"]["content"], alone(&["Hi", "--regex", "yes|no"]));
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
    let (code, results, notes) = together(input.as_bytes(), &["-n", "4"]);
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
