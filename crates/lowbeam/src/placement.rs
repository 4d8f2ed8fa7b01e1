//! Which devices a model takes, and which of its parts each gets.

use crate::{
    Device, Error, ErrorKind, Result,
    device::{Opened, Settings, gpus},
    error::OrKind,
};
use lowbeam_cuda::Cuda;
use lowbeam_place::{Assisted, Member, Split, Warn, Wishes, arrange};
use lowbeam_plan::{Backend, Capacity, Plan};
use std::sync::Arc;

/// More than any machine has GPUs.
const MAX_DEVICES: usize = 64;

/// The cache that a model is given room for, unless its context was asked for.
pub(crate) const USUAL_CACHE_TOKENS: usize = 4096;

pub(crate) type Shared = Arc<dyn Backend + Send + Sync>;

/// What the user has asked for.
#[derive(Clone, Default)]
pub struct Placement {
    /// None is [`Device::Auto`].
    pub devices: Vec<Device>,
    /// Of each device.
    pub layers: Option<Vec<usize>>,
    /// Whether routed experts are the CPU's even if they fit a GPU.
    pub experts_on_cpu: bool,
    /// The last that names a device counts. [`Device::Auto`] names every GPU or, without one, the CPU.
    pub caps: Vec<(Device, usize)>,
    /// Unless it is left to the default.
    pub prefill: Option<Option<Device>>,
    /// By default, to stderr.
    pub warn: Option<Warn>,
}

/// The devices, opened.
pub struct Devices {
    asked: Placement,
    members: Vec<Member>,
    settings: Settings,
    opened: Vec<Member>,
    /// The one named for prefill, or that `auto` may try.
    second: Option<Member>,
    /// Each NVIDIA GPU among them.
    pub cuda: Vec<Cuda>,
    /// Why `auto` passed over a GPU.
    pub notes: Vec<String>,
}

impl Placement {
    fn is_auto(&self) -> bool {
        matches!(self.devices[..], [] | [Device::Auto])
    }

    fn check(&self, deterministic: bool) -> Result<()> {
        let (named, prefill) = (|device| self.devices.contains(&device), self.prefill.flatten());
        let shares = self.devices.len() > 1 || self.experts_on_cpu || prefill.is_some();
        let faults = [
            (self.devices.len() > MAX_DEVICES, "a model can take at most 64 devices"),
            (named(Device::Auto) && self.devices.len() > 1, "auto stands alone; name each device of a list"),
            (named(Device::Ane), "ane runs only the products of prompts; name it as the prefill device"),
            (named(Device::Reference) && shares, "the reference runs a whole model alone; use cpu"),
            (prefill == Some(Device::Reference), "the reference cannot be the prefill device; use cpu"),
            (self.layers.is_some() && self.devices.len() < 2, "layers can be shared out only among a list of devices"),
            (
                deterministic && prefill.is_some(),
                "a prefill device changes the bits of prompts; do without it, or without determinism",
            ),
        ];
        faults.into_iter().try_for_each(
            |(fault, message)| if fault { Err(Error::new(ErrorKind::InvalidOption, message)) } else { Ok(()) },
        )
    }

    /// Checks the options and opens the devices, which are best refused before a download.
    pub fn open(&self, settings: Settings) -> Result<Devices> {
        self.check(settings.deterministic)?;
        let (members, opened, cuda, notes) = Default::default();
        let mut all = Devices { asked: self.clone(), members, settings, opened, second: None, cuda, notes };
        let named = if self.is_auto() { &[Device::Auto] } else { &self.devices[..] };
        all.members = named.iter().map(|&device| all.open(device)).collect::<Result<_>>()?;
        let gpu = all.members.iter().find(|member| !member.is_host).cloned();
        if (self.is_auto() || self.experts_on_cpu) && !all.members.iter().any(|member| member.is_host) {
            let cpu = all.open(Device::Cpu)?;
            all.members.push(cpu);
        }
        all.second = match self.prefill {
            None => gpu.filter(|_| self.is_auto() && !settings.deterministic),
            Some(Some(Device::Auto)) if gpu.is_some() => gpu,
            Some(device) => device.map(|device| all.open(device)).transpose()?,
        };
        if all.is_optional() && all.second.take_if(|second| second.is_host).is_some() {
            all.notes.push("there is no GPU to be the prefill device".into());
        }
        if !all.has_gpu() {
            let cap = self.caps.iter().rfind(|(named, _)| *named == Device::Auto).map(|(_, bytes)| *bytes);
            all.members.iter_mut().for_each(|member| member.cap = member.cap.or(cap));
        }
        let is_open =
            |device: Device| device == Device::Auto || all.opened.iter().any(|own| own.name == device.to_string());
        match self.caps.iter().find(|(device, _)| !self.is_auto() && !is_open(*device)) {
            Some((device, _)) => Err(format!("{device} has a cap on its memory, but is not among the devices"))
                .or_kind(ErrorKind::InvalidOption),
            None => Ok(all),
        }
    }
}

impl Devices {
    fn open(&mut self, device: Device) -> Result<Member> {
        if let Some(known) = self.opened.iter().find(|member| member.name == device.to_string()) {
            return Ok(known.clone());
        }
        let Opened { device, backend, cuda, note, .. } = Opened::new(device, self.settings)?;
        let is_host = matches!(device, Device::Cpu | Device::Reference);
        let cap = self.asked.caps.iter().rfind(|(named, _)| *named == device || (*named == Device::Auto && !is_host));
        let member = Member { cap: cap.map(|(_, bytes)| *bytes), is_host, ..Member::new(device, backend.into()) };
        self.cuda.extend(cuda);
        self.notes.extend(note);
        self.opened.push(member.clone());
        Ok(member)
    }

    /// What a draft model runs on.
    pub(crate) fn first(&self) -> Shared {
        self.members[0].backend.clone()
    }

    fn assisted(&self, main: Split, second: Member) -> Assisted {
        let hosts = main.on_host();
        let name = main.members().iter().map(|member| member.name.as_str()).collect::<Vec<_>>().join(" and ");
        let main = Member { is_host: !hosts.contains(&false), ..Member::new(name, Arc::new(main)) };
        let warn = self.asked.warn.clone().unwrap_or(Arc::new(|warning| eprintln!("warning: {warning}")));
        // A GPU that has layers of its own helps only with the CPU's.
        let has_layers = !second.is_host && self.members.iter().any(|member| member.name == second.name);
        let assisted = Assisted::new(main, second, warn).optional(self.is_optional());
        if has_layers && hosts.contains(&true) { assisted.only(hosts) } else { assisted }
    }

    fn is_optional(&self) -> bool {
        matches!(self.asked.prefill, None | Some(Some(Device::Auto)))
    }

    /// Whether any is not the CPU.
    pub fn has_gpu(&self) -> bool {
        self.opened.iter().any(|member| !member.is_host)
    }

    /// For checks: the devices take the stages of any plan in turn.
    pub fn in_turn(&self) -> Shared {
        let main = Split::in_turn(self.members[..self.asked.devices.len().max(1)].to_vec());
        match self.second.clone().filter(|_| !self.is_optional()) {
            Some(second) => Arc::new(self.assisted(main, second)),
            None => Arc::new(main),
        }
    }

    /// The back end for a plan. `capacity` is given the tokens of a step, and a draft model takes `reserved` bytes.
    pub(crate) fn place(
        &mut self,
        plan: &Plan,
        capacity: impl Fn(usize) -> Capacity,
        [cache_tokens, reserved]: [usize; 2],
    ) -> Result<Shared> {
        let Placement { layers, experts_on_cpu: experts_on_host, .. } = self.asked.clone();
        let wishes = Wishes { layers, experts_on_host, fewest: self.asked.is_auto(), cache_tokens, reserved };
        let split = |members: &[Member], rows: usize| {
            arrange(plan, capacity(rows), members.to_vec(), &wishes).or_kind(ErrorKind::Device)
        };
        let rows = self.members[0].backend.preferred_rows();
        let mut main = split(&self.members, rows);
        if self.asked.is_auto()
            && self.members.len() > 1
            && !main.as_ref().is_ok_and(|main| matches!(main.members(), [only] if !only.is_host))
        {
            self.open_further_gpus();
            main = split(&self.members, rows);
        }
        let main = main?;
        let helps = main.on_host().contains(&true) || !self.is_optional();
        let Some(second) = self.second.clone().filter(|_| helps) else { return Ok(Arc::new(main)) };

        let (mut members, needed) =
            (self.members.clone(), Assisted::bytes(plan, second.backend.as_ref()).or_kind(ErrorKind::Model)?);
        let mut shared = members.iter_mut().filter(|member| member.name == second.name && !member.is_host).peekable();
        if shared.peek().is_some() {
            let room = second.backend.free_memory(second.cap);
            if self.is_optional() && room.is_some_and(|room| needed > room / 2) {
                self.notes
                    .push(format!("{} has too little memory to read prompts for the CPU's layers too", second.name));
                return Ok(Arc::new(main));
            }
            shared.for_each(|member| member.cap = room.map(|room| room.saturating_sub(needed)));
        }
        let rows = self.assisted(main, second.clone()).preferred_rows();
        Ok(Arc::new(self.assisted(split(&members, rows)?, second)))
    }

    /// Opening a GPU takes time and some of its memory, so `auto` waits until the first proves too small.
    fn open_further_gpus(&mut self) {
        let first = self.members[0].name.clone();
        for device in gpus(!self.cuda.is_empty()).into_iter().filter(|device| device.to_string() != first) {
            match self.open(device) {
                Ok(member) => self.members.insert(self.members.len() - 1, member),
                Err(cause) => self.notes.push(format!("passed over a GPU, because {cause}")),
            }
        }
    }
}
