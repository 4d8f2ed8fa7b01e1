//! Naming devices, opening their back ends, and placing a model on one or several of them.

mod name;
mod open;
mod placement;
mod set;

pub use name::Device;
pub(crate) use open::OpenDevice;
pub use open::{DeviceSettings, devices};
pub(crate) use placement::MemoryCap;
pub use placement::{Placement, PrefillDevice};
pub use set::DeviceSet;
pub(crate) use set::{MemoryNeeds, SharedBackend};
