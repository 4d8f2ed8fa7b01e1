//! What a model's files say of it, for clients that ask before it is loaded.

use lowbeam::{Info, Model, ModelFiles, Tokenizer};
use sha2::{Digest, Sha256};
use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
    time::{SystemTime, UNIX_EPOCH},
};

/// A model's description, from the headers of its files. The default is that of a model with no files.
#[derive(Default)]
pub struct ModelCard {
    source: PathBuf,
    pub info: Info,
    /// The names of the skills in the model's own file.
    pub skills: Vec<String>,
    /// When the newest of its files was written.
    pub(crate) modified: Option<SystemTime>,
    /// The tokenizer takes a while to build, so these wait until a client asks.
    abilities: OnceLock<Abilities>,
}

/// What a model can be asked for besides a completion.
#[derive(Default)]
pub struct Abilities {
    pub chats: bool,
    pub reasons: bool,
    pub infills: bool,
    pub chat_template: Option<String>,
}

impl ModelCard {
    /// Reads a model's headers, and fails if it could not run. The source must not be a name that needs a download.
    pub fn read(source: &Path) -> lowbeam::Result<Self> {
        let files = ModelFiles::open(source)?;
        let info = files.info()?;
        Ok(Self {
            source: source.to_owned(),
            skills: files.skills()?.into_iter().map(|skill| skill.name).collect(),
            modified: info.files.iter().filter_map(|file| fs::metadata(file).ok()?.modified().ok()).max(),
            info,
            abilities: OnceLock::new(),
        })
    }

    /// Takes the abilities from the model as it is loaded, which may have another template than its files.
    pub(crate) fn with_abilities_of(self, model: &Model) -> Self {
        Self { abilities: model.tokenizer().map(Abilities::of).unwrap_or_default().into(), ..self }
    }

    /// The first call may build the tokenizer.
    pub(crate) fn abilities(&self) -> &Abilities {
        self.abilities.get_or_init(|| {
            let tokenizer = ModelFiles::open(&self.source).and_then(|files| files.tokenizer());
            tokenizer.as_ref().map(Abilities::of).unwrap_or_default()
        })
    }

    /// An id that changes with the model's files. It is no hash of their contents, which would take minutes to read.
    pub(crate) fn digest(&self, name: &str) -> String {
        let modified = self.modified.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
        format!("{:x}", Sha256::digest(format!("{name} {} {}", self.info.bytes, modified.as_nanos())))
    }
}

impl Abilities {
    fn of(tokenizer: &Tokenizer) -> Self {
        Self {
            chats: tokenizer.has_chat_template(),
            reasons: tokenizer.can_reason(),
            infills: tokenizer.can_infill(),
            chat_template: tokenizer.chat_template().map(String::from),
        }
    }
}
