//! The options of `serve` as text, so that those of a file and of the command line can be laid over each other and then
//! go through the one parser.

use super::args::ServeArgs;
use anyhow::{Result, anyhow};
use clap::{ArgMatches, Args, FromArgMatches, parser::ValueSource};
use std::{collections::BTreeMap, ffi::OsString, path::PathBuf};

/// Options by their long names, without the dashes.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Options(BTreeMap<String, Setting>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Setting {
    /// An option that takes no value is given, or is taken back.
    Switch(bool),
    /// The option is given once with each of these.
    Values(Vec<OsString>),
}

impl Options {
    pub fn set(&mut self, name: &str, setting: Setting) {
        self.0.insert(name.to_owned(), setting);
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
        self
    }

    /// These options, with those of `stronger` in place of any of the same name.
    pub fn overridden_by(&self, stronger: &Self) -> Self {
        Self(self.0.clone().into_iter().chain(stronger.0.clone()).collect())
    }

    /// Parses the options as if they had been typed, followed by these models.
    pub fn parse(&self, models: &[PathBuf]) -> Result<ServeArgs> {
        let command = ServeArgs::command("lowbeam serve");
        let mut arguments = Vec::new();
        for (name, setting) in &self.0 {
            let flag = OsString::from(format!("--{name}"));
            let with_value = |value: &OsString| [flag.clone(), value.clone()].join("=".as_ref());
            let is_list =
                |argument: &clap::Arg| argument.get_long() == Some(name) && argument.get_value_delimiter().is_some();
            match setting {
                Setting::Switch(is_on) => arguments.extend(is_on.then_some(flag.clone())),
                // Some lists, such as that of --device, may be given only once.
                Setting::Values(values) if !values.is_empty() && command.get_arguments().any(is_list) => {
                    arguments.push(with_value(&values.join(",".as_ref())));
                }
                Setting::Values(values) => arguments.extend(values.iter().map(with_value)),
            }
        }
        arguments.push("--".into());
        arguments.extend(models.iter().map(OsString::from));
        let matches = command.try_get_matches_from(arguments).map_err(|error| anyhow!(summary(&error)))?;
        Ok(ServeArgs::from_arg_matches(&matches)?)
    }
}

/// The first paragraph of clap's message, which says what is wrong. The rest is about the command line.
fn summary(error: &clap::Error) -> String {
    let message = error.render().to_string();
    let first_paragraph = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    first_paragraph.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The options that were typed on the command line, as opposed to the defaults. It adds no argument of its own.
pub struct GivenOptions(pub Options);

impl FromArgMatches for GivenOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut options = Options::default();
        for argument in ServeArgs::command("").get_arguments() {
            let id = argument.get_id().as_str();
            let Some(name) = argument.get_long() else { continue };
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let values = matches.get_raw(id).into_iter().flatten().map(OsString::from).collect();
            options.set(
                name,
                if argument.get_action().takes_values() { Setting::Values(values) } else { Setting::Switch(true) },
            );
        }
        Ok(Self(options))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = self.0.overridden_by(&Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

impl Args for GivenOptions {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}
