//! `lowbeam skill`: makes CMF skills, and moves them into and out of a model's file.

use crate::{
    args::SetIfGiven,
    model::{open_files, public_name},
    process::signals,
    terminal::{
        output::{print_json, print_line, size_of_tensors, tell, tell_notes},
        progress::bar,
        table::Table,
    },
};
use anyhow::Result;
use lowbeam::{Codec, SkillBuilder, SkillInfo};
use std::path::{Path, PathBuf};

/// The most characters in a skill's name.
const MAX_NAME_CHARS: usize = 64;

#[derive(clap::Subcommand)]
pub enum SkillCommand {
    /// List the skills in a CMF file
    List(SkillListArgs),
    /// Make a skill of the tensors in which a fine-tune differs from a CMF model, or merge a LoRA adapter into one
    Create(CreateArgs),
    /// Put a standalone skill into its base's file
    Add {
        model: PathBuf,
        skill: PathBuf,
        /// Another name for it there
        #[arg(long)]
        name: Option<String>,
    },
    /// Take a skill out of a model's file
    Remove { model: PathBuf, name: String },
    /// Write one of a model's skills as a standalone file
    Export {
        model: PathBuf,
        name: String,
        /// The file to write [default: NAME.skill.cmf]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
pub struct SkillListArgs {
    model: PathBuf,
    /// Print JSON, with every tensor
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// The CMF model that the skill is for
    base: PathBuf,
    /// A fine-tune in any format, or a LoRA adapter: a path or a hub name
    #[arg(long, value_name = "FINE_TUNE")]
    from: PathBuf,
    /// The file to write [default: NAME.skill.cmf]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The skill's name [default: that of --output, or else of --from]
    #[arg(long)]
    name: Option<String>,
    /// The quantisation type of its matrices [default: q8_2f, or floats beside a base of floats]
    #[arg(long)]
    codec: Option<Codec>,
    /// The model that the base was converted from, to tell exactly which tensors were tuned
    #[arg(long, value_name = "MODEL")]
    original: Option<PathBuf>,
}

pub fn main(command: SkillCommand) -> Result<()> {
    signals::remove_partial_files_on_signal()?;
    match command {
        SkillCommand::List(args) => list(&args),
        SkillCommand::Create(args) => create(args),
        SkillCommand::Add { model, skill, name } => {
            let added = lowbeam::add_skill(&model, skill, name.as_deref())?;
            report(&added, "added to", &model)
        }
        SkillCommand::Remove { model, name } => {
            lowbeam::remove_skill(&model, &name)?;
            print_line(format!("skill {name} removed from {}", model.display()))
        }
        SkillCommand::Export { model, name, output } => {
            let output = output.unwrap_or_else(|| default_file(&valid_name(&name)));
            let exported = open_files(&model)?.export_skill(&name, &output)?;
            report(&exported, "written to", &output)
        }
    }
}

fn list(args: &SkillListArgs) -> Result<()> {
    let skills = open_files(&args.model)?.skills()?;
    if skills.is_empty() {
        tell(format!("note: {} has no skills", args.model.display()));
    }
    if args.json {
        return print_json(&skills);
    }
    let mut table = Table::new();
    for skill in &skills {
        table.push_named(&skill.name, size_of_tensors(skill.bytes, skill.tensors.len()));
    }
    table.print()
}

fn create(args: CreateArgs) -> Result<()> {
    let name = match args.name {
        Some(name) => name,
        None => valid_name(&public_name(args.output.as_ref().unwrap_or(&args.from))),
    };
    let output = args.output.unwrap_or_else(|| default_file(&name));
    let builder = SkillBuilder::new(&name)
        .set_if_given(args.codec, SkillBuilder::codec)
        .set_if_given(args.original, SkillBuilder::original);
    let base = open_files(&args.base)?;

    let bar = bar("writing", 1, "{pos} of {len} tensors");
    let created = builder.create(&base, args.from, &output, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    })?;
    drop(bar);
    report(&created, "written to", &output)
}

fn default_file(name: &str) -> PathBuf {
    format!("{name}.skill.cmf").into()
}

/// Makes a skill's name of a file's or a hub model's. Any character that a skill's name cannot have becomes `-`.
fn valid_name(source: &str) -> String {
    let last_part = source.rsplit('/').next().unwrap_or(source);
    let stem = last_part.trim_end_matches(".cmf").trim_end_matches(".gguf").trim_end_matches(".skill");
    let valid = |character: char| if character.is_ascii_alphanumeric() || character == '_' { character } else { '-' };
    stem.chars().take(MAX_NAME_CHARS).map(valid).collect()
}

/// Prints what has become of a skill, as in "skill law added to model.cmf: 1.5 MB in 3 tensors".
fn report(skill: &SkillInfo, action: &str, file: &Path) -> Result<()> {
    tell_notes(&skill.notes);
    let size = size_of_tensors(skill.bytes, skill.tensors.len());
    print_line(format!("skill {} {action} {}: {size}", skill.name, file.display()))
}
