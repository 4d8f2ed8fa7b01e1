//! The options of every command that loads a model.

use crate::output::{download_bars, tell};
use anyhow::Result;
use lowbeam::{Codec, CpuIsa, Draft, Model, ModelBuilder, ModelFiles};
use std::{ops::Deref, path::Path};

pub const MODEL_HELP: &str =
    "A .cmf or .gguf file, a Hugging Face folder, or a hub name (owner/name, owner/name:Q4_K_M)";

pub const SKILL_HELP: &str =
    "A skill in the model's file, a standalone CMF skill, or a LoRA (a PEFT folder, a hub name or a GGUF)";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Loading")]
pub struct Options {
    #[command(flatten)]
    pub placement: crate::placement::Placement,
    /// CPU threads [default: all that the process may use]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// The CPU's kernels: amx, avx512, avx2, i8mm, neon or portable [default: the fastest that it runs]
    #[arg(long, value_name = "ISA")]
    pub cpu_isa: Option<CpuIsa>,
    /// The most tokens in a prompt and its answer [default: what the model was trained for]
    #[arg(short, long, value_name = "TOKENS")]
    pub context: Option<usize>,
    /// Tokens in the cache, over all sequences [default: a context for each, or what the free memory holds]
    #[arg(long, value_name = "TOKENS")]
    pub cache_tokens: Option<usize>,
    /// Bits for each number of the cached keys and values: 16, or 8 for twice the tokens [default: 16]
    #[arg(long, value_name = "BITS")]
    pub cache_bits: Option<u32>,
    /// Quantise while loading: q4tp or q8_2f
    #[arg(long)]
    pub codec: Option<Codec>,
    /// Give the same bits whatever the batch, the chunk and the number of threads
    #[arg(long)]
    pub deterministic: bool,
    /// Prompt tokens read in one step [default: what is fastest on the device]
    #[arg(long, value_name = "TOKENS")]
    pub chunk: Option<usize>,
    /// Who guesses tokens for a step to verify: auto, off, lookup, mtp, or a smaller model [default: auto; off in bench]
    #[arg(long, value_name = "WHO")]
    pub draft: Option<Draft>,
    /// The device's memory for skills, such as 2GB; more are paged in [default: an eighth of the cache's]
    #[arg(long, value_name = "BYTES", value_parser = crate::convert::size)]
    pub skill_memory: Option<u64>,
}

/// Calls a builder's method if its option was given.
pub fn set<B, T>(builder: B, value: Option<T>, method: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

impl Options {
    /// For conflicts: clap makes no group of a struct that flattens another.
    pub fn ids() -> Vec<clap::Id> {
        let command = <Self as clap::Args>::augment_args(clap::Command::new(""));
        command.get_arguments().map(|argument| argument.get_id().clone()).collect()
    }

    pub fn builder(&self) -> ModelBuilder {
        let threads = self.threads.map(usize::from);
        if let Some(threads) = threads {
            // Loading and the reference device run on this pool. For a second model it is already there.
            let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
        }
        let builder = self.placement.apply(Model::builder()).deterministic(self.deterministic).sequences(1);
        let builder = set(builder, threads, ModelBuilder::threads);
        let builder = set(builder, self.cpu_isa, ModelBuilder::cpu_isa);
        let builder = set(builder, self.context, ModelBuilder::context);
        let builder = set(builder, self.cache_tokens, ModelBuilder::cache_tokens);
        let builder = set(builder, self.cache_bits, ModelBuilder::cache_bits);
        let builder = set(builder, self.codec, ModelBuilder::codec);
        let builder = set(builder, self.draft.clone(), ModelBuilder::draft);
        let builder = set(builder, self.skill_memory.map(|bytes| bytes as usize), ModelBuilder::skill_memory);
        set(builder, self.chunk, ModelBuilder::chunk).on_progress(download_bars())
    }

    pub fn load(&self, source: &Path) -> Result<Loaded> {
        Ok(Loaded::new(self.builder().load(source)?))
    }
}

/// A model that says where it runs and what its loading left out or changed, and in the end what it compiled.
pub struct Loaded {
    model: Model,
    /// Says nothing of kernels if none was compiled.
    pub terse: bool,
}

impl Loaded {
    pub fn new(model: Model) -> Self {
        tell(format!("device: {}", model.device()));
        model.notes().iter().for_each(|note| tell(format!("note: {note}")));
        Self { model, terse: false }
    }

    pub fn with_skill(mut self, source: Option<&Path>) -> Result<Self> {
        self.model = source.map_or(Ok(self.model.clone()), |source| skill(&self.model, source))?;
        Ok(self)
    }
}

impl Deref for Loaded {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.model.compiled_kernels().filter(|&count| count > 0 || !self.terse).into_iter().for_each(tell_compiled);
    }
}

/// Also says what its loading left out.
pub fn skill(model: &Model, source: &Path) -> Result<Model> {
    let skill = model.skill(source)?;
    skill.notes()[model.base().notes().len()..].iter().for_each(|note| tell(format!("note: {note}")));
    Ok(skill)
}

/// Those in the model's own file, by name.
pub fn own_skills(model: &Model) -> Result<Vec<(String, Model)>> {
    model.skills().into_iter().map(|name| Ok((name.into(), skill(model, name.as_ref())?))).collect()
}

pub fn tell_compiled(count: usize) {
    tell(format!("note: kernels compiled: {count}; the others came from the cache"));
}

pub fn open(source: &Path) -> Result<ModelFiles> {
    Ok(ModelFiles::open_with_progress(source, download_bars())?)
}

/// A hub name, or the last part of a path: clients need not learn this machine's folders.
pub fn name(source: &Path) -> String {
    let absolute = source.exists().then(|| std::path::absolute(source).ok()).flatten();
    absolute.as_deref().and_then(Path::file_name).unwrap_or(source.as_os_str()).to_string_lossy().into_owned()
}
