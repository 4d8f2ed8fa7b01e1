//! A user's kernel, and the schedules that its tuning parameters span.

mod trial;
mod tune;

use std::{collections::BTreeMap, fmt, ops::Index, path::PathBuf};

use lowbeam_error::ensure;

use crate::{Cache, Digest, Emitted, Error, Feature, Language, Platform, Result, translate::Shader};
pub use trial::{Access, Job, Runner, Trial};
pub use tune::Tuned;

/// The most schedules that a kernel's parameters may span.
const MAX_CANDIDATES: usize = 4096;

/// A schedule: a value for each of a kernel's parameters. It displays as `threads=64 width=4`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Params(BTreeMap<String, u32>);

impl Params {
    /// Sets one parameter's value.
    pub fn with(mut self, name: &str, value: u32) -> Self {
        self.0.insert(name.to_owned(), value);
        self
    }
}

/// Panics if the kernel has no such parameter.
impl Index<&str> for Params {
    type Output = u32;

    fn index(&self, name: &str) -> &u32 {
        self.0.get(name).unwrap_or_else(|| panic!("there is no parameter {name:?} among {self}"))
    }
}

impl fmt::Display for Params {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "))
    }
}

/// Writes the source for a schedule.
type Template = Box<dyn Fn(&Params) -> String + Send + Sync>;

/// A kernel of your own: source for each schedule, and the schedules that are worth trying.
pub struct Kernel {
    name: String,
    /// The hash of the name and of what the kernel computes.
    meaning: Digest,
    wgsl: Template,
    cuda: Option<Template>,
    /// The values to try for each parameter, the default first.
    parameters: BTreeMap<String, Vec<u32>>,
    needs: Vec<Feature>,
    /// Where tuning's winners are saved. `None` if the user has no cache folder.
    cache: Option<Cache>,
}

impl Kernel {
    /// `meaning` says what is computed, with any shape that is built into the source; it is hashed with the name.
    /// The WGSL has one entry point, `main_kernel`, and its bindings in group 0.
    pub fn new(name: &str, meaning: &str, wgsl: impl Fn(&Params) -> String + Send + Sync + 'static) -> Self {
        Self {
            name: name.to_owned(),
            meaning: Digest::of(&[name.as_bytes(), meaning.as_bytes()]),
            wgsl: Box::new(wgsl),
            cuda: None,
            parameters: BTreeMap::new(),
            needs: Vec::new(),
            cache: Cache::of_user(),
        }
    }

    /// Adds a parameter of the schedule, with the values to try. The first is its default.
    pub fn parameter(mut self, name: &str, values: impl IntoIterator<Item = u32>) -> Self {
        // The values may be endless. One too many is enough for `candidates` to refuse them.
        self.parameters.insert(name.to_owned(), values.into_iter().take(MAX_CANDIDATES + 1).collect());
        self
    }

    /// Refuses platforms without this feature. Those that the WGSL uses are found without being declared.
    pub fn needs(mut self, feature: Feature) -> Self {
        self.needs.push(feature);
        self
    }

    /// Adds source for [`Language::Cuda`], which is emitted as it is.
    pub fn cuda(self, source: impl Fn(&Params) -> String + Send + Sync + 'static) -> Self {
        Self { cuda: Some(Box::new(source)), ..self }
    }

    /// Where [`tune`](Self::tune) keeps its winners, in place of `lowbeam/kernels` in the user's cache folder.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(Cache::new(folder.into())), ..self }
    }

    /// Each parameter's first value.
    pub fn defaults(&self) -> Params {
        Params(self.parameters.iter().filter_map(|(name, values)| Some((name.clone(), *values.first()?))).collect())
    }

    /// Every combination of the parameters' values, the defaults first. It fails if there are over 4,096.
    pub fn candidates(&self) -> Result<Vec<Params>> {
        let mut all = vec![self.defaults()];
        for (name, values) in &self.parameters {
            ensure!(!values.is_empty(), Error::invalid(format!("the parameter {name} of {} has no values", self.name)));
            ensure!(
                all.len() * values.len() <= MAX_CANDIDATES,
                Error::invalid(format!("{} has over {MAX_CANDIDATES} candidates: list fewer values", self.name))
            );
            all = all.iter().flat_map(|params| values.iter().map(|&value| params.clone().with(name, value))).collect();
        }
        Ok(all)
    }

    /// Validates one schedule for a platform, and gives its code. It needs no GPU.
    pub fn emit(&self, params: &Params, platform: &Platform) -> Result<Emitted> {
        let name = &self.name;
        let language = platform.language;
        let names: Vec<&String> = self.parameters.keys().collect();
        ensure!(
            params.0.keys().eq(self.parameters.keys()),
            Error::invalid(format!("the parameters of {name} are {names:?}, but it was given \"{params}\""))
        );
        for &feature in &self.needs {
            platform.check_feature(name, feature)?;
        }
        let code = match &self.cuda {
            Some(cuda) if language == Language::Cuda => cuda(params).into_bytes(),
            _ => Shader::new(name, &(self.wgsl)(params), platform)?.translate(language)?,
        };
        Ok(Emitted::new(name, self.meaning, code, language))
    }

    /// Runs one schedule on a device, and compares its outputs with those that the trial expects.
    pub fn check(&self, params: &Params, trial: &Trial, runner: &dyn Runner) -> Result<()> {
        let outputs = runner.run(&self.job(params, trial, &runner.platform())?)?;
        trial.compare(&outputs, format!("{} {params}", self.name).trim_end())
    }

    /// One launch of a schedule on the trial's buffers.
    fn job<'a>(&self, params: &Params, trial: &'a Trial, platform: &Platform) -> Result<Job<'a>> {
        trial.job(self.emit(params, platform)?, params)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name).field("parameters", &self.parameters).finish_non_exhaustive()
    }
}
