//! The readers on other programs' files, and on every kind of wrong file.

mod cmf;
mod cmf_writer;
mod damage;
mod fixtures;
mod gguf;
mod hugging_face;
mod quantized;

use lowbeam_format::Checkpoint;
use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// The decompressed bytes of a CMF fixture.
fn cmf_bytes(stem: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    let file = fs::File::open(fixture(&format!("cmf/{stem}.cmf.gz"))).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    bytes
}

/// A temporary folder for a model's files.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Folder(TempDir::new().unwrap())
    }

    /// Starts with a copy of a Hugging Face fixture.
    fn with_hf(family: &str) -> Self {
        let folder = Folder::new();
        for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
            folder.write(name, fs::read(fixture("hf").join(family).join(name)).unwrap());
        }
        folder
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.path().join(name)).unwrap();
    }

    fn open(&self) -> Checkpoint {
        Checkpoint::open(self.path()).unwrap()
    }
}

#[track_caller]
fn assert_one_line(message: &str) {
    assert!(!message.contains(char::is_control) && message.len() < 3000, "{message:?}");
}

/// Opening must fail with one line that has all of these words.
#[track_caller]
fn assert_refused(path: &Path, words: &[&str]) {
    let Err(error) = Checkpoint::open(path) else { panic!("{path:?} opened, but should give {words:?}") };
    assert_one_line(&error.to_string());
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}, but expected {words:?}");
}

#[track_caller]
fn assert_same_tensors(a: &Checkpoint, b: &Checkpoint) {
    assert!(a.tensors.keys().eq(b.tensors.keys()));
    for (a, b) in a.tensors.values().zip(b.tensors.values()) {
        assert!(a.shape() == b.shape() && a.codec() == b.codec() && a.to_bytes().unwrap() == b.to_bytes().unwrap());
    }
}
