//! Fitting a skill to a loaded model.

use crate::{
    error::{Error, ErrorKind, OrKind, Result},
    files::resolve,
    model::{AppliedSkill, BaseModel, Model},
    task::Task,
};
use lowbeam_codec::Tensor;
use lowbeam_format::Checkpoint;
use lowbeam_models::Lora;
use lowbeam_plan::Skill;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

impl Model {
    /// This model with a skill in place of any that it has. A skill is a LoRA adapter (a PEFT folder, a hub name or a
    /// GGUF file), or a fine-tune's changed tensors (a standalone CMF skill, or the name of one in the model's file).
    ///
    /// The two share the base's weights, the KV cache and the batch. The skill is unloaded when the last model and the
    /// last generation that have it are gone.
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
        let applied = self.load_skill(source).map_err(|error| naming_source(error, source))?;
        Ok(Model { shared: self.shared.clone(), applied: Some(Arc::new(applied)) })
    }

    /// This model with no skill.
    pub fn base(&self) -> Model {
        Model { shared: self.shared.clone(), applied: None }
    }

    /// The names of the skills in the model's own file.
    pub fn skills(&self) -> Vec<&str> {
        self.shared.base.embedded_skills()
    }

    /// This model with the LoRA adapter that its Modelfile names.
    pub(crate) fn with_own_adapter(&self, adapter: &Checkpoint) -> Result<Model> {
        let mut notes = self.shared.notes.clone();
        notes.push("the Modelfile's adapter is applied as a skill, so any other skill takes its place".into());
        let skill = self.shared.base.open_lora(adapter, &mut notes);
        let skill = skill.map_err(|error| Error::new(error.kind(), format!("the Modelfile's adapter: {error}")))?;
        Ok(Model { shared: self.shared.clone(), applied: Some(Arc::new(self.give_to_engine(skill, notes)?)) })
    }

    fn load_skill(&self, source: &Path) -> Result<AppliedSkill> {
        if self.task() != Task::Generate {
            return Err(Error::invalid_option("only a generative model takes skills; merge this one into the weights"));
        }
        let mut notes = self.shared.notes.clone();
        let skill = self.shared.base.open_skill(source, &mut notes)?;
        self.give_to_engine(skill, notes)
    }

    fn give_to_engine(&self, skill: Skill, notes: Vec<String>) -> Result<AppliedSkill> {
        let skill = Arc::new(skill);
        let for_engine = skill.clone();
        self.worker()?.with_engine(move |engine| engine.load_skill(&for_engine).map_err(Error::from_engine))?;
        Ok(AppliedSkill { skill, notes })
    }
}

/// Makes an error say which skill it is about, unless it does already.
fn naming_source(error: Error, source: &Path) -> Error {
    if error.to_string().contains(&*source.to_string_lossy()) {
        return error;
    }
    Error::new(error.kind(), format!("skill {}: {error}", source.display()))
}

impl BaseModel {
    /// The names of the skills in the model's own file.
    fn embedded_skills(&self) -> Vec<&str> {
        self.checkpoint.as_ref().map(Checkpoint::skills).unwrap_or_default()
    }

    /// Opens a skill of any kind, and adds what the user should know about it to `notes`.
    fn open_skill(&self, source: &Path, notes: &mut Vec<String>) -> Result<Skill> {
        let embedded_name = source.to_str().filter(|name| self.embedded_skills().contains(name));
        if let (Some(base), Some(name)) = (&self.checkpoint, embedded_name) {
            let tensors = base.skill_tensors(name).or_kind(ErrorKind::Model)?;
            return self.replace_tensors(base, base, &tensors);
        }
        let file = Checkpoint::open_skill(&self.find_skill(source)?).or_kind(ErrorKind::Model)?;
        if file.is_adapter() {
            return self.open_lora(&file, notes);
        }
        match &self.checkpoint {
            Some(base) if file.is_skill() => self.open_standalone_skill(base, &file),
            _ => Err(Error::new(
                ErrorKind::Model,
                "this is a model, not a skill or a LoRA adapter; make a skill of it with `lowbeam skill create`",
            )),
        }
    }

    /// The path of a skill, after any download. If there is none, the error lists the names that may have been meant.
    fn find_skill(&self, source: &Path) -> Result<PathBuf> {
        let embedded = self.embedded_skills();
        match resolve(source, &mut |_| {}) {
            Err(error) if error.kind() == ErrorKind::NotFound && !embedded.is_empty() => {
                let message = format!("{error}; the model's own skills are {}", embedded.join(", "));
                Err(Error::new(ErrorKind::NotFound, message))
            }
            resolved => resolved,
        }
    }

    fn open_lora(&self, file: &Checkpoint, notes: &mut Vec<String>) -> Result<Skill> {
        let lora = Lora::new(&self.planned, file).or_kind(ErrorKind::Model)?;
        notes.extend(lora.skipped.iter().map(|part| format!("skipped {part} of the skill")));
        if let Some(base) = &self.checkpoint {
            notes.extend(file.base_warning(base));
        }
        lora.skill().or_kind(ErrorKind::Model)
    }

    fn open_standalone_skill(&self, base: &Checkpoint, file: &Checkpoint) -> Result<Skill> {
        file.check_base(base).or_kind(ErrorKind::Model)?;
        let mut tensors = file.skill_tensors(standalone_name(file)).or_kind(ErrorKind::Model)?;
        // The tensors are copied, since the skill may be paged in again after its file has been overwritten.
        for tensor in &mut tensors {
            *tensor = tensor.owned().or_kind(ErrorKind::Model)?;
        }
        self.replace_tensors(base, file, &tensors)
    }

    /// Makes the skill that is `base` with `tensors`, from `file`, in place of its own of the same names. It builds the
    /// changed model's plan just as the base's was built, so that the two differ only in those weights.
    pub(super) fn replace_tensors(&self, base: &Checkpoint, file: &Checkpoint, tensors: &[Tensor]) -> Result<Skill> {
        let changed = lowbeam_models::replace(base, file, tensors).or_kind(ErrorKind::Model)?;
        let mut with_head = None;
        if self.planned.plan.mtp_head().is_some() {
            with_head = lowbeam_models::build_with_head_for(&changed, self.planned.images).or_kind(ErrorKind::Model)?;
        }
        let mut planned = match with_head {
            Some(model) => model,
            None => lowbeam_models::build_for(&changed, self.planned.images).or_kind(ErrorKind::Model)?,
        };
        planned.fit_to_context(self.planned.fitted_context).or_kind(ErrorKind::Model)?;
        let mut plan = planned.plan;
        if let Some(codec) = self.codec {
            codec.quantise(&mut plan)?;
        }
        let no_loras = BTreeMap::new();
        Skill::new(&self.planned.plan, &plan, no_loras).or_kind(ErrorKind::Model)
    }
}

/// The name of the one skill in a standalone file.
pub(super) fn standalone_name(file: &Checkpoint) -> &str {
    file.skills().first().copied().unwrap_or_default()
}
