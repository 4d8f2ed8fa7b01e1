//! The models behind the routes: one that stays loaded, or several that take turns in memory.
//!
//! A request gets a [`Lease`] on its model, and keeps it until its answer has been sent. With several models, `pool`
//! has them from a [`Catalog`], and its `loader` thread loads and unloads them as the `schedule` decides.

mod card;
mod catalog;
mod keep_alive;
mod loader;
mod names;
mod pool;
mod schedule;
mod status;

pub use card::{Abilities, ModelCard};
pub use catalog::{Catalog, CatalogEntry, LoadError, LoadedModel};
pub use keep_alive::KeepAlive;
pub use names::{not_found, removed};
pub use pool::Pool;
pub use status::{ModelStatus, Residence};

use crate::{error::Result, served::ServedModel};
use lowbeam::Task;
use pool::Hold;
use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

/// All that a server serves.
pub enum Registry {
    Single(SingleModel),
    Several(Arc<Pool>),
}

/// A model that was loaded before the server began, and stays until it ends.
pub struct SingleModel {
    served: Arc<ServedModel>,
    /// Where its files are, if it has any.
    source: Option<PathBuf>,
    card: OnceLock<Arc<ModelCard>>,
}

/// The use of a loaded model, which is not unloaded while this lasts.
pub struct Lease {
    pub served: Arc<ServedModel>,
    /// It comes last, so that the model has no other user by the time that the pool hears of the lease's end.
    _hold: Option<Hold>,
}

/// What a request's `model` stands for.
pub struct Target {
    /// The name as it is served, which the request may have spelled another way.
    pub name: String,
    pub task: Task,
    /// Which model of a pool it is. A single model has 0.
    id: schedule::ModelId,
}

impl Registry {
    pub fn single(served: ServedModel, source: Option<PathBuf>) -> Self {
        Self::Single(SingleModel { served: Arc::new(served), source, card: OnceLock::new() })
    }

    /// Finds a model or a skill by name, and loads nothing. The name is only ever compared with those that are served.
    pub async fn find(&self, requested: Option<&str>) -> Result<Target> {
        let requested = requested.unwrap_or_default();
        match self {
            Self::Single(SingleModel { served, .. }) => {
                let is_served = |name: &String| served.is_base_name(name) || served.skills().contains_key(name);
                let spelling = names::spellings(requested).into_iter().find(is_served);
                let name = served.resolve(spelling.as_deref().unwrap_or(requested))?;
                Ok(Target { name, task: served.model.task(), id: 0 })
            }
            Self::Several(pool) => pool.find(requested).await,
        }
    }

    /// Waits until a model is loaded. `keep_alive` changes how long it then stays, until it is next unloaded.
    pub async fn lease(&self, target: &Target, keep_alive: Option<KeepAlive>) -> Result<Lease> {
        match self {
            Self::Single(single) => Ok(Lease { served: single.served.clone(), _hold: None }),
            Self::Several(pool) => pool.lease(target.id, keep_alive).await,
        }
    }

    /// Whether models are ever unloaded. A single one is not.
    pub fn can_unload(&self) -> bool {
        self.pool().is_some()
    }

    /// Unloads a model as soon as it has no requests, if it [can be](Self::can_unload).
    pub fn unload(&self, target: &Target) {
        if let Some(pool) = self.pool() {
            pool.unload_when_idle(target.id);
        }
    }

    /// The model of a server that has only one, which is always loaded.
    pub fn single_model(&self) -> Option<&ServedModel> {
        match self {
            Self::Single(single) => Some(&single.served),
            Self::Several(_) => None,
        }
    }

    /// The models of a server that loads and unloads them.
    pub fn pool(&self) -> Option<&Arc<Pool>> {
        match self {
            Self::Single(_) => None,
            Self::Several(pool) => Some(pool),
        }
    }

    /// Every model as it is now. Unlike [`list`](Self::list), this never reads the disk.
    pub fn statuses(&self) -> Vec<ModelStatus> {
        match self {
            Self::Single(single) => vec![ModelStatus::of_single(&single.served)],
            Self::Several(pool) => pool.statuses(),
        }
    }

    /// Every model, with any that have been downloaded since the last look.
    pub async fn list(&self) -> Result<Vec<ModelStatus>> {
        if let Self::Several(pool) = self {
            pool.rescan().await?;
        }
        Ok(self.statuses())
    }

    /// The status of the model that a target is, or is a skill of.
    pub fn status_of(&self, target: &Target) -> Result<ModelStatus> {
        match self {
            Self::Single(single) => Ok(ModelStatus::of_single(&single.served)),
            Self::Several(pool) => pool.status(target.id).ok_or_else(names::removed),
        }
    }

    /// What the headers say of a model. For a single model the first call reads them, and so may block.
    pub fn card_of(&self, status: &ModelStatus) -> Arc<ModelCard> {
        match self {
            Self::Single(single) => {
                let read = || single.source.as_deref().and_then(|source| ModelCard::read(source).ok());
                let read_or_blank = || Arc::new(read().unwrap_or_default().with_abilities_of(&single.served.model));
                single.card.get_or_init(read_or_blank).clone()
            }
            Self::Several(_) => status.entry.as_ref().map(|entry| entry.card.clone()).unwrap_or_default(),
        }
    }
}
