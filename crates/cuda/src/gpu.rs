//! The one owner of each GPU. All back ends and models of the process that use a GPU share its context, through which
//! they allocate all their memory, and the kernels that are loaded into that context.

use crate::driver::{Device, Function};
use crate::nvrtc::Compiler;
use lowbeam_gpu::kernel::{Cache, Digest, Source};
use lowbeam_plan::{Remedy, Result, ensure};
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::time::Instant;

/// The GPUs by ordinal. The references are weak, so a GPU's context and memory are released with its last user.
static REGISTRY: Mutex<BTreeMap<usize, Weak<Gpu>>> = Mutex::new(BTreeMap::new());

/// A kernel once it is loaded. It is locked meanwhile, so that two threads never compile the same source.
type FunctionCell = Arc<Mutex<Option<Function>>>;

pub struct Gpu {
    pub device: Arc<Device>,
    compiler: Compiler,
    disk_cache: Option<Cache>,
    /// The kernels by the digest of their source.
    functions: Mutex<HashMap<Digest, FunctionCell>>,
    cache_warning: Once,
}

impl Gpu {
    /// Returns the GPU with this ordinal, and opens it if nothing else in the process is using it.
    pub fn shared(ordinal: usize) -> Result<Arc<Self>> {
        let mut registry = lock(&REGISTRY);
        if let Some(gpu) = registry.get(&ordinal).and_then(Weak::upgrade) {
            return Ok(gpu);
        }
        let gpu = Arc::new(Self::open(ordinal)?);
        registry.insert(ordinal, Arc::downgrade(&gpu));
        Ok(gpu)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let device = Device::open(ordinal)?;
        tracing::debug!("opened a CUDA context");
        ensure!(
            device.capability >= 75,
            [Remedy::UseCpu],
            "{} is older than compute capability 7.5, which the kernels need",
            device.name
        );
        Ok(Self {
            compiler: Compiler::find(device.capability, Some(device.driver_major))?,
            device: Arc::new(device),
            disk_cache: Cache::of_user(),
            functions: Mutex::default(),
            cache_warning: Once::new(),
        })
    }

    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// Names all that a tuning result depends on. Stored results are keyed on this text.
    pub fn identity(&self) -> String {
        let Device { name, driver_major, driver_minor, .. } = &*self.device;
        format!("{name}, CUDA {driver_major}.{driver_minor}, NVRTC {:?}", self.compiler.version)
    }

    /// Returns a kernel that is ready to launch: from memory, else from the disk cache, else compiled, which adds one
    /// to `compiled_count`. A failure is not remembered, since a load that lacked memory may succeed later.
    pub fn function(&self, source: &Source, shared_bytes: usize, compiled_count: &AtomicUsize) -> Result<Function> {
        let digest = source.digest();
        let cell = lock(&self.functions).entry(digest).or_default().clone();
        let mut loaded = lock(&cell);
        if let Some(function) = *loaded {
            return Ok(function);
        }
        let cubin = self.cubin(source, compiled_count)?;
        self.device.make_current()?;
        let function = self.device.load_function(&cubin, Source::ENTRY, shared_bytes)?;
        *loaded = Some(function);
        Ok(function)
    }

    fn cubin(&self, source: &Source, compiled_count: &AtomicUsize) -> Result<Vec<u8>> {
        let options = Compiler::options(self.device.capability);
        let tools = format!("{options:?} {:?} {}", self.compiler.version, self.device.driver_major);
        let key = Digest::of(&[source.text.as_bytes(), tools.as_bytes()]);
        if let Some(cubin) = self.disk_cache.as_ref().and_then(|cache| cache.get(key)) {
            return Ok(cubin);
        }

        let start = Instant::now();
        let cubin = self.compiler.compile(source, &options)?.cubin;
        tracing::debug!("compiled the {} kernel in {} ms", source.name, start.elapsed().as_millis());
        compiled_count.fetch_add(1, Relaxed);
        let stored = match &self.disk_cache {
            Some(cache) => cache.put(key, &cubin),
            None => Err(io::Error::other("no home folder")),
        };
        if let Err(cause) = stored {
            self.cache_warning.call_once(|| {
                eprintln!(
                    "lowbeam: cannot cache kernels ({cause}), so each start compiles them: \
                     set XDG_CACHE_HOME to a writable folder"
                );
            });
        }
        Ok(cubin)
    }
}

/// A panic cannot leave any of these values half changed, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
