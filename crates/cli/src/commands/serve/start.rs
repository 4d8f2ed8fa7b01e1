//! From the options of `serve` to a running server of one model.

use super::args::ServeArgs;
use crate::{
    args::SetIfGiven,
    error::Usage,
    model::{AnnouncedModel, load_embedded_skills, load_skill, public_name},
    process::open_files::allow_connections,
    terminal::input::read_file,
};
use anyhow::{Context, Result, ensure};
use lowbeam::{Model, ModelBuilder, internal::local_source};
use lowbeam_server::{Defaults, Pinned, RunningServer, Server, Store};
use std::{
    collections::HashSet,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

impl ServeArgs {
    /// Loads the model and starts to serve it. Returns the server, the address that it listens on, and the model.
    /// `store` keeps the responses that clients ask to have stored.
    pub fn start(&self, keys: &[String], store: Arc<dyn Store>) -> Result<(RunningServer, SocketAddr, AnnouncedModel)> {
        // Loading takes long, so whatever can fail without the model comes first.
        let skill_names: HashSet<&str> = self.skill.iter().map(|skill| skill.name.as_str()).collect();
        ensure!(
            skill_names.len() == self.skill.len(),
            Usage("two skills have one name; give each its own, as NAME=PATH")
        );
        let parameters = self.sampling.settings()?.parameters;
        let chat_template = self.chat_template.as_deref().map(read_file).transpose()?;
        let listener = self.listen()?;
        let address = listener.local_addr()?;

        let model = self.load_model(chat_template)?;
        let mut pinned = Pinned::new(model.clone(), &self.model_name())
            .defaults(Defaults { parameters, system: self.system.clone() });
        if self.shape.is_none() {
            pinned = pinned.source(local_source(self.source(), |_| {})?);
        }
        for name in &self.name {
            pinned = pinned.name(name);
        }
        let server = Server::new(self.add_skills(pinned, &model)?).store(store);
        Ok((self.add_safety_options(server, keys).start(listener)?, address, model))
    }

    /// Opens the port, and raises the limit of open files to what its connections need.
    pub(super) fn listen(&self) -> Result<TcpListener> {
        allow_connections(self.connections);
        // An IPv6 address may come in brackets, as in a URL.
        let host = self.host.trim_matches(['[', ']']);
        TcpListener::bind((host, self.port))
            .with_context(|| format!("cannot listen on {}:{}; choose another --host or --port", self.host, self.port))
    }

    /// The model's path or hub name. There is one unless there is a `--shape`.
    fn source(&self) -> &Path {
        self.models.first().map_or(Path::new(""), PathBuf::as_path)
    }

    fn model_name(&self) -> String {
        self.shape.clone().unwrap_or_else(|| public_name(self.source()))
    }

    pub(super) fn model_builder(&self) -> ModelBuilder {
        self.load.builder().sequences(self.sequences).queue(self.queue).precompile(true)
    }

    fn load_model(&self, chat_template: Option<String>) -> Result<AnnouncedModel> {
        let builder = self.model_builder().set_if_given(chat_template, ModelBuilder::chat_template);
        let model = AnnouncedModel::new(match &self.shape {
            Some(shape) => builder.random(shape)?,
            None => builder.load(self.source())?,
        });
        ensure!(
            self.system.is_none() || model.tokenizer()?.has_chat_template(),
            "the model has no chat template for --system; give one with --chat-template"
        );
        Ok(model)
    }

    fn add_skills(&self, mut pinned: Pinned, model: &Model) -> Result<Pinned> {
        for (name, skill) in load_embedded_skills(model)? {
            pinned = pinned.skill(&name, skill)?;
        }
        for skill in &self.skill {
            pinned = pinned.skill(&skill.name, load_skill(model, &skill.source)?)?;
        }
        if let Some(folder) = &self.skill_folder {
            pinned =
                pinned.skill_folder(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?;
        }
        Ok(pinned)
    }

    /// Says who may call the server, and how many and how slowly.
    pub(super) fn add_safety_options(&self, server: Server, keys: &[String]) -> Server {
        let mut server = server
            .allow_host(&self.host)
            .connections(self.connections as usize)
            .drain(Duration::from_secs(self.drain))
            .set_if_given(self.client_timeout.map(Duration::from_secs), Server::timeout);
        for host in &self.allow_host {
            server = server.allow_host(host);
        }
        for origin in &self.allow_origin {
            server = server.allow_origin(origin);
        }
        for key in keys {
            server = server.api_key(key);
        }
        server
    }
}
