//! Downloads models from the Hugging Face hub into the cache that its other clients use. Internal to lowbeam.

mod blob;
mod cache;
mod choose;
mod client;
mod name;
mod options;

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

pub use blob::verify_cached;
use cache::{Proof, Repo};
use client::Client;
pub use name::HubName;
pub use options::Options;

/// One line that names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

fn disk_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error(format!("{}: {error}; check its permissions and the free space, or set HF_HOME", path.display()))
}

/// The state of one file's download, in bytes. `done` goes back if the file has to start over.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub file: &'a str,
    pub done: u64,
    pub total: u64,
}

/// A complete model in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cached {
    /// The name that [`Hub::fetch`] finds it under.
    pub name: String,
    pub bytes: u64,
    pub path: PathBuf,
}

/// A hub and its local cache.
pub struct Hub {
    options: Options,
}

impl Hub {
    pub fn new(options: Options) -> Self {
        Self { options }
    }

    /// Configured by the environment variables that `huggingface_hub` reads.
    pub fn from_env() -> Result<Self> {
        Options::from_variables(|name| std::env::var(name).ok(), std::env::home_dir()).map(Self::new)
    }

    /// The model's folder or first file. A complete copy in the cache is used without asking the hub.
    pub fn fetch(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let find = |proof| Repo::new(&self.options.cache, &name.repo).find(name, proof).map(|cached| cached.path);
        if self.options.offline {
            let refuse =
                |why| Error(format!("{name}: {why}, and HF_HUB_OFFLINE is set; unset it to download the model"));
            return find(Proof::Pretrained).map_err(refuse);
        }
        let pulled = find(Proof::Full).or_else(|_| self.pull(name, progress));
        pulled.or_else(|error| find(Proof::Pretrained).map_err(|_| error))
    }

    /// Like [`Hub::fetch`], but asks the hub what the revision now stands for, and downloads what has changed.
    pub fn pull(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        self.download(name, progress).map_err(|error| Error(format!("{name}: {error}").replace(char::is_control, " ")))
    }

    /// The complete models in the cache, by name.
    pub fn list(&self) -> Result<Vec<Cached>> {
        cache::list(&self.options.cache)
    }

    fn download(&self, name: &HubName, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        if self.options.offline {
            return Err(Error("HF_HUB_OFFLINE is set; unset it to download the model".into()));
        }
        let client = Client::new(&self.options)?;
        let repo = Repo::new(&self.options.cache, &name.repo);
        let (commit, files) = client.listing(name)?;
        let mut fetched = BTreeSet::new();
        let mut get = |file: &str| {
            if !name::is_plain_path(file) {
                return Err(Error(format!("the hub lists the file {file:?}, whose name is not safe to save")));
            }
            if fetched.insert(file.to_owned()) {
                let remote = client.describe(&name.repo, &commit, file)?;
                blob::download(&client, &remote, &repo, progress)?;
                // The listing goes first: it is what tells a partial snapshot from a whole one.
                repo.save_listing(&commit, &files)?;
                repo.link(&commit, file, &remote.hash)?;
            }
            Ok(repo.snapshot(&commit).join(file))
        };
        let choice = choose::choose(&files, name.tag.as_deref(), &mut get)?;
        for file in &choice.files {
            get(file)?;
        }
        repo.save_ref(name.revision(), &commit)?;
        Ok(choice.path_in(&repo.snapshot(&commit)))
    }
}
