//! Kernels ready to launch: from memory, else from the disk cache, else compiled.

use crate::driver::{Device, Function};
use crate::nvrtc::Compiler;
use lowbeam_gpu::kernel::{Cache, Digest, Schedule, Source, Spec, Target, generate};
use lowbeam_plan::{Error, Result};
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

type Loaded = Arc<OnceLock<std::result::Result<Function, String>>>;

pub struct Modules {
    pub device: Arc<Device>,
    compiler: Compiler,
    cache: Option<Cache>,
    loaded: Mutex<HashMap<Digest, Loaded>>,
    compiled: AtomicUsize,
    warned: AtomicBool,
}

impl Modules {
    pub fn new(compiler: Compiler, cache: Option<Cache>, device: Arc<Device>) -> Self {
        Self { device, compiler, cache, loaded: Mutex::default(), compiled: 0.into(), warned: false.into() }
    }

    pub fn compiled(&self) -> usize {
        self.compiled.load(Relaxed)
    }

    /// A function for each kernel. The missing ones are compiled side by side.
    pub fn functions(&self, kernels: &[(&Spec, &Schedule)], target: &Target) -> Result<Vec<Function>> {
        let distinct: std::collections::HashSet<_> = kernels.iter().copied().collect();
        let function = |(spec, schedule): (&Spec, &Schedule)| {
            let source = generate(spec, schedule, target);
            let cell =
                self.loaded.lock().unwrap_or_else(PoisonError::into_inner).entry(source.digest()).or_default().clone();
            cell.get_or_init(|| {
                self.load(&source, schedule.shared_bytes(spec, target)).map_err(|error| error.to_string())
            })
            .clone()
            .map_err(Error::new)
        };
        let found: HashMap<_, _> =
            distinct.into_par_iter().map(|kernel| Ok((kernel, function(kernel)?))).collect::<Result<_>>()?;
        Ok(kernels.iter().map(|kernel| found[kernel]).collect())
    }

    fn load(&self, source: &Source, shared_bytes: usize) -> Result<Function> {
        let options = Compiler::options(self.device.capability);
        let tools = format!("{options:?} {:?} {}", self.compiler.version, self.device.driver_major);
        let key = Digest::of(&[source.text.as_bytes(), tools.as_bytes()]);
        let binary = match self.cache.as_ref().and_then(|cache| cache.get(key)) {
            Some(binary) => binary,
            None => {
                let (binary, _) = self.compiler.compile(source, &options)?;
                self.compiled.fetch_add(1, Relaxed);
                let kept = self
                    .cache
                    .as_ref()
                    .map_or(Err(std::io::Error::other("no home folder")), |cache| cache.put(key, &binary));
                if let Err(cause) = kept
                    && !self.warned.swap(true, Relaxed)
                {
                    eprintln!(
                        "lowbeam: cannot cache kernels ({cause}), so each start compiles them: set XDG_CACHE_HOME to a writable folder"
                    );
                }
                binary
            }
        };
        self.device.enter()?;
        self.device.load(&binary, Source::ENTRY, shared_bytes)
    }
}
