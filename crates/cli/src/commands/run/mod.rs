//! `lowbeam run`: answers one prompt, a file of requests, or a chat on the terminal.

mod answer;
mod batch;
mod chat;
mod responder;
mod resume;

use crate::{
    args::{AnswerSettings, ConstraintArgs, LoadArgs, MODEL_HELP, SKILL_HELP, SamplingArgs, Think},
    error::Usage,
    model::{AnnouncedModel, load_embedded_skills, public_name},
    terminal::input::{Pipe, is_same_file, read_batch_file},
};
use anyhow::{Context, Result, ensure};
use chat::{ChatStart, Settings};
use lowbeam::{Cancel, Image, Message, Model};
use lowbeam_server::{Batch, Defaults};
use responder::{ModelChoice, PromptStyle, Responder};
use resume::AnswerFile;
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
    /// A PNG, JPEG or WebP file that goes before the prompt, or with the chat's first message; may be repeated
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "batch"])]
    image: Vec<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Instructions that go before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Whether, or for how long, the model reasons [default: as its chat template has it]
    #[arg(long, value_name = "MODE", ignore_case = true, conflicts_with_all = ["raw", "batch"])]
    think: Option<Think>,
    /// Keep nothing that is typed in the chat in its history
    #[arg(long)]
    no_history: bool,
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
        None => run_prompt_or_chat(args, settings),
    }
}

fn run_prompt_or_chat(args: RunArgs, AnswerSettings { constraint, .. }: AnswerSettings) -> Result<()> {
    let pipe = (args.stdin || !io::stdin().is_terminal()).then(Pipe::open);
    let images: Vec<Image> = args.image.iter().map(Image::open).collect::<lowbeam::Result<_>>()?;
    let choice = ModelChoice { source: args.model, skill: args.skill, load: args.load, wants_raw: args.raw };
    let mut responder = Responder::load(&choice)?;
    responder.always_report_kernels(args.stats);
    check_system(args.system.as_deref(), responder.model())?;
    if !images.is_empty() {
        responder.check_takes_images()?;
    }
    if let Some(think) = args.think {
        responder.note_if_unheeded(think);
    }
    let settings = Settings { sampling: args.sampling, constraint, think: args.think, show_stats: args.stats };
    if pipe.is_none() && args.prompt.is_none() {
        let keeps_history = !args.no_history;
        return chat::main(ChatStart { choice, responder, system: args.system, images, settings, keeps_history });
    }

    let mut paragraphs = Vec::new();
    if let Some(pipe) = pipe {
        let piped = pipe.text()?;
        if !piped.is_empty() {
            paragraphs.push(piped);
        }
    }
    paragraphs.extend(args.prompt);
    let has_prompt = !paragraphs.is_empty() || !images.is_empty();
    ensure!(has_prompt, Usage("there is no prompt: give one, pipe one in, or chat on a terminal"));
    let mut messages = Vec::from_iter(args.system.as_deref().map(Message::system));
    messages.push(images.into_iter().fold(Message::user(&paragraphs.join("\n\n")), Message::with_image));
    responder.answer(messages, &settings.answer_options(&Cancel::new())?)?;
    Ok(())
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
    check_system(args.system.as_deref(), &model)?;
    let batch = Batch {
        model: model.clone(),
        name: public_name(&args.model),
        skills: load_embedded_skills(&model)?,
        window,
        defaults: Defaults { parameters: settings.parameters, system: args.system.clone() },
        raw: PromptStyle::choose(&model, args.raw)? == PromptStyle::Raw,
    };
    batch::main(&batch, &requests, answer_file)
}

fn check_system(system: Option<&str>, model: &Model) -> Result<()> {
    let has_template = model.tokenizer()?.has_chat_template();
    ensure!(has_template || system.is_none(), "the model has no chat template for --system; put it in the prompt");
    Ok(())
}
