//! Decides which GPUs may be used, and which of them `auto` takes.
//!
//! Any GPU must open, and must once have passed a brief check against the reference. To give a GPU layers, `auto` must
//! also know its size, and an integrated one must be faster than the CPU. `auto` passes over a GPU that fails any of
//! that, with a note. A GPU that was named gives an error.

use super::{
    machine::{Api, Machine, ThisMachine},
    name::Device,
    open::{DeviceSettings, OpenDevice},
    placement::Placement,
    record::{Record, RecordFile},
};
use crate::error::{Error, ErrorKind, Result};
use lowbeam_diagnostics::check::{Verdict, WeightFormat};
use lowbeam_error::ensure;
use std::{collections::BTreeSet, sync::Arc};

/// What devices are opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    RunModel,
    /// `lowbeam check` and `lowbeam tune` compare a GPU with the reference themselves, and take any that opens.
    Examine,
}

pub(super) struct Chooser {
    pub machine: Arc<dyn Machine>,
    pub settings: DeviceSettings,
    purpose: Purpose,
    /// The GPUs that `auto` is not to try again.
    ruled_out: Vec<Device>,
    /// Why `auto` has passed over GPUs.
    pub refusals: Vec<String>,
    /// Why a record could not be written, if one could not.
    unwritable: Option<String>,
}

/// Opens a GPU for the autotuner. With `auto` it is the first that opens.
pub(crate) fn open_to_tune(device: Device) -> Result<OpenDevice> {
    let mut chooser = Chooser::new(Arc::new(ThisMachine), DeviceSettings::default(), Purpose::Examine);
    if device != Device::Auto {
        return chooser.open(device);
    }
    match chooser.first_gpu() {
        Some(gpu) => Ok(gpu),
        None if chooser.refusals.is_empty() => chooser.open(Device::Cpu),
        None => {
            Err(Error::new(ErrorKind::Device, format!("tune needs a GPU, but {}", chooser.refusals.join("; and "))))
        }
    }
}

impl Chooser {
    pub fn new(machine: Arc<dyn Machine>, settings: DeviceSettings, purpose: Purpose) -> Self {
        Self { machine, settings, purpose, ruled_out: Vec::new(), refusals: Vec::new(), unwritable: None }
    }

    /// What the user should be told of the choice.
    pub fn notes(&self) -> Vec<String> {
        let passed_over = self.refusals.iter().map(|cause| format!("passed over a GPU, because {cause}"));
        let unwritable = self.unwritable.iter().map(|cause| {
            let remedy = "set XDG_CACHE_HOME to a writable folder";
            format!("cannot remember a GPU's check ({cause}), so each start repeats it: {remedy}")
        });
        passed_over.chain(unwritable).collect()
    }

    /// Opens a device, and refuses a GPU that does not compute rightly.
    pub fn open(&mut self, device: Device) -> Result<OpenDevice> {
        let opened = self.machine.open(device, self.settings)?;
        self.require_passed_check(&opened)?;
        Ok(opened)
    }

    /// The first GPU that can be used at all.
    pub fn first_gpu(&mut self) -> Option<OpenDevice> {
        self.find_gpu(|chooser, device| chooser.open(device))
    }

    /// The first GPU to which `auto` would give layers.
    pub fn first_gpu_for_layers(&mut self, placement: &Placement, cpu: &OpenDevice) -> Option<OpenDevice> {
        if self.purpose == Purpose::Examine {
            return self.first_gpu();
        }
        let first = self.find_gpu(|chooser, device| {
            let gpu = chooser.machine.open(device, chooser.settings)?;
            require_known_size(&gpu, placement)?;
            chooser.require_passed_check(&gpu)?;
            if gpu.backend.shares_host_memory() {
                chooser.require_faster(&gpu, cpu)?;
            }
            Ok(gpu)
        })?;
        // wgpu has a GEMM that needs no tensor cores, and CUDA has none.
        if first.gpu.as_ref().is_some_and(|info| info.emulates_tensor_cores) {
            let adapters = self.untried_gpus(Some(Api::Wgpu));
            return self.discrete_gpus(adapters, placement).into_iter().next().or(Some(first));
        }
        Some(first)
    }

    /// The other GPUs of the first one's API that may take what it cannot hold. An integrated GPU is never among them:
    /// it has only the CPU's memory and bandwidth, and would add another change of device to each step.
    pub fn further_gpus(&mut self, first: Device, placement: &Placement) -> Vec<OpenDevice> {
        let mut others = self.untried_gpus(Api::of(first));
        others.retain(|&device| device != first);
        self.discrete_gpus(others, placement)
    }

    /// Those of some GPUs that have a memory of their own, and may be given layers.
    fn discrete_gpus(&mut self, devices: Vec<Device>, placement: &Placement) -> Vec<OpenDevice> {
        let mut usable = Vec::new();
        for device in devices {
            let attempt = self.machine.open(device, self.settings).and_then(|gpu| {
                if gpu.backend.shares_host_memory() {
                    return Ok(None);
                }
                require_known_size(&gpu, placement)?;
                self.require_passed_check(&gpu)?;
                Ok(Some(gpu))
            });
            match attempt {
                Ok(gpu) => usable.extend(gpu),
                Err(cause) => self.pass_over(device, &cause),
            }
        }
        usable
    }

    /// Rules out a GPU on which a model failed to load, and with it the rest of its API. Those would mostly fail in the
    /// same way, and each attempt reads all the weights.
    pub fn pass_over_api_of(&mut self, device: Device, cause: &Error) {
        self.ruled_out.extend(self.untried_gpus(Api::of(device)));
        self.refusals.push(format!("{device} could not load the model: {cause}"));
    }

    /// Records what a check has shown of a GPU, in place of all that was known. One that did not end shows nothing.
    pub fn remember(&mut self, gpu: &OpenDevice, verdict: &Verdict) {
        let wrong_result = match verdict {
            Verdict::Passed => None,
            Verdict::Wrong(check) => Some(check.clone()),
            Verdict::Unfinished(_) => return,
        };
        self.write_record(gpu, &Record { wrong_result, ..Record::default() });
    }

    fn find_gpu(&mut self, attempt: impl Fn(&mut Self, Device) -> Result<OpenDevice>) -> Option<OpenDevice> {
        // Looking for wgpu's adapters takes time, so it waits until CUDA is ruled out. A wgpu profile does that too.
        for api in Api::ALL {
            if api == Api::Cuda && self.settings.wgpu_profile.is_some() {
                continue;
            }
            for device in self.untried_gpus(Some(api)) {
                match attempt(self, device) {
                    Ok(gpu) => return Some(gpu),
                    Err(cause) => self.pass_over(device, &cause),
                }
            }
        }
        None
    }

    fn untried_gpus(&self, api: Option<Api>) -> Vec<Device> {
        let mut gpus = api.map_or_else(Vec::new, |api| self.machine.gpus(api));
        gpus.retain(|gpu| !self.ruled_out.contains(gpu));
        gpus
    }

    fn pass_over(&mut self, device: Device, cause: &Error) {
        self.ruled_out.push(device);
        self.refusals.push(cause.to_string());
    }

    /// Runs the brief check, unless its result is remembered.
    fn require_passed_check(&mut self, opened: &OpenDevice) -> Result<()> {
        if opened.gpu.is_none() || self.purpose == Purpose::Examine {
            return Ok(());
        }
        let verdict = match self.read_record(opened) {
            Some(record) => record.wrong_result.map_or(Verdict::Passed, Verdict::Wrong),
            None => {
                let verdict = self.machine.check(opened);
                self.remember(opened, &verdict);
                verdict
            }
        };
        let device = opened.device;
        let cause = match verdict {
            Verdict::Passed => return Ok(()),
            Verdict::Wrong(check) => format!(
                "it gave a wrong result when it was checked ({check}): update its driver, or use --device cpu; `{}` \
                 checks it again",
                self.check_command(device)
            ),
            Verdict::Unfinished(cause) => {
                format!("the check before its first use could not run ({cause}): try again, or use --device cpu")
            }
        };
        Err(Error::new(ErrorKind::Device, format!("{device} cannot be used: {cause}")))
    }

    /// Checks a GPU's kernels for those of a model's formats that it has not yet passed. A failure is not remembered,
    /// and does not keep the GPU from other models.
    pub fn require_passed_formats(&mut self, opened: &OpenDevice, formats: &BTreeSet<WeightFormat>) -> Result<()> {
        if opened.gpu.is_none() || self.purpose == Purpose::Examine {
            return Ok(());
        }
        let mut record = self.read_record(opened).unwrap_or_default();
        let is_new = |format: &WeightFormat| !record.passed_formats.contains(&format.to_string());
        let new_formats: Vec<WeightFormat> = formats.iter().copied().filter(is_new).collect();
        if new_formats.is_empty() {
            return Ok(());
        }
        let cause = match self.machine.check_formats(opened, &new_formats) {
            Verdict::Passed => {
                record.passed_formats.extend(new_formats.iter().map(WeightFormat::to_string));
                self.write_record(opened, &record);
                return Ok(());
            }
            Verdict::Wrong(check) if new_formats.contains(&WeightFormat::BidirectionalAttention) => {
                format!("it gave a wrong result ({check}): update its driver")
            }
            Verdict::Wrong(check) => format!("it gave a wrong result ({check}): use another quantisation type"),
            Verdict::Unfinished(cause) => format!("their check could not run ({cause}): try again"),
        };
        let device = opened.device;
        Err(Error::new(ErrorKind::Device, format!("{device} cannot run these weights: {cause}, or use --device cpu")))
    }

    /// The command that renews the record which these settings read.
    fn check_command(&self, device: Device) -> String {
        let mut command = format!("lowbeam check --device {device}");
        if self.settings.deterministic {
            command += " --deterministic";
        }
        if let (Device::Wgpu(_), Some(profile)) = (device, self.settings.wgpu_profile) {
            command += &format!(" --wgpu-profile {profile}");
        }
        command
    }

    /// Times a GPU and the CPU, unless the result is remembered.
    fn require_faster(&mut self, gpu: &OpenDevice, cpu: &OpenDevice) -> Result<()> {
        let device = gpu.device;
        let mut record = self.read_record(gpu).unwrap_or_default();
        let speedup = match record.speedups.get(&cpu.backend.describe()) {
            Some(&speedup) => speedup,
            None => {
                let untimed = |cause| Error::new(ErrorKind::Device, format!("{device} could not be timed: {cause}"));
                let gpu_seconds = self.machine.request_seconds(gpu).map_err(untimed)?;
                let cpu_seconds = self.machine.request_seconds(cpu).map_err(untimed)?;
                let speedup = cpu_seconds / gpu_seconds;
                record.speedups.insert(cpu.backend.describe(), speedup);
                self.write_record(gpu, &record);
                speedup
            }
        };
        let slower = format!("{device} measured {speedup:.2} times the CPU's speed: to use it, give --device {device}");
        ensure!(speedup > 1.0, Error::new(ErrorKind::Device, slower));
        Ok(())
    }

    fn record_file(&self, opened: &OpenDevice) -> Option<RecordFile> {
        Some(RecordFile::new(self.machine.records(), opened.gpu.as_ref()?, self.settings))
    }

    fn read_record(&self, gpu: &OpenDevice) -> Option<Record> {
        self.record_file(gpu)?.read()
    }

    fn write_record(&mut self, gpu: &OpenDevice, record: &Record) {
        if let Some(Err(cause)) = self.record_file(gpu).map(|file| file.write(record)) {
            self.unwritable = Some(cause.to_string());
        }
    }
}

/// Refuses a GPU whose size neither it nor the user tells.
pub(super) fn require_known_size(gpu: &OpenDevice, placement: &Placement) -> Result<()> {
    let device = gpu.device;
    if gpu.backend.free_memory(placement.cap_of_gpu(device)).is_some() {
        return Ok(());
    }
    let remedy = format!("give that as in --max-memory {device}=8GB, or name it alone with --device {device}");
    Err(Error::new(ErrorKind::Device, format!("{device} does not tell its size: {remedy}")))
}
