//! The options of `lowbeam serve`, which the replicas of `lowbeam cluster` take too.

use super::options::GivenOptions;
use crate::{
    args::{LoadArgs, MODEL_HELP, SamplingArgs, api_keys},
    model::public_name,
};
use anyhow::{Result, ensure};
use clap::{
    Args, FromArgMatches,
    builder::{NonEmptyStringValueParser, PossibleValuesParser},
    value_parser,
};
use lowbeam::ModelBuilder;
use lowbeam_server::{KeepAlive, Server};
use std::path::{Path, PathBuf};

/// The longest that any timeout may be.
const DAY_SECONDS: u64 = 24 * 60 * 60;

const SEVERAL_MODELS: &str = "Several models";

/// The parsed options of a server.
#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct ServeArgs {
    // This must come first, since each field after it takes its values out of clap's matches.
    #[command(flatten)]
    pub(super) given: GivenOptions,
    #[arg(value_name = "MODEL", help = format!("{MODEL_HELP}; or several [default: all that are downloaded]"))]
    pub(super) models: Vec<PathBuf>,
    /// Random weights of this shape in place of a model, in any --codec; prompts must be token ids
    #[arg(long, value_name = "NAME", conflicts_with_all = ["models", "config", "keep_alive", "default_model"])]
    #[arg(value_parser = PossibleValuesParser::new(ModelBuilder::shapes()))]
    pub(super) shape: Option<String>,
    /// A TOML file of these options, with a [models.NAME] table for each model that has options of its own
    #[arg(long, value_name = "FILE", help_heading = SEVERAL_MODELS)]
    pub(super) config: Option<PathBuf>,
    /// Unload a model that has been idle for so long, such as 90s or 1h; -1 is never [default: 5m; a lone model stays]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, help_heading = SEVERAL_MODELS)]
    pub(super) keep_alive: Option<KeepAlive>,
    /// The model for requests that name none
    #[arg(long, value_name = "NAME", help_heading = SEVERAL_MODELS)]
    pub(super) default_model: Option<String>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub(super) host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    pub(super) port: u16,
    /// Serve the model under this name, and refuse others; may be repeated [default: accept any name]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub(super) name: Vec<String>,
    /// Also serve a LoRA adapter or a CMF skill (a fine-tune's changed tensors) under this name; may be repeated. Those
    /// in the model's file are always served
    #[arg(long, value_name = "NAME=PATH", value_parser = parse_skill)]
    pub(super) skill: Vec<NamedSkill>,
    /// Let clients load skills from this folder, and unload any
    #[arg(long, value_name = "FOLDER", help_heading = "Safety")]
    pub(super) skill_folder: Option<PathBuf>,
    /// Instructions for the conversations that do not begin with their own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) system: Option<String>,
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "FILE", conflicts_with = "shape")]
    pub(super) chat_template: Option<PathBuf>,
    /// The parallel slots, or how many answers are made at once; more wait. Each of several models has 8
    #[arg(long, value_name = "N", default_value_t = 32)]
    pub sequences: usize,
    /// Answers that may wait; more get status 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub queue: usize,
    /// The key that requests must bring [default: $LOWBEAM_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY", help_heading = "Safety")]
    pub(super) api_key: Option<String>,
    /// Read the keys from this file, one a line. Keys share nothing in the prefix cache
    #[arg(long, value_name = "FILE", conflicts_with = "api_key", help_heading = "Safety")]
    pub(super) api_key_file: Option<PathBuf>,
    /// A name that clients may call this server by, besides localhost, host.docker.internal and IP addresses; may
    /// be repeated; * is any
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_host, help_heading = "Safety")]
    pub(super) allow_host: Vec<String>,
    /// A web origin that may call this server, such as https://example.com; may be repeated; * is any
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = parse_origin, help_heading = "Safety")]
    pub(super) allow_origin: Vec<String>,
    /// The most connections at once; more get status 503
    #[arg(long, value_name = "N", default_value_t = Server::CONNECTIONS as u32, help_heading = "Safety")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) connections: u32,
    /// Drop a client that stalls for so long [default: 30 in sending, 600 in reading]
    #[arg(long, value_name = "SECONDS", help_heading = "Safety")]
    #[arg(value_parser = value_parser!(u64).range(1..=DAY_SECONDS))]
    pub(super) client_timeout: Option<u64>,
    /// How long answers under way may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = Server::DRAIN.as_secs(), help_heading = "Safety")]
    #[arg(value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    pub drain: u64,
    #[command(flatten)]
    pub(super) sampling: SamplingArgs,
    #[command(flatten)]
    pub(super) load: LoadArgs,
}

/// One value of `--skill`.
#[derive(Clone)]
pub(super) struct NamedSkill {
    /// What requests give as their `model` to get the skill.
    pub name: String,
    pub source: PathBuf,
}

/// Parses `NAME=PATH`, or a path alone, whose last part is then the name.
fn parse_skill(text: &str) -> Result<NamedSkill, &'static str> {
    let skill = match text.split_once('=') {
        Some((name, path)) => NamedSkill { name: name.into(), source: path.into() },
        None => NamedSkill { name: public_name(Path::new(text)), source: text.into() },
    };
    if skill.name.is_empty() || skill.source.as_os_str().is_empty() {
        return Err("give a name and a path, such as law=adapters/law");
    }
    Ok(skill)
}

fn parse_host(name: &str) -> Result<String, &'static str> {
    let is_bare_name = !name.is_empty() && !name.contains([':', '/', '*']);
    if !is_bare_name && name != "*" {
        return Err("give a whole name without a scheme or a port, such as example.com");
    }
    Ok(name.to_owned())
}

fn parse_origin(origin: &str) -> Result<String, &'static str> {
    let origin = origin.trim_end_matches('/');
    let is_scheme_and_host = origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
    if !is_scheme_and_host && origin != "*" {
        return Err("give a scheme and a host, such as http://localhost:3000");
    }
    Ok(origin.to_owned())
}

impl ServeArgs {
    /// Parses the options for one of a cluster's servers. Of an option that is given twice, the last counts.
    pub fn for_replica(arguments: &[String]) -> Result<Self> {
        let command = Self::command("lowbeam cluster").args_override_self(true);
        let args = Self::from_arg_matches(&command.try_get_matches_from(arguments)?)?;
        ensure!(
            args.is_single_model() && args.config.is_none(),
            "a cluster serves one model and keeps it loaded; name one, with no --config or --keep-alive"
        );
        ensure!(args.skill_folder.is_none(), "a skill from --skill-folder would reach only one replica; use --skill");
        ensure!(args.sequences > 0, "--sequences must be at least 1");
        Ok(args)
    }

    /// The parser of these options by themselves, with no program's name before them.
    pub(super) fn command(name: &'static str) -> clap::Command {
        Self::augment_args(clap::Command::new(name)).no_binary_name(true)
    }

    /// Whether they ask for one model that is loaded at the start, and stays.
    pub(super) fn is_single_model(&self) -> bool {
        self.shape.is_some() || (self.models.len() == 1 && self.keep_alive.is_none())
    }

    /// The API keys that the server accepts. With none, it is open to all.
    pub fn keys(&self) -> Result<Vec<String>> {
        api_keys(self.api_key.as_deref(), self.api_key_file.as_deref())
    }
}
