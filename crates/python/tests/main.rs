//! Puts the module that cargo has built into a copy of the Python package, and runs the package's tests on that.

#[path = "../../../tests/pytest.rs"]
mod pytest;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::{env, fs, path::Path};

fn copy_folder(source: &Path, target: &Path) {
    fs::create_dir(target).unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        let path = entry.path();
        let copy = target.join(entry.file_name());
        if path.is_dir() {
            copy_folder(&path, &copy);
        } else {
            fs::copy(path, copy).unwrap();
        }
    }
}

/// `folder` is the name of a folder beside this file.
fn run_python_tests(folder: &str) {
    let crate_root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python_path = tempfile::tempdir().unwrap();
    let package = python_path.path().join("lowbeam");
    copy_folder(&crate_root.join("../../python/lowbeam"), &package);
    let module = env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}lowbeam_native{DLL_SUFFIX}"));
    fs::copy(module, package.join(if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" })).unwrap();
    pytest::run(&crate_root.join("tests").join(folder), ("PYTHONPATH", python_path.path()));
}

/// The two run in turn, since both may install into one environment.
#[test]
fn the_python_package_and_its_cluster_work() {
    run_python_tests("package");
    if cfg!(unix) {
        run_python_tests("cluster");
    }
}

#[test]
#[ignore = "it would install PyTorch, which takes gigabytes; `.ci/run` gives it a smaller build"]
fn distillation_works() {
    run_python_tests("distill");
}
