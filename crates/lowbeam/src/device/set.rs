//! The open devices of one model, and the back end that joins them.
//!
//! The `place` crate does the joining: a [`Split`] gives each device a range of layers, and an [`Assisted`] back end
//! runs the matmuls of prefill on a second device.

use super::{
    budget::Pool,
    chooser::{Chooser, Purpose, require_known_size},
    demand::{Demands, pools_of},
    machine::{Machine, ThisMachine},
    name::Device,
    open::{DeviceSettings, GpuInfo, OpenDevice, SharedBackend},
    placement::{Placement, PrefillDevice},
};
use crate::error::{Error, ErrorKind, OrKind, Result};
use lowbeam_cuda::Cuda;
use lowbeam_diagnostics::check::{Verdict, WeightFormat};
use lowbeam_error::ensure;
use lowbeam_place::{AllOnHost, Assisted, Footprint, Member, Offload, Split, Warn, Wishes, arrange, room_for_weights};
use lowbeam_plan::{Backend, Capacity, PAGE_TOKENS, Plan};
use std::sync::Arc;

/// To keep a model on a GPU with unified memory, `auto` shortens the KV cache to no fewer tokens than this.
const MIN_KV_CACHE_TOKENS: usize = 512;
/// Each step of prefill copies all offloaded experts to the GPU, so its steps are so many times as large as usual.
const STREAMED_ROWS_FACTOR: usize = 4;
/// They have at most so many rows, since their activations take memory from the expert cache.
const MAX_STREAMED_ROWS: usize = 4096;

/// What a placement must leave room for beside the model's weights.
pub(crate) struct MemoryNeeds {
    pub kv_cache_tokens: usize,
    /// The weights of a draft model, which go on the first device.
    pub draft_model_bytes: usize,
}

/// A plan that has been shared out among the devices.
pub(crate) struct Placed {
    pub backend: SharedBackend,
    pub demands: Demands,
}

/// The devices that a [`Placement`] names, opened.
pub struct DeviceSet {
    placement: Placement,
    chooser: Chooser,
    /// The devices that may get layers, in order. One device may be in it several times. With `auto`, the last is
    /// the CPU.
    main: Vec<Member>,
    /// The device that was named for prefill, or that `auto` may try for it.
    prefill: Option<Member>,
    /// Every device that is open, once each. The first is the first of the main devices.
    opened: Vec<OpenDevice>,
    /// What the user should be told of these devices.
    notes: Vec<String>,
    /// The bytes of KV cache for which the last placement has left room.
    assured_cache_bytes: usize,
}

impl DeviceSet {
    /// Checks the options and opens the devices. Call it before any download, so that a mistake shows at once.
    pub(crate) fn open(placement: &Placement, settings: DeviceSettings) -> Result<Self> {
        Self::open_on(Arc::new(ThisMachine), placement, settings, Purpose::RunModel)
    }

    /// Opens devices for `lowbeam check`, whatever is remembered of them. `auto` takes the first GPU that opens.
    pub fn open_to_check(placement: &Placement, settings: DeviceSettings) -> Result<Self> {
        Self::open_on(Arc::new(ThisMachine), placement, settings, Purpose::Examine)
    }

    pub(super) fn open_on(
        machine: Arc<dyn Machine>,
        placement: &Placement,
        settings: DeviceSettings,
        purpose: Purpose,
    ) -> Result<Self> {
        placement.check(settings.deterministic)?;
        let mut set = Self {
            placement: placement.clone(),
            chooser: Chooser::new(machine, settings, purpose),
            main: Vec::new(),
            prefill: None,
            opened: Vec::new(),
            notes: Vec::new(),
            assured_cache_bytes: 0,
        };
        set.open_devices()?;
        set.check_caps()?;
        set.check_wgpu_profile()?;
        Ok(set)
    }

    /// Closes any open devices, and opens those that the placement now stands for.
    fn open_devices(&mut self) -> Result<()> {
        self.main.clear();
        self.prefill = None;
        self.opened.clear();
        self.notes.clear();
        self.open_main_devices()?;
        self.open_prefill_device()?;
        if !self.has_gpu() {
            // A cap that names no device is for the GPUs, and for the CPU only if there are none.
            let general_cap = self.placement.last_cap(|device| device == Device::Auto);
            for member in &mut self.main {
                member.cap = member.cap.or(general_cap);
            }
        }
        Ok(())
    }

    fn open_main_devices(&mut self) -> Result<()> {
        if self.placement.is_auto() {
            let cpu = self.chooser.open(Device::Cpu)?;
            let gpu = self.chooser.first_gpu_for_layers(&self.placement, &cpu);
            self.main = gpu.into_iter().chain([cpu]).map(|opened| self.add(opened)).collect();
            return Ok(());
        }
        for device in self.placement.devices.clone() {
            let member = self.open_member(device)?;
            self.main.push(member);
        }
        if self.placement.experts_on_cpu && !self.main.iter().any(|member| member.is_host) {
            let cpu = self.open_member(Device::Cpu)?;
            self.main.push(cpu);
        }
        Ok(())
    }

    fn open_prefill_device(&mut self) -> Result<()> {
        let first_gpu = self.main.iter().find(|member| !member.is_host).cloned();
        self.prefill = match self.placement.prefill {
            PrefillDevice::Unset if self.placement.is_auto() && !self.chooser.settings.deterministic => {
                // It would need a second copy of the CPU's layers, in a memory that is already too small.
                first_gpu.filter(|gpu| !gpu.backend.shares_host_memory())
            }
            PrefillDevice::Unset | PrefillDevice::Off => None,
            PrefillDevice::Named(Device::Auto) => {
                first_gpu.or_else(|| self.chooser.first_gpu().map(|gpu| self.add(gpu)))
            }
            PrefillDevice::Named(device) => Some(self.open_member(device)?),
        };
        if self.placement.prefill == PrefillDevice::Named(Device::Auto) && self.prefill.is_none() {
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

    /// Refuses a profile that would have no effect, since a check or a benchmark would seem to have tried it.
    fn check_wgpu_profile(&self) -> Result<()> {
        let has_wgpu = self.opened.iter().any(|opened| matches!(opened.device, Device::Wgpu(_)));
        if self.chooser.settings.wgpu_profile.is_none() || has_wgpu {
            return Ok(());
        }
        Err(self.with_refusals(Error::invalid_option("--wgpu-profile needs a wgpu device: use --device wgpu")))
    }

    fn find_opened(&self, device: Device) -> Option<&OpenDevice> {
        self.opened.iter().find(|opened| opened.device == device)
    }

    /// Opens a device unless it is open already.
    fn open_member(&mut self, device: Device) -> Result<Member> {
        let opened = match self.find_opened(device) {
            Some(opened) => opened.clone(),
            None => self.chooser.open(device)?,
        };
        Ok(self.add(opened))
    }

    /// Counts a device among the open ones, and returns it with its cap.
    fn add(&mut self, opened: OpenDevice) -> Member {
        let device = opened.device;
        let is_host = opened.is_host();
        let cap = if is_host {
            self.placement.last_cap(|capped| capped == device)
        } else {
            self.placement.cap_of_gpu(device)
        };
        // With unified memory, offloading would free nothing. Another prefill device needs the CPU to run the experts.
        let has_other_prefill_device = !self.placement.is_prefill_optional()
            && ![PrefillDevice::Off, PrefillDevice::Named(device)].contains(&self.placement.prefill);
        let offloader =
            opened.offloader.clone().filter(|_| !opened.backend.shares_host_memory() && !has_other_prefill_device);
        let offload = offloader.map(|offloader| Arc::new(offloader) as Arc<dyn Offload>);
        let member = Member { cap, is_host, offload, ..Member::new(device, opened.backend.clone()) };
        if self.find_opened(device).is_none() {
            self.opened.push(opened);
        }
        member
    }

    /// Whether any open device is not the CPU.
    pub fn has_gpu(&self) -> bool {
        self.opened.iter().any(|opened| !opened.is_host())
    }

    /// Each open NVIDIA GPU.
    pub fn cuda(&self) -> Vec<Cuda> {
        self.opened.iter().filter_map(|opened| opened.cuda.clone()).collect()
    }

    /// Each open GPU of CUDA or wgpu.
    pub fn gpus(&self) -> impl Iterator<Item = (Device, &GpuInfo)> {
        self.opened.iter().filter_map(|opened| Some((opened.device, opened.gpu.as_ref()?)))
    }

    /// What the user should be told, such as why `auto` passed over a GPU.
    pub fn notes(&self) -> Vec<String> {
        [self.chooser.notes(), self.notes.clone()].concat()
    }

    /// Records what `lowbeam check` has found. With several devices it cannot tell which of them that is true of.
    pub fn remember(&mut self, verdict: &Verdict) {
        let has_prefill_device = self.prefill.is_some() && !self.placement.is_prefill_optional();
        if self.placement.devices.len() <= 1 && !has_prefill_device && !self.placement.experts_on_cpu {
            self.chooser.remember(&self.opened[0], verdict);
        }
    }

    /// Calls `load` with these devices. While it fails on a GPU that `auto` chose, `auto` takes the next device: after
    /// CUDA wgpu, and after wgpu the CPU.
    pub(crate) fn load_with<T>(&mut self, mut load: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            let error = match load(self) {
                Ok(loaded) => return Ok(loaded),
                Err(error) if error.kind() == ErrorKind::InvalidOption || error.is_crowded_out() => return Err(error),
                Err(error) => error,
            };
            let first = &self.opened[0];
            if !self.placement.is_auto() || first.is_host() {
                return Err(self.with_refusals(error));
            }
            self.chooser.pass_over_api_of(first.device, &error);
            self.open_devices()?;
        }
    }

    /// Adds why no GPU took the model, which may be what the user has to mend. If the GPUs failed for the same cause as
    /// the CPU, the fault is the model's.
    fn with_refusals(&self, error: Error) -> Error {
        let mut message = error.to_string();
        for refusal in self.chooser.refusals.iter().filter(|refusal| !refusal.ends_with(&error.to_string())) {
            message += &format!("; before that, {refusal}");
        }
        Error::new(error.kind(), message)
    }

    /// The first device, on which a draft model runs.
    pub(crate) fn first_member(&self) -> &Member {
        &self.main[0]
    }

    /// The devices that may hold a vision tower, best first.
    pub(crate) fn members(&self) -> &[Member] {
        &self.main
    }

    /// Refuses to load so many more bytes on a GPU, if they would take the room that the KV cache has been promised.
    pub(crate) fn check_room_beside_cache(&self, gpu: &Member, bytes: usize) -> Result<()> {
        let Some(free) = gpu.backend.free_memory(None) else { return Ok(()) };
        let room = free.saturating_sub(self.assured_cache_bytes);
        let [needed_mb, room_mb] = [bytes, room].map(|bytes| bytes.div_ceil(1_000_000));
        let message = format!("{needed_mb} MB are needed, but the model and its KV cache leave {room_mb} MB");
        ensure!(bytes <= room, Error::new(ErrorKind::OutOfMemory, message));
        Ok(())
    }

    /// Where warnings go once the model runs.
    pub(crate) fn warner(&self) -> Warn {
        self.placement.warn.clone().unwrap_or(Arc::new(|warning| eprintln!("warning: {warning}")))
    }

    /// The error to give for want of memory in some pools: that other models of the budget hold them, if any do.
    pub(crate) fn blame_other_models(&self, pools: &[Pool], error: Error) -> Error {
        let holders = self.placement.budget.as_ref().map(|budget| budget.holders_of(pools)).unwrap_or_default();
        if holders.is_empty() { error } else { Error::crowded_out(holders) }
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

    /// A back end for `lowbeam check`, whose one GPU leaves the experts of any plan in the host's memory.
    pub fn offloading_backend(&self) -> Result<SharedBackend> {
        let is_alone = self.placement.devices.len() <= 1 && !matches!(self.placement.prefill, PrefillDevice::Named(_));
        let Some(offloader) = self.opened[0].offloader.clone().filter(|_| is_alone) else {
            return Err(Error::invalid_option("--experts-on-cpu checks one GPU: use --device cuda or --device wgpu"));
        };
        let offload = Arc::new(offloader.for_checking());
        Ok(Arc::new(AllOnHost(Member { offload: Some(offload), ..self.main[0].clone() })))
    }

    /// Shares a plan's layers out among the devices, and returns the back end that runs it so.
    /// `capacity` gives the sizes to compile for, from the back end's preferred prefill batch size.
    pub(crate) fn place(
        &mut self,
        plan: &Plan,
        capacity: impl Fn(usize) -> Capacity,
        needs: MemoryNeeds,
    ) -> Result<Placed> {
        self.note_unknown_sizes();
        let mut wishes = Wishes {
            layers: self.placement.layers.clone(),
            experts_on_host: self.placement.experts_on_cpu,
            fewest: self.placement.is_auto(),
            cache_tokens: needs.kv_cache_tokens,
            reserved: needs.draft_model_bytes,
            first_is_named_alone: self.placement.names_one_device(),
            host_memory: self.chooser.machine.host_memory(),
        };
        let split_among = |members: &[Member], rows: usize, wishes: &Wishes| {
            arrange(plan, capacity(rows), members.to_vec(), wishes).or_kind(ErrorKind::Device)
        };

        let rows = self.main[0].backend.preferred_rows();
        let mut split = split_among(&self.main, rows, &wishes);
        let offloads = |split: &Result<Split>| split.as_ref().is_ok_and(|split| split.offloaded_bytes() > 0);
        let has_one_gpu = split.as_ref().is_ok_and(|split| matches!(split.members(), [only] if !only.is_host));
        let fits_one_gpu = has_one_gpu && !offloads(&split);
        if self.placement.is_auto() && self.main.len() > 1 && !fits_one_gpu {
            self.open_further_gpus();
            split = split_among(&self.main, rows, &wishes);
        }
        if offloads(&split) {
            let streamed_rows = (STREAMED_ROWS_FACTOR * rows).min(MAX_STREAMED_ROWS);
            let with_larger_steps = split_among(&self.main, streamed_rows, &wishes);
            if offloads(&with_larger_steps) {
                split = with_larger_steps;
            }
        }
        // The CPU alone would have no more of a unified memory, so a shorter KV cache is better than leaving the GPU.
        let may_shorten_cache = self.placement.is_auto() && self.main[0].backend.shares_host_memory();
        while split.is_err() && may_shorten_cache && wishes.cache_tokens / 2 >= MIN_KV_CACHE_TOKENS {
            wishes.cache_tokens /= 2;
            split = split_among(&self.main, rows, &wishes);
        }
        let pools: Vec<Pool> = self.main.iter().flat_map(pools_of).collect();
        let split = split.map_err(|error| self.blame_other_models(&pools, error))?;
        self.check_weight_formats(plan)?;
        let pages = wishes.cache_tokens.div_ceil(PAGE_TOKENS);
        let assured =
            Capacity { pages, window_pages: pages.min(capacity(rows).window_pages), slots: 1, ..capacity(rows) };
        self.assured_cache_bytes = split.footprints(plan, assured)[0].cache_bytes(assured);

        let unassisted = |set: &Self, split: Split| Placed {
            demands: set.demands(plan, &split, capacity(split.preferred_rows())),
            backend: Arc::new(split),
        };
        // A GPU that offloads experts prefills them itself.
        let Some(prefill) = self.prefill.clone().filter(|_| split.offloaded_bytes() == 0) else {
            return Ok(unassisted(self, split));
        };
        if plan.is_bidirectional() {
            if !self.placement.is_prefill_optional() {
                self.notes.push("an encoder takes no prefill device".into());
            }
            return Ok(unassisted(self, split));
        }
        let has_cpu_layers = split.on_host().contains(&true);
        // A prefill device needs a second copy of the CPU's weights, for which a CPU that reads the file has no room.
        if self.placement.is_prefill_optional() && (!has_cpu_layers || split.reads_from_file()) {
            return Ok(unassisted(self, split));
        }
        let prefill_bytes = Assisted::bytes(plan, prefill.backend.as_ref()).or_kind(ErrorKind::Model)?;
        let Some(members) = self.reserve_for_prefill(&prefill, prefill_bytes) else {
            self.notes.push(format!("{} has too little memory to prefill the CPU's layers too", prefill.name));
            return Ok(unassisted(self, split));
        };
        // The prefill device changes both the best batch size and the free memory, so the layers are split again.
        let rows = self.assisted(split, prefill.clone()).preferred_rows();
        let split = split_among(&members, rows, &wishes).map_err(|error| self.blame_other_models(&pools, error))?;
        let mut demands = self.demands(plan, &split, capacity(rows));
        demands.add(&prefill, &Footprint { scratch_bytes: prefill_bytes, ..Footprint::default() });
        Ok(Placed { backend: Arc::new(self.assisted(split, prefill)), demands })
    }

    /// The most bytes that a plan's weights may take if it is to run whole on the first device, beside so many tokens
    /// of KV cache. `capacity` is as in [`place`](Self::place).
    pub(crate) fn room_for_weights(
        &self,
        plan: &Plan,
        capacity: impl Fn(usize) -> Capacity,
        cache_tokens: usize,
    ) -> Result<usize> {
        let member = self.first_member();
        let capacity = capacity(member.backend.preferred_rows());
        room_for_weights(plan, capacity, member, cache_tokens, self.chooser.machine.host_memory()).ok_or_else(|| {
            Error::invalid_option(format!("{} does not tell its size: give that as in --max-memory 8GB", member.name))
        })
    }

    /// What a split asks of each of its devices.
    fn demands(&self, plan: &Plan, split: &Split, capacity: Capacity) -> Demands {
        let mut demands = Demands::default();
        for (member, footprint) in split.members().iter().zip(split.footprints(plan, capacity)) {
            // The split's caps are lowered by what else goes on a device, which is counted among the demands instead.
            let with_whole_cap = self.main.iter().find(|main| main.name == member.name);
            demands.add(with_whole_cap.unwrap_or(member), &footprint);
        }
        if let Some(cpu) = self.main.iter().find(|member| member.is_host && split.offloaded_bytes() > 0) {
            demands.add(cpu, &Footprint { weight_bytes: split.offloaded_bytes(), ..Footprint::default() });
        }
        let cpu_was_asked_for = self.placement.layers.is_some() || self.placement.experts_on_cpu;
        if (split.on_host().contains(&true) || split.offloaded_bytes() > 0) && !cpu_was_asked_for {
            for gpu in self.main.iter().filter(|member| !member.is_host) {
                demands.mark_too_small(gpu);
            }
        }
        demands
    }

    /// Refuses a plan whose weights one of the open GPUs does not multiply rightly.
    pub(crate) fn check_weight_formats(&mut self, plan: &Plan) -> Result<()> {
        let formats = WeightFormat::of_plan(plan);
        self.opened.iter().try_for_each(|opened| self.chooser.require_passed_formats(opened, &formats))
    }

    /// Says which GPUs of a list get no layers, since nobody has told their size.
    fn note_unknown_sizes(&mut self) {
        if self.placement.names_one_device() || self.placement.layers.is_some() {
            return;
        }
        for gpu in self.opened.iter().filter(|gpu| !gpu.is_host() && self.placement.devices.contains(&gpu.device)) {
            if let Err(cause) = require_known_size(gpu, &self.placement) {
                self.chooser.refusals.push(cause.to_string());
            }
        }
    }

    /// The main devices, with the cap lowered on a GPU that is also the prefill device, to leave room for that work.
    /// It is `None` if prefill there is optional and would take over half of the GPU's free memory.
    fn reserve_for_prefill(&self, prefill: &Member, needed_bytes: usize) -> Option<Vec<Member>> {
        let is_prefill_gpu = |member: &Member| member.name == prefill.name && !member.is_host;
        let mut members: Vec<Member> = self.main.iter().map(|main| Member { offload: None, ..main.clone() }).collect();
        if !members.iter().any(is_prefill_gpu) {
            return Some(members);
        }
        let free_bytes = prefill.backend.free_memory(prefill.cap);
        if self.placement.is_prefill_optional() && free_bytes.is_some_and(|free| needed_bytes > free / 2) {
            return None;
        }
        for member in &mut members {
            if is_prefill_gpu(member) {
                member.cap = free_bytes.map(|free| free.saturating_sub(needed_bytes));
            }
        }
        Some(members)
    }

    /// Adds the other discrete GPUs of the first one's API, before the CPU. Opening a GPU takes time and some of its
    /// memory, so `auto` waits until the first proves too small.
    fn open_further_gpus(&mut self) {
        for gpu in self.chooser.further_gpus(self.opened[0].device, &self.placement) {
            let member = self.add(gpu);
            self.main.insert(self.main.len() - 1, member);
        }
    }

    /// Joins the main devices with the prefill device.
    fn assisted(&self, split: Split, prefill: Member) -> Assisted {
        let on_host = split.on_host();
        let names: Vec<&str> = split.members().iter().map(|member| member.name.as_str()).collect();
        let name = names.join(" and ");
        let main = Member { is_host: !on_host.contains(&false), ..Member::new(name, Arc::new(split)) };
        let prefill_has_layers = !prefill.is_host && self.main.iter().any(|member| member.name == prefill.name);

        let assisted = Assisted::new(main, prefill, self.warner()).optional(self.placement.is_prefill_optional());
        // A GPU that has layers of its own helps only with the CPU's.
        if prefill_has_layers && on_host.contains(&true) { assisted.only(on_host) } else { assisted }
    }
}
