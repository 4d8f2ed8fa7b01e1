//! How one of several models is to be loaded, whenever a request needs it.
//!
//! All that can be done beforehand is: files are downloaded or read, and options are checked. Loading then opens only
//! paths on this machine, and writes only to the log, which never blocks.

use super::args::{NamedSkill, ServeArgs};
use crate::{
    args::SetIfGiven,
    model::skill_notes,
    terminal::{input::read_file, progress::download_bars},
};
use anyhow::{Result, ensure};
use lowbeam::{Draft, MemoryBudget, Model, ModelBuilder, ModelFiles, internal::local_source};
use lowbeam_server::{CatalogEntry, Defaults, KeepAlive, LoadError, LoadedModel, ModelCard};
use std::{
    path::{MAIN_SEPARATOR, Path, PathBuf},
    sync::Arc,
};

pub struct Recipe {
    /// The model's own options. It has at least one `name`, and its skills and any draft model are local.
    args: ServeArgs,
    source: PathBuf,
    card: Arc<ModelCard>,
    chat_template: Option<String>,
    defaults: Defaults,
}

impl Recipe {
    /// `shares_context` says that `--context` was given for all models, and so only shortens a model's own.
    pub fn new(mut args: ServeArgs, source: &Path, shares_context: bool) -> Result<Self> {
        let defaults = Defaults { parameters: args.sampling.settings()?.parameters, system: args.system.clone() };
        let chat_template = args.chat_template.as_deref().map(read_file).transpose()?;
        let source = local_source(source, download_bars())?;
        let card = Arc::new(ModelCard::read(&source)?);
        ensure!(card.info.layers > 0, "this is a skill, not a model; serve its base, with --skill");
        if let Some(mmproj) = &args.load.mmproj {
            ModelFiles::open(&source)?.with_mmproj(mmproj)?.info()?;
        }
        if shares_context {
            args.load.context = args.load.context.map(|context| context.min(card.info.context));
        }
        if let Some(Draft::Model(draft)) = &mut args.load.draft {
            *draft = local_source(draft, download_bars())?;
        }
        for skill in &mut args.skill {
            skill.source = local_source(&skill.source, download_bars())?;
        }
        // Several models may have skills of one name in their files, so each is served under its model's name too.
        for skill in &card.skills {
            args.skill.push(NamedSkill { name: format!("{}:{skill}", args.name[0]), source: skill.into() });
        }
        Ok(Self { args, source, card, chat_template, defaults })
    }

    pub fn into_entry(self) -> CatalogEntry {
        let args = &self.args;
        CatalogEntry {
            names: args.name.clone(),
            skill_names: args.skill.iter().map(|skill| skill.name.clone()).collect(),
            card: self.card.clone(),
            context: args.load.context,
            takes_images: !args.load.no_mmproj && (self.card.info.images || args.load.mmproj.is_some()),
            defaults: self.defaults.clone(),
            is_default: args.default_model.as_ref().is_some_and(|default| args.name.contains(default)),
            keep_alive: args.keep_alive.unwrap_or(KeepAlive::DEFAULT),
            max_waiting: args.sequences.saturating_add(args.queue),
            load: Box::new(move |budget| self.load(budget).map_err(|error| self.explain(error))),
        }
    }

    fn load(&self, budget: &MemoryBudget) -> lowbeam::Result<LoadedModel> {
        let model = self
            .args
            .model_builder()
            .set_if_given(self.chat_template.clone(), ModelBuilder::chat_template)
            .on_warning(|warning| tracing::warn!("{warning}"))
            .on_load_progress(|_| {})
            .budget(budget)
            .load(&self.source)?;
        let skills = self.args.skill.iter().map(|skill| model.skill(&skill.source));
        let skills: Vec<Model> = skills.collect::<lowbeam::Result<_>>()?;

        for note in model.notes().iter().chain(skills.iter().flat_map(skill_notes)) {
            tracing::info!("{}: {note}", self.args.name[0]);
        }
        Ok(LoadedModel { model, skills })
    }

    /// Logs a failure whole, and returns it without this machine's folders, which clients need not learn.
    fn explain(&self, error: lowbeam::Error) -> LoadError {
        if error.is_crowded_out() {
            return LoadError::CrowdedOut(error);
        }
        tracing::error!("{} could not be loaded: {error}", self.args.name[0]);
        let mut paths = vec![self.source.as_path()];
        paths.extend(self.card.info.files.iter().map(Path::new));
        paths.extend(self.args.skill.iter().map(|skill| skill.source.as_path()));
        paths.extend(self.args.load.mmproj.as_deref());
        if let Some(Draft::Model(draft)) = &self.args.load.draft {
            paths.push(draft);
        }
        let parents = paths.into_iter().filter_map(Path::parent).filter(|folder| folder.parent().is_some());
        let mut folders: Vec<String> = parents.map(|folder| format!("{}{MAIN_SEPARATOR}", folder.display())).collect();
        // A folder must go before those that it is in.
        folders.sort_by_key(String::len);
        LoadError::Failed(folders.iter().rev().fold(error.to_string(), |message, folder| message.replace(folder, "")))
    }
}
