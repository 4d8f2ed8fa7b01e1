//! Runs a crate's tests in Python, after installing their `requirements.txt`. Several crates' tests include this file.

use std::{
    env,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// How many levels `crates/CRATE/tests/FOLDER` lies below the repository's root.
const TESTS_DEPTH: usize = 4;

/// Runs pytest on `tests`, a folder within a crate's `tests`, with one environment variable set.
///
/// If the requirements cannot be installed, the tests are skipped. With `CI=true` that is a failure, since `.ci/run`
/// installs them.
pub fn run(tests: &Path, (variable, value): (&str, &Path)) {
    let Some(python) = python_with_requirements(tests) else {
        let cause = format!("{}: no Python could install its requirements.txt", tests.display());
        let is_ci = env::var("CI").is_ok_and(|value| value == "true");
        assert!(!is_ci, "{cause}, and with CI=true these tests may not be skipped");
        print_uncaptured(&format!("SKIPPED {cause}"));
        return;
    };
    let mut pytest = Command::new(python);
    // The summary lists failures, errors and skips.
    pytest.args(["-m", "pytest", "-q", "-rfEs", "-p", "no:cacheprovider"]).arg(tests);
    let output = pytest.env(variable, value).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    for line in report.lines().filter(|line| line.starts_with("SKIPPED")) {
        print_uncaptured(line);
    }
}

/// The test harness hides what `eprintln!` prints in a test that passes, but not what is written to stderr itself.
fn print_uncaptured(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// The Python of the active environment if that has the packages, or else that of the repository's `.venv`, which is
/// given them.
fn python_with_requirements(tests: &Path) -> Option<PathBuf> {
    let requirements = tests.join("requirements.txt");
    let pip_install = |python: &Path, flags: &[&str]| {
        let pip = ["-m", "pip", "install", "--disable-pip-version-check", "--retries", "1"];
        succeeds(Command::new(python).args(pip).args(flags).arg("-r").arg(&requirements))
    };
    if let Some(active_environment) = env::var_os("VIRTUAL_ENV") {
        let python = python_in(Path::new(&active_environment));
        // With these flags, pip only checks that everything is installed.
        if pip_install(&python, &["--no-index", "--dry-run"]) {
            return Some(python);
        }
    }
    let environment = tests.ancestors().nth(TESTS_DEPTH)?.join(".venv");
    let python = python_in(&environment);
    let create_with = |system_python| succeeds(Command::new(system_python).args(["-m", "venv"]).arg(&environment));
    let exists = python.exists() || create_with("python3") || create_with("python");
    (exists && pip_install(&python, &[])).then_some(python)
}

fn python_in(environment: &Path) -> PathBuf {
    environment.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" })
}

fn succeeds(command: &mut Command) -> bool {
    command.stdin(Stdio::null()).output().is_ok_and(|output| output.status.success())
}
