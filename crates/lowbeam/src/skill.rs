//! Skills of a loaded model.

use crate::{Codec, Error, ErrorKind, Model, Result, download, error::OrKind};
use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;
use lowbeam_models::Lora;
use lowbeam_plan::Skill;
use std::{collections::BTreeMap, path::Path, sync::Arc};

/// What skills are fitted to. Its weights stay in their files.
pub(crate) struct Base {
    pub model: lowbeam_models::Model,
    /// A random model has none.
    pub checkpoint: Option<Checkpoint>,
    /// What it was quantised to while it loaded.
    pub codec: Option<Codec>,
}

pub(crate) struct Applied {
    pub skill: Arc<Skill>,
    /// The model's, and then its own.
    pub notes: Vec<String>,
}

impl Model {
    /// This model with a skill in place of any that it has: the name of one in its own file, a standalone CMF skill, or a
    /// LoRA (a PEFT folder, a hub name or a GGUF file).
    ///
    /// The two share the base's weights, the cache and the batch. The skill is unloaded when the last model and the last
    /// generation that have it are gone.
    ///
    /// ```no_run
    /// # use lowbeam::{GenerateOptions, Model};
    /// let base = Model::load("model.cmf")?;
    /// let lawyer = base.skill("adapters/law")?;
    /// println!("{}", lawyer.chat()?.send("What is a tort?", &GenerateOptions::new())?.text()?);
    /// # Ok::<(), lowbeam::Error>(())
    /// ```
    pub fn skill(&self, source: impl AsRef<Path>) -> Result<Model> {
        let source = source.as_ref();
        let named = |error: Error| match error.to_string().contains(&*source.to_string_lossy()) {
            true => error,
            false => Error::new(error.kind(), format!("skill {}: {error}", source.display())),
        };
        let (skill, notes) = self.0.base.open(source).map_err(named)?;
        let skill = Arc::new(skill);
        let loading = skill.clone();
        self.0.worker.with(move |engine| engine.load_skill(&loading).map_err(Error::engine)).map_err(named)?;
        let notes = self.0.notes.iter().cloned().chain(notes).collect();
        Ok(Model(self.0.clone(), Some(Arc::new(Applied { skill, notes }))))
    }

    /// This model with no skill.
    pub fn base(&self) -> Model {
        Model(self.0.clone(), None)
    }

    /// The names of the skills in the model's own file.
    pub fn skills(&self) -> Vec<&str> {
        self.0.base.checkpoint.as_ref().map(Checkpoint::skills).unwrap_or_default()
    }

    pub(crate) fn applied(&self) -> Option<Arc<Skill>> {
        self.1.as_ref().map(|applied| applied.skill.clone())
    }
}

impl Drop for Model {
    /// An idle engine must be told that it may unload the skill.
    fn drop(&mut self) {
        if self.1.take().and_then(Arc::into_inner).is_some() {
            self.0.worker.wake();
        }
    }
}

impl Base {
    /// The skill, and what the user should know about it.
    fn open(&self, source: &Path) -> Result<(Skill, Vec<String>)> {
        let names = self.checkpoint.as_ref().map(Checkpoint::skills).unwrap_or_default();
        if let Some((base, name)) = self.checkpoint.as_ref().zip(source.to_str().filter(|name| names.contains(name))) {
            return Ok((self.replace(base, base, name)?, Vec::new()));
        }
        let path = download::resolve(source, &mut |_| {}).map_err(|error| match error.kind() {
            ErrorKind::NotFound if !names.is_empty() => {
                Error::new(ErrorKind::NotFound, format!("{error}; the model's own skills are {}", names.join(", ")))
            }
            _ => error,
        })?;
        let file = Checkpoint::open_skill(&path).or_kind(ErrorKind::Model)?;
        if file.is_adapter() {
            let lora = Lora::new(&self.model, &file).or_kind(ErrorKind::Model)?;
            let skipped = lora.skipped.iter().map(|part| format!("skipped {part} of the skill"));
            let warning = self.checkpoint.as_ref().and_then(|base| file.base_warning(base));
            return Ok((lora.skill().or_kind(ErrorKind::Model)?, skipped.chain(warning).collect()));
        }
        let not_one = "this is a model, not a skill or a LoRA; make a skill of it with `lowbeam skill create`";
        let base = self.checkpoint.as_ref().filter(|_| file.is_skill()).ok_or(not_one).or_kind(ErrorKind::Model)?;
        file.check_base(base).or_kind(ErrorKind::Model)?;
        Ok((self.replace(base, &file, file.skills().first().copied().unwrap_or_default())?, Vec::new()))
    }

    fn replace(&self, base: &Checkpoint, file: &Checkpoint, name: &str) -> Result<Skill> {
        let mut tensors = file.skill_tensors(name).or_kind(ErrorKind::Model)?;
        // A skill may be paged in again after its own file has been overwritten.
        for tensor in tensors.iter_mut().filter(|_| file.is_skill()) {
            *tensor = tensor.owned().or_kind(ErrorKind::Model)?;
        }
        self.fit(base, file, &tensors)
    }

    pub fn fit(&self, base: &Checkpoint, file: &Checkpoint, tensors: &[Tensor]) -> Result<Skill> {
        let changed = lowbeam_models::replace(base, file, tensors).or_kind(ErrorKind::Model)?;
        let with_head = self.model.plan.mtp_head().and_then(|_| lowbeam_models::build_with_head(&changed).transpose());
        let mut plan = with_head.unwrap_or_else(|| lowbeam_models::build(&changed)).or_kind(ErrorKind::Model)?.plan;
        self.codec.map(|codec| codec.apply(&mut plan)).transpose()?;
        Skill::new(&self.model.plan, &plan, BTreeMap::new()).or_kind(ErrorKind::Model)
    }
}
