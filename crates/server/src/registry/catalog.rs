//! What a server of several models is told about them before any is loaded.

use super::{card::ModelCard, keep_alive::KeepAlive};
use crate::served::Defaults;
use lowbeam::{MemoryBudget, Model};
use std::sync::Arc;

/// The models to serve.
pub struct Catalog {
    /// Those that there are at the start.
    pub entries: Vec<Arc<CatalogEntry>>,
    pub rescan: RescanFn,
}

/// Lists the models again, when a client lists them or names one that is not loaded. It may block. A model that has not
/// changed must come as the same `Arc` each time.
pub type RescanFn = Box<dyn FnMut() -> Vec<Arc<CatalogEntry>> + Send>;

/// Loads a model within the budget that all of a server's models share.
pub type LoadFn = Box<dyn Fn(&MemoryBudget) -> Result<LoadedModel, LoadError> + Send + Sync>;

/// A model that may be loaded.
pub struct CatalogEntry {
    /// Its name, and then its aliases.
    pub names: Vec<String>,
    /// The names of the skills that it is loaded with.
    pub skill_names: Vec<String>,
    pub card: Arc<ModelCard>,
    /// The context length that it is loaded with, if that is not its own.
    pub context: Option<usize>,
    /// Whether it takes images with the options that it is loaded with.
    pub takes_images: bool,
    pub defaults: Defaults,
    /// Whether it answers the requests that name no model.
    pub is_default: bool,
    pub keep_alive: KeepAlive,
    /// The most requests that may wait for it to load.
    pub max_waiting: usize,
    pub load: LoadFn,
}

/// A model and its skills, with one for each of its entry's `skill_names`.
pub struct LoadedModel {
    pub model: Model,
    pub skills: Vec<Model>,
}

/// Why a model was not loaded.
pub enum LoadError {
    /// Other models of the budget hold the memory, and the error tells which.
    CrowdedOut(lowbeam::Error),
    /// The cause, in words that clients may see.
    Failed(String),
}

impl CatalogEntry {
    /// All names that lead to this model.
    pub fn served_names(&self) -> impl Iterator<Item = &String> {
        self.names.iter().chain(&self.skill_names)
    }
}
