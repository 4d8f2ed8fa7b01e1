//! Runs a crate's tests in Python, after installing their `requirements.txt`. Several crates' tests include this file.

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

/// `tests` is a folder within a crate's `tests`.
pub fn run(tests: &Path, (variable, value): (&str, &Path)) {
    // Straight to stderr, which the test harness does not hide.
    let Some(python) = python(tests) else {
        let _ = writeln!(io::stderr(), "SKIPPED {}: no Python could install its requirements.txt", tests.display());
        return;
    };
    let mut pytest = Command::new(python);
    pytest.args(["-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"]).arg(tests);
    let output = pytest.env(variable, value).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    for line in report.lines().filter(|line| line.starts_with("SKIPPED")) {
        let _ = writeln!(io::stderr(), "{line}");
    }
}
