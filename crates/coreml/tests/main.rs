//! The programs, as coremltools reads them; and on a Mac, the Neural Engine itself.

#[path = "../../../tests/skip.rs"]
mod skip;

use lowbeam_coreml::program::write_package;
use lowbeam_place::f16_matmul::{MatmulShape, WeightFormat};
use std::path::{Path, PathBuf};
use std::{env, process::Command};

/// The Python of the active virtual environment, or else that of the system.
fn python() -> PathBuf {
    env::var_os("VIRTUAL_ENV").map_or("python3".into(), |folder| Path::new(&folder).join("bin/python"))
}

#[test]
fn coremltools_finds_the_types_and_the_matmul() {
    let import = Command::new(python()).args(["-c", "import coremltools"]).output();
    if !import.is_ok_and(|output| output.status.success()) {
        return skip::for_tool("the active Python has no coremltools");
    }
    let shapes = [
        MatmulShape { rows: 64, outputs: 3, inputs: 200, weight_format: WeightFormat::F16 },
        MatmulShape { rows: 512, outputs: 130, inputs: 32, weight_format: WeightFormat::Int8 },
        MatmulShape { rows: 64, outputs: 16_384, inputs: 1, weight_format: WeightFormat::Int8 },
    ];
    let expected_types = [
        "fp16[64, 200] fp16[3, 200] fp16[64, 3]",
        "fp16[512, 32] int8[130, 32] fp16[512, 130]",
        "fp16[64, 1] int8[16384, 1] fp16[64, 16384]",
    ];

    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(python());
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/check_package.py"));
    for (index, shape) in shapes.into_iter().enumerate() {
        let package = folder.path().join(format!("{index}.mlpackage"));
        write_package(&package, shape).unwrap();
        command.arg(package);
    }
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(String::from_utf8_lossy(&output.stdout).lines().eq(expected_types), "{stderr}");
}

#[test]
fn the_neural_engine_passes_its_check_or_is_refused() {
    let error = lowbeam_coreml::open().err();
    if cfg!(all(target_os = "macos", target_arch = "aarch64")) {
        assert!(error.is_none(), "{error:?}");
    } else {
        assert!(error.unwrap().to_string().contains("has a Neural Engine"));
        skip::for_hardware("there is no Neural Engine here");
    }
}
