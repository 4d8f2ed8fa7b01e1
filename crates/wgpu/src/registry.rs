//! Gives each adapter one owner in the process.
//!
//! All models on an adapter share one [`Device`], and so its queue, its compiled kernels and its count of the memory in
//! use. The device closes when the last of them is dropped.

use crate::device::Device;
use crate::options::Options;
use lowbeam_plan::Result;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

static OPEN_DEVICES: LazyLock<Mutex<HashMap<Options, Weak<Device>>>> = LazyLock::new(Mutex::default);

/// Returns the adapter's device, and opens it if need be. One that has been lost is replaced, so that a model which is
/// loaded again gets a sound one.
///
/// The options that make the adapter stand in for another get a device of their own, since a device's features are
/// fixed when it opens.
pub fn shared_device(options: Options) -> Result<Arc<Device>> {
    // Determinism only chooses among kernels, so models that differ in it share their device.
    let key = Options { deterministic: false, ..options };
    // The lock is held while the device opens, so that two threads cannot both open it.
    let mut open_devices = OPEN_DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open_devices.get(&key).and_then(Weak::upgrade)
        && !device.has_failed()
    {
        return Ok(device);
    }
    let device = Arc::new(Device::open(key)?);
    open_devices.insert(key, Arc::downgrade(&device));
    Ok(device)
}
