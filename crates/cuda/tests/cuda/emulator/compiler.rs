//! Compiles kernels with the system's C++ compiler, loads them into this process, and launches them.

use super::ptx::replace_asm;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use lowbeam_gpu::kernel::Source;
use lowbeam_plan::{Error, Result};
use std::ffi::{CStr, c_char};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

const HEADERS: [&str; 4] =
    [include_str!("block.h"), include_str!("tensor_cores.h"), include_str!("intrinsics.h"), include_str!("ptx.h")];
const RUNTIME: [&str; 2] = [include_str!("block.cpp"), include_str!("tensor_cores.cpp")];

const OPTIONS: &str = "-std=c++17 -shared -fPIC -pipe -w -Wno-narrowing -fno-strict-aliasing -ffp-contract=off";
/// A kernel runs for less time than optimising it would take. It stops the process at a misaligned access, which a GPU
/// does not allow, and at a shift by more than a word, which a GPU computes differently.
const KERNEL_OPTIONS: &str =
    "-O0 -fvisibility=hidden -fno-exceptions -fsanitize=alignment,shift-exponent -fno-sanitize-recover=all";

/// Copies the arguments, which the host has not aligned, and calls the kernel.
const ENTRY: &str = r#"
extern "C" __attribute__((visibility("default"))) void entry(const void* bytes) {
    Args args;
    __builtin_memcpy(&args, bytes, sizeof(args));
    main_kernel(args);
}
"#;

type Entry = unsafe extern "C" fn(args: *const u8);
type LaunchFunction = unsafe extern "C" fn(Entry, *const u8, &[u32; 3], u32, u32) -> *const c_char;

/// The library that runs blocks. Its state is global, so a process has one, which runs one launch at a time.
pub struct Runtime(Mutex<Library>);

pub struct Kernel(Library);

impl Runtime {
    /// Whether there is a C++ compiler with all that the emulator needs.
    pub fn can_be_built() -> bool {
        let probe = "float widen(short x) { return __builtin_bit_cast(_Float16, x); }";
        build("probe", probe.into(), KERNEL_OPTIONS).is_ok()
    }

    pub fn new() -> Result<Self> {
        let path = build("runtime", with_headers(&HEADERS[..2], &RUNTIME), "-O2 -fno-semantic-interposition")?;
        // SAFETY: the library is this folder's code. The kernels find its symbols because it is global.
        let library = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL) }.map_err(error)?;
        Ok(Self(Mutex::new(library)))
    }

    pub fn compile(&self, source: &Source) -> Result<Kernel> {
        let text = with_headers(&HEADERS, &[]) + &replace_asm(&source.text) + ENTRY;
        let path = build(source.name, text, KERNEL_OPTIONS)?;
        // SAFETY: loading a kernel runs none of its code.
        Ok(Kernel(unsafe { Library::open(Some(&path), RTLD_NOW) }.map_err(error)?))
    }

    /// # Safety
    ///
    /// `args` must be the kernel's, and every address in them that of memory which the kernel may use.
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        args: &[u8],
        grid: [usize; 3],
        threads: usize,
        shared_bytes: usize,
    ) -> Result<()> {
        let runtime = self.0.lock().unwrap();
        let grid = grid.map(|blocks| blocks as u32);
        // SAFETY: the types are those of `ENTRY` and of `block.cpp`, whose messages are string literals.
        unsafe {
            let entry = kernel.0.get::<Entry>("entry").map_err(error)?;
            let launch = runtime.get::<LaunchFunction>("launch").map_err(error)?;
            let failure = launch(*entry, args.as_ptr(), &grid, threads as u32, shared_bytes as u32);
            if failure.is_null() { Ok(()) } else { Err(error(CStr::from_ptr(failure).to_string_lossy())) }
        }
    }
}

fn error(cause: impl ToString) -> Error {
    Error::new(cause.to_string())
}

/// Joins some of this folder's files into one text, which then needs no other of them.
fn with_headers(headers: &[&str], files: &[&str]) -> String {
    let lines = headers.iter().chain(files).flat_map(|file| file.split_inclusive('\n'));
    lines.filter(|line| !line.starts_with("#include \"")).collect()
}

/// Compiles a text to a shared library, unless an earlier run has left one for the same text and options.
fn build(name: &'static str, text: String, options: &str) -> Result<PathBuf> {
    let source = Source { name, text: format!("// {OPTIONS} {options}\n{text}") };
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-emulator");
    let library = folder.join(format!("{name}-{}.so", source.digest()));
    if library.exists() {
        return Ok(library);
    }
    fs::create_dir_all(&folder).map_err(error)?;
    let workspace = tempfile::tempdir_in(&folder).map_err(error)?;
    fs::write(workspace.path().join("source.cpp"), &source.text).map_err(error)?;
    let mut command = Command::new("c++");
    command.current_dir(&workspace).args(OPTIONS.split(' ')).args(options.split(' ')).arg("source.cpp");
    let output = command.output().map_err(error)?;
    if !output.status.success() {
        return Err(error(format!("c++ cannot compile {name}: {}", String::from_utf8_lossy(&output.stderr))));
    }
    fs::rename(workspace.path().join("a.out"), &library).map_err(error)?;
    Ok(library)
}
