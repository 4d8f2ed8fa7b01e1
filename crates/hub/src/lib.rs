//! Downloads models from the Hugging Face hub into the cache that its other clients use. Internal to lowbeam.
//!
//! A `download` asks `client` for the repository's files, and `choose` for those that make the model. `blob` then
//! fetches each, and `cache` links it into a snapshot, which is the hub's word for the folder of one commit. Before
//! the weights are fetched, `preview` has the model judged by its headers. `remove` takes a model out of the cache, and
//! `ollama` finds models in Ollama's store.

mod address;
mod blob;
mod cache;
mod choose;
mod client;
mod disk;
mod download;
mod hash;
mod name;
mod ollama;
mod options;
mod preview;
mod remove;
mod tower;
mod url;
mod variant;

use std::{fmt, path::PathBuf};

pub use cache::is_in_snapshot;
use cache::{Completeness, RepoCache};
use download::Download;
pub use hash::verify_cached;
pub use name::HubName;
pub use ollama::{OllamaModel, OllamaName, OllamaStore};
pub use options::Options;
pub use preview::{HeaderCheck, LocateHeader, Preview};
pub use remove::Removal;
pub use tower::mmproj_type_rank;

/// One line that names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    /// Whether the [`HeaderCheck`] found that the model cannot run. Any other error is one of getting it.
    pub is_refusal: bool,
}

impl Error {
    fn new(message: String) -> Self {
        Self { message, is_refusal: false }
    }

    /// Puts the name of a model or a file first. The error may quote the hub or a file, and must still be one line.
    fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message).replace(char::is_control, " "), ..self }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The state of one file's download, in bytes. `done` goes back if the file has to start over.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub file: &'a str,
    pub done: u64,
    pub total: u64,
}

/// A complete model in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedModel {
    /// The name that [`Hub::fetch`] finds it under.
    pub name: String,
    /// The size of its files.
    pub bytes: u64,
    /// Its folder, or its first file.
    pub path: PathBuf,
}

/// What [`Hub::inspect`] finds.
pub enum Inspected {
    /// The folder or the first file of a complete model in the cache.
    Cached(PathBuf),
    OnHub(Preview),
}

/// A hub and its local cache.
pub struct Hub {
    options: Options,
    header_check: Option<HeaderCheck>,
}

impl Hub {
    pub fn new(options: Options) -> Self {
        Self { options, header_check: None }
    }

    /// Has each model judged by its headers before its weights are downloaded.
    pub fn with_header_check(self, header_check: HeaderCheck) -> Self {
        Self { header_check: Some(header_check), ..self }
    }

    /// Configured by the environment variables that `huggingface_hub` reads.
    pub fn from_env() -> Result<Self> {
        Options::from_variables(|name| std::env::var(name).ok(), std::env::home_dir()).map(Self::new)
    }

    /// The model's folder or first file. A complete copy in the cache is used without asking the hub.
    pub fn fetch(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        self.cached_or(name, |path| path, || self.pull(name, progress))
    }

    /// Like [`Hub::fetch`], but of a model that is not in the cache it makes a preview, and leaves the cache as it is.
    pub fn inspect(&self, name: &HubName, locate: LocateHeader) -> Result<Inspected> {
        let preview = || self.preview(name, locate).map(Inspected::OnHub).map_err(|error| error.about(name));
        self.cached_or(name, Inspected::Cached, preview)
    }

    /// Like [`Hub::fetch`], but asks the hub what the revision now stands for, and downloads what has changed.
    pub fn pull(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        self.download(name, progress).map_err(|error| error.about(name))
    }

    /// The complete models in the cache, by name.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        cache::list(&self.options.cache)
    }

    /// Removes the one model that the name means from the cache. Blobs that other files link to stay.
    pub fn remove(&self, name: &HubName) -> Result<Removal> {
        remove::remove_model(&self.options.cache, name).map_err(|error| error.about(name))
    }

    /// Removes all that the cache holds of a repository. The name must have no tag and no revision.
    pub fn remove_repository(&self, name: &HubName) -> Result<Removal> {
        remove::remove_repository(&self.options.cache, name).map_err(|error| error.about(name))
    }

    /// Gives the path of a complete copy in the cache to `from_cache`, and only without one calls `from_hub`.
    fn cached_or<T>(
        &self,
        name: &HubName,
        from_cache: impl Fn(PathBuf) -> T,
        from_hub: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let cache = RepoCache::new(&self.options.cache, &name.repo);
        let find = |completeness| cache.find(name, completeness).map(|found| from_cache(found.model.path));
        if self.options.offline {
            return find(Completeness::Likely).map_err(|cause| {
                Error::new(format!("{name}: {cause}, and HF_HUB_OFFLINE is set; unset it to download the model"))
            });
        }
        if let Ok(cached) = find(Completeness::Certain) {
            return Ok(cached);
        }
        // If the hub fails, a copy that is likely complete is better than none.
        from_hub().or_else(|hub_error| find(Completeness::Likely).map_err(|_| hub_error))
    }

    fn download(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let cache = RepoCache::new(&self.options.cache, &name.repo);
        let mut download = Download::begin(&self.options, name, cache, progress)?;
        let chosen = download.fetch_small_files()?;
        if let Some(header_check) = self.header_check {
            download.partly_fetched(&chosen).check(header_check)?;
        }
        download.finish(&chosen)
    }

    fn preview(&self, name: &HubName, locate: LocateHeader) -> Result<Preview> {
        let failure = || {
            let causes = "the server ignores ranges, or the temporary folder has no room for sparse files";
            Error::new(format!("its headers cannot be fetched alone, since {causes}; pull it first"))
        };
        // The small files go to a cache of their own, which ends with this call.
        let scratch = preview::temporary_folder().map_err(|_| failure())?;
        let mut ignore_progress = |_: Progress| {};
        let cache = RepoCache::new(scratch.path(), &name.repo);
        let mut download = Download::begin(&self.options, name, cache, &mut ignore_progress)?;
        let chosen = download.fetch_small_files()?;
        download.partly_fetched(&chosen).preview(locate)?.ok_or_else(failure)
    }
}
