//! Where NVRTC's libraries may be, and what they are called. `docs/gpu.md` gives users the same order.

use std::env;
use std::path::{Path, PathBuf};

pub fn nvrtc_file_name(major: u32) -> String {
    if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
}

pub fn builtins_file_name(major: u32, minor: i32) -> String {
    if cfg!(windows) {
        format!("nvrtc-builtins64_{major}{minor}.dll")
    } else {
        format!("libnvrtc-builtins.so.{major}.{minor}")
    }
}

/// The folders to try, in order. The first is the empty path, which stands for the system's own search.
pub fn library_folders() -> Vec<PathBuf> {
    let mut folders = vec![PathBuf::new()];
    for prefix in prefixes() {
        folders.extend(["lib64", "lib", "bin/x64", "bin", "Library/bin"].map(|folder| prefix.join(folder)));
        for packages in python_package_folders(&prefix) {
            let wheel_folders = ["cu13/lib", "cu13/bin/x86_64", "cuda_nvrtc/lib", "cuda_nvrtc/bin"];
            folders.extend(wheel_folders.map(|folder| packages.join("nvidia").join(folder)));
        }
    }
    folders
}

/// The places where a toolkit, a conda environment or a Python environment may be installed.
fn prefixes() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let mut prefixes: Vec<PathBuf> =
        ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(variable).collect();

    // The parent of a folder of programs is a prefix too.
    let own_folder = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let search_path = env::var_os("PATH").unwrap_or_default();
    for folder in own_folder.into_iter().chain(env::split_paths(&search_path)) {
        prefixes.extend(folder.parent().map(Path::to_owned));
    }

    prefixes.extend(variable("HOME").map(|home| home.join(".local")));
    prefixes.extend(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    // With a relative path, the working folder would decide which code is loaded.
    prefixes.retain(|prefix| prefix.is_absolute());
    prefixes
}

/// The folders of installed packages of each Python under a prefix: `lib/python3.*` on Unix, and `Lib` on Windows.
fn python_package_folders(prefix: &Path) -> Vec<PathBuf> {
    let mut pythons = Vec::new();
    for entry in prefix.join("lib").read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with("python3") {
            pythons.push(entry.path());
        }
    }
    pythons.push(prefix.join("Lib"));
    pythons.iter().flat_map(|python| [python.join("site-packages"), python.join("dist-packages")]).collect()
}
