//! A loaded model behind the routes, with its names, its skills and the rest that all requests share.

use crate::{
    error::{Error, Result},
    limits, registry,
    store::{MemoryStore, Store},
    telemetry::Latencies,
};
use lowbeam::{Cancel, Model};
use serde_json::{Map, Value};
use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// What a request gets for the things that it leaves out.
#[derive(Clone, Default)]
pub struct Defaults {
    /// Sampling parameters, spelled as the fields of a request.
    pub parameters: Map<String, Value>,
    /// The system prompt for the conversations that do not begin with their own.
    pub system: Option<String>,
}

/// The state that all requests for one model share.
pub struct ServedModel {
    /// The base model, without any skill.
    pub model: Model,
    /// The base model's names. There is at least one.
    pub names: Vec<String>,
    /// Whether a request may call the model by any other name too. This holds only while there can be no skill that
    /// the request might mean.
    pub accepts_any_name: bool,
    /// Each skill (a LoRA adapter or a set of replaced weights) by the name that requests give as `model`.
    skills: Mutex<BTreeMap<String, Model>>,
    /// The canonical folder that clients may load skills from. Without one, the routes for skills are off.
    pub skill_folder: Option<PathBuf>,
    pub defaults: Defaults,
    pub store: Arc<dyn Store>,
    pub latencies: Latencies,
    /// Cancels all generations, such as those that outlast a drain.
    pub shutdown: Cancel,
}

/// The base model or a skill, with the name that its replies carry.
#[derive(Clone)]
pub struct NamedModel {
    pub name: String,
    pub model: Model,
}

impl ServedModel {
    pub fn new(model: Model, name: &str) -> Self {
        Self {
            model,
            names: vec![name.to_owned()],
            accepts_any_name: true,
            skills: Mutex::default(),
            skill_folder: None,
            defaults: Defaults::default(),
            store: Arc::new(MemoryStore::default()),
            latencies: Latencies::default(),
            shutdown: Cancel::new(),
        }
    }

    /// Locks the table of skills.
    pub fn skills(&self) -> MutexGuard<'_, BTreeMap<String, Model>> {
        self.skills.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_base_name(&self, name: &str) -> bool {
        self.names.iter().any(|base_name| base_name == name)
    }

    /// The served name that a request's `model` stands for. An empty one means the base model.
    pub fn resolve(&self, requested: &str) -> Result<String> {
        let skills = self.skills();
        if skills.contains_key(requested) || self.is_base_name(requested) {
            return Ok(requested.into());
        }
        let can_mean_a_skill = !skills.is_empty() || self.skill_folder.is_some();
        if requested.is_empty() || (self.accepts_any_name && !can_mean_a_skill) {
            return Ok(self.names[0].clone());
        }
        Err(registry::not_found(requested, self.names.iter().chain(skills.keys())))
    }

    /// The base model or the skill of a served name. A skill may have been unloaded since its name was resolved.
    pub fn named(&self, name: String) -> Result<NamedModel> {
        let model = if self.is_base_name(&name) { Some(self.model.clone()) } else { self.skills().get(&name).cloned() };
        Ok(NamedModel { name, model: model.ok_or_else(registry::removed)? })
    }

    /// Serves a skill, in place of any of that name. Answers under way keep the one that they began with.
    pub fn add_skill(&self, name: &str, skill: Model) -> Result<()> {
        self.check_skill_name(name)?;
        let replaced = self.skills().insert(name.into(), skill);
        // The old skill is freed only after the lock has been released.
        drop(replaced);
        Ok(())
    }

    /// Checks that a skill could be added under this name.
    pub fn check_skill_name(&self, name: &str) -> Result<()> {
        let skills = self.skills();
        let problem = if !(1..=limits::SKILL_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            format!("a skill's name must have 1 to {} bytes, and no control characters", limits::SKILL_NAME_BYTES)
        } else if self.is_base_name(name) {
            format!("{name:?} is the base model's name; give the skill another")
        } else if skills.len() >= limits::SKILLS && !skills.contains_key(name) {
            format!("there are {} skills already, which is the limit; unload one", limits::SKILLS)
        } else {
            return Ok(());
        };
        Err(Error::new(400, problem).param("name"))
    }
}
