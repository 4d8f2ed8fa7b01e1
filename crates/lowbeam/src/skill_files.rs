//! Making CMF skills, and moving them into and out of a model's file.
//!
//! Every file is written under a temporary name and then renamed, so a kill leaves the old one or the new one, whole.

use crate::{
    Codec, Error, ErrorKind, ModelFiles, Result,
    convert::failure,
    download,
    error::OrKind,
    output::{check_apart, check_name},
    skill::Base,
};
use lowbeam_codec::Tensor;
use lowbeam_format::{Checkpoint, CmfWriter};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// A skill in a CMF file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SkillInfo {
    /// What it is asked for by.
    pub name: String,
    /// The names of the tensors that it replaces.
    pub tensors: Vec<String>,
    /// The bytes of its own.
    pub bytes: u64,
    /// What the user should know about its making.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// Makes a standalone skill for a CMF model, from a fine-tune or a LoRA.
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

    /// Of the skill's matrices. By default, `q8_2f`, or floats beside a base of floats: fewer bits lose a light tuning.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    /// The model that the base was converted from. Only that tells which matrices of a calibrated base were tuned.
    pub fn original(self, source: impl AsRef<Path>) -> Self {
        Self { original: Some(source.as_ref().into()), ..self }
    }

    /// Writes the tensors of a fine-tune that differ from the base's, or those that a LoRA changes, with it added in.
    /// `from` is a path or a hub name. `progress` gets the tensors done and their number.
    pub fn create(
        self,
        base: &ModelFiles,
        from: impl AsRef<Path>,
        output: impl AsRef<Path>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<SkillInfo> {
        let (base, output) = (&base.checkpoint, output.as_ref());
        // What can be refused without the work is refused first.
        check_name(output)?;
        base.create_skill(output, &self.name, &[]).or_kind(ErrorKind::Output)?;
        let open =
            |source: &Path| Checkpoint::open_skill(&download::resolve(source, &mut |_| {})?).or_kind(ErrorKind::Model);
        let (from, original) = (open(from.as_ref())?, self.original.as_deref().map(open).transpose()?);
        [&from].into_iter().chain(&original).try_for_each(|source| check_apart(source, output))?;
        let (changes, notes) = lowbeam_quantize::changes(base, &from, original.as_ref()).map_err(failure)?;
        let names: Vec<&str> = changes.keys().map(String::as_str).collect();
        let (mut writer, mut bytes) = (base.create_skill(output, &self.name, &names).or_kind(ErrorKind::Output)?, 0);
        for (done, (name, change)) in (1..).zip(&changes) {
            let tensor = change.encode(name, base, self.codec.map(|codec| codec.0)).map_err(failure)?;
            lowbeam_models::check_replacement(base, &tensor).or_kind(ErrorKind::Model)?;
            writer.add(&tensor).or_kind(ErrorKind::Output)?;
            bytes += tensor.payload_len() as u64;
            progress(done, changes.len() as u64);
        }
        writer.finish().or_kind(ErrorKind::Output)?;
        Ok(SkillInfo { name: self.name, tensors: changes.into_keys().collect(), bytes, notes })
    }
}

impl SkillInfo {
    fn of(name: &str, tensors: &[Tensor]) -> Self {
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
        let describe = |name| Ok(SkillInfo::of(name, &self.checkpoint.skill_tensors(name).or_kind(ErrorKind::Model)?));
        self.checkpoint.skills().into_iter().map(describe).collect()
    }

    /// Writes one of the model's own skills as a standalone file.
    pub fn export_skill(&self, name: &str, output: impl AsRef<Path>) -> Result<SkillInfo> {
        check_name(output.as_ref())?;
        let tensors = self.checkpoint.skill_tensors(name).or_kind(ErrorKind::NotFound)?;
        let names: Vec<&str> = tensors.iter().map(Tensor::name).collect();
        let write = |mut writer: CmfWriter| {
            tensors.iter().try_for_each(|tensor| writer.add(tensor)).and_then(|()| writer.finish())
        };
        self.checkpoint.create_skill(output.as_ref(), name, &names).and_then(write).or_kind(ErrorKind::Output)?;
        Ok(SkillInfo::of(name, &tensors))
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
    let own = file.skills().first().copied().unwrap_or_default();
    let (name, tensors) = (name.unwrap_or(own), file.skill_tensors(own).or_kind(ErrorKind::Model)?);
    let model = lowbeam_models::build(&base).or_kind(ErrorKind::Model)?;
    Base { model, checkpoint: None, codec: None }.fit(&base, &file, &tensors)?;
    base.add_skill(name, &tensors).or_kind(ErrorKind::Output)?;
    Ok(SkillInfo::of(name, &tensors))
}

/// Takes a skill out of a CMF file.
pub fn remove_skill(model: impl AsRef<Path>, name: &str) -> Result<()> {
    let (base, _lock) = Checkpoint::lock(model.as_ref()).or_kind(ErrorKind::Model)?;
    base.remove_skill(name).or_kind(ErrorKind::Output)
}
