//! Several devices from the command line. The `place` crate tests the numbers.

use crate::support::*;
use serde_json::Value;

fn record() -> Value {
    read_json(&fixture("hf/qwen3_5_moe/expected.json"))
}

fn run(args: &[&str]) -> std::process::Command {
    logits(fixture("hf/qwen3_5_moe"), &record(), &[&["-n", "8"], args].concat())
}

#[test]
fn the_placement_is_printed_and_keeps_the_results() {
    let whole = run(&["--device", "cpu", "--deterministic"]).succeeds().stdout;
    let Printed { stdout: split, stderr: told } =
        run(&["--device", "cpu,cpu", "--layers", "1", "--deterministic"]).succeeds();
    assert_has(&told, &["with the embedding, layer 0; cpu (", "with layers 1 to 2, the head"]);
    assert_eq!(split, whole);
    if !has_wgpu() {
        return;
    }
    // The first run on the adapter checks it, which is slow in software, so this test also covers the record of that.
    let cache = Scratch::new();
    let run = |args: &[&str]| {
        let mut command = run(args);
        command.env("XDG_CACHE_HOME", cache.path());
        command
    };
    let mut record_times = Vec::new();
    for (args, words) in [
        (&["--device", "wgpu", "--experts-on-cpu"][..], "the experts of layers 0 to 2"),
        (&["--device", "wgpu,cpu", "--max-memory", "5.6MB", "--context", "128"], "; cpu ("),
        (&["--device", "cpu", "--prefill-device", "wgpu", "--max-memory", "50MB"], "prefill from 64 tokens on wgpu:0"),
    ] {
        let Printed { stdout, stderr } = run(args).succeeds();
        assert_has(&stderr, &[words]);
        assert!(
            relative_error(&serde_json::from_str(&stdout).unwrap(), &record()) <= 0.05 && !stderr.contains("warning"),
            "{stderr}"
        );
        let [file] = &files_in(&cache.path().join("lowbeam/devices"))[..] else { panic!("not exactly one record") };
        record_times.push(file.metadata().unwrap().modified().unwrap());
    }
    assert_eq!(record_times, [record_times[0]; 3], "the adapter was checked again");
    assert_has(
        &run(&["--device", "cpu", "--prefill-device", "wgpu", "--max-memory", "1000"]).fails(1),
        &["prefill device", "--max-memory"],
    );
}

#[test]
fn a_cap_limits_the_cache() {
    let capped = |cap| {
        lowbeam("logits", fixture("hf/llama"), &["--ids", "1", "--chunk", "8", "-c", "100000", "--max-memory", cap])
    };
    assert_has(&capped("cpu=2MB").succeeds().stderr, &["the KV cache holds"]);
    assert_has(&capped("1kB").fails(1), &["capped at 1 MB", "--max-memory"]);
}

#[test]
fn placements_that_make_no_sense_are_refused() {
    for (args, words) in [
        (&["--device", "auto,cpu"][..], "auto stands alone"),
        (&["--device", "ane"], "prefill device"),
        (&["--device", "cpu,reference"], "alone"),
        (&["--layers", "2"], "list of devices"),
        (&["--device", "cpu,cpu", "--layers", "9"], "the model has 3 layers"),
        (&["--device", "cpu", "--max-memory", "cuda:1=1GB"], "not among the devices"),
        (&["--prefill-device", "cpu", "--deterministic"], "bits"),
        (&["--max-memory", "gpu=1GB"], "not a device"),
    ] {
        let output = run(args).output().unwrap();
        assert!(!output.status.success());
        assert_has(&text(&output.stderr), &[words]);
    }
    if !cfg!(target_os = "macos") {
        assert_has(&run(&["--prefill-device", "ane"]).fails(1), &["only a Mac"]);
    }
    let help = bare("run").arg("--help").succeeds().stdout;
    assert_has(
        &help.split_whitespace().collect::<Vec<_>>().join(" "),
        &["ane, which has not yet run on Apple hardware"],
    );
}

#[test]
fn the_trace_has_a_lane_for_each_engine_and_for_the_staging() {
    let scratch = Scratch::new();
    let trace = scratch.path().join("trace.json");
    let args = ["-p", "200", "-n", "0", "-r", "1", "--device", "cpu", "--prefill-device", "cpu", "--trace"];
    lowbeam("bench", fixture("hf/llama"), &args).arg(&trace).succeeds();
    let events = read_json(&trace)["traceEvents"].as_array().unwrap().clone();
    let count = |lane: &str, name: &str| {
        let track = events
            .iter()
            .find(|event| event["args"]["name"].as_str().is_some_and(|title| title.ends_with(lane)))
            .unwrap();
        events.iter().filter(|event| event["tid"] == track["tid"] && event["name"] == name).count()
    };
    // Two layers have three blocks, and the prompt is two chunks.
    assert_eq!(
        [count(": cpu", "mixer"), count("cpu, prefill", "products"), count("cpu, staging", "weights")],
        [6, 6, 3]
    );
}
