//! How the driver is called.

use cudarc::driver::sys::CUresult;
use lowbeam_plan::{Remedy, Result, ensure};

/// Calls a function of the driver, and turns its status into a `Result`.
///
/// The caller must pass only handles that came from the driver and that their owners keep alive, and pointers to live
/// Rust values of the size that the function expects. Addresses on the device need no such care: the driver checks
/// them, or else they fault on the device and not on the host.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the arguments are as described above. `device_count` finds the library before anything else is
        // called, and checks that its version has every function that is named in this module.
        $crate::driver::call::check(stringify!($function), unsafe { cudarc::driver::sys::$function($($argument),*) })
    };
}
pub(super) use call;

pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    ensure!(
        status == CUresult::CUDA_SUCCESS,
        [Remedy::Advice("try again"), Remedy::UseCpu],
        "the GPU failed in {function} with {status:?}"
    );
    Ok(())
}
