//! Finds the driver and its devices, and holds a device's primary context.

use super::call::{call, check};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute, CUresult};
use lowbeam_plan::{Error, Remedy, Result, available_memory, ensure};
use std::ffi::CStr;
use std::ptr::null_mut;

/// CUDA 12.3, the first with programmatic dependent launch in graphs, as 1000 · major + 10 · minor.
const MIN_DRIVER_VERSION: u32 = 12_030;

pub fn is_present() -> bool {
    // SAFETY: loading the driver's library runs only its own initialisers.
    unsafe { sys::is_culib_present() }
}

/// Initialises the driver, and counts its devices.
pub fn device_count() -> Result<usize> {
    ensure!(is_present(), [Remedy::Advice("install one"), Remedy::UseCpu], "there is no NVIDIA driver here");
    ensure!(
        driver_version()? >= MIN_DRIVER_VERSION,
        [Remedy::Advice("update it"), Remedy::UseCpu],
        "the NVIDIA driver is older than CUDA 12.3"
    );
    // SAFETY: the library is present, and the function takes no pointer.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
        status => check("cuInit", status)?,
    }
    let mut count = 0;
    call!(cuDeviceGetCount(&mut count))?;
    Ok(count as usize)
}

fn driver_version() -> Result<u32> {
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version))?;
    Ok(version as u32)
}

/// A handle of the driver's, which any thread may use.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub(super) *mut T);

// SAFETY: the pointer is only ever passed to the driver, whose interface is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: the pointer is only ever passed to the driver, whose interface is thread-safe.
unsafe impl<T> Sync for Handle<T> {}

/// A kernel that is ready to launch.
pub type Function = Handle<sys::CUfunc_st>;

/// A device's memory in bytes, counting what all programs have taken.
#[derive(Clone, Copy, Default)]
pub struct MemoryUsage {
    pub free: usize,
    pub total: usize,
}

impl MemoryUsage {
    /// The driver counts the host's cached files as taken, though the host gives them up on demand. After a model's
    /// file has been read, that can be nearly all. So on unified memory the host's own figure holds, if it has one.
    fn on_unified_memory(self, host_available: Option<usize>) -> Self {
        Self { free: host_available.unwrap_or(self.free).min(self.total), ..self }
    }
}

pub struct Device {
    pub ordinal: usize,
    pub name: String,
    /// The compute capability, as 90 for 9.0.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Whether its memory is the host's (unified memory), as on a Jetson or a DGX Spark.
    pub is_integrated: bool,
    /// The boost clock.
    pub clock_hertz: f64,
    /// The version of CUDA that the driver supports.
    pub driver_major: u32,
    pub driver_minor: u32,
    raw: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
}

impl Device {
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        tracing::debug!("started the CUDA driver");
        ensure!(ordinal < count, "there is no device cuda:{ordinal} among {count}: see `lowbeam devices`");
        let mut raw = 0;
        call!(cuDeviceGet(&mut raw, ordinal as i32))?;
        // The last byte is never written, so the name always ends.
        let mut name = [0u8; 256];
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, raw))?;
        let version = driver_version()?;
        let attribute = |attribute: Attribute| -> Result<u32> {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, attribute, raw))?;
            Ok(value as u32)
        };
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let is_integrated = attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let clock_kilohertz = attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
        // Nothing fails after this, so `drop` always releases the context.
        let mut context = null_mut();
        call!(cuDevicePrimaryCtxRetain(&mut context, raw))?;
        Ok(Self {
            ordinal,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: 10 * major + minor,
            multiprocessors: multiprocessors as usize,
            shared_bytes: shared_bytes as usize,
            is_integrated,
            clock_hertz: 1e3 * f64::from(clock_kilohertz),
            driver_major: version / 1000,
            driver_minor: version % 1000 / 10,
            raw,
            context: Handle(context),
        })
    }

    pub fn has_tensor_cores(&self) -> bool {
        !lowbeam_gpu::lacks_tensor_cores(&self.name)
    }

    /// Makes this the calling thread's device. Every entry to the back end does so first.
    pub fn make_current(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.context.0))
    }

    pub fn memory(&self) -> Result<MemoryUsage> {
        let mut usage = MemoryUsage::default();
        call!(cuMemGetInfo_v2(&mut usage.free, &mut usage.total))?;
        Ok(if self.is_integrated { usage.on_unified_memory(available_memory()) } else { usage })
    }

    /// The error for `bytes` that could not be had for a `purpose`.
    pub fn out_of_memory(&self, bytes: usize, purpose: &str, remedies: &[Remedy]) -> Error {
        let usage = self.memory().unwrap_or_default();
        let [needed, free, total] = [bytes, usage.free, usage.total].map(|bytes| bytes.div_ceil(1_000_000));
        Error::new(format!("{needed} MB are needed for {purpose}, but {} has {free} of {total} MB free", self.name))
            .with_remedies(remedies)
    }

    /// Loads a kernel that takes `shared_bytes` of dynamic shared memory. It stays loaded as long as the context does.
    pub fn load_function(&self, cubin: &[u8], entry: &CStr, shared_bytes: usize) -> Result<Function> {
        let mut module = null_mut();
        call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
        let mut function = null_mut();
        call!(cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
        let set_attribute = |attribute, value| call!(cuFuncSetAttribute(function, attribute, value));
        set_attribute(FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
        // Kernels can overlap on an SM only if they divide its memory alike between L1 and shared memory.
        set_attribute(FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        Ok(Handle(function))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.raw));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unified_memory_is_as_free_as_the_host_says() {
        let free = |host_available| MemoryUsage { free: 300, total: 8000 }.on_unified_memory(host_available).free;
        assert_eq!(free(Some(6500)), 6500);
        assert_eq!(free(Some(100)), 100);
        assert_eq!(free(Some(9000)), 8000);
        assert_eq!(free(None), 300);
    }
}
