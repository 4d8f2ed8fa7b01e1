//! What the tests share: commands, fixtures, assertions and temporary folders.

use crate::skip;
use half::bf16;
use serde_json::{Map, Value};
use std::{
    ffi::OsStr,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
};
use tempfile::TempDir;

/// `lowbeam SUBCOMMAND MODEL ARGS…`, with no input, no GPU and no way to a hub.
pub fn lowbeam(subcommand: &str, model: impl AsRef<OsStr>, args: &[&str]) -> Command {
    let mut command = bare(subcommand);
    command.arg(model).args(args);
    command
}

/// `lowbeam SUBCOMMAND`, in the same environment.
pub fn bare(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowbeam"));
    command.arg(subcommand).env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "-1").stdin(Stdio::null());
    // The tests must not see the models that Ollama has on this machine.
    command.env("OLLAMA_MODELS", fixture("no such folder"));
    // lavapipe is slow to compile. It keeps its usual cache even where a test gives lowbeam an empty one.
    command.envs(std::env::home_dir().map(|home| ("MESA_SHADER_CACHE_DIR", home.join(".cache"))));
    command
}

/// Whether there is a wgpu adapter. If there is none, it reports the test as skipped.
pub fn has_wgpu() -> bool {
    let found = bare("devices").succeeds().stdout.contains("wgpu:0");
    if !found {
        skip::for_tool("there is no wgpu adapter");
    }
    found
}

/// What a command wrote.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// Ways to run a command to its end.
pub trait Expect {
    /// Asserts that it succeeds.
    fn succeeds(&mut self) -> Printed;
    /// Asserts that it fails with this exit code and no output, and returns its one line of error.
    fn fails(&mut self, code: i32) -> String;
    /// Runs it with these bytes piped to its stdin, whatever comes of it.
    fn with_input(&mut self, input: &[u8]) -> Output;

    /// Asserts that it succeeds, and parses its stdout.
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }
}

impl Expect for Command {
    fn succeeds(&mut self) -> Printed {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{self:?}: {}", text(&output.stderr));
        Printed { stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    fn fails(&mut self, code: i32) -> String {
        let output = self.output().unwrap();
        let stderr = text(&output.stderr);
        assert_eq!((output.status.code(), text(&output.stdout).as_str()), (Some(code), ""), "{self:?}: {stderr}");
        let lines: Vec<_> = stderr.lines().skip_while(|line| !line.starts_with("error: ")).collect();
        // Usage errors go on with a hint.
        assert!(lines.len() == 1 || code == 2 && !lines.is_empty(), "{self:?}: {stderr}");
        lines[0].to_owned()
    }

    fn with_input(&mut self, input: &[u8]) -> Output {
        let mut child = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // It may refuse the input before it has read all of it.
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap()
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "expected {parts:?} in: {text}");
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// The entries of a folder, sorted.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// The bytes of every file in a folder, to show that none has changed.
#[cfg(unix)]
pub fn contents_of(folder: &Path) -> Vec<Vec<u8>> {
    files_in(folder).iter().map(|file| fs::read(file).unwrap()).collect()
}

/// Sends a signal, such as `TERM`, to a child process.
#[cfg(unix)]
pub fn send_signal(signal: &str, child: &std::process::Child) {
    Command::new("kill").args(["-s", signal, &child.id().to_string()]).succeeds();
}

/// A path as an argument for a command.
pub fn path_text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_str().unwrap().to_owned()
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// `lowbeam logits` on the prompt of a record, which is the JSON of a fixture's expected results.
pub fn logits(model: impl AsRef<OsStr>, record: &Value, args: &[&str]) -> Command {
    let ids: Vec<_> = numbers(&record["input_ids"]).iter().map(f64::to_string).collect();
    lowbeam("logits", model, &[&["--ids", &ids.join(",")], args].concat())
}

/// The RMS error of the last logits, over the standard deviation of the expected ones.
pub fn relative_error(got: &Value, expected: &Value) -> f64 {
    let got = numbers(&got["last_logits"]);
    let expected = numbers(&expected["last_logits"]);
    assert_eq!(got.len(), expected.len());
    let mean = expected.iter().sum::<f64>() / expected.len() as f64;
    let error: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|x| (x - mean).powi(2)).sum::<f64>()).sqrt()
}

/// Asserts that the list of numbers under `key` is within 0.001 of the record's, number by number.
#[track_caller]
pub fn assert_numbers_match(got: &Value, record: &Value, key: &str, label: &str) {
    let got = numbers(&got[key]);
    let expected = numbers(&record[key]);
    assert_eq!(got.len(), expected.len(), "{label}: {key}");
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= 1e-3, "{label}: {key}[{index}] is {got}, not {expected}");
    }
}

/// A `.safetensors` file, taken apart to be changed.
pub struct Safetensors {
    /// Each tensor's `dtype`, `shape` and `data_offsets`, by name.
    pub header: Map<String, Value>,
    pub data: Vec<u8>,
}

impl Safetensors {
    pub fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let (header_len, rest) = bytes.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*header_len) as usize);
        Self { header: serde_json::from_slice(header).unwrap(), data: data.to_vec() }
    }

    pub fn write(&self, path: &Path) {
        let mut header = serde_json::to_vec(&self.header).unwrap();
        // Spaces keep the data aligned, as in the files that transformers writes.
        header.resize(header.len().next_multiple_of(8), b' ');
        fs::write(path, [&(header.len() as u64).to_le_bytes()[..], &header, &self.data].concat()).unwrap();
    }
}

/// A temporary folder, usually with a copy of a fixture to change.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A copy of the Hugging Face folder of this family's fixture.
    pub fn with_checkpoint(family: &str) -> Self {
        Self::with_copy_of(&fixture("hf").join(family))
    }

    pub fn with_copy_of(folder: &Path) -> Self {
        let scratch = Self::new();
        for file in files_in(folder) {
            fs::write(scratch.path().join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
        }
        scratch
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Writes a file, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path().join(name);
        fs::write(&path, content).unwrap();
        path_text(path)
    }

    /// Decompresses a CMF fixture into the folder, and returns its path.
    pub fn unpack(&self, name: &str) -> PathBuf {
        self.unpack_from(&fixture("cmf"), name)
    }

    /// Decompresses `NAME.cmf.gz` or all its shards, and returns the first file.
    pub fn unpack_from(&self, folder: &Path, name: &str) -> PathBuf {
        let mut unpacked = Vec::new();
        for packed in files_in(folder) {
            let Some(file_name) = packed.file_name().unwrap().to_str().unwrap().strip_suffix(".gz") else { continue };
            let Some(ending) = file_name.strip_prefix(name) else { continue };
            if ending == ".cmf" || ending.starts_with("-000") {
                let path = self.path().join(file_name);
                let mut source = flate2::read::GzDecoder::new(fs::File::open(&packed).unwrap());
                io::copy(&mut source, &mut fs::File::create(&path).unwrap()).unwrap();
                unpacked.push(path);
            }
        }
        unpacked.into_iter().min().unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = read_json(&self.path().join(name));
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// Changes each bf16 weight, given with its index, of the tensors whose names end so.
    pub fn edit_weights(&self, ending: &str, edit: impl Fn(usize, f32) -> f32) {
        let path = self.path().join("model.safetensors");
        let mut file = Safetensors::read(&path);
        let tensors: Vec<_> = file.header.iter().filter(|(name, _)| name.ends_with(ending)).collect();
        assert!(!tensors.is_empty(), "no {ending}");
        for (_, tensor) in tensors {
            let offsets = numbers(&tensor["data_offsets"]);
            let (weights, _) = file.data[offsets[0] as usize..offsets[1] as usize].as_chunks_mut();
            for (index, weight) in weights.iter_mut().enumerate() {
                *weight = bf16::from_f32(edit(index, bf16::from_le_bytes(*weight).to_f32())).to_le_bytes();
            }
        }
        file.write(&path);
    }
}
