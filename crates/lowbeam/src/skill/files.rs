//! Making CMF skills, and moving them into and out of a model's file.
//!
//! Every file is written under a temporary name and then renamed, so a kill leaves the old one or the new one, whole.

use super::apply::standalone_name;
use crate::{
    codec::Codec,
    error::{Error, ErrorKind, OrKind, Result},
    files::{Contents, ModelFiles, check_apart, check_name, resolve},
    model::BaseModel,
};
use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;
use serde::Serialize;
use std::path::{Path, PathBuf};

/// A skill in a CMF file: the tensors in which a fine-tune differs from its base.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SkillInfo {
    /// The name by which it is asked for.
    pub name: String,
    /// The names of the tensors that it replaces.
    pub tensors: Vec<String>,
    /// The bytes of those tensors.
    pub bytes: u64,
    /// What the user should know about its making.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Makes a standalone skill for a CMF model, from a fine-tune or a LoRA adapter.
#[derive(Clone, Debug)]
#[must_use]
pub struct SkillBuilder {
    name: String,
    codec: Option<Codec>,
    original: Option<PathBuf>,
}

impl SkillBuilder {
    /// A name has 1 to 64 of A-Z, a-z, 0-9, `_` and `-`.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), codec: None, original: None }
    }

    /// The quantisation type of the skill's matrices. By default it is `q8_2f`, or floats beside a base of floats,
    /// since fewer bits would lose a light fine-tuning.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// The model that the base was converted from. Only that tells which matrices of a calibrated base were tuned.
    pub fn original(self, source: impl AsRef<Path>) -> Self {
        Self { original: Some(source.as_ref().into()), ..self }
    }

    /// Writes the tensors of a fine-tune that differ from the base's, or those that a LoRA adapter changes, with it
    /// merged in. `from` is a path or a hub name. `progress` gets the tensors done and their number.
    pub fn create(
        self,
        base: &ModelFiles,
        from: impl AsRef<Path>,
        output: impl AsRef<Path>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<SkillInfo> {
        let base = &base.checkpoint;
        let output = output.as_ref();
        // An empty skill, which is dropped unfinished, shows a bad name or path before any download or work.
        check_name(output, Contents::Skills)?;
        base.create_skill(output, &self.name, &[]).or_kind(ErrorKind::Output)?;

        let tuned = open_source(from.as_ref())?;
        let original = self.original.as_deref().map(open_source).transpose()?;
        check_apart(&tuned, output)?;
        if let Some(original) = &original {
            check_apart(original, output)?;
        }
        let (changes, notes) =
            lowbeam_quantize::changes(base, &tuned, original.as_ref()).map_err(Error::from_quantize)?;

        let names: Vec<&str> = changes.keys().map(String::as_str).collect();
        let mut writer = base.create_skill(output, &self.name, &names).or_kind(ErrorKind::Output)?;
        let mut bytes = 0;
        for (done, (name, change)) in (1..).zip(&changes) {
            let tensor = change.encode(name, base, self.codec.map(|codec| codec.0)).map_err(Error::from_quantize)?;
            lowbeam_models::check_replacement(base, &tensor).or_kind(ErrorKind::Model)?;
            writer.add(&tensor).or_kind(ErrorKind::Output)?;
            bytes += tensor.payload_len() as u64;
            progress(done, changes.len() as u64);
        }
        writer.finish().or_kind(ErrorKind::Output)?;
        Ok(SkillInfo { name: self.name, tensors: changes.into_keys().collect(), bytes, notes })
    }
}

/// Opens a model or a LoRA adapter by its path or its hub name.
fn open_source(source: &Path) -> Result<Checkpoint> {
    let path = resolve(source, &mut |_| {})?;
    Checkpoint::open_skill(&path).or_kind(ErrorKind::Model)
}

impl SkillInfo {
    fn new(name: &str, tensors: &[Tensor]) -> Self {
        let bytes = tensors.iter().map(|tensor| tensor.payload_len() as u64).sum();
        Self {
            name: name.into(),
            tensors: tensors.iter().map(|tensor| tensor.name().into()).collect(),
            bytes,
            notes: Vec::new(),
        }
    }
}

impl ModelFiles {
    /// The skills in a CMF file, or the one of a standalone skill.
    pub fn skills(&self) -> Result<Vec<SkillInfo>> {
        let mut skills = Vec::new();
        for name in self.checkpoint.skills() {
            let tensors = self.checkpoint.skill_tensors(name).or_kind(ErrorKind::Model)?;
            skills.push(SkillInfo::new(name, &tensors));
        }
        Ok(skills)
    }

    /// Writes one of the model's own skills as a standalone file.
    pub fn export_skill(&self, name: &str, output: impl AsRef<Path>) -> Result<SkillInfo> {
        check_name(output.as_ref(), Contents::Skills)?;
        let tensors = self.checkpoint.skill_tensors(name).or_kind(ErrorKind::NotFound)?;
        let names: Vec<&str> = tensors.iter().map(Tensor::name).collect();
        let mut writer = self.checkpoint.create_skill(output.as_ref(), name, &names).or_kind(ErrorKind::Output)?;
        for tensor in &tensors {
            writer.add(tensor).or_kind(ErrorKind::Output)?;
        }
        writer.finish().or_kind(ErrorKind::Output)?;
        Ok(SkillInfo::new(name, &tensors))
    }
}

/// Puts a standalone skill into its base's CMF file, under its own name or another.
pub fn add_skill(model: impl AsRef<Path>, skill: impl AsRef<Path>, name: Option<&str>) -> Result<SkillInfo> {
    let file = Checkpoint::open_skill(skill.as_ref()).or_kind(ErrorKind::Model)?;
    if !file.is_skill() {
        let message = format!(
            "{} is no standalone CMF skill; make one of it with `lowbeam skill create`",
            skill.as_ref().display()
        );
        return Err(Error::new(ErrorKind::Model, message));
    }
    let (base, _lock) = Checkpoint::lock(model.as_ref()).or_kind(ErrorKind::Model)?;
    file.check_base(&base).or_kind(ErrorKind::Model)?;
    let name_in_file = standalone_name(&file);
    let tensors = file.skill_tensors(name_in_file).or_kind(ErrorKind::Model)?;

    // A skill that could not run is refused before the model's file is touched.
    let planned = lowbeam_models::build(&base).or_kind(ErrorKind::Model)?;
    BaseModel { planned, checkpoint: None, codec: None }.replace_tensors(&base, &file, &tensors)?;

    let name = name.unwrap_or(name_in_file);
    base.add_skill(name, &tensors).or_kind(ErrorKind::Output)?;
    Ok(SkillInfo::new(name, &tensors))
}

/// Takes a skill out of a CMF file.
pub fn remove_skill(model: impl AsRef<Path>, name: &str) -> Result<()> {
    let (base, _lock) = Checkpoint::lock(model.as_ref()).or_kind(ErrorKind::Model)?;
    base.remove_skill(name).or_kind(ErrorKind::Output)
}
