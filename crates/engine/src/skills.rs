//! Which skills are on the device. One is loaded when a request needs it, in place of those least recently used.

use lowbeam_plan::{Executor, Result, SKILL_SLOTS, Skill};
use std::sync::{Arc, Weak};

/// The device's skill slots, which count from 1. Slot 0 stands for the base model.
pub(crate) struct SkillSlots {
    /// The bytes that the skills may take together, if there is a limit. One alone may take more.
    max_bytes: Option<usize>,
    /// The least recently used comes first.
    loaded: Vec<LoadedSkill>,
    loads: u64,
}

struct LoadedSkill {
    /// The reference is weak, so that a skill leaves the device once its owner has dropped it.
    skill: Weak<Skill>,
    slot: u32,
    bytes: usize,
}

impl SkillSlots {
    pub fn new(max_bytes: Option<usize>) -> Self {
        Self { max_bytes, loaded: Vec::new(), loads: 0 }
    }

    /// The number of skills on the device.
    pub fn len(&self) -> usize {
        self.loaded.len()
    }

    /// How often a skill has been put on the device.
    pub fn loads(&self) -> u64 {
        self.loads
    }

    /// Returns a skill's slot, after loading it if need be; or `None` if it must wait for one of the busy slots.
    pub fn load(&mut self, skill: &Arc<Skill>, busy_slots: &[u32], device: &mut dyn Executor) -> Result<Option<u32>> {
        if let Some(index) = self.loaded.iter().position(|loaded| loaded.skill.as_ptr() == Arc::as_ptr(skill)) {
            let slot = self.loaded[index].slot;
            // It is now the most recently used.
            self.loaded[index..].rotate_left(1);
            return Ok(Some(slot));
        }

        let bytes = skill.bytes();
        let is_busy = |loaded: &LoadedSkill| busy_slots.contains(&loaded.slot);
        if !self.fits_beside(bytes, self.loaded.iter().filter(|loaded| is_busy(loaded))) {
            return Ok(None);
        }
        while !self.fits_beside(bytes, self.loaded.iter()) {
            let idle = self.loaded.iter().position(|loaded| !is_busy(loaded)).expect("it fits beside the busy skills");
            let evicted = self.loaded.remove(idle);
            device.set_skill(evicted.slot, None)?;
        }

        let slot = self.first_free_slot();
        device.set_skill(slot, Some(skill))?;
        self.loaded.push(LoadedSkill { skill: Arc::downgrade(skill), slot, bytes });
        self.loads += 1;
        Ok(Some(slot))
    }

    /// Unloads the skills that no request can ask for any more.
    pub fn unload_dropped(&mut self, device: &mut dyn Executor) -> Result<()> {
        for dropped in self.loaded.extract_if(.., |loaded| loaded.skill.strong_count() == 0) {
            device.set_skill(dropped.slot, None)?;
        }
        Ok(())
    }

    /// Whether a further skill of `bytes` would have a slot and memory beside `others`.
    fn fits_beside<'a>(&self, bytes: usize, others: impl Iterator<Item = &'a LoadedSkill>) -> bool {
        let mut count = 0;
        let mut total_bytes = bytes;
        for other in others {
            count += 1;
            total_bytes += other.bytes;
        }
        count == 0 || (count < SKILL_SLOTS && self.max_bytes.is_none_or(|max_bytes| total_bytes <= max_bytes))
    }

    fn first_free_slot(&self) -> u32 {
        let mut slot = 1;
        while self.loaded.iter().any(|loaded| loaded.slot == slot) {
            slot += 1;
        }
        slot
    }
}
