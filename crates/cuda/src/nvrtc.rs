//! Finds NVRTC, which does not come with the driver, and compiles source to machine code with it.

use libloading::Library;
use lowbeam_gpu::kernel::Source;
use lowbeam_plan::{Error, Result};
use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

/// The major versions that the kernels compile on, newest first.
const VERSIONS: [u32; 2] = [13, 12];

type Program = *mut c_void;

pub struct Compiler {
    library: Library,
    /// NVRTC opens this by name, which finds it only if it is loaded or on the system's path.
    _builtins: Option<Library>,
    pub version: (i32, i32),
}

/// Calls a function of NVRTC, and gives whether it succeeded.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr => $type:ty),*)) => {
        // SAFETY: the types are those of nvrtc.h, and each pointer is to live memory of the size that NVRTC asked for.
        unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($function)).is_ok_and(|f| f($($argument),*) == 0) }
    };
}

impl Compiler {
    /// Looks on the system's path, then in CUDA toolkits, conda and pip. A driver runs no code from a newer NVRTC.
    pub fn find(driver_major: Option<u32>) -> Result<Self> {
        let mut usable = VERSIONS.into_iter().filter(|&major| driver_major.is_none_or(|driver| major <= driver));
        let package = if usable.clone().next() == Some(12) { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        let folders = folders();
        usable.find_map(|major| folders.iter().find_map(|folder| Self::open(folder, major))).ok_or_else(|| {
            Error::new(format!("the CUDA back end needs NVRTC, which was not found: run `pip install {package}`, or set CUDA_PATH to a toolkit"))
        })
    }

    fn open(folder: &Path, major: u32) -> Option<Self> {
        // SAFETY: these are NVIDIA's libraries, from places that the user controls.
        let load = |path: PathBuf| unsafe { Library::new(path) }.ok();
        let library = load(folder.join(if cfg!(windows) {
            format!("nvrtc64_{major}0_0.dll")
        } else {
            format!("libnvrtc.so.{major}")
        }))?;
        let mut version = (0, 0);
        call!(library, nvrtcVersion(&raw mut version.0 => *mut i32, &raw mut version.1 => *mut i32)).then_some(())?;
        let minor = version.1;
        let builtins = if cfg!(windows) {
            format!("nvrtc-builtins64_{major}{minor}.dll")
        } else {
            format!("libnvrtc-builtins.so.{major}.{minor}")
        };
        Some(Self { library, _builtins: load(folder.join(builtins)), version })
    }

    /// For a device of this compute capability, 90 being 9.0.
    pub fn options(capability: u32) -> Vec<String> {
        let architecture = format!("--gpu-architecture=sm_{capability}{}", if capability == 90 { "a" } else { "" });
        vec![architecture, "--std=c++17".into(), "--device-as-default-execution-space".into()]
    }

    /// Returns the machine code and the compiler's remarks.
    pub fn compile(&self, source: &Source, options: &[String]) -> Result<(Vec<u8>, String)> {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let (code, options): (_, Vec<CString>) =
            (text(&source.text), options.iter().map(|option| text(option)).collect());
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let (library, mut program, mut sizes): (_, Program, _) = (&self.library, null_mut(), [0; 2]);
        let created = call!(library, nvrtcCreateProgram(&raw mut program => *mut Program, code.as_ptr() => *const c_char,
            c"constants".as_ptr() => *const c_char, 0 => i32, null() => *const c_void, null() => *const c_void));
        let compiled = created
            && call!(library, nvrtcCompileProgram(program => Program, options.len() as i32 => i32, options.as_ptr() => *const *const c_char))
            && call!(library, nvrtcGetCUBINSize(program => Program, &raw mut sizes[0] => *mut usize));
        let logged =
            created && call!(library, nvrtcGetProgramLogSize(program => Program, &raw mut sizes[1] => *mut usize));
        let [mut binary, mut log] = sizes.map(|size| vec![0; size]);
        let compiled = compiled && call!(library, nvrtcGetCUBIN(program => Program, binary.as_mut_ptr() => *mut u8));
        let _ = logged && call!(library, nvrtcGetProgramLog(program => Program, log.as_mut_ptr() => *mut u8));
        let _ = created && call!(library, nvrtcDestroyProgram(&raw mut program => *mut Program));
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        let ((major, minor), name) = (self.version, source.name);
        if compiled {
            Ok((binary, log))
        } else {
            Err(Error::new(format!("NVRTC {major}.{minor} cannot compile the {name} kernel; a newer one may: {log}")))
        }
    }
}

/// The empty path, which stands for the system's own search, comes first.
fn folders() -> Vec<PathBuf> {
    let set = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let programs = std::env::var_os("PATH").unwrap_or_default();
    let beside = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let prefixes = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(set);
    let prefixes = prefixes
        .chain(
            beside.into_iter().chain(std::env::split_paths(&programs)).filter_map(|bin| Some(bin.parent()?.to_owned())),
        )
        .chain(set("HOME").map(|home| home.join(".local")))
        .chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let mut folders = vec![PathBuf::new()];
    for prefix in prefixes.filter(|prefix| prefix.is_absolute()) {
        folders.extend(["lib64", "lib", "bin/x64", "bin", "Library/bin"].map(|folder| prefix.join(folder)));
        let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
        let pythons = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"))
            .map(|entry| entry.path());
        for site in pythons
            .chain([prefix.join("Lib")])
            .flat_map(|python| [python.join("site-packages"), python.join("dist-packages")])
        {
            folders.extend(
                ["cu13/lib", "cu13/bin/x86_64", "cuda_nvrtc/lib", "cuda_nvrtc/bin"]
                    .map(|folder| site.join("nvidia").join(folder)),
            );
        }
    }
    folders
}
