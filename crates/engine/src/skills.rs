//! Which skills are on the device. One is loaded when a request needs it, in place of those least recently used.

use lowbeam_plan::{Executor, Result, SKILL_SLOTS, Skill};
use std::sync::{Arc, Weak};

pub(crate) struct Skills {
    /// The bytes that they may take together. One alone may take more.
    pub room: usize,
    /// Least recently used first.
    residents: Vec<Resident>,
    pub loads: u64,
}

struct Resident {
    skill: Weak<Skill>,
    slot: u32,
    bytes: usize,
}

impl Skills {
    pub fn new(room: usize) -> Self {
        Self { room, residents: Vec::new(), loads: 0 }
    }

    pub fn count(&self) -> usize {
        self.residents.len()
    }

    /// The skill's slot; or none, if it must wait for some of the `busy` slots to be free.
    pub fn place(&mut self, skill: &Arc<Skill>, busy: &[u32], executor: &mut dyn Executor) -> Result<Option<u32>> {
        if let Some(at) = self.residents.iter().position(|resident| resident.skill.as_ptr() == Arc::as_ptr(skill)) {
            self.residents[at..].rotate_left(1);
            return Ok(self.residents.last().map(|resident| resident.slot));
        }
        let (bytes, room) = (skill.bytes(), self.room);
        let fits = |others: &mut dyn Iterator<Item = &Resident>| {
            let (count, taken) = others.fold((0, bytes), |(count, taken), other| (count + 1, taken + other.bytes));
            count == 0 || (count < SKILL_SLOTS && taken <= room)
        };
        if !fits(&mut self.residents.iter().filter(|resident| busy.contains(&resident.slot))) {
            return Ok(None);
        }
        while !fits(&mut self.residents.iter()) {
            let idle = self.residents.iter().position(|resident| !busy.contains(&resident.slot));
            executor.set_skill(self.residents.remove(idle.expect("it fits beside the busy ones")).slot, None)?;
        }
        let slot = (1..).find(|&slot| self.residents.iter().all(|resident| resident.slot != slot)).unwrap_or_default();
        executor.set_skill(slot, Some(skill))?;
        self.residents.push(Resident { skill: Arc::downgrade(skill), slot, bytes });
        self.loads += 1;
        Ok(Some(slot))
    }

    /// Unloads those that nobody can ask for any more.
    pub fn sweep(&mut self, executor: &mut dyn Executor) -> Result<()> {
        let mut gone = self.residents.extract_if(.., |resident| resident.skill.strong_count() == 0);
        gone.try_for_each(|resident| executor.set_skill(resident.slot, None))
    }
}
