use crate::{
    load::{self, set},
    output::{bar, print_json, print_line, print_table, tell},
};
use anyhow::Result;
use lowbeam::{Codec, SkillBuilder, SkillInfo};
use std::path::PathBuf;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the skills in a CMF file
    List {
        model: PathBuf,
        /// Print JSON, with every tensor
        #[arg(long)]
        json: bool,
    },
    /// Make a skill of the tensors in which a fine-tune differs from a CMF model, or bake a LoRA into one
    Create {
        /// The CMF model that the skill is for
        base: PathBuf,
        /// A fine-tune in any format, or a LoRA: a path or a hub name
        #[arg(long, value_name = "FINE_TUNE")]
        from: PathBuf,
        /// The file to write [default: NAME.skill.cmf]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// The skill's name [default: that of --output, or else of --from]
        #[arg(long)]
        name: Option<String>,
        /// The codec of its matrices [default: q8_2f, or floats beside a base of floats]
        #[arg(long)]
        codec: Option<Codec>,
        /// The model that the base was converted from, to tell exactly which tensors were tuned
        #[arg(long, value_name = "MODEL")]
        original: Option<PathBuf>,
    },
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

pub fn main(command: Command) -> Result<()> {
    crate::signals::remove_partial_files_on_signal()?;
    let file_for = |name: &str| PathBuf::from(format!("{name}.skill.cmf"));
    match command {
        Command::List { model, json } => {
            let skills = load::open(&model)?.skills()?;
            if skills.is_empty() {
                tell(format!("note: {} has no skills", model.display()));
            }
            let row = |skill: &SkillInfo| [skill.name.clone(), size(skill)];
            if json { print_json(&skills) } else { print_table(&skills.iter().map(row).collect::<Vec<_>>()) }
        }
        Command::Create { base, from, output, name, codec, original } => {
            let name = name.unwrap_or_else(|| plain_name(&load::name(output.as_ref().unwrap_or(&from))));
            let builder =
                set(set(SkillBuilder::new(&name), codec, SkillBuilder::codec), original, SkillBuilder::original);
            let (output, bar) =
                (output.unwrap_or_else(|| file_for(&name)), bar("writing", 1, "{pos} of {len} tensors"));
            let skill = builder.create(&load::open(&base)?, from, &output, |done, total| {
                bar.set_length(total);
                bar.set_position(done);
            });
            drop(bar);
            report(&skill?, "written to", &output)
        }
        Command::Add { model, skill, name } => {
            report(&lowbeam::add_skill(&model, skill, name.as_deref())?, "added to", &model)
        }
        Command::Remove { model, name } => {
            lowbeam::remove_skill(&model, &name)?;
            print_line(format!("skill {name} removed from {}", model.display()))
        }
        Command::Export { model, name, output } => {
            let output = output.unwrap_or_else(|| file_for(&plain_name(&name)));
            report(&load::open(&model)?.export_skill(&name, &output)?, "written to", &output)
        }
    }
}

/// A file's or a hub model's name, in the characters that a skill's may have.
fn plain_name(source: &str) -> String {
    let last = source.rsplit('/').next().unwrap_or(source);
    let stem = [".cmf", ".gguf", ".skill"].iter().fold(last, |stem, end| stem.trim_end_matches(end));
    stem.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).collect()
}

fn size(SkillInfo { tensors, bytes, .. }: &SkillInfo) -> String {
    format!("{:.1} MB in {} tensor{}", *bytes as f64 / 1e6, tensors.len(), if tensors.len() == 1 { "" } else { "s" })
}

fn report(skill: &SkillInfo, done: &str, file: &std::path::Path) -> Result<()> {
    skill.notes.iter().for_each(|note| tell(format!("note: {note}")));
    print_line(format!("skill {} {done} {}: {}", skill.name, file.display(), size(skill)))
}
