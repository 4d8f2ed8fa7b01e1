//! Runs the server's tests, which are in Python because the official clients are: see `tests/serve`.

#[path = "../../../../tests/pytest.rs"]
mod pytest;

use std::path::Path;

#[test]
fn the_official_clients_work_against_the_server() {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/serve");
    pytest::run(&tests, ("LOWBEAM_BINARY", env!("CARGO_BIN_EXE_lowbeam").as_ref()));
}
