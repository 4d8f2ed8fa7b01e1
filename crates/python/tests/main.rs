//! Puts the module that cargo has built into a copy of the Python package, and runs the package's tests on that.

#[path = "../../../tests/pytest.rs"]
mod pytest;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::{env, fs, path::Path};

#[test]
fn the_python_package_works() {
    let (here, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let package = folder.path().join("lowbeam");
    fs::create_dir(&package).unwrap();
    for file in fs::read_dir(here.join("../../python/lowbeam")).unwrap().map(|entry| entry.unwrap().path()) {
        if file.is_file() {
            fs::copy(&file, package.join(file.file_name().unwrap())).unwrap();
        }
    }
    let built = env::current_exe().unwrap().with_file_name(format!("{DLL_PREFIX}lowbeam_native{DLL_SUFFIX}"));
    fs::copy(built, package.join(if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" })).unwrap();
    pytest::run(&here.join("tests/package"), ("PYTHONPATH", folder.path()));
}
