//! Sets up the model of a server that has only one.

use crate::served::{Defaults, ServedModel};
use lowbeam::Model;
use std::{
    io,
    path::{Path, PathBuf},
};

/// A builder for a model that is loaded already, and stays so for as long as its server runs.
#[must_use]
pub struct Pinned {
    pub(crate) served: ServedModel,
    pub(crate) source: Option<PathBuf>,
}

impl Pinned {
    /// Serves the model as `name`, whatever model a request asks for.
    pub fn new(model: Model, name: &str) -> Self {
        Self { served: ServedModel::new(model, name), source: None }
    }

    /// Adds a name of the model. The first call replaces the name given to [`Pinned::new`], and from then on requests
    /// for other names are refused.
    pub fn name(mut self, name: &str) -> Self {
        if self.served.accepts_any_name {
            self.served.accepts_any_name = false;
            self.served.names.clear();
        }
        self.served.names.push(name.to_owned());
        self
    }

    /// Also serves a skill (a LoRA adapter or a set of replaced weights). Call it after the model's own names are set.
    /// Requests for unknown names are then refused.
    pub fn skill(self, name: &str, skill: Model) -> io::Result<Self> {
        self.served.add_skill(name, skill).map_err(|error| io::Error::other(error.message))?;
        Ok(self)
    }

    /// Lets clients load skills from this folder, and unload any.
    pub fn skill_folder(mut self, folder: &Path) -> io::Result<Self> {
        // A folder that cannot be read is best found now.
        folder.read_dir()?;
        self.served.skill_folder = Some(folder.canonicalize()?);
        Ok(self)
    }

    /// What requests get for the things that they leave out.
    pub fn defaults(mut self, defaults: Defaults) -> Self {
        self.served.defaults = defaults;
        self
    }

    /// Where the model's files are, for the clients that ask what they say.
    pub fn source(self, source: PathBuf) -> Self {
        Self { source: Some(source), ..self }
    }
}
