//! FXC accepts every kernel. It is the compiler that wgpu uses for DirectX 12 unless DXC has been installed, and it is
//! stricter than all others about barriers. `scripts/fxc/run` sets it up under Wine, and runs this.

use crate::translate::{assert_covers_every_template, kernels};
use lowbeam_gpu::kernel::{Source, Target, WgslFeatures};
use naga::back::hlsl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::{env, path::Path, time::Instant};

/// Shader model 5.1 has no subgroups, f16 or packed dot products.
const FEATURES: WgslFeatures = WgslFeatures {
    max_threads: 768,
    subgroups: false,
    integer_dots: false,
    cooperative_matrices: None,
    emulated: false,
};

#[test]
#[ignore = "needs FXC under Wine: run scripts/fxc/run"]
fn every_kernel_compiles() {
    let compiler = env::var("FXC").expect("scripts/fxc/run names the compiler");
    let templates = env::var("FXC_TEMPLATES").unwrap_or_default();
    let target = Target::wgsl(FEATURES, 128, 32 << 10);
    let mut kernels = kernels(&target);
    assert_covers_every_template(&kernels, &target);
    kernels.push(Source { name: "receipts", text: include_str!("../../../wgpu/src/executor/receipts.wgsl").into() });
    kernels.retain(|source| templates.is_empty() || templates.split(' ').any(|name| name == source.name));
    assert!(!kernels.is_empty(), "no template is named {templates:?}");

    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fxc");
    fs::create_dir_all(&folder).unwrap();
    let files: Vec<String> =
        (0..).zip(&kernels).map(|(index, source)| format!("{}{index}.hlsl", source.name)).collect();
    for (file, source) in files.iter().zip(&kernels) {
        fs::write(folder.join(file), hlsl_of(source)).unwrap();
    }
    let failed: Vec<&String> = files.par_iter().filter(|file| !compiles(&compiler, &folder, file)).collect();
    assert!(failed.is_empty(), "FXC refused {} of {} kernels: {failed:?}", failed.len(), files.len());
}

/// Translates a kernel as wgpu does in a release build, which leaves the runtime's kernels unchecked.
fn hlsl_of(source: &Source) -> String {
    let module = naga::front::wgsl::parse_str(&source.text).unwrap();
    let info = Validator::new(ValidationFlags::all(), Capabilities::default()).validate(&module).unwrap();
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V5_1,
        special_constants_binding: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut text = String::new();
    hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None).unwrap();
    text
}

/// Prints how long the compiler took, and its errors.
fn compiles(compiler: &str, folder: &Path, file: &str) -> bool {
    let start = Instant::now();
    // Wine's services outlive the compiler, and would keep a pipe open.
    let log = folder.join(file).with_extension("log");
    let mut wine = Command::new("wine");
    wine.args([compiler, file]).current_dir(folder).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
    let status = wine.status().unwrap();
    println!("{file}: {:.1} s", start.elapsed().as_secs_f64());
    if !status.success() {
        let printed = fs::read_to_string(log).unwrap();
        printed.lines().filter(|line| !line.contains("warning")).for_each(|line| println!("    {line}"));
    }
    status.success()
}
