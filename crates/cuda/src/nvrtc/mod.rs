//! Compiles CUDA source to machine code with NVRTC, which does not come with the driver and so has to be found.

mod search;

use crate::report::dotted;
use libloading::Library;
use lowbeam_gpu::kernel::Source;
use lowbeam_plan::{Error, Result};
use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

/// The major versions of NVRTC that can compile the kernels, newest first.
const MAJOR_VERSIONS: [u32; 2] = [13, 12];

/// Calls a function of NVRTC, and gives `Some(())` if it exists and succeeded. Each argument has its C type after `=>`.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr => $type:ty),* $(,)?)) => {
        // SAFETY: the types are those of nvrtc.h, and each pointer is to live memory of the size that NVRTC asked for.
        unsafe {
            let function = $library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($function));
            function.is_ok_and(|function| function($($argument),*) == 0).then_some(())
        }
    };
}

pub struct Compiler {
    library: Library,
    /// NVRTC opens this library by name, which finds it only if it is already loaded or on the system's path.
    builtins: Option<Library>,
    /// The major and the minor version.
    pub version: (i32, i32),
    /// The library's file, or only its name if the system found it.
    pub path: PathBuf,
}

/// What NVRTC makes of a source.
pub struct Compiled {
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The compiler's warnings and remarks.
    pub log: String,
}

impl Compiler {
    /// Returns the first NVRTC that can compile for a compute capability, which is 90 for 9.0. It looks on the system's
    /// path, and then in CUDA toolkits, conda and pip. A driver runs no code from an NVRTC of a later major version
    /// than its own, so with `driver_major` those are passed over.
    pub fn find(capability: u32, driver_major: Option<u32>) -> Result<Self> {
        let mut majors = MAJOR_VERSIONS.to_vec();
        majors.retain(|&major| driver_major.is_none_or(|driver_major| major <= driver_major));
        let folders = search::library_folders();
        let mut rejections = BTreeSet::new();
        for &major in &majors {
            for compiler in folders.iter().filter_map(|folder| Self::open(folder, major)) {
                let Some(flaw) = compiler.flaw(capability) else { return Ok(compiler) };
                let (major, minor) = compiler.version;
                rejections.insert(format!("version {major}.{minor} ({}) {flaw}", compiler.path.display()));
            }
        }
        let package = if majors.first() == Some(&12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        if rejections.is_empty() {
            return Err(Error::new(format!(
                "the CUDA back end needs NVRTC, which was not found: \
                 run `pip install {package}`, or set CUDA_PATH to a toolkit"
            )));
        }
        Err(Error::new(format!(
            "no NVRTC here serves this GPU; {}: run `pip install --upgrade {package}`, or set CUDA_PATH to a newer \
             toolkit",
            Vec::from_iter(rejections).join("; ")
        )))
    }

    fn open(folder: &Path, major: u32) -> Option<Self> {
        // SAFETY: these are NVIDIA's libraries, from places that the user controls.
        let load = |path: &Path| unsafe { Library::new(path) }.ok();
        let path = folder.join(search::nvrtc_file_name(major));
        let library = load(&path)?;
        let mut version = (0, 0);
        call!(library, nvrtcVersion(&raw mut version.0 => *mut i32, &raw mut version.1 => *mut i32))?;
        let builtins = load(&folder.join(search::builtins_file_name(major, version.1)));
        Some(Self { library, builtins, version, path })
    }

    /// Why it cannot compile for a compute capability, as the end of a sentence.
    fn flaw(&self, capability: u32) -> Option<String> {
        if !self.supported_capabilities().is_some_and(|supported| supported.contains(&(capability as i32))) {
            return Some(format!("does not know compute capability {}", dotted(capability)));
        }
        // NVRTC may still find its built-ins somewhere else. Only compiling shows that, which takes a while.
        let empty = Source { name: "empty", text: String::new() };
        let lacks_builtins = self.builtins.is_none() && self.compile(&empty, &Self::options(capability)).is_err();
        lacks_builtins.then(|| "lacks its library of built-ins".to_owned())
    }

    fn supported_capabilities(&self) -> Option<Vec<i32>> {
        let mut count = 0;
        call!(self.library, nvrtcGetNumSupportedArchs(&raw mut count => *mut i32))?;
        let mut capabilities = vec![0; usize::try_from(count).ok()?];
        call!(self.library, nvrtcGetSupportedArchs(capabilities.as_mut_ptr() => *mut i32))?;
        Some(capabilities)
    }

    /// The options for a device of this compute capability, which is 90 for 9.0.
    pub fn options(capability: u32) -> Vec<String> {
        // Only `sm_90a` has `wgmma`.
        let suffix = if capability == 90 { "a" } else { "" };
        let architecture = format!("--gpu-architecture=sm_{capability}{suffix}");
        vec![architecture, "--std=c++17".into(), "--device-as-default-execution-space".into()]
    }

    pub fn compile(&self, source: &Source, options: &[String]) -> Result<Compiled> {
        let program = Program::new(&self.library, &source.text);
        let cubin = program.as_ref().and_then(|program| program.compile(options));
        let log = program.as_ref().and_then(Program::log).unwrap_or_default();
        let (major, minor) = self.version;
        let name = source.name;
        match cubin {
            Some(cubin) => Ok(Compiled { cubin, log }),
            None => Err(Error::new(format!(
                "NVRTC {major}.{minor} cannot compile the {name} kernel; a newer one may: {log}"
            ))),
        }
    }
}

/// An `nvrtcProgram`.
type RawProgram = *mut c_void;

/// One source within NVRTC, which is destroyed with this.
struct Program<'a> {
    library: &'a Library,
    raw: RawProgram,
}

impl<'a> Program<'a> {
    fn new(library: &'a Library, text: &str) -> Option<Self> {
        let text = CString::new(text).ok()?;
        let mut raw = null_mut();
        // The name is that of the generated lines before the first `#line`. There are no headers.
        call!(library, nvrtcCreateProgram(
            &raw mut raw => *mut RawProgram,
            text.as_ptr() => *const c_char,
            c"constants".as_ptr() => *const c_char,
            0 => i32,
            null() => *const c_void,
            null() => *const c_void,
        ))?;
        Some(Self { library, raw })
    }

    /// Returns the cubin.
    fn compile(&self, options: &[String]) -> Option<Vec<u8>> {
        let options: Vec<_> = options.iter().map(|option| CString::new(option.as_str()).ok()).collect::<Option<_>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        call!(self.library, nvrtcCompileProgram(
            self.raw => RawProgram,
            pointers.len() as i32 => i32,
            pointers.as_ptr() => *const *const c_char,
        ))?;
        let mut size = 0;
        call!(self.library, nvrtcGetCUBINSize(self.raw => RawProgram, &raw mut size => *mut usize))?;
        let mut cubin = vec![0; size];
        call!(self.library, nvrtcGetCUBIN(self.raw => RawProgram, cubin.as_mut_ptr() => *mut u8))?;
        Some(cubin)
    }

    fn log(&self) -> Option<String> {
        let mut size = 0;
        call!(self.library, nvrtcGetProgramLogSize(self.raw => RawProgram, &raw mut size => *mut usize))?;
        let mut log = vec![0; size];
        call!(self.library, nvrtcGetProgramLog(self.raw => RawProgram, log.as_mut_ptr() => *mut u8))?;
        Some(String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned())
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        let _ = call!(self.library, nvrtcDestroyProgram(&raw mut self.raw => *mut RawProgram));
    }
}
