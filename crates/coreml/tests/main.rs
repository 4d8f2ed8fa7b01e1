//! The programs, as coremltools reads them; and on a Mac, the Neural Engine itself.

use lowbeam_coreml::program::write_package;
use lowbeam_place::half::{Form, Sides};
use std::io::Write;
use std::{env, path::Path, process::Command};

#[test]
fn coremltools_finds_the_types_and_the_product() {
    let python = env::var_os("VIRTUAL_ENV").map_or("python3".into(), |own| Path::new(&own).join("bin/python"));
    if !Command::new(&python).args(["-c", "import coremltools"]).output().is_ok_and(|output| output.status.success()) {
        return drop(writeln!(std::io::stderr(), "skipped: the active Python has no coremltools"));
    }
    let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(python));
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/check_package.py"));
    for (form, [rows, outputs, inputs]) in
        [(Form::F16, [64, 3, 200]), (Form::Int8, [512, 130, 32]), (Form::Int8, [64, 16_384, 1])]
    {
        let package = folder.path().join(format!("{outputs}.mlpackage"));
        write_package(&package, Sides { rows, outputs, inputs, form }).unwrap();
        command.arg(package);
    }
    let output = command.output().unwrap();
    let expected = [
        "fp16[64, 200] fp16[3, 200] fp16[64, 3]",
        "fp16[512, 32] int8[130, 32] fp16[512, 130]",
        "fp16[64, 1] int8[16384, 1] fp16[64, 16384]",
    ];
    assert!(
        String::from_utf8_lossy(&output.stdout).lines().eq(expected),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn the_neural_engine_passes_its_check_or_is_refused() {
    let opened = lowbeam_coreml::open().map(drop).map_err(|error| error.to_string());
    if cfg!(all(target_os = "macos", target_arch = "aarch64")) {
        return opened.unwrap();
    }
    assert!(opened.unwrap_err().contains("has a Neural Engine"));
    let _ = writeln!(std::io::stderr(), "skipped: there is no Neural Engine here");
}
