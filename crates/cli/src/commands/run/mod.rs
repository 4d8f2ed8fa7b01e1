//! `lowbeam run`: answers one prompt, a file of requests, or a chat on the terminal.

mod batch;
mod chat;
mod resume;
mod session;

use crate::{
    args::{AnswerSettings, ConstraintArgs, LoadArgs, MODEL_HELP, SKILL_HELP, SamplingArgs},
    error::Usage,
    model::{AnnouncedModel, load_embedded_skills, public_name},
    terminal::{
        input::{Pipe, is_same_file, read_batch_file},
        output::tell,
    },
};
use anyhow::{Context, Result, ensure};
use lowbeam::{GenerateOptions, Model};
use lowbeam_server::{Batch, Defaults};
use resume::AnswerFile;
use session::{PromptStyle, Session};
use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

/// With `--batch`, so many answers are under way for each slot. Those that wait take a slot as soon as it is free.
const ANSWERS_PER_SLOT: usize = 2;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct RunArgs {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// What to ask. Piped input goes before it
    prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Instructions that go before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Read standard input even from a terminal
    #[arg(long)]
    stdin: bool,
    /// Report tokens and speeds after each answer
    #[arg(long)]
    stats: bool,
    /// Answer the JSON requests in this file, one a line or as a list, together; - is standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "stdin"])]
    batch: Option<PathBuf>,
    /// With --batch: answer only what this file of earlier output lacks, and then replace it with all the answers
    #[arg(long, value_name = "OUTPUT", requires = "batch")]
    resume: Option<PathBuf>,
    /// With --batch: the parallel slots, or how many answers are made at once
    #[arg(long, value_name = "N", default_value_t = 32, requires = "batch")]
    sequences: u16,
    #[arg(long, value_name = "NAME_OR_PATH", help = SKILL_HELP)]
    skill: Option<PathBuf>,
    #[command(flatten)]
    constraint: ConstraintArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: RunArgs) -> Result<()> {
    let mut settings = args.sampling.settings()?;
    args.constraint.add_to(&mut settings)?;
    match &args.batch {
        Some(path) => run_batch(&args, path, settings),
        None => run_prompt_or_chat(&args, &settings.options),
    }
}

fn run_prompt_or_chat(args: &RunArgs, options: &GenerateOptions) -> Result<()> {
    let pipe = (args.stdin || !io::stdin().is_terminal()).then(Pipe::open);
    let mut model = args.load.load(&args.model)?.with_skill(args.skill.as_deref())?;
    model.always_report_kernels = args.stats;
    let mut session = Session::new(model.clone(), prompt_style(args, &model)?, args.system.as_deref())?;
    session.show_stats = args.stats;
    if pipe.is_none() && args.prompt.is_none() {
        return chat::main(session, options);
    }

    let mut paragraphs = Vec::new();
    if let Some(pipe) = pipe {
        let piped = pipe.text()?;
        if !piped.is_empty() {
            paragraphs.push(piped);
        }
    }
    paragraphs.extend(args.prompt.clone());
    ensure!(!paragraphs.is_empty(), Usage("there is no prompt: give one, pipe one in, or chat on a terminal"));
    session.answer(&paragraphs.join("\n\n"), options)
}

fn run_batch(args: &RunArgs, path: &Path, settings: AnswerSettings) -> Result<()> {
    let text = read_batch_file(path)?;
    let mut requests = Batch::requests(&text).with_context(|| format!("{} is no JSON list", path.display()))?;
    ensure!(!requests.is_empty(), "{} has no requests; give one a line", path.display());
    let mut answer_file = None;
    if let Some(output) = &args.resume {
        ensure!(!is_same_file(output, path), Usage("--resume takes the file of answers, not that of the requests"));
        answer_file = Some(AnswerFile::open(output, &mut requests)?);
    }

    let slots = usize::from(args.sequences);
    let window = ANSWERS_PER_SLOT * slots;
    let builder = args.load.builder().sequences(slots).queue(Batch::queue(window));
    let model = AnnouncedModel::new(builder.load(&args.model)?).with_skill(args.skill.as_deref())?;
    let batch = Batch {
        model: model.clone(),
        name: public_name(&args.model),
        skills: load_embedded_skills(&model)?,
        window,
        defaults: Defaults { parameters: settings.parameters, system: args.system.clone() },
        raw: prompt_style(args, &model)? == PromptStyle::Raw,
    };
    batch::main(&batch, &requests, answer_file)
}

/// Prompts are raw if the user asks for that, or if the model has no chat template.
fn prompt_style(args: &RunArgs, model: &Model) -> Result<PromptStyle> {
    let has_template = model.tokenizer()?.has_chat_template();
    ensure!(has_template || args.system.is_none(), "the model has no chat template for --system; put it in the prompt");
    if args.raw {
        return Ok(PromptStyle::Raw);
    }
    if !has_template {
        tell("note: the model has no chat template, so it continues the prompt as raw text");
        return Ok(PromptStyle::Raw);
    }
    Ok(PromptStyle::Chat)
}
