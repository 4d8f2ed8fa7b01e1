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

thread_local!(static LARGEST_ALLOCATION: Cell<usize> = const { Cell::new(0) });

/// Records each thread's largest request.
struct WatchingAllocator;

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for WatchingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.set(LARGEST_ALLOCATION.get().max(layout.size()));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: WatchingAllocator = WatchingAllocator;

const WEB_PAGE: &str = "\n<!DOCTYPE html>\n<html><style>a { color: red }</style></html>";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n";

#[test]
fn things_that_are_not_models_are_named() {
    let gzip = fs::read(fixture("cmf/qwen3-q1.cmf.gz")).unwrap();
    for (bytes, words) in [
        (WEB_PAGE.as_bytes(), ["HTML page", "/resolve/"]),
        (LFS_POINTER.as_bytes(), ["Git LFS pointer", "git lfs pull"]),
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
fn failed_downloads_beside_the_weights_are_named() {
    for name in
        ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    {
        let folder = Folder::with_hf("llama");
        for (text, words) in [(WEB_PAGE, "HTML page"), (LFS_POINTER, "Git LFS pointer"), ("", "empty")] {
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

/// Opens a file, and decodes the first and the last row of every tensor.
fn read_ends(path: &Path) -> lowbeam_format::Result<()> {
    for tensor in Checkpoint::open(path)?.tensors.values() {
        let matrix = tensor.matrix()?.open()?;
        for row in [0, matrix.rows() - 1] {
            matrix.decode_row(row, &mut vec![0.0; matrix.cols()]);
        }
    }
    Ok(())
}

/// Reads a file that may be damaged. Either way no allocation may exceed the file or 1 MiB, and an error is one line.
fn load(path: &Path) -> Result<(), String> {
    LARGEST_ALLOCATION.set(0);
    let result = read_ends(path).map_err(|error| error.to_string());
    let largest = LARGEST_ALLOCATION.get();
    let file_len = path.metadata().unwrap().len() as usize;
    assert!(largest <= file_len.max(1 << 20), "{largest} bytes allocated; {result:?}");
    result.inspect_err(|message| assert_one_line(message))
}

/// Overwrites random places in `headers`, one at a time, and then cuts the file ever shorter.
fn sweep(folder: &Folder, name: &str, intact: &[u8], headers: &[Range<usize>]) {
    let path = folder.write(name, intact);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut file = OpenOptions::new().write(true).open(&path).unwrap();
    let mut overwrite = |offset: usize, bytes: &[u8]| {
        file.seek(SeekFrom::Start(offset as u64)).unwrap();
        file.write_all(bytes).unwrap();
    };
    let mut refused = 0;
    for round in 0..1500 {
        let offset = rng.usize(headers[round % headers.len()].clone());
        let patch = match rng.u8(..4) {
            0 => vec![intact[offset] ^ (1 << rng.u8(..8))],
            1 => vec![rng.choice(*b"\0\n\x1b\xff9-\"").unwrap()],
            2 => vec![rng.choice([0, 255]).unwrap(); rng.usize(2..=8)],
            _ => (1u64 << rng.u8(..64)).to_le_bytes().into(),
        };
        overwrite(offset, &patch);
        if load(&path).is_err() {
            refused += 1;
        }
        overwrite(offset, &intact[offset..offset + patch.len()]);
    }
    assert!(refused > 500, "only {refused} were refused");
    load(&path).unwrap();

    let mut lengths: Vec<usize> = (0..140).chain([intact.len() - 1]).collect();
    for round in 0..200 {
        lengths.push(rng.usize(..intact.len()));
        lengths.push(rng.usize(headers[round % headers.len()].clone()));
    }
    lengths.sort();
    for &len in lengths.iter().rev() {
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
