//! Downloads models from the Hugging Face hub into the cache that its other clients use. Internal to lowbeam.
//!
//! A download asks `client` for the repository's files, and `choose` for those that make the model. `blob` then fetches
//! each, and `cache` links it into a snapshot, which is the hub's word for the folder of one commit. Before
//! the weights are fetched, `preview` has the model judged by its headers. `ollama` finds models in Ollama's store.

mod address;
mod blob;
mod cache;
mod choose;
mod client;
mod disk;
mod hash;
mod name;
mod ollama;
mod options;
mod preview;
mod url;
mod variant;

use std::{collections::BTreeSet, fmt, path::PathBuf};

use cache::{Completeness, RepoCache};
use choose::ModelFiles;
use client::{Client, Listing};
pub use hash::verify_cached;
pub use name::HubName;
pub use ollama::{OllamaModel, OllamaName, OllamaStore};
pub use options::Options;
use preview::PartlyFetched;
pub use preview::{HeaderCheck, LocateHeader};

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
        let cache = RepoCache::new(&self.options.cache, &name.repo);
        let find = |completeness| cache.find(name, completeness).map(|cached| cached.path);
        if self.options.offline {
            return find(Completeness::Likely).map_err(|cause| {
                Error::new(format!("{name}: {cause}, and HF_HUB_OFFLINE is set; unset it to download the model"))
            });
        }
        if let Ok(path) = find(Completeness::Certain) {
            return Ok(path);
        }
        // If the hub fails, a copy that is likely complete is better than none.
        self.pull(name, progress).or_else(|pull_error| find(Completeness::Likely).map_err(|_| pull_error))
    }

    /// Like [`Hub::fetch`], but asks the hub what the revision now stands for, and downloads what has changed.
    pub fn pull(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        self.download(name, progress).map_err(|error| error.about(name))
    }

    /// The complete models in the cache, by name.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        cache::list(&self.options.cache)
    }

    fn download(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        if self.options.offline {
            return Err(Error::new("HF_HUB_OFFLINE is set; unset it to download the model".into()));
        }
        let client = Client::new(&self.options)?;
        let cache = RepoCache::new(&self.options.cache, &name.repo);
        let Listing { commit, files } = client.listing(name)?;
        let snapshot = cache.snapshot_path(&commit);
        let mut fetched = BTreeSet::new();
        let mut fetch_file = |file: &str| {
            if fetched.insert(file.to_owned()) {
                let remote = client.describe(&name.repo, &commit, file)?;
                blob::download(&client, &remote, &cache, progress)?;
                // The listing is saved before any link, because it is what tells a partial snapshot from a whole one.
                cache.save_listing(&commit, &files)?;
                cache.link(&commit, file, &remote.hash)?;
            }
            Ok(snapshot.join(file))
        };
        let chosen = choose::choose(&files, name.tag.as_deref(), &mut fetch_file)?;
        if let Some(file) = chosen.files.iter().find(|file| !name::is_plain_path(file)) {
            return Err(Error::new(format!("the hub lists the file {file:?}, whose name is not safe to save")));
        }
        for file in chosen.files.iter().filter(|file| !ModelFiles::holds_weights(file)) {
            fetch_file(file)?;
        }
        if let Some(header_check) = self.header_check
            && !chosen.files.iter().all(|file| snapshot.join(file).exists())
        {
            let model = PartlyFetched {
                client: &client,
                repo: &name.repo,
                commit: &commit,
                files: &chosen,
                snapshot: &snapshot,
            };
            model.check(header_check)?;
        }
        for file in &chosen.files {
            fetch_file(file)?;
        }
        cache.save_ref(name.revision(), &commit)?;
        Ok(chosen.path_in(&snapshot))
    }
}
