//! What is not a model, or no longer one, gives one line: no panic and no large allocation.

use crate::{Folder, assert_one_line, assert_refused, cmf, cmf_bytes, fixture};
use lowbeam_format::Checkpoint;
use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs::{self, OpenOptions},
    io::{Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
};

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

/// Records each thread's largest request.
struct Watching;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

const PAGE: &str = "\n<!DOCTYPE html>\n<html><style>a { color: red }</style></html>";
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n";

#[test]
fn things_that_are_not_models_are_named() {
    let gzip = fs::read(fixture("cmf/qwen3-q1.cmf.gz")).unwrap();
    for (bytes, words) in [
        (PAGE.as_bytes(), ["HTML page", "/resolve/"]),
        (POINTER.as_bytes(), ["Git LFS pointer", "git lfs pull"]),
        (b"", ["empty", "download"]),
        (&gzip, ["gzip", "gunzip"]),
        (b"PK\x03\x04\0\0\x08\x08\0\0", ["PyTorch", "safetensors"]),
        (b"{\"error\": \"Entry not found\"}", ["JSON", "download"]),
        (b"Entry not found", ["not a GGUF, CMF or safetensors file", "download"]),
    ] {
        for name in ["m.gguf", "m.cmf", "model.safetensors"] {
            let folder = Folder::new();
            assert_refused(&folder.write(name, bytes), &[name, words[0], words[1]]);
            assert_refused(folder.path(), &[name, words[0], words[1]]);
        }
    }
    assert_refused(Path::new("no-such-model"), &["no-such-model: no such file"]);
}

#[test]
fn so_are_the_files_beside_the_weights() {
    for name in
        ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    {
        let folder = Folder::with_hf("llama");
        for (text, words) in [(PAGE, "HTML page"), (POINTER, "Git LFS pointer"), ("", "empty")] {
            folder.write(name, text);
            assert_refused(folder.path(), &[name, words]);
        }
    }
}

#[cfg(unix)]
#[test]
fn odd_paths_are_refused_in_one_line() {
    let folder = Folder::with_hf("llama");
    assert_refused(&folder.write("a\nb.gguf", ""), &["a\\nb.gguf"]);
    std::os::unix::fs::symlink("gone", folder.path().join("generation_config.json")).unwrap();
    assert_refused(folder.path(), &["generation_config.json: no such file"]);
    folder.remove("config.json");
    fs::create_dir(folder.path().join("config.json")).unwrap();
    assert_refused(folder.path(), &["config.json: this is not a regular file"]);
}

/// Opens a file and reads the ends of every tensor.
fn load(path: &Path) -> Result<(), String> {
    LARGEST.set(0);
    let read = |checkpoint: Checkpoint| {
        checkpoint.tensors.values().try_for_each(|tensor| {
            let open = tensor.matrix()?.open()?;
            [0, open.rows() - 1].into_iter().for_each(|row| open.decode_row(row, &mut vec![0.0; open.cols()]));
            Ok::<_, lowbeam_codec::Error>(())
        })
    };
    let result = Checkpoint::open(path)
        .map_err(|error| error.to_string())
        .and_then(|found| read(found).map_err(|error| error.to_string()));
    let (largest, file_len) = (LARGEST.get(), path.metadata().unwrap().len() as usize);
    assert!(largest <= file_len.max(1 << 20), "{largest} bytes allocated; {result:?}");
    result.inspect_err(|message| assert_one_line(message))
}

/// Overwrites places in `headers` and restores them, and then cuts the file ever shorter.
fn sweep(folder: &Folder, name: &str, sound: &[u8], headers: &[Range<usize>]) {
    let (path, mut rng) = (folder.write(name, sound), fastrand::Rng::with_seed(1));
    let mut file = OpenOptions::new().write(true).open(&path).unwrap();
    let mut put = |at: usize, bytes: &[u8]| file.seek(SeekFrom::Start(at as u64)).and_then(|_| file.write_all(bytes));
    let mut refused = 0;
    for round in 0..1500 {
        let at = rng.usize(headers[round % headers.len()].clone());
        let patch = match rng.u8(..4) {
            0 => vec![sound[at] ^ (1 << rng.u8(..8))],
            1 => vec![rng.choice(*b"\0\n\x1b\xff9-\"").unwrap()],
            2 => vec![rng.choice([0, 255]).unwrap(); rng.usize(2..=8)],
            _ => (1u64 << rng.u8(..64)).to_le_bytes().into(),
        };
        put(at, &patch).unwrap();
        refused += usize::from(load(&path).is_err());
        put(at, &sound[at..at + patch.len()]).unwrap();
    }
    assert!(refused > 500, "only {refused} were refused");
    load(&path).unwrap();

    let mut cuts: Vec<usize> = (0..140).chain([sound.len() - 1]).collect();
    cuts.extend((0..200).flat_map(|i| [rng.usize(..sound.len()), rng.usize(headers[i % headers.len()].clone())]));
    cuts.sort();
    for &len in cuts.iter().rev() {
        file.set_len(len as u64).unwrap();
        assert!(load(&path).is_err(), "{name} opened with {len} bytes");
    }
}

#[test]
fn damaged_gguf_files() {
    let bytes = fs::read(fixture("gguf/llama-Q4_0.gguf")).unwrap();
    let tensors = Checkpoint::open(&fixture("gguf/llama-Q4_0.gguf")).unwrap().tensors;
    let data = bytes.len() - tensors.values().map(|tensor| tensor.payload_len()).sum::<usize>();
    sweep(&Folder::new(), "m.gguf", &bytes, &[0..64, 0..data, data - 1500..data]);
}

#[test]
fn damaged_safetensors_files() {
    let bytes = fs::read(fixture("hf/llama/model.safetensors")).unwrap();
    let header = 8..8 + usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    sweep(&Folder::with_hf("llama"), "model.safetensors", &bytes, &[0..16, header.clone(), header]);
}

#[test]
fn damaged_cmf_files() {
    for stem in ["qwen3-vbit", "qwen3-appended"] {
        let mut bytes = cmf_bytes(stem);
        // With these hashes, no damage would reach the parsers.
        bytes[cmf::HASHES].fill(0);
        let headers = [0..128, cmf::section(&bytes, cmf::HEADER), cmf::section(&bytes, cmf::DIRECTORY)];
        sweep(&Folder::new(), "m.cmf", &bytes, &headers.map(|range| range.start..range.end - 8));
    }
}
