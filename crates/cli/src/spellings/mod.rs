//! Rewrites a command line that was written for llama.cpp or Ollama into lowbeam's own, before clap parses it.
//!
//! Clap cannot take those options as aliases: it reads `-ngl` as `-n gl`, and the model is no option here.

mod table;

use crate::terminal::input::read_file;
use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, Command};
use std::{collections::VecDeque, ffi::OsString, path::Path};
use table::{COMMANDS, Meaning, OF_SERVE, OPTIONS, Spelling, Takes};

/// The values that may follow a switch.
const SWITCH_VALUES: &str = "on off auto true false 0 1";

/// A command line in lowbeam's own spelling.
pub struct Translated {
    pub arguments: Vec<OsString>,
    /// What the user is to be told about the options that were left out.
    pub notes: Vec<String>,
}

/// Translates the arguments of `program`, which begin with its name. Lowbeam's own options and their values pass
/// unchanged, and so does whatever is unknown, for clap to explain.
pub fn translate(program: &Command, mut arguments: Vec<OsString>) -> Result<Translated> {
    let name = arguments.get(1).and_then(|word| word.to_str()).unwrap_or_default();
    let Some(command) = program.find_subcommand(name) else {
        refuse_foreign_command(name)?;
        return Ok(Translated { arguments, notes: Vec::new() });
    };
    if model_argument(command).is_none() {
        return Ok(Translated { arguments, notes: Vec::new() });
    }
    let rest = Translator::new(command, arguments.split_off(2)).run()?;
    arguments.extend(rest.arguments);
    Ok(Translated { arguments, notes: rest.notes })
}

/// Lowbeam's long name for an option that has another in llama.cpp or Ollama, such as `--temp`.
pub fn own_name(option: &str) -> &str {
    let renamed = OPTIONS.iter().find_map(|spelling| match spelling.meaning {
        Meaning::Is(own) if is_among(option, spelling.names) => Some(own),
        _ => None,
    });
    renamed.unwrap_or(option)
}

/// The positional argument that takes a command's model, or its models.
fn model_argument(command: &Command) -> Option<&Arg> {
    command.get_positionals().find(|argument| ["model", "models"].contains(&argument.get_id().as_str()))
}

/// Fails for a first word that would start another program's command line.
fn refuse_foreign_command(word: &str) -> Result<()> {
    if let Some((_, remedy)) = COMMANDS.iter().find(|(names, _)| is_among(word, names)) {
        bail!("there is no command `{word}`; {remedy}");
    }
    let is_option = word != "-v" && OPTIONS.iter().any(|spelling| is_among(word, spelling.names));
    let is_model = word.contains(['/', ':', '.']);
    ensure!(!is_option && !is_model, "a command comes first: `lowbeam run {word} …` or `lowbeam serve {word} …`");
    Ok(())
}

fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|other| other == word)
}

/// An option as it was typed.
struct Typed {
    name: String,
    /// The value in `--name=value`.
    attached: Option<String>,
}

impl Typed {
    /// Returns `None` for a word that is no option. As in llama.cpp, `_` stands for `-` in a long name.
    fn parse(word: &str) -> Option<Self> {
        if !word.starts_with('-') {
            return None;
        }
        let (name, attached) = match word.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None => (word, None),
        };
        let name = if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };
        Some(Self { name, attached })
    }

    /// Whether it is a word after one hyphen, such as `-nkvo`. Only `-o` has a value that could be attached so.
    fn is_llama_style(&self) -> bool {
        let letters = &self.name[1..];
        letters.len() > 1
            && !letters.starts_with(['-', 'o'])
            && letters.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '-')
    }
}

/// An option of lowbeam's that another spelling has set.
struct Setting {
    option: &'static str,
    value: Option<OsString>,
    typed_name: String,
}

/// Goes through the words after a command's name.
struct Translator<'a> {
    command: &'a Command,
    unread: VecDeque<OsString>,
    /// The words that are lowbeam's own already.
    kept: Vec<OsString>,
    settings: Vec<Setting>,
    models: Vec<OsString>,
    hub_file: Option<OsString>,
    prompts: Vec<OsString>,
    /// Each reason for leaving options out, with their names.
    ignored: Vec<(&'static str, Vec<String>)>,
}

impl<'a> Translator<'a> {
    fn new(command: &'a Command, words: Vec<OsString>) -> Self {
        Self {
            command,
            unread: words.into(),
            kept: Vec::new(),
            settings: Vec::new(),
            models: Vec::new(),
            hub_file: None,
            prompts: Vec::new(),
            ignored: Vec::new(),
        }
    }

    fn run(mut self) -> Result<Translated> {
        // After `--` there are no more options.
        while let Some(word) = self.unread.pop_front().filter(|word| word != "--") {
            match word.to_str().and_then(Typed::parse) {
                Some(typed) => self.read_option(typed, word)?,
                None => self.kept.push(word),
            }
        }

        let mut arguments = self.take_models()?;
        for Setting { option, value, .. } in self.settings {
            // In one word, a value may begin with a hyphen.
            let mut word = OsString::from(option);
            if let Some(value) = value {
                word.push("=");
                word.push(value);
            }
            arguments.push(word);
        }
        arguments.extend(self.kept);
        if !self.unread.is_empty() || !self.prompts.is_empty() {
            arguments.push("--".into());
            arguments.extend(self.unread);
            arguments.extend(self.prompts);
        }
        let notes = self.ignored.iter().map(|(reason, names)| format!("ignored {}: {reason}", names.join(", ")));
        Ok(Translated { arguments, notes: notes.collect() })
    }

    fn read_option(&mut self, typed: Typed, word: OsString) -> Result<()> {
        let own = self.own_option(&typed.name);
        let of_command = if self.command.get_name() == "serve" { OF_SERVE } else { &[] };
        let spellings = of_command.iter().chain(OPTIONS).filter(|spelling| is_among(&typed.name, spelling.names));
        let candidates: Vec<&Spelling> = spellings
            .filter(|spelling| match spelling.takes {
                Takes::OneOf(values) => self.value_is_among(&typed, values),
                _ => own.is_none(),
            })
            .collect();
        if let Some(spelling) = candidates.iter().find(|spelling| self.is_possible(spelling.meaning)) {
            return self.apply(spelling, typed);
        }

        if let Some(option) = own {
            self.kept.push(match &typed.attached {
                Some(value) => format!("{}={value}", typed.name).into(),
                None => typed.name.into(),
            });
            if typed.attached.is_none() && option.get_action().takes_values() {
                let value = self.unread.pop_front();
                self.kept.extend(value);
            }
            return Ok(());
        }
        let command = self.command.get_name();
        ensure!(
            candidates.is_empty() && !typed.is_llama_style(),
            "`{command}` has nothing like {}; `lowbeam {command} --help` lists its options",
            typed.name
        );
        self.kept.push(word);
        Ok(())
    }

    /// The command's own option of this name, which has its hyphens.
    fn own_option(&self, name: &str) -> Option<&'a Arg> {
        self.command.get_arguments().find(|argument| {
            argument.get_long().is_some_and(|long| name.strip_prefix("--") == Some(long))
                || argument.get_short().is_some_and(|short| name == format!("-{short}"))
        })
    }

    fn value_is_among(&self, typed: &Typed, values: &str) -> bool {
        let value = typed.attached.as_deref().or_else(|| self.unread.front()?.to_str());
        value.is_some_and(|value| is_among(value, values))
    }

    /// Whether the command has what the meaning needs.
    fn is_possible(&self, meaning: Meaning) -> bool {
        match meaning {
            Meaning::Is(option) | Meaning::Sets(option, _) | Meaning::Unsets(option) => {
                self.own_option(option).is_some()
            }
            Meaning::Prompt | Meaning::PromptFile => {
                self.command.get_positionals().any(|argument| argument.get_id() == "prompt")
            }
            Meaning::Model | Meaning::HubFile | Meaning::Ignored(_) | Meaning::Refused(_) => true,
        }
    }

    fn apply(&mut self, spelling: &Spelling, typed: Typed) -> Result<()> {
        let has_value = match spelling.takes {
            Takes::Nothing => false,
            Takes::Value | Takes::OneOf(_) => true,
            Takes::Switch => self.value_is_among(&typed, SWITCH_VALUES),
        };
        let name = typed.name;
        let mut value = typed.attached.map(OsString::from);
        if has_value && value.is_none() {
            value = self.unread.pop_front();
        }
        let is_refused = matches!(spelling.meaning, Meaning::Refused(_));
        ensure!(value.is_some() || !has_value || is_refused, "{name} needs a value");

        match spelling.meaning {
            Meaning::Model => self.models.extend(value),
            Meaning::HubFile => self.hub_file = value,
            Meaning::Prompt => self.prompts.extend(value),
            Meaning::PromptFile => {
                let text = read_file(Path::new(&value.unwrap_or_default()))?;
                self.prompts.push(text.trim_matches('\n').into());
            }
            Meaning::Is(option) => self.set(Setting { option, value, typed_name: name })?,
            Meaning::Sets(option, value) => {
                self.set(Setting { option, value: Some(value.into()), typed_name: name })?
            }
            Meaning::Unsets(_) => {}
            Meaning::Ignored(reason) => match self.ignored.iter_mut().find(|(other, _)| *other == reason) {
                Some((_, names)) => names.push(name),
                None => self.ignored.push((reason, vec![name])),
            },
            Meaning::Refused(remedy) => bail!("lowbeam has no {name}; {remedy}"),
        }
        Ok(())
    }

    /// Two spellings may set one option, as `-ctk` and `-ctv` do, if they agree.
    fn set(&mut self, setting: Setting) -> Result<()> {
        match self.settings.iter().find(|earlier| earlier.option == setting.option) {
            Some(earlier) if !self.own_option(setting.option).is_some_and(takes_several) => ensure!(
                earlier.value == setting.value,
                "{} and {} are both lowbeam's {}; give them one value",
                earlier.typed_name,
                setting.typed_name,
                setting.option
            ),
            _ => self.settings.push(setting),
        }
        Ok(())
    }

    /// The models that options have named, as positional arguments.
    fn take_models(&mut self) -> Result<Vec<OsString>> {
        if let Some(file) = &self.hub_file {
            let name = self.models.last_mut().context("--hf-file needs the repository too: -hf owner/name")?;
            // The file takes the place of any tag.
            let mut with_file = OsString::from(name.to_string_lossy().split(':').next().unwrap_or_default());
            with_file.push(":");
            with_file.push(file);
            *name = with_file;
        }
        ensure!(
            self.models.len() <= 1 || model_argument(self.command).is_some_and(takes_several),
            "`{}` takes one model; give one of -m and -hf",
            self.command.get_name()
        );
        Ok(std::mem::take(&mut self.models))
    }
}

fn takes_several(argument: &Arg) -> bool {
    matches!(argument.get_action(), ArgAction::Append)
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::CommandFactory;

    /// The translation of a command line, which clap must take, or else the error.
    fn translated(line: &str) -> String {
        let program = crate::commands::Command::command();
        let words = format!("lowbeam {line}").split(' ').map(OsString::from).collect();
        match translate(&program, words) {
            Ok(Translated { arguments, .. }) => {
                program.try_get_matches_from(&arguments).unwrap_or_else(|error| panic!("{line}: {error}"));
                arguments[1..].join(" ".as_ref()).into_string().unwrap()
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn pasted_command_lines_become_lowbeam_s() {
        let cases = [
            ("run -p Hi -m m.gguf -n -1 -ngl 99 --temp 0.6", "run m.gguf --temperature=0.6 -- Hi"),
            ("run -fa Hi --model=m.gguf -no-cnv -s -1", "run m.gguf --raw Hi"),
            ("run -hf a/b:Q8_0 -hff c.gguf -fa on --top_k 20 -ngl 0", "run a/b:c.gguf --device=cpu --top-k 20"),
            ("run m -ctk q8_0 -ctv q8_0 -r a -r b -p -x", "run --cache-bits=8 --stop=a --stop=b m -- -x"),
            ("run m --lora l.gguf --ctx-size 4k --verbose", "run --skill=l.gguf --context=4k --stats m"),
            ("serve -hf a/b -c 0 --jinja -np 4 --alias x --port 1", "serve a/b --sequences=4 --name=x --port 1"),
            ("bench -m m -p 512 -n 128 -b 4 -r 2 -fa 1 -ub 64", "bench m --chunk=64 -p 512 -n 128 -b 4 -r 2"),
            ("eval -m m -f wiki.txt --chunks 2", "eval m --text=wiki.txt --windows=2"),
        ];
        for (line, expected) in cases {
            assert_eq!(translated(line), expected);
        }
    }

    #[test]
    fn lowbeam_s_own_command_lines_and_users_text_stay_as_they_are() {
        let lines = [
            "run m --system -ngl --stop --temp --regex -m -t4 -c4096 -n 5 --presence-penalty -1",
            "run m --stop=--top_k -- -ngl",
            "convert m -oout --keep a=q8_2f",
            "logits m --ids 1 -n 2",
            "check -j 2",
        ];
        for line in lines {
            assert_eq!(translated(line), line);
        }
    }

    #[test]
    fn what_has_no_translation_names_the_equivalent() {
        let cases = [
            ("serve m --lora l.gguf", "--skill NAME=PATH"),
            ("run m -ctk q4_0", "--cache-bits 8 or 16"),
            ("run m -ctk q8_0 -ctv f16", "-ctk and -ctv are both lowbeam's --cache-bits"),
            ("run m --ignore-eos", "leave it out"),
            ("run m --alias x", "`run` has nothing like --alias"),
            ("serve m -p Hi", "`serve` has nothing like -p"),
            ("run m -nocb", "nothing like -nocb"),
            ("run -m a -hf b/c", "one model"),
            ("run -hff c.gguf", "-hf owner/name"),
            ("run -m", "-m needs a value"),
            ("-m m.gguf", "lowbeam run -m"),
            ("quantize m", "lowbeam convert"),
        ];
        for (line, expected) in cases {
            let error = translated(line);
            assert!(error.contains(expected), "{line}: {error}");
        }
    }

    #[test]
    fn every_equivalent_exists() {
        let program = crate::commands::Command::command();
        for spelling in OPTIONS {
            let has_it = |command| Translator::new(command, Vec::new()).is_possible(spelling.meaning);
            assert!(program.get_subcommands().any(has_it), "{}", spelling.names);
        }
    }
}
