//! `check`. The CPU's own crate runs all the conformance cases.

use crate::support::*;
use serde_json::{Value, json};
use std::{fs, path::Path};

#[test]
fn check_reports_each_kind_of_case() {
    let Printed { stdout, stderr } = bare("check").args(["--only", "qwen3_5", "--deterministic", "-j", "2"]).succeeds();
    assert_has(&stdout, &["model ", " passed  worst error", "fixture  1 of 1 passed"]);
    assert_has(&stderr, &["device: cpu"]);
    assert_has(&bare("check").args(["--only", "teapot"]).fails(2), &["--only"]);
    assert_has(&bare("check").args(["--cuda-level", "75"]).fails(2), &["--device cuda"]);
    assert_has(&bare("check").args(["--device", "cuda"]).fails(1), &["cuda:0 cannot be used"]);
}

#[test]
fn check_needs_nothing_but_a_temporary_folder() {
    let scratch = Scratch::new();
    let check = |temporary: &Path| {
        let mut command = bare("check");
        command.args(["--only", "fixture", "--json"]).current_dir(scratch.path()).env("TMPDIR", temporary);
        command
    };
    let report = check(scratch.path()).json();
    assert_eq!((&report["kinds"][0]["passed"], &report["failures"]), (&json!(6), &json!([])));
    assert!(files_in(scratch.path()).is_empty());
    if cfg!(unix) {
        let output = check(&scratch.path().join("gone")).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_has(&text(&output.stdout), &["fixture hf/gemma3", "set TMPDIR"]);
        assert_has(&text(&output.stderr), &["6 of 6 checks failed"]);
    }
}

#[test]
fn the_json_describes_the_machine_even_if_the_device_does_not_open() {
    let output = bare("check").args(["--device", "cuda", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(report["system"]["architecture"], std::env::consts::ARCH);
    assert!(report["system"]["memory_bytes"].as_u64() > Some(0));
    assert_has(report["error"].as_str().unwrap(), &["cuda:0 cannot be used"]);
}

#[test]
fn a_wgpu_profile_reaches_the_device_and_the_report_names_the_matmul_path() {
    let unknown = bare("check").args(["--wgpu-profile", "voodoo"]).fails(2);
    assert_has(&unknown, &["voodoo", "no-matrices"]);
    let unused = ["--ids", "1", "--device", "cpu", "--wgpu-profile", "apple"];
    assert_has(&lowbeam("logits", fixture("hf/llama"), &unused).fails(2), &["--device wgpu"]);
    if !has_wgpu() {
        return;
    }
    let args = ["--device", "wgpu", "--wgpu-profile", "no-matrices", "--only", "embed f16"];
    let report = bare("check").args(args).arg("--json").json();
    let gpu = &report["gpus"][0];
    assert_eq!(gpu["profile"], "no-matrices");
    let path = gpu["matmul_path"].as_str().unwrap();
    assert!(!path.contains("cooperative"), "{path}");
    assert_has(&bare("check").args(args).succeeds().stdout, &[&format!("matmul path of wgpu:0: {path}")]);
}

#[test]
fn a_part_of_the_checks_does_not_clear_an_adapter_for_use() {
    if !has_wgpu() {
        return;
    }
    let cache = Scratch::new();
    bare("check").args(["--device", "wgpu", "--only", "embed f16"]).env("XDG_CACHE_HOME", cache.path()).succeeds();
    assert!(!cache.path().join("lowbeam/devices").exists());
}

#[test]
fn the_embedded_fixtures_are_the_projects() {
    fn compare(copy: &Path, original: &Path) {
        if copy.is_file() {
            return assert!(fs::read(copy).unwrap() == fs::read(original).unwrap(), "copy {original:?} again");
        }
        for file in files_in(copy) {
            compare(&file, &original.join(file.file_name().unwrap()));
        }
    }
    compare(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../diagnostics/fixtures"), &fixture(""));
}

#[test]
fn time_counts_a_kernels_bytes_and_operations() {
    let report = bare("check").args(["--time", "--only", "time linear Q8_0", "--json"]).json();
    let timings = report["timings"].as_array().unwrap();
    assert_eq!(timings.len(), 4);
    for (timing, rows) in timings.iter().zip([1.0, 8.0, 64.0, 512.0]) {
        let seconds = timing["microseconds"].as_f64().unwrap() / 1e6;
        let per_weight = |rate: &str| timing[rate].as_f64().unwrap() * seconds / (2048.0 * 2048.0);
        // Q8_0 has 34 bytes for each 32 weights.
        assert!((per_weight("bytes_per_second") - 34.0 / 32.0).abs() < 1e-6, "{timing}");
        assert!((per_weight("flops") - 2.0 * rows).abs() < 1e-6 && timing["bus_share"].is_number(), "{timing}");
    }
}

/// The wgpu crate runs every case and fixture. This is the way there from the command, with sampling on the GPU.
#[test]
fn check_passes_on_wgpu_and_the_driver_adds_no_noise() {
    if !has_wgpu() {
        return;
    }
    for only in [&["--only", "fixture cmf/qwen3-q4tp", "--wgpu-baseline"][..], &["--only", "384"]] {
        let Printed { stdout, stderr } =
            bare("check").args(["--device", "wgpu"]).args(only).env_remove("XDG_RUNTIME_DIR").succeeds();
        assert_has(&stdout, &[" passed"]);
        assert!(stderr.starts_with("device: wgpu:0") && stderr.lines().count() == 1, "{stderr}");
    }
}
