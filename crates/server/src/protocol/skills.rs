//! `/v1/skills`: loads and unloads skills (LoRA adapters and CMF skill files) while the server runs.

use super::fields::Object;
use crate::{
    error::{Error, Result},
    registry::Registry,
    served::ServedModel,
};
use lowbeam::ErrorKind;
use serde_json::{Value, json};
use std::{
    fs::DirEntry,
    path::{Component, MAIN_SEPARATOR, Path, PathBuf},
};

/// The endings of the files that loading a skill may read.
const SKILL_FILE_ENDINGS: [&str; 5] = [".json", ".safetensors", ".gguf", ".cmf", ".jinja"];

/// Returns the skill's name.
pub fn load(mut request: Object, registry: &Registry) -> Result<String> {
    let (served, folder) = model_and_skill_folder(registry)?;
    let name = request.require_string("name").unwrap_or_default();
    let relative_path = PathBuf::from(request.take_as::<String>("path").unwrap_or_else(|| name.clone()));
    request.findings.check()?;
    served.check_skill_name(&name)?;

    let path = resolve_inside(folder, &relative_path).ok_or_else(|| {
        let problem = "is not in the server's folder of skills, or a link there leads out of it";
        Error::new(404, format!("{relative_path:?} {problem}")).param("path")
    })?;
    let skill = served.model.skill(path).map_err(|error| {
        let status = if error.kind() == ErrorKind::Device { 500 } else { 400 };
        // Clients need not learn this machine's folders.
        let message = error.to_string().replace(&format!("{}{MAIN_SEPARATOR}", folder.display()), "");
        Error::new(status, message).param("path")
    })?;
    served.add_skill(&name, skill)?;
    Ok(name)
}

pub fn unload(name: &str, registry: &Registry) -> Result<Value> {
    let (served, _) = model_and_skill_folder(registry)?;
    let removed = served.skills().remove(name);
    if removed.is_none() {
        return Err(Error::new(404, format!("there is no skill {name:?}")).code("model_not_found"));
    }
    Ok(json!({ "id": name, "object": "model", "deleted": true }))
}

/// Refuses the request if the server has no folder of skills, which only one with a single model can have.
fn model_and_skill_folder(registry: &Registry) -> Result<(&ServedModel, &Path)> {
    let message = "skills cannot be loaded or unloaded here; start the server with --skill-folder to allow it";
    let found = registry.single_model().and_then(|served| Some((served, served.skill_folder.as_deref()?)));
    found.ok_or_else(|| Error::new(403, message).code("skill_routes_off"))
}

/// Resolves a client's path within the canonical `folder`. No link may lead out of that: neither on the way, nor among
/// the files that the skill could be read from.
fn resolve_inside(folder: &Path, relative_path: &Path) -> Option<PathBuf> {
    let only_descends = relative_path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if !only_descends {
        return None;
    }
    let resolved = folder.join(relative_path).canonicalize().ok()?;
    if !resolved.starts_with(folder) {
        return None;
    }
    let containing_folder = if resolved.is_dir() { &resolved } else { resolved.parent()? };
    let mut entries = containing_folder.read_dir().ok()?.flatten();
    let has_escaping_link = entries.any(|entry| is_skill_file_outside(&entry, folder));
    (!has_escaping_link).then_some(resolved)
}

fn is_skill_file_outside(entry: &DirEntry, folder: &Path) -> bool {
    let name = entry.file_name();
    let may_be_read = SKILL_FILE_ENDINGS.iter().any(|ending| name.to_string_lossy().ends_with(ending));
    may_be_read && entry.path().canonicalize().is_ok_and(|target| !target.starts_with(folder))
}
