use half::bf16;
use serde_json::Value;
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

pub fn bare(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowbeam"));
    command.arg(subcommand).env("HF_HUB_OFFLINE", "1").env("CUDA_VISIBLE_DEVICES", "-1").stdin(Stdio::null());
    command
}

/// Says so if there is none, past the test harness's capture.
pub fn has_wgpu() -> bool {
    let found = bare("devices").succeeds().0.contains("wgpu:0");
    if !found {
        let _ = writeln!(io::stderr(), "skipped: there is no wgpu adapter");
    }
    found
}

pub trait Expect {
    /// Stdout and stderr of a success.
    fn succeeds(&mut self) -> (String, String);
    /// The one line of error of a failure with this exit code.
    fn fails(&mut self, code: i32) -> String;
    fn with_input(&mut self, input: &[u8]) -> Output;

    fn json(&mut self) -> Value {
        serde_json::from_str(&self.succeeds().0).unwrap()
    }
}

impl Expect for Command {
    fn succeeds(&mut self) -> (String, String) {
        let output = self.output().unwrap();
        assert!(output.status.success(), "{self:?}: {}", text(&output.stderr));
        (text(&output.stdout), text(&output.stderr))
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

pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|number| number.as_f64().unwrap()).collect()
}

/// `lowbeam logits` on a record's prompt.
pub fn logits(model: impl AsRef<OsStr>, record: &Value, args: &[&str]) -> Command {
    let ids: Vec<_> = numbers(&record["input_ids"]).iter().map(f64::to_string).collect();
    lowbeam("logits", model, &[&["--ids", &ids.join(",")], args].concat())
}

/// The RMS error of the last logits, over the standard deviation of the expected ones.
pub fn relative_error(got: &Value, expected: &Value) -> f64 {
    let (got, expected) = (numbers(&got["last_logits"]), numbers(&expected["last_logits"]));
    assert_eq!(got.len(), expected.len());
    let mean = expected.iter().sum::<f64>() / expected.len() as f64;
    let error: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|x| (x - mean).powi(2)).sum::<f64>()).sqrt()
}

/// A temporary folder, usually with a copy of a fixture to change.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with_checkpoint(family: &str) -> Self {
        let scratch = Self::new();
        for file in files_in(&fixture("hf").join(family)) {
            fs::write(scratch.path().join(file.file_name().unwrap()), fs::read(&file).unwrap()).unwrap();
        }
        scratch
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path().join(name);
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn unpack(&self, name: &str) -> PathBuf {
        self.unpack_from(&fixture("cmf"), name)
    }

    /// Decompresses `NAME.cmf.gz` or all its shards, and returns the first file.
    pub fn unpack_from(&self, folder: &Path, name: &str) -> PathBuf {
        let unpack = |packed: PathBuf| {
            let file = packed.file_name()?.to_str()?.strip_suffix(".gz")?;
            let rest = file.strip_prefix(name)?;
            (rest == ".cmf" || rest.starts_with("-000")).then(|| {
                let mut source = flate2::read::GzDecoder::new(fs::File::open(&packed).unwrap());
                io::copy(&mut source, &mut fs::File::create(self.path().join(file)).unwrap()).unwrap();
                self.path().join(file)
            })
        };
        files_in(folder).into_iter().filter_map(unpack).min().unwrap()
    }

    pub fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = read_json(&self.path().join(name));
        edit(&mut json);
        self.write(name, json.to_string());
    }

    /// Changes each bf16 weight, given with its index, of the tensors whose names end so.
    pub fn edit_weights(&self, ending: &str, edit: impl Fn(usize, f32) -> f32) {
        let mut bytes = fs::read(self.path().join("model.safetensors")).unwrap();
        let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        let header: serde_json::Map<_, _> = serde_json::from_slice(&bytes[8..start]).unwrap();
        let tensors: Vec<_> = header.iter().filter(|(name, _)| name.ends_with(ending)).collect();
        assert!(!tensors.is_empty(), "no {ending}");
        for (_, tensor) in tensors {
            let range = numbers(&tensor["data_offsets"]);
            let data = &mut bytes[start + range[0] as usize..start + range[1] as usize];
            for (index, weight) in data.as_chunks_mut().0.iter_mut().enumerate() {
                *weight = bf16::from_f32(edit(index, bf16::from_le_bytes(*weight).to_f32())).to_le_bytes();
            }
        }
        self.write("model.safetensors", bytes);
    }
}
