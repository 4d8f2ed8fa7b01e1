//! The open devices of one model, and the back end that joins them.
//!
//! The `place` crate does the joining: a [`Split`] gives each device a range of layers, and an [`Assisted`] back end
//! runs the matmuls of prefill on a second device.

use super::{
    name::Device,
    open::{DeviceSettings, OpenDevice, cuda_gpus, wgpu_gpus},
    placement::{Placement, PrefillDevice},
};
use crate::error::{Error, ErrorKind, OrKind, Result};
use lowbeam_cuda::Cuda;
use lowbeam_error::ensure;
use lowbeam_place::{Assisted, Member, Split, Wishes, arrange};
use lowbeam_plan::{Backend, Capacity, Plan};
use std::sync::Arc;

pub(crate) type SharedBackend = Arc<dyn Backend + Send + Sync>;

/// What a placement must leave room for beside the model's weights.
pub(crate) struct MemoryNeeds {
    pub kv_cache_tokens: usize,
    /// The weights of a draft model, which go on the first device.
    pub draft_model_bytes: usize,
}

/// The devices that a [`Placement`] names, opened.
pub struct DeviceSet {
    placement: Placement,
    settings: DeviceSettings,
    /// The devices that may get layers, in order. One device may be in it several times. With `auto`, the last is
    /// the CPU.
    main: Vec<Member>,
    /// The device that was named for prefill, or that `auto` may try for it.
    prefill: Option<Member>,
    /// Every device that has been opened, once each.
    opened: Vec<Member>,
    /// Each NVIDIA GPU among them.
    pub cuda: Vec<Cuda>,
    /// What the user should be told, such as why `auto` passed over a GPU.
    pub notes: Vec<String>,
}

impl DeviceSet {
    /// Checks the options and opens the devices. Call it before any download, so that a mistake shows at once.
    pub fn open(placement: &Placement, settings: DeviceSettings) -> Result<Self> {
        placement.check(settings.deterministic)?;
        let mut set = Self {
            placement: placement.clone(),
            settings,
            main: Vec::new(),
            prefill: None,
            opened: Vec::new(),
            cuda: Vec::new(),
            notes: Vec::new(),
        };
        set.open_main_devices()?;
        set.open_prefill_device()?;
        if !set.has_gpu() {
            // A cap that names no device is for the GPUs, and for the CPU only if there are none.
            let general_cap = placement.last_cap(|device| device == Device::Auto);
            for member in &mut set.main {
                member.cap = member.cap.or(general_cap);
            }
        }
        set.check_caps()?;
        Ok(set)
    }

    fn open_main_devices(&mut self) -> Result<()> {
        let is_auto = self.placement.is_auto();
        let devices = if is_auto { vec![Device::Auto] } else { self.placement.devices.clone() };
        for device in devices {
            let member = self.open_member(device)?;
            self.main.push(member);
        }
        let needs_cpu = is_auto || self.placement.experts_on_cpu;
        if needs_cpu && !self.main.iter().any(|member| member.is_host) {
            let cpu = self.open_member(Device::Cpu)?;
            self.main.push(cpu);
        }
        Ok(())
    }

    fn open_prefill_device(&mut self) -> Result<()> {
        let first_gpu = self.main.iter().find(|member| !member.is_host).cloned();
        self.prefill = match self.placement.prefill {
            PrefillDevice::Unset if self.placement.is_auto() && !self.settings.deterministic => first_gpu,
            PrefillDevice::Unset | PrefillDevice::Off => None,
            PrefillDevice::Named(Device::Auto) if first_gpu.is_some() => first_gpu,
            PrefillDevice::Named(device) => Some(self.open_member(device)?),
        };
        if self.placement.is_prefill_optional() && self.prefill.as_ref().is_some_and(|member| member.is_host) {
            self.prefill = None;
            self.notes.push("there is no GPU to be the prefill device".into());
        }
        Ok(())
    }

    /// Refuses a cap on a device that is not used. With `auto`, any device may yet be opened.
    fn check_caps(&self) -> Result<()> {
        if self.placement.is_auto() {
            return Ok(());
        }
        for cap in &self.placement.memory_caps {
            ensure!(
                cap.device == Device::Auto || self.find_opened(cap.device).is_some(),
                Error::invalid_option(format!("{} has a cap on its memory, but is not among the devices", cap.device))
            );
        }
        Ok(())
    }

    fn find_opened(&self, device: Device) -> Option<&Member> {
        self.opened.iter().find(|member| member.name == device.to_string())
    }

    /// Opens a device unless it is open already.
    fn open_member(&mut self, device: Device) -> Result<Member> {
        if let Some(member) = self.find_opened(device) {
            return Ok(member.clone());
        }
        let OpenDevice { device, backend, cuda, note, .. } = OpenDevice::new(device, self.settings)?;
        let is_host = matches!(device, Device::Cpu | Device::Reference);
        let cap = self.placement.last_cap(|capped| capped == device || (capped == Device::Auto && !is_host));
        let member = Member { cap, is_host, ..Member::new(device, backend.into()) };
        self.cuda.extend(cuda);
        self.notes.extend(note);
        self.opened.push(member.clone());
        Ok(member)
    }

    /// Whether any open device is not the CPU.
    pub fn has_gpu(&self) -> bool {
        self.opened.iter().any(|member| !member.is_host)
    }

    /// The first device's back end, on which a draft model runs.
    pub(crate) fn first_backend(&self) -> SharedBackend {
        self.main[0].backend.clone()
    }

    /// A back end for `lowbeam check`, whose devices take the stages of any plan in turn.
    pub fn round_robin_backend(&self) -> SharedBackend {
        // A CPU that was added to take the overflow gets no turn.
        let named_count = self.placement.devices.len().max(1);
        let split = Split::in_turn(self.main[..named_count].to_vec());
        match &self.prefill {
            Some(prefill) if !self.placement.is_prefill_optional() => Arc::new(self.assisted(split, prefill.clone())),
            _ => Arc::new(split),
        }
    }

    /// Shares a plan's layers out among the devices, and returns the back end that runs it so.
    /// `capacity` gives the sizes to compile for, from the back end's preferred prefill batch size.
    pub(crate) fn place(
        &mut self,
        plan: &Plan,
        capacity: impl Fn(usize) -> Capacity,
        needs: MemoryNeeds,
    ) -> Result<SharedBackend> {
        let wishes = Wishes {
            layers: self.placement.layers.clone(),
            experts_on_host: self.placement.experts_on_cpu,
            fewest: self.placement.is_auto(),
            cache_tokens: needs.kv_cache_tokens,
            reserved: needs.draft_model_bytes,
        };
        let split_among = |members: &[Member], rows: usize| {
            arrange(plan, capacity(rows), members.to_vec(), &wishes).or_kind(ErrorKind::Device)
        };

        let rows = self.main[0].backend.preferred_rows();
        let mut split = split_among(&self.main, rows);
        let fits_one_gpu = split.as_ref().is_ok_and(|split| matches!(split.members(), [only] if !only.is_host));
        if self.placement.is_auto() && self.main.len() > 1 && !fits_one_gpu {
            self.open_further_gpus();
            split = split_among(&self.main, rows);
        }
        let split = split?;

        let Some(prefill) = self.prefill.clone() else { return Ok(Arc::new(split)) };
        let has_cpu_layers = split.on_host().contains(&true);
        if self.placement.is_prefill_optional() && !has_cpu_layers {
            return Ok(Arc::new(split));
        }
        let Some(members) = self.reserve_for_prefill(plan, &prefill)? else {
            self.notes.push(format!("{} has too little memory to prefill the CPU's layers too", prefill.name));
            return Ok(Arc::new(split));
        };
        // The prefill device changes both the best batch size and the free memory, so the layers are split again.
        let rows = self.assisted(split, prefill.clone()).preferred_rows();
        Ok(Arc::new(self.assisted(split_among(&members, rows)?, prefill)))
    }

    /// The main devices, with the cap lowered on a GPU that is also the prefill device, to leave room for that work.
    /// It is `None` if prefill there is optional and would take over half of the GPU's free memory.
    fn reserve_for_prefill(&self, plan: &Plan, prefill: &Member) -> Result<Option<Vec<Member>>> {
        let needed_bytes = Assisted::bytes(plan, prefill.backend.as_ref()).or_kind(ErrorKind::Model)?;
        let is_prefill_gpu = |member: &Member| member.name == prefill.name && !member.is_host;
        let mut members = self.main.clone();
        if !members.iter().any(is_prefill_gpu) {
            return Ok(Some(members));
        }
        let free_bytes = prefill.backend.free_memory(prefill.cap);
        if self.placement.is_prefill_optional() && free_bytes.is_some_and(|free| needed_bytes > free / 2) {
            return Ok(None);
        }
        for member in &mut members {
            if is_prefill_gpu(member) {
                member.cap = free_bytes.map(|free| free.saturating_sub(needed_bytes));
            }
        }
        Ok(Some(members))
    }

    /// Adds the other GPUs of the first one's API, before the CPU. Opening a GPU takes time and some of its memory, so
    /// `auto` waits until the first proves too small.
    fn open_further_gpus(&mut self) {
        let gpus: Vec<Device> = if self.cuda.is_empty() { wgpu_gpus().collect() } else { cuda_gpus().collect() };
        let first_name = self.main[0].name.clone();
        for device in gpus.into_iter().filter(|device| device.to_string() != first_name) {
            match self.open_member(device) {
                Ok(member) => self.main.insert(self.main.len() - 1, member),
                Err(cause) => self.notes.push(format!("passed over a GPU, because {cause}")),
            }
        }
    }

    /// Joins the main devices with the prefill device.
    fn assisted(&self, split: Split, prefill: Member) -> Assisted {
        let on_host = split.on_host();
        let names: Vec<&str> = split.members().iter().map(|member| member.name.as_str()).collect();
        let name = names.join(" and ");
        let main = Member { is_host: !on_host.contains(&false), ..Member::new(name, Arc::new(split)) };
        let warn = self.placement.warn.clone().unwrap_or(Arc::new(|warning| eprintln!("warning: {warning}")));
        let prefill_has_layers = !prefill.is_host && self.main.iter().any(|member| member.name == prefill.name);

        let assisted = Assisted::new(main, prefill, warn).optional(self.placement.is_prefill_optional());
        // A GPU that has layers of its own helps only with the CPU's.
        if prefill_has_layers && on_host.contains(&true) { assisted.only(on_host) } else { assisted }
    }
}
