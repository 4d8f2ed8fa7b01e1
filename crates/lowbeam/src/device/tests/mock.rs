//! A machine whose GPUs have only a size, a speed and perhaps a fault.

use crate::device::{
    Device, DeviceSet, DeviceSettings, GpuInfo, MemoryCap, MemoryNeeds, OpenDevice, Placement,
    chooser::Purpose,
    machine::{Api, Machine},
};
use crate::error::{Error, ErrorKind, OrKind, Result};
use lowbeam_codec::{Codec, Matrix};
use lowbeam_diagnostics::check::{Verdict, WeightFormat};
use lowbeam_engine::{Layout, Limits};
use lowbeam_gpu::kernel::Cache;
use lowbeam_plan::{Backend, CacheMemory, Capacity, Executor, Plan, Step, Ticket};
use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};
use tempfile::TempDir;

pub const MB: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    DoesNotOpen,
    WrongResults,
    WrongGrids,
    NoMemoryForCheck,
    KernelDoesNotCompile,
}

#[derive(Clone)]
pub struct MockDevice {
    pub device: Device,
    pub free_megabytes: Option<usize>,
    pub is_integrated: bool,
    /// As a multiple of the CPU's.
    pub speed: f64,
    pub emulates_tensor_cores: bool,
    pub driver: &'static str,
    pub fault: Option<Fault>,
}

pub fn discrete(name: &str, megabytes: usize) -> MockDevice {
    let device = name.parse().unwrap();
    MockDevice {
        device,
        free_megabytes: Some(megabytes),
        is_integrated: false,
        speed: 10.0,
        emulates_tensor_cores: false,
        driver: "1",
        fault: None,
    }
}

pub fn integrated(name: &str, megabytes: usize, speed: f64) -> MockDevice {
    MockDevice { is_integrated: true, speed, ..discrete(name, megabytes) }
}

pub fn of_unknown_size(name: &str) -> MockDevice {
    MockDevice { free_megabytes: None, ..discrete(name, 0) }
}

pub fn faulty(name: &str, fault: Fault) -> MockDevice {
    MockDevice { fault: Some(fault), ..discrete(name, 8000) }
}

impl Backend for MockDevice {
    fn describe(&self) -> String {
        self.device.to_string()
    }

    fn preferred_rows(&self) -> usize {
        512
    }

    fn free_memory(&self, cap: Option<usize>) -> Option<usize> {
        self.free_megabytes.map(|megabytes| megabytes * MB).into_iter().chain(cap).min()
    }

    fn shares_host_memory(&self) -> bool {
        self.is_integrated
    }

    fn weight_bytes(&self, matrix: &Matrix) -> usize {
        if self.device == Device::Cpu { matrix.stored_bytes() } else { lowbeam_gpu::weight_bytes(matrix) }
    }

    fn compile(&self, _: &Plan, _: Capacity) -> lowbeam_plan::Result<Box<dyn Executor>> {
        let compiles = self.fault != Some(Fault::KernelDoesNotCompile);
        lowbeam_plan::ensure!(compiles, "a kernel does not compile on {}", self.device);
        Ok(Box::new(CacheOnly))
    }
}

/// An executor that runs nothing. A page of its KV cache takes 1 MB, and it has room for 100.
struct CacheOnly;

impl Executor for CacheOnly {
    fn submit(&mut self, _: &Step) -> lowbeam_plan::Result<Ticket> {
        Err(lowbeam_plan::Error::new("it runs nothing"))
    }

    fn wait(&mut self, _: Ticket) -> lowbeam_plan::Result<&[f32]> {
        Err(lowbeam_plan::Error::new("it runs nothing"))
    }

    fn cache_memory(&self) -> CacheMemory {
        CacheMemory { page: MB, room: Some(100 * MB), ..CacheMemory::default() }
    }
}

/// Clones share their cache folder and their log, and so are one machine at different times.
#[derive(Clone)]
pub struct MockMachine {
    pub host_megabytes: usize,
    pub cpu: MockDevice,
    pub gpus: Vec<MockDevice>,
    home: Arc<TempDir>,
    /// The checks and the timings that have run.
    log: Arc<Mutex<Vec<String>>>,
}

/// A model that has been placed and compiled.
pub struct Placed {
    pub description: String,
    pub notes: Vec<String>,
    pub cache_room: Option<usize>,
}

/// A placement on devices, with caps in megabytes, that has no prefill device.
pub fn on(devices: &str, caps: &[(&str, usize)]) -> Placement {
    let cap =
        |&(device, megabytes): &(&str, usize)| MemoryCap { device: device.parse().unwrap(), bytes: megabytes * MB };
    Placement {
        devices: devices.split(',').map(|name| name.parse().unwrap()).collect(),
        memory_caps: caps.iter().map(cap).collect(),
        prefill: None.into(),
        ..Placement::default()
    }
}

pub fn auto() -> Placement {
    on("auto", &[])
}

impl MockMachine {
    pub fn new(host_megabytes: usize, gpus: impl Into<Vec<MockDevice>>) -> Self {
        let cpu = MockDevice { speed: 1.0, ..of_unknown_size("cpu") };
        Self { host_megabytes, cpu, gpus: gpus.into(), home: Arc::new(TempDir::new().unwrap()), log: Arc::default() }
    }

    pub fn records_folder(&self) -> PathBuf {
        self.home.path().join("devices")
    }

    /// The checks and the timings since the last call.
    pub fn take_log(&self) -> String {
        std::mem::take(&mut *self.log.lock().unwrap()).join(", ")
    }

    pub fn open_set(&self, placement: &Placement, settings: DeviceSettings, purpose: Purpose) -> Result<DeviceSet> {
        DeviceSet::open_on(Arc::new(self.clone()), placement, settings, purpose)
    }

    /// Loads a published shape in Q4_0 with a context of 4,096 tokens. No weight is ever made.
    pub fn load(&self, shape: &str, placement: &Placement) -> Result<Placed> {
        self.load_in(Codec::Q4_0, shape, placement)
    }

    pub fn load_in(&self, codec: Codec, shape: &str, placement: &Placement) -> Result<Placed> {
        let plan = lowbeam_models::random(shape, codec).unwrap().plan;
        let capacity = |rows| Layout::of(&plan).capacity(Limits::new(4096, 1, rows));
        let mut devices = self.open_set(placement, DeviceSettings::default(), Purpose::RunModel)?;
        let (backend, executor) = devices.load_with(|devices| {
            let backend =
                devices.place(&plan, capacity, MemoryNeeds { kv_cache_tokens: 4096, draft_model_bytes: 0 })?.backend;
            let executor = backend.compile(&plan, capacity(512)).or_kind(ErrorKind::Model)?;
            Ok((backend, executor))
        })?;
        Ok(Placed { description: backend.describe(), notes: devices.notes(), cache_room: executor.cache_memory().room })
    }

    fn find(&self, device: Device) -> &MockDevice {
        self.gpus.iter().find(|gpu| gpu.device == device).unwrap_or(&self.cpu)
    }
}

impl Machine for MockMachine {
    fn gpus(&self, api: Api) -> Vec<Device> {
        self.gpus.iter().map(|gpu| gpu.device).filter(|&device| Api::of(device) == Some(api)).collect()
    }

    fn open(&self, device: Device, _: DeviceSettings) -> Result<OpenDevice> {
        let mock = self.find(device);
        if mock.fault == Some(Fault::DoesNotOpen) {
            return Err(Error::new(ErrorKind::Device, format!("{device} cannot be used: NVRTC is too old")));
        }
        let info = GpuInfo {
            identity: format!("{device}, driver {}", mock.driver),
            matmul_path: String::new(),
            emulates_tensor_cores: mock.emulates_tensor_cores,
            report: serde_json::Value::Null,
        };
        Ok(OpenDevice { gpu: Api::of(device).and(Some(info)), ..OpenDevice::with_backend(device, mock.clone()) })
    }

    fn host_memory(&self) -> Option<usize> {
        Some(self.host_megabytes * MB)
    }

    fn records(&self) -> Option<Cache> {
        Some(Cache::new(self.records_folder()))
    }

    fn check(&self, gpu: &OpenDevice) -> Verdict {
        self.log.lock().unwrap().push(format!("check {}", gpu.device));
        match self.find(gpu.device).fault {
            Some(Fault::WrongResults) => Verdict::Wrong("linear: an error of 1".into()),
            Some(Fault::NoMemoryForCheck) => Verdict::Unfinished("out of memory".into()),
            _ => Verdict::Passed,
        }
    }

    fn check_formats(&self, gpu: &OpenDevice, formats: &[WeightFormat]) -> Verdict {
        self.log.lock().unwrap().extend(formats.iter().map(|format| format!("check {format} on {}", gpu.device)));
        let has_grid = formats.contains(&WeightFormat::Codec(Codec::Iq2S));
        match self.find(gpu.device).fault {
            Some(Fault::WrongGrids) if has_grid => Verdict::Wrong("linear IQ2_S: an error of 1".into()),
            _ => Verdict::Passed,
        }
    }

    fn request_seconds(&self, opened: &OpenDevice) -> Result<f64> {
        self.log.lock().unwrap().push(format!("time {}", opened.device));
        Ok(1.0 / self.find(opened.device).speed)
    }
}
