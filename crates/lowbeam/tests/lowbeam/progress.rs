//! The progress of loading.

use crate::{fixture, skip};
use lowbeam::{Device, LoadProgress, Model, ModelBuilder, ModelFiles};
use std::sync::mpsc::{self, TryRecvError};

/// The bytes rise in many steps, from none to about those of the file. The model does not keep the callback.
fn check_progress(builder: ModelBuilder, family: &str) {
    let path = fixture("hf").join(family);
    let file_bytes = ModelFiles::open(&path).unwrap().info().unwrap().bytes;
    let (sender, receiver) = mpsc::channel();
    let _model = builder.on_load_progress(move |progress| sender.send(progress).unwrap()).load(path).unwrap();
    let reports: Vec<LoadProgress> = receiver.try_iter().collect();
    assert_eq!(receiver.try_recv(), Err(TryRecvError::Disconnected));

    let last = reports[reports.len() - 1];
    assert_eq!((reports[0].done, last.done), (0, last.total), "{family}");
    assert!((file_bytes * 9 / 10..=file_bytes).contains(&last.total), "{last:?} against {file_bytes}");
    assert!(reports.len() > 10 && reports.is_sorted_by(|a, b| a.done < b.done), "{reports:?}");
}

#[test]
fn the_host_reports_each_matrix_once() {
    check_progress(Model::builder().device(Device::Cpu), "qwen3_moe");
    check_progress(Model::builder().device(Device::Reference), "qwen3_moe");
    // Both devices hold this model's tied embedding.
    check_progress(Model::builder().devices([Device::Cpu, Device::Cpu]).layers([1]), "qwen3");
}

#[test]
fn a_gpu_reports_each_matrix_once() {
    if lowbeam_wgpu::adapters().is_empty() {
        return skip::for_tool("there is no Vulkan, Metal or DirectX 12 adapter");
    }
    check_progress(Model::builder().device(Device::Wgpu(0)), "qwen3_moe");
}
