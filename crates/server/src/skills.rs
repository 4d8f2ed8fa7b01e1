//! The skills that are served, and the routes that load and unload them.

use crate::{
    error::{Error, Result},
    job::Served,
    limits,
    protocol::{Context, fields::Object, models},
};
use lowbeam::{ErrorKind, Model};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

#[derive(Default)]
pub struct Skills {
    by_name: Mutex<BTreeMap<String, Model>>,
    /// Where clients may load skills from. With none, the routes are off.
    pub folder: Option<PathBuf>,
}

impl Skills {
    pub fn all(&self) -> MutexGuard<'_, BTreeMap<String, Model>> {
        self.by_name.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn folder(&self) -> Result<&Path> {
        let off = "skills cannot be loaded or unloaded here; start the server with --skill-folder to allow it";
        self.folder.as_deref().ok_or_else(|| Error::new(403, off).code("skill_routes_off"))
    }
}

impl Served {
    /// Serves a skill, in place of any of that name. Answers under way keep the one that they began with.
    pub fn add_skill(&self, name: &str, skill: Model) -> Result<()> {
        self.check_skill_name(name)?;
        let replaced = self.skills.all().insert(name.into(), skill);
        drop(replaced);
        Ok(())
    }

    fn check_skill_name(&self, name: &str) -> Result<()> {
        let (most, skills) = (limits::SKILL_NAME_BYTES, self.skills.all());
        let problem = if !(1..=most).contains(&name.len()) || name.contains(char::is_control) {
            format!("a skill's name must have 1 to {most} bytes, and no control characters")
        } else if self.names.iter().any(|own| own == name) {
            format!("{name:?} is the base model's name; give the skill another")
        } else if skills.len() >= limits::SKILLS && !skills.contains_key(name) {
            format!("there are {} skills already, which is the limit; unload one", limits::SKILLS)
        } else {
            return Ok(());
        };
        Err(Error::new(400, problem).param("name"))
    }
}

pub fn load(mut request: Object, context: &Context) -> Result<Value> {
    let served = context.served;
    let folder = served.skills.folder()?;
    let name = request.string("name").unwrap_or_default();
    let path = request.get::<String>("path").unwrap_or_else(|| name.clone());
    request.findings.check()?;
    served.check_skill_name(&name)?;
    let skill = served.model.skill(inside(folder, Path::new(&path))?).map_err(|error| {
        // Clients need not learn this machine's folders.
        let message = error.to_string().replace(&format!("{}{}", folder.display(), std::path::MAIN_SEPARATOR), "");
        Error::new(if error.kind() == ErrorKind::Device { 500 } else { 400 }, message).param("path")
    })?;
    served.add_skill(&name, skill)?;
    models::retrieve(&name, served)
}

pub fn unload(name: &str, served: &Served) -> Result<Value> {
    served.skills.folder()?;
    let removed = served.skills.all().remove(name);
    removed.ok_or_else(|| Error::new(404, format!("there is no skill {name:?}")).code("model_not_found"))?;
    Ok(json!({ "id": name, "object": "model", "deleted": true }))
}

/// A path within a canonical folder. No link may lead out of it: neither on the way, nor among the files that a skill
/// could be read from.
fn inside(folder: &Path, path: &Path) -> Result<PathBuf> {
    let find = || {
        let plain = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let found =
            plain.then(|| folder.join(path).canonicalize().ok()).flatten().filter(|found| found.starts_with(folder))?;
        let entries = if found.is_dir() { &found } else { found.parent()? }.read_dir().ok()?;
        let stays = |entry: std::fs::DirEntry| {
            let is_read = [".json", ".safetensors", ".gguf", ".cmf", ".jinja"]
                .iter()
                .any(|end| entry.file_name().to_string_lossy().ends_with(end));
            let leaves = entry.path().canonicalize().is_ok_and(|target| !target.starts_with(folder));
            !(is_read && leaves)
        };
        entries.flatten().all(stays).then_some(found)
    };
    find().ok_or_else(|| {
        let message = format!("{path:?} is not in the server's folder of skills, or a link there leads out of it");
        Error::new(404, message).param("path")
    })
}
