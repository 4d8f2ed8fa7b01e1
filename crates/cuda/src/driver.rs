//! The part of the driver's interface that lowbeam uses, with its failures as errors.

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute, CUresult};
use lowbeam_plan::{Error, Remedy, Result, ensure};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

/// The first with dependent launches in graphs.
const LEAST_DRIVER: i32 = 12_030;

/// Calls the driver. Handles come from the driver and are kept alive by their owners here; pointers are to live Rust
/// values of the declared size. Device addresses are checked by the driver, or fault on the device and not the host.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: as above; and `count` has found the library, with a version that has every function named here.
        check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

fn check(function: &str, result: CUresult) -> Result<()> {
    ensure!(
        result == CUresult::CUDA_SUCCESS,
        [Remedy::Advice("try again"), Remedy::UseCpu],
        "the GPU failed in {function} with {result:?}"
    );
    Ok(())
}

pub fn is_present() -> bool {
    // SAFETY: loading the driver's library runs only its own initialisers.
    unsafe { sys::is_culib_present() }
}

pub fn count() -> Result<usize> {
    ensure!(is_present(), [Remedy::Advice("install one"), Remedy::UseCpu], "there is no NVIDIA driver here");
    let (mut version, mut count) = (0, 0);
    call!(cuDriverGetVersion(&mut version))?;
    ensure!(
        version >= LEAST_DRIVER,
        [Remedy::Advice("update it"), Remedy::UseCpu],
        "the NVIDIA driver is older than CUDA 12.3"
    );
    // SAFETY: as for `call!`.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
        result => check("cuInit", result)?,
    }
    call!(cuDeviceGetCount(&mut count))?;
    Ok(count as usize)
}

/// A driver's handle, which any thread may use.
#[derive(Clone, Copy)]
pub struct Handle<T>(*mut T);
// SAFETY: the driver's interface is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub type Function = Handle<sys::CUfunc_st>;

pub struct Device {
    pub ordinal: usize,
    pub name: String,
    /// 90 for 9.0.
    pub capability: u32,
    pub multiprocessors: usize,
    pub shared_bytes: usize,
    pub hertz: f64,
    pub driver_major: u32,
    pub driver_minor: u32,
    device: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = count()?;
        ensure!(ordinal < count, "there is no device cuda:{ordinal} among {count}: see `lowbeam devices`");
        let (mut device, mut name, mut context, mut version) = (0, [0u8; 256], null_mut(), 0);
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(cuDriverGetVersion(&mut version))?;
        let attribute = |attribute: Attribute| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value as u32)
        };
        Ok(Self {
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            hertz: 1e3 * f64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?),
            driver_major: version as u32 / 1000,
            driver_minor: version as u32 % 1000 / 10,
            device,
            context: call!(cuDevicePrimaryCtxRetain(&mut context, device)).map(|()| Handle(context))?,
        })
    }

    /// Makes this the calling thread's device. Every entry to the back end does so first.
    pub fn enter(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context.0))
    }

    /// The free and the total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok((free, total))
    }

    /// The module stays loaded as long as the context does.
    pub fn load(&self, binary: &[u8], entry: &CStr, shared_bytes: usize) -> Result<Function> {
        let (mut module, mut function) = (null_mut(), null_mut());
        call!(cuModuleLoadData(&mut module, binary.as_ptr().cast()))?;
        call!(cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
        call!(cuFuncSetAttribute(
            function,
            FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            shared_bytes as i32
        ))?;
        // Kernels can overlap on a multiprocessor only if they divide its L1 alike.
        call!(cuFuncSetAttribute(
            function,
            FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            100
        ))?;
        Ok(Handle(function))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
}

/// A driver's object, destroyed with its owner.
pub struct Owned<T: Copy> {
    raw: T,
    destroy: unsafe fn(T) -> CUresult,
    device: Arc<Device>,
}

// SAFETY: `raw` is a handle or an address of the driver's, whose interface is thread-safe.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.device.enter().is_ok() {
            // SAFETY: `destroy` is the driver's function for what `raw` is, and this is its one owner.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}

pub type Allocation = Owned<u64>;
pub type Graph = Owned<sys::CUgraphExec>;
pub type Stream = Owned<sys::CUstream>;

impl Allocation {
    pub fn address(&self) -> u64 {
        self.raw
    }
}

/// Page-locked words that a copy fills in the background.
pub struct Mailbox {
    words: Owned<*mut c_void>,
    event: Owned<sys::CUevent>,
    capacity: usize,
    len: usize,
}

impl Mailbox {
    pub fn read(&mut self) -> Result<&[u32]> {
        call!(cuEventSynchronize(self.event.raw))?;
        // SAFETY: the copy of `len` words has ended, and another needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.words.raw.cast(), self.len) })
    }
}

pub struct Kernel<'a> {
    pub function: Function,
    pub grid: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// Its one argument, in full.
    pub args: &'a [u8],
    /// Whether it may start before the kernel before it has ended.
    pub overlaps: bool,
}

impl Stream {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let mut raw = null_mut();
        call!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Self { raw, destroy: sys::cuStreamDestroy_v2, device: device.clone() })
    }

    fn own<T: Copy>(&self, raw: T, destroy: unsafe fn(T) -> CUresult) -> Owned<T> {
        Owned { raw, destroy, device: self.device.clone() }
    }

    /// Zeroed memory. `purpose` and `remedy` word the error if there is too little.
    pub fn allocate(&self, bytes: usize, purpose: &str, remedy: &[Remedy]) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: as for `call!`.
        let result = unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) };
        if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(self.shortage(bytes, purpose, remedy));
        }
        check("cuMemAlloc", result)?;
        let allocation = self.own(address, sys::cuMemFree_v2);
        call!(cuMemsetD8Async(address, 0, bytes, self.raw))?;
        Ok(allocation)
    }

    pub fn shortage(&self, bytes: usize, purpose: &str, remedy: &[Remedy]) -> Error {
        let (name, (free, total)) = (&self.device.name, self.device.memory().unwrap_or_default());
        let [bytes, free, total] = [bytes, free, total].map(|bytes| bytes.div_ceil(1_000_000));
        Error::new(format!("{bytes} MB are needed for {purpose}, but {name} has {free} of {total} MB free"))
            .with_remedies(remedy)
    }

    pub fn mailbox(&self, capacity: usize) -> Result<Mailbox> {
        let (mut words, mut event) = (null_mut(), null_mut());
        call!(cuMemHostAlloc(&mut words, 4 * capacity.max(1), 0))?;
        let words = self.own(words, sys::cuMemFreeHost);
        call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Mailbox { words, event: self.own(event, sys::cuEventDestroy_v2), capacity, len: 0 })
    }

    /// The driver has taken the bytes, which are not page-locked, by the time this returns.
    pub fn upload(&self, to: u64, bytes: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.raw))
    }

    pub fn download<T: bytemuck::Pod>(&self, from: u64, to: &mut [T]) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, size_of_val(to), self.raw))?;
        self.finish()
    }

    pub fn post(&self, from: u64, len: usize, mailbox: &mut Mailbox) -> Result<()> {
        mailbox.len = len.min(mailbox.capacity);
        call!(cuMemcpyDtoHAsync_v2(mailbox.words.raw, from, 4 * mailbox.len, self.raw))?;
        call!(cuEventRecord(mailbox.event.raw, self.raw))
    }

    pub fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw))
    }

    pub fn finish(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.raw))
    }

    pub fn launch(&self, kernel: &Kernel) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: kernel.grid[0] as u32,
            gridDimY: kernel.grid[1] as u32,
            gridDimZ: kernel.grid[2] as u32,
            blockDimX: kernel.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_bytes as u32,
            hStream: self.raw,
            attrs: &mut overlap,
            numAttrs: kernel.overlaps.into(),
        };
        let mut arguments = [kernel.args.as_ptr().cast_mut().cast()];
        call!(cuLaunchKernelEx(&config, kernel.function.0, arguments.as_mut_ptr(), null_mut()))
    }

    pub fn record<'a>(&self, mut kernels: impl Iterator<Item = Kernel<'a>>) -> Result<Graph> {
        let (mut graph, mut ready) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
        let launched = kernels.try_for_each(|kernel| self.launch(&kernel));
        let ended = call!(cuStreamEndCapture(self.raw, &mut graph)).map(|()| self.own(graph, sys::cuGraphDestroy));
        let graph = launched.and(ended)?;
        call!(cuGraphInstantiateWithFlags(&mut ready, graph.raw, 0))?;
        Ok(self.own(ready, sys::cuGraphExecDestroy))
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.raw, self.raw))
    }
}
