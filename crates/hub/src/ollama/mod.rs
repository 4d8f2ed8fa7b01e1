//! Ollama's model store, which is only ever read. A store's folder holds:
//!
//! | Path | Content |
//! | --- | --- |
//! | `manifests/HOST/NAMESPACE/MODEL/TAG` | a JSON list of a model's *layers*, each with a media type and a digest |
//! | `blobs/sha256-HASH` | a layer's bytes: the GGUF, or one instruction of the Modelfile, such as its system prompt |

mod manifest;
mod name;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

pub use manifest::OllamaModel;
pub use name::OllamaName;

use crate::{CachedModel, Error, Result, disk::files_under, options::expand_home};

/// Where Ollama's Linux service keeps its models: by its own installer, by distributions' packages, and as a snap.
const LINUX_SERVICE_FOLDERS: [&str; 5] = [
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
];
/// The most names that an error lists.
const MAX_LISTED_NAMES: usize = 40;

/// The folders in which Ollama may keep models. Of two models with one name, that in the earlier folder counts.
pub struct OllamaStore {
    folders: Vec<PathBuf>,
}

/// A manifest that is in the store, and has not been read.
struct Entry<'a> {
    name: OllamaName,
    folder: &'a Path,
    manifest: PathBuf,
}

impl OllamaStore {
    pub fn new(folders: Vec<PathBuf>) -> Self {
        Self { folders }
    }

    /// The store that `OLLAMA_MODELS` names, or else the usual ones of this system.
    pub fn from_env() -> Self {
        Self::from_variable(std::env::var("OLLAMA_MODELS").ok().as_deref(), std::env::home_dir().as_deref())
    }

    /// `variable` is the value of `OLLAMA_MODELS`, and `home` the user's folder.
    pub fn from_variable(variable: Option<&str>, home: Option<&Path>) -> Self {
        // Ollama ignores the quotes too, which Windows' `set` leaves in a value.
        let named = variable.unwrap_or_default().trim().trim_matches(['"', '\'']);
        if !named.is_empty() {
            return Self::new(vec![expand_home(named.into(), home)]);
        }
        let mut folders = Vec::from_iter(home.map(|home| home.join(".ollama").join("models")));
        if cfg!(target_os = "linux") {
            folders.extend(LINUX_SERVICE_FOLDERS.map(PathBuf::from));
        }
        Self::new(folders)
    }

    /// Whether there is a manifest of this name.
    pub fn has(&self, name: &OllamaName) -> bool {
        self.entries().iter().any(|entry| entry.name.is_same(name))
    }

    /// Reads a model's manifest and its small layers. If there is no such model, the error lists those that there are.
    pub fn open(&self, name: &OllamaName) -> Result<OllamaModel> {
        let entries = self.entries();
        let opened = match entries.iter().find(|entry| entry.name.is_same(name)) {
            Some(entry) => OllamaModel::read(entry.folder, &entry.manifest),
            None => Err(self.explain_absence(name, &entries)),
        };
        opened.map_err(|error| error.about(name))
    }

    /// The models that have their GGUF here, by name.
    pub fn list(&self) -> Vec<CachedModel> {
        let mut models = Vec::new();
        for Entry { name, folder, manifest } in self.entries() {
            if let Ok(model) = OllamaModel::read(folder, &manifest)
                && let Ok(metadata) = fs::metadata(&model.weights)
            {
                let projector = model.projector.and_then(|path| fs::metadata(path).ok());
                let bytes = metadata.len() + projector.map_or(0, |metadata| metadata.len());
                models.push(CachedModel { name: name.to_string(), bytes, path: model.weights });
            }
        }
        models
    }

    /// Each name once, in order. Names are looked up in this list, so no path is ever made of what a user typed.
    fn entries(&self) -> Vec<Entry<'_>> {
        let mut entries = Vec::new();
        for folder in &self.folders {
            let manifests = folder.join("manifests");
            for file in files_under(&manifests) {
                if let Some(name) = OllamaName::of_manifest(&file) {
                    entries.push(Entry { name, folder, manifest: manifests.join(file) });
                }
            }
        }
        entries.sort_by_cached_key(|entry| entry.name.to_string());
        entries.dedup_by(|later, earlier| later.name == earlier.name);
        entries
    }

    fn explain_absence(&self, name: &OllamaName, entries: &[Entry]) -> Error {
        let mut message = if entries.is_empty() {
            let folders: Vec<String> = self.folders.iter().map(|folder| folder.display().to_string()).collect();
            format!("there are no Ollama models in {}; set OLLAMA_MODELS to their folder", folders.join(", "))
        } else {
            // Other tags of the same model are the likeliest to be meant.
            let mut present: Vec<&OllamaName> = entries.iter().map(|entry| &entry.name).collect();
            present.sort_by_key(|other| !other.is_same_model(name));
            let listed: Vec<String> = present.iter().take(MAX_LISTED_NAMES).map(ToString::to_string).collect();
            let more = match present.len() - listed.len() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            format!("Ollama's store has no such model; choose one of {}{more}", listed.join(", "))
        };
        message += &format!(", or get it with `ollama pull {}`", name.as_ollama_writes_it());
        for folder in &self.folders {
            let listing = fs::read_dir(folder.join("manifests"));
            if listing.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
                message += &format!("; {} could not be read, which joining the group ollama allows", folder.display());
            }
        }
        Error::new(message)
    }
}
