//! Opening models and skills, and telling the user what came of it.

use crate::terminal::{
    output::{tell, tell_notes},
    progress::download_bars,
};
use anyhow::{Result, ensure};
use lowbeam::{Model, ModelFiles};
use std::{ops::Deref, path::Path};

/// A model that tells the user where it runs and what its loading left out or changed. When it is dropped, it tells
/// how many GPU kernels were compiled.
pub struct AnnouncedModel {
    model: Model,
    /// Whether to tell of compiled kernels even if there were none.
    pub always_report_kernels: bool,
}

impl AnnouncedModel {
    pub fn new(model: Model) -> Self {
        tell(format!("device: {}", model.device()));
        tell_notes(model.notes());
        Self { model, always_report_kernels: true }
    }

    /// Applies the skill that `--skill` names, if it was given.
    pub fn with_skill(mut self, source: Option<&Path>) -> Result<Self> {
        if let Some(source) = source {
            self.model = load_skill(&self.model, source)?;
        }
        Ok(self)
    }
}

impl Deref for AnnouncedModel {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

impl Drop for AnnouncedModel {
    fn drop(&mut self) {
        if let Some(count) = self.model.compiled_kernels()
            && (count > 0 || self.always_report_kernels)
        {
            tell_compiled_kernels(count);
        }
    }
}

pub fn tell_compiled_kernels(count: usize) {
    tell(format!("note: kernels compiled: {count}; the others came from the cache"));
}

/// Loads a skill, and tells the user what its loading left out.
pub fn load_skill(model: &Model, source: &Path) -> Result<Model> {
    let skill = model.skill(source)?;
    tell_notes(skill_notes(&skill));
    Ok(skill)
}

/// The notes on a skill's loading, without its base's, which come first.
pub fn skill_notes(skill: &Model) -> &[String] {
    &skill.notes()[skill.base().notes().len()..]
}

/// Loads the skills in the model's own file, and returns each with its name.
pub fn load_embedded_skills(model: &Model) -> Result<Vec<(String, Model)>> {
    let mut skills = Vec::new();
    for name in model.skills() {
        skills.push((name.to_owned(), load_skill(model, Path::new(name))?));
    }
    Ok(skills)
}

/// Opens a model's files without loading it, with a bar for any download.
pub fn open_files(source: &Path) -> Result<ModelFiles> {
    Ok(ModelFiles::open_with_progress(source, download_bars())?)
}

/// Fails for a model whose headers or tokenizer show that it cannot answer a prompt on any device.
pub fn check_runnable(files: &ModelFiles) -> Result<()> {
    ensure!(files.info()?.family != "skill", "it is a skill, not a model; run its base with --skill");
    files.tokenizer()?;
    Ok(())
}

/// What to call a model: its hub name, or the last part of its path. Clients need not learn this machine's folders.
pub fn public_name(source: &Path) -> String {
    // A path such as `.` has a last part only once it is absolute.
    if source.exists()
        && let Ok(absolute) = std::path::absolute(source)
        && let Some(name) = absolute.file_name()
    {
        return name.to_string_lossy().into_owned();
    }
    source.to_string_lossy().into_owned()
}
