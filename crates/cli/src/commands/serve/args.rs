use crate::{Log, Usage, input, load, output::tell, sampling::Sampling};
use anyhow::{Context, Result, ensure};
use clap::{Args as _, FromArgMatches, builder::PossibleValuesParser, value_parser};
use lowbeam::ModelBuilder;
use lowbeam_server::{Defaults, MemoryStore, Running, Server, Store};
use std::{
    collections::HashSet,
    env,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

const KEY_VARIABLE: &str = "LOWBEAM_API_KEY";
const DAY: u64 = 86_400;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[arg(help = load::MODEL_HELP, required_unless_present = "shape")]
    model: Option<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec; prompts must be token ids
    #[arg(long, value_name = "NAME", conflicts_with = "model")]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    shape: Option<String>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Serve the model under this name, and refuse others; may be repeated [default: accept any name]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Vec<String>,
    /// Also serve a CMF skill or a LoRA under this name; may be repeated. Those in the model's file are always served
    #[arg(long, value_name = "NAME=PATH", value_parser = skill)]
    skill: Vec<(String, PathBuf)>,
    /// Let clients load skills from this folder, and unload any
    #[arg(long, value_name = "FOLDER", help_heading = "Safety")]
    skill_folder: Option<PathBuf>,
    /// Instructions for the conversations that do not begin with their own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE", conflicts_with = "shape")]
    chat_template: Option<PathBuf>,
    /// Answers made at once; more wait
    #[arg(long, value_name = "N", default_value_t = 32)]
    pub sequences: usize,
    /// Answers that may wait; more get status 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub queue: usize,
    /// The key that requests must bring [default: $LOWBEAM_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY", help_heading = "Safety")]
    api_key: Option<String>,
    /// Read the keys from this file, one a line. Keys share nothing in the cache
    #[arg(long, value_name = "FILE", conflicts_with = "api_key", help_heading = "Safety")]
    api_key_file: Option<PathBuf>,
    /// A name that clients may call this server by, besides localhost, host.docker.internal and IP addresses; may be repeated; * is any
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = host, help_heading = "Safety")]
    allow_host: Vec<String>,
    /// A web origin that may call this server, such as https://example.com; may be repeated; * is any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin, help_heading = "Safety")]
    allow_origin: Vec<String>,
    /// The most connections at once; more get status 503
    #[arg(long, value_name = "N", default_value_t = Server::CONNECTIONS as u32, help_heading = "Safety")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    connections: u32,
    /// Drop a client that stalls for so long [default: 30 in sending, 600 in reading]
    #[arg(long, value_name = "SECONDS", help_heading = "Safety")]
    #[arg(value_parser = value_parser!(u64).range(1..=DAY))]
    client_timeout: Option<u64>,
    /// How long answers under way may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = Server::DRAIN.as_secs(), help_heading = "Safety")]
    #[arg(value_parser = value_parser!(u64).range(..=DAY))]
    pub drain: u64,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    load: load::Options,
}

/// A path alone gives its own name.
fn skill(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) =
        text.split_once('=').map_or((load::name(text.as_ref()), text), |(name, path)| (name.into(), path));
    (!name.is_empty() && !path.is_empty())
        .then(|| (name, path.into()))
        .ok_or("give a name and a path, such as law=adapters/law")
}

fn host(name: &str) -> Result<String, &'static str> {
    let bare = !name.is_empty() && !name.contains([':', '/']) && (name == "*" || !name.contains('*'));
    bare.then(|| name.to_owned()).ok_or("give a whole name without a scheme or a port, such as example.com")
}

fn origin(origin: &str) -> Result<String, &'static str> {
    let origin = origin.trim_end_matches('/');
    let whole = origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
    (whole || origin == "*").then(|| origin.to_owned()).ok_or("give a scheme and a host, such as http://localhost:3000")
}

pub fn main(args: Args) -> Result<()> {
    let (keys, drain) = (args.keys()?, args.drain);
    let wide = args.allow_host.iter().chain(&args.allow_origin).any(|allowed| allowed == "*");
    let mut log = Log::start();
    let (running, address, model) = args.start(&keys, Arc::new(MemoryStore::default()))?;
    running.stop_on_signals()?;

    if keys.is_empty() && !address.ip().to_canonical().is_loopback() {
        tell(format!("warning: anyone who can reach {address} can use this server; set {KEY_VARIABLE} or --api-key"));
    } else if keys.is_empty() && wide {
        tell(format!("warning: any web page can use this server; set {KEY_VARIABLE} or --api-key"));
    }
    let activity = model.activity();
    tell(format!("context: {} tokens; cache: {} tokens", model.context(), activity.pages * activity.page_tokens));
    tell(format!("listening on http://{}", reachable(address)));
    running.wait();
    log.tell(&format!("stopping: answers under way have {drain} s; a second signal ends them now"));
    running.stop();
    Ok(())
}

impl Args {
    /// For one of a cluster's servers. Of an option that is given twice, the last counts.
    pub fn for_replica(arguments: &[String]) -> Result<Self> {
        let command = Self::augment_args(clap::Command::new("lowbeam cluster")).no_binary_name(true);
        let args = Self::from_arg_matches(&command.args_override_self(true).try_get_matches_from(arguments)?)?;
        ensure!(args.skill_folder.is_none(), "a skill from --skill-folder would reach only one replica; use --skill");
        ensure!(args.sequences > 0, "--sequences must be at least 1");
        Ok(args)
    }

    pub fn keys(&self) -> Result<Vec<String>> {
        api_keys(self.api_key.clone(), self.api_key_file.as_deref())
    }

    pub fn start(self, keys: &[String], store: Arc<dyn Store>) -> Result<(Running, SocketAddr, load::Loaded)> {
        let names: HashSet<_> = self.skill.iter().map(|(name, _)| name).collect();
        ensure!(names.len() == self.skill.len(), Usage("two skills have one name; give each its own, as NAME=PATH"));
        let (_, parameters) = self.sampling.read(None)?;
        let template = self.chat_template.as_deref().map(input::read_file).transpose()?;
        // A port that is taken is best found before the model loads.
        let listener = TcpListener::bind((self.host.trim_matches(['[', ']']), self.port)).with_context(|| {
            format!("cannot listen on {}:{}; choose another --host or --port", self.host, self.port)
        })?;
        let address = listener.local_addr()?;
        allow_files(self.connections);

        let builder = self.load.builder().sequences(self.sequences).queue(self.queue);
        let builder = load::set(builder, template, ModelBuilder::chat_template);
        let path = self.model.unwrap_or_default();
        let (model, name) = match self.shape {
            Some(shape) => (builder.random(&shape)?, shape),
            None => (builder.load(&path)?, load::name(&path)),
        };
        let model = load::Loaded::new(model);
        ensure!(
            self.system.is_none() || model.tokenizer()?.has_chat_template(),
            "the model has no chat template for --system; give one with --chat-template"
        );
        let server = Server::new(model.clone(), &name)
            .defaults(Defaults { parameters, system: self.system })
            .store(store)
            .allow_host(&self.host)
            .connections(self.connections as usize)
            .drain(Duration::from_secs(self.drain));
        let server = load::set(server, self.client_timeout.map(Duration::from_secs), Server::timeout);
        let mut server = self.name.iter().map(String::as_str).fold(server, Server::name);
        let given = self.skill.iter().map(|(name, source)| Ok((name.clone(), load::skill(&model, source)?)));
        for skill in load::own_skills(&model)?.into_iter().map(anyhow::Ok).chain(given) {
            server = skill.and_then(|(name, skill)| Ok(server.skill(&name, skill)?))?;
        }
        if let Some(folder) = &self.skill_folder {
            let unreadable = || format!("cannot read the folder {}", folder.display());
            server = server.skill_folder(folder).with_context(unreadable)?;
        }
        let server = self.allow_host.iter().map(String::as_str).fold(server, Server::allow_host);
        let server = self.allow_origin.iter().map(String::as_str).fold(server, Server::allow_origin);
        let server = keys.iter().map(String::as_str).fold(server, Server::api_key);
        Ok((server.start(listener)?, address, model))
    }
}

/// None at all if the server is to be open.
pub fn api_keys(given: Option<String>, file: Option<&Path>) -> Result<Vec<String>> {
    let keys: Vec<String> = match file {
        Some(file) => {
            let text = input::read_file(file)?;
            let is_key = |line: &&str| !line.is_empty() && *line != "#" && !line.starts_with("# ");
            text.lines().map(str::trim).filter(is_key).map(String::from).collect()
        }
        None => Vec::from_iter(given.or_else(|| env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into()))),
    };
    // An empty key is usually a secret that failed to arrive, and must not open the server.
    let is_usable = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    let are_usable = keys.iter().all(is_usable) && (file.is_none() || !keys.is_empty());
    ensure!(are_usable, Usage("the API key must be one or more ASCII characters, with no spaces"));
    Ok(keys)
}

/// Browsers refuse the address that stands for all.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}

/// Raises the limit on open files, which is often 1,024, as far as the connections need and the system lets it.
#[cfg(unix)]
pub fn allow_files(connections: u32) {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, rlim_t, setrlimit};
    let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE) else { return };
    // Those that are being turned away need files too.
    let wanted = (connections as rlim_t).saturating_add(1024);
    if soft < wanted && (setrlimit(RLIMIT_NOFILE, wanted.min(hard), hard).is_err() || hard <= connections as rlim_t) {
        tell(format!("note: the limit on open files allows fewer than {connections} connections; raise `ulimit -n`"));
    }
}

#[cfg(not(unix))]
pub fn allow_files(_connections: u32) {}
