//! The models of a server that has several: those that were named, or all that are downloaded.

use super::{
    args::ServeArgs,
    config::{ConfiguredModel, MODEL_OPTIONS},
    options::{Options, Setting},
    recipe::Recipe,
};
use crate::{
    error::{Usage, one_line},
    terminal::output::tell,
};
use anyhow::{Context, Result, bail, ensure};
use lowbeam::{Download, Draft};
use lowbeam_server::{Catalog, CatalogEntry};
use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

/// Each of several models has fewer parallel slots than a lone one, since a slot may need a state of its own.
const DEFAULT_SEQUENCES: &str = "8";

/// The catalog for the models of the command line, which `args` has, and those of a file. With none of either, it is
/// of all that are downloaded. `shared` holds the options that each model has unless it says otherwise.
pub fn build(args: &ServeArgs, shared: &Options, configured: Vec<ConfiguredModel>) -> Result<Catalog> {
    ensure!(args.skill_folder.is_none(), Usage("--skill-folder needs a lone model that stays loaded; use --skill"));
    let has_one_model = args.models.len() == 1 && configured.is_empty();
    ensure!(
        has_one_model || !MODEL_OPTIONS.iter().any(|name| shared.has(name)),
        Usage("--name, --skill, --mmproj and --chat-template are for one model; with several, use a --config file")
    );
    let mut defaults = Options::default();
    defaults.set("sequences", Setting::Values(vec![DEFAULT_SEQUENCES.into()]));
    let shared = defaults.overridden_by(shared);

    let named =
        args.models.iter().map(|source| ConfiguredModel { source: source.clone(), options: Options::default() });
    let models: Vec<ConfiguredModel> = named.chain(configured).collect();
    let catalog = if models.is_empty() { of_downloads(args, shared)? } else { of_named(&models, &shared)? };
    check_names(&catalog.entries, args.default_model.as_deref())?;
    Ok(catalog)
}

/// Downloads whatever is missing, and fails if any model could not run.
fn of_named(models: &[ConfiguredModel], shared: &Options) -> Result<Catalog> {
    let mut entries = Vec::new();
    // A check opens the devices, which is slow, so models with equal options share one.
    let mut checked = HashSet::new();
    for ConfiguredModel { source, options } in models {
        let all_options = shared.overridden_by(options);
        let mut args = all_options.parse(&[])?;
        if args.name.is_empty() {
            args.name.push(crate::model::public_name(source));
        }
        let name = args.name[0].clone();
        let which = || format!("model {name}");
        if checked.insert(all_options.without(&MODEL_OPTIONS)) {
            args.model_builder().check().with_context(which)?;
        }
        let recipe = Recipe::new(args, source, !options.has("context")).with_context(which)?;
        entries.push(Arc::new(recipe.into_entry()));
    }
    Ok(Catalog { entries: entries.clone(), rescan: Box::new(move || entries.clone()) })
}

/// Looks in the Hugging Face cache and in Ollama's store each time that it is asked.
fn of_downloads(args: &ServeArgs, shared: Options) -> Result<Catalog> {
    ensure!(
        !matches!(args.load.draft, Some(Draft::Model(_))),
        Usage("a draft model suits only some models; name those, or give it in their tables of a --config file")
    );
    args.model_builder().check()?;
    args.sampling.settings()?;
    let mut downloads = Downloads { shared, known: HashMap::new() };
    // A cache that cannot be read is an error now, and later leaves the list as it was.
    let entries = downloads.scan(&|problem| tell(format!("note: {problem}")))?;
    if entries.is_empty() {
        tell("note: no models are downloaded; any that you get with `lowbeam pull owner/name` will be served");
    }
    let mut latest = entries.clone();
    let rescan = Box::new(move || {
        match downloads.scan(&|problem| tracing::warn!("{problem}")) {
            Ok(scanned) => latest = scanned,
            Err(error) => tracing::warn!("the downloaded models cannot be listed: {}", one_line(&error)),
        }
        latest.clone()
    });
    Ok(Catalog { entries, rescan })
}

struct Downloads {
    shared: Options,
    /// What became of each download, by its name and its path. It is `None` for one that cannot run.
    known: HashMap<(String, PathBuf), Option<Arc<CatalogEntry>>>,
}

impl Downloads {
    /// The downloads that can run. `report` is told once of each that cannot.
    fn scan(&mut self, report: &dyn Fn(&str)) -> Result<Vec<Arc<CatalogEntry>>> {
        // A model of the hub is opened by its path, since its name would download it again once it was removed.
        let from_hub = lowbeam::downloads()?.into_iter().map(|download| (download.path.clone(), download));
        let from_ollama = lowbeam::ollama_models().into_iter().map(|download| (download.name.clone().into(), download));
        let mut found = HashMap::new();
        let mut entries = Vec::new();
        for (source, Download { name, path, .. }) in from_hub.chain(from_ollama) {
            let key = (name.clone(), path);
            let entry = self.known.remove(&key).unwrap_or_else(|| {
                let entry = self.entry(&name, &source);
                entry.inspect_err(|error| report(&format!("not serving {name}: {}", one_line(error)))).ok()
            });
            entries.extend(entry.clone());
            found.insert(key, entry);
        }
        self.known = found;
        Ok(entries)
    }

    fn entry(&self, name: &str, source: &Path) -> Result<Arc<CatalogEntry>> {
        let mut args = self.shared.parse(&[])?;
        args.name = vec![name.to_owned()];
        Ok(Arc::new(Recipe::new(args, source, true)?.into_entry()))
    }
}

/// Refuses a name that would lead to two models, and a default model that is none of them.
fn check_names(entries: &[Arc<CatalogEntry>], default_model: Option<&str>) -> Result<()> {
    let mut seen = HashSet::new();
    for name in entries.iter().flat_map(|entry| entry.served_names()) {
        ensure!(seen.insert(name), "two models or skills are called {name}; give each its own name in a --config file");
    }
    if let Some(name) = default_model.filter(|_| !entries.iter().any(|entry| entry.is_default)) {
        let names: Vec<&str> = entries.iter().map(|entry| entry.names[0].as_str()).collect();
        bail!("the default model {name} is not served; choose among: {}", names.join(", "));
    }
    Ok(())
}
