//! `lowbeam kernel`.

use crate::support::*;
use std::process::Command;

fn kernel(args: &str) -> Command {
    let mut command = bare("kernel");
    command.args(args.split(' '));
    command
}

/// The values of the header lines `// FIELD: value`, of which each kernel in the text has one.
fn headers<'a>(text: &'a str, field: &str) -> Vec<&'a str> {
    text.lines()
        .filter_map(|line| line.strip_prefix("// ")?.strip_prefix(field)?.strip_prefix(':'))
        .map(str::trim)
        .collect()
}

#[test]
fn everything_listed_is_emitted_for_every_target() {
    let list = kernel("list").succeeds().stdout;
    let names = "gemm gemv ternary-gemv blr rms-norm qkv-rope feed-forward decode-attention top-k".split(' ');
    assert_has(&list, &names.collect::<Vec<_>>());
    for line in list.lines().filter(|line| !line.starts_with(' ')) {
        let small = line.replace("4096", "512").replace("12288", "768").replace("rank 512", "rank 64");
        for target in ["wgsl", "msl", "hlsl", "cuda", "wgsl --baseline", "cuda --baseline"] {
            let text = kernel(&format!("emit {small} --target {target}")).succeeds().stdout;
            let meanings = headers(&text, "meaning");
            let sources = headers(&text, "source");
            assert!(text.starts_with("// kernel:") && text.contains("main_kernel"), "{line} {target}");
            assert!(meanings.len() == sources.len() && meanings.iter().chain(&sources).all(|hash| hash.len() == 64));
            assert!(sources.len() >= if line.starts_with("blr") || line.starts_with("qkv") { 2 } else { 1 });
        }
        let output = kernel(&format!("emit {small} --target spirv --part 1")).output().unwrap();
        assert!(output.stdout.starts_with(&0x0723_0203u32.to_le_bytes()), "{line}: {}", text(&output.stderr));
        assert_eq!(headers(&text(&output.stderr), "source").len(), 1);
    }
}

#[test]
fn a_schedule_changes_the_source_and_a_shape_the_meaning() {
    for target in ["wgsl", "cuda"] {
        let emit =
            |options: &str| kernel(&format!("emit gemv --target {target} --cols 512 {options}")).succeeds().stdout;
        let hash = |text: &str, field: &str| headers(text, field)[0].to_owned();
        let first = emit("--rows 64 --threads 128");
        let rescheduled = emit("--rows 64 --threads 256");
        let wider = emit("--rows 128 --threads 128");
        assert_eq!(hash(&first, "meaning"), hash(&rescheduled, "meaning"), "{target}");
        assert_ne!(hash(&first, "source"), hash(&rescheduled, "source"), "{target}");
        assert_ne!(hash(&first, "meaning"), hash(&wider, "meaning"), "{target}");
    }
}

#[test]
fn the_default_splits_follow_the_threads() {
    for threads in [32, 96, 128] {
        let text = kernel(&format!("emit gemv --rows 64 --threads {threads}")).succeeds().stdout;
        assert_has(&text, &[&format!("const THREADS = {threads}u;")]);
    }
}

#[test]
fn a_file_gets_what_would_be_printed() {
    let folder = tempfile::tempdir().unwrap();
    let printed = kernel("emit rms-norm --target msl").succeeds().stdout;
    assert_eq!(kernel("emit rms-norm --target msl -o norm.metal").current_dir(&folder).succeeds().stdout, "");
    assert_eq!(std::fs::read_to_string(folder.path().join("norm.metal")).unwrap(), printed);
    assert_has(&kernel("emit rms-norm -o missing/norm").current_dir(&folder).fails(1), &["cannot write"]);
}

#[test]
fn what_is_impossible_is_refused_by_its_limit() {
    for (args, words) in [
        ("gemv --rows 64 --threads 2048", "limit of 1024"),
        ("gemv --rows 64 --baseline --threads 512", "limit of 256"),
        ("gemv --rows 64 --target cuda --stages 30", "shared memory"),
        ("gemm --rows 64 --target cuda --threads 18446744073709551615", "limit of 1024"),
        ("gemv --rows 64 --threads 0", "at least 1"),
        ("rms-norm --target cuda --stages 2", "no --stages"),
        ("gemv --rank 8", "no --rank"),
        ("gemv --cols 100 --codec Q4_K", "256"),
        ("gemv --rows 1000000 --cols 1000000", "limit"),
        ("ternary-gemv --codec q4tp", "not ternary"),
        ("decode-attention --heads 7", "cannot share"),
        ("decode-attention --head-size 4096", "smaller shape"),
        ("gemv --rows 64 --threads 128 --splits 8", "do not divide"),
        ("rms-norm --part 2", "from 1 to 1"),
        ("blr --rows 512 --rank 64 --target spirv", "--part"),
        ("gemv --target glsl", "wgsl, msl"),
    ] {
        assert_has(&kernel(&format!("emit {args}")).fails(2), &[words]);
    }
}
