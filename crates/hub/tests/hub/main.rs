//! Tests of the hub crate, against a mock hub on the loopback interface. This file has what they share.

mod cache;
mod download;
mod mock;
mod names;
mod ollama;
mod preview;
mod remove;
mod towers;

use std::{fs, path::PathBuf, time::Duration};

use lowbeam_hub::{Hub, HubName, Options, Result};
use mock::{Mock, State};

const COMMIT: &str = "1111111111111111111111111111111111111111";
const WEIGHTS: &str = "model.safetensors";
/// The files of a minimal safetensors model.
const MODEL_FILES: [&str; 3] = ["config.json", "tokenizer.json", WEIGHTS];
/// The length of every file.
const FILE_BYTES: usize = 40_000;

/// A mock hub that holds `owner/name`, and an empty cache.
struct Setup {
    mock: Mock,
    options: Options,
    folder: tempfile::TempDir,
}

impl Setup {
    fn new(files: &[&str]) -> Self {
        let files = files.iter().map(|&file| (file.into(), content(file))).collect();
        let mock = Mock::start(State { commit: COMMIT.into(), files, redirects: true, ..State::default() });
        let folder = tempfile::tempdir().unwrap();
        let options =
            Options { retry_pause: Duration::ZERO, ..Options::new(&mock.endpoint, folder.path().join("hub")) };
        Self { mock, options, folder }
    }

    fn hub(&self) -> Hub {
        Hub::new(self.options.clone())
    }

    /// Fetches `owner/name` with this ending, such as `:Q4_0` or `@v1`.
    fn fetch(&self, ending: &str) -> Result<PathBuf> {
        self.hub().fetch(&name(ending), &mut |_| {})
    }

    fn fetch_offline(&self, ending: &str) -> Result<PathBuf> {
        Hub::new(Options { offline: true, ..self.options.clone() }).fetch(&name(ending), &mut |_| {})
    }

    fn cached_names(&self) -> Vec<String> {
        self.hub().list().unwrap().into_iter().map(|cached| cached.name).collect()
    }

    /// A path in the repository's part of the cache.
    fn path(&self, path: &str) -> PathBuf {
        self.options.cache.join("models--owner--name").join(path)
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }
}

fn name(ending: &str) -> HubName {
    HubName::parse(&format!("owner/name{ending}")).unwrap()
}

/// The bytes that the mock hub has for a file. They differ from file to file.
fn content(file: &str) -> Vec<u8> {
    (0..).flat_map(|count| format!("{file} {count}").into_bytes()).take(FILE_BYTES).collect()
}

/// The path of that content's blob, for [`Setup::path`].
fn blob_path(file: &str) -> String {
    format!("blobs/{}", mock::hash(file, &content(file)))
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no error about {words}")).to_string();
    assert!(message.contains(words) && !message.contains('\n'), "{message:?} does not say {words:?} in one line");
}
