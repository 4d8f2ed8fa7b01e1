//! Puts the module that cargo has built into a copy of the Python package, and runs the package's tests on that.

#[path = "../../../tests/pytest.rs"]
mod pytest;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::{env, fs, path::Path};

fn copy(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy(&from, &to);
        } else {
            fs::copy(from, to).unwrap();
        }
    }
}

fn run(tests: &str) {
    let (here, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let package = folder.path().join("lowbeam");
    copy(&here.join("../../python/lowbeam"), &package);
    let built = env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}lowbeam_native{DLL_SUFFIX}"));
    fs::copy(built, package.join(if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" })).unwrap();
    pytest::run(&here.join("tests").join(tests), ("PYTHONPATH", folder.path()));
}

/// In turn, since both may install into one environment.
#[test]
fn the_python_package_and_its_cluster_work() {
    run("package");
    if cfg!(unix) {
        run("cluster");
    }
}
