//! Runs the server's tests, which are in Python because the official clients are: see `tests/serve`.

use std::{
    env,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

fn python_in(environment: &Path) -> PathBuf {
    environment.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" })
}

fn succeeds(command: &mut Command) -> bool {
    command.stdin(Stdio::null()).output().is_ok_and(|output| output.status.success())
}

/// The active environment if it has the packages, or else the repository's `.venv`, which gets them.
fn python(tests: &Path) -> Option<PathBuf> {
    let requirements = tests.join("requirements.txt");
    let install = |python: &Path, flags: &[&str]| {
        let pip = ["-m", "pip", "install", "--disable-pip-version-check", "--retries", "1"];
        succeeds(Command::new(python).args(pip).args(flags).arg("-r").arg(&requirements))
    };
    let active = env::var_os("VIRTUAL_ENV").map(|environment| python_in(Path::new(&environment)));
    if let Some(python) = active.filter(|python| install(python, &["--no-index", "--dry-run"])) {
        return Some(python);
    }
    let own = tests.ancestors().nth(4)?.join(".venv");
    let create = |python| succeeds(Command::new(python).args(["-m", "venv"]).arg(&own));
    let python = python_in(&own);
    ((python.exists() || create("python3") || create("python")) && install(&python, &[])).then_some(python)
}

#[test]
fn the_official_clients_work_against_the_server() {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/serve");
    // Straight to stderr, which the test harness does not hide.
    let Some(python) = python(&tests) else {
        let _ = writeln!(io::stderr(), "SKIPPED the server's tests: no Python could install their requirements.txt");
        return;
    };
    let mut pytest = Command::new(python);
    pytest.args(["-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"]).arg(&tests);
    let output = pytest.env("LOWBEAM_BINARY", env!("CARGO_BIN_EXE_lowbeam")).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    for line in report.lines().filter(|line| line.starts_with("SKIPPED")) {
        let _ = writeln!(io::stderr(), "{line}");
    }
}
